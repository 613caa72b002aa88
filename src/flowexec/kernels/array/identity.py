"""Define the ops that pass their input on unchanged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowexec.core.ops.context import ComputeContext
from flowexec.core.ops.inference import InferenceContext, ShapeFn, unchanged_shape
from flowexec.core.ops.kernel import AsyncOpKernel
from flowexec.core.ops.lowering import Lowering
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import NUMBERS, Array
from flowexec.core.types.shapes import Shape, ShapeLike
from flowexec.core.types.sizes import Sizes
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, builtin_class, type_attr
from flowexec.kernels.inputs import same_elements


def same_shapes(c: InferenceContext) -> None:
    """Give each output the shape of its input."""
    for index, x in enumerate(c._inputs):
        c.set_output(index, x.shape)
        if x.items is not None:
            c._lists[index] = x.items


def _identity_op(name: str, *attrs: str, shape_fn: ShapeFn = same_shapes) -> Callable[[Any], Any]:
    return builtin(
        name,
        inputs=["input: T"],
        outputs=["output: T"],
        attrs=["T: type", *attrs],
        shape_fn=shape_fn,
        value_fn=same_elements,
        lowering=Lowering(lambda site, x: x) if shape_fn is same_shapes else None,
        is_view=True,
    )


@_identity_op("Identity")
@_identity_op("Snapshot")
@_identity_op("StopGradient")
@_identity_op("PreventGradient", "message: string = ''")
def _identity(x: Array) -> Array:
    return x


def identity(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x` unchanged, as a tensor with a new name or new control dependencies."""
    return add_node("Identity", x, name=name)


def stop_gradient(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `x` unchanged, but block its gradient if the graph is later trained in TensorFlow."""
    return add_node("StopGradient", x, name=name)


def _identity_n_value(c: InferenceContext) -> list[list[Dim] | None]:
    dtypes = c.get_attr("T")
    return [c.input_dims(i) if dtype.kind == "i" else None for i, dtype in enumerate(dtypes)]


@builtin(
    "IdentityN",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["T: list(type) >= 1"],
    shape_fn=same_shapes,
    value_fn=_identity_n_value,
    lowering=Lowering(lambda site, *xs: xs),
    is_view=True,
    viewed_input=lambda output: output,
)
def _identity_n(*inputs: Array) -> tuple[Array, ...]:
    return inputs


def _ensure_shape_shape(c: InferenceContext) -> None:
    declared = c.get_attr("shape")
    shape = declared.merge(c.input(0))
    if declared:  # A size that the user declared is replaced only by a known int.
        pairs = zip(declared, shape, strict=True)
        shape = Shape([x if own is None or isinstance(x, int) else own for own, x in pairs])
    c.set_output(0, shape)


@_identity_op("EnsureShape", "shape: shape", shape_fn=_ensure_shape_shape)
def _ensure_shape(x: Array, *, shape: Shape, sizes: Sizes) -> Array:
    sizes.check(x.shape, shape)
    return x


def ensure_shape(x: TensorLike, shape: ShapeLike, *, name: str | None = None) -> Tensor:
    """Return `x` with its dimensions named or fixed as in `shape`, which each step then checks."""
    return add_node("EnsureShape", x, shape=shape, name=name)


def _with_default_shape(c: InferenceContext) -> None:
    c.get_attr("shape").merge(c.input(0))
    c.set_output(0, c.get_attr("shape"))  # A feed need not be shaped like the default.


# This op has no value function, since a tensor whose value a shape relies on cannot be fed.
builtin(
    "PlaceholderWithDefault",
    inputs=["input: dtype"],
    outputs=["output: dtype"],
    attrs=["dtype: type", "shape: shape"],
    shape_fn=_with_default_shape,
    is_view=True,
)(_ensure_shape)


def placeholder_with_default(
    default: TensorLike, shape: ShapeLike, *, name: str | None = None
) -> Tensor:
    """Add an input that takes the value `default` in a step that does not feed it.

    Both the default and a feed must fit `shape`.
    """
    return add_node("PlaceholderWithDefault", default, shape=shape, name=name)


@builtin_class(
    "TestAsyncIdentity",
    inputs=["in: T"],
    outputs=["out: T"],
    attrs=[type_attr("T", NUMBERS - {"uint16", "uint64"})],
    shape_fn=unchanged_shape,
)
class _AsyncIdentity(AsyncOpKernel):
    def compute_async(self, ctx: ComputeContext, done: Callable[[], None]) -> None:
        ctx.set_output(0, ctx.input(0))
        done()


def async_identity(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Pass `x` through a done-callback kernel, which makes the smallest possible async node."""
    return add_node("TestAsyncIdentity", x, name=name)
