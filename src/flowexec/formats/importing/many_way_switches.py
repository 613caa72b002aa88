"""Rewriting `_SwitchN`, which a lowered `tf.switch_case` has, as a chain of plain Switches."""

from __future__ import annotations

import dataclasses

from flowexec.formats.graph_def import limits
from flowexec.formats.importing.outline import Entry, Namer, Ref, int_constant


def as_two_way(entries: list[Entry], namer: Namer) -> list[Entry]:
    """Rewrite each `_SwitchN`, and each Merge of over two inputs, as a chain of two-way ones.

    TensorFlow lowers `tf.switch_case` to those ops.
    """
    if not any(entry.op == "_SwitchN" for entry in entries):
        return entries
    result: list[Entry] = []
    moved: dict[Ref, Ref] = {}
    tests: dict[tuple[Ref, int], Ref] = {}
    waited_for = {name for entry in entries for name in entry.after}

    def add(stem: str, op: str, inputs: list[Ref], after: list[str]) -> str:
        result.append(Entry(namer.fresh(f"{stem}/{op}"), op, inputs, after))
        return result[-1].name

    def test(index: Ref, way: int) -> Ref:
        """Return the predicate `index == way`. Switches must share it in order to become one If."""
        if (index, way) not in tests:
            result.append(int_constant(namer.fresh(f"{index.node}/{way}"), way))
            equal = add(result[-1].name, "Equal", [index, Ref(result[-1].name)], [])
            tests[index, way] = Ref(equal)
        return tests[index, way]

    for entry in entries:
        ways = entry.attrs["num_outs"].i if "num_outs" in entry.attrs else 0
        if entry.op == "_SwitchN" and len(entry.inputs) == 2 and 0 < ways <= limits.NESTING:
            rest, index = entry.inputs
            for way in range(ways - 1):
                switch = add(entry.name, "Switch", [rest, test(index, way)], entry.after)
                moved[Ref(entry.name, way)], rest = Ref(switch, 1), Ref(switch)
            # With one way there is no Switch, but the data must still wait for the index.
            last = add(entry.name, "Identity", [rest], [*entry.after, test(index, 0).node])
            moved[Ref(entry.name, ways - 1)] = Ref(last)
            if entry.name in waited_for:
                inputs = add(entry.name, "IdentityN", entry.inputs, entry.after)
                result.append(Entry(entry.name, "NoOp", after=[inputs]))
        elif entry.op == "Merge" and len(entry.inputs) > 2:
            *firsts, rest = entry.inputs
            for ref in reversed(firsts):
                rest = Ref(add(entry.name, "Merge", [ref, rest], entry.after))
            result.append(Entry(entry.name, "Identity", [rest]))
        else:
            result.append(entry)
    return [
        dataclasses.replace(entry, inputs=[moved.get(ref, ref) for ref in entry.inputs])
        for entry in result
    ]
