"""A loop's fast way in from Python: a builtin, `entry(state, inputs, count)`, that keeps the GIL.

`state` is the tuple `(geometry, scalars, *input templates, *output templates)`. If each input is
dense and has its template's dtype and shape, the entry returns a tuple of new outputs. If not,
it returns None and Python takes over.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.compiler.native.ir_builder import BYTE, INT32, INT64, POINTER, VOID, Builder
from flowexec.compiler.native.spec import LoopSpec
from flowexec.core import cpython

_FIRST_TEMPLATE = 2
# Native code knows an imported function or object by this prefix and its C name.
_PREFIX = "flowexec_"
_IMPORTED = "PyArray_Empty PyTuple_GetItem PyTuple_New PyTuple_SetItem Py_IncRef Py_DecRef"


def entry_imports() -> dict[str, int]:
    """The address of everything that an entry refers to."""
    addresses = {name: cpython.address_of(name) for name in _IMPORTED.split()} | {"None": id(None)}
    return {_PREFIX + name: address for name, address in addresses.items()}


def define_entry(module: Any, name: str, spec: LoopSpec, loop: Any) -> Any:
    b = Builder(module, name, POINTER, [POINTER, POINTER, INT64])
    state, arguments, count = b.function.args
    arrays, next_chunk = b.reserve(POINTER, len(spec.inputs) + len(spec.outputs)), b.reserve(INT64)
    declined = b.append_basic_block()

    def item(index: int) -> Any:
        return b.invoke(_PREFIX + "PyTuple_GetItem", POINTER, state, INT64(index))

    def use(index: int, array: Any) -> None:
        b.store(_field(b, array, cpython.DATA, POINTER), b.at(arrays, index, POINTER))

    _require_equal(b, count, INT64(len(spec.inputs)), declined)
    for index in range(len(spec.inputs)):
        array = b.read(arguments, index, POINTER)
        _require_like(b, array, item(_FIRST_TEMPLATE + index), declined)
        use(index, array)

    outputs = b.invoke(_PREFIX + "PyTuple_New", POINTER, INT64(len(spec.outputs)))
    _return_if_null(b, outputs, release=outputs)
    for index in range(len(spec.outputs)):
        array = _allocate_like(b, item(_FIRST_TEMPLATE + len(spec.inputs) + index))
        _return_if_null(b, array, release=outputs)
        b.invoke(_PREFIX + "PyTuple_SetItem", INT32, outputs, INT64(index), array)
        use(len(spec.inputs) + index, array)

    b.store(INT64(0), next_chunk)
    geometry, scalars = (_field(b, item(index), cpython.DATA, POINTER) for index in (0, 1))
    b.call(loop, [geometry, scalars, arrays, next_chunk])
    b.ret(outputs)

    b.position_at_end(declined)
    b.ret(_new_reference(b, _imported(b, "None")))
    return b.function


def _imported(b: Builder, name: str) -> Any:
    module = b.function.module
    if _PREFIX + name not in module.globals:
        ir.GlobalVariable(module, BYTE, _PREFIX + name).type = POINTER
    return module.globals[_PREFIX + name]


def _field(b: Builder, array: Any, offset: int, field_type: Any) -> Any:
    return b.load(b.at(array, offset, BYTE), typ=field_type)


def _new_reference(b: Builder, pointer: Any) -> Any:
    b.invoke(_PREFIX + "Py_IncRef", VOID, pointer)
    return pointer


def _require_equal(b: Builder, actual: Any, expected: Any, otherwise: Any) -> None:
    holds = b.append_basic_block()
    b.cbranch(b.icmp_unsigned("==", actual, expected), holds, otherwise)
    b.position_at_end(holds)


def _require_like(b: Builder, array: Any, template: Any, otherwise: Any) -> None:
    for offset, field_type in [
        (cpython.TYPE, POINTER),
        (cpython.DESCR, POINTER),
        (cpython.NDIM, INT32),
    ]:
        actual, expected = (_field(b, x, offset, field_type) for x in (array, template))
        _require_equal(b, actual, expected, otherwise)
    dense = INT32(cpython.CONTIGUOUS_AND_ALIGNED)
    _require_equal(b, b.and_(_field(b, array, cpython.FLAGS, INT32), dense), dense, otherwise)
    actual, expected = (_field(b, x, cpython.DIMENSIONS, POINTER) for x in (array, template))
    with b.counting(INT64(0), b.sext(_field(b, array, cpython.NDIM, INT32), INT64)) as axis:
        sizes = [b.read(dimensions, axis.value, INT64) for dimensions in (actual, expected)]
        _require_equal(b, sizes[0], sizes[1], otherwise)
        axis.next = b.add(axis.value, INT64(1))


def _allocate_like(b: Builder, template: Any) -> Any:
    ndim, dimensions = (
        _field(b, template, cpython.NDIM, INT32),
        _field(b, template, cpython.DIMENSIONS, POINTER),
    )
    dtype = _new_reference(b, _field(b, template, cpython.DESCR, POINTER))  # NumPy steals it.
    return b.invoke(_PREFIX + "PyArray_Empty", POINTER, ndim, dimensions, dtype, INT32(0))


def _return_if_null(b: Builder, pointer: Any, release: Any) -> None:
    """Pass on the MemoryError that a failed allocation has set. Py_DecRef accepts null."""
    with b.if_then(b.icmp_unsigned("==", pointer, POINTER(None)), likely=False):
        b.invoke(_PREFIX + "Py_DecRef", VOID, release)
        b.ret(POINTER(None))
