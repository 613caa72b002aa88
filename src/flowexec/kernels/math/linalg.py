"""Define the matrix products, including that of quantised matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, ShapeFn
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import equal
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import NUMBERS, Array, DType
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.graph import operators
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import require_rank
from flowexec.kernels.math.elementwise import widened

# BLAS does about this many multiply-adds in the time of one elementwise operation.
BLAS_ADVANTAGE = 8


def _matmul_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "a", 2)
    require_rank(c.input(1), "b", 2)
    rows, columns = c.input(0).with_rank(2)[:: -1 if c.get_attr("transpose_a") else 1]
    inner, width = c.input(1).with_rank(2)[:: -1 if c.get_attr("transpose_b") else 1]
    if d.provably_differ(columns, inner):
        raise InvalidArgumentError(f"a has {columns} columns but b has {inner} rows")
    c.set_output(0, [rows, width])


def product_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    """Return the cost of a matrix product, in elementwise operations."""
    # (m*k) * (k*n) * (m*n) is the square of m*k*n, however a and b are transposed.
    sizes = [math.prod(shape) for shape in (*inputs, output)]
    return max(math.isqrt(math.prod(sizes)) // BLAS_ADVANTAGE, *sizes)


def _product_lowering(name: str, *flags: str) -> Lowering:
    """Return the lowering of the op `name`. `flags` name the attrs that transpose the two sides."""

    def rule(site: Site, *sides: AbstractArray) -> AbstractArray:
        tape, ranks = site.tape, {x.ndim for x in sides}
        dtypes = {site.attrs.get("Tout", sides[0].dtype), *(x.dtype for x in sides)}
        if len(dtypes) > 1 or min(ranks) < 2 or (name == "MatMul" and ranks != {2}):
            raise Unsupported
        a, b = (
            x.swap_last_axes() if site.attrs[flag] else x
            for x, flag in zip(sides, flags, strict=True)
        )
        [length] = tape.merge(a.shape[-1:], b.shape[-2:-1])
        a, b = a.narrow(-1, 0, length), b.narrow(-2, 0, length)
        if name == "BatchMatMul":
            tape.merge(a.shape[:-2], b.shape[:-2])
        return tape.multiply(*tape.with_same_batches(tape.factor(a), b))

    return Lowering(rule, "sum")


@builtin(
    "MatMul",
    inputs=["a: T", "b: T"],
    outputs=["product: T"],
    attrs=[
        "transpose_a: bool = false",
        "transpose_b: bool = false",
        type_attr("T", NUMBERS - {"int8", "int16"}),
        "grad_a: bool = false",
        "grad_b: bool = false",
    ],
    shape_fn=_matmul_shape,
    lowering=_product_lowering("MatMul", "transpose_a", "transpose_b"),
    cost=product_cost,
)
def _matmul(a: Array, b: Array, *, xp: ModuleType, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError("a and b must be matrices")
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    if a.itemsize > 2:
        return xp.matmul(a, b)
    return xp.matmul(widened(a), widened(b)).astype(a.dtype, copy=False)


def _product_plane(c: InferenceContext) -> tuple[Dim, Dim]:
    """Return the rows and columns of a batched product's matrices, and check the inner sizes."""
    x, y = c.input(0), c.input(1)
    for what, shape in (("x", x), ("y", y)):
        if shape.rank in (0, 1):
            raise InvalidArgumentError(
                f"{what} must hold matrices, but has shape {shape}; for `@` to take a vector,"
                " its rank must be known before the run"
            )
    rows, columns = (x[-1], x[-2]) if c.get_attr("adj_x") else (x[-2], x[-1])
    inner, width = (y[-1], y[-2]) if c.get_attr("adj_y") else (y[-2], y[-1])
    if d.provably_differ(columns, inner):
        raise InvalidArgumentError(f"x has {columns} columns but y has {inner} rows")
    return rows, width


def _batch_matmul_shape(c: InferenceContext) -> None:
    x, y, plane = c.input(0), c.input(1), _product_plane(c)
    if x.dims is not None and y.dims is not None:
        c.set_output(0, [*broadcast(x[:-2], y[:-2]), *plane])


def batch_matmul_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return math.prod(output[:-2]) * product_cost([shape[-2:] for shape in inputs], output[-2:])


def _for_blas(xp: ModuleType, x: Array) -> Any:
    """Return `x` with dense rows or columns, which NumPy before 2.3 needs in order to use BLAS."""
    return x if x.itemsize in x.strides[-2:] else xp.ascontiguousarray(x)


def stacked_product(xp: ModuleType, x: Array, y: Array) -> Any:
    """Return `x @ y`. A stack of matrices times a single matrix takes only one call to BLAS."""
    if y.ndim > 2 or x.ndim == 2:
        return xp.matmul(_for_blas(xp, x), _for_blas(xp, y))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return xp.matmul(_for_blas(xp, rows), _for_blas(xp, y)).reshape(*x.shape[:-1], y.shape[1])


def _adjoint(x: Array) -> Array:
    return (x.conj() if x.dtype.kind == "c" else x).swapaxes(-1, -2)


def _batch_product(
    name: str, types: str, attrs: list[str], shape_fn: ShapeFn
) -> Callable[[Any], Any]:
    """Register a batched product. `types` names the type attrs of x, y and the output."""
    x, y, output = types.split()
    return builtin(
        name,
        inputs=[f"x: {x}", f"y: {y}"],
        outputs=[f"output: {output}"],
        attrs=[
            *attrs,
            *(f"{flag}: bool = false" for flag in ("adj_x", "adj_y", "grad_x", "grad_y")),
        ],
        shape_fn=shape_fn,
        lowering=_product_lowering(name, "adj_x", "adj_y"),
        cost=batch_matmul_cost,
    )


_ONE_TYPE = [type_attr("T", NUMBERS - {"int8"})]


@_batch_product("BatchMatMulV2", "T T T", _ONE_TYPE, _batch_matmul_shape)
def _batch_matmul(x: Array, y: Array, *, xp: ModuleType, adj_x: bool, adj_y: bool) -> Any:
    if x.ndim < 2 or y.ndim < 2:
        raise InvalidArgumentError("x and y must hold matrices")
    left, right = _adjoint(x) if adj_x else x, _adjoint(y) if adj_y else y
    return stacked_product(xp, widened(left), widened(right)).astype(x.dtype, copy=False)


def _equal_batches_shape(c: InferenceContext) -> None:
    plane = _product_plane(c)
    if batch := c.input(0)[:-2].merge(c.input(1)[:-2]):
        c.set_output(0, [*batch, *plane])


@_batch_product("BatchMatMul", "T T T", _ONE_TYPE, _equal_batches_shape)
def _equal_batches(x: Array, y: Array, *, xp: ModuleType, adj_x: bool, adj_y: bool) -> Any:
    if x.shape[:-2] != y.shape[:-2]:
        raise InvalidArgumentError("x and y must have the same batch axes")
    return _batch_matmul(x, y, xp=xp, adj_x=adj_x, adj_y=adj_y)


def _mixed_types_shape(c: InferenceContext) -> None:
    for source in map(c.get_attr, ("Ta", "Tb")):
        if not np.can_cast(source, target := c.get_attr("Tout")):
            raise InvalidArgumentError(f"Tout is {target}, which cannot hold every {source}")
    _batch_matmul_shape(c)


@_batch_product(
    "BatchMatMulV3",
    "Ta Tb Tout",
    [type_attr(name, NUMBERS) for name in ("Ta", "Tb", "Tout")],
    _mixed_types_shape,
)
def _mixed_types(*inputs: Array, xp: ModuleType, adj_x: bool, adj_y: bool, Tout: DType) -> Any:
    x, y = (array.astype(Tout, copy=False) for array in inputs)
    return _batch_matmul(x, y, xp=xp, adj_x=adj_x, adj_y=adj_y)


def matmul(
    a: TensorLike,
    b: TensorLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the matrix product `a @ b`, with each operand transposed first if asked.

    An [m, k] matrix times a [k, n] one gives [m, n]. As in NumPy, the axes before the last two are
    batch axes, which broadcast, and either operand may be a vector. A tensor of unknown rank must
    not turn out to be a vector.
    """
    return operators.matmul(a, b, transpose_a, transpose_b, name)


# A sum of this many products of differences between bytes is still exact in float32.
_EXACT_TERMS = 2**24 // 255**2


def _integer_product_dims(a: Shape, b: Shape, a_zero: Shape, b_zero: Shape) -> Shape:
    for what, matrices, zero, inner in (("a", a, a_zero, -1), ("b", b, b_zero, -2)):
        if matrices.rank in (0, 1):
            raise InvalidArgumentError(f"{what} must hold matrices, but has shape {matrices}")
        if zero and len(zero) >= -inner and d.provably_differ(zero[inner], 1):
            raise InvalidArgumentError(f"the zero point of {what} cannot vary within a sum")
    if d.provably_differ(a[-1], b[-2]):
        raise InvalidArgumentError(f"a has {a[-1]} columns but b has {b[-2]} rows")
    a, b = broadcast(a, a_zero), broadcast(b, b_zero)
    return Shape([*broadcast(a[:-2], b[:-2]), a[-2], b[-1]] if a and b else None)


def _integer_product_shape(c: InferenceContext) -> None:
    c.set_output(0, _integer_product_dims(*map(c.input, range(4))))


def _lower_integer_product(
    site: Site, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
) -> AbstractArray:
    if min(a.ndim, b.ndim) < 2:
        raise Unsupported
    tape = site.tape
    [length] = tape.merge(a.shape[-1:], b.shape[-2:-1])
    tape.require(*[equal(size, 1) for size in (*a_zero.shape[-1:], *b_zero.shape[-2:-1])])
    a_zero = a_zero.narrow(-1, 0, 1) if a_zero.ndim >= 1 else a_zero
    b_zero = b_zero.narrow(-2, 0, 1) if b_zero.ndim >= 2 else b_zero
    return tape.multiply_integers(a.narrow(-1, 0, length), b.narrow(-2, 0, length), a_zero, b_zero)


@builtin(
    "fx.MatMulInteger",
    inputs=["a: Ta", "b: Tb", "a_zero: Ta", "b_zero: Tb"],
    outputs=["product: int32"],
    attrs=["Ta: {int8, uint8}", "Tb: {int8, uint8}"],
    shape_fn=_integer_product_shape,
    lowering=Lowering(_lower_integer_product, "sum"),
    cost=lambda inputs, output: batch_matmul_cost(inputs[:2], output),
)
def _integer_product(a: Array, b: Array, a_zero: Array, b_zero: Array) -> Any:
    """Return `(a - a_zero) @ (b - b_zero)` for quantised matrices.

    BLAS has no integer products, so this adds up float32 products that are short enough to be
    exact.
    """
    shape: Any = _integer_product_dims(*[Shape(x.shape) for x in (a, b, a_zero, b_zero)]).dims
    total = np.zeros(shape, np.int32)
    for start in range(0, a.shape[-1], _EXACT_TERMS):
        part = slice(start, start + _EXACT_TERMS)
        left = np.subtract(a[..., part], a_zero, dtype=np.float32)
        right = np.subtract(b[..., part, :], b_zero, dtype=np.float32)
        total += stacked_product(np, left, right).astype(np.int32)
    return total
