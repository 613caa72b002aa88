"""Turn the nodes and functions of a GraphDef into blocks, and refuse a file that is not a valid
graph.
"""

from __future__ import annotations

import dataclasses
import graphlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    suggestion,
)
from flowexec.formats.graph_def import limits, tensors
from flowexec.formats.graph_def.notes import read_notes
from flowexec.formats.graph_def.weights import Weights
from flowexec.formats.importing.flows import mark_unsafe_reads
from flowexec.formats.importing.loop_frames import rebuild_control_flow
from flowexec.formats.importing.op_lookup import find_op, output_arguments, plain_op
from flowexec.formats.importing.outline import Block, Entry, Ref, all_entries, needed_by
from flowexec.formats.importing.tensor_arrays import LOWERINGS

_COMPUTED_TWICE = (
    "it is random or has effects, and would run twice, since a loop's test and its body, or two"
    " conditionals, share it; compute it outside them, or carry it in a loop variable"
)


class Outline:
    """A GraphDef as blocks. `main` has every node, and `functions` has every function that it
    reaches.

    `writes` says whether an op that is not registered changes state. Such ops are never pruned from
    a function.
    """

    def __init__(
        self,
        graph_def: Any,
        weights: Weights,
        version: int | None = None,
        writes: Callable[[str], bool] = lambda op: False,
    ) -> None:
        self.weights, self.version, self._writes = weights, version, writes
        self.is_saved = is_saved = version is not None
        self.producer: int = graph_def.versions.producer or graph_def.version
        self._definitions = {f.signature.name: f for f in graph_def.library.function}
        self._definitions.pop("", None)
        calls = self._calls_in_use(graph_def.node)
        *used, _ = calls
        self.nodes = [*graph_def.node, *(x for name in used for x in self._nodes_of(name))]
        _check_constants(self.nodes)
        # Looking up the op of a freed ONNX model reopens the model. Holding the ops here makes that
        # happen only once in an import.
        self._ops = list(map(find_op, dict.fromkeys(node.op for node in self.nodes)))
        self.budget = limits.Budget(_size(self.nodes))
        self._check_calls(calls)
        entries = _entries(graph_def.node, [], graph_ref)
        self.main = Block([], rebuild_control_flow(entries, [], self.budget), [])
        self.functions = {name: self._function(name) for name in used}
        if not is_saved:
            self._mark_lost_state()
            self._prune_functions()
        for name, block in self.functions.items():
            if block.outer_names:
                raise InvalidArgumentError(
                    f"in function {name!r}: it needs {block.outer_names[0]!r}, which it does not"
                    " make"
                )

    def _prune_functions(self) -> None:
        """Drop the entries of each function that neither its results nor its effects need.

        The oldest functions do not list their effects, and TensorFlow runs all their writes. So
        every write becomes a target.
        """
        writers: set[str] = set()

        def writes(entry: Entry) -> bool:
            inner = all_entries(Block([], [entry], [])) if entry.blocks else [entry]
            return any(
                self._writes(x.op) or (writers and writers & {*self._callees(x.op, x.attrs)})
                for x in inner
            )

        for name, block in self.functions.items():  # Callees come first.
            if own := [entry.name for entry in block.entries if writes(entry)]:
                writers.add(name)
            targets = [*dict.fromkeys([*block.targets, *own])]
            wanted = [*(result.node for result in block.results), *targets]
            entries = needed_by(wanted, {entry.name: entry for entry in block.entries})
            self.functions[name] = dataclasses.replace(block, entries=entries, targets=targets)

    def _mark_lost_state(self) -> None:
        """Mark the entries that would not see the state that they see in TensorFlow.

        This must run before pruning, since TensorFlow may run a function's unused writes.
        """
        if any(node.op in LOWERINGS for node in self.nodes):
            mark_unsafe_reads(self.main, self.functions)
        if not any(plain_op(node.op) == "Merge" for node in self.nodes):
            return
        # An entry is in two blocks if a loop's test and body share it, or two Ifs do.
        varying: set[str] = set()
        for name, block in [*self.functions.items(), ("", self.main)]:  # Callees come first.
            for entry, count in Counter(all_entries(block)).items():
                calls_one = not varying.isdisjoint(self._callees(entry.op, entry.attrs))
                if calls_one or _may_vary(entry.op) or self._writes(entry.op):
                    varying.add(name)
                    if count > 1:
                        entry.obstacle = _COMPUTED_TWICE

    def _nodes_of(self, function: str) -> Any:
        return self._definitions[function].node_def

    def _calls(self, nodes: Iterable[Any]) -> Iterator[str]:
        for node in nodes:
            yield from self._callees(node.op, node.attr)

    def _callees(self, op: str, attrs: Mapping[str, Any]) -> list[str]:
        """Return the functions that a node calls, either as its op or through its attrs."""
        in_attrs = [
            call.name
            for name, attr in attrs.items()
            if not name.startswith("_") and (attr.HasField("func") or attr.HasField("list"))
            for call in (attr.func, *attr.list.func)
        ]
        return [name for name in [op, *in_attrs] if name in self._definitions]

    def _calls_in_use(self, nodes: Any) -> dict[str, list[str]]:
        """Return the callees of each function in use, with callees before their callers.

        The last key is the empty string, which stands for the graph itself.
        """
        calls, pending = {"": list(self._calls(nodes))}, [""]
        while pending:
            for name in calls[pending.pop()]:
                if name not in calls:
                    calls[name] = list(self._calls(self._nodes_of(name)))
                    pending.append(name)
        try:
            return {name: calls[name] for name in graphlib.TopologicalSorter(calls).static_order()}
        except graphlib.CycleError as error:
            names = " calls ".join(map(repr, error.args[1][::-1][:8]))
            raise InvalidArgumentError(
                f"its functions call each other in a cycle, and recursion is not supported: {names}"
            ) from None

    def _check_calls(self, calls: Mapping[str, list[str]]) -> None:
        """Refuse a graph that inlining would make too large or too deep, before anything is
        inlined.
        """
        sizes: dict[str, int] = {}
        depths: dict[str, int] = {}
        for name, callees in calls.items():
            own_size = _size(self._nodes_of(name)) if name else 0
            sizes[name] = own_size + sum(1 + sizes[callee] for callee in callees)
            depths[name] = max((1 + depths[callee] for callee in callees), default=0)
            limits.check_nesting(depths[name], "functions")
        self.budget.require(sizes[""])

    def _function(self, name: str) -> Block:
        definition = self._definitions[name]
        nodes = {node.name: node for node in definition.node_def}
        unknown_outputs: defaultdict[str, dict[tuple[str, int], int]] = defaultdict(dict)

        def ref(text: str) -> Ref:
            """Parse a function's name for a tensor, which is `parameter` or
            `node:argument:index`.
            """
            node_name, _, rest = text.partition(":")
            argument, _, digits = rest.partition(":")
            if not argument or argument.isdecimal():
                return graph_ref(text)
            if node_name not in nodes:
                return Ref(node_name)
            node, index = nodes[node_name], graph_ref(f":{digits or 0}").slot
            signature = self._definitions.get(node.op) and self._definitions[node.op].signature
            if argument in (starts := output_arguments(node, signature)):
                return Ref(node_name, starts[argument] + index)
            if starts:
                raise NotFoundError(f"node {node_name!r} has no output {argument!r}")
            slots = unknown_outputs[node_name]
            return Ref(node_name, slots.setdefault((argument, index), len(slots)))

        try:
            parameters = [argument.name for argument in definition.signature.input_arg]
            entries = _entries(definition.node_def, parameters, ref)
            results = [ref(definition.ret.get(x.name, "")) for x in definition.signature.output_arg]
            targets = sorted(definition.control_ret.values())
            entries = rebuild_control_flow(entries, parameters, self.budget)
            notes = read_notes(definition.attr) if self.is_saved else {}
            types = [argument.type for argument in definition.signature.output_arg]
            return Block(parameters, entries, results, targets, notes, types)
        except (InvalidArgumentError, NotFoundError) as error:
            raise InvalidArgumentError(f"in function {name!r}: {error}") from None


def _may_vary(op: str) -> bool:
    """Return whether running `op` twice could give two different values, or have two effects."""
    definition = find_op(op)
    if definition is None or definition.function_attrs or op in ("Assert", "Placeholder"):
        return False
    return not definition.pure


def graph_ref(text: str) -> Ref:
    """Parse a graph's name for a tensor, which is `node` or `node:index`."""
    node, colon, digits = text.rpartition(":")
    return (
        Ref(node, int(digits)) if colon and digits.isdecimal() and len(digits) < 10 else Ref(text)
    )


def _size(nodes: Iterable[Any]) -> int:
    return sum(1 + len(node.input) for node in nodes)


def _entries(nodes: Any, parameters: list[str], ref: Any) -> list[Entry]:
    """Return an entry for each node, after checking that names are unique and inputs exist."""
    names = set(parameters)
    for node in nodes:
        if not node.name or not node.op:
            raise DataLossError(
                f"it is damaged: a node has no name or no op ({node.name or node.op})"
            )
        if node.name in names:
            raise InvalidArgumentError(f"two nodes are named {node.name!r}")
        names.add(node.name)
    entries = []
    for node in nodes:
        inputs = [ref(text) for text in node.input if not text.startswith("^")]
        after = [text[1:] for text in node.input if text.startswith("^")]
        entries.append(Entry(node.name, plain_op(node.op), inputs, after, node.attr, node.device))
        for missing in (name for name in entries[-1].needs() if name not in names):
            raise InvalidArgumentError(
                f"node {node.name!r} has a dangling input: there is no node {missing!r}"
                + suggestion(missing, names)
            )
    return entries


def _check_constants(nodes: Iterable[Any]) -> None:
    """Refuse a file whose constants would take too much memory once repeated values are filled
    in.
    """
    total = 0
    for node in nodes:
        for attr in node.attr.values():
            kind = attr.WhichOneof("value")
            protos = (
                [attr.tensor] if kind == "tensor" else attr.list.tensor if kind == "list" else ()
            )
            try:
                total += sum(map(tensors.repeated_bytes, protos))
            except DataLossError as error:
                raise DataLossError(f"node {node.name!r}: {error}") from None
            if total > limits.REPEATED_BYTES:
                raise ResourceExhaustedError(
                    f"node {node.name!r} declares a constant too large for its file: {total:,}"
                    " bytes would be filled in, and the limit is 1 GiB"
                )
