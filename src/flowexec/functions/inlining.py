"""Serve a call with tensors, by adding the function's nodes to the caller's graph under a scope."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.source import user_line
from flowexec.core.types import dims as d
from flowexec.core.types.arrays import constant_array
from flowexec.core.types.shapes import Shape
from flowexec.functions.arguments import needs_nodes
from flowexec.functions.copying import Copier, free_name
from flowexec.functions.definition import Definition
from flowexec.functions.renaming import Renaming
from flowexec.graph.building import build, current_graph, graph_for, stacked
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, Origin, builder_error
from flowexec.graph.operands import holds_tensors
from flowexec.graph.scopes import current_scope, name_scope, scope_with
from flowexec.graph.size_tensors import holds_sizes, size_tensor
from flowexec.graph.subgraph import nodes_needed_by, set_origin
from flowexec.graph.tensor import Tensor, type_of
from flowexec.kernels.array.identity import ensure_shape, identity
from flowexec.kernels.array.sources import constant, no_op
from flowexec.kernels.control.subgraph_ops import EMIT


def inline(definition: Definition, by_position: Sequence[Any], by_name: Mapping[str, Any]) -> Any:
    """Add the nodes of one call, or none if it fails, and return its result as tensors."""
    name = definition.name or "function"
    try:
        values = definition.bind(by_position, by_name)
        graph = graph_for(_tensors_in(values))
        with graph, _all_or_nothing(graph) as outermost:
            prefix = f"{graph._free_scope(current_scope.get().prefix + name)}/"
            # A subgraph's prefix would be out of place on the shared nodes, which lie outside it.
            shared_prefix = prefix if graph is outermost else f"{name}/"
            with scope_with(prefix=prefix):
                return _add_call(definition, values, Copier(prefix, outermost, shared_prefix))
    except OpError as error:
        if error.node_name is None:
            raise builder_error(error, "function", name) from None
        error._details += (f"in the call of {name!r} at {user_line()}",)
        raise error.with_traceback(None) from error.__cause__


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in filter(holds_tensors, values):
        yield from [value] if isinstance(value, Tensor) else _tensors_in(value)


@contextlib.contextmanager
def _all_or_nothing(graph: Graph) -> Iterator[Graph]:
    """Undo the changes to `graph` and the graphs around it on failure, and yield the outermost.

    The outer graphs are covered because they gain the shared weights, and captures of those.
    """
    graphs = [graph]
    while graphs[-1]._outer is not None:
        graphs.append(graphs[-1]._outer)
    with graphs[-1]._lock, contextlib.ExitStack() as guards:
        for each in reversed(graphs):
            guards.enter_context(each._undone_on_failure())
        yield graphs[-1]


def _add_call(definition: Definition, values: Sequence[Any], copier: Copier) -> Any:
    """Add the arguments, the checks of their shapes and the copied nodes, and return the result."""
    inputs = definition.inputs
    nearby = list(_tensors_in(values))
    arguments = {
        name: _argument(name, parameter, value, nearby)
        for (name, parameter), value in zip(inputs.items(), values, strict=True)
    }
    with _marked_as_internal():
        checks = _enforce_shapes(inputs, arguments, copier.sizes)
    copier.tensors.update((inputs[name], argument) for name, argument in arguments.items())
    for node in nodes_needed_by(definition.tensors, definition.targets, set(inputs.values())):
        # As in a call with arrays, nothing has an effect unless all the inputs fit.
        may_have_effects = node._def.has_effects or node._def.function_attrs or node.op == EMIT
        copier.copy(node, checks if may_have_effects else ())
    waits = [*checks, *copier.copies_of(definition.targets)]
    with _marked_as_internal():
        return _result(definition, copier, waits)


@contextlib.contextmanager
def _marked_as_internal() -> Iterator[None]:
    """Mark the nodes that this block adds as not the user's own, so that displays fold them."""
    nodes = current_graph()._nodes
    mark = len(nodes)
    yield
    set_origin((x for x in nodes[mark:] if x.op != "Placeholder"), Origin())


def _argument(name: str, parameter: Tensor, value: Any, nearby: Sequence[Tensor]) -> Tensor:
    """Return `value` as a tensor of the current graph. A plain value converts as a feed does."""
    try:
        if holds_tensors(value) or needs_nodes(value, parameter):
            with name_scope(name or "input"):
                if holds_sizes(value):
                    value = size_tensor(current_graph(), value, parameter.dtype, nearby)
                tensor = current_graph()._capture(stacked(value))
        else:
            array = constant_array(value, parameter.dtype, parameter.shape.dims)
            with scope_with(control_inputs=()):
                tensor = constant(array, name=f"{name}/value")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"input {name!r}: {error}") from None
    if tensor.dtype != parameter.dtype:
        raise _mismatch(name, parameter, tensor, "; nothing is promoted, so use fx.cast")
    return tensor


def _mismatch(name: str, parameter: Tensor, argument: Tensor, why: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"input {name!r} must be {type_of(parameter)}, but is {type_of(argument)}{why}"
    )


def _enforce_shapes(
    inputs: Mapping[str, Tensor], arguments: dict[str, Tensor], sizes: Renaming
) -> list[Node]:
    """Check the arguments' shapes, and return the nodes of the run-time checks that may fail.

    A proven mismatch raises an error. An argument that only a step can check is replaced in
    `arguments` by the output of a check. This also records in `sizes` what the names in the inputs'
    shapes stand for.
    """
    pairs = {name: _paired_dims(name, inputs[name], arguments[name]) for name in inputs}
    every_pair = [pair for dims in pairs.values() for pair in dims]
    for own, given in sorted(every_pair, key=lambda pair: not isinstance(pair[1], int)):
        sizes.learn(own, given)
    for own, given in every_pair:
        sizes.solve(own, given)
    uses = Counter(name for own, _ in every_pair for name in Shape([own]).names)
    unnamed, unproven, unproven_names = set(), set(), set()
    for name, dims in pairs.items():
        if inputs[name].shape and not arguments[name].shape:
            unproven.add(name)
        for own, given in dims:
            if d.provably_differ(wanted := sizes.dim(own), given):
                why = f", where {own} is {wanted}" if sizes.knows(own) else ""
                raise _mismatch(name, inputs[name], arguments[name], why)
            if wanted is None or wanted == given:
                continue
            if isinstance(own, d.Symbolic) and own.name and uses[own.name] == 1:
                unnamed.add(name)  # Any size fits, and the check only gives it a name.
            else:
                unproven.add(name)
                unproven_names |= set() if isinstance(wanted, int) else Shape([own]).names
    # A step learns a size only from a check, so both sides of an unproven equality need one.
    if related := [name for name, x in inputs.items() if x.shape.names & unproven_names]:
        unproven.update(related)
        _join(arguments, related)
    for name in inputs:
        if name in unproven or name in unnamed:
            shape = sizes.shape(inputs[name].shape)
            arguments[name] = ensure_shape(arguments[name], shape, name=free_name(name or "input"))
            arguments[name] = _with_callers_sizes(arguments[name], pairs[name], sizes)
    return [arguments[name].node for name in inputs if name in unproven]


def _with_callers_sizes(
    checked: Tensor, pairs: Sequence[tuple[d.Dim, d.Dim]], sizes: Renaming
) -> Tensor:
    """Restore the caller's sizes where a check replaced them with unsolved ones, such as `n//2`."""
    hidden = [
        given if isinstance(own, d.Symbolic) and not sizes.knows(own) else None
        for own, given in pairs
    ]
    if not Shape(hidden).names:
        return checked
    return ensure_shape(checked, hidden, name=free_name("checked"))


def _paired_dims(name: str, parameter: Tensor, argument: Tensor) -> list[tuple[d.Dim, d.Dim]]:
    """Pair each size of `parameter` with that of `argument`, or raise if their ranks differ."""
    if not parameter.shape:
        return []
    if argument.shape.rank not in (None, parameter.shape.rank):
        raise _mismatch(name, parameter, argument, "")
    return list(zip(parameter.shape, argument.shape.with_rank(len(parameter.shape)), strict=True))


def _join(arguments: dict[str, Tensor], names: Sequence[str]) -> None:
    """Pass the named arguments through one node, so that all are computed before any is checked.

    Otherwise one check could set a size that a running kernel's output also has, and a mismatch
    would then be blamed on that kernel.
    """
    if len(names) > 1:
        node = build(REGISTRY.op("IdentityN"), [[arguments[x] for x in names]], {}, "inputs")
        arguments.update(zip(names, node.outputs, strict=True))


def _result(definition: Definition, copier: Copier, waits: Sequence[Node]) -> Any:
    """Return the call's result, in which every tensor and node runs after `waits`."""
    outer = current_scope.get().control_inputs

    def after_waits(tensor: Tensor) -> Tensor:
        # An argument or a shared constant has not waited for the caller's control inputs.
        copy = copier.tensors[tensor]
        is_late_enough = not waits and set(outer) <= set(copy.node.control_inputs)
        return copy if is_late_enough else identity(copy, name=free_name("result"))

    with scope_with(control_inputs=tuple(dict.fromkeys([*outer, *waits]))):
        results = {x: after_waits(x) for x in dict.fromkeys(definition.tensors)}
        # With no tensor to fetch, the caller needs a node in the place of None.
        gives_node = definition.targets and not results
        has_nodes = any(isinstance(x, Node) for x in definition.leaves)
        done = no_op(name=free_name("done")) if has_nodes or gives_node else None
    return definition.rebuild(
        results[x] if isinstance(x, Tensor) else done if x or gives_node else None
        for x in definition.leaves
    )
