"""Rewrite the loop frames of TensorFlow 1 as While entries.

Each variable of such a loop passes through Enter, Merge and Switch. From there it goes either to
Exit, or through the body and NextIteration back to the Merge. One LoopCond drives all the Switches.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from flowexec.formats.graph_def import limits
from flowexec.formats.importing.conditionals import as_two_way, rebuild_conditionals
from flowexec.formats.importing.outline import (
    ALIAS,
    COPIES,
    Block,
    Entry,
    Namer,
    Ref,
    needed_by,
    origins,
    topologically_sorted,
)

# The names of the loops around a node, outermost first.
_Frame: TypeAlias = tuple[bytes, ...]


def rebuild_control_flow(
    entries: list[Entry], parameters: list[str], budget: limits.Budget
) -> list[Entry]:
    """Return `entries` in topological order, with While and If in place of loop frames and
    Switches.

    Control flow that cannot be rewritten is marked with an obstacle.
    """
    namer = Namer([*parameters, *(entry.name for entry in entries)])
    entries = as_two_way(entries, namer)
    next_values = _cut_back_edges(entries)
    frames = _by_frame(topologically_sorted(entries))
    for frame in sorted(frames, key=len, reverse=True):
        if frame:
            members = topologically_sorted(frames[frame])
            frames[frame[:-1]] += _Loop(members, next_values, namer).rebuilt(frame[-1], budget)
    return rebuild_conditionals(topologically_sorted(frames[()]), namer, budget)


def _cut_back_edges(entries: list[Entry]) -> dict[str, Ref]:
    """Remove the back edge from each loop's Merge, and return those edges by the Merge's name."""
    ops, cut = {entry.name: entry.op for entry in entries}, {}
    for entry in entries:
        if entry.op == "Merge":
            by_op = {ops.get(ref.node): ref for ref in entry.inputs}
            if len(entry.inputs) == 2 and by_op.keys() == {"Enter", "NextIteration"}:
                entry.inputs, cut[entry.name] = [by_op["Enter"]], by_op["NextIteration"]
    return cut


def _by_frame(entries: list[Entry]) -> defaultdict[_Frame, list[Entry]]:
    """Group entries by the innermost loop that they are in."""
    frames: defaultdict[_Frame, list[Entry]] = defaultdict(list)
    of_outputs: dict[str, _Frame] = {}
    for entry in entries:
        frame = max((of_outputs.get(name, ()) for name in entry.needs()), key=len, default=())
        if entry.op == "Enter":
            frames.setdefault(frame, [])
            frame += (entry.attrs["frame_name"].s if "frame_name" in entry.attrs else b"",)
            limits.check_nesting(len(frame), "loops")
        frames[frame].append(entry)
        of_outputs[entry.name] = frame[:-1] if entry.op == "Exit" else frame
    return frames


def _does_work(name: str, entries: dict[str, Entry]) -> bool:
    """Return whether waiting for `name` runs any entry of a loop other than copies and
    constants.
    """
    return any(x.op not in (*COPIES, "Const", "NoOp") for x in needed_by([name], entries))


class _Loop:
    """The entries of one loop frame, whose inner loops have already been rewritten."""

    def __init__(self, entries: list[Entry], next_values: dict[str, Ref], namer: Namer) -> None:
        self._entries, self._namer = {entry.name: entry for entry in entries}, namer
        self._next_values, self._origins = next_values, origins(entries)
        self._merges = [entry for entry in entries if entry.name in next_values]
        self._variables = {merge.name: index for index, merge in enumerate(self._merges)}
        self._tests = [entry.name for entry in entries if entry.op == "LoopCond"]

    def rebuilt(self, frame_name: bytes, budget: limits.Budget) -> list[Entry]:
        """Return a While entry for the loop, and an entry to replace each Exit."""
        exits = {x: self._variable_of(x) for x in self._entries.values() if x.op == "Exit"}
        enters = [self._entries.get(merge.inputs[0].node) for merge in self._merges]
        results = [self._next_values[merge.name] for merge in self._merges]
        inside = [self._inside(x) for x in self._entries.values() if x.op != "Exit"]
        by_name = {x.name: x for x in rebuild_conditionals(inside, self._namer, budget)}
        if (
            len(self._tests) != 1
            or None in exits.values()
            or not all(enter and enter.inputs for enter in enters)
            or not {*self._tests, *self._variables, *(x.node for x in results)} <= by_name.keys()
        ):
            why = "its loop does not have the form that tf.while_loop gives one"
            return [Entry(entry.name, entry.op, obstacle=why) for entry in exits]
        for name in self._variables:
            del by_name[name]
        # Merges and Exits run with the loop's test, so their control inputs become its targets.
        waits = [
            name for entry in [*self._merges, *self._exit_paths(exits)] for name in entry.after
        ]
        waits = [name for name in dict.fromkeys(waits) if _does_work(name, by_name)]
        if any(
            self._is_loop_switch(self._entries.get(x.name, x)) for x in needed_by(waits, by_name)
        ):
            why = "its loop waits for a node that runs only as the loop ends, or in its body"
            return [Entry(entry.name, entry.op, obstacle=why) for entry in exits]
        blocks = {
            attr: Block(
                [*self._variables],
                needed_by([*(x.node for x in refs), *targets], by_name),
                refs,
                targets,
            )
            for attr, refs, targets in [
                ("cond", [Ref(self._tests[0])], waits),
                ("body", results, []),
            ]
        }
        stem = self._tests[0].rpartition("/")[0] or frame_name.decode(errors="replace")
        loop = Entry(
            self._namer.fresh(f"{stem}/While"),
            "While",
            [enter.inputs[0] for enter in enters if enter],
            [name for enter in enters if enter for name in enter.after],
            blocks=blocks,
        )
        return [
            loop,
            *(Entry(x.name, "Identity", [Ref(loop.name, i or 0)]) for x, i in exits.items()),
        ]

    def _exit_paths(self, exits: Iterable[Entry]) -> Iterator[Entry]:
        """Yield each Exit and the copies between it and its Switch."""
        for entry in exits:
            while entry.op != "Switch":
                yield entry
                entry = self._entries[entry.inputs[0].node]

    def _origin(self, ref: Ref) -> Ref:
        return self._origins.get(ref, ref)

    def _is_loop_switch(self, entry: Entry) -> bool:
        if entry.op != "Switch" or len(entry.inputs) != 2:
            return False
        return self._origin(entry.inputs[1]).node in self._tests[:1]

    def _variable_of(self, leaving: Entry) -> int | None:
        """Return the index of the variable that an Exit returns, or None if the Exit is
        irregular.
        """
        source = self._origin(leaving.inputs[0]) if leaving.inputs else Ref("")
        switch = self._entries.get(source.node)
        if switch is None or source.slot or not self._is_loop_switch(switch):
            return None
        return self._variables.get(self._origin(switch.inputs[0]).node)

    def _inside(self, entry: Entry) -> Entry:
        """Return `entry` as it appears in the While's blocks, where the frame's own ops are
        aliases.
        """
        is_plumbing = (
            entry.op in ("Enter", "LoopCond", "NextIteration") or entry.name in self._variables
        )
        if entry.inputs and (is_plumbing or self._is_loop_switch(entry)):
            return dataclasses.replace(entry, op=ALIAS, inputs=entry.inputs[:1])
        return entry
