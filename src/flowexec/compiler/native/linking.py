"""Turning a recording into the words that native code runs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flowexec.compiler.native.arena import lay_out
from flowexec.compiler.native.backend import compiled
from flowexec.compiler.native.ghosts import data_of
from flowexec.compiler.native.recording import Recording
from flowexec.compiler.native.records import ABSOLUTE, ARENA, Step
from flowexec.core.dtypes import Array

# In nanoseconds. Between such stretches a call looks for a failure of its step, or a Ctrl-C.
_LONGEST_STRETCH = 20e6


class Linked(NamedTuple):
    steps: int  # their address
    stops: list[int]  # where each stretch of steps ends
    arena_bytes: int
    helpers: int
    time: float
    keeps: list[Array]  # all that the steps point into


def link(tape: Recording) -> Linked:
    temporary = [buffer for buffer in tape.buffers if buffer.base is None]
    arena_bytes = lay_out(temporary)
    for buffer in temporary:
        buffer.base = ARENA
    words: list[int] = []
    starts, stops, time = [], [], 0.0
    for index, step in enumerate(tape.steps):
        starts.append(len(words))
        for word in step.words:
            if isinstance(word, int):
                words.append(word)
            elif word.base is None:
                words += ABSOLUTE, word.offset
            else:
                words += word.base.base, word.base.offset + word.offset
        if time + step.time > _LONGEST_STRETCH and index:
            stops.append(index)
            time = 0
        time += step.time
    records = np.array(words, np.int64)
    first = data_of(records)
    steps = np.array(
        [
            Step(compiled(x.kernel).address, first + records.itemsize * start, x.tasks, x.helpers)
            for x, start in zip(tape.steps, starts, strict=True)
        ],
        np.int64,
    )
    return Linked(
        steps=data_of(steps),
        stops=[*stops, len(tape.steps)],
        arena_bytes=arena_bytes,
        helpers=max((step.helpers for step in tape.steps), default=0),
        time=sum(step.time for step in tape.steps),
        keeps=[steps, records, *tape.ghosts.constants()],
    )
