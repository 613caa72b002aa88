"""This module writes a run's results in the format that the file's suffix names, never as pickles.

Results that a format cannot hold without loss are refused. `check_format` does so before the run if
names and shapes are enough to tell. Otherwise `write_results` does, and leaves any old file as it
was.
"""

from __future__ import annotations

import base64
import csv
import io
import json
import math
import os
import reprlib
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.system.files import write_atomically
from flowexec.core.types.dims import provably_differ
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.formats.sources import naming


class _Format(NamedTuple):
    check: Callable[[Mapping[str, Shape]], None]
    encode: Callable[[Mapping[str, Array]], bytes]


def check_format(path: str, shapes: Mapping[str, Shape]) -> None:
    """Refuse a path whose format is unknown, or cannot hold results of these names and shapes."""
    with naming(path, "write"):
        _format_of(path).check(shapes)


def write_results(path: str, results: Mapping[str, Array]) -> None:
    check_format(path, {name: Shape(array.shape) for name, array in results.items()})
    with naming(path, "write"):
        content = _format_of(path).encode({name: _storable(name, x) for name, x in results.items()})
    write_atomically(Path(path), content)


def _format_of(path: str) -> _Format:
    _, dot, suffix = os.path.basename(path).rpartition(".")
    if not dot:
        return _FORMATS["npz"]
    if suffix.lower() not in _FORMATS:
        known = ", ".join(f".{x}" for x in _FORMATS)
        raise InvalidArgumentError(f"there is no format .{suffix}; end the name in one of {known}")
    return _FORMATS[suffix.lower()]


def _storable(name: str, array: Array) -> Array:
    """Return `array` with one of NumPy's own dtypes, and raise if it holds objects other than
    strings.
    """
    if array.dtype.hasobject and not all(isinstance(item, str | bytes) for item in array.flat):
        raise InvalidArgumentError(f"{name!r} holds objects other than text, which need a pickle")
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _check_npz(shapes: Mapping[str, Shape]) -> None:
    for name in shapes:
        # A zip archive cuts a name at a zero byte, and np.load takes `x.npy` to mean `x`.
        if "\0" in name or (name.endswith(".npy") and name.removesuffix(".npy") in shapes):
            raise InvalidArgumentError(
                f"np.load would not find a result by the name {name!r}; use .json"
            )


def _encode_npz(results: Mapping[str, Array]) -> bytes:
    """Write the archive directly, since np.savez would mistake some names for its own keywords."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, _without_objects(name, array), allow_pickle=False)
    return content.getvalue()


def _check_npy(shapes: Mapping[str, Shape]) -> None:
    if len(shapes) != 1:
        raise InvalidArgumentError(
            f"a .npy file holds one array, and the run gives {len(shapes)}; choose one with"
            " --fetch, or use .npz"
        )


def _encode_npy(results: Mapping[str, Array]) -> bytes:
    ((name, array),) = results.items()
    npy.write_array(content := io.BytesIO(), _without_objects(name, array), allow_pickle=False)
    return content.getvalue()


def _without_objects(name: str, array: Array) -> Array:
    """Convert an array of objects to NumPy's strings, and raise if that would lose anything."""
    if not array.dtype.hasobject:
        return array
    items = array.ravel().tolist()
    is_text = all(isinstance(item, str) for item in items)
    if not is_text and not all(isinstance(item, bytes) for item in items):
        raise InvalidArgumentError(
            f"{name!r} mixes text and bytes, which NumPy's strings cannot; use .json"
        )
    stored = np.array(items, str if is_text else bytes)
    if stored.tolist() != items:
        raise InvalidArgumentError(
            f"{name!r} has a string that ends in a zero byte, which NumPy's strings would lose;"
            " use .json"
        )
    return stored.reshape(array.shape)


def _check_csv(shapes: Mapping[str, Shape]) -> None:
    if not shapes:
        raise InvalidArgumentError("the run gives no results to make a table of")
    known = {name: x.dims or (1,) for name, x in shapes.items() if x.dims is not None}
    for name, (rows, *others) in known.items():
        if 0 in others:
            raise InvalidArgumentError(
                f"{name!r} has shape {shapes[name]}, so would have no columns; use .npz"
            )
        for other in (x for x in known if provably_differ(rows, known[x][0])):
            raise InvalidArgumentError(
                f"the results in a table need equal numbers of rows, but {name!r} has shape"
                f" {shapes[name]} and {other!r} has {shapes[other]}; choose with --fetch, or use"
                " .npz or .json"
            )


def _encode_csv(results: Mapping[str, Array]) -> bytes:
    """Return a table with a row for each index of the first axis, and a column for each other
    element.
    """
    header, tables = [], []
    for name, array in results.items():
        cells = list(np.ndindex(array.shape[1:]))
        header += [name + "".join(f"[{index}]" for index in cell) for cell in cells]
        rows = array.reshape(-1, len(cells)).tolist()
        if array.dtype.kind in "Oc":
            rows = [[_csv_text(name, item) for item in row] for row in rows]
        tables.append(rows)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_csv_text(name, name) for name in header)
    writer.writerows([item for part in row for item in part] for row in zip(*tables, strict=True))
    return text.getvalue().encode()


def _csv_text(name: str, item: str | bytes | complex) -> str:
    if isinstance(item, complex):
        return f"{item.real}{item.imag:+}j"
    try:
        return (item.encode() if isinstance(item, str) else item).decode()
    except UnicodeError:
        raise InvalidArgumentError(
            f"{name!r} holds {reprlib.repr(item)}, which is not UTF-8; use .json"
        ) from None


def _encode_json(results: Mapping[str, Array]) -> bytes:
    values = {}
    for name, array in results.items():
        is_plain = array.dtype.kind in "biuf" and np.isfinite(array).all()
        values[name] = array.tolist() if is_plain else _json_value(array.tolist())
    return f"{json.dumps(values, allow_nan=False)}\n".encode()


def _json_value(item: Any) -> Any:
    """Convert complex numbers, non-finite floats and bytes to values that JSON can hold."""
    match item:
        case list():
            return list(map(_json_value, item))
        case complex():
            return _json_value([item.real, item.imag])
        case float() if not math.isfinite(item):
            return json.dumps(item)  # "NaN", "Infinity" or "-Infinity": JSON has no such numbers.
        case bytes():
            try:
                return item.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(item).decode()}
    return item


_FORMATS = {
    "npz": _Format(_check_npz, _encode_npz),
    "npy": _Format(_check_npy, _encode_npy),
    "csv": _Format(_check_csv, _encode_csv),
    "json": _Format(lambda shapes: None, _encode_json),
}
