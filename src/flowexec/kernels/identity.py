"""Ops that pass their input on unchanged."""

from __future__ import annotations

from collections.abc import Callable

from flowexec.core.context import ComputeContext
from flowexec.core.dtypes import NUMBERS, Array
from flowexec.core.inference import InferenceContext, unchanged_shape
from flowexec.core.kernel import AsyncOpKernel, KernelDef
from flowexec.core.op_def import OpDef
from flowexec.core.registry import REGISTRY
from flowexec.core.shapes import Shape, ShapeLike
from flowexec.core.sizes import Sizes
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, same_elements, type_attr


@builtin(
    "Identity",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["T: type"],
    shape_fn=unchanged_shape,
    value_fn=same_elements,
    is_view=True,
)
def _identity(x: Array) -> Array:
    return x


def identity(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`x` itself, under a new name or new control dependencies."""
    return add_node("Identity", x, name=name)


def _ensure_shape_shape(c: InferenceContext) -> None:
    c.set_output(0, c.get_attr("shape").merge(c.input(0)))


@builtin(
    "EnsureShape",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["shape: shape", "T: type"],
    shape_fn=_ensure_shape_shape,
    value_fn=same_elements,
    is_view=True,
)
def _ensure_shape(x: Array, *, shape: Shape, sizes: Sizes) -> Array:
    sizes.check(x.shape, shape)
    return x


def ensure_shape(x: TensorLike, shape: ShapeLike, *, name: str | None = None) -> Tensor:
    """`x`, with its dimensions named or pinned as in `shape`. Each step checks that they hold."""
    return add_node("EnsureShape", x, shape=shape, name=name)


class _AsyncIdentity(AsyncOpKernel):
    def compute_async(self, ctx: ComputeContext, done: Callable[[], None]) -> None:
        ctx.set_output(0, ctx.input(0))
        done()


REGISTRY.add_op(
    OpDef.parse(
        "TestAsyncIdentity",
        inputs=["in: T"],
        outputs=["out: T"],
        attrs=[type_attr("T", NUMBERS - {"uint16", "uint64"})],
        shape_fn=unchanged_shape,
    )
)
REGISTRY.add_kernel(KernelDef("TestAsyncIdentity", _AsyncIdentity))


def async_identity(x: TensorLike, *, name: str | None = None) -> Tensor:
    """`x`, passed through a done-callback kernel: the smallest async node there is."""
    return add_node("TestAsyncIdentity", x, name=name)
