"""Define the ops that take no inputs."""

from __future__ import annotations

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import Lowering
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.arrays import convert, in_natural_dtype
from flowexec.core.types.dtypes import Array, DTypeLike, as_dtype
from flowexec.core.types.shapes import ShapeLike
from flowexec.graph.building import add_node, all_or_nothing, build, size_as_tensor
from flowexec.graph.node import Node, builder_error
from flowexec.graph.size_tensors import holds_sizes
from flowexec.graph.tensor import Tensor
from flowexec.kernels.define import builtin


def _const_shape(c: InferenceContext) -> None:
    value = c.get_attr("value")
    if value.dtype != c.get_attr("dtype"):
        raise InvalidArgumentError(f"value is {value.dtype}, but dtype is {c.get_attr('dtype')}")
    c.set_output(0, value.shape)


@builtin(
    "Const",
    outputs=["output: dtype"],
    attrs=["value: tensor", "dtype: type"],
    shape_fn=_const_shape,
    value_fn=lambda c: c.get_attr("value"),
    # Only a constant that has control inputs is left to be compiled.
    lowering=Lowering(lambda site: site.tape.constant(site.attrs["value"]), "other"),
    on_sizes=lambda site: site.attrs["value"],
)
def _const(*, value: Array) -> Array:
    return value


def constant(value: object, dtype: DTypeLike | None = None, *, name: str | None = None) -> Tensor:
    """Add a tensor that always holds a copy of `value`.

    With no `dtype`, an array keeps its own dtype, and Python numbers become float32 or int32 if
    they fit. A named size in `value` is read anew in each step.
    """
    if holds_sizes(value) and not (dtype is not None and as_dtype(dtype).hasobject):
        with all_or_nothing("Const", name):
            return add_node("Identity", size_as_tensor(value, dtype or "int32"), name=name)
    try:
        # The array is copied when it becomes an attr.
        array = in_natural_dtype(value) if dtype is None else convert(value, as_dtype(dtype))
    except InvalidArgumentError as error:
        raise builder_error(error, "Const", name) from None
    return add_node("Const", value=array, dtype=array.dtype, name=name)


# Placeholder has no kernel: planning refuses a step that needs one which is not fed.
REGISTRY.add_op(
    OpDef.parse(
        "Placeholder",
        inputs=[],
        outputs=["output: dtype"],
        attrs=["dtype: type", "shape: shape = None"],
        shape_fn=lambda c: c.set_output(0, c.get_attr("shape")),
    )
)


def placeholder(dtype: DTypeLike, shape: ShapeLike = None, *, name: str | None = None) -> Tensor:
    """Add an input, which each step that needs it must feed.

    `shape` lists ints, names, and None for any size. A `shape` of None allows any shape.
    """
    return add_node("Placeholder", dtype=dtype, shape=shape, name=name)


@builtin("NoOp")
def _no_op() -> None:
    pass


def no_op(*, name: str | None = None) -> Node:
    """Add a node that does nothing, which under `control_dependencies` groups other nodes."""
    return build(REGISTRY.op("NoOp"), [], {}, name)
