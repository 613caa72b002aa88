"""This module divides parts among scopes so that the scopes form no cycle.

Data may leave a scope and come back to it. If on the way it passes only through a model's ops that
have no scope, such as those that an optimiser adds, those ops join the scope. Otherwise the scope
is cut into pieces.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from flowexec.display.layout.layers import strong_components
from flowexec.display.structure.parts import Part, links_between

# A key is the name of a part's scope, or the part itself if it is in no scope.
Key: TypeAlias = str | Part


def divide(parts: Sequence[Part], keys: Sequence[Key]) -> Iterator[tuple[Key, list[int]]]:
    """Yield each key, once for each of its pieces, with the indexes of the parts in that piece.

    `parts` are in flow order, and `keys` has the key of each.
    """
    sources: list[list[int]] = []
    cycles: list[list[int]] = []
    if 1 < len(set(keys)) < len(keys):
        sources = links_between(parts)
        if cycles := cycles_among(keys, sources):
            keys = adopt_unscoped(keys, sources)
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
    """Return the indexes of the parts in each strongly connected set of two or more keys."""
    places = _places(keys)
    first = [places[key][0] for key in keys]
    links = {(first[x], first[index]) for index, some in enumerate(sources) for x in some}
    if all(a <= b for a, b in links):
        return []
    found = (component for component in strong_components(links) if len(component) > 1)
    return [sorted(index for x in component for index in places[keys[x]]) for component in found]


def adopt_unscoped(keys: Sequence[Key], sources: Sequence[Sequence[int]]) -> list[Key]:
    """Return `keys`, moving each unscoped op of a model into a scope that lies on both sides of
    it.
    """
    unscoped = [i for i, key in enumerate(keys) if isinstance(key, Part) and not key.is_user_made]
    before = [{key} if isinstance(key, str) else set() for key in keys]
    after = [set(scopes) for scopes in before]
    for index in unscoped:
        before[index].update(*(before[x] for x in sources[index]))
    is_unscoped = set(unscoped).__contains__
    for index in reversed(range(len(keys))):
        for source in filter(is_unscoped, sources[index]):
            after[source] |= after[index]
    adopted = list(keys)
    for index in unscoped:
        adopted[index] = min(before[index] & after[index], default=keys[index])
    return adopted


def _pieces(
    inside: list[int], keys: Sequence[Key], sources: Sequence[Sequence[int]]
) -> Iterator[list[int]]:
    """Cut the parts of a cycle into pieces that each have one key, and that form no cycle.

    Each piece starts with the first part that is ready, and takes every part of the same key that
    then becomes ready.
    """
    consumers: dict[int, list[int]] = {index: [] for index in inside}
    waiting = dict.fromkeys(inside, 0)
    for index in inside:
        for source in filter(consumers.__contains__, sources[index]):
            consumers[source].append(index)
            waiting[index] += 1
    firsts = [index for index in inside if not waiting[index]]  # A sorted list is a heap.
    ready: dict[Key, list[int]] = defaultdict(list)
    for index in firsts:
        ready[keys[index]].append(index)
    while firsts:
        if (first := heapq.heappop(firsts)) not in waiting:
            continue
        piece = ready[keys[first]]
        for index in piece:  # The list grows during this loop.
            del waiting[index]
            for other in consumers[index]:
                waiting[other] -= 1
                if not waiting[other]:
                    ready[keys[other]].append(other)
                    heapq.heappush(firsts, other)
        yield sorted(ready.pop(keys[first]))
