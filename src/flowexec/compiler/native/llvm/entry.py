"""A small call's way in from Python: a builtin, `entry(state, inputs, count)`, that keeps the GIL.

`state` is a tuple that starts with the words of a `Call`. If each input is dense and as expected,
the entry returns a tuple of new outputs. If not, it returns None and Python takes over.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.compiler.native.llvm.builder import BYTE, INT32, INT64, POINTER, VOID, Builder, Word
from flowexec.compiler.native.llvm.reader import RecordReader
from flowexec.compiler.native.records import ABSOLUTE, ARENA, FIRST_INPUT, Call, Expected
from flowexec.core import cpython

ENTRY = "entry"
# Native code knows an imported function or object by this prefix and its C name.
_PREFIX = "flowexec_"
_IMPORTED = "PyArray_Empty PyTuple_GetItem PyTuple_New PyTuple_SetItem Py_IncRef Py_DecRef"


def entry_imports() -> dict[str, int]:
    """The address of everything that an entry refers to."""
    addresses = {name: cpython.address_of(name) for name in _IMPORTED.split()} | {"None": id(None)}
    return {_PREFIX + name: address for name, address in addresses.items()}


def define_entry(module: Any, run: Any) -> None:
    b = Builder(module, ENTRY, POINTER, [POINTER, POINTER, INT64])
    state, arguments, count = b.function.args
    words = b.invoke(_PREFIX + "PyTuple_GetItem", POINTER, state, INT64(0))
    reader = RecordReader(b, _field(b, words, cpython.DATA, POINTER))
    call, declined = reader.read(Call), b.append_basic_block()
    bases = b.alloca(POINTER, call.input_count + call.output_count + FIRST_INPUT)
    bases.type = POINTER
    b.store(POINTER(None), b.at(bases, ABSOLUTE, POINTER))
    b.store(b.inttoptr(call.arena, POINTER), b.at(bases, ARENA, POINTER))

    def use(index: Word, array: Any) -> None:
        b.store(_field(b, array, cpython.DATA, POINTER), b.at(bases, index + FIRST_INPUT, POINTER))

    _require_equal(b, count, call.input_count, declined)
    with b.counting(0, call.input_count, carried=[reader.position]) as inputs:
        array, reader = b.read(arguments, inputs.value, POINTER), RecordReader(b, *inputs.carried)
        expected = reader.read(Expected)
        _require_like(b, array, template := b.inttoptr(expected.template, POINTER), declined)
        with b.if_then(expected.pinned_bytes > 0):
            data = [_field(b, x, cpython.DATA, POINTER) for x in (array, template)]
            order = b.invoke("memcmp", INT32, *data, expected.pinned_bytes)
            _require_equal(b, order, INT32(0), declined)
        use(inputs.value, array)
        inputs.carried = [reader.position]

    outputs = b.invoke(_PREFIX + "PyTuple_New", POINTER, call.output_count)
    _return_if_null(b, outputs, release=outputs)
    with b.counting(0, call.output_count) as index:
        array = _allocate_like(b, b.read(inputs.carried[0], index.value, POINTER))
        _return_if_null(b, array, release=outputs)
        b.invoke(_PREFIX + "PyTuple_SetItem", INT32, outputs, index.value, array)
        use(call.input_count + index.value, array)

    b.call(run, [call.steps, INT64(0), call.step_count, b.ptrtoint(bases, INT64), INT64(0)])
    b.ret(outputs)

    b.position_at_end(declined)
    b.ret(_new_reference(b, _imported(b, "None")))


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
    with b.counting(0, b.sext(_field(b, array, cpython.NDIM, INT32), INT64)) as axis:
        sizes = [b.read(dimensions, axis.value, INT64) for dimensions in (actual, expected)]
        _require_equal(b, sizes[0], sizes[1], otherwise)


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
