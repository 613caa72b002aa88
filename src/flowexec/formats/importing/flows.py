"""Find the reads of a TensorArray whose flow tensors may not carry all of the array's writes.

In TensorFlow an array's state is behind its handle, and a read sees every write that has run,
however the two were ordered. In flowexec the flow carries the state (see `tensor_arrays`), so a
read sees only the writes along its flow. The two agree if an array's writes form one chain, and
each read takes the latest flow of that chain and finishes before the next write. This module walks
a graph in order, through its branches, loops and calls, and marks the reads for which that does not
hold.

TensorFlow lets an item be written only once, so any item that a marked read finds is the right one.
Such a read therefore fails only when it meets an item that is not set. A missed write that grows
the array cannot be detected, so a marked read of a dynamic size cannot run at all.
"""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flowexec.formats.graph_def import limits
from flowexec.formats.importing.outline import ALIAS, Block, Entry, Ref
from flowexec.formats.importing.tensor_arrays import LOWERINGS, WRITES
from flowexec.kernels.control.lists import CHAIN_THE_FLOWS

_READS_ITEMS = "TensorArrayReadV3", "TensorArrayGatherV3", "TensorArrayConcatV3"
_READS_SIZE = "TensorArraySizeV3", "TensorArrayConcatV3"
# Each output of these is the input at the same position.
_COPIES = "Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient"
# These take a handle, and leave its array as it is.
_LEAVE_ARRAY_UNCHANGED = "TensorArrayCloseV3", "TensorArrayGradV3", "TensorArrayGradWithShape"

_UNTRACED = f"its handle and its flow cannot be traced to one TensorArray; {CHAIN_THE_FLOWS}"
_SIZE_UNKNOWN = (
    f"its TensorArray may be grown by a write that its flow does not carry; {CHAIN_THE_FLOWS}"
)


def mark_unsafe_reads(main: Block, functions: Mapping[str, Block]) -> None:
    """Set `obstacle`, `may_miss_writes` and `may_grow` on the TensorArray entries that need
    them.
    """
    # A loop that writes to an array makes earlier flows stale from its first iteration. So a first
    # pass finds the arrays that each loop writes.
    first_pass = _Walk(functions, {})
    first_pass.block(main, [], _Scope(ChainMap(), {}, 0, 0))
    walk = _Walk(functions, first_pass.loop_writes)
    walk.block(main, [], _Scope(ChainMap(), {}, 0, 0))
    walk.mark()


class _Value(NamedTuple):
    """What is known about a tensor. Arrays and reads are numbered in the order of the walk."""

    after: int  # A bit set of the reads that the tensor waits for.
    array: int | None = None  # The array's number, if the tensor is a handle or a flow.
    version: object = None  # For a flow, a token that stands for the writes that it carries.

    def is_like(self, other: _Value) -> bool:
        """Return whether both values are handles of the same array, or both are its flows."""
        return self.array == other.array and (self.version is None) == (other.version is None)


class _Outputs(NamedTuple):
    values: Sequence[_Value]  # Trailing outputs are omitted if they are ordinary tensors.
    after: int  # The reads that a control input on the entry waits for.


class _State(NamedTuple):
    version: object  # The version of the array's latest flow.
    reads: int = 0  # The reads that the next write must wait for.


class _Scope(NamedTuple):
    entries: ChainMap[str, _Outputs]
    bindings: Mapping[str, Any]  # The attrs of the function that is being called.
    after: int
    depth: int

    def value(self, ref: Ref) -> _Value:
        values, after = self.entries.get(ref.node) or ((), 0)
        return values[ref.slot] if ref.slot < len(values) else _Value(after)

    def attr(self, attrs: Mapping[str, Any], name: str) -> Any:
        return self.bindings.get(attrs[name].placeholder, attrs[name]) if name in attrs else None


class _Walk:
    """One pass over a graph, which follows the handles and flows of its TensorArrays."""

    def __init__(self, functions: Mapping[str, Block], loop_writes: Mapping[int, set[int]]) -> None:
        self._functions, self._known_loop_writes = functions, loop_writes
        # The arrays that each loop writes, by the loop's number.
        self.loop_writes: dict[int, set[int]] = {}
        self._writes: list[int] = []
        self._is_dynamic: list[bool] = []
        self._states: dict[int, _State] = {}
        self._uses: list[tuple[Entry, int | None]] = []
        self._reads: list[tuple[Entry, int]] = []
        # Two bit sets of reads. A stale read may miss a write. An overtaken read may miss only a
        # write of a loop's next iteration, so TensorFlow too may give it the size that it sees.
        self._stale = self._overtaken = 0
        # The arrays whose writes are not one chain, and the arrays that a loop replaces with
        # another.
        self._forked: set[int] = set()
        self._swapped: set[int] = set()

    def mark(self) -> None:
        """Record the findings of the walk on the entries."""
        for number, (entry, array) in enumerate(self._reads):
            is_stale = array in self._forked or self._stale >> number & 1
            if is_stale and entry.op in _READS_SIZE and self._is_dynamic[array]:
                entry.obstacle = _SIZE_UNKNOWN
            elif entry.op in _READS_ITEMS and (is_stale or self._overtaken >> number & 1):
                entry.may_miss_writes = True
        for entry, used in self._uses:
            if used is None or used in self._swapped:
                entry.obstacle = _UNTRACED
            elif entry.op in WRITES and self._is_dynamic[used]:
                entry.may_grow = True

    def block(self, block: Block, arguments: Sequence[_Value], scope: _Scope) -> list[_Value]:
        """Walk `block`, adding its entries to `scope`, and return its results."""
        limits.check_nesting(scope.depth, "loops, branches and calls")
        for name, argument in zip(block.parameters, arguments, strict=False):
            scope.entries[name] = _Outputs([argument], argument.after)
        for entry in block.entries:
            inputs = list(map(scope.value, entry.inputs))
            waits = scope.after | _awaited_reads(
                scope.entries[x] for x in entry.after if x in scope.entries
            )
            scope.entries[entry.name] = self._entry(entry, inputs, scope._replace(after=waits))
        return list(map(scope.value, block.results))

    def _entry(self, entry: Entry, inputs: list[_Value], scope: _Scope) -> _Outputs:
        """Walk one entry and return its outputs. `scope.after` includes the entry's control
        inputs.
        """
        op, after = entry.op, scope.after | _awaited_reads(inputs)
        if op == ALIAS or op in _COPIES:
            copied = inputs[:1] * 2 if op == ALIAS else inputs
            return _Outputs([x._replace(after=after) for x in copied], after)
        if op == "TensorArrayV3":
            array, is_dynamic = len(self._is_dynamic), scope.attr(entry.attrs, "dynamic_size")
            self._is_dynamic.append(is_dynamic is not None and is_dynamic.b)
            self._states[array] = _State(version := object())
            return _Outputs([_Value(after, array), _Value(after, array, version)], after)
        if (
            op in LOWERINGS
            and op not in _LEAVE_ARRAY_UNCHANGED
            and len(inputs) == LOWERINGS[op].input_count
        ):
            return self._use(entry, inputs[0], inputs[-1], after)
        if op == "While":
            return _Outputs(self._loop(entry, inputs, scope), after)
        if op in ("If", "Case") and inputs:
            scope = scope._replace(after=scope.after | inputs[0].after)
            return _Outputs(self._choice(entry, inputs[1:], scope), scope.after)
        if op == "PartitionedCall" or op in self._functions:
            if op == "PartitionedCall":
                results = self._attr_block(entry, "f", inputs, scope)
            else:
                results = self._call(op, entry.attrs, inputs, scope)
            return _Outputs(results, after | _awaited_reads(results))
        if op not in _LEAVE_ARRAY_UNCHANGED:
            self._escape(inputs)
        return _Outputs((), after)

    def _escape(self, values: Iterable[_Value]) -> None:
        """Note that `values` go where the walk cannot follow, so that any handle may be written
        through.
        """
        self._forked.update(x.array for x in values if x.array is not None and x.version is None)

    def _use(self, entry: Entry, handle: _Value, flow: _Value, after: int) -> _Outputs:
        """Walk one read or write of an array, and check its order against the earlier ones."""
        array = handle.array
        if array is None or array != flow.array or handle.version or not flow.version:
            self._uses.append((entry, None))
            self._escape([handle] if entry.op in WRITES else [])
            return _Outputs((), after)
        self._uses.append((entry, array))
        state = self._states[array]
        if entry.op in WRITES:
            if flow.version is not state.version:
                self._forked.add(array)
            self._stale |= state.reads & ~after
            self._writes.append(array)
            self._states[array] = _State(version := object())
            return _Outputs([_Value(after, array, version)], after)
        read = 1 << len(self._reads)
        self._reads.append((entry, array))
        if flow.version is not state.version:
            self._stale |= read
        self._states[array] = state._replace(reads=state.reads | read)
        return _Outputs((), after | read)

    def _attr_block(
        self, entry: Entry, attr: str, inputs: list[_Value], scope: _Scope
    ) -> list[_Value]:
        """Walk the block that the attr `attr` of `entry` refers to, and return its results."""
        if entry.blocks:
            inner = scope._replace(entries=scope.entries.new_child(), depth=scope.depth + 1)
            return self.block(entry.blocks[attr], inputs, inner)
        if (func_attr := scope.attr(entry.attrs, attr)) is None:
            return []
        return self._call(func_attr.func.name, func_attr.func.attr, inputs, scope)

    def _call(
        self, name: str, attrs: Mapping[str, Any], inputs: list[_Value], scope: _Scope
    ) -> list[_Value]:
        if name not in self._functions:  # The builder reports it.
            return []
        bindings = {key: scope.attr(attrs, key) for key in attrs}
        inner = _Scope(ChainMap(), bindings, scope.after, scope.depth + 1)
        return self.block(self._functions[name], inputs, inner)

    def _choice(self, entry: Entry, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        """Walk each branch of an If or a Case from the same states, and merge the states that
        result.
        """
        branches = [
            functools.partial(self._attr_block, entry, attr)
            for attr in ("then_branch", "else_branch")
        ]
        if entry.op == "Case" and (listed := scope.attr(entry.attrs, "branches")) is not None:
            branches = [functools.partial(self._call, x.name, x.attr) for x in listed.list.func]
        before, earlier_reads = self._states, (1 << len(self._reads)) - 1
        results, ends = [], []
        for branch in branches:
            self._states = dict(before)
            results.append(branch(inputs, scope))
            ends.append(self._states)
        self._states = before
        for array, state in before.items():
            if any(end[array] is not state for end in ends):
                is_written = any(end[array].version is not state.version for end in ends)
                reads = functools.reduce(operator.or_, (end[array].reads for end in ends))
                before[array] = _State(object() if is_written else state.version, reads)
        outputs = []
        for values in zip(*results, strict=False):
            # A read within a branch happens only if that branch is taken.
            in_all = functools.reduce(operator.and_, (x.after for x in values))
            after = scope.after | in_all | (_awaited_reads(values) & ~earlier_reads)
            outputs.append(self._joined(values, ends)._replace(after=after))
        return outputs

    def _joined(self, values: Sequence[_Value], ends: list[dict[int, _State]]) -> _Value:
        """Return the output whose value in each branch is one of `values`."""
        first = values[0]
        if first.array not in self._states or not all(map(first.is_like, values)):
            self._escape(values)
            return _Value(0)
        if first.version is None:
            return first
        pairs = zip(values, ends, strict=True)
        is_latest = all(x.version is end[first.array].version for x, end in pairs)
        return first._replace(version=self._states[first.array].version if is_latest else object())

    def _loop(self, entry: Entry, inputs: list[_Value], scope: _Scope) -> list[_Value]:
        """Walk one iteration, and check that a flow that is the latest at its start still is at its
        end.
        """
        number, first_write = len(self.loop_writes), len(self._writes)
        self.loop_writes[number] = set()
        is_latest = list(map(self._is_latest, inputs))
        written = self._known_loop_writes.get(number, set()) & self._states.keys()
        for array in written:
            self._states[array] = self._states[array]._replace(version=object())
        variables = [
            x._replace(version=self._states[x.array].version)
            if latest and x.array is not None
            else x
            for x, latest in zip(inputs, is_latest, strict=True)
        ]
        tested = scope.after | _awaited_reads(self._attr_block(entry, "cond", variables, scope))
        at_exit = {array: self._states[array] for array in written}
        results = self._attr_block(entry, "body", variables, scope._replace(after=tested))
        outputs = []
        for x, result, latest in zip(variables, results, is_latest, strict=False):
            if not x.is_like(result):
                self._escape([result])
                self._swapped.update([] if x.array is None else [x.array])
            elif x.array is not None and latest and not self._is_latest(result):
                self._forked.add(x.array)
            outputs.append(x._replace(after=tested | x.after | result.after))
        for array in written:
            self._overtaken |= self._states[array].reads
        self._states.update(at_exit)
        self.loop_writes[number].update(self._writes[first_write:])
        return outputs

    def _is_latest(self, flow: _Value) -> bool:
        return flow.array is not None and flow.version is self._states[flow.array].version


def _awaited_reads(values: Iterable[_Value | _Outputs]) -> int:
    """Return the reads that any of `values` waits for."""
    return functools.reduce(operator.or_, (x.after for x in values), 0)
