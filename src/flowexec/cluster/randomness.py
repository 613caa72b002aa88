"""Random numbers on a cluster, where no two workers may repeat each other's.

A seeded op's numbers depend on the step, and not on the worker. For each random node, the caller
numbers the steps that may run it; that is the step's *turn*. Each draw has a stream of its own,
keyed by the turn and by how many draws the node has made in the step. So a sequence of steps is
repeatable wherever each one runs, and a step that is run again draws the same numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence


class StepNumbers:
    """Numbers the steps of a session, for each of its random nodes. It is the caller's."""

    def __init__(self) -> None:
        self._counts: dict[str, Iterator[int]] = {}

    def take(self, nodes: Sequence[str]) -> dict[str, int]:
        """Return a new step's turn at each of the nodes, by name."""
        return {name: next(self._counts.setdefault(name, itertools.count())) for name in nodes}


class Draws:
    """Numbers the draws of one step, for each of its random nodes. It is a worker's."""

    def __init__(self, step_numbers: Mapping[str, int]) -> None:
        self.step_numbers = step_numbers
        self.counts = {name: itertools.count() for name in step_numbers}


def random_stream(node_name: str, served: Sequence[Draws]) -> tuple[int, ...]:
    """Return a key that no other draw of the node has. A draw in a batch serves several steps."""
    return *(draws.step_numbers[node_name] for draws in served), next(served[0].counts[node_name])
