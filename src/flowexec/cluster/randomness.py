"""Keep the workers of a cluster from repeating each other's random numbers.

A seeded op's numbers depend on the step, and not on the worker. For each random node, the caller
numbers the steps that may run it. Each draw has a stream of its own, keyed by the step's number and
by how many draws the node has already made in that step. A sequence of steps is therefore
repeatable wherever each one runs, and a step that is run again draws the same numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence


class StepNumbers:
    """The caller's count of a session's steps, for each of its random nodes."""

    def __init__(self) -> None:
        self._counts: dict[str, Iterator[int]] = {}

    def take(self, nodes: Sequence[str]) -> dict[str, int]:
        """Return a new step's number at each of the nodes, by name. Any thread may call this."""
        return {name: next(self._counts.setdefault(name, itertools.count())) for name in nodes}


class Draws:
    """A worker's count of the draws in one step, for each of its random nodes."""

    def __init__(self, step_numbers: Mapping[str, int]) -> None:
        self.step_numbers = step_numbers
        self.counts = {name: itertools.count() for name in step_numbers}


def random_stream(node_name: str, served: Sequence[Draws]) -> tuple[int, ...]:
    """Return a key that no other draw of the node has. A batched draw serves several steps."""
    return *(draws.step_numbers[node_name] for draws in served), next(served[0].counts[node_name])
