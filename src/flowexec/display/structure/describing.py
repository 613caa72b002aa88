"""This module says in a few words what a part does and which weights it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from flowexec.display import wording as w
from flowexec.display.structure.ops import Importance
from flowexec.display.structure.parts import Part
from flowexec.display.structure.repeats import without_numbers
from flowexec.display.values import held_array, stored_shape

_MOST_WORDS, _MOST_WEIGHTS = 3, 3
_LONGEST_KIND = 48
_SMALL_LAYER = 4  # A group of at most this many ops always counts as one layer.
# TensorFlow exports each of these layers as plain arithmetic, under a scope of this name.
_SPELT_OUT = {
    "batchnorm": "BatchNorm",
    "dropout": "Dropout",
    "gelu": "Gelu",
    "leakyrelu": "LeakyRelu",
    "silu": "Silu",
}


def repetitions(part: Part) -> list[Part]:
    """Return the repetitions of a repeat. Any other part is its own single repetition."""
    return [y for x in part.children for y in repetitions(x)] if part.kind == "repeat" else [part]


def shares_weights(repeat: Part) -> bool:
    """Return whether all repetitions of a repeat use the same weights, as in an unrolled loop."""
    return 0 < len(repeat.all_weights()) == len(repetitions(repeat)[0].all_weights())


def is_block(group: Part) -> bool:
    """Return whether a group is several layers. An LSTM or an attention counts as one layer."""
    if group.kind == "holder" or len(group.leaves) <= _SMALL_LAYER:
        return False
    if any(x.kind == "holder" and not x.is_user_made for x in group.children):
        return False
    if any(x.kind == "repeat" and shares_weights(x) for x in group.children):
        return False
    layers = [x for x in group.children if x.importance >= Importance.PRODUCT]
    if len(layers) == 1:
        return is_block(layers[0])
    is_attention = any(x.importance is Importance.PRODUCT and not x.all_weights() for x in layers)
    return bool(layers) and not is_attention


def kind_of(part: Part) -> str:
    """Return the ops that do a part's work: in order for a layer, and with counts for a block."""
    part = repetitions(part)[0]
    if not part.children:
        text = part.op_name
    elif part.is_end:
        text = w.counted(len(part.leaves), part.leaves[0].kind)
    elif [x.kind for x in part.children] == ["repeat"]:
        text = f"{len(repetitions(part.children[0])):,} × ({kind_of(part.children[0])})"
    elif part.kind == "holder":
        inner = _main_ops(x for body in part.children[:-1] for x in _ops_in(body))
        text = ": ".join(filter(None, [part.children[-1].op_name, inner]))
    else:
        text = _main_ops(_ops_in(part))
    has_class = part.author_class and not text.lower().startswith(part.author_class.lower())
    return f"{part.author_class}: {text}" if has_class else text


def weights_and_settings(part: Part) -> str:
    """Return the shapes of a layer's weights and its main op's settings, or "" for a block."""
    part = repetitions(part)[0]
    products = [x for x in part.leaves if x.importance is Importance.PRODUCT and x.weights]
    main = products[0] if len(products) == 1 else max(part.leaves, key=lambda x: x.importance)
    settings = main.settings
    weights = part.all_weights()
    if len(products) > 1 or sum(x.importance is main.importance for x in part.leaves) > 1:
        settings = []
    if len(products) == 1:
        own = set(main.weights)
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
    """Return a list of the one setting of strides in a block, or an empty list if they differ."""
    settings = (x for leaf in block.leaves for x in leaf.settings)
    strides = list(dict.fromkeys(x for x in settings if x.startswith("strides")))
    return strides if len(strides) == 1 else []


def _is_recurrent(part: Part) -> bool:
    return any(x.op_name == "While" for x in part.leaves)


def _ops_in(part: Part) -> Iterator[tuple[Importance, str]]:
    """Yield the ops in a part. A layer that an exporter expanded into several ops counts as one."""
    if _normalizes(part) and not any(map(_normalizes, part.children)):
        yield Importance.OTHER, "Normalization"
        return
    if part.importance <= Importance.ACTIVATION:
        for name in [part.name, *part.aliases] if not part.is_user_made else ():
            if word := _SPELT_OUT.get(without_numbers(name.rpartition("/")[2]).lower()):
                yield (Importance.OTHER if word == "BatchNorm" else Importance.ACTIVATION), word
                return
    if part.children:
        yield from (x for child in part.children for x in _ops_in(child))
    elif part.kind == "op":
        yield part.importance, part.op_name


def _normalizes(part: Part) -> bool:
    """Return whether a part takes means and a square root, as a layer norm does."""
    if part.is_user_made or part.importance > Importance.COMBINING or part.kind != "scope":
        return False
    words = {x.op_name for x in part.leaves}
    return bool(words & {"Mean", "ReduceMean"} and words & {"Sqrt", "Rsqrt"})


def _main_ops(words: Iterable[tuple[Importance, str]]) -> str:
    """Return the most important ops as text: in order if it is short, and otherwise with counts."""
    counts = Counter(words)
    if not counts:
        return ""
    least = min(max(counts)[0], Importance.ACTIVATION)
    if least is Importance.COMBINING:
        least = Importance.ARITHMETIC
    main = {key: count for key, count in counts.items() if key[0] >= least}
    text = " + ".join(word for _, word in main)
    if len(text) <= _LONGEST_KIND and set(main.values()) == {1}:
        return text
    ranked = sorted(main, key=lambda key: (-key[0], -main[key]))
    listed = [f"{main[key]:,} " * (main[key] > 1) + key[1] for key in ranked[:_MOST_WORDS]]
    while len(listed) > 1 and len(", ".join(listed)) > _LONGEST_KIND:
        listed.pop()
    return ", ".join(listed + ["…"] * (len(ranked) > len(listed)))
