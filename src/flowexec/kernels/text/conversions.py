"""Define the ops that write numbers as text, and that read them from text, CSV or raw bytes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.types.dtypes import ALL, NUMBERS, Array, DType
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import new_dim, require_rank
from flowexec.kernels.text.encoding import (
    excerpt,
    map_strings,
    string_cost,
    strings_of,
    to_bytes,
    vector,
)

# Python's own parsers accept more than these patterns do, such as underscores between digits.
_INTEGER = re.compile(rb"([+-]?)0*(\d{1,20})")
_DECIMAL = re.compile(rb"[+-]?(?:(?:\d++\.?\d*+|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?|nan)", re.I)
_HEXADECIMAL = re.compile(rb"[+-]?0x(?:[\da-f]++\.?[\da-f]*+|\.[\da-f]+)(?:p[+-]?\d+)?", re.I)


def _as_string_shape(c: InferenceContext) -> None:
    dtype, scientific, shortest = map(c.get_attr, ["T", "scientific", "shortest"])
    if scientific and shortest:
        raise InvalidArgumentError("scientific and shortest cannot both be set")
    if dtype.kind in "biuO" and (scientific or shortest or c.get_attr("precision") >= 0):
        raise InvalidArgumentError(f"scientific, shortest and precision do not apply to {dtype}")
    c.set_output(0, c.input(0))


@builtin(
    "fx.AsString",
    inputs=["input: T"],
    outputs=["output: string"],
    attrs=[
        type_attr("T", ALL),
        "precision: int = -1",
        "scientific: bool = false",
        "shortest: bool = false",
        "width: int = -1",
        "fill: {'', ' ', '+', '-', '0', '#'} = ''",
    ],
    shape_fn=_as_string_shape,
    cost=string_cost,
)
def _as_string(
    x: Array, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> Array:
    if x.dtype.hasobject:
        return map_strings(lambda string: string.rjust(width), x)
    letter = "d" if x.dtype.kind in "iu" else "e" if scientific else "g" if shortest else "f"
    digits = f"{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{letter}"
    flag = "" if x.dtype.kind == "u" and fill in " +" else fill

    def write(number: Any) -> bytes:
        if isinstance(number, bool):
            return b"true" if number else b"false"
        if isinstance(number, complex):
            return b"(%s,%s)" % (write(number.real), write(number.imag))
        # Unlike Python's formatting, C's pads an infinity or a NaN with spaces.
        written: str = f"%{flag if math.isfinite(number) else flag.strip('0')}{digits}" % number
        return written.encode()

    return vector(map(write, x.ravel().tolist())).reshape(x.shape)


def _read_float(string: bytes) -> float:
    if _DECIMAL.fullmatch(text := string.strip()):
        return float(text)
    if not _HEXADECIMAL.fullmatch(text):
        raise InvalidArgumentError(f"{excerpt(string)} is not a number")
    try:
        return float.fromhex(text.decode())
    except OverflowError:
        return -math.inf if text.startswith(b"-") else math.inf


@builtin(
    "fx.StringToNumber",
    inputs=["string_tensor: string"],
    outputs=["output: out_type"],
    attrs=["out_type: {float32, float64, int32, int64, uint32, uint64} = DT_FLOAT"],
    shape_fn=unchanged_shape,
    cost=string_cost,
)
def to_number(x: Array, *, out_type: DType) -> Array:
    if out_type.kind == "f":
        return map_strings(_read_float, x, np.float64).astype(out_type, copy=False)
    limits = np.iinfo(out_type)

    def read(string: bytes) -> int:
        match = _INTEGER.fullmatch(string.strip())
        if not match or not limits.min <= (number := int(match[1] + match[2])) <= limits.max:
            raise InvalidArgumentError(f"{excerpt(string)} is not an integer that fits {out_type}")
        return number

    return map_strings(read, x, out_type)


def _decode_raw_shape(c: InferenceContext) -> None:
    if x := c.input(0):
        c.set_output(0, [*x, new_dim(c, "n")])


@builtin(
    "fx.DecodeRaw",
    inputs=["bytes: string"],
    outputs=["output: out_type"],
    attrs=[type_attr("out_type", NUMBERS - {"bfloat16"}), "little_endian: bool = true"],
    shape_fn=_decode_raw_shape,
    cost=string_cost,
)
def _decode_raw(x: Array, *, out_type: DType, little_endian: bool) -> Array:
    strings = strings_of(x)
    length, *others = sorted(set(map(len, strings))) or [0]
    if others:
        raise InvalidArgumentError(f"the strings differ in length: {length} and {others[0]} bytes")
    if length % out_type.itemsize:
        raise InvalidArgumentError(f"{length} bytes are not a whole number of {out_type} values")
    numbers = np.frombuffer(b"".join(strings), out_type.newbyteorder("<" if little_endian else ">"))
    return numbers.astype(out_type).reshape(*x.shape, length // out_type.itemsize)


_SPECIAL = re.compile(rb"""[\0-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": b"n", b"\r": b"r", b"\t": b"t", b'"': b'"', b"'": b"'", b"\\": b"\\"}


def _escaped(match: re.Match[bytes]) -> bytes:
    return b"\\" + _ESCAPES.get(match[0], b"%03o" % ord(match[0]))


def _format_element(x: Array) -> bytes:
    """Format one element as TensorFlow's StringFormat does."""
    item: Any = x.item()
    if x.dtype.hasobject:
        return b'"%s"' % _SPECIAL.sub(_escaped, to_bytes(item))
    if x.dtype.kind in "biu":
        return b"%d" % item
    if x.dtype.kind == "c":
        return b"?"
    # A float has few digits if those are enough to read it back, and otherwise all that it needs.
    kind, few, many = (np.float64, 15, 17) if x.dtype == np.float64 else (np.float32, 6, 9)
    short = b"%.*g" % (few, item)
    return short if kind(float(short)) == item else b"%.*g" % (many, item)


def _format_array(x: Array, edge: int, depth: int = 1) -> bytes:
    """Format `x` as nested lists that show `edge` items at each end of an axis, or with -1 all."""
    if x.dtype.kind == "b" and not (x.size and edge):
        return b""  # For bools alone, TensorFlow then writes nothing.
    if not x.ndim:
        return _format_element(x) if edge else b"..."
    if not x.size:
        return b"[]"

    def items(positions: Iterable[int]) -> list[bytes]:
        return [_format_array(x[i, ...], edge, depth + 1) for i in positions]

    count = len(x)
    if 0 <= 2 * edge < count:
        parts = [*(items(range(edge)) or [b""]), b"...", *items(range(count - edge, count))]
    else:
        parts = items(range(count))
    return b"[%s]" % (b"\n" * (x.ndim - 1) + b" " * depth if x.ndim > 1 else b" ").join(parts)


def _template_pieces(template: str | bytes, placeholder: str | bytes, count: int) -> list[bytes]:
    pieces = to_bytes(template).split(to_bytes(placeholder)) if placeholder else []
    if len(pieces) != count + 1:
        raise InvalidArgumentError(f"the template needs {placeholder!r} {count} times")
    return pieces


def _format_shape(c: InferenceContext) -> None:
    _template_pieces(c.get_attr("template"), c.get_attr("placeholder"), c.num_inputs)
    c.set_output(0, [])


@builtin(
    "fx.StringFormat",
    inputs=["inputs: T"],
    outputs=["output: string"],
    attrs=[
        "T: list(type) >= 0",
        "template: string = '%s'",
        "placeholder: string = '%s'",
        "summarize: int = 3",
    ],
    shape_fn=_format_shape,
)
def _format(
    *inputs: Array, template: str | bytes, placeholder: str | bytes, summarize: int
) -> Array:
    """Write whole tensors into a message, as Keras's lookup layers do for their assertions."""
    tensors = [_format_array(x, summarize) for x in inputs]
    pairs = zip(_template_pieces(template, placeholder, len(inputs)), [*tensors, b""], strict=True)
    return np.array(b"".join(itertools.chain(*pairs)), object)


def _field_pattern(delimiter: bytes, has_quotes: bool) -> re.Pattern[bytes]:
    """Return a pattern whose groups are a quoted CSV field, a bare one, and the next delimiter.

    Python's `csv` is no use here: it reads text and not bytes, and accepts stray quotes that
    TensorFlow refuses.
    """
    mark = re.escape(delimiter)
    quoted, quote = (rb'"((?:[^"]|"")*+)"', b'"') if has_quotes else (rb"((?!))", b"")
    return re.compile(rb"(?:%s|([^%s%s\r\n]*+))(%s|\Z)" % (quoted, mark, quote, mark))


def _csv_fields(
    record: bytes, pattern: re.Pattern[bytes], count: int, picks: list[int]
) -> list[bytes]:
    """Return the `count` fields of a record, or only those at `picks`, ignoring later ones."""
    fields: list[bytes] = []
    at, has_more = 0, bool(record)
    while has_more and not (picks and len(fields) > picks[-1]):
        if not (match := pattern.match(record, at)):
            raise InvalidArgumentError(f"{excerpt(record)} has a stray quote or line end")
        fields.append(match[2] if match[1] is None else match[1].replace(b'""', b'"'))
        at, has_more = match.end(), bool(match[3])
    if len(fields) != (wanted := picks[-1] + 1 if picks else count):
        raise InvalidArgumentError(f"{excerpt(record)} has {len(fields)} fields, not {wanted}")
    return [fields[index] for index in picks] or fields


def _csv_column(fields: Sequence[bytes], default: Array, absent: bytes, index: int) -> Array:
    """Convert one column's fields to the dtype of `default`, which replaces each absent field."""
    is_absent = vector((field in (b"", absent) for field in fields), bool)
    if default.size > 1 or default.ndim > 1:
        raise InvalidArgumentError(f"field {index} has a default of shape {list(default.shape)}")
    if is_absent.any() and not default.size:
        raise InvalidArgumentError(f"record {is_absent.argmax()} lacks field {index}")
    column = vector(fields)
    if default.dtype.hasobject:
        column[is_absent] = vector(strings_of(default))
        return column
    column[is_absent] = b"0"
    numbers: Array = to_number(column, out_type=default.dtype)
    numbers[is_absent] = default
    return numbers


def _decode_csv_shape(c: InferenceContext) -> None:
    if len(to_bytes(delimiter := c.get_attr("field_delim"))) != 1:
        raise InvalidArgumentError(f"field_delim must be one byte, not {delimiter!r}")
    picks = list(c.get_attr("select_cols"))
    if picks and (len(picks) != c.num_outputs or picks != sorted(set(picks)) or picks[0] < 0):
        raise InvalidArgumentError(f"select_cols must be {c.num_outputs} increasing positions")
    for index in range(c.num_outputs):
        require_rank(c.input(index + 1), "a default", 0, 1)
        c.set_output(index, c.input(0))


@builtin(
    "fx.DecodeCSV",
    inputs=["records: string", "record_defaults: OUT_TYPE"],
    outputs=["output: OUT_TYPE"],
    attrs=[
        "OUT_TYPE: list({float32, float64, int32, int64, string}) >= 1",
        "field_delim: string = ','",
        "use_quote_delim: bool = true",
        "na_value: string = ''",
        "select_cols: list(int) = []",
    ],
    shape_fn=_decode_csv_shape,
    cost=lambda inputs, output: len(inputs) * string_cost(inputs, output),
)
def _decode_csv(
    records: Array,
    *defaults: Array,
    field_delim: str | bytes,
    use_quote_delim: bool,
    na_value: str | bytes,
    select_cols: list[int],
) -> list[Array]:
    """Parse lines of CSV into columns.

    An empty field takes its column's default, and is an error if the default is empty too.
    """
    pattern = _field_pattern(to_bytes(field_delim), use_quote_delim)
    rows = [_csv_fields(x, pattern, len(defaults), select_cols) for x in strings_of(records)]
    columns = (
        _csv_column([row[index] for row in rows], default, to_bytes(na_value), index)
        for index, default in enumerate(defaults)
    )
    return [column.reshape(records.shape) for column in columns]
