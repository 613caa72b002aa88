"""This module defines how a control-flow node runs the subgraphs that it holds as attrs."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.core.types.sizes import Sizes

# A subgraph of built-in ops, as a generated function. It empties the list of arguments that it is
# given, and raises an error once the step has stopped.
Body: TypeAlias = Callable[[list[Array], Sizes], list[Array]]


class SubgraphRuns(NamedTuple):
    """A request that the scheduler run the subgraph in the attr `attr` once for each of `jobs`."""

    attr: str
    jobs: Iterable[tuple[list[Array], Sizes]]
    limit: int = 1  # This is the most jobs that may run at once.


# A schedule yields each request, is sent its results in the order of the jobs, and returns the
# node's outputs.
Schedule: TypeAlias = Generator[SubgraphRuns, list[list[Array]], list[Array]]


class ControlKernel:
    """The kernel of an op that runs subgraphs. Each node of each plan gets its own instance.

    A subclass implements the op twice, and the two methods must agree. If the subgraphs hold only
    built-in ops, the node is a line of a region, which calls `run`. Otherwise the node is a unit by
    itself, and the step's scheduler runs the subgraphs as `schedule` directs.
    """

    # Whether the op may run a subgraph more than once. If so, shapes do not tell how long it takes.
    # Each run also needs its own copy of the step's sizes, because a name inside the subgraph may
    # stand for another size in each run.
    repeats: ClassVar[bool]
    # Whether `run` and `schedule` need the step's `Sizes`.
    needs_sizes = False
    # Whether policies apply to the runs of the subgraph. If so, the session makes those runs, and
    # neither `run` nor `schedule` is called.
    has_policies = False

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        raise NotImplementedError

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        """Map each parameter that always gets a node's input unchanged to that input's index."""
        raise NotImplementedError

    def run(self, bodies: Mapping[str, Body], inputs: list[Array], sizes: Sizes) -> list[Array]:
        """Compute the node's outputs by calling `bodies`, which has each subgraph by attr."""
        raise NotImplementedError

    def schedule(self, inputs: list[Array], sizes: Sizes) -> Schedule:
        """Yield the runs of subgraphs that the node needs, and then return its outputs."""
        raise NotImplementedError
