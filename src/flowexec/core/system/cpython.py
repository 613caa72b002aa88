"""This module exposes CPython's and NumPy's binary interfaces to compiled code and plugins."""

from __future__ import annotations

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

import numpy as np

# These are the byte offsets of an ndarray's fields, which follow the header that all objects have.
DATA, NDIM, DIMENSIONS, _STRIDES, _BASE, DESCR, FLAGS = (
    object.__basicsize__ + 8 * field for field in range(7)
)
TYPE = object.__basicsize__ - 8  # The type is the last field of that header.
CONTIGUOUS_AND_ALIGNED = 0x0101

_METH_FASTCALL = 0x80
# The offsets above and the slots below are valid for every NumPy with this version of the ABI.
_NUMPY_ABI = 0x02000000
_NUMPY_API_SLOTS = {
    "PyArray_GetNDArrayCVersion": 0,
    "PyArray_Type": 2,
    "PyArray_CopyInto": 50,
    "PyArray_NewFromDescr": 94,
    "PyArray_Empty": 184,
    "PyArray_SetBaseObject": 282,
}


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def has_gil() -> bool:
    """Return whether the GIL is permanently on.

    `sys._is_gil_enabled` cannot tell, since a free-threaded Python turns the GIL on while it
    imports.
    """
    return not sysconfig.get_config_var("Py_GIL_DISABLED") or getattr(sys.flags, "gil", None) == 1


def check_layout() -> None:
    """Raise an error unless NumPy's ABI and the layout of a real array are as expected."""
    if ctypes.sizeof(ctypes.c_void_p) != 8 or not hasattr(ctypes, "pythonapi"):
        raise RuntimeError("compiled code needs a 64-bit CPython")
    array = np.zeros((2, 3))
    pointers = [ctypes.c_size_t.from_address(id(array) + at).value for at in (TYPE, DATA, DESCR)]
    ints = [ctypes.c_int.from_address(id(array) + at).value for at in (NDIM, FLAGS)]
    expected = [id(np.ndarray), array.ctypes.data, id(array.dtype), array.ndim, array.flags.num]
    abi = ctypes.PYFUNCTYPE(ctypes.c_uint)(address_of("PyArray_GetNDArrayCVersion"))()
    if abi != _NUMPY_ABI or pointers + ints != expected:
        raise RuntimeError(f"NumPy {np.__version__} has a binary interface that is not known here")


def address_of(name: str) -> int:
    """Return the address of a function or a type in Python's or NumPy's C API."""
    if name not in _NUMPY_API_SLOTS:
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

    open_capsule = _python_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    table = ctypes.cast(open_capsule(_ARRAY_API, None), ctypes.POINTER(ctypes.c_size_t))
    return int(table[_NUMPY_API_SLOTS[name]])


def keep_for_ever(value: object) -> None:
    """Keep an object from being freed, even as the interpreter exits."""
    _python_function("Py_IncRef", None, ctypes.py_object)(value)


def fastcall_method(address: int) -> ctypes.Structure:
    """Return a `PyMethodDef` for the `METH_FASTCALL` function at `address`."""
    method = _MethodDef(b"compiled_call", address, _METH_FASTCALL, None)
    # A builtin reads its definition even while it is being freed at exit, so this is never freed.
    keep_for_ever(method)
    return method


def builtin_function(method: ctypes.Structure, state: object) -> Callable[..., Any]:
    """Return a builtin function that calls `method` with `state` as its first argument."""
    new = _python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    function: Callable[..., Any] = new(ctypes.addressof(method), state, None)
    return function
