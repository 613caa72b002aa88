"""Define the ops that change, measure, cut and join strings."""

from __future__ import annotations

import base64
import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import SCALAR, UNKNOWN, Shape, broadcast, unknown_shape
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import distinct_axes, ints, known_ints, require_sizes
from flowexec.kernels.math.segments import row_shape, unsorted_segment_shape
from flowexec.kernels.text.encoding import (
    each,
    excerpt,
    map_strings,
    string_cost,
    strings_of,
    to_bytes,
    vector,
)

_UNIT = "unit: {'BYTE', 'UTF8_CHAR'} = 'BYTE'"
_SEPARATOR = "separator: string = ''"
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# Even in invalid UTF-8, a character is one byte and the continuation bytes that follow it.
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)
_BASE64 = re.compile(rb"(?:[\w-]{4})*+(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?")


def _elementwise(
    name: str, *attrs: str, output: str = "string"
) -> Callable[[Callable[..., Array]], object]:
    return builtin(
        name,
        inputs=["input: string"],
        outputs=[f"output: {output}"],
        attrs=attrs,
        shape_fn=unchanged_shape,
        cost=string_cost,
    )


def _output_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return len(inputs) * string_cost([output], output)


def _define_case(
    name: str, of_ascii: Callable[[bytes], bytes], of_text: Callable[[str], str]
) -> None:
    @_elementwise(name, "encoding: {'', 'utf-8'} = ''")
    def change_case(x: Array, *, encoding: str) -> Array:
        if not encoding:
            return map_strings(of_ascii, x)
        return map_strings(lambda string: of_text(string.decode(errors="replace")).encode(), x)


_define_case("fx.StringLower", bytes.lower, str.lower)
_define_case("fx.StringUpper", bytes.upper, str.upper)


@_elementwise("fx.StringStrip")
def _strip(x: Array) -> Array:
    return map_strings(bytes.strip, x)


@_elementwise("fx.StringLength", _UNIT, output="int32")
def _length(x: Array, *, unit: str) -> Array:
    ignored = b"" if unit == "BYTE" else _CONTINUATION_BYTES
    return map_strings(lambda string: len(string.translate(None, ignored)), x, np.int32)


@_elementwise("fx.EncodeBase64", "pad: bool = false")
def _encode_base64(x: Array, *, pad: bool) -> Array:
    unwanted = b"" if pad else b"="
    return map_strings(lambda string: base64.urlsafe_b64encode(string).rstrip(unwanted), x)


@_elementwise("fx.DecodeBase64")
def _decode_base64(x: Array) -> Array:
    def decode(string: bytes) -> bytes:
        if not _BASE64.fullmatch(string):
            raise InvalidArgumentError(f"{excerpt(string)} is not web-safe base64")
        return base64.urlsafe_b64decode(string + b"==")

    return map_strings(decode, x)


def _substr_shape(x: Shape, starts: Shape, lengths: Shape) -> Shape:
    return broadcast(x, starts.merge(lengths))


@builtin(
    "fx.Substr",
    inputs=["input: string", "pos: T", "len: T"],
    outputs=["output: string"],
    attrs=["T: {int32, int64}", _UNIT],
    shape_fn=lambda c: c.set_output(0, _substr_shape(*map(c.input, range(3)))),
    cost=_output_cost,
)
def _substr(x: Array, starts: Array, lengths: Array, *, unit: str) -> Array:
    def cut(item: object, start: int, length: int) -> bytes:
        string = to_bytes(item)
        units = string if unit == "BYTE" else _CHARACTER.findall(string)
        if abs(start) > len(units):
            raise InvalidArgumentError(f"pos {start} is out of range for {excerpt(string)}")
        rest = units[start:]
        if isinstance(rest, bytes):
            return rest if length < 0 else rest[:length]
        if start < 0 and length < 0:
            raise InvalidArgumentError("in characters, pos and len cannot both be negative")
        return b"".join(rest[: max(length, 0)])

    _substr_shape(Shape(x.shape), Shape(starts.shape), Shape(lengths.shape))
    return each(cut, x, starts, lengths)


def _joined_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the one shape that all but the scalars have."""
    arrays = [shape for shape in shapes if shape.rank]
    if arrays:
        return functools.reduce(Shape.merge, arrays)
    return SCALAR if all(shapes) else UNKNOWN


@builtin(
    "fx.StringJoin",
    inputs=["inputs: N * string"],
    outputs=["output: string"],
    attrs=["N: int >= 1", _SEPARATOR],
    shape_fn=lambda c: c.set_output(0, _joined_shape(list(map(c.input, range(c.num_inputs))))),
    cost=_output_cost,
)
def _join(*inputs: Array, separator: str | bytes) -> Array:
    _joined_shape([Shape(x.shape) for x in inputs])
    shape = max((x.shape for x in inputs), key=len)
    columns = [strings_of(np.broadcast_to(x, shape)) for x in inputs]
    return vector(map(to_bytes(separator).join, zip(*columns, strict=True))).reshape(shape)


def _reduce_join_shape(c: InferenceContext) -> None:
    x, keeps = c.input(0), c.get_attr("keep_dims")
    given = known_ints(c, 1, "reduction_indices", 0, 1)
    if x and given is not None:
        axes = distinct_axes(given, len(x))
        c.set_output(0, [1 if i in axes else n for i, n in enumerate(x) if keeps or i not in axes])
    elif keeps:
        c.set_output(0, unknown_shape(x.rank))


@builtin(
    "fx.ReduceJoin",
    inputs=["inputs: string", "reduction_indices: int32"],
    outputs=["output: string"],
    attrs=["keep_dims: bool = false", _SEPARATOR],
    shape_fn=_reduce_join_shape,
    cost=string_cost,
)
def _reduce_join(x: Array, indices: Array, *, keep_dims: bool, separator: str | bytes) -> Array:
    axes = distinct_axes(ints(indices, "reduction_indices", 0, 1), x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    # The axis that is named first is joined first, so it varies fastest.
    strings = strings_of(x.transpose(*others, *reversed(axes)))
    shape, width = [x.shape[axis] for axis in others], math.prod(x.shape[axis] for axis in axes)
    rows = (strings[i * width : (i + 1) * width] for i in range(math.prod(shape)))
    joined = vector(map(to_bytes(separator).join, rows)).reshape(shape)
    return np.expand_dims(joined, axes) if keep_dims else joined


@builtin(
    "fx.UnsortedSegmentJoin",
    inputs=["inputs: string", "segment_ids: Tindices", "num_segments: Tnumsegments"],
    outputs=["output: string"],
    attrs=[_SEPARATOR, "Tindices: {int32, int64}", f"Tnumsegments: {INDEX_TYPE}"],
    shape_fn=unsorted_segment_shape,
    cost=string_cost,
)
def _segment_join(x: Array, ids: Array, num_segments: Array, *, separator: str | bytes) -> Array:
    (count,), row = ints(num_segments, "num_segments", 0), x.shape[ids.ndim :]
    require_sizes([count], "num_segments")
    row_shape(Shape(x.shape), Shape(ids.shape), "segment_ids")
    if (faults := ids[(ids < 0) | (ids >= count)]).size:
        raise InvalidArgumentError(f"segment id {faults[0]} is out of range for {count} segments")
    width, strings = math.prod(row), strings_of(x)
    groups: dict[int, list[bytes]] = {}
    for position, segment in enumerate(ids.ravel().tolist()):
        for column in range(width):
            parts = groups.setdefault(segment * width + column, [])
            # TensorFlow writes no separator until it has written some text.
            if (string := strings[position * width + column]) or parts:
                parts.append(string)
    joined = np.full(count * width, b"", object)
    joined[list(groups)] = vector(map(to_bytes(separator).join, groups.values()))
    return joined.reshape(count, *row)
