"""Drop the results of branches and loops that nothing uses.

To take a gradient through a branch or a loop, TensorFlow makes it return its intermediate values
too, often with ops that only training needs. Each unused result becomes a constant, so that the
other results keep their positions.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Set

from flowexec.formats.importing.outline import Block, Entry, Namer, Ref, all_entries, int_constant
from flowexec.formats.importing.outlining import Outline
from flowexec.formats.saved_model.resources import calls_of, rename_calls


def trim(outline: Outline, main: Block) -> Block:
    """Return `main` with calls to trimmed copies of its functions, and add the copies to
    `outline`.
    """
    return _Trimmer(outline).block(main, set(range(len(main.results))), is_body=False)[0]


class _Trimmer:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._namer = Namer(outline.functions)
        self._copies: dict[object, tuple[str, set[int]]] = {}

    def block(self, block: Block, used: Set[int], is_body: bool) -> tuple[Block, set[int]]:
        """Return a block that computes only the `used` results, and the parameters that it reads.

        The body of a loop passes its other variables on unchanged.
        """
        self._outline.budget.spend(len(block.entries))
        names = [*block.parameters, *(entry.name for entry in all_entries(block))]
        filler = int_constant(Namer(names).fresh("unused"), 0)
        slots: defaultdict[str, set[int]] = defaultdict(set, {x: set() for x in block.targets})
        results = list(block.results)
        for index, ref in enumerate(block.results):
            if index in used:
                slots[ref.node].add(ref.slot)
            else:
                results[index] = Ref(block.parameters[index] if is_body else filler.name)
        lists = {entry.name for entry in block.entries if entry.op == "EmptyTensorList"}
        entries = []
        for old in reversed(block.entries):
            if old.name in slots:
                entries.append(entry := self._entry(old, slots[old.name], lists, Ref(filler.name)))
                for name in entry.needs():
                    slots.setdefault(name, set())
                for ref in entry.refs():
                    slots[ref.node].add(ref.slot)
        types = [x * (index in used) for index, x in enumerate(block.result_types)]
        trimmed = Block(
            block.parameters, [filler, *entries[::-1]], results, block.targets, {}, types
        )
        return trimmed, {index for index, name in enumerate(block.parameters) if name in slots}

    def _entry(self, old: Entry, used: set[int], lists: set[str], filler: Ref) -> Entry:
        """Return `old` with calls to copies of its functions that compute only the `used`
        outputs.
        """
        names, functions = calls_of(old), self._outline.functions
        if not names or not all(name in functions for name in names):
            return old
        entry = dataclasses.replace(old)
        if old.op != "While":
            rename_calls(entry, [self._copy(name, used, False)[0] for name in names])
            return entry
        test, body = functions[names[0]], functions[names[-1]]
        counts = {len(test.parameters), len(body.parameters), len(body.results), len(old.inputs)}
        if len(names) != 2 or len(counts) > 1:
            return old  # The builder says what is wrong with it.
        test_name, tested = self._copy(names[0], {0}, False)
        used = used | tested
        while not (copy := self._copy(names[1], used, True))[1] <= used:
            used = used | copy[1]
        rename_calls(entry, [test_name, copy[0]])
        # The lists that would gather intermediate values may be of a dtype that is not supported.
        is_spare = [i not in used and x.node in lists for i, x in enumerate(old.inputs)]
        entry.inputs = [
            filler if spare else x for x, spare in zip(old.inputs, is_spare, strict=True)
        ]
        return entry

    def _copy(self, name: str, used: Set[int], is_body: bool) -> tuple[str, set[int]]:
        """Return the name of a function's trimmed copy, and the parameters that the copy reads."""
        if (key := (name, frozenset(used), is_body)) not in self._copies:
            block, read = self.block(self._outline.functions[name], used, is_body)
            self._outline.functions[new_name := self._namer.fresh(name)] = block
            self._copies[key] = new_name, read
        return self._copies[key]
