"""Find the variable or the table that each op uses, before anything is built.

A handle to a resource reaches its users through copies, calls, branches and loops. This pass
follows the handle, records the resource on each user, and removes the handle from the user's
inputs. A function is copied for each set of resources that it is called with, and the copy has no
parameters for them. A handle itself becomes a constant that holds the resource's name, in case a
user's op takes it.

A reference variable, TensorFlow 1's older kind, has no handle. Its node gives a value to the ops
that read it, and a reference to the ops that write it.

The pass also drops the branches that can never be taken (see `flags`), since those may be the ones
that train.
"""

from __future__ import annotations

import dataclasses
import re
from collections import ChainMap
from collections.abc import Container, Hashable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from flowexec.core.ops.registry import REGISTRY
from flowexec.formats.graph_def.schema import message
from flowexec.formats.importing.outline import ALIAS, Block, Entry, Namer, Ref, all_entries
from flowexec.formats.importing.outlining import Outline
from flowexec.formats.saved_model.flags import Flags


def _with_v2(names: str) -> frozenset[str]:
    return frozenset(name + suffix for name in names.split() for suffix in ("", "V2"))


OLD_VARIABLES = _with_v2("Variable")
_TABLE_KINDS = "HashTable MutableHashTable MutableHashTableOfTensors MutableDenseHashTable"
TABLES = _with_v2(_TABLE_KINDS) | {f"Anonymous{kind}" for kind in _TABLE_KINDS.split()}
VARIABLE_READS = frozenset(
    """DisableCopyOnRead IsVariableInitialized ReadVariableOp ResourceGather ResourceGatherNd
    VarIsInitializedOp VariableShape""".split()  # noqa: SIM905
)
_ASSIGNMENTS = {f"Assign{how}{kind}" for how in ("", "Add", "Sub") for kind in ("", "VariableOp")}
VARIABLE_WRITES = frozenset({*_ASSIGNMENTS, "RngReadAndSkip"})
TABLE_READS = _with_v2("LookupTableExport LookupTableFind LookupTableSize")
TABLE_WRITES = _with_v2(
    "InitializeTable InitializeTableFromTextFile LookupTableImport LookupTableInsert"
)
# The op of the entry that this pass adds for each read of a reference variable.
READ = "ReadReferenceVariable"
HANDLES = TABLES | {"VarHandleOp"}
_MAKERS = OLD_VARIABLES | HANDLES
# The first input of each of these is a resource.
_USERS = VARIABLE_READS | VARIABLE_WRITES | TABLE_READS | TABLE_WRITES
OPS = _MAKERS | _USERS | {READ}

_OTHER_WRITES = re.compile(
    r"(Resource)?((Sparse)?Apply\w+|Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|CountUpTo"
    r"|StridedSliceAssign)|LookupTableRemoveV2|RngSkip"
)
_CALLS = {
    "PartitionedCall": ["f"],
    "If": ["then_branch", "else_branch"],
    "Case": ["branches"],
    "While": ["cond", "body"],
}


def is_ours(op: str) -> bool:
    """Return whether the loader should implement `op` itself, because no registered op has its
    name.
    """
    return not REGISTRY.has_op(op)


def writes(op: str) -> bool:
    """Return whether `op` is one of TensorFlow's ops that change a variable or a table."""
    is_write = op in VARIABLE_WRITES or op in TABLE_WRITES or bool(_OTHER_WRITES.fullmatch(op))
    return is_write and is_ours(op)


def calls_of(entry: Entry) -> list[str]:
    """Return the names of the functions that a call, a branch or a loop runs."""
    func_attrs = [entry.attrs[attr] for attr in _CALLS.get(entry.op, ()) if attr in entry.attrs]
    return [
        call.name for x in func_attrs for call in (x.list.func if x.HasField("list") else [x.func])
    ]


@dataclass(frozen=True)
class Resource:
    """A variable or a table, and the node that makes it. Resources are equal if their keys are."""

    key: Hashable
    name: str = field(compare=False)
    op: str = field(compare=False)
    attrs: Mapping[str, Any] = field(compare=False)

    @property
    def is_table(self) -> bool:
        return self.op in TABLES


# Resources by the position of the parameter, or of the result, that is their handle.
_Positions: TypeAlias = dict[int, Resource]


@dataclass
class _Scope:
    """What the pass knows about one function. For the main graph, `function` is empty."""

    function: str
    namer: Namer
    handles: MutableMapping[Ref, Resource] = field(default_factory=dict)
    # The new place of each loop output, now that the loop's handles have been removed.
    moved: dict[Ref, Ref] = field(default_factory=dict)
    flags: Flags = field(default_factory=Flags)


def resolve(outline: Outline, main: Block, unshared: Container[bytes]) -> Block:
    """Return `main` with its resources resolved, and add the functions' copies to `outline`.

    Nodes that have the same shared name make the same resource, except for nodes of the main graph
    whose shared name is in `unshared`.
    """
    return _Resolver(outline, unshared).block(main, _scope_of("", main))


def _scope_of(function: str, block: Block) -> _Scope:
    return _Scope(function, Namer([*block.parameters, *(x.name for x in all_entries(block))]))


def _handle(name: str, resource: Resource, after: list[str]) -> Entry:
    """Return the constant that replaces a handle."""
    value = message("Attr", tensor={"dtype": "DT_STRING", "string_val": [resource.name.encode()]})
    return Entry(name, "Const", after=after, attrs={"value": value})


class _Resolver:
    def __init__(self, outline: Outline, unshared: Container[bytes]) -> None:
        self._outline = outline
        self._unshared = unshared
        self._namer = Namer(outline.functions)
        self._copies: dict[Hashable, tuple[str, _Positions]] = {}

    def block(self, block: Block, scope: _Scope) -> Block:
        self._outline.budget.spend(len(block.entries))
        entries = [new for entry in block.entries for new in self._entry(entry, scope)]
        results = [scope.moved.get(ref, ref) for ref in block.results]
        return dataclasses.replace(block, entries=entries, results=results)

    def _entry(self, old: Entry, scope: _Scope) -> list[Entry]:
        """Return the entries that replace `old`, and record in `scope` which of its outputs are
        handles.
        """
        inputs = [scope.moved.get(ref, ref) for ref in old.inputs]
        entry = dataclasses.replace(old, inputs=inputs, after=[*old.after])
        scope.flags.follow(entry)
        inputs = list(entry.inputs)
        entry.blocks = {
            attr: self.block(x, dataclasses.replace(scope, handles=ChainMap({}, scope.handles)))
            for attr, x in entry.blocks.items()
        }
        if entry.op in _MAKERS and is_ours(entry.op):
            return self._maker(entry, scope)
        given = {i: scope.handles[ref] for i, ref in enumerate(inputs) if ref in scope.handles}
        if entry.op in _USERS and is_ours(entry.op) and 0 in given:
            entry.resources = (given[0],)
            entry.after.append(entry.inputs.pop(0).node)
            return [*self._reads(entry, scope), entry]
        if writes(entry.op):
            entry.resources = tuple(given.values())
            return [entry]
        reads = self._reads(entry, scope)
        handles = {i: x for i, x in given.items() if x.op not in OLD_VARIABLES}
        if entry.op == ALIAS and given:
            scope.handles.update({Ref(entry.name, slot): given[0] for slot in range(2)})
        elif entry.op in ("Identity", "IdentityN"):
            # A variable's `read` shares its memory, so it shows the writes that come after it.
            is_read = (
                given and not entry.after and inputs[0].node == next(iter(given.values())).name
            )
            passed = given if is_read else handles
            scope.handles.update({Ref(entry.name, slot): x for slot, x in passed.items()})
        elif calls := self._call(entry, handles, scope):
            return [*reads, *calls]
        else:
            entry.resources = tuple(handles.values())
        return [*reads, entry]

    def _maker(self, entry: Entry, scope: _Scope) -> list[Entry]:
        """Record the resource that `entry` makes, and return the entries that replace `entry`."""

        def text(attr: str) -> bytes:
            return bytes(entry.attrs[attr].s) if attr in entry.attrs else b""

        shared = text("shared_name")
        by_node = "use_node_name_sharing"
        if not shared and by_node in entry.attrs and entry.attrs[by_node].b:
            shared = entry.name.encode()
        key: Hashable = scope.function, entry.name
        # TensorFlow gives this shared name to a resource that is not shared.
        is_anonymous = shared == b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
        if shared and not is_anonymous and (scope.function or shared not in self._unshared):
            key = entry.op in TABLES, text("container"), shared
        resource = scope.handles[Ref(entry.name)] = Resource(key, entry.name, entry.op, entry.attrs)
        if entry.op in OLD_VARIABLES:
            return [Entry(entry.name, READ, after=entry.after, resources=(resource,))]
        handle = _handle(entry.name, resource, entry.after)
        if not entry.inputs:
            return [handle]
        # A dense table is made with the keys that mark its unused buckets.
        entry.name, entry.resources = scope.namer.fresh(f"{entry.name}/markers"), (resource,)
        handle.after = [entry.name]
        return [entry, handle]

    def _reads(self, entry: Entry, scope: _Scope) -> list[Entry]:
        """Return a read of each reference variable that `entry` takes, and make `entry` take the
        reads.

        Each read waits for all that `entry` needs, so that it happens just before `entry` runs.
        """
        reads, needs = [], entry.needs()
        for index, ref in enumerate(entry.inputs):
            if (resource := scope.handles.get(ref)) and resource.op in OLD_VARIABLES:
                self._outline.budget.spend(len(needs))
                name = scope.namer.fresh(f"{entry.name}/read")
                reads.append(Entry(name, READ, after=needs, resources=(resource,)))
                entry.inputs = [*entry.inputs[:index], Ref(name), *entry.inputs[index + 1 :]]
        return reads

    def _call(self, entry: Entry, handles: _Positions, scope: _Scope) -> list[Entry]:
        """Return the entries that replace an entry which runs functions, or [] for any other
        entry.
        """
        functions = self._outline.functions
        if entry.op in functions:
            call = message("Attr", func={"name": entry.op, "attr": entry.attrs})
            entry.op, entry.attrs = "PartitionedCall", {"f": call}
        first = int(entry.op in ("If", "Case"))
        names, count = calls_of(entry), len(entry.inputs) - first
        if not names or any(
            x not in functions or len(functions[x].parameters) != count for x in names
        ):
            return []  # The builder says what is wrong with it.
        bound = {index - first: x for index, x in handles.items() if index >= first}
        is_loop = entry.op == "While"
        copies = [
            self._copy(name, bound, is_loop and index == 1) for index, name in enumerate(names)
        ]
        if is_loop and not bound.items() <= copies[-1][1].items():
            entry.obstacle = "its body swaps one variable or table for another"
        rename_calls(entry, [name for name, _ in copies])
        entry.after += [entry.inputs[index + first].node for index in bound]
        entry.inputs = [x for index, x in enumerate(entry.inputs) if index - first not in bound]
        if is_loop:
            return [entry, *self._moved_outputs(entry.name, count, bound, scope)]
        for slot, resource in copies[0][1].items():
            if all(given.get(slot) == resource for _, given in copies):
                scope.handles[Ref(entry.name, slot)] = resource
        return [entry]

    def _moved_outputs(
        self, loop: str, count: int, bound: _Positions, scope: _Scope
    ) -> list[Entry]:
        """Renumber a loop's outputs, and return a constant for each handle that it no longer
        carries.
        """
        kept = [slot for slot in range(count) if slot not in bound]
        scope.moved.update({Ref(loop, old): Ref(loop, new) for new, old in enumerate(kept)})
        entries = []
        for slot, resource in bound.items():
            entries.append(_handle(scope.namer.fresh(f"{loop}/handle"), resource, [loop]))
            scope.moved[Ref(loop, slot)] = Ref(entries[-1].name)
            scope.handles[Ref(entries[-1].name)] = resource
        return entries

    def _copy(self, name: str, bound: _Positions, is_body: bool) -> tuple[str, _Positions]:
        """Copy a function for the resources `bound`. Return the copy's name and the resources it
        returns.

        A loop's body returns the handles that it is given, so its copy loses those results too.
        """
        if (key := (name, is_body, *bound.items())) not in self._copies:
            old = self._outline.functions[name]
            scope = _scope_of(name, old)
            scope.handles.update({Ref(old.parameters[i]): x for i, x in bound.items()})
            block = self.block(old, scope)
            given = {i: scope.handles[x] for i, x in enumerate(block.results) if x in scope.handles}
            dropped = bound if is_body else {}
            self._outline.functions[new_name := self._namer.fresh(name)] = Block(
                [x for i, x in enumerate(old.parameters) if i not in bound],
                [*(_handle(old.parameters[i], x, []) for i, x in bound.items()), *block.entries],
                [x for i, x in enumerate(block.results) if i not in dropped],
                block.targets,
                result_types=[x for i, x in enumerate(old.result_types) if i not in dropped],
            )
            handles = {i: x for i, x in given.items() if x.op not in OLD_VARIABLES}
            self._copies[key] = new_name, handles
        return self._copies[key]


def rename_calls(entry: Entry, names: list[str]) -> None:
    """Make `entry` call the functions `names`, which are in the order that `calls_of` gives."""
    attrs, remaining = dict(entry.attrs), iter(names)
    for attr in filter(attrs.__contains__, _CALLS[entry.op]):
        (value := message("Attr")).CopyFrom(attrs[attr])
        for call in value.list.func if value.HasField("list") else [value.func]:
            call.name = next(remaining)
        attrs[attr] = value
    entry.attrs = attrs
