"""Define the ops that convert between encoded strings and ragged tensors of Unicode code points."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array, DType
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import new_dim, require_rank
from flowexec.kernels.sparse.layouts import SPLITS_TYPE, ragged_of, row_count, row_lengths
from flowexec.kernels.text.encoding import excerpt, map_strings, string_cost, strings_of, vector

_ERRORS = ["errors: {'strict', 'replace', 'ignore'} = 'replace'", "replacement_char: int = 65533"]
_DECODING = ["input_encoding: string", *_ERRORS, "replace_control_characters: bool = false"]
_OUTPUT_ENCODING = "output_encoding: {'UTF-8', 'UTF-16-BE', 'UTF-32-BE'}"
_CODECS = {
    "utf8": "utf-8",
    "utf16be": "utf-16-be",
    "utf16le": "utf-16-le",
    "utf32be": "utf-32-be",
    "utf32le": "utf-32-le",
    "usascii": "ascii",
    "iso88591": "latin-1",
    "latin1": "latin-1",
}
# No valid text holds a surrogate, so while decoding, `_SURROGATES[n]` stands for `n` invalid bytes.
_SURROGATES = range(0xD800, 0xE000)
_MARK = "flowexec.mark"


def _mark(error: Any) -> tuple[str, int]:
    """Replace undecodable bytes with the surrogate that stands for their number."""
    return chr(_SURROGATES[error.end - error.start]), error.end


codecs.register_error(_MARK, _mark)


def _character_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 32 * string_cost(inputs, output)


def _codec(encoding: str | bytes) -> str:
    if (key := "".join(filter(str.isalnum, str(encoding))).lower()) not in _CODECS:
        known = ", ".join(dict.fromkeys(_CODECS.values()))
        raise UnimplementedError(f"the encoding {encoding!r} is not supported, only {known}")
    return _CODECS[key]


def _check_attrs(c: InferenceContext, decodes: bool = True) -> None:
    if decodes:
        _codec(c.get_attr("input_encoding"))
    if not 0 <= (point := c.get_attr("replacement_char")) <= 0x10FFFF or point in _SURROGATES:
        raise InvalidArgumentError(f"replacement_char {point} is not a Unicode character")


def _code_points(
    string: bytes, codec: str, errors: str, replacement: int, replaces_controls: bool
) -> Iterator[tuple[int, int]]:
    """Yield each code point, with the offset of its first byte."""
    offset = 0
    for character in string.decode(codec, _MARK):
        is_invalid = (point := ord(character)) in _SURROGATES
        if is_invalid and errors == "strict":
            raise InvalidArgumentError(f"{excerpt(string)} is not valid {codec} at byte {offset}")
        if not is_invalid and not (replaces_controls and point < 0x20):
            yield point, offset
        elif errors != "ignore":
            yield replacement, offset
        offset += point - _SURROGATES.start if is_invalid else len(character.encode(codec))


def _decode_shape(c: InferenceContext) -> None:
    _check_attrs(c)
    c.set_output(0, [d.add(c.input(0).size, 1)])
    for output in range(1, c.num_outputs):
        c.set_output(output, [new_dim(c, "n")])


def _define_decoding(name: str, *offsets: str) -> None:
    @builtin(
        name,
        inputs=["input: string"],
        outputs=["row_splits: Tsplits", "char_values: int32", *offsets],
        attrs=[*_DECODING, SPLITS_TYPE],
        shape_fn=_decode_shape,
        cost=_character_cost,
    )
    def decode(
        x: Array,
        *,
        input_encoding: str,
        errors: str,
        replacement_char: int,
        replace_control_characters: bool,
        Tsplits: DType,
    ) -> list[Array]:
        how = _codec(input_encoding), errors, replacement_char, replace_control_characters
        rows = [list(_code_points(string, *how)) for string in strings_of(x)]
        pairs, splits = ragged_of(rows, np.dtype((np.int64, 2)), Tsplits)
        return [splits, pairs[:, 0].astype(np.int32), pairs[:, 1].copy()][: 2 + len(offsets)]


_define_decoding("fx.UnicodeDecode")
_define_decoding("fx.UnicodeDecodeWithOffsets", "char_to_byte_starts: int64")


def _transcode_shape(c: InferenceContext) -> None:
    _check_attrs(c)
    c.set_output(0, c.input(0))


@builtin(
    "fx.UnicodeTranscode",
    inputs=["input: string"],
    outputs=["output: string"],
    attrs=[*_DECODING, _OUTPUT_ENCODING],
    shape_fn=_transcode_shape,
    cost=_character_cost,
)
def _transcode(
    x: Array,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    how = _codec(input_encoding), errors, replacement_char, replace_control_characters

    def transcode(string: bytes) -> bytes:
        # Unlike the ops that decode, this op treats a control character as an error.
        refuses_controls = errors == "strict" and replace_control_characters
        if refuses_controls and min(string.decode(how[0], _MARK), default=" ") < " ":
            raise InvalidArgumentError(f"{excerpt(string)} holds a control character")
        text = "".join([chr(point) for point, _ in _code_points(string, *how)])
        return text.encode(output_encoding)

    return map_strings(transcode, x)


def _encode_shape(c: InferenceContext) -> None:
    _check_attrs(c, decodes=False)
    require_rank(c.input(0), "input_values", 1)
    c.set_output(0, [row_count(c.input(1))])


@builtin(
    "fx.UnicodeEncode",
    inputs=["input_values: int32", "input_splits: Tsplits"],
    outputs=["output: string"],
    attrs=[*_ERRORS, _OUTPUT_ENCODING, SPLITS_TYPE],
    shape_fn=_encode_shape,
    cost=string_cost,
)
def _encode(
    points: Array, splits: Array, *, errors: str, replacement_char: int, output_encoding: str
) -> Array:
    require_rank(points.shape, "input_values", 1)
    row_lengths(splits, len(points), "input_splits")

    def character(point: int) -> str:
        if 0 <= point <= 0x10FFFF and point not in _SURROGATES:
            return chr(point)
        if errors == "strict":
            raise InvalidArgumentError(f"{point} is not the code point of a Unicode character")
        return "" if errors == "ignore" else chr(replacement_char)

    characters, bounds = list(map(character, points.tolist())), itertools.pairwise(splits.tolist())
    return vector("".join(characters[start:stop]).encode(output_encoding) for start, stop in bounds)
