"""Random numbers on a cluster, where no two workers may repeat each other's.

A seeded op's numbers depend on the step, and not on the worker. For each random node, the caller
numbers the steps that may run it; that is the step's *turn*. Each draw has a stream of its own,
keyed by the turn and by how many draws the node has made in the step. So a sequence of steps is
repeatable wherever each one runs, and a step that is run again draws the same numbers.

A generator that users' code refers to travels as a pickle, and is reseeded on arrival.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.random import BitGenerator, SeedSequence

from flowexec.scheduler.calls.call import Call
from flowexec.scheduler.policies.sharing import SharedStep

# NumPy's Generator and RandomState keep their state in a BitGenerator.
GENERATORS = BitGenerator, random.Random


class Turns:
    """Numbers the steps of a session, for each of its random nodes. It is the caller's."""

    def __init__(self) -> None:
        self._counts: dict[str, Iterator[int]] = {}

    def take(self, nodes: Sequence[str]) -> dict[str, int]:
        """Return a new step's turn at each of the nodes, by name."""
        return {name: next(self._counts.setdefault(name, itertools.count())) for name in nodes}


class Draws:
    """Numbers the draws of one step, for each of its random nodes. It is a worker's."""

    def __init__(self, turns: Mapping[str, int]) -> None:
        self.turns = turns
        self.counts = {name: itertools.count() for name in turns}


def random_stream(call: Call) -> tuple[int, ...]:
    """Return a key that no other draw of the call's node has, on any worker."""
    served, name = list(_draws_of(call.step)), call.node_name
    if not served:  # Every step has left the batch, so no one will see its numbers.
        return ()
    return *(draws.turns[name] for draws in served), next(served[0].counts[name])


def _draws_of(step: Any) -> Iterator[Draws]:
    """Yield the draws of the step itself, or those of each step that a batch serves."""
    if isinstance(step, SharedStep):
        for request in list(step.callers):
            yield from _draws_of(request.step)
    else:
        yield step.draws


def reseed(generator: BitGenerator | random.Random, replica_number: int) -> None:
    """Move one replica's copy of a generator to a stream that no other replica's copy has."""
    if isinstance(generator, random.Random):
        generator.seed(generator.getrandbits(256) << 64 | replica_number)
    else:
        seeds = SeedSequence(generator.random_raw(8).tolist(), spawn_key=[replica_number])
        # In place, as a Generator points into it. Its `spawn` then uses the new seeds too.
        type(generator).__init__(generator, seeds)
