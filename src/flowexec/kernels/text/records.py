"""Parsing lines of comma-separated values, which some serving signatures take.

Python's `csv` reads text and not bytes, and accepts stray quotes that TensorFlow refuses.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_rank
from flowexec.kernels.text.encoding import string_cost, to_bytes
from flowexec.kernels.text.items import excerpt, strings_of, vector
from flowexec.kernels.text.numbers import to_number


def _field_pattern(delimiter: bytes, has_quotes: bool) -> re.Pattern[bytes]:
    """Return a pattern for one CSV field. Its groups are a quoted field, a bare one and a
    delimiter.

    Python's `csv` is no use here: it reads text and not bytes, and accepts stray quotes that
    TensorFlow refuses.
    """
    mark = re.escape(delimiter)
    quoted, quote = (rb'"((?:[^"]|"")*+)"', b'"') if has_quotes else (rb"((?!))", b"")
    return re.compile(rb"(?:%s|([^%s%s\r\n]*+))(%s|\Z)" % (quoted, mark, quote, mark))


def _fields(record: bytes, pattern: re.Pattern[bytes], count: int, picks: list[int]) -> list[bytes]:
    """Return the `count` fields of a record. With `picks`, return those and ignore any later
    fields.
    """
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


def _column(fields: Sequence[bytes], default: Array, absent: bytes, index: int) -> Array:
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


def _decode_shape(c: InferenceContext) -> None:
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
    shape_fn=_decode_shape,
    cost=lambda inputs, output: len(inputs) * string_cost(inputs, output),
)
def _decode(
    records: Array,
    *defaults: Array,
    field_delim: str | bytes,
    use_quote_delim: bool,
    na_value: str | bytes,
    select_cols: list[int],
) -> list[Array]:
    """Parse lines of CSV into columns. An empty field takes its column's default, if there is
    one.
    """
    pattern = _field_pattern(to_bytes(field_delim), use_quote_delim)
    rows = [_fields(x, pattern, len(defaults), select_cols) for x in strings_of(records)]
    columns = (
        _column([row[index] for row in rows], default, to_bytes(na_value), index)
        for index, default in enumerate(defaults)
    )
    return [column.reshape(records.shape) for column in columns]
