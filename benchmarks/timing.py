"""Timing several contenders in one run, so that their ratios mean something."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 25
SECONDS_PER_TURN = 0.1
# Long enough for the spinning threads of the library that ran last to go to sleep.
PAUSE_SECONDS = 0.25

# Runs the work that many times, and gives the seconds it took.
Timer = Callable[[int], float]


def repeated(work: Callable[[], object]) -> Timer:
    def timer(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return time.perf_counter() - start

    return timer


def median_seconds(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """The median time of one call of each contender, over rounds in which they take turns."""
    counts = {}
    for name, timer in timers.items():
        count = 1
        timer(1)
        while timer(count) < SECONDS_PER_TURN / 2:
            count *= 2
        counts[name] = count
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            gc.collect()
            time.sleep(PAUSE_SECONDS)
            samples[name].append(timer(counts[name]) / counts[name])
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
