"""Define If, which runs one of two subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.control import Body, ControlKernel, Schedule, SubgraphRuns
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import common_facts
from flowexec.core.types.shapes import Shape
from flowexec.core.types.sizes import Sizes
from flowexec.core.types.structure import flatten, paired_leaves
from flowexec.graph.building import all_or_nothing
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor, TensorLike, type_of
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.control.subgraph_ops import Results, Value, in_current_graph
from flowexec.kernels.define import builtin_class

_BRANCHES = "else_branch", "then_branch"


class _If(ControlKernel):
    repeats = False

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        pass

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        return {index: index + 1 for index in range(len(attrs["Tin"]))}

    def run(self, bodies: Mapping[str, Body], inputs: list[Array], sizes: Sizes) -> list[Array]:
        return bodies[_BRANCHES[subgraph_ops.truth(inputs.pop(0))]](inputs, sizes)

    def schedule(self, inputs: list[Array], sizes: Sizes) -> Schedule:
        return (
            yield SubgraphRuns(_BRANCHES[subgraph_ops.truth(inputs.pop(0))], [(inputs, sizes)])
        )[0]


def _if_shape(c: InferenceContext) -> None:
    for attr in _BRANCHES:
        subgraph_ops.check_signature(c, attr, c.get_attr("Tin"), c.get_attr("Tout"))
        subgraph_ops.note_values_relied_on(c, attr, _If.passed_on(c._attrs))
    for index, (a, b) in enumerate(zip(*(c.get_attr(x).outputs for x in _BRANCHES), strict=True)):
        subgraph_ops.set_output(c, index, common_facts(a._facts, b._facts))


builtin_class(
    "If",
    inputs=["cond: Tcond", "input: Tin"],
    outputs=["output: Tout"],
    attrs=[
        "Tcond: type",
        "Tin: list(type)",
        "Tout: list(type)",
        "then_branch: func",
        "else_branch: func",
    ],
    shape_fn=_if_shape,
)(_If)


def add_if(
    condition: Tensor,
    arguments: Sequence[Tensor],
    then: Subgraph,
    otherwise: Subgraph,
    name: str | None,
) -> Node:
    """Finish two branches that have a parameter for each argument, and add their node."""
    captured = all_captures(then, otherwise)
    then.finish(captured)
    otherwise.finish(captured)
    dtypes = [x.dtype for x in then.outputs]
    attrs = {"then_branch": then, "else_branch": otherwise, "Tout": dtypes}
    return subgraph_ops.add_subgraph_node("If", [condition, [*arguments, *captured]], attrs, name)


@overload
def cond(
    pred: TensorLike,
    then_fn: Callable[[], Value],
    else_fn: Callable[[], object],
    *,
    same_shapes: bool = True,
    name: str | None = None,
) -> Tensor: ...


@overload
def cond(
    pred: TensorLike,
    then_fn: Callable[[], Results],
    else_fn: Callable[[], object],
    *,
    same_shapes: bool = True,
    name: str | None = None,
) -> Results: ...


@overload
def cond(
    pred: TensorLike,
    then_fn: Callable[[], object],
    else_fn: Callable[[], object],
    *,
    same_shapes: bool = True,
    name: str | None = None,
) -> Any: ...


def cond(
    pred: TensorLike,
    then_fn: Callable[[], Any],
    else_fn: Callable[[], Any],
    *,
    same_shapes: bool = True,
    name: str | None = None,
) -> Any:
    """Run what `then_fn` builds if the scalar bool `pred` is true, or else what `else_fn` builds.

    Each function is called once, now, to build its nodes. In a step, the branch that is not taken
    runs nothing. Both functions return tensors of the same dtypes, alone or in lists, tuples and
    dicts. Their shapes may clash only with `same_shapes=False`. Where they return a node or None,
    the result has the new If node, to fetch or to depend on.
    """
    with all_or_nothing("If", name, pred):
        subgraph_ops.require_callable(then_fn=then_fn, else_fn=else_fn)
        condition = subgraph_ops.as_condition(pred, "pred")
        then, otherwise = subgraph_ops.new_subgraphs("If", name, "then", "else")
        with then.building():
            first = subgraph_ops.call("then_fn", then_fn)
        with otherwise.building():
            second = subgraph_ops.call("else_fn", else_fn)
        firsts: list[Any] = []
        rebuild, seconds = flatten(first, firsts), paired_leaves(first, second)
        if seconds is None or list(map(_is_value, firsts)) != list(map(_is_value, seconds)):
            raise InvalidArgumentError(
                f"the branches must return one structure, but then_fn gives {first!r} and else_fn"
                f" gives {second!r}"
            )
        _set_results(then, firsts, seconds)
        _set_results(otherwise, seconds, firsts)
        for index, pair in enumerate(zip(then.outputs, otherwise.outputs, strict=True)):
            _check_pair(index, *pair, same_shapes)
        node = add_if(condition, [], then, otherwise, name)
        outputs = iter(node.outputs)
        return rebuild(next(outputs) if _is_value(leaf) else node for leaf in firsts)


def _is_value(leaf: object) -> bool:
    return leaf is not None and not isinstance(leaf, Node)


def _set_results(branch: Subgraph, leaves: list[Any], others: list[Any]) -> None:
    """Make `leaves` the results of `branch`, given the `others` that the other branch returns.

    A plain value takes the dtype of the other branch's result in the same position.
    """
    with branch.building():
        for leaf, other in zip(leaves, others, strict=True):
            if _is_value(leaf):
                branch.outputs.append(in_current_graph(leaf, _dtype_beside(leaf, other)))
            elif leaf is not None and branch._control_input_for(leaf):
                branch.targets.append(leaf)


def _dtype_beside(leaf: object, other: Any) -> Any:
    """Return the dtype that the plain value `leaf` takes to match `other`, or None for its own."""
    if isinstance(other, Tensor) or (hasattr(other, "dtype") and not hasattr(leaf, "dtype")):
        return other.dtype
    return "float32" if type(leaf) is int and type(other) is float else None


def _check_pair(index: int, a: Tensor, b: Tensor, same_shapes: bool) -> None:
    both = f"result {index} is {type_of(a)} in then_fn but {type_of(b)} in else_fn"
    if a.dtype != b.dtype:
        raise InvalidArgumentError(f"{both}; nothing is promoted, so use fx.cast")
    try:
        if same_shapes:
            a.shape.merge(b.shape)
    except InvalidArgumentError:
        raise InvalidArgumentError(f"{both}; if that is meant, pass same_shapes=False") from None
