"""Define the ops that split strings into tokens, and that join neighbouring tokens into n-grams.

TensorFlow's ops give the tokens as a sparse tensor. SplitText and Tokenize serve ONNX, and pad each
row of tokens to one length.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import new_dim, require_rank
from flowexec.kernels.sparse.layouts import (
    SPLITS_TYPE,
    ragged_of,
    row_lengths,
    set_sparse_outputs,
    sparse_of,
)
from flowexec.kernels.text.encoding import scalar_string, string_cost, strings_of, to_bytes, to_text
from flowexec.kernels.text.patterns import compiled_pattern


def _token_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 16 * string_cost(inputs, output)


def _splitting(name: str, separator: str, attr: str) -> Callable[[Any], Any]:
    def shape_fn(c: InferenceContext) -> None:
        require_rank(c.input(0), "input", 1)
        require_rank(c.input(1), separator, 0)
        set_sparse_outputs(c, new_dim(c, "n"), 2)

    return builtin(
        name,
        inputs=["input: string", f"{separator}: string"],
        outputs=["indices: int64", "values: string", "shape: int64"],
        attrs=[attr],
        shape_fn=shape_fn,
        value_fn=lambda c: [None, None, [c.input(0)[0], new_dim(c, "width")]],
        cost=_token_cost,
    )


@_splitting("fx.StringSplit", "delimiter", "skip_empty: bool = true")
def _split_at_any_byte(x: Array, delimiter: Array, *, skip_empty: bool) -> list[Array]:
    require_rank(x.shape, "input", 1)
    if delimiters := scalar_string(delimiter, "delimiter"):
        split = re.compile(b"[%s]" % re.escape(delimiters)).split
        rows = [split(string) if string else [] for string in strings_of(x)]
    else:
        rows = [[bytes([byte]) for byte in string] for string in strings_of(x)]
    return sparse_of([list(filter(None, row)) for row in rows] if skip_empty else rows, object)


@_splitting("fx.StringSplitV2", "sep", "maxsplit: int = -1")
def _split(x: Array, sep: Array, *, maxsplit: int) -> list[Array]:
    require_rank(x.shape, "input", 1)
    separator = scalar_string(sep, "sep") or None
    rows = [string.split(separator, maxsplit) if maxsplit else [string] for string in strings_of(x)]
    if separator is None and maxsplit > 0:  # Unlike Python, TensorFlow keeps an empty remainder.
        rows = [[*row, b""] if len(row) == maxsplit else row for row in rows]
    return sparse_of(rows, object)


def _ngrams_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "data", 1)
    require_rank(c.input(1), "data_splits", 1)
    if min(widths := c.get_attr("ngram_widths"), default=1) < 1:
        raise InvalidArgumentError(f"ngram_widths must be positive, but are {widths}")
    c.set_output(0, [new_dim(c, "n")])
    c.set_output(1, c.input(1).with_rank(1))


@builtin(
    "fx.StringNGrams",
    inputs=["data: string", "data_splits: Tsplits"],
    outputs=["ngrams: string", "ngrams_splits: Tsplits"],
    attrs=[
        "separator: string",
        "ngram_widths: list(int)",
        "left_pad: string",
        "right_pad: string",
        "pad_width: int",
        "preserve_short_sequences: bool",
        SPLITS_TYPE,
    ],
    shape_fn=_ngrams_shape,
    cost=_token_cost,
)
def _ngrams(
    data: Array,
    splits: Array,
    *,
    separator: str | bytes,
    ngram_widths: list[int],
    left_pad: str | bytes,
    right_pad: str | bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> list[Array]:
    require_rank(data.shape, "data", 1)
    row_lengths(splits, len(data), "data_splits")
    tokens, join = strings_of(data), to_bytes(separator).join

    def padded(row: list[bytes], count: int) -> list[bytes]:
        return [to_bytes(left_pad)] * count + row + [to_bytes(right_pad)] * count

    def ngrams_of(row: list[bytes]) -> list[bytes]:
        found = []
        for width in ngram_widths:
            items = padded(row, width - 1 if pad_width < 0 else min(pad_width, width - 1))
            found += [join(items[i : i + width]) for i in range(len(items) - width + 1)]
        if preserve_short_sequences and row and not found:
            return [join(padded(row, pad_width))]
        return found

    # If no row has a token, TensorFlow makes no n-grams of padding alone.
    bounds = itertools.pairwise(splits.tolist())
    rows = [ngrams_of(tokens[start:stop]) if tokens else [] for start, stop in bounds]
    return ragged_of(rows, object, splits.dtype)


_MARKS = "\x02", "\x03"


def _padded_shape(c: InferenceContext) -> None:
    if x := c.input(0):
        c.set_output(0, [*x, new_dim(c, "n")])
    c.set_output(1, x)


def _padded_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 64 * string_cost(inputs, output)


def _padded_rows(x: Array, split: Callable[[str], list[str]], filler: str) -> tuple[Array, Array]:
    """Split each string, and return the tokens padded to one length, and the count in each row."""
    rows = [split(to_text(item)) for item in x.flat]
    counts = np.fromiter(map(len, rows), np.int64)
    tokens = np.full((len(rows), counts.max(initial=0)), filler, object)
    for place, row in zip(tokens, rows, strict=True):
        place[: len(row)] = row
    return tokens.reshape(*x.shape, tokens.shape[1]), counts.reshape(x.shape)


@builtin(
    "fx.SplitText",
    inputs=["input: string"],
    outputs=["tokens: string", "counts: int64"],
    attrs=["delimiter: string = ''", "most_splits: int = -1"],
    shape_fn=_padded_shape,
    cost=_padded_cost,
)
def _split_text(x: Array, *, delimiter: str | bytes, most_splits: int) -> tuple[Array, Array]:
    """Split each string at `delimiter`, or at runs of white space if `delimiter` is empty."""
    return _padded_rows(x, lambda text: text.split(to_text(delimiter) or None, most_splits), "")


def _tokenize_shape(c: InferenceContext) -> None:
    for pattern in c.get_attr("patterns"):
        compiled_pattern(to_bytes(pattern))
    _padded_shape(c)


@builtin(
    "fx.Tokenize",
    inputs=["input: string"],
    outputs=["tokens: string", "counts: int64"],
    attrs=[
        "patterns: list(string) >= 1",
        "are_separators: bool",
        "shortest: int >= 1 = 1",
        "marks_ends: bool = false",
        "filler: string = ''",
    ],
    shape_fn=_tokenize_shape,
    cost=_padded_cost,
)
def _tokenize(
    x: Array,
    *,
    patterns: list[str | bytes],
    are_separators: bool,
    shortest: int,
    marks_ends: bool,
    filler: str | bytes,
) -> tuple[Array, Array]:
    """Cut each string by each pattern in turn, into its longest matches or the gaps between."""

    def split(text: str) -> list[str]:
        parts = [to_bytes(text)]
        for pattern in patterns:
            cut = functools.partial(_cut, compiled_pattern(to_bytes(pattern), True), are_separators)
            parts = [piece for part in parts for piece in cut(part)]
        tokens = [token for token in map(to_text, parts) if len(token) >= shortest]
        return [_MARKS[0], *tokens, _MARKS[1]] if marks_ends else tokens

    return _padded_rows(x, split, to_text(filler))


def _cut(regex: Any, keeps_gaps: bool, string: bytes) -> list[bytes]:
    """Return the nonempty matches of `regex`, or with `keeps_gaps` the text between them."""
    edges = [edge for match in regex.finditer(string) if match.group() for edge in match.span()]
    edges = [0, *edges, len(string)] if keeps_gaps else edges
    return [string[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
