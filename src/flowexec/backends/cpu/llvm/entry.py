"""Generate the entry point for short calls: a builtin, `entry(state, inputs, count)`.

The builtin keeps the GIL. `state` is a tuple that starts with a program's initial frame. The result
is a tuple of new outputs, or None if an input needs converting, the call is not short, or the
program declines it.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu import machine
from flowexec.backends.cpu.llvm.builder import (
    BYTE,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    with_opaque_type,
)
from flowexec.backends.cpu.llvm.interpreter import Frame
from flowexec.backends.cpu.llvm.jit import PYTHON_PREFIX
from flowexec.backends.cpu.llvm.reader import RecordReader
from flowexec.backends.cpu.machine import Status
from flowexec.backends.cpu.records import Input, Output
from flowexec.core.system import cpython


def define_entry(module: Any, execute: Any) -> None:
    b = Builder(module, "entry", POINTER, [POINTER, POINTER, INT64])
    state, arguments, count = b.function.args
    words = _python(b, "PyTuple_GetItem", POINTER, state, INT64(0))
    first = Frame(b, _field(b, words, cpython.DATA, POINTER))
    _decline_unless(b, first[machine.INPUT_COUNT].equals(count))
    with b.for_range(0, count, carried=[first.address(machine.HEADER_WORDS)]) as inputs:
        reader = RecordReader(b, *inputs.carried)
        _check_input(b, b.read(arguments, inputs.value, POINTER), reader.read(Input))
        inputs.carried = [reader.position]

    registers = with_opaque_type(b.alloca(INT64, size := first[machine.FRAME_WORDS]))
    b.invoke("memcpy", POINTER, registers, first.start, size * 8)
    frame = Frame(b, registers)
    frame[machine.ARGUMENTS] = b.ptrtoint(arguments, INT64)
    _decline_unless(b, b.word(b.call(execute, [registers])).equals(int(Status.READY)))
    _decline_unless(b, frame[machine.TIME] < machine.WORTH_RELEASING_THE_GIL)
    _decline_unless(b, frame[machine.ARENA_BYTES] <= machine.SHARED_ARENA_BYTES)

    outputs = _python(b, "PyTuple_New", POINTER, frame[machine.OUTPUT_COUNT])
    _decline_unless(b, _exists(b, outputs), release=outputs)
    start = frame.address(b.word(count) * len(Input._fields) + machine.HEADER_WORDS)
    with b.for_range(0, frame[machine.OUTPUT_COUNT], carried=[start]) as index:
        reader = RecordReader(b, place := index.carried[0])
        output = reader.read(Output)
        sizes = reader.position + (output.axes - output.rank) * 8
        _python(b, "Py_IncRef", VOID, output.dtype)  # NumPy takes that reference.
        rank = b.trunc(output.rank, INT32)
        array = _python(b, "PyArray_Empty", POINTER, rank, sizes, output.dtype, INT32(0))
        _decline_unless(b, _exists(b, array), release=outputs)
        _python(b, "PyTuple_SetItem", INT32, outputs, index.value, array)
        b.store(array, place)
        index.carried = [reader.position + output.axes * 8]
    _decline_unless(
        b, b.word(b.call(execute, [registers])).equals(int(Status.DONE)), release=outputs
    )
    b.ret(outputs)


def _check_input(b: Builder, array: Any, expected: Any) -> None:
    """Decline the call unless `array` is exactly an ndarray with the expected dtype and flags."""
    for offset, wanted in (
        (cpython.TYPE, _imported(b, "PyArray_Type")),
        (cpython.DESCR, expected.dtype),
    ):
        _decline_unless(b, b.icmp_unsigned("==", _field(b, array, offset, POINTER), wanted))
    flags = b.zext(_field(b, array, cpython.FLAGS, INT32), INT64)
    _decline_unless(b, expected.flags.equals(b.and_(flags, expected.flags)))


def _decline_unless(b: Builder, condition: Any, release: Any = None) -> None:
    """Make the entry return None unless `condition` holds.

    If there are outputs to `release`, also clear any error that a failed allocation has set.
    """
    with b.if_then(b.not_(condition), likely=False):
        if release is not None:
            _python(b, "PyErr_Clear", VOID)
            _python(b, "Py_DecRef", VOID, release)
        _python(b, "Py_IncRef", VOID, _imported(b, "None"))
        b.ret(_imported(b, "None"))


def _python(b: Builder, function: str, result: Any, *arguments: Any) -> Any:
    return b.invoke(PYTHON_PREFIX + function, result, *arguments)


def _imported(b: Builder, name: str) -> Any:
    """Return the address of one of the Python objects that `jit` registers."""
    module = b.function.module
    if PYTHON_PREFIX + name not in module.globals:
        with_opaque_type(ir.GlobalVariable(module, BYTE, PYTHON_PREFIX + name))
    return module.globals[PYTHON_PREFIX + name]


def _field(b: Builder, array: Any, offset: int, field_type: Any) -> Any:
    return b.load(b.at(array, offset, BYTE), typ=field_type)


def _exists(b: Builder, pointer: Any) -> Any:
    return b.icmp_unsigned("!=", pointer, POINTER(None))
