"""The protocol through which a node runs the subgraphs that it holds as attrs."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.core.types.sizes import Sizes

# A subgraph of built-in ops, compiled. It empties the list that it is given, and raises once the
# step has stopped.
Body: TypeAlias = Callable[[list[Array], Sizes], list[Array]]


class Runs(NamedTuple):
    """Asks the scheduler to run the subgraph in `attr` on each list of arguments."""

    attr: str
    jobs: Iterable[tuple[list[Array], Sizes]]
    limit: int = 1  # how many at once


# It is sent the results of each `Runs`, in the order of the jobs, and returns the node's outputs.
Schedule: TypeAlias = Generator[Runs, list[list[Array]], list[Array]]


class ControlKernel:
    """One is made for each node of each plan. It has two forms, which must agree.

    If the subgraphs hold only built-in ops, the node is a line of a region, which calls `run`. If
    not, it is a unit, whose `schedule` has the step's own scheduler run them.
    """

    # Whether it runs a subgraph more than once. Then no shape tells how long it takes, and each run
    # needs its own copy of the step's sizes, as the names within may change from run to run.
    repeats: ClassVar[bool]
    # Whether it uses the sizes itself.
    needs_sizes = False
    # Whether policies stand between the node and its subgraph. Then it has neither form: the
    # session makes those runs.
    has_policies = False

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        raise NotImplementedError

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        """The parameters that always get one of the node's inputs as it is, with its index."""
        raise NotImplementedError

    def run(self, bodies: Mapping[str, Body], inputs: list[Array], sizes: Sizes) -> list[Array]:
        raise NotImplementedError

    def schedule(self, inputs: list[Array], sizes: Sizes) -> Schedule:
        raise NotImplementedError
