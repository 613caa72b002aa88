"""Define the ops that split strings into tokens, and that join neighbouring tokens into n-grams.

TensorFlow's ops give the tokens as a sparse tensor. SplitText and Tokenize serve ONNX, and pad each
row of tokens to one length.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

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
from flowexec.kernels.text.encoding import string_cost, to_bytes
from flowexec.kernels.text.items import scalar_string, strings_of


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
