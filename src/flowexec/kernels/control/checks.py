"""Define the ops that fail a step whose data is wrong."""

from __future__ import annotations

from types import ModuleType

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import unchanged_shape
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.graph.building import add_node, build
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import builtin, output_cost, type_attr
from flowexec.kernels.inputs import require_rank


@builtin(
    "CheckNumerics",
    inputs=["tensor: T"],
    outputs=["output: T"],
    attrs=[type_attr("T", FLOATS), "message: string"],
    shape_fn=unchanged_shape,
    is_view=True,
    cost=output_cost,
)
def _check_numerics(x: Array, *, xp: ModuleType, message: str | bytes) -> Array:
    if xp.isfinite(x).all():
        return x
    counts = {"NaN": int(xp.isnan(x).sum()), "infinite": int(xp.isinf(x).sum())}
    found = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    raise InvalidArgumentError(f"{_text(message)}: found {found} among {x.size} values")


def check_numerics(
    x: TensorLike, message: str = "not all finite", *, name: str | None = None
) -> Tensor:
    """Return `x` unchanged, but fail the step with `message` if `x` holds a NaN or an infinity."""
    return add_node("CheckNumerics", x, message=message, name=name)


def _text(item: object) -> str:
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)


def _summary(x: Array, most: int) -> str:
    if not x.ndim:
        return _text(x[()])
    shown = [_text(item) for item in x.flat[: None if most < 0 else most]]
    return f"[{' '.join(shown + ['...'] * (len(shown) < x.size))}]"


@builtin(
    "Assert",
    inputs=["condition: bool", "data: T"],
    attrs=["T: list(type) >= 1", "summarize: int = 3"],
    shape_fn=lambda c: require_rank(c.input(0), "the condition", 0),
    host_memory=["condition", "data"],
    pure=False,
)
def _assert(condition: Array, *data: Array, summarize: int) -> None:
    require_rank(condition.shape, "the condition", 0)
    if not condition:
        raise InvalidArgumentError(
            f"assertion failed: {' '.join(_summary(x, summarize) for x in data)}"
        )


def assert_that(
    condition: TensorLike, *data: TensorLike, summarize: int = 3, name: str | None = None
) -> Node:
    """Add a node that fails the step unless the scalar `condition` is true.

    The node runs only in a step that fetches it or depends on it. The error shows `data`, which may
    mix text and tensors. It shows `summarize` elements of each tensor, or all of them if
    `summarize` is -1.
    """
    operands = [condition, data or ["the condition is false"]]
    return build(REGISTRY.op("Assert"), operands, {"summarize": summarize}, name)
