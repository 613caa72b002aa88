"""This module finds the runs in which a part, or a sequence of parts, is repeated."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flowexec.display.structure.parts import Part, cuts_in, links_between

# This many parts are easy to read as they are.
FEW = 12
_LONGEST_PERIOD = 256
# A repeat of parts that have no weights must save this many boxes.
_LEAST_SAVED = 4


class Repeat(NamedTuple):
    """A run of `times` repetitions of `period` parts each, from the index `start`."""

    start: int
    period: int
    times: int


def find_repeats(parts: Sequence[Part]) -> list[Repeat]:
    """Return non-overlapping repeats in order.

    Of two that overlap, the one that saves more wins.
    """
    if len(parts) < 2 or len({without_numbers(x.label) for x in parts}) == len(parts):
        return []
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(signature(x), len(numbers)) for x in parts])
    sources = links_between(parts)
    cuts, is_free, found = cuts_in(sources), np.ones(len(parts), bool), []
    for _, period, start, stop in sorted(_periodic_runs(codes)):
        for first, last in _runs(is_free[start:stop], 2 * period):
            times, spare = divmod(last - first, period)
            # A block begins where the fewest links cross.
            starts = range(start + first, start + first + spare + 1)
            repeat = Repeat(min(starts, key=lambda at: cuts[at + period]), period, times)
            if _is_wired_alike(repeat, sources) and _is_worth_folding(repeat, parts):
                found.append(repeat)
                is_free[repeat.start : repeat.start + period * times] = False
    return sorted(found)


def signature(part: Part) -> Hashable:
    """Return a key that is equal for parts that do the same, and whose names differ only by
    numbers.

    Each leaf gets a hash of its fingerprint and of the hashes of the leaves that feed it. Leaves
    that only prepare a mask are ignored: an exporter computes a mask once, in the first block that
    needs it, and that block would otherwise differ from the rest. Quantizing a result is ignored
    too, since it is named after the block that gives the result but is done for the next block.
    """
    hashes: dict[Part, int] = {}
    counted = [
        x for x in part.leaves if not (x.prepares_mask or x.op_name == "DynamicQuantizeLinear")
    ]
    for leaf in counted or part.leaves:
        links = (x for x in leaf.sources if x.carries_data or x.source in hashes)
        hashes[leaf] = hash((leaf.fingerprint, *(hashes.get(x.source, 0) for x in links)))
    return without_numbers(part.label), *sorted(hashes.values())


def without_numbers(label: str) -> str:
    """Return a label without its numbers, so that `block_2` and `block3a` both give `block`."""
    return re.sub(r"_?\d+([a-z](?![a-z]))?", "", label)


def _periodic_runs(codes: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
    """Yield (-saved, period, start, stop) for each periodic run, which sorts the best run first.

    `saved` is the number of parts that folding the run would hide.
    """
    for period in range(1, min(len(codes) // 2, _LONGEST_PERIOD) + 1):
        is_same = codes[period:] == codes[:-period]
        for start, stop in _runs(is_same, period) if np.count_nonzero(is_same) >= period else ():
            yield -((stop - start) // period * period), period, start, stop + period


def _runs(flags: np.ndarray, shortest: int) -> list[list[int]]:
    """Return the start and the stop of each run of at least `shortest` true values."""
    padded = np.zeros(len(flags) + 2, bool)
    padded[1:-1] = flags
    bounds = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2)
    runs: list[list[int]] = bounds[bounds[:, 1] - bounds[:, 0] >= shortest].tolist()
    return runs


def _is_wired_alike(repeat: Repeat, sources: Sequence[Sequence[int]]) -> bool:
    """Return whether each repetition has the same links, internally and from the previous one.

    Any repetition may also read from the first, which may have computed something for them all.
    """
    start, period, times = repeat

    def links_of(number: int, earliest: int) -> set[tuple[int, int]]:
        """Return a repetition's links from repetition `earliest` onward, relative to its start."""
        at = start + number * period
        pairs = ((x, index) for index in range(at, at + period) for x in sources[index])
        return {(x - at, index - at) for x, index in pairs if x >= start + earliest * period}

    if any(links_of(number, number) != links_of(0, 0) for number in range(1, min(times, 3))):
        return False
    later = links_of(2, 1) if times > 2 else set()
    return later <= links_of(1, 0) and all(links_of(x, 1) == later for x in range(3, times))


def _is_worth_folding(repeat: Repeat, parts: Sequence[Part]) -> bool:
    start, period, times = repeat
    first, second = parts[start : start + period], parts[start + period : start + 2 * period]
    if not follows(first, second):
        return times - 1 >= _LEAST_SAVED  # A few branches are clearer side by side.
    if period > 1 and len(parts) <= FEW:
        return False  # These can all be shown, under the names that their author gave them.
    leaves = [x for part in first for x in part.leaves]
    is_block = len(leaves) > 1 and (len(first) == 1 or any(x.weights for x in leaves))
    return is_block or len(first) * (times - 1) >= _LEAST_SAVED


def follows(first: Sequence[Part], second: Sequence[Part]) -> bool:
    """Return whether any part of `first` feeds any part of `second`."""
    before = {leaf for part in first for leaf in part.leaves}
    return any(x.source in before for part in second for y in part.leaves for x in y.sources)
