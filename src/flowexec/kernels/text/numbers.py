"""Define the ops that write numbers as text, and that read them from text, CSV or raw bytes."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.types.dtypes import ALL, NUMBERS, Array, DType
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import new_dim
from flowexec.kernels.text.encoding import string_cost
from flowexec.kernels.text.items import excerpt, map_strings, strings_of, vector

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
