"""The importer's working form of a graph: entries in an order they can be built in, with control
flow as nested blocks. A block may use the entries of those around it by name."""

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
    node: str
    slot: int = 0


@dataclass(eq=False)
class Entry:
    name: str
    op: str
    inputs: list[Ref] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    attrs: Mapping[str, Any] = field(default_factory=dict)  # as protobufs
    device: str = ""
    # Of an If or a While that was rebuilt from Switch and Merge: its blocks, by attr.
    blocks: dict[str, Block] = field(default_factory=dict)
    # Why it cannot be built, if that is known already.
    obstacle: str | None = None
    # Of a read of a TensorArray: whether TensorFlow may show it a write that its flow lacks.
    may_miss_writes: bool = False
    # Of a write to a TensorArray: whether the array may have a dynamic size.
    may_grow: bool = False
    # In a SavedModel: the variables and tables that it uses.
    resources: tuple[Any, ...] = ()

    def refs(self) -> list[Ref]:
        """The tensors that it reads, itself or in its blocks."""
        return [*self.inputs, *(ref for block in self.blocks.values() for ref in block.outer_refs)]

    def needs(self) -> list[str]:
        outer = [name for block in self.blocks.values() for name in block.outer_names]
        return [*(ref.node for ref in self.inputs), *self.after, *outer]


@dataclass(eq=False)
class Block:
    parameters: list[str]
    entries: list[Entry]
    results: list[Ref]
    targets: list[str] = field(default_factory=list)
    notes: Mapping[str, Any] = field(default_factory=dict)  # of a function that flowexec saved
    result_types: Sequence[int] = ()  # as a function declares them; 0 where it does not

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
    pass


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Each after those of them that it needs, and otherwise as they were."""
    by_name = {entry.name: entry for entry in entries}
    return needed_by(by_name, by_name)


def needed_by(wanted: Iterable[str], entries: Mapping[str, Entry]) -> list[Entry]:
    """Those of `entries` that are wanted or that those need, in order."""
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
    """What each tensor that is a mere copy is a copy of. `entries` are in order."""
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
    """Names for the entries that rebuilding adds."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._table = NameTable(self._taken)

    def fresh(self, wanted: str) -> str:
        self._taken.add(name := self._table.free(wanted))
        return name
