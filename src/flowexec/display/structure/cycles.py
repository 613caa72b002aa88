"""Dividing parts among scopes so that the scopes form no cycle.

The flow may leave a scope and come back to it. If it only passes through ops of a model that have
lost their scope, as those that an optimiser adds have, they join it. Otherwise it is cut in pieces.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from flowexec.display.layout.layers import knots
from flowexec.display.structure.parts import Part, links_between

# The name of a scope, or a part that is in none.
Key: TypeAlias = str | Part


def divide(parts: Sequence[Part], keys: Sequence[Key]) -> Iterator[tuple[Key, list[int]]]:
    """Yield each key, once for each of its pieces, with the places of the parts that are in it.

    `parts` are in the order of the flow, and `keys` has one for each.
    """
    sources: list[list[int]] = []
    cycles: list[list[int]] = []
    if 1 < len(set(keys)) < len(keys):
        sources = links_between(parts)
        if cycles := cycles_among(keys, sources):
            keys = adopt_strays(keys, sources)
            cycles = cycles_among(keys, sources)
    found = [piece for cycle in cycles for piece in _pieces(cycle, keys, sources)]
    in_cycles = {index for cycle in cycles for index in cycle}
    found += [some for some in _places(keys).values() if some[0] not in in_cycles]
    return ((keys[some[0]], some) for some in sorted(found))


def _places(keys: Sequence[Key]) -> dict[Key, list[int]]:
    places: dict[Key, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        places[key].append(index)
    return places


def cycles_among(keys: Sequence[Key], sources: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the places of the parts of each largest set of keys that all lead to each other."""
    places = _places(keys)
    first = [places[key][0] for key in keys]
    links = {(first[x], first[index]) for index, some in enumerate(sources) for x in some}
    if all(a <= b for a, b in links):
        return []
    found = (knot for knot in knots(links) if len(knot) > 1)
    return [sorted(index for x in knot for index in places[keys[x]]) for knot in found]


def adopt_strays(keys: Sequence[Key], sources: Sequence[Sequence[int]]) -> list[Key]:
    """Give a model's op with no scope one that is both just before it and just after it."""
    strays = [i for i, key in enumerate(keys) if isinstance(key, Part) and not key.is_own]
    before = [{key} if isinstance(key, str) else set() for key in keys]
    after = [set(scopes) for scopes in before]
    for index in strays:
        before[index].update(*(before[x] for x in sources[index]))
    is_stray = set(strays).__contains__
    for index in reversed(range(len(keys))):
        for source in filter(is_stray, sources[index]):
            after[source] |= after[index]
    adopted = list(keys)
    for index in strays:
        adopted[index] = min(before[index] & after[index], default=keys[index])
    return adopted


def _pieces(
    inside: list[int], keys: Sequence[Key], sources: Sequence[Sequence[int]]
) -> Iterator[list[int]]:
    """Take the first part that is ready, and with it all of its key that then become ready."""
    consumers: dict[int, list[int]] = {index: [] for index in inside}
    waiting = dict.fromkeys(inside, 0)
    for index in inside:
        for source in filter(consumers.__contains__, sources[index]):
            consumers[source].append(index)
            waiting[index] += 1
    firsts = [index for index in inside if not waiting[index]]  # a heap, as it is sorted
    ready: dict[Key, list[int]] = defaultdict(list)
    for index in firsts:
        ready[keys[index]].append(index)
    while firsts:
        if (first := heapq.heappop(firsts)) not in waiting:
            continue
        piece = ready[keys[first]]
        for index in piece:  # It grows meanwhile.
            del waiting[index]
            for other in consumers[index]:
                waiting[other] -= 1
                if not waiting[other]:
                    ready[keys[other]].append(other)
                    heapq.heappush(firsts, other)
        yield sorted(ready.pop(keys[first]))
