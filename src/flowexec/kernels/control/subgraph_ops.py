"""This module has what the ops with subgraphs share, in their builders and shape functions."""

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
from flowexec.graph.building import add_node, build, current_graph
from flowexec.graph.feedable import node_relying_on
from flowexec.graph.node import Node, node_error
from flowexec.graph.scopes import checked_name, current_scope, scope_with
from flowexec.graph.subgraph import Subgraph, all_nodes, subgraphs
from flowexec.graph.tensor import Tensor, TensorLike, type_of
from flowexec.kernels.array.sources import constant

# A function may return any of these for one tensor. A list or a tuple stands for several.
Value: TypeAlias = Tensor | Array | np.generic | complex | str | bytes
# These results need no converting, so a builder returns the same type that the function did.
_Nested: TypeAlias = "Tensor | Node | Sequence[_Nested] | Mapping[Any, _Nested]"
Results = TypeVar("Results", bound=_Nested)

EMIT = "fx.Emit"

_PLAIN = str, bytes, np.ndarray
# For each op whose body cannot emit, this names its builder and gives the reason.
_CANNOT_EMIT = {
    "Batched": "fx.batched, whose body runs once for several steps",
    "fx.Guarded": "fx.guarded, whose body may be shared, repeated or skipped",
    "MapRows": "fx.map_fn, whose rows run in no fixed order",
}


def new_subgraphs(op: str, name: str | None, *roles: str) -> list[Subgraph]:
    """Return an empty subgraph for each role, named after the node that is about to be added.

    Call this under `all_or_nothing`.
    """
    graph = current_graph()
    wanted = current_scope.get().prefix + (op if name is None else checked_name(name))
    return [Subgraph(graph, f"{graph._names.free(wanted)}/{role}/") for role in roles]


def add_subgraph_node(
    op: str, operands: Sequence[Any], attrs: dict[str, Any], name: str | None
) -> Node:
    """Add a node whose finished subgraphs are in `attrs`, after the nodes that they wait for."""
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
    """Make every emit in `subgraph` one of its targets, or refuse emits if `op` can have none."""
    if not (emitting := list(filter(emits, subgraph.nodes))):
        return
    if where := _CANNOT_EMIT.get(op):
        first = next(x for x in all_nodes(subgraph) if x.op == EMIT)
        reason = f"fx.emit cannot be used inside {where}; emit its result instead"
        raise node_error(first, InvalidArgumentError(reason), "build")
    subgraph.targets = list(dict.fromkeys([*subgraph.targets, *emitting]))


def in_current_graph(value: TensorLike, dtype: DType | None = None) -> Tensor:
    """Return `value` as a tensor of the graph being built. A plain value takes `dtype`."""
    if value is None or isinstance(value, Node):
        raise InvalidArgumentError(f"expected a tensor or a value, but got {value!r}")
    if isinstance(value, Tensor):
        return current_graph()._capture(value)
    tensor = constant(value, dtype)
    # A generator or a dataclass would become one object, and the tensors in it would never run.
    is_opaque = tensor.dtype.hasobject and not tensor.shape.rank and not isinstance(value, _PLAIN)
    if is_opaque and dtype is None:
        raise InvalidArgumentError(
            f"expected a tensor or a value, but got {reprlib.repr(value)}; put several in a tuple,"
            " or an object that is meant as data in fx.constant"
        )
    return tensor


def arguments(values: Any, are_several: bool, what: str) -> list[Tensor]:
    """Return the tensors that a builder passes to the user's function."""
    items = list(values) if are_several else [values]
    if any(isinstance(item, Mapping) for item in items):  # It would become one opaque object.
        raise InvalidArgumentError(f"{what} cannot hold a dict; pass its values in a tuple")
    return list(map(in_current_graph, items))


def as_condition(value: TensorLike, what: str) -> Tensor:
    """Return `value` as a scalar bool tensor. If its rank is unknown, each step checks it."""
    tensor = in_current_graph(value)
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
    """Call a user's function to build its nodes, and explain a signature that does not fit.

    An error that the function's own code raises passes unchanged.
    """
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
    """Refuse the subgraph in `attr` unless it takes and gives these dtypes. None allows any."""
    subgraph: Subgraph = c.get_attr(attr)
    for tensors, dtypes in [(subgraph.inputs, inputs), (subgraph.outputs, outputs)]:
        if dtypes is not None and [x.dtype for x in tensors] != list(dtypes):
            has, needs = [str(x.dtype) for x in tensors], list(map(str, dtypes))
            raise InvalidArgumentError(f"{attr} has the dtypes {has} where {needs} are needed")


def note_values_relied_on(c: InferenceContext, attr: str, passed_on: Mapping[int, int]) -> None:
    """Mark each input whose value a shape in the subgraph relies on, so that it cannot be fed.

    `passed_on` maps parameters to the node's inputs. Asking for an input's value is what marks it.
    """
    parameters = c.get_attr(attr).inputs
    for parameter, index in passed_on.items():
        if node_relying_on(parameters[parameter]):
            c.input_value(index)


def truth(x: Array) -> bool:
    """Return whether a scalar is nonzero, or any other array has elements, as TensorFlow does."""
    return bool(x.size if x.ndim else x)


def set_output(c: InferenceContext, index: int, facts: Facts) -> None:
    """Give an output the facts of a tensor in a subgraph, except for its value."""
    c.set_output(index, facts.tracked_shape)
    c._lists[index] = facts.items
