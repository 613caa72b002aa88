"""Drop the writes and the control inputs that no result depends on.

TensorFlow orders every use of a resource with control inputs, and runs every write. But the reads
of a variable that nothing writes need no order. Nor can a write be observed if no result reads its
variable, as with the seeds of layers that are random only in training. Without those writes and
control inputs, most signatures are plain arithmetic on constants.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.importing.outline import ALIAS, Block, Entry, all_entries, needed_by
from flowexec.formats.saved_model import resources
from flowexec.formats.saved_model.resources import Resource, calls_of, is_ours, writes

# A loaded model does not print, so each of TensorFlow's print ops is replaced.
PRINTS = {"Print": "Identity", "PrintV2": "NoOp"}

_CHECKS = "Assert", "CheckNumerics", "EnsureShape"
# Keeping the writes to one variable may bring another into use. After this many rounds of that, all
# writes are kept.
_ROUNDS = 8

# The entries on which a control input must be kept, by name. The value is true for an entry that
# has or follows an effect. It is false for one that only is or follows an unknown op, which might
# have effects.
_Ordered: TypeAlias = dict[str, bool]


class Pruned(NamedTuple):
    """The pruned blocks, the resources that they use, and the resources whose writes were kept."""

    main: Block
    functions: dict[str, Block]
    used: list[Resource]
    written: set[Resource]


def prune(main: Block, functions: Mapping[str, Block]) -> Pruned:
    """Return the blocks with only what their results depend on. `resources.resolve` must run
    first.
    """
    writable = {
        x for entry in _reached(main, functions) if writes(entry.op) for x in entry.resources
    }
    written: set[Resource] = set()
    for attempt in itertools.count(1):
        pruner = _Pruner(functions, written)
        block = pruner.block(main, {}, is_function=False)
        used = {x: None for entry in _reached(block, pruner.functions) for x in entry.resources}
        if writable & used.keys() <= written:
            break
        written = writable if attempt == _ROUNDS else written | (writable & used.keys())
    return Pruned(block, {**functions, **pruner.functions}, list(used), written)


def _reached(main: Block, functions: Mapping[str, Block]) -> Iterator[Entry]:
    """Yield the entries of a block, and of each function that it calls, however indirectly."""
    pending, seen = [main], set()
    while pending:
        for entry in all_entries(pending.pop()):
            yield entry
            for name in calls_of(entry):
                if name in functions and name not in seen:
                    seen.add(name)
                    pending.append(functions[name])


def resources_written_by(entry: Entry, functions: Mapping[str, Block]) -> list[Resource]:
    """Return the resources that an entry may change, either itself or in the blocks that it
    runs.
    """
    inner = _reached(Block([], [entry], []), functions)
    reads = {*resources.VARIABLE_READS, *resources.TABLE_READS, resources.READ}
    return [resource for x in inner if x.op not in reads for resource in x.resources]


class _Pruner:
    """One round of pruning, which treats every resource outside `written` as a constant."""

    def __init__(self, originals: Mapping[str, Block], written: set[Resource]) -> None:
        self.functions: dict[str, Block] = {}
        self._originals = originals
        self._written = written

    def block(self, block: Block, ordered: _Ordered, is_function: bool) -> Block:
        """Return the block pruned, and add its entries to `ordered`."""
        refs = [*block.results, *(ref for entry in block.entries for ref in entry.refs())]
        read = {ref.node for ref in refs}
        awaited = {*block.targets, *(name for x in all_entries(block) for name in x.after)}
        entries, effects = {}, set()
        for old in block.entries:
            entry = entries[old.name] = self._entry(old, ordered, is_read=old.name in read)
            is_unknown = self._is_unknown(entry)
            if self._has_effects(entry) or (is_unknown and entry.name in awaited):
                effects.add(entry.name)
            earlier = [ordered[name] for name in entry.needs() if name in ordered]
            if entry.name in effects or is_unknown or earlier:
                ordered[entry.name] = entry.name in effects or any(earlier)
        targets = [name for name in block.targets if name in ordered]
        kept = needed_by([*(ref.node for ref in block.results), *targets], entries)
        if is_function:  # A control input on the call must wait for all of the function's effects.
            targets = [*dict.fromkeys([*targets, *(x.name for x in kept if x.name in effects)])]
        return dataclasses.replace(block, entries=kept, targets=targets)

    def _entry(self, old: Entry, ordered: _Ordered, is_read: bool) -> Entry:
        """Return an entry without its needless control inputs. A print or an unobserved write is
        replaced.
        """
        is_unobserved = writes(old.op) and old.resources and self._written.isdisjoint(old.resources)
        if is_unobserved and not is_read:
            old = Entry(old.name, "NoOp", after=[x for x in old.needs() if ordered.get(x)])
        elif old.op in PRINTS and is_ours(old.op):
            after = [*old.after, *(x.node for x in old.inputs if ordered.get(x.node))]
            old = Entry(old.name, PRINTS[old.op], old.inputs[: old.op == "Print"], after)
        return dataclasses.replace(
            old,
            after=[name for name in dict.fromkeys(old.after) if name in ordered],
            blocks={attr: self.block(x, ordered, True) for attr, x in old.blocks.items()},
        )

    def _function(self, name: str) -> Block:
        if name not in self.functions:
            self.functions[name] = self.block(self._originals[name], {}, is_function=True)
        return self.functions[name]

    def _is_unknown(self, entry: Entry) -> bool:
        if calls := calls_of(entry):
            return not all(name in self._originals for name in calls)
        is_handled = entry.op == ALIAS or (entry.op in resources.OPS and bool(entry.resources))
        return not is_handled and find_op(entry.op) is None

    def _has_effects(self, entry: Entry) -> bool:
        called = [self._function(name) for name in calls_of(entry) if name in self._originals]
        if inner := [*called, *entry.blocks.values()]:
            return any(block.targets for block in inner)
        if writes(entry.op) or entry.op in _CHECKS or not self._written.isdisjoint(entry.resources):
            return True
        definition = find_op(entry.op)
        return definition is not None and definition.has_effects
