"""These rules build the ops on strings, which are `str` throughout an ONNX model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.types.dtypes import Array, DType
from flowexec.formats.onnx.rules.operands import cast, larger, rank_of, shape_of, size
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs

_MOST_GRAM_FORMS = 1024


def _as_text(op: str, *operands: Any, **attrs: Any) -> Tensor:
    """Add one of TensorFlow's string ops, and decode the bytes that it gives."""
    return add_node("fx.ToText", add_node(op, *operands, **attrs))


def cast_string(x: Tensor, dtype: DType) -> Tensor:
    """Cast integers to strings, or strings to numbers."""
    if dtype.hasobject:
        if x.dtype.kind not in "iu":
            raise UnimplementedError(f"runtimes disagree on how to write {x.dtype} as a string")
        return _as_text("fx.AsString", x)
    wide = {"i": "int64", "u": "uint64"}.get(dtype.kind, "float64")
    return cast(add_node("fx.StringToNumber", x, out_type=wide), dtype)


def looked_up(x: Tensor, keys: Any, values: Any, default: Any) -> Tensor:
    return add_node("fx.Lookup", x, np.asarray(keys, x.dtype), values, default)


def positions_in(keys: Sequence[Any], x: Tensor) -> Tensor:
    """Return the index in `keys` of each element of `x`, or -1 if it is not there."""
    return looked_up(x, keys, np.arange(len(keys)), -1)


@rule("StringConcat")
def _concatenate(x: Tensor, y: Tensor) -> Tensor:
    shape = add_node("BroadcastArgs", shape_of(x), shape_of(y))
    return _as_text("fx.StringJoin", [add_node("BroadcastTo", part, shape) for part in (x, y)])


@rule("RegexFullMatch")
def _matches(x: Tensor, *, pattern: str) -> Tensor:
    return add_node("fx.StaticRegexFullMatch", x, pattern=pattern)


@rule("StringSplit")
def _split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    return add_outputs("fx.SplitText", x, delimiter=delimiter, most_splits=maxsplit)


@rule("com.microsoft.Tokenizer")
def _tokenize(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    if list(separators) == [""] or tokenexp == ".":
        separators, tokenexp = (), "(?s)."
    attrs: dict[str, Any] = {"shortest": mincharnum, "marks_ends": bool(mark), "filler": pad_value}
    patterns = separators or [tokenexp]
    return add_node("fx.Tokenize", x, patterns=patterns, are_separators=bool(separators), **attrs)


@rule("StringNormalizer", ignore="locale")
def _normalize(
    x: Tensor, *, case_change_action: str, is_case_sensitive: int, stopwords: Sequence[str] = ()
) -> Tensor:
    def in_case(y: Tensor, case: str) -> Tensor:
        return _as_text(f"fx.String{case}", y, encoding="utf-8")

    if stopwords:
        words = add_node("Reshape", x, [size(x, -1)])
        if not is_case_sensitive:
            words, stopwords = in_case(words, "Lower"), [word.lower() for word in stopwords]
        kept = add_node("Where", positions_in(stopwords, words) < 0)[:, 0]
        # If no word is left, there is one empty string.
        filler = (0, larger(1 - size(kept, 0), 0))
        x = padded(add_node("GatherV2", x, kept, -1), [*[(0, 0)] * (rank_of(x) - 1), filler], "")
    case = {"LOWER": "Lower", "UPPER": "Upper", "NONE": None}[case_change_action]
    return x if case is None else in_case(x, case)


@rule("TfIdfVectorizer")
def _count_grams(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if min_gram_length < 1 or not 0 < max_gram_length * (max_skip_count + 1) <= _MOST_GRAM_FORMS:
        raise InvalidArgumentError("its lengths of n-grams and of skips are out of range")
    if mode not in ("TF", "IDF", "TFIDF"):
        raise InvalidArgumentError(f"there is no mode {mode!r}")
    words = {word: index for index, word in enumerate(dict.fromkeys(pool_strings or pool_int64s))}
    pool = [words[word] for word in pool_strings or pool_int64s]
    grams = [
        tuple(pool[start : start + length])
        for length, (first, last) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
        for start in range(first, min(last, len(pool)), length)
    ]
    rows = x[None] if rank_of(x) == 1 else x
    ids = positions_in(list(words), rows if pool_strings else cast(rows, "int64"))
    lengths = range(min_gram_length, max_gram_length + 1)
    width = max(ngram_indexes) + 1
    columns = _columns(
        ids, len(words), dict(zip(grams, ngram_indexes, strict=True)), lengths, max_skip_count
    )
    # DenseBincount ignores an index past the last column.
    counts = add_node(
        "DenseBincount", where(columns < 0, width, columns), width, np.zeros(0, np.float32)
    )
    y = add_node("Minimum", counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        y = y * _weights_by_column(weights, ngram_indexes)
    return y[0] if rank_of(x) == 1 else y


def _weights_by_column(weights: Sequence[float], columns: list[int]) -> Array:
    """Return the weight of each output column, given the weight and the column of each n-gram."""
    if len(weights) != len(columns):
        raise InvalidArgumentError(f"it has {len(weights)} weights for {len(columns)} n-grams")
    if len(set(zip(columns, weights, strict=True))) > len(set(columns)):
        raise UnimplementedError("n-grams that share a column must have the same weight")
    by_column = np.zeros(max(columns) + 1, np.float32)
    by_column[columns] = weights
    return by_column


def _columns(
    ids: Tensor, words: int, grams: dict[tuple[int, ...], int], lengths: range, most_skips: int
) -> Tensor:
    """Return the output column of each n-gram in each row of `ids`, or -1 for one not in the pool.

    The n-grams are matched one word at a time, in a trie of their prefixes.
    """
    prefixes: dict[tuple[int, ...], int] = {(): 0}
    for gram in grams:
        for end in range(1, len(gram) + 1):
            prefixes.setdefault(gram[:end], len(prefixes))

    def key(prefix: Any, word: Any) -> Any:
        """Return the trie's key for a prefix and its next word. If either is -1, the key is not in
        the trie.
        """
        return prefix * (words + 1) + word + 1

    keys = cast([key(prefixes[gram[:-1]], gram[-1]) for gram in prefixes if gram], "int64")
    numbers = cast(np.arange(1, len(prefixes)), "int64")
    columns = cast([-1, *(grams.get(gram, -1) for gram in prefixes)], "int64")
    found = []
    for gap in range(1, most_skips + 2):
        prefix: Any = 0
        for length in range(1, lengths.stop):
            prefix = prefix[:, :-gap] if length > 1 else prefix
            prefix = add_node(
                "fx.Lookup", key(prefix, ids[:, (length - 1) * gap :]), keys, numbers, -1
            )
            if length in lengths and (length > 1 or gap == 1):
                found.append(add_node("GatherV2", columns, prefix + 1, 0))
    return concat(found, 1)
