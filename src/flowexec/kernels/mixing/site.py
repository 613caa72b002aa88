"""Show one node to a rule, and provide the check that most rules end in, `Site.follow`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape, normalize_axis
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_COUNT,
    BY_POSITION,
    Counted,
    Items,
    Mixes,
    Rows,
    Shared,
    Value,
    untraceable,
)

# For each axis of an input, a map has the output axis that it becomes, or None if the op works
# along that axis.
AxisMap: TypeAlias = Sequence[int | None]
Rule: TypeAlias = Callable[["Site"], Sequence[Value]]


class NeedsRank(Exception):
    """A rule needs the rank of `tensor`, so the analysis must start again for each possible one."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


@dataclass
class Site:
    """A node, the descriptions of its inputs, and the outputs that its shape function infers.

    `new_size` returns a new size that is unknown, but the same for any batch. A rule adds to
    `assumed` each size that is a whole number only if the rows stay apart. The shape of one of the
    body's results must then confirm it.
    """

    node: Node
    inputs: Sequence[Value]
    outputs: Sequence[Facts]
    new_size: Callable[[], Symbolic]
    assumed: dict[Dim, Node]

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node._attrs.get(name, default)

    def dims(self, index: int) -> tuple[Dim, ...]:
        """Return the dimensions of an input, whose rank must be known."""
        value = self.inputs[index]
        if value.shape.dims is not None:
            return value.shape.dims
        if isinstance(value, Rows) and value.rank_of is not None:
            raise NeedsRank(value.rank_of)
        name = self.node.inputs[index].node.name
        raise Mixes(untraceable(f"the rank of {name!r} is unknown; give it a shape"))

    def rank(self, index: int) -> int:
        return len(self.dims(index))

    def elements(self, index: int) -> list[Dim]:
        """Return the elements of a small input that holds sizes or axes, as dimensions."""
        value = self.inputs[index]
        if isinstance(value, Rows):
            raise Mixes(ACROSS_ROWS)
        if not isinstance(value, Shared | Counted) or value.value is None:
            raise self._unknown(index)
        return list(value.value.ravel().tolist())

    def ints(self, index: int) -> list[int]:
        """Return the elements of an input that must be known before the run."""
        elements = self.elements(index)
        if len(known := [x for x in elements if isinstance(x, int)]) < len(elements):
            raise self._unknown(index)
        return known

    def axes(self, index: int, rank: int) -> list[int]:
        """Return an input that holds axes, counted from the front."""
        return [normalize_axis(axis, rank) for axis in self.ints(index)]

    def _unknown(self, index: int) -> Mixes:
        name = self.node.inputs[index].node.name
        return Mixes(untraceable(f"the value of {name!r} is not fixed"))

    def context(self) -> InferenceContext:
        """Return the context that the op's own shape function and value function take."""
        node = self.node
        return InferenceContext(
            node.name, facts_of(node, self.inputs), node._attrs, len(node.outputs)
        )

    def follow(self, maps: Mapping[int, AxisMap], shapes: Collection[int] = ()) -> list[Rows]:
        """Describe the outputs of an op that moves the axes of its inputs as `maps` says.

        An input with no map is read whole, so it must have no rows. `shapes` lists the inputs that
        may hold the number of rows, because the rule has checked how the op uses them.
        """
        batched: list[tuple[Rows, int | None]] = []
        for index, value in enumerate(self.inputs):
            if isinstance(value, Counted) and index not in shapes:
                raise Mixes(BY_COUNT)
            if isinstance(value, Items):
                raise Mixes(untraceable("it takes a list for a tensor"))
            if isinstance(value, Rows):
                batched.append((value, maps[index][value.axis] if index in maps else None))
        if not batched:
            raise Mixes(BY_COUNT)
        rows, axis = min(batched, key=lambda pair: pair[0].interchangeable)
        if axis is None or any(x != axis or not y.is_laid_out_like(rows) for y, x in batched):
            raise Mixes(ACROSS_ROWS)
        for index, axis_map in maps.items():
            self._require_broadcast(index, [i for i, to in enumerate(axis_map) if to == axis])
        rows = dataclasses.replace(rows, axis=axis)
        return [placed(rows, output.shape) for output in self.outputs]

    def _require_broadcast(self, index: int, axes: Sequence[int]) -> None:
        """Refuse an input that varies along `axes`, which line up with the batch axis."""
        value = self.inputs[index]
        for axis in axes:
            if not (isinstance(value, Rows) and value.axis == axis) and value.shape[axis] != 1:
                name = self.node.inputs[index].node.name
                raise Mixes(f"axis {axis} of {name!r} lines up with the rows, so {BY_POSITION}")


def placed(rows: Rows, shape: Shape) -> Rows:
    """Describe a tensor of `shape` that has the same batch axis and layout as `rows`."""
    if shape.dims is None or rows.axis >= len(shape.dims):
        raise Mixes(untraceable("the rank of its result is unknown"))
    dims = [*shape.dims[: rows.axis], rows.length, *shape.dims[rows.axis + 1 :]]
    return dataclasses.replace(rows, shape=Shape(dims), rank_of=None)


def facts_of(node: Node, inputs: Sequence[Value]) -> list[Facts]:
    """Convert the descriptions of a node's inputs to the facts that its shape function takes."""
    return [
        Facts(tensor.dtype, x.shape, x.value if isinstance(x, Shared | Counted) else None)
        for tensor, x in zip(node.inputs, inputs, strict=True)
    ]
