"""This module mirrors the runtime's structs and entry points in ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_int64, c_void_p, py_object
from typing import Any

from flowexec.core.errors import Code, error_class
from flowexec.core.system import cpython
from flowexec.core.system.cores import BUSY, BusyThreads, pools_budget
from flowexec.core.system.forks import ForkAware
from flowexec.core.types.shapes import MAX_RANK

# This must equal the number in `flowexec_abi`, in runtime/host.c.
ABI_VERSION = 4
UNKNOWN = -1


def _struct(struct_name: str, /, **fields: Any) -> Any:
    return type(struct_name, (ctypes.Structure,), {"_fields_": list(fields.items())})


# These structs are in include/flowexec/extensions.h.
ShapeHandle = _struct("ShapeHandle", rank=c_int64, dims=c_int64 * MAX_RANK)
Item = _struct("Item", number=c_int64, real=c_double, data=c_char_p)
Attr = _struct(
    "Attr", name=c_char_p, kind=c_char_p, is_list=c_bool, count=c_int, items=POINTER(Item)
)
Slot = _struct("Slot", argument=c_char_p, dtype=c_int, numpy_dtype=py_object)
Argument = _struct("Argument", name=c_char_p, start=c_int, stop=c_int)
Side = _struct(
    "Side", num_slots=c_int, num_arguments=c_int, slots=POINTER(Slot), arguments=POINTER(Argument)
)
Node = _struct(
    "Node",
    name=c_char_p,
    op=c_char_p,
    num_attrs=c_int,
    attrs=POINTER(Attr),
    inputs=Side,
    outputs=Side,
)

# These structs are in runtime/registrations.c.
Entry = _struct("Entry", next=c_void_p, key=c_char_p, text=c_char_p, number=c_int64)
Registration = _struct(
    "Registration",
    next=c_void_p,
    op=c_char_p,
    device=c_char_p,
    entries=c_void_p,
    infer=c_void_p,
    start=c_void_p,
)

# These types are in runtime/shapes.c.
CombineDims = ctypes.CFUNCTYPE(c_int64, c_char, c_int64, c_int64)
InputArray = ctypes.CFUNCTYPE(c_void_p, c_int)
InputAsShape = ctypes.CFUNCTYPE(None, c_int, POINTER(ShapeHandle))
Inference = _struct(
    "Inference",
    op=POINTER(Registration),
    node=POINTER(Node),
    inputs=POINTER(ShapeHandle),
    outputs=POINTER(ShapeHandle),
    combine_dims=CombineDims,
    input_array=InputArray,
    input_as_shape=InputAsShape,
)

# This struct is in runtime/pools.c. Only the runtime reads `rest`, which is large enough for the
# locks of any C library.
Threading = _struct("Threading", busy=POINTER(BusyThreads), limit=c_int64, rest=c_int64 * 62)


class Runtime:
    """The entry points of one library's copy of the runtime, which runtime/host.c defines."""

    def __init__(self, library: ctypes.PyDLL) -> None:
        def entry(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.PYFUNCTYPE(result, *arguments)((f"flowexec_{name}", library))

        def method(name: str) -> ctypes.Structure:
            return cpython.fastcall_method(ctypes.cast(entry(name, None), c_void_p).value or 0)

        self._load = entry("load", c_void_p, c_void_p, POINTER(Threading))
        self.infer = entry("infer", None, POINTER(Inference))
        self.create = entry("create", c_void_p, POINTER(Registration), POINTER(Node))
        self.destroy = entry("destroy", None, c_void_p)
        self.start = entry("start", c_void_p, c_void_p, c_int64, py_object, c_int64, c_int)
        self.finish = entry("finish", py_object, c_void_p)
        words = POINTER(c_int64)
        self.run_script = entry(
            "run_script", py_object, words, c_int64, py_object, py_object, c_int64, words
        )
        self.compute_method = method("compute")
        self.freeze = cpython.builtin_function(method("freeze"), None)

    def initialise(self) -> list[Any]:
        """Run the library's initialisers, and return what they registered."""
        return linked_list(Registration, self._load(_python_table(), _shared_threads().struct))


def linked_list(struct: Any, address: int | None) -> list[Any]:
    """Return the items of one of the runtime's linked lists, oldest first."""

    def walk(address: int | None) -> Iterator[Any]:
        while address:
            yield (item := struct.from_address(address))
            address = item.next

    return list(walk(address))[::-1]


class _SharedThreads(ForkAware):
    """The memory of the thread pool that all libraries share."""

    def __init__(self) -> None:
        self.struct = Threading(ctypes.pointer(BUSY), pools_budget())
        cpython.keep_for_ever(self.struct)  # The pool's threads outlive the interpreter.
        super().__init__()

    def _reset_threads(self) -> None:
        ctypes.memset(self.struct.rest, 0, ctypes.sizeof(self.struct.rest))
        BUSY.plugins = 0


_shared_threads = functools.cache(_SharedThreads)


@functools.cache
def _python_table() -> ctypes.Array[c_void_p]:
    """Return the struct `Python` of runtime/python.c, filled with this process's addresses."""
    names = (
        "PyEval_SaveThread PyEval_RestoreThread Py_IncRef Py_DecRef PyList_New PyList_GetItem"
        " PyList_SetItem PyLong_AsLongLong PyCapsule_New PyCapsule_GetPointer PyCapsule_IsValid"
        " PyErr_Format PyType_IsSubtype PyBytes_Type PyBytes_AsStringAndSize"
        " PyBytes_FromStringAndSize PyUnicode_Type PyUnicode_AsUTF8AndSize"
        " PyArray_Type PyArray_CopyInto PyArray_NewFromDescr PyArray_SetBaseObject"
    )
    errors = [id(error_class(code)) if code else 0 for code in Code]
    words = [*map(cpython.address_of, names.split()), object.__basicsize__, *errors]
    return (c_void_p * len(words))(*words)
