"""The language in which a built-in op that is not elementwise describes its native form.

A rule runs once for each set of real shapes, and writes steps on a `Tape`. It works on *ghosts*:
arrays with a real shape and real strides, but no data. It may slice, transpose and broadcast them,
and must never read them. Constants, and the inputs in `host_memory`, are real arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from flowexec.core.dtypes import Array, DType

# "fmax" passes over a NaN and starts from the lowest finite value. "weigh" is a weighted sum.
# "last" takes the last cell as it is, where even a sum of one term would turn -0.0 into 0.0.
Pooling: TypeAlias = Literal["sum", "mean", "max", "min", "fmax", "weigh", "last"]


class Unsuited(Exception):
    """For these shapes, the node is better left to its plain kernel."""


class Finish(NamedTuple):
    """What follows a sum: each of `operations` in turn, and then `clip(x, low, high)`.

    An operation adds or multiplies by a number, or by one for each column. Each rounds its result,
    as its plain kernel does. Merging two could cancel or overflow where they do not.
    """

    operations: tuple[tuple[Literal["+", "*"], Any], ...] = ()
    low: float = -math.inf
    high: float = math.inf


# Given a node's attrs and the values of its inputs, with None for the one that is not constant.
FinishRule: TypeAlias = Callable[..., Finish | None]


class Tape(Protocol):
    """Each method may raise `Unsuited`. A `finish` is known by its id, so must be the site's."""

    def empty(self, shape: Sequence[int], dtype: DType) -> Array: ...

    def constant(self, array: Array) -> Array:
        """`array`, which the rule has made itself, and may now use."""

    def copy(self, target: Array, source: Array) -> None:
        """`target[...] = source`"""

    def dense(self, x: Array) -> Array:
        """`x` if it is contiguous, and otherwise a copy."""

    def multiply(self, a: Array, b: Array, finish: Finish, depth: int = 1) -> Array:
        """`a @ b`. If `b` is one matrix, the last `depth` axes of `a` may stand for its rows."""

    def pool(
        self, how: Pooling, x: Array, depth: int, finish: Finish, weights: Array | None = None
    ) -> Array:
        """Reduce the `depth` axes before the last. `weights` has those axes, and the last."""


class Site(NamedTuple):
    """One node at real shapes, which its shape function has accepted. No tensor is empty."""

    tape: Tape
    attrs: Mapping[str, Any]
    shape: tuple[int, ...]  # of its output
    finish: Finish  # what the nodes after it have left to it


class Lowering(NamedTuple):
    """`rule(site, *inputs)` gives the output. With no rule, the kernel itself is run on ghosts."""

    rule: Callable[..., Array] | None = None
    # Its arithmetic, which takes floats only. With none, it only moves data.
    uses: Literal["multiply"] | Pooling | None = None
    # Whether the rule applies `site.finish`, along the output's last axis.
    finishes: bool = False


# For an op whose kernel never reads its data: it gives views, or reports shapes.
BLIND = Lowering()
