"""This module computes the cells of a summary's rows, and the totals under them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from flowexec.display import wording as w
from flowexec.display.shapes.memory import Memory
from flowexec.display.shapes.operations import count_operations
from flowexec.display.structure import describing
from flowexec.display.structure.parts import Part
from flowexec.display.structure.wiring import is_shown_open
from flowexec.display.times import percent
from flowexec.display.trace_summary import duration
from flowexec.display.values import count_parameters, held_array
from flowexec.display.view import View
from flowexec.graph.graph import Graph
from flowexec.graph.subgraph import subgraphs
from flowexec.graph.tensor import short_name

FIGURES = "parameters", "bytes", "operations", "time", "share"
_MOST_TYPES = 2


class _Work(NamedTuple):
    """A count of operations or of runs. Unless `is_whole`, the count is only a lower bound."""

    operations: int
    is_whole: bool


class Rows:
    """The source of a summary's header, cells and notes.

    The columns for bytes and operations appear only if sizes are given, or if the inputs' shapes
    are static.
    """

    def __init__(self, view: View) -> None:
        self._view, tree = view, view.tree
        inputs = [x for x in tree.root.leaves if x.op_name in ("input", "Placeholder")]
        tensors = [x for leaf in inputs or tree.leaves for x in leaf.outputs]
        is_static = bool(tensors) and all(view.shapes[x].is_static for x in tensors)
        self._memory: Memory | None = None
        self._work: dict[Part, _Work] = {}
        if view.sizes or is_static:
            self._memory = Memory(tree.graph, view.shapes, tree.needed, tree.ends.outputs.values())
            runs = dict(self._runs(tree.graph, _Work(1, True)))
            self._work = {leaf: self._work_of(leaf, runs) for leaf in tree.leaves}
        self.header = ["layer", "kind", "output", "parameters"]
        self.header += ["bytes", "operations"] * (self._memory is not None)
        self.header += ["time", "share"] * (view.times is not None)
        self.header.append("holds")

    def cells(self, part: Part) -> list[str]:
        view, count = self._view, len(describing.repetitions(part))
        kind = describing.kind_of(part)
        if any(x._def.obstacle is not None for leaf in part.leaves for x in leaf.nodes):
            kind += " (cannot run)"
        types = Counter(map(view.type_of, part.results()))
        listed = [f"{n:,} × " * (n > 1) + text for text, n in types.items()]
        parameters = count_parameters(part.all_weights())
        cells = [
            part.label + f" ×{count:,}" * (count > 1),
            kind,
            ", ".join(w.first_few(listed, _MOST_TYPES) if part.children else listed),
            f"{parameters:,}" * bool(parameters),
        ]
        if self._memory is not None:
            cells += [self._bytes(part, self._memory), self._operations(part)]
        if view.times is not None:
            seconds = view.times.seconds(part)
            cells += [duration(seconds), percent(view.times.share(part))] if seconds else ["", ""]
        return [*cells, describing.weights_and_settings(part)]

    def notes(self) -> list[str]:
        """Return the totals that go under the table."""
        view, root = self._view, self._view.tree.root
        weights = root.all_weights()
        size = sum(held_array(x.node).nbytes for x in weights)
        total = count_parameters(weights)
        notes = [f"parameters: {total:,}, in {w.amount(size)}"] * bool(weights)
        if self._memory is not None:
            if count := self._operations(root):
                notes.append(f"operations: {count}")
            if count.startswith("≥"):
                notes.append("≥ leaves out a loop's later turns, your own ops, and unknown sizes")
            notes += self._memory_notes(self._memory)
        elif names := self._open_sizes():
            example = ", ".join(f"{name}=1" for name in names[:3])
            notes.append(f"for bytes and operations, give sizes, as in summary({example})")
        return notes + (view.times.notes() if view.times else [])

    def _open_sizes(self) -> list[str]:
        """Return the names of the inputs' symbolic sizes that can be passed as keywords."""
        ends = [x for x in self._view.tree.root.children if x.is_end]
        inputs = [x for part in ends for x in part.leaves if x.kind == "input"]
        names = [name for leaf in inputs for x in leaf.outputs for name in sorted(x.shape.names)]
        return list(dict.fromkeys(filter(str.isidentifier, names)))

    def _runs(self, graph: Graph, runs: _Work) -> Iterator[tuple[Graph, _Work]]:
        """Yield each graph with how often it runs in a step. Every branch is counted as running."""
        yield graph, runs
        for node in graph.nodes:
            inner = runs._replace(is_whole=False) if node.op == "While" else runs
            if node.op == "MapRows":
                shape = self._view.shapes[node.inputs[0]]
                rows = shape[0] if shape.rank else None
                is_known = isinstance(rows, int)
                times = rows if isinstance(rows, int) else 1
                inner = _Work(runs.operations * times, runs.is_whole and is_known)
            for subgraph in subgraphs(node):
                yield from self._runs(subgraph, inner)

    def _work_of(self, leaf: Part, runs: dict[Graph, _Work]) -> _Work:
        """Count the operations that a leaf does in one step."""
        # The loop that stands for an LSTM has its nodes folded into it.
        inner = {x for node in leaf.nodes if not is_shown_open(node) for x in subgraphs(node)}
        nodes = leaf.nodes + [node for node in leaf.folded if node.graph in inner]
        total, is_whole = 0, True
        for node in nodes:
            count, (times, is_exact) = count_operations(node, self._view.shapes), runs[node.graph]
            total += (count or 0) * times
            is_whole &= count == 0 or (count is not None and is_exact)
        return _Work(total, is_whole)

    def _operations(self, part: Part) -> str:
        """Return the text of a part's cell in the column of operations."""
        # An empty group is its own leaf, and has no entry.
        work = [self._work[x] for x in part.leaves if x in self._work]
        total, is_whole = sum(x.operations for x in work), all(x.is_whole for x in work)
        if not total:
            return "" if is_whole else "?"
        return f"{'≥' * (not is_whole)}{total:,}"

    def _bytes(self, part: Part, memory: Memory) -> str:
        """Return the text of a part's cell in the column of bytes."""
        results = part.results()
        sizes = [memory.bytes_of(x) for x in results]
        if None in sizes:
            return "?"
        is_view = part.is_user_made and not part.is_end and all(x in memory.owners for x in results)
        return "view of " * is_view + f"{sum(filter(None, sizes)):,}" if results else ""

    def _memory_notes(self, memory: Memory) -> Iterator[str]:
        shapes, (size, node) = self._view.shapes, memory.peak
        leaf = self._view.tree.leaf_of.get(node) if node else None
        where = "" if leaf is None else f", at {leaf.name!r}"
        yield f"estimated peak: {'at least ' * bool(memory.left_out)}{w.amount(size)}{where}"
        if memory.constants:
            yield f"constants, held for the life of the graph: {w.amount(memory.constants)} more"
        if memory.left_out:
            listed = [
                f"{w.clip(short_name(x), 40)} {self._view.type_of(x)}" for x in memory.left_out
            ]
            count = w.counted(len(listed), "tensor")
            yield f"left out, {count} of unknown size: {', '.join(w.first_few(listed, 3))}"
            if names := sorted({name for x in memory.left_out for name in shapes[x].names}):
                yield f"to count more, give a size to {', '.join(w.first_few(names, 8))}"
