"""What a part does and holds, in a few words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from flowexec.display import wording as w
from flowexec.display.structure.ops import Rank
from flowexec.display.structure.parts import Part
from flowexec.display.structure.repeats import without_numbers
from flowexec.display.values import held_array, stored_shape

_MOST_WORDS, _MOST_WEIGHTS = 3, 3
_LONGEST_KIND = 48
_SMALL_LAYER = 4  # A box names all the ops of a group that has no more than this many.
# TensorFlow spells these out in arithmetic, under a scope of this name.
_SPELT_OUT = {
    "batchnorm": "BatchNorm",
    "dropout": "Dropout",
    "gelu": "Gelu",
    "leakyrelu": "LeakyRelu",
    "silu": "Silu",
}


def rounds(part: Part) -> list[Part]:
    """Return the parts that a repeat is several of, or else the part itself."""
    return [y for x in part.children for y in rounds(x)] if part.kind == "repeat" else [part]


def shares_weights(repeat: Part) -> bool:
    """Return whether all the rounds of a repeat have the same weights, as an unrolled loop's do."""
    return 0 < len(repeat.all_weights()) == len(rounds(repeat)[0].all_weights())


def is_block(group: Part) -> bool:
    """Return whether a group is several layers, and not one such as an LSTM or an attention."""
    if group.kind == "holder" or len(group.leaves) <= _SMALL_LAYER:
        return False
    if any(x.kind == "holder" and not x.is_own for x in group.children):
        return False
    if any(x.kind == "repeat" and shares_weights(x) for x in group.children):
        return False
    layers = [x for x in group.children if x.rank >= Rank.PRODUCT]
    if len(layers) == 1:
        return is_block(layers[0])
    is_attention = any(x.rank is Rank.PRODUCT and not x.all_weights() for x in layers)
    return bool(layers) and not is_attention


def kind_of(part: Part) -> str:
    """Return the ops that do a part's work: a layer's in their order, and a block's with counts."""
    part = rounds(part)[0]
    if not part.children:
        text = part.word
    elif part.is_end:
        text = w.counted(len(part.leaves), part.leaves[0].kind)
    elif [x.kind for x in part.children] == ["repeat"]:
        text = f"{len(rounds(part.children[0])):,} × ({kind_of(part.children[0])})"
    elif part.kind == "holder":
        inner = _chief_words(x for body in part.children[:-1] for x in _words(body))
        text = ": ".join(filter(None, [part.children[-1].word, inner]))
    else:
        text = _chief_words(_words(part))
    has_class = part.author_class and not text.lower().startswith(part.author_class.lower())
    return f"{part.author_class}: {text}" if has_class else text


def holdings_of(part: Part) -> str:
    """Return the shapes of a layer's weights and its chief op's settings; for a block, nothing."""
    part = rounds(part)[0]
    products = [x for x in part.leaves if x.rank is Rank.PRODUCT and x.weights]
    chief = products[0] if len(products) == 1 else max(part.leaves, key=lambda x: x.rank)
    settings = chief.settings
    weights = part.all_weights()
    if len(products) > 1 or sum(x.rank is chief.rank for x in part.leaves) > 1:
        settings = []
    if len(products) == 1:
        own = set(chief.weights)
        weights = [x for x in weights if x in own]
    weights = [x for x in weights if x.shape.rank != 1] or weights
    shapes = Counter(str(stored_shape(x)) for x in weights)
    if len(shapes) > _MOST_WEIGHTS or (len(products) > 2 and not _is_recurrent(part)):
        return ""
    dtypes = {str(held_array(x.node).dtype) for x in weights} - {"float32"}
    listed = [f"{count} × " * (count > 1) + shape for shape, count in shapes.items()]
    words = [*["weights"] * bool(listed), *sorted(dtypes), ", ".join(listed)]
    return ", ".join(filter(None, [" ".join(words), *settings]))


def strides_in(block: Part) -> list[str]:
    """Return the strides of a block's ops, if those that have any agree."""
    settings = (x for leaf in block.leaves for x in leaf.settings)
    strides = list(dict.fromkeys(x for x in settings if x.startswith("strides")))
    return strides if len(strides) == 1 else []


def _is_recurrent(part: Part) -> bool:
    return any(x.word == "While" for x in part.leaves)


def _words(part: Part) -> Iterator[tuple[Rank, str]]:
    """Yield the ops in a part, with one word for what an exporter spelt out in several."""
    if _normalizes(part) and not any(map(_normalizes, part.children)):
        yield Rank.OTHER, "Normalization"
        return
    if part.rank <= Rank.ACTIVATION:
        for name in [part.name, *part.aliases] if not part.is_own else ():
            if word := _SPELT_OUT.get(without_numbers(name.rpartition("/")[2]).lower()):
                yield (Rank.OTHER if word == "BatchNorm" else Rank.ACTIVATION), word
                return
    if part.children:
        yield from (x for child in part.children for x in _words(child))
    elif part.kind == "op":
        yield part.rank, part.word


def _normalizes(part: Part) -> bool:
    """Return whether a part takes means and a square root, as a layer norm does."""
    if part.is_own or part.rank > Rank.COMBINING or part.kind != "scope":
        return False
    words = {x.word for x in part.leaves}
    return bool(words & {"Mean", "ReduceMean"} and words & {"Sqrt", "Rsqrt"})


def _chief_words(words: Iterable[tuple[Rank, str]]) -> str:
    counts = Counter(words)
    if not counts:
        return ""
    least = min(max(counts)[0], Rank.ACTIVATION)
    if least is Rank.COMBINING:
        least = Rank.ARITHMETIC
    chief = {key: count for key, count in counts.items() if key[0] >= least}
    text = " + ".join(word for _, word in chief)
    if len(text) <= _LONGEST_KIND and set(chief.values()) == {1}:
        return text
    ranked = sorted(chief, key=lambda key: (-key[0], -chief[key]))
    listed = [f"{chief[key]:,} " * (chief[key] > 1) + key[1] for key in ranked[:_MOST_WORDS]]
    while len(listed) > 1 and len(", ".join(listed)) > _LONGEST_KIND:
        listed.pop()
    return ", ".join(listed + ["…"] * (len(ranked) > len(listed)))
