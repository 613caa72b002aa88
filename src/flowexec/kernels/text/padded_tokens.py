"""Splitting text into rows of tokens that are filled to one length, as ONNX does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import new_dim
from flowexec.kernels.text.encoding import string_cost, to_bytes, to_text
from flowexec.kernels.text.patterns import compiled_pattern

_MARKS = "\x02", "\x03"


def _shape(c: InferenceContext) -> None:
    if x := c.input(0):
        c.set_output(0, [*x, new_dim(c, "n")])
    c.set_output(1, x)


def _cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 64 * string_cost(inputs, output)


def _rows(x: Array, split: Callable[[str], list[str]], filler: str) -> tuple[Array, Array]:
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
    shape_fn=_shape,
    cost=_cost,
)
def _split(x: Array, *, delimiter: str | bytes, most_splits: int) -> tuple[Array, Array]:
    """Split each string at `delimiter`, or at runs of white space if `delimiter` is empty."""
    return _rows(x, lambda text: text.split(to_text(delimiter) or None, most_splits), "")


def _tokens_shape(c: InferenceContext) -> None:
    for pattern in c.get_attr("patterns"):
        compiled_pattern(to_bytes(pattern))
    _shape(c)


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
    shape_fn=_tokens_shape,
    cost=_cost,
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
    """Cut each string by each pattern in turn, into its longest matches or the text between
    them.
    """

    def split(text: str) -> list[str]:
        parts = [to_bytes(text)]
        for pattern in patterns:
            cut = functools.partial(_cut, compiled_pattern(to_bytes(pattern), True), are_separators)
            parts = [piece for part in parts for piece in cut(part)]
        tokens = [token for token in map(to_text, parts) if len(token) >= shortest]
        return [_MARKS[0], *tokens, _MARKS[1]] if marks_ends else tokens

    return _rows(x, split, to_text(filler))


def _cut(regex: Any, keeps_gaps: bool, string: bytes) -> list[bytes]:
    """Return the matches of `regex` that are not empty, or with `keeps_gaps` the text between
    them.
    """
    edges = [edge for match in regex.finditer(string) if match.group() for edge in match.span()]
    edges = [0, *edges, len(string)] if keeps_gaps else edges
    return [string[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
