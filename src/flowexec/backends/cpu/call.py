"""Run a program: allocate its memory, and serve its requests whenever it stops."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowexec.backends.cpu import machine, records, threads
from flowexec.backends.cpu.arenas import Arenas, aligned_bytes, data_of, shared_arena
from flowexec.backends.cpu.assembler import Allocate, Grow, OutputPlace, Program, Report
from flowexec.backends.cpu.kernels import runtime
from flowexec.backends.cpu.machine import Status
from flowexec.backends.tracing import Tracer
from flowexec.compiler.backend import no_quick_call
from flowexec.core.ops.watching import Watch
from flowexec.core.system.cpython import has_gil
from flowexec.core.types.dtypes import Array, DType

# A short call keeps its frame on the stack.
_MOST_WORDS_ON_THE_STACK = 4096
_RANK, _AXES = map(records.Output._fields.index, ("rank", "axes"))
_SIZES = len(records.Output._fields)


class CpuCall:
    """The `Code` of one segment. Nothing but the arena outlives a call, so calls may overlap.

    `dtypes` has the dtype of each input whose data is read, and None for the others. `keep_alive`
    holds every object that the program points to.
    """

    listing = ""

    def __init__(
        self, program: Program, dtypes: Sequence[DType | None], arenas: Arenas, keep_alive: object
    ) -> None:
        self._program, self._dtypes, self._arenas, self._keep_alive = (
            program,
            dtypes,
            arenas,
            keep_alive,
        )
        self._runtime = runtime()
        self.quick: Callable[..., Sequence[Array] | None] = no_quick_call
        frame = program.frame
        may_be_short = frame[machine.TIME] < machine.WORTH_RELEASING_THE_GIL
        if may_be_short and has_gil() and len(frame) <= _MOST_WORDS_ON_THE_STACK:
            frame[machine.ARENA] = id(shared_arena())
            self.quick = self._runtime.entry(np.frombuffer(frame, np.int64), (program, keep_alive))

    def warm_up(self) -> None:
        # A symbolic count is not known yet, and reads as 0.
        threads.wake_helpers(self._program.frame[machine.HELPERS])

    def nanoseconds(self, inputs: Sequence[Array]) -> int | None:
        if not (time := self._program.frame[machine.TIME]):  # A symbolic time reads as 0.
            is_ready = all(map(_is_ready, inputs, self._dtypes))
            frame = self._begin(array("q", map(id, inputs))) if is_ready else None
            time = frame[machine.TIME] if frame else machine.UNKNOWN_TIME
        return time if time < machine.UNKNOWN_TIME else None

    def run(
        self, inputs: Sequence[Array], failures: Sequence[object], watch: Watch | None
    ) -> list[Array] | None:
        # Copying an odd layout, rather than running unfused, gives every layout the same bits.
        inputs = [
            x if _is_ready(x, dtype) else _prepared(x, dtype)
            for x, dtype in zip(inputs, self._dtypes, strict=True)
        ]
        if (frame := self._begin(arguments := array("q", map(id, inputs)))) is None:
            return None
        try:
            arena = self._arenas.take(frame[machine.ARENA_BYTES])
            outputs = [_allocate(frame, x) if x.is_fixed else None for x in self._program.outputs]
            frame[machine.ARENA], frame[machine.IS_TRACED] = id(arena), watch is not None
            is_done = self._finish(frame, outputs, failures, watch)
        except (MemoryError, ValueError):  # The NumPy kernels will report which node is too large.
            return None
        del arguments  # The program reads it until here.
        self._arenas.give_back(arena)
        return outputs if is_done else None  # type: ignore[return-value]

    def _begin(self, arguments: array[int]) -> array[int] | None:
        """Run the prologue on a new frame and return the frame, or None if it declines the call."""
        frame = self._program.frame[:]
        frame[machine.ARGUMENTS] = arguments.buffer_info()[0]
        status = self._runtime.execute_with_gil(frame.buffer_info()[0])
        return frame if status == Status.READY else None

    def _finish(
        self,
        frame: array[int],
        outputs: list[Array | None],
        failures: Sequence[object],
        watch: Watch | None,
    ) -> bool:
        """Run the rest of the program, and return whether it reached its end."""
        is_long = frame[machine.TIME] >= machine.WORTH_RELEASING_THE_GIL
        blocks: dict[int, Array] = {}
        tracer = None if watch is None else Tracer(watch)
        while not failures:
            if is_long:
                status = threads.execute_with_helpers(frame)
            else:
                status = self._runtime.execute_with_gil(frame.buffer_info()[0])
            if status < 0:
                if status == Status.PAUSED:
                    continue
                return bool(status == Status.DONE)
            match self._program.requests[status]:
                case Grow(address, capacity, nbytes):
                    block = aligned_bytes(max(frame[nbytes], 2 * frame[capacity]))
                    ctypes.memmove(data_of(block), frame[address], frame[capacity])
                    blocks[address] = block
                    frame[address], frame[capacity] = data_of(block), len(block)
                case Allocate(index):
                    outputs[index] = _allocate(frame, self._program.outputs[index])
                case Report(marks) if tracer:
                    for mark in marks:
                        tracer.report(mark, [_shape(frame, *x) for x in mark.shapes])
        return False


def _is_ready(x: Array, dtype: DType | None) -> bool:
    """Return whether the program can read `x` as it is, with no copy."""
    if type(x) is not np.ndarray:
        return False
    return dtype is None or (x.flags.c_contiguous and x.flags.aligned and x.dtype == dtype)


def _prepared(x: Array, dtype: DType | None) -> Array:
    return np.asarray(x) if dtype is None else np.array(x, dtype, order="C")


def _allocate(frame: array[int], place: OutputPlace) -> Array:
    """Allocate an output with the shape in its record, and store the array's address there."""
    end = place.record + _SIZES + frame[place.record + _AXES]
    result = np.empty(frame[end - frame[place.record + _RANK] : end].tolist(), place.dtype)
    frame[place.record] = id(result)
    return result


def _shape(frame: array[int], sizes: Sequence[Any], rank: Any) -> list[int]:
    """Return the shape in a mark's registers, without the axes that pad it."""
    return [frame[register] for register in sizes[len(sizes) - frame[rank] :]]
