"""What a drawing keeps when it is `around` something: a block alone, or the ops near one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flowexec.display.structure.parts import Part


def is_drawn_alone(centre: Part) -> bool:
    """Return whether a part is a group. A control-flow node counts as one node instead."""
    return bool(centre.children) and centre.kind != "holder"


def near(centre: Part, depth: int) -> list[Part]:
    """Return `centre`, and the ops at most `depth` edges upstream or downstream of it."""
    around = {centre, *centre.ancestors()}

    def unit(leaf: Part) -> Part:
        holders = [x for x in leaf.ancestors() if x.kind == "holder" and x not in around]
        return holders[-1] if holders else leaf

    found = {centre: None}
    for is_upstream in True, False:
        rim = [centre]
        for _ in range(depth):
            others = (x for part in rim for x in _linked(part, is_upstream))
            if not (rim := [x for x in dict.fromkeys(map(unit, others)) if x not in found]):
                break
            found.update(dict.fromkeys(rim))
    return list(found)


def beside(blocks: Sequence[Part]) -> list[Part]:
    """Return the largest parts outside `blocks` that feed them or take from them."""
    around = {x for block in blocks for x in block.ancestors()}
    others = (x for block in blocks for way in (True, False) for x in _linked(block, way))
    largest = (next(x for x in (leaf, *leaf.ancestors()) if x.parent in around) for leaf in others)
    return [part for part in dict.fromkeys(largest) if part not in blocks]


def _linked(part: Part, is_upstream: bool) -> Iterator[Part]:
    """Yield the leaves outside a part that it takes from, or else those that take from it."""
    inside = set(part.leaves)
    for leaf in part.leaves:
        ends = (
            (x.source for x in leaf.sources) if is_upstream else (x.target for x in leaf.consumers)
        )
        yield from (x for x in ends if x not in inside)
