"""Define the ops that make complex numbers and take them apart."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.types.dtypes import COMPLEX, NUMBERS, Array, DType, name_of
from flowexec.graph.building import add_node, all_or_nothing
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.math.elementwise import broadcast_shape

_WHOLE = f"{type_attr('', COMPLEX)} = DT_COMPLEX64"
_PART = ": {float32, float64} = DT_FLOAT"


def _part_shape(c: InferenceContext) -> None:
    source, target = c.get_attr("T"), c.get_attr("Tout")
    if source.itemsize != 2 * target.itemsize:
        raise InvalidArgumentError(f"Tout is {target}, but {source} is not made of that")
    c.set_output(0, c.input(0))


def _part(name: str, args: tuple[str, str] = ("input", "output")) -> Any:
    return builtin(
        name,
        inputs=[f"{args[0]}: T"],
        outputs=[f"{args[1]}: Tout"],
        attrs=[f"T{_WHOLE}", f"Tout{_PART}"],
        shape_fn=_part_shape,
    )


_part("ComplexAbs", ("x", "y"))("absolute")
_part("Angle")("angle")
_part("Real")(lambda x: x.real.copy())
_part("Imag")(lambda x: x.imag.copy())

builtin(
    "Conj",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=[f"T{_WHOLE}"],
    shape_fn=unchanged_shape,
)("conjugate")


def _build(op: str, for_reals: str, x: TensorLike, name: str | None) -> Tensor:
    """Add a node of `op` if `x` is complex, or of the op `for_reals` if it holds real numbers."""
    with all_or_nothing(op, name, x):
        x = as_tensor(x)
        if x.dtype.kind != "c" and name_of(x.dtype) in NUMBERS:
            return add_node(for_reals, x, name=name)
        if op == "Conj" or x.dtype != "complex128":
            return add_node(op, x, name=name)
        return add_node(op, x, Tout="float64", name=name)


def real(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the real part of each number."""
    return _build("Real", "Identity", x, name)


def imag(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the imaginary part of each number."""
    return _build("Imag", "ZerosLike", x, name)


def conj(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the complex conjugate of each number."""
    return _build("Conj", "Identity", x, name)


def _complex_shape(c: InferenceContext) -> None:
    source, target = c.get_attr("T"), c.get_attr("Tout")
    if 2 * source.itemsize != target.itemsize:
        raise InvalidArgumentError(f"Tout is {target}, which is not made of {source}")
    broadcast_shape(c)


@builtin(
    "Complex",
    inputs=["real: T", "imag: T"],
    outputs=["out: Tout"],
    attrs=[f"T{_PART}", f"Tout{_WHOLE}"],
    shape_fn=_complex_shape,
)
def _complex(x: Array, y: Array, *, xp: ModuleType, Tout: DType) -> Any:
    result = xp.empty(xp.broadcast_shapes(x.shape, y.shape), Tout)
    result.real, result.imag = x, y  # `x + 1j * y` would make a NaN of an infinity.
    return result
