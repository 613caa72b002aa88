"""Running steps, and sharing their tasks between threads.

One call at a time owns the *board*; any other runs alone. The owner opens a step by giving it a
new number, takes its tasks like any helper, closes it, and waits until no helper is inside. A
helper goes inside before it looks at the step, so the step cannot change under it. The owner thus
waits only for tasks that have begun, never for a helper to come.
"""

from __future__ import annotations

import sys
from typing import Any

from llvmlite import ir

from flowexec.compiler.native.llvm.builder import INT32, INT64, POINTER, VOID, Builder, Word
from flowexec.compiler.native.llvm.reader import RecordReader
from flowexec.compiler.native.records import Step

RUN, SERVE, CLEAR = "run", "serve", "clear_board"
YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"

_FIELDS = _OWNED, _NUMBER, _OPEN, _STEP, _BASES, _INSIDE, _SEATS, _NEXT_TASK = range(8)
# In rounds of some tens of nanoseconds.
_ROUNDS_BEFORE_SLEEP, _ROUNDS_PER_YIELD = 10_000, 256
_STEP_BYTES = 8 * len(Step._fields)


class _Board:
    def __init__(self, b: Builder) -> None:
        self._b = b

    def _field(self, index: int) -> Any:
        return self._b.at(self._b.function.module.globals["board"], index, INT64)

    def __getitem__(self, index: int) -> Word:
        return self._b.word(self._b.load_atomic(self._field(index), "seq_cst", 8, typ=INT64))

    def __setitem__(self, index: int, value: Any) -> None:
        self.update("xchg", index, value)

    def update(self, operation: str, index: int, value: Any) -> Word:
        """Gives what was there before."""
        b = self._b
        return b.word(b.atomic_rmw(operation, self._field(index), b.word(value), "seq_cst"))


def define_driver(module: Any) -> Any:
    """Gives `run(steps, start, stop, bases, wants_help)`."""
    board = ir.GlobalVariable(module, ir.ArrayType(INT64, len(_FIELDS)), "board")
    board.initializer, board.align, board.linkage = board.value_type(None), 64, "internal"
    board.type = POINTER
    _define_clear(Builder(module, CLEAR, VOID, []))
    _define_serve(Builder(module, SERVE, VOID, []))
    return _define_run(Builder(module, RUN, VOID, [INT64] * 5))


def _define_clear(b: Builder) -> None:
    for field in _FIELDS:
        _Board(b)[field] = 0
    b.ret_void()


def _define_run(b: Builder) -> Any:
    steps, start, stop, bases, wants_help = map(b.word, b.function.args)
    board, is_owner = _Board(b), b.reserve(INT64)
    b.store(INT64(0), is_owner)
    with b.if_then(wants_help > 0):
        b.store(b.word(1) - board.update("xchg", _OWNED, 1), is_owner)
    owns = b.word(b.load(is_owner, typ=INT64)) > 0
    with b.counting(start, stop) as index:
        address = steps + index.value * _STEP_BYTES
        step = _read_step(b, address)
        with b.if_else(b.and_(owns, step.helpers > 0)) as (shared, alone):
            with shared:
                board[_STEP], board[_BASES], board[_SEATS], board[_NEXT_TASK] = address, bases, 1, 0
                board[_OPEN] = board.update("add", _NUMBER, 1) + 1
                _take_tasks(b, step, bases, b.word(0))
                board[_OPEN] = 0
                with b.counting(0, 1, carried=[b.word(0)]) as waiting:
                    waiting.next = b.choose(board[_INSIDE] > 0, 0, 1)
                    waiting.carried = [_pause(b, *waiting.carried)]
            with alone, b.counting(0, step.tasks) as task:
                _call(b, step, bases, task.value, b.word(0))
    with b.if_then(owns):
        board[_OWNED] = 0
    b.ret_void()
    return b.function


def _define_serve(b: Builder) -> None:
    board, last = _Board(b), b.reserve(INT64)
    b.store(INT64(0), last)

    def is_new(number: Word) -> Any:
        return b.and_(number > 0, number.differs(b.load(last, typ=INT64)))

    with b.counting(0, _ROUNDS_BEFORE_SLEEP, carried=[b.word(0)]) as idle:
        with b.if_then(is_new(board[_OPEN])):
            board.update("add", _INSIDE, 1)
            with b.if_then(is_new(number := board[_OPEN])):
                b.store(number, last)
                step, seat = _read_step(b, board[_STEP]), board.update("add", _SEATS, 1)
                with b.if_then(seat <= step.helpers):
                    _take_tasks(b, step, board[_BASES], seat)
            board.update("sub", _INSIDE, 1)
        idle.next = b.choose(board[_OWNED] > 0, 0, idle.value + 1)
        idle.carried = [_pause(b, *idle.carried)]
    b.ret_void()


def _read_step(b: Builder, address: Word) -> Any:
    return RecordReader(b, b.inttoptr(address, POINTER)).read(Step)


def _take_tasks(b: Builder, step: Any, bases: Word, seat: Word) -> None:
    with b.counting(_Board(b).update("add", _NEXT_TASK, 1), step.tasks) as task:
        _call(b, step, bases, task.value, seat)
        task.next = _Board(b).update("add", _NEXT_TASK, 1)


def _call(b: Builder, step: Any, bases: Word, task: Word, seat: Word) -> None:
    pointers = b.inttoptr(step.record, POINTER), b.inttoptr(bases, POINTER)
    b.call_at(step.kernel, VOID, *pointers, task, seat)


def _pause(b: Builder, rounds: Word) -> Word:
    """Now and then the core is offered to another thread, which may be the one waited for."""
    if b.function.module.triple.startswith("x86"):
        b.invoke("llvm.x86.sse2.pause", VOID)
    with b.if_then(((rounds + 1) % _ROUNDS_PER_YIELD).equals(0), likely=False):
        b.invoke(YIELD, INT32)
    return rounds + 1
