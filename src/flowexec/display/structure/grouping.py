"""This module adds the groups that scopes do not give: layers, name stems, repeats and stretches.

No such group makes a cycle. Most are an unbranched chain, a run of parts in flow order, or parts of
one row, which cannot. Groups by stem are checked.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from flowexec.display.structure.cycles import Key, adopt_unscoped, cycles_among
from flowexec.display.structure.ops import Importance
from flowexec.display.structure.parts import (
    Kind,
    Part,
    cuts_in,
    extent,
    in_flow_order,
    levels_of,
    links_between,
)
from flowexec.display.structure.repeats import FEW, find_repeats, signature, without_numbers

# Two screens hold this many rows of boxes, and one holds this many side by side.
MOST_ROWS, MOST_COLUMNS = 20, 5
_MOST_PARTS = 40
_STRETCHES = 12
# This matches the start of `block_3_expand` and of `block2a_bn`, but not of `add_1_2`.
_STEM = re.compile(r"\D+\d+[a-z]?(?=[_.].*[A-Za-z])")


def grouped(parts: list[Part], prefix: str, is_whole_graph: bool, skipped: int = 0) -> list[Part]:
    """Group the children of a scope, which are in flow order, until they are few enough to read.

    The first `skipped` characters are the same in all their labels, and are no part of a stem.
    """
    inputs = _gathered_ends([x for x in parts if x.is_end and x.leaves[0].kind == "input"])
    outputs = _gathered_ends([x for x in parts if x.is_end and x.leaves[0].kind == "output"])
    inner = [x for x in parts if not x.is_end]
    if is_whole_graph or sum(x.importance is Importance.PRODUCT for x in inner) > 1:
        inner = _layers(inner, prefix, _is_unnamed_op)
    if len(inner) > FEW:
        inner = _stems(inner, prefix, skipped)
    inner = _repeats(inner, prefix)
    has_blocks = is_whole_graph or len(inner) > FEW or any(map(_has_repeats, inner))
    if has_blocks and any(x.importance >= Importance.PRODUCT for x in inner):
        inner = _minor_runs(inner, prefix)
    # These hide more of what the author named, so each is used only if the flow is still too long.
    for gather in _between_blocks, _any_layers, _branching_blocks:
        if _is_too_long(inner):
            inner = _repeats(gather(inner, prefix), prefix)
    return [*inputs, *_fitted(inner, prefix), *outputs]


def _group(kind: Kind, parts: Sequence[Part], prefix: str) -> Part:
    """Return `parts` as one group, whose label runs from the first to the last, as in `a..z`."""
    if len(parts) == 1:
        return parts[0]
    label = f"{parts[0].label.partition('..')[0]}..{parts[-1].label.rpartition('..')[2]}"
    return Part(kind, prefix + label, label, parts)


def _is_unnamed_op(part: Part) -> bool:
    """Return whether a part is a model's op that does not have a scope to itself."""
    return part.kind == "op" and not part.is_user_made and not part.aliases


def _has_repeats(part: Part) -> bool:
    return any(x.kind == "repeat" for x in (part, *part.children))


def _gathered_ends(ends: list[Part]) -> list[Part]:
    """Group many inputs or outputs: first those that differ only by a number, then the rest."""
    if len(ends) < MOST_COLUMNS:
        return ends
    alike: dict[Hashable, list[Part]] = defaultdict(list)
    for part in ends:
        alike[signature(part)].append(part)
    ends = [_repeat(some, "") for some in alike.values()]
    if len(ends) > MOST_COLUMNS:
        ends[MOST_COLUMNS - 1 :] = [_chunked("stretch", ends[MOST_COLUMNS - 1 :], "")]
    return ends


def _layers(parts: list[Part], prefix: str, may_join: Callable[[Part], bool]) -> list[Part]:
    """Join each product with weights to the chain of biases, norms and activations after it."""
    sources = links_between(parts)
    chains: list[list[Part]] = []
    for index, part in enumerate(parts):
        chain = chains[-1] if chains else []
        is_after_product = bool(chain) and _is_product(chain[0]) and may_join(chain[0])
        is_next = is_after_product and sources[index] == [index - 1] and may_join(part)
        if is_next and _continues_layer(chain[-1], part):
            chain.append(part)
        else:
            chains.append([part])
    if len(chains) == len(parts):
        return parts
    layers = [_group("layer", chain, prefix) for chain in chains]
    for layer, chain in zip(layers, chains, strict=True):
        if len(chain) > 1 and _is_unnamed_op(chain[0]):
            layer.name, layer.label = chain[0].name, chain[0].label
        elif len(chain) > 1 and all(x.label.startswith(chain[0].label) for x in chain):
            layer.name, layer.label = f"{chain[0].name}*", f"{chain[0].label}*"
    return layers


def _any_layers(parts: list[Part], prefix: str) -> list[Part]:
    """Join a model's layers even if their author named each op, as in `conv`, `bn` and `relu`."""
    return _layers(parts, prefix, lambda part: not part.is_user_made)


def _is_product(part: Part) -> bool:
    """Return whether a part has exactly one product, and that product has weights."""
    products = [x for x in part.leaves if x.importance >= Importance.PRODUCT]
    return (
        len(products) == 1 and part.importance is Importance.PRODUCT and bool(products[0].weights)
    )


def _continues_layer(last: Part, part: Part) -> bool:
    """Return whether `part` is a bias, norm or activation that is the only consumer of `last`.

    It must also have no other source.
    """
    inside = {*last.leaves, *part.leaves}
    if any(x.target not in inside for leaf in last.leaves for x in leaf.consumers):
        return False
    if any(x.source not in inside for leaf in part.leaves for x in leaf.sources):
        return False
    if part.importance is Importance.OTHER:
        return all(x.importance < Importance.OTHER or "Norm" in x.op_name for x in part.leaves)
    return part.importance in (Importance.ARITHMETIC, Importance.ACTIVATION)


def _stems(parts: list[Part], prefix: str, skipped: int) -> list[Part]:
    """Group the parts whose names have one stem, as Keras's `conv2_block1_*` do."""
    matches = [_STEM.match(x.label.partition("/")[0].partition("..")[0], skipped) for x in parts]
    keys: list[Key] = [x.label[: y.end()] if y else x for x, y in zip(parts, matches, strict=True)]
    if len(set(keys)) == len(keys):
        return parts
    sources = links_between(parts)
    choices = zip(parts, keys, adopt_unscoped(keys, sources), strict=True)
    keys = [
        own if part.importance >= Importance.PRODUCT else adopted for part, own, adopted in choices
    ]
    in_cycles = {keys[index] for cycle in cycles_among(keys, sources) for index in cycle}
    stems: dict[Key, list[Part]] = defaultdict(list)
    for part, key in zip(parts, keys, strict=True):
        stems[key].append(part)
    found: list[Part] = []
    for stem, some in stems.items():
        if isinstance(stem, Part) or len(some) == 1 or stem in in_cycles:
            found += some
        elif len(children := grouped(some, prefix, False, len(stem) + 1)) == 1:
            children[0].aliases.append(prefix + stem)
            found += children
        else:
            found.append(Part("scope", prefix + stem, stem, children))
    return in_flow_order(found)


def _repeats(parts: list[Part], prefix: str) -> list[Part]:
    """Replace each run of repetitions with one group."""
    found: list[Part] = []
    done = 0
    for start, period, count in find_repeats(parts):
        repetitions = [
            parts[at : at + period] for at in range(start, start + period * count, period)
        ]
        found += parts[done:start]
        found.append(_repeat([_stretch(_repeats(x, prefix), prefix) for x in repetitions], prefix))
        done = start + period * count
    return found + parts[done:]


def _repeat(parts: list[Part], prefix: str) -> Part:
    return _chunked("repeat", parts, prefix)


def _chunked(kind: Kind, parts: list[Part], prefix: str) -> Part:
    """Return `parts` as one group, with groups of the same kind inside if they are very many."""
    while len(parts) > _MOST_PARTS:
        parts = [_group(kind, parts[at : at + 10], prefix) for at in range(0, len(parts), 10)]
    return _group(kind, parts, prefix)


def _minor_runs(parts: list[Part], prefix: str) -> list[Part]:
    """Group the connected runs of a model's unnamed ops that only prepare data for its layers."""
    sources = links_between(parts)
    runs: list[list[Part]] = []
    was_minor = False
    for index, part in enumerate(parts):
        is_minor = _is_unnamed_op(part) and part.importance < Importance.ACTIVATION
        if is_minor and was_minor and index - 1 in sources[index]:
            runs[-1].append(part)
        else:
            runs.append([part])
        was_minor = is_minor
    return [x for run in runs for x in (run if len(run) < 3 else [_stretch(run, prefix)])]


def _between_blocks(parts: list[Part], prefix: str) -> list[Part]:
    """Group the runs of a model's weightless ops that lie between its named blocks."""
    if sum(x.kind in ("scope", "repeat") and x.importance >= Importance.PRODUCT for x in parts) < 2:
        return parts
    found: list[Part] = []
    for is_between, run in itertools.groupby(parts, _is_between_blocks):
        some = list(run)
        found += [_stretch(some, prefix)] if is_between and len(some) > 2 else some
    return found


def _is_between_blocks(part: Part) -> bool:
    return (_is_unnamed_op(part) or part.kind == "stretch") and not (
        part.is_user_made or part.all_weights()
    )


def _branching_blocks(parts: list[Part], prefix: str) -> list[Part]:
    """Group the parts between each place where the flow branches and the place where it rejoins."""
    cuts = cuts_in(links_between(parts))
    bounds = [0, *(at for at in range(1, len(parts)) if cuts[at] == 1), len(parts)]
    blocks = [parts[start:stop] for start, stop in itertools.pairwise(bounds)]
    if 2 * max(map(len, blocks)) > len(parts):
        return parts
    return [_stretch(_repeats(block, prefix), prefix) for block in blocks]


def _stretch(parts: list[Part], prefix: str) -> Part:
    return _group("stretch", _fitted(parts, prefix), prefix)


def _is_too_long(parts: list[Part]) -> bool:
    if len(parts) <= MOST_ROWS - 2:
        return False
    return len(parts) > _MOST_PARTS or extent(levels_of(parts))[0] > MOST_ROWS - 2


def _fitted(parts: list[Part], prefix: str) -> list[Part]:
    """Cut a long flow into stretches, and group the parts of each row that is too wide."""
    if _is_too_long(parts):
        # The first and the last stay in view, since a graph may have no other ends.
        first, *middle, last = parts
        bounds = itertools.pairwise(_cut_points(middle))
        parts = [first, *(_stretch(middle[start:stop], prefix) for start, stop in bounds), last]
    if len(parts) <= MOST_COLUMNS + 1:
        return parts
    rows: dict[int, list[Part]] = defaultdict(list)
    for part, level in levels_of(parts).items():
        rows[level].append(part)
    if all(len(row) <= MOST_COLUMNS + 1 for row in rows.values()):
        return parts
    found: list[Part] = []
    for row in rows.values():
        size = -(-len(row) // MOST_COLUMNS) if len(row) > MOST_COLUMNS + 1 else 1
        found += [_stretch(row[at : at + size], prefix) for at in range(0, len(row), size)]
    return in_flow_order(found)


def _cut_points(parts: list[Part]) -> list[int]:
    """Return where to cut a flow into stretches of similar length, with few links across each
    cut.
    """
    count, cuts, bounds = min(_STRETCHES, -(-len(parts) // 3)), cuts_in(links_between(parts)), [0]
    for index in range(1, count):
        ideal, leeway = index * len(parts) // count, len(parts) // (2 * count)
        near = range(max(ideal - leeway, bounds[-1] + 1), ideal + leeway + 1)
        # Among cuts with equally few links, one at the start of a layer is preferred.
        bounds.append(
            min((cuts[at], not _starts_new_layer(parts, at), abs(at - ideal), at) for at in near)[
                -1
            ]
        )
    return list(dict.fromkeys([*bounds, len(parts)]))


def _starts_new_layer(parts: list[Part], at: int) -> bool:
    """Return whether `parts[at]` has a product or custom op, and a new kind of name."""
    if at >= len(parts):
        return False
    is_renamed = without_numbers(parts[at].label) != without_numbers(parts[at - 1].label)
    return is_renamed and parts[at].importance >= Importance.PRODUCT
