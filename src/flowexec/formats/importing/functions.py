"""Build the entries that run other blocks. A call is inlined, and any other op gets subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError, NotFoundError
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import UNKNOWN, Shape, common_shape
from flowexec.formats.graph_def.attr_values import restore_attr
from flowexec.formats.graph_def.notes import from_json
from flowexec.formats.importing.builder import BlockBuilder, controls
from flowexec.formats.importing.op_nodes import add_with_operands
from flowexec.formats.importing.outline import Block, Entry, Ref, origins
from flowexec.graph.building import build, current_graph
from flowexec.graph.node import Node
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control.batching import add_batched, with_any_rows
from flowexec.kernels.control.branches import add_if
from flowexec.kernels.control.guarding import add_guarded, policies_in
from flowexec.kernels.control.loops import add_while
from flowexec.kernels.control.mapping import add_map
from flowexec.kernels.control.subgraph_ops import in_current_graph

# A loop's body is rebuilt this many times to find its shape invariants. After that, its variables
# get unknown shapes.
_MAX_SHAPE_PASSES = 8


def _function(caller: BlockBuilder, name: str, attrs: Mapping[str, Any], at: str) -> BlockBuilder:
    """Return a builder for the function `name`, whose nodes are named under the prefix `at`.

    The nodes of a function that flowexec saved already have their full names, so do not get `at`.
    """
    if (block := caller.job.outline.functions.get(name)) is None:
        raise NotFoundError(f"the file lacks its function {name!r}")
    return caller.for_function(block, caller.prefix if block.notes else at, attrs)


def builder_for_attr(caller: BlockBuilder, entry: Entry, attr: str, at: str) -> BlockBuilder:
    """Return a builder of the block that an attr of `entry` names."""
    if entry.blocks:
        return caller.for_part(entry.blocks[attr])
    call = _required(caller, entry, attr).func
    return _function(caller, call.name, call.attr, at)


def _required(caller: BlockBuilder, entry: Entry, attr: str) -> Any:
    if attr not in (attrs := caller.attrs_of(entry)):
        raise InvalidArgumentError(f"attr {attr!r} is required")
    return attrs[attr]


def _subgraph(
    caller: BlockBuilder, entry: Entry, attr: str, inputs: Sequence[Facts], name: str
) -> Subgraph:
    """Build the block in an attr of the node `name` as a subgraph, with a parameter for each
    input.
    """
    prefix = f"{name}/{attr.removesuffix('_branch')}/"
    builder = builder_for_attr(caller, entry, attr, prefix)
    notes = builder.block.notes
    subgraph = Subgraph(current_graph(), builder.prefix + notes["prefix"] if notes else prefix)
    names = notes["parameters"] if notes else itertools.repeat("input")
    with subgraph.building():
        _set_ends(subgraph, *builder.build(list(map(subgraph.parameter, inputs, names))))
    return subgraph


def _set_ends(subgraph: Subgraph, results: Sequence[Tensor], targets: Sequence[Node]) -> None:
    subgraph.outputs, subgraph.targets = (
        list(map(in_current_graph, results)),
        list(controls(targets)),
    )


def _first(inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if not inputs:
        raise InvalidArgumentError("it has no inputs")
    return inputs[0], inputs[1:]


def _call(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    """Inline a function, and return a node that gives its results once its effects are done."""
    if entry.op == "PartitionedCall":
        builder = builder_for_attr(caller, entry, "f", f"{name}/")
    else:
        builder = _function(caller, entry.op, entry.attrs, f"{name}/")
    after = current_scope.get().control_inputs
    with scope_with(control_inputs=()):
        results, targets = builder.build(inputs, after)
    with scope_with(control_inputs=controls([*after, *targets])):
        op, operands = ("IdentityN", [results]) if results else ("NoOp", [])
        return build(REGISTRY.op(op), operands, {}, name)


def _if(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    condition, arguments = _first(inputs)
    facts = [x._facts for x in arguments]
    then = _subgraph(caller, entry, "then_branch", facts, name)
    otherwise = _subgraph(caller, entry, "else_branch", facts, name)
    return add_if(condition, arguments, then, otherwise, name)


def _case(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    """Build a Case as a balanced tree of Ifs.

    An index that is out of range takes the last branch. The index is read as unsigned, so a
    negative one does too.
    """
    index, arguments = _first(inputs)
    if not (calls := _required(caller, entry, "branches").list.func):
        raise InvalidArgumentError("it has no branches")
    unsigned = add_with_operands("Bitcast", [index], {"type": "uint32"}, f"{name}/index").outputs[0]

    def branch(ways: range, prefix: str) -> Subgraph:
        subgraph = Subgraph(current_graph(), prefix)
        with subgraph.building(), scope_with(prefix=""):
            if len(ways) > 1:
                node = choose(ways, f"{prefix}If")
                _set_ends(subgraph, node.outputs, [node])
            else:
                call = calls[ways[0]]
                builder = _function(caller, call.name, call.attr, prefix)
                _set_ends(subgraph, *builder.build(arguments))
        return subgraph

    def choose(ways: range, name: str) -> Node:
        low, high = ways[: len(ways) // 2] or ways, ways[len(ways) // 2 :]
        is_low = add_with_operands("Less", [unsigned, high[0]], {}, f"{name}/is_low").outputs[0]
        return add_if(is_low, [], branch(low, f"{name}/then/"), branch(high, f"{name}/else/"), name)

    return choose(range(len(calls)), name)


def _while(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    block = builder_for_attr(caller, entry, "body", name).block
    if len(block.results) != len(inputs):
        raise InvalidArgumentError(f"its body must give {len(inputs)} results")
    fixed = _unchanged(block)
    if caller.job.is_verbatim:
        shapes = from_json(caller.notes_of(entry)["invariants"])
        # A variable that was saved with a shape has no known value, even if it starts as a
        # constant.
        plain = [x.shape if x._facts.value is None else None for x in inputs]
        fixed = {index for index in fixed if shapes[index] in (None, plain[index])}
        body = _subgraph(caller, entry, "body", _variables(inputs, shapes, fixed), name)
    else:
        body = _body_with_invariants(caller, entry, inputs, fixed, name)
    for index in fixed:
        body.outputs[index] = body.inputs[index]
    test = _subgraph(caller, entry, "cond", [x._facts for x in body.inputs], name)
    return add_while(inputs, test, body, name)


def _body_with_invariants(
    caller: BlockBuilder, entry: Entry, inputs: list[Tensor], fixed: set[int], name: str
) -> Subgraph:
    """Build a loop's body repeatedly, relaxing its variables' shapes until the body preserves them.

    The shapes that the file declares cannot be trusted. The variables in `fixed` never change.
    """
    found, firsts = caller.job.invariants, [x.shape for x in inputs]
    for search in itertools.count(1):
        # Starting from what was found before keeps nested loops from taking exponential time.
        shapes = list(map(common_shape, firsts, found.get(entry, firsts)))
        body = _subgraph(caller, entry, "body", _variables(inputs, shapes, fixed), name)
        found[entry] = list(map(common_shape, shapes, (x.shape for x in body.outputs)))
        if found[entry] == shapes:
            break
        if search == _MAX_SHAPE_PASSES:
            found[entry] = [UNKNOWN] * len(inputs)
    return body


def _variables(inputs: list[Tensor], shapes: list[Shape], fixed: set[int]) -> list[Facts]:
    return [
        x._facts if index in fixed else Facts(x.dtype, Shape(shapes[index]))
        for index, x in enumerate(inputs)
    ]


def _unchanged(body: Block) -> set[int]:
    """Return the indexes of the loop variables that `body` returns unchanged."""
    sources = origins(entry for entry in body.entries if not entry.after)
    pairs = enumerate(zip(body.parameters, body.results, strict=False))
    return {index for index, (name, result) in pairs if sources.get(result, result) == Ref(name)}


def _map_rows(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    count = len(_required(caller, entry, "Trows").list.type)
    rows, others = inputs[:count], inputs[count:]
    facts = [*(Facts(x.dtype, x.shape[1:]) for x in rows), *(x._facts for x in others)]
    body = _subgraph(caller, entry, "body", facts, name)
    return add_map(rows, others, body, _required(caller, entry, "limit").i, name)


def _batched(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    notes, settings = caller.notes_of(entry).get("attrs", {}), {}
    for key in ("max_size", "max_wait", "pad_names", "pad_values"):
        stored = REGISTRY.op("Batched").attrs[key], _required(caller, entry, key)
        settings[key] = restore_attr(*stored, notes.get(key))
    attrs = caller.attrs_of(entry)
    settings["allow_mixing"] = "allow_mixing" in attrs and attrs["allow_mixing"].b
    settings["policies"] = _policies(caller, entry)
    count = len(_required(caller, entry, "Trows").list.type)
    rows, others = inputs[:count], inputs[count:]
    facts = [*(with_any_rows(x, f"{name}/body/") for x in rows), *(x._facts for x in others)]
    return add_batched(rows, others, _subgraph(caller, entry, "body", facts, name), settings, name)


def _guarded(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    count = len(_required(caller, entry, "Tin").list.type)
    body = _subgraph(caller, entry, "body", [x._facts for x in inputs], name)
    return add_guarded(inputs[:count], inputs[count:], body, _policies(caller, entry), name)


def _policies(caller: BlockBuilder, entry: Entry) -> Any:
    note = caller.notes_of(entry).get("attrs", {}).get("policies")
    keywords = note and from_json(note["value"])
    policies_in({"policies": keywords})  # A damaged file is refused now, and not at its first run.
    return keywords


HANDLERS = {
    "Batched": _batched,
    "Case": _case,
    "fx.Guarded": _guarded,
    "If": _if,
    "MapRows": _map_rows,
    "PartitionedCall": _call,
    "While": _while,
}
