"""Building the entries that call or hold blocks. A call is inlined; the others get subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError, NotFoundError
from flowexec.core.inference import Facts
from flowexec.core.registry import REGISTRY
from flowexec.core.shapes import Shape
from flowexec.formats.attr_values import from_json, read_attr, restore_attr
from flowexec.formats.builder import BlockBuilder, add_with_operands
from flowexec.formats.outline import Block, Entry, Ref, origin
from flowexec.graph.building import build, graph_for
from flowexec.graph.node import Node
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control.batching import add_batched
from flowexec.kernels.control.branches import add_if
from flowexec.kernels.control.holding import common_shape, here
from flowexec.kernels.control.loops import add_while
from flowexec.kernels.control.mapping import add_map


class _Callee:
    """A block that an entry refers to, with the attrs that it is called with."""

    def __init__(self, caller: BlockBuilder, block: Block, bindings: Any = None) -> None:
        self.block, self._caller, self._bindings = block, caller, bindings

    @classmethod
    def named(cls, caller: BlockBuilder, name: str, bindings: Any) -> _Callee:
        if name not in caller.job.outline.functions:
            raise NotFoundError(f"the file lacks its function {name!r}")
        return cls(caller, caller.job.outline.functions[name], bindings)

    @classmethod
    def in_attr(cls, caller: BlockBuilder, entry: Entry, attr: str) -> _Callee:
        if entry.blocks:
            return cls(caller, entry.blocks[attr])
        if attr not in (attrs := caller.attrs_of(entry)):
            raise InvalidArgumentError(f"attr {attr!r} is required")
        return cls.named(caller, attrs[attr].func.name, attrs[attr].func.attr)

    def inline(
        self, arguments: Sequence[Tensor], prefix: str, after: Sequence[Node] = ()
    ) -> tuple[list[Tensor], list[Node]]:
        caller, is_nested = self._caller, self._bindings is None
        builder = BlockBuilder(caller.job, self.block, arguments, caller, is_nested, self._bindings)
        return builder.build(prefix, after)

    def as_subgraph(self, inputs: Sequence[Facts], prefix: str) -> Subgraph:
        """The nodes of a block that was saved, or rebuilt, have their whole names already."""
        notes, is_function = self.block.notes, self._bindings is not None
        subgraph = Subgraph(graph_for([]), notes.get("prefix", prefix))
        with subgraph.building():
            for index, facts in enumerate(inputs):
                if notes:
                    name, shape = notes["parameters"][index]
                    subgraph.parameter(facts._replace(shape=from_json(shape)), name)
                else:
                    subgraph.parameter(facts)
            own_prefix = prefix if is_function and not notes else self._caller.prefix * (not notes)
            results, targets = self.inline(list(subgraph.inputs), own_prefix)
            subgraph.outputs = list(map(here, results))
            subgraph.targets = list(filter(None, map(subgraph._wait_for, targets)))
        return subgraph


def _call(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    if entry.op == "PartitionedCall":
        callee = _Callee.in_attr(caller, entry, "f")
    else:
        callee = _Callee.named(caller, entry.op, caller.attrs_of(entry))
    after = current_scope.get().control_inputs
    with scope_with(control_inputs=()):
        results, targets = callee.inline(inputs, f"{name}/", after)
    with scope_with(control_inputs=(*after, *filter(None, map(graph_for([])._wait_for, targets)))):
        op, operands = ("IdentityN", [results]) if results else ("NoOp", [])
        return build(REGISTRY.op(op), operands, {}, name)


def _first(inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if not inputs:
        raise InvalidArgumentError("it has no inputs")
    return inputs[0], inputs[1:]


def _if(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    condition, arguments = _first(inputs)
    facts = [x._facts for x in arguments]
    then, otherwise = (
        _Callee.in_attr(caller, entry, f"{role}_branch").as_subgraph(facts, f"{name}/{role}/")
        for role in ("then", "else")
    )
    return add_if(condition, arguments, then, otherwise, name)


def _case(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    """A tree of Ifs. An index that is out of range takes the last branch."""
    index, arguments = _first(inputs)
    attrs = caller.attrs_of(entry)
    calls = attrs["branches"].list.func if "branches" in attrs else ()
    if not calls:
        raise InvalidArgumentError("it has no branches")
    callees = [_Callee.named(caller, call.name, call.attr) for call in calls]
    unsigned = add_with_operands("Bitcast", [index], {"type": "uint32"}, f"{name}/index").outputs[0]

    def choose(low: int, high: int, name: str) -> Node:
        middle, branches = (low + high + 1) // 2, []
        for role, first, last in [("then", low, max(middle - 1, low)), ("else", middle, high)]:
            branches.append(branch := Subgraph(graph_for([]), f"{name}/{role}/"))
            with branch.building(), scope_with(prefix=""):
                if first == last:
                    results, targets = callees[first].inline(arguments, branch.prefix)
                else:
                    targets = [choose(first, last, f"{branch.prefix}If")]
                    results = list(targets[0].outputs)
                branch.outputs, branch.targets = list(map(here, results)), targets
        is_low = add_with_operands("Less", [unsigned, middle], {}, f"{name}/is_low").outputs[0]
        return add_if(is_low, [], branches[0], branches[1], name)

    return choose(0, len(callees) - 1, name)


def _while(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    """The shapes in a file cannot be trusted, so the variables' are loosened until they hold."""
    test, body = (_Callee.in_attr(caller, entry, role) for role in ("cond", "body"))
    if len(body.block.results) != len(inputs):
        raise InvalidArgumentError(f"its body must give {len(inputs)} results")
    fixed = _unchanged(body.block)
    shapes: list[Shape] = [x.shape for x in inputs]
    while True:
        # Starting from what was found before keeps nested loops from taking exponential time.
        shapes = list(map(common_shape, shapes, entry.invariants or shapes))
        variables = [
            x._facts if index in fixed else Facts(x.dtype, shape)
            for index, (x, shape) in enumerate(zip(inputs, shapes, strict=True))
        ]
        step = body.as_subgraph(variables, f"{name}/body/")
        entry.invariants = list(map(common_shape, shapes, (x.shape for x in step.outputs)))
        if entry.invariants == shapes or body.block.notes:
            break
    for index in fixed:
        step.outputs[index] = step.inputs[index]
    return add_while(inputs, test.as_subgraph(variables, f"{name}/cond/"), step, name)


def _unchanged(body: Block) -> set[int]:
    """The variables that a body hands back as they came."""
    copies = {entry.name: entry for entry in body.entries if not entry.after and not body.notes}
    pairs = enumerate(zip(body.parameters, body.results, strict=False))
    return {index for index, (name, result) in pairs if origin(result, copies) == Ref(name)}


def _map_rows(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    attrs = caller.attrs_of(entry)
    if not {"Trows", "limit"} <= attrs.keys():
        raise InvalidArgumentError("attrs 'Trows' and 'limit' are required")
    count = len(attrs["Trows"].list.type)
    rows, others = inputs[:count], inputs[count:]
    facts = [*(Facts(x.dtype, x.shape[1:]) for x in rows), *(x._facts for x in others)]
    body = _Callee.in_attr(caller, entry, "body").as_subgraph(facts, f"{name}/body/")
    return add_map(rows, others, body, attrs["limit"].i, name)


def _batched(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
    attrs, notes = caller.attrs_of(entry), caller.notes(entry).get("attrs", {})
    keys, definitions = (
        ["max_size", "max_wait", "pad_names", "pad_values"],
        REGISTRY.op("Batched").attrs,
    )
    if not {"Trows", *keys} <= attrs.keys():
        raise InvalidArgumentError(f"attrs 'Trows' and {keys} are required")
    settings = {
        key: restore_attr(definitions[key], attrs[key], notes[key])
        if key in notes
        else read_attr(definitions[key], attrs[key])
        for key in keys
    }
    count = len(attrs["Trows"].list.type)
    facts = [
        *(Facts(x.dtype, x.shape) for x in inputs[:count]),
        *(x._facts for x in inputs[count:]),
    ]
    body = _Callee.in_attr(caller, entry, "body").as_subgraph(facts, f"{name}/body/")
    return add_batched(inputs[:count], inputs[count:], body, settings, name)


HANDLERS = {
    "Batched": _batched,
    "Case": _case,
    "If": _if,
    "MapRows": _map_rows,
    "PartitionedCall": _call,
    "While": _while,
}
