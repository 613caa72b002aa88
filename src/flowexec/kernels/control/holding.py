"""What the ops that hold subgraphs have in common."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.facts import Facts
from flowexec.graph.building import add_node, build, graph_for
from flowexec.graph.feedable import node_relying_on
from flowexec.graph.node import Node, node_error
from flowexec.graph.scopes import checked_name, current_scope, scope_with
from flowexec.graph.subgraph import Subgraph, all_nodes, subgraphs
from flowexec.graph.tensor import Tensor, TensorLike, type_of
from flowexec.kernels.array.sources import constant

# What a function may give where one tensor is meant. A list or a tuple is several.
Value: TypeAlias = Tensor | Array | np.generic | complex | str | bytes
# Results that need no converting, and so come back as the type that they have.
_Nested: TypeAlias = "Tensor | Node | Sequence[_Nested] | Mapping[Any, _Nested]"
Results = TypeVar("Results", bound=_Nested)

EMIT = "fx.Emit"

_PLAIN = str, bytes, np.ndarray
# The builders whose bodies cannot emit, by op, each with the reason.
_CANNOT_EMIT = {
    "Batched": "fx.batched, whose body runs once for several steps",
    "fx.Guarded": "fx.guarded, whose body may be shared, repeated or skipped",
    "MapRows": "fx.map_fn, whose rows run in no fixed order",
}


def new_subgraphs(op: str, name: str | None, *roles: str) -> list[Subgraph]:
    """Empty subgraphs for the node that is about to be added. Call it under `all_or_nothing`."""
    graph = graph_for([])
    wanted = current_scope.get().prefix + (op if name is None else checked_name(name))
    return [Subgraph(graph, f"{graph._names.free(wanted)}/{role}/") for role in roles]


def add_holder(op: str, operands: Sequence[Any], attrs: dict[str, Any], name: str | None) -> Node:
    """Add a node whose subgraphs, in `attrs`, are finished."""
    held = [x for x in attrs.values() if isinstance(x, Subgraph)]
    for subgraph in held:
        _keep_emits(op, subgraph)
    waits = [node for x in held for node in x.waits_for]
    after = dict.fromkeys([*current_scope.get().control_inputs, *waits])
    with scope_with(control_inputs=tuple(after)):
        return build(REGISTRY.op(op), operands, attrs, name)


def emits(node: Node) -> bool:
    """Return whether the node is an emit, or holds one at any depth."""
    return node.op == EMIT or any(x.op == EMIT for y in subgraphs(node) for x in all_nodes(y))


def _keep_emits(op: str, subgraph: Subgraph) -> None:
    """Have each run of a subgraph run all its emits, or refuse them if `op` can have none."""
    if not (emitting := list(filter(emits, subgraph.nodes))):
        return
    if where := _CANNOT_EMIT.get(op):
        first = next(x for x in all_nodes(subgraph) if x.op == EMIT)
        reason = f"fx.emit cannot be used inside {where}; emit its result instead"
        raise node_error(first, InvalidArgumentError(reason), "build")
    subgraph.targets = list(dict.fromkeys([*subgraph.targets, *emitting]))


def here(value: TensorLike, dtype: DType | None = None) -> Tensor:
    """`value` as a tensor of the graph being built. A plain one takes `dtype`."""
    if value is None or isinstance(value, Node):
        raise InvalidArgumentError(f"expected a tensor or a value, but got {value!r}")
    if isinstance(value, Tensor):
        return graph_for([])._capture(value)
    tensor = constant(value, dtype)
    # Such as a generator or a dataclass: the tensors in it would never be computed.
    is_opaque = tensor.dtype.hasobject and not tensor.shape.rank and not isinstance(value, _PLAIN)
    if is_opaque and dtype is None:
        raise InvalidArgumentError(
            f"expected a tensor or a value, but got {reprlib.repr(value)}; put several in a tuple,"
            " or an object that is meant as data in fx.constant"
        )
    return tensor


def arguments(values: Any, are_several: bool, what: str) -> list[Tensor]:
    """The tensors that a builder passes to its function."""
    items = list(values) if are_several else [values]
    if any(isinstance(item, Mapping) for item in items):  # It would become one opaque object.
        raise InvalidArgumentError(f"{what} cannot hold a dict; pass its values in a tuple")
    return list(map(here, items))


def as_condition(value: TensorLike, what: str) -> Tensor:
    tensor = here(value)
    if tensor.dtype.kind != "b" or tensor.shape.rank:
        raise InvalidArgumentError(
            f"{what} must be one bool, but is {type_of(tensor)}; compare it, or reduce it"
        )
    return tensor if tensor.shape.rank == 0 else add_node("EnsureShape", tensor, shape=[])


def require_callable(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise InvalidArgumentError(f"{name} must be a function, but is {function!r}")
        if inspect.iscoroutinefunction(function):
            raise InvalidArgumentError(
                f"{name} is called once, to build nodes, so it cannot be async; to await it in each"
                " step, make it an @fx.op"
            )


def call(name: str, function: Callable[..., Any], *tensors: Tensor) -> Any:
    """What a user's function builds. An error in its own code passes unchanged."""
    try:
        return function(*tensors)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        given = "one argument for each tensor" if tensors else "no arguments"
        raise InvalidArgumentError(f"{name} is called with {given}, but {error}") from None


def check_signature(
    c: InferenceContext, attr: str, inputs: Sequence[DType], outputs: Sequence[DType] | None
) -> None:
    subgraph: Subgraph = c.get_attr(attr)
    for tensors, dtypes in [(subgraph.inputs, inputs), (subgraph.outputs, outputs)]:
        if dtypes is not None and [x.dtype for x in tensors] != list(dtypes):
            has, needs = [str(x.dtype) for x in tensors], list(map(str, dtypes))
            raise InvalidArgumentError(f"{attr} has the dtypes {has} where {needs} are needed")


def note_values_relied_on(c: InferenceContext, attr: str, passed_on: Mapping[int, int]) -> None:
    """An input cannot be fed if a shape inside the subgraph was worked out from its value."""
    parameters = c.get_attr(attr).inputs
    for parameter, index in passed_on.items():
        if node_relying_on(parameters[parameter]):
            c.input_value(index)


def truth(x: Array) -> bool:
    """As TensorFlow has it: a scalar counts by its value, and any other by having elements."""
    return bool(x.size if x.ndim else x)


def set_output(c: InferenceContext, index: int, facts: Facts) -> None:
    """State that an output is like a tensor of a subgraph, in all but its value."""
    c.set_output(index, facts.tracked_shape)
    c._lists[index] = facts.items
