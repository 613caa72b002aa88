"""Sharing the tasks of a launch between threads.

One call at a time owns the *board*; any other runs alone. The owner opens a launch by giving it a
new number, takes its tasks like any helper, closes it, and waits until no helper is inside. A
helper goes inside before it looks at the launch, so the launch cannot change under it. The owner
thus waits only for tasks that have begun, never for a helper to come.

Each thread has a *seat*, and starts on that seat's share of the tasks before it helps with the
others. So from launch to launch it meets the same part of an array, which its cache still holds.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import INT32, INT64, POINTER, VOID, Builder, Word
from flowexec.backends.cpu.llvm.jit import YIELD
from flowexec.backends.cpu.llvm.reader import RecordReader
from flowexec.backends.cpu.records import MAX_THREADS, Launch

_FIELDS = _OWNED, _NUMBER, _OPEN, _LAUNCH, _INSIDE = range(5)
# After the fields, each seat has the next task of its share, in cache lines of its own.
_WORDS_PER_SEAT = 16
# In rounds of some tens of nanoseconds.
_ROUNDS_BEFORE_SLEEP, _ROUNDS_PER_YIELD = 10_000, 256


class _Board:
    def __init__(self, b: Builder) -> None:
        self._b = b

    def _field(self, index: Word | int) -> Any:
        return self._b.at(self._b.function.module.globals["board"], index, INT64)

    def __getitem__(self, index: Word | int) -> Word:
        return self._b.word(self._b.load_atomic(self._field(index), "seq_cst", 8, typ=INT64))

    def __setitem__(self, index: Word | int, value: Any) -> None:
        self.update("xchg", index, value)

    def update(self, operation: str, index: Word | int, value: Any) -> Word:
        """Change a field atomically, and return what was there before."""
        b = self._b
        return b.word(b.atomic_rmw(operation, self._field(index), b.word(value), "seq_cst"))


def define_helpers(module: Any) -> None:
    """Define the board, `clear_board()` for a forked child, and a helper's `serve(seat)`."""
    board = ir.GlobalVariable(module, ir.ArrayType(INT64, _next_task(MAX_THREADS)), "board")
    board.initializer, board.align, board.linkage = board.value_type(None), 64, "internal"
    board.type = POINTER
    b = Builder(module, "clear_board", VOID, [])
    for field in _FIELDS:
        _Board(b)[field] = 0
    b.ret_void()
    _define_serve(Builder(module, "serve", VOID, [INT64]))


def claim_board(b: Builder, wants_help: Any) -> Any:
    """Return whether this call now owns the board."""
    b.store(INT64(0), is_owner := b.reserve(INT64))
    with b.if_then(wants_help):
        b.store(b.word(1) - _Board(b).update("xchg", _OWNED, 1), is_owner)
    return b.word(b.load(is_owner, typ=INT64)) > 0


def release_board(b: Builder, owns: Any) -> None:
    with b.if_then(owns):
        _Board(b)[_OWNED] = 0


def run_launch(b: Builder, address: Word, owns: Any) -> None:
    """Run all the tasks of the `Launch` at `address`."""
    board, (launch, record) = _Board(b), _read_launch(b, address)
    with b.if_else(b.and_(owns, launch.helpers > 0)) as (shared, alone):
        with shared:
            board[_LAUNCH] = b.ptrtoint(address, INT64)
            with b.counting(0, launch.helpers + 1) as seat:
                board[_next_task(seat.value)] = _first_task(launch, seat.value)
            board[_OPEN] = board.update("add", _NUMBER, 1) + 1
            _take_tasks(b, launch, record, b.word(0))
            board[_OPEN] = 0
            with b.counting(0, 1, carried=[b.word(0)]) as waiting:
                waiting.next = b.choose(board[_INSIDE] > 0, 0, 1)
                waiting.carried = [_pause(b, *waiting.carried)]
        with alone, b.counting(0, launch.tasks) as task:
            b.call_at(launch.kernel, VOID, record, task.value, b.word(0))


def _define_serve(b: Builder) -> None:
    board, last, seat = _Board(b), b.reserve(INT64), b.word(b.function.args[0])
    b.store(INT64(0), last)

    def is_new(number: Word) -> Any:
        return b.and_(number > 0, number.differs(b.load(last, typ=INT64)))

    with b.counting(0, _ROUNDS_BEFORE_SLEEP, carried=[b.word(0)]) as idle:
        with b.if_then(is_new(board[_OPEN])):
            board.update("add", _INSIDE, 1)
            with b.if_then(is_new(number := board[_OPEN])):
                b.store(number, last)
                launch, record = _read_launch(b, b.inttoptr(board[_LAUNCH], POINTER))
                with b.if_then(seat <= launch.helpers):
                    _take_tasks(b, launch, record, seat)
            board.update("sub", _INSIDE, 1)
        idle.next = b.choose(board[_OWNED] > 0, 0, idle.value + 1)
        idle.carried = [_pause(b, *idle.carried)]
    b.ret_void()


def _read_launch(b: Builder, address: Any) -> tuple[Any, Word]:
    """Return a `Launch`, and the address of its kernel's record."""
    reader = RecordReader(b, address)
    return reader.read(Launch), reader.position


def _next_task(seat: Any) -> Any:
    return (seat + 1) * _WORDS_PER_SEAT


def _first_task(launch: Any, seat: Word) -> Word:
    first: Word = launch.tasks * seat // (launch.helpers + 1)
    return first


def _take_tasks(b: Builder, launch: Any, record: Word, seat: Word) -> None:
    board, seats = _Board(b), launch.helpers + 1
    with b.counting(seat, seat + seats) as turn:
        share = b.choose(turn.value < seats, turn.value, turn.value - seats)
        counter, stop = _next_task(share), _first_task(launch, share + 1)
        with b.counting(board.update("add", counter, 1), stop) as task:
            b.call_at(launch.kernel, VOID, record, task.value, seat)
            task.next = board.update("add", counter, 1)


def _pause(b: Builder, rounds: Word) -> Word:
    """Now and then the core is offered to another thread, which may be the one waited for."""
    if b.function.module.triple.startswith("x86"):
        b.invoke("llvm.x86.sse2.pause", VOID)
    with b.if_then(((rounds + 1) % _ROUNDS_PER_YIELD).equals(0), likely=False):
        b.invoke(YIELD, INT32)
    return rounds + 1
