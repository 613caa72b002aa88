"""Define the importer's IR: entries in topological order, with control flow as nested blocks.

A nested block may refer by name to the entries of the blocks around it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.graph_def.schema import message
from flowexec.graph.names import NameTable

# Every output of an entry of this op is its first input.
ALIAS = "<alias>"
COPIES = "Identity", ALIAS

_NAMES_IN_A_CYCLE = 8


class Ref(NamedTuple):
    """A reference to one output of an entry."""

    node: str
    slot: int = 0


@dataclass(eq=False)
class Entry:
    """One node of the file, before it is built. `after` names its control inputs."""

    name: str
    op: str
    inputs: list[Ref] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    attrs: Mapping[str, Any] = field(default_factory=dict)  # The values are protobufs.
    device: str = ""
    # For an If or a While that was made from Switch and Merge, its blocks by attr.
    blocks: dict[str, Block] = field(default_factory=dict)
    # The reason why the entry cannot be built, if that is already known.
    obstacle: str | None = None
    # For a read of a TensorArray, whether TensorFlow may show it a write that its flow lacks.
    may_miss_writes: bool = False
    # For a write to a TensorArray, whether the array may have a dynamic size.
    may_grow: bool = False
    # In a SavedModel, the variables and tables that the entry uses.
    resources: tuple[Any, ...] = ()

    def refs(self) -> list[Ref]:
        """Return the entry's inputs, and the outer tensors that its blocks read."""
        return [*self.inputs, *(ref for block in self.blocks.values() for ref in block.outer_refs)]

    def needs(self) -> list[str]:
        """Return the names of the entries that must be built before this one."""
        outer = [name for block in self.blocks.values() for name in block.outer_names]
        return [*(ref.node for ref in self.inputs), *self.after, *outer]


@dataclass(eq=False)
class Block:
    """The entries of a graph, a function, a branch or a part of a loop.

    `targets` names the entries that must run for their effects. `outer_names` and `outer_refs` are
    the entries and the tensors that the block takes from the blocks around it.
    """

    parameters: list[str]
    entries: list[Entry]
    results: list[Ref]
    targets: list[str] = field(default_factory=list)
    # Only a function that flowexec saved has notes.
    notes: Mapping[str, Any] = field(default_factory=dict)
    # The dtype codes that a function declares, with 0 for unknown.
    result_types: Sequence[int] = ()

    def __post_init__(self) -> None:
        used = [ref.node for ref in self.results] + self.targets
        used += [name for entry in self.entries for name in entry.needs()]
        self.names = own = {*self.parameters, *(entry.name for entry in self.entries)}
        self.outer_names = [name for name in dict.fromkeys(used) if name not in own]
        refs = [*self.results, *(ref for entry in self.entries for ref in entry.refs())]
        self.outer_refs: list[Ref] = [ref for ref in dict.fromkeys(refs) if ref.node not in own]


def all_entries(block: Block) -> Iterator[Entry]:
    """Yield each entry, followed by those of the blocks that it holds."""
    for entry in block.entries:
        yield entry
        for inner in entry.blocks.values():
            yield from all_entries(inner)


class Cycle(InvalidArgumentError):
    """Some entries depend on each other in a cycle."""

    pass


def topologically_sorted(entries: Iterable[Entry]) -> list[Entry]:
    """Return `entries` in topological order, keeping their given order where possible."""
    by_name = {entry.name: entry for entry in entries}
    return needed_by(by_name, by_name)


def needed_by(wanted: Iterable[str], entries: Mapping[str, Entry]) -> list[Entry]:
    """Return the `wanted` entries and all of `entries` that they need, in topological order."""
    ordered: dict[str, Entry] = {}
    path: dict[str, None] = {}
    stack = [iter(wanted)]
    while stack:
        name = next(stack[-1], None)
        if name is None:
            stack.pop()
            if path:
                done, _ = path.popitem()
                ordered[done] = entries[done]
        elif name in path:
            raise _cycle([*path][[*path].index(name) :])
        elif name in entries and name not in ordered:
            path[name] = None
            stack.append(iter(entries[name].needs()))
    return [*ordered.values()]


def _cycle(names: list[str]) -> Cycle:
    shown = [*map(repr, names[:_NAMES_IN_A_CYCLE]), *["..."] * (len(names) > _NAMES_IN_A_CYCLE)]
    return Cycle(f"it has a cycle: {' needs '.join([*shown, repr(names[0])])}")


def origins(entries: Iterable[Entry], copying_ops: Container[str] = COPIES) -> dict[Ref, Ref]:
    """Map each tensor that is only a copy to its original. `entries` must be in topological
    order.
    """
    found: dict[Ref, Ref] = {}
    for entry in entries:
        if entry.op in copying_ops and entry.inputs:
            source = found.get(entry.inputs[0], entry.inputs[0])
            found[Ref(entry.name)] = found[Ref(entry.name, 1)] = source
    return found


def int_constant(name: str, value: int) -> Entry:
    attr = message("Attr", tensor={"dtype": "DT_INT32", "int_val": [value]})
    return Entry(name, "Const", attrs={"value": attr})


class Namer:
    """A source of unused names for the entries that a rewrite adds."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._table = NameTable(self._taken)

    def fresh(self, wanted: str) -> str:
        self._taken.add(name := self._table.free(wanted))
        return name
