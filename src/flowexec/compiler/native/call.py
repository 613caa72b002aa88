"""Running a segment: the choice of how, made from shapes alone, and the checks before it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from flowexec.compiler.cost import costs_at_least
from flowexec.compiler.native import team
from flowexec.compiler.native.arena import aligned_bytes
from flowexec.compiler.native.backend import compiled, driver, is_available
from flowexec.compiler.native.ghosts import data_of
from flowexec.compiler.native.records import Call, Expected
from flowexec.compiler.native.specialising import MAX_KNOWN, Lasting, Specialised, specialise
from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.statements import Segment, Statement, instructions_of
from flowexec.core.arrays import QUIET
from flowexec.core.cpython import has_gil
from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError
from flowexec.core.facts import Facts
from flowexec.core.memo import Memo
from flowexec.core.shapes import Shape
from flowexec.core.templates import template
from flowexec.core.watching import Watch

# In nanoseconds. Below this, keeping the GIL is cheaper than handing it over.
_WORTH_RELEASING_THE_GIL = 60_000
# Calls that keep the GIL cannot overlap, so they share one arena, which then stays in the cache.
_SHARED_ARENA_BYTES = 2**20
_MOST_ARRAYS_ON_THE_STACK = 1024

_Outputs = Sequence[Array]
_Entry = Callable[..., _Outputs | None]


class Generated(Protocol):
    """Statements as Python."""

    fn: Callable[..., Any]

    @property
    def watched_fn(self) -> Callable[..., Any]: ...


class _Native(NamedTuple):
    specialised: Specialised
    entry: _Entry | None


def _decline(*inputs: Array) -> None:
    return None


class NativeCall:
    """Generated code calls `call.repeat(*inputs) or call.run(failures, inputs)`.

    `repeat` is native code that knows the last small shapes seen, and gives None for any others.
    """

    def __init__(
        self,
        segment: Segment,
        generate: Callable[[list[Value], list[Statement], list[Value]], Generated],
    ) -> None:
        self.repeat: _Entry = _decline
        self._segment = segment
        self._generate = generate
        self._dtypes = [x.tensor.dtype for x in segment.inputs]
        self._pinned = [i for i, x in enumerate(segment.inputs) if x in segment.pinned]
        self._ways: Memo[_Native | Generated] = Memo()
        self._fallbacks: Memo[Generated] = Memo()
        if not segment.least_work:
            self._prepare()

    @functools.cached_property
    def _lasting(self) -> Lasting:
        return Lasting(self._segment)

    def _prepare(self) -> None:
        """Do now all that does not depend on a step."""
        segment = self._segment
        compiled("copy")
        for kernel in segment.kernels:
            compiled(kernel)
        shapes = [x.tensor.shape for x in segment.inputs]
        if not self._pinned and all(shape.is_static for shape in shapes):
            with contextlib.suppress(ValueError):  # No array can be that large.
                self._way(list(map(template, map(tuple, shapes), self._dtypes)))  # type: ignore[arg-type]

    def warm_up(self, inputs: list[Array]) -> Generated | None:
        """Prepare for inputs like these, of which only the pinned ones are read.

        Return the code that will run instead, if the segment cannot run natively as a whole.
        """
        way = self._way(inputs)
        if not isinstance(way, _Native):
            return way
        if way.entry is None:
            driver()
            team.summon(way.specialised.linked.helpers)
        return None

    def run(self, failures: Sequence[object], inputs: list[Array]) -> _Outputs:
        way = self._way(inputs)
        if not isinstance(way, _Native):
            return _unless_stopped(way.fn(inputs, None, failures))
        if way.entry is not None:
            self.repeat = way.entry
            if outputs := way.entry(*inputs) or way.entry(*self._dense(inputs)):
                return outputs
        return self._run(way.specialised, failures, inputs, way.specialised.linked.stops)

    def run_watched(
        self, watch: Watch, failures: Sequence[object], inputs: list[Array]
    ) -> _Outputs:
        way = self._way(inputs)
        if not isinstance(way, _Native):
            return _unless_stopped(way.watched_fn(inputs, None, failures, watch))

        def stops(specialised: Specialised) -> Iterator[int]:
            for piece, (stop, *ends) in zip(self._segment.pieces, specialised.pieces, strict=True):
                read, made = ([template(x, np.dtype(bool)) for x in shapes] for shapes in ends)
                begun = watch.begin([x.node for x in instructions_of(piece)], read)
                yield stop
                watch.end(begun, made)

        return self._run(way.specialised, failures, inputs, stops(way.specialised))

    def _way(self, inputs: list[Array]) -> _Native | Generated:
        key: list[Hashable] = [x.shape for x in inputs]
        for index in self._pinned:
            if inputs[index].size <= MAX_KNOWN:
                key.append(inputs[index].tobytes())
        return self._ways.get(whole := tuple(key)) or self._ways.keep(whole, self._choose(inputs))

    def _choose(self, inputs: list[Array]) -> _Native | Generated:
        segment = self._segment
        if segment.least_work and not (self._is_large(inputs) and is_available()):
            return self._fallback(frozenset(segment.instructions))
        if too_long := {segment.inputs[i] for i in self._pinned if inputs[i].size > MAX_KNOWN}:
            readers = [x for x in segment.instructions if not too_long.isdisjoint(x.inputs)]
            return self._fallback(frozenset(readers))
        specialised = QUIET.copy().run(specialise, segment, self._lasting, inputs)
        if not isinstance(specialised, Specialised):
            return self._fallback(specialised)
        is_quick = (
            specialised.linked.time < _WORTH_RELEASING_THE_GIL
            and has_gil()
            and specialised.linked.arena_bytes <= _SHARED_ARENA_BYTES
            and len(specialised.inputs) + len(specialised.outputs) <= _MOST_ARRAYS_ON_THE_STACK
        )
        return _Native(specialised, _entry(specialised, self._pinned) if is_quick else None)

    def _is_large(self, inputs: list[Array]) -> bool:
        segment = self._segment
        facts = {
            value: Facts.of(x) if value in segment.pinned else Facts(x.dtype, Shape(x.shape))
            for value, x in zip(segment.inputs, inputs, strict=True)
        }
        return costs_at_least(segment.least_work, segment.instructions, facts)

    def _fallback(self, unsuited: frozenset[Instruction]) -> Generated:
        segment = self._segment
        return self._fallbacks.get(unsuited) or self._fallbacks.keep(
            unsuited, self._generate(segment.inputs, segment.without(unsuited), segment.outputs)
        )

    def _dense(self, inputs: list[Array]) -> list[Array]:
        # Copying an odd layout, rather than running unfused, gives every layout the same bits.
        return [
            x
            if x.flags.c_contiguous and x.flags.aligned and x.dtype == t
            else np.array(x, t, order="C")
            for x, t in zip(inputs, self._dtypes, strict=True)
        ]

    def _run(
        self,
        specialised: Specialised,
        failures: Sequence[object],
        inputs: list[Array],
        stops: Sequence[int] | Iterator[int],
    ) -> _Outputs:
        linked, arenas, run = specialised.linked, self._segment.arenas, driver().run
        outputs = [np.empty(x.shape, x.dtype) for x in specialised.outputs]
        arena = arenas.take(linked.arena_bytes)
        arrays, start = (arena, *self._dense(inputs), *outputs), 0
        bases = np.array([0, *map(data_of, arrays)], np.int64)
        for stop in stops:
            if failures:
                raise _stopped()
            team.summon(linked.helpers)
            run(linked.steps, start, stop, data_of(bases), linked.helpers)
            start = stop
        arenas.give_back(arena)
        return outputs


@functools.cache
def _shared_arena() -> Array:
    return aligned_bytes(_SHARED_ARENA_BYTES)


def _entry(specialised: Specialised, pinned: list[int]) -> _Entry:
    linked, arena = specialised.linked, _shared_arena()
    words = [
        *Call(
            linked.steps,
            linked.stops[-1],
            data_of(arena),
            len(specialised.inputs),
            len(specialised.outputs),
        )
    ]
    for index, x in enumerate(specialised.inputs):
        words += Expected(id(x), x.nbytes if index in pinned else 0)
    return driver().entry(
        np.array([*words, *map(id, specialised.outputs)], np.int64), (specialised, arena)
    )


def _unless_stopped(outputs: _Outputs | None) -> _Outputs:
    if outputs is None:
        raise _stopped()
    return outputs


def _stopped() -> CancelledError:
    return CancelledError("the step has stopped")
