"""Estimate how long the batches of one kind take, from those that have run."""

from __future__ import annotations

import math

# Each new batch multiplies the weight of the earlier ones by this.
_DECAY = 0.97
# A batch that is this many times quicker than expected shows that the history no longer holds.
_RESET_FACTOR = 3
# With less history, or with sizes that vary less, a slope would be mostly noise.
_LEAST_WEIGHT, _LEAST_VARIATION = 7.0, 0.01
# Padding that costs less than this is not worth another call.
_NEGLIGIBLE_SECONDS = 0.002


class Durations:
    """A least-squares fit of `seconds = overhead + slope * size`, which favours recent batches.

    With too little evidence it underestimates, so that no request is shed on a guess. The batcher's
    lock guards it.
    """

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._weight = self._sizes = self._seconds = self._squares = self._products = 0.0
        self._squared_seconds = self._useful = self._busy = 0.0
        self._overhead = self._overhead_error = self._slope = 0.0
        self._has_slope = False

    def note(self, size: int, seconds: float) -> None:
        """Record the time of a batch."""
        if _RESET_FACTOR * seconds < self.expected(size):
            self._forget()
        self._weight = weight = _DECAY * self._weight + 1
        self._sizes = _DECAY * self._sizes + size
        self._seconds = _DECAY * self._seconds + seconds
        self._squares = _DECAY * self._squares + size * size
        self._products = _DECAY * self._products + size * seconds
        self._squared_seconds = _DECAY * self._squared_seconds + seconds * seconds
        mean_size, mean_seconds = self._sizes / weight, self._seconds / weight
        variance = self._squares / weight - mean_size**2
        self._has_slope = weight >= _LEAST_WEIGHT and variance > _LEAST_VARIATION * mean_size**2
        if self._has_slope:
            slope = (self._products / weight - mean_size * mean_seconds) / variance
            self._slope = min(max(slope, 0.0), mean_seconds / mean_size)
            self._overhead = mean_seconds - self._slope * mean_size
            noise = max(self._squared_seconds / weight - mean_seconds**2 - slope**2 * variance, 0.0)
            self._overhead_error = math.sqrt(noise * self._squares / variance) / weight

    def note_throughput(self, useful: int, seconds: float) -> None:
        """Record that the node processed a size of `useful`, without padding, in `seconds`.

        Call this only for a batch that had a full queue to choose from. A smaller batch may take
        just as long, and would make the node seem slower than it is.
        """
        self._useful = _DECAY * self._useful + useful
        self._busy = _DECAY * self._busy + seconds

    def expected(self, size: int) -> float:
        """Return the seconds that a batch of this size should take."""
        if self._has_slope:
            return self._overhead + self._slope * size
        return self._seconds * min(size / self._sizes, 1 / self._weight) if self._sizes else 0.0

    def time_to_clear(self, useful: int) -> float:
        """Return the seconds that this much waiting work should take, at the recent rate."""
        return useful * self._busy / self._useful if self._useful else 0.0

    def padding_worth_a_call(self) -> float:
        """Return the size of the padding that costs as much time as one more call."""
        if not (self._has_slope and self._slope):
            return math.inf
        # Noise that passed for overhead would make batches larger, and so hide the truth further.
        sure_overhead = self._overhead - 2 * self._overhead_error
        return max(sure_overhead, _NEGLIGIBLE_SECONDS) / self._slope
