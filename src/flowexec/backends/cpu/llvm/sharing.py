"""Generate the thread pool that shares the tasks of a launch between threads.

One call at a time owns the pool, and any other runs alone. The owner opens a launch by giving it a
new number, takes tasks like any helper, closes the launch, and waits until no helper is inside. A
helper counts itself as inside before it reads the launch, so the launch cannot change under it. The
owner thus waits only for tasks that have begun, and never for a helper to arrive.

Each thread has a *worker* number, and starts on that worker's share of the tasks before it steals
from the others. From launch to launch it therefore meets the same part of an array, which its cache
still holds.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from flowexec.backends.cpu.llvm.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Word,
    with_opaque_type,
)
from flowexec.backends.cpu.llvm.jit import YIELD
from flowexec.backends.cpu.llvm.reader import RecordReader
from flowexec.backends.cpu.records import MAX_THREADS, Launch

_FIELDS = _OWNED, _NUMBER, _OPEN, _LAUNCH, _INSIDE = range(5)
# After the fields comes each worker's next task, in cache lines of its own.
_WORDS_PER_WORKER = 16
# A round of spinning takes some tens of nanoseconds.
_ROUNDS_BEFORE_SLEEP, _ROUNDS_PER_YIELD = 10_000, 256


class _PoolState:
    """Atomic access to the words of the global variable that the pool's threads share."""

    def __init__(self, b: Builder) -> None:
        self._b = b

    def _field(self, index: Word | int) -> Any:
        return self._b.at(self._b.function.module.globals["pool_state"], index, INT64)

    def __getitem__(self, index: Word | int) -> Word:
        return self._b.word(self._b.load_atomic(self._field(index), "seq_cst", 8, typ=INT64))

    def __setitem__(self, index: Word | int, value: Any) -> None:
        self.update("xchg", index, value)

    def update(self, operation: str, index: Word | int, value: Any) -> Word:
        """Change a field atomically, and return what was there before."""
        b = self._b
        return b.word(b.atomic_rmw(operation, self._field(index), b.word(value), "seq_cst"))


def define_helpers(module: Any) -> None:
    """Define the pool's state, `reset_pool()` for a forked child, and `serve(worker)`."""
    state = ir.GlobalVariable(module, ir.ArrayType(INT64, _next_task(MAX_THREADS)), "pool_state")
    state.initializer, state.align, state.linkage = state.value_type(None), 64, "internal"
    with_opaque_type(state)
    b = Builder(module, "reset_pool", VOID, [])
    for field in _FIELDS:
        _PoolState(b)[field] = 0
    b.ret_void()
    _define_serve(Builder(module, "serve", VOID, [INT64]))


def acquire_pool(b: Builder, wants_help: Any) -> Any:
    """Try to take the pool if the call `wants_help`, and return whether the call now owns it."""
    b.store(INT64(0), is_owner := b.stack_alloc(INT64))
    with b.if_then(wants_help):
        b.store(b.word(1) - _PoolState(b).update("xchg", _OWNED, 1), is_owner)
    return b.word(b.load(is_owner, typ=INT64)) > 0


def release_pool(b: Builder, owns: Any) -> None:
    with b.if_then(owns):
        _PoolState(b)[_OWNED] = 0


def run_launch(b: Builder, address: Word, owns: Any) -> None:
    """Run all the tasks of the `Launch` at `address`."""
    state, (launch, record) = _PoolState(b), _read_launch(b, address)
    with b.if_else(b.and_(owns, launch.helpers > 0)) as (shared, alone):
        with shared:
            state[_LAUNCH] = b.ptrtoint(address, INT64)
            with b.for_range(0, launch.helpers + 1) as worker:
                state[_next_task(worker.value)] = _first_task(launch, worker.value)
            state[_OPEN] = state.update("add", _NUMBER, 1) + 1
            _take_tasks(b, launch, record, b.word(0))
            state[_OPEN] = 0
            with b.for_range(0, 1, carried=[b.word(0)]) as waiting:
                waiting.next = b.choose(state[_INSIDE] > 0, 0, 1)
                waiting.carried = [_pause(b, *waiting.carried)]
        with alone, b.for_range(0, launch.tasks) as task:
            b.call_at(launch.kernel, VOID, record, task.value, b.word(0))


def _define_serve(b: Builder) -> None:
    """Define a helper's loop, which joins each new launch and returns once the pool stays idle."""
    state, last, worker = _PoolState(b), b.stack_alloc(INT64), b.word(b.function.args[0])
    b.store(INT64(0), last)

    def is_new(number: Word) -> Any:
        return b.and_(number > 0, number.differs(b.load(last, typ=INT64)))

    with b.for_range(0, _ROUNDS_BEFORE_SLEEP, carried=[b.word(0)]) as idle:
        with b.if_then(is_new(state[_OPEN])):
            state.update("add", _INSIDE, 1)
            with b.if_then(is_new(number := state[_OPEN])):
                b.store(number, last)
                launch, record = _read_launch(b, b.inttoptr(state[_LAUNCH], POINTER))
                with b.if_then(worker <= launch.helpers):
                    _take_tasks(b, launch, record, worker)
            state.update("sub", _INSIDE, 1)
        idle.next = b.choose(state[_OWNED] > 0, 0, idle.value + 1)
        idle.carried = [_pause(b, *idle.carried)]
    b.ret_void()


def _read_launch(b: Builder, address: Any) -> tuple[Any, Word]:
    """Return a `Launch`, and the address of its kernel's record."""
    reader = RecordReader(b, address)
    return reader.read(Launch), reader.position


def _next_task(worker: Any) -> Any:
    """Return the index of the state's word that holds the next task of a worker's share."""
    return (worker + 1) * _WORDS_PER_WORKER


def _first_task(launch: Any, worker: Word) -> Word:
    first: Word = launch.tasks * worker // (launch.helpers + 1)
    return first


def _take_tasks(b: Builder, launch: Any, record: Word, worker: Word) -> None:
    """Run the tasks that are left in this worker's share, and then those in each other share."""
    state, workers = _PoolState(b), launch.helpers + 1
    with b.for_range(worker, worker + workers) as turn:
        share = b.choose(turn.value < workers, turn.value, turn.value - workers)
        counter, stop = _next_task(share), _first_task(launch, share + 1)
        with b.for_range(state.update("add", counter, 1), stop) as task:
            b.call_at(launch.kernel, VOID, record, task.value, worker)
            task.next = state.update("add", counter, 1)


def _pause(b: Builder, rounds: Word) -> Word:
    """Spin for one round, and now and then yield the core, which the awaited thread may need."""
    if b.function.module.triple.startswith("x86"):
        b.invoke("llvm.x86.sse2.pause", VOID)
    with b.if_then(((rounds + 1) % _ROUNDS_PER_YIELD).equals(0), likely=False):
        b.invoke(YIELD, INT32)
    return rounds + 1
