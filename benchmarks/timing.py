"""Timing several contenders in one run, so that their ratios mean something."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

ROUNDS = 11
SECONDS_PER_TURN = 0.1
# Long enough for the spinning threads of the library that ran last to go to sleep.
PAUSE_SECONDS = 0.2

# Runs the work that many times, and gives the seconds it took.
Timer = Callable[[int], float]


def repeated(work: Callable[[], object]) -> Timer:
    def timer(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return time.perf_counter() - start

    return timer


def median_seconds(timers: Sequence[Timer], rounds: int = ROUNDS) -> dict[Timer, float]:
    """The median time of one call of each contender, over rounds in which they take turns."""
    counts = {}
    for timer in timers:
        counts[timer] = 1
        time.sleep(PAUSE_SECONDS)
        timer(1)
        while timer(counts[timer]) < SECONDS_PER_TURN / 2:
            counts[timer] *= 2
    # Or each collection would walk through all of TensorFlow, whoever caused it.
    gc.collect()
    gc.freeze()
    samples: dict[Timer, list[float]] = {timer: [] for timer in timers}
    for _ in range(rounds):
        for timer, count in counts.items():
            gc.collect()
            time.sleep(PAUSE_SECONDS)
            samples[timer].append(timer(count) / count)
    gc.unfreeze()
    return {timer: statistics.median(seconds) for timer, seconds in samples.items()}


def seconds_to(work: Callable[[], object]) -> float:
    return repeated(work)(1)


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Give flowexec a new cache folder, in this process and in those that it starts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FLOWEXEC_CACHE_DIR=folder),
    ):
        yield


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """For work that must find nothing imported, compiled or allocated."""
    with empty_cache(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
