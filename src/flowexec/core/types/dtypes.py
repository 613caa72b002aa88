"""This module lists the dtypes that a tensor may have, and resolves their names.

The sets of dtypes hold names, so that defining an op for bfloat16 does not import ml-dtypes.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError, suggestion

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type | DType

SIGNED = frozenset({"int8", "int16", "int32", "int64"})
INTEGERS = SIGNED | {"uint8", "uint16", "uint32", "uint64"}
FLOATS = frozenset({"bfloat16", "float16", "float32", "float64"})
COMPLEX = frozenset({"complex64", "complex128"})
REALS = INTEGERS | FLOATS
NUMBERS = REALS | COMPLEX
ALL = NUMBERS | {"bool", "object"}

# These are the values of TensorFlow's DataType enum.
TF_CODES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "object": 7,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "bfloat16": 14,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}

_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "string": "object"}


def canonical_name(name: str) -> str | None:
    """Return NumPy's name for a supported dtype, or None if `name` is not one.

    TensorFlow's spellings, such as `half` and `DT_FLOAT`, are accepted too.
    """
    if name.startswith("DT_"):
        name = name[3:].lower()
    name = _ALIASES.get(name, name)
    return name if name in ALL else None


def _named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
    return np.dtype(name)


@functools.lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """Return `dtype.name` from a cache, since NumPy computes it slowly on every access."""
    return dtype.name


def as_dtype(value: object) -> DType:
    """Return the supported dtype, in native byte order, that a name, type or dtype stands for."""
    if not isinstance(value, _SPELLINGS):
        raise InvalidArgumentError(f"{value!r} is not a dtype")
    return _resolve(value)


_SPELLINGS = np.dtype, str, type


@functools.lru_cache(maxsize=256, typed=True)
def _resolve(value: DTypeLike) -> DType:
    if isinstance(value, str) and (name := canonical_name(value)):
        return _named(name)
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidArgumentError(
            f"{value!r} is not a dtype{suggestion(str(value), ALL)}"
        ) from None
    name = "object" if dtype.kind in "SUT" else name_of(dtype)
    if name not in ALL:
        raise InvalidArgumentError(f"dtype {dtype} is not supported; use one of {listing(ALL)}")
    return _named(name)


def is_float(dtype: DType) -> bool:
    """Return whether `dtype` is a real floating type, including bfloat16, whose kind is not "f"."""
    return name_of(dtype) in FLOATS


def accumulator(dtype: DType) -> DType:
    """Return the dtype to compute in: float32 for a 16-bit float, and otherwise `dtype` itself.

    A sum in 16 bits soon stops growing. In bfloat16, 10,000 ones add up to 256.
    """
    return _named("float32") if is_float(dtype) and dtype.itemsize == 2 else dtype


def listing(names: frozenset[str]) -> str:
    return "{" + ", ".join(sorted(names)) + "}"
