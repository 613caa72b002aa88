"""Define MapRows, which runs a subgraph on each row of its inputs, several rows at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.ops.control import Body, Schedule, SubgraphRuns
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.core.types.sizes import Sizes
from flowexec.devices.arrays import stack_later
from flowexec.graph.building import all_or_nothing
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.control.rows import (
    OfSeveral,
    RowsKernel,
    build_body,
    define_op,
    input_sizes,
    row_count,
    row_shapes,
)
from flowexec.kernels.control.subgraph_ops import Results


class _MapRows(RowsKernel):
    repeats = True

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        self._body: Subgraph = attrs["body"]
        self._mapped, self._limit = len(attrs["Trows"]), attrs["limit"]
        self._bodies_need_sizes = bodies_need_sizes
        self._stated = row_shapes(self._body)
        # With no rows, a name that is not the size of an input's axis must come from the step.
        axes = input_sizes(self._body)
        self._reads_step = any(d.named(x) not in axes for row in self._stated for x in row.names)
        self.needs_sizes = bodies_need_sizes or self._reads_step

    def run(self, bodies: Mapping[str, Body], inputs: list[Array], sizes: Sizes) -> list[Array]:
        rows = [bodies["body"](*job) for job in self._jobs(inputs, sizes)]
        return _stacked(rows) if rows else self._empty_results(inputs, sizes)

    def schedule(self, inputs: list[Array], sizes: Sizes) -> Schedule:
        rows = yield SubgraphRuns("body", self._jobs(inputs, sizes), self._limit)
        return _stacked(rows) if rows else self._empty_results(inputs, sizes)

    def _jobs(self, inputs: list[Array], sizes: Sizes) -> Iterator[tuple[list[Array], Sizes]]:
        """Return the inputs and the sizes for each row's run of the body."""
        mapped, captured = inputs[: self._mapped], inputs[self._mapped :]
        count = row_count([Shape(x.shape) for x in mapped])
        assert isinstance(count, int)
        return (
            (
                [*(x[row, ...] for x in mapped), *captured],
                sizes.copy() if self._bodies_need_sizes else sizes,
            )
            for row in range(count)
        )

    def _empty_results(self, inputs: list[Array], step_sizes: Sizes) -> list[Array]:
        """Return the results for inputs with no rows, in the shapes that inference gives a row."""
        shapes = [x.shape[index < self._mapped :] for index, x in enumerate(inputs)]
        sizes = step_sizes.copy() if self._reads_step else Sizes()
        for shape, parameter in zip(shapes, self._body.inputs, strict=True):
            sizes.check(shape, parameter.shape)
        known = [x._facts for x in self._body.outputs]
        with contextlib.suppress(OpError):  # Nothing ran, so nothing has failed.
            rows = [Facts(x.dtype, Shape(x.shape[1:])) for x in inputs[: self._mapped]]
            known = self._body.outputs_given([*rows, *map(Facts.of, inputs[self._mapped :])])
        results = []
        for stated, x in zip(self._stated, known, strict=True):
            rank = (stated or x.shape).rank or 0
            found = x.shape if x.shape.rank == rank else UNKNOWN
            row = [_empty_size(stated[axis], found[axis], sizes) for axis in range(rank)]
            results.append(np.empty([0, *row], x.dtype))
        return results


def _empty_size(stated: d.Dim, found: d.Dim, sizes: Sizes) -> int:
    """Return the size of an axis of a result with no rows.

    The node's shape has `stated` for it, and inference on the real inputs gave `found`.
    """
    if stated is None:
        return max(sizes.resolve(found) or 0, 0)
    size = sizes.resolve(stated)
    if size is None:
        size = sizes.resolve(found)
    if size is None or size < 0:
        why = "has no value" if size is None else f"is {size}"
        raise InvalidArgumentError(
            f"there are no rows, and the size {stated} that a row's result would have {why}"
        )
    return size


def _stacked(rows: list[list[Array]]) -> list[Array]:
    columns = list(zip(*rows, strict=True))
    for column in columns:
        if odd := next((i for i, x in enumerate(column) if x.shape != column[0].shape), 0):
            raise InvalidArgumentError(
                f"the results cannot be stacked: row 0 gives shape {list(column[0].shape)},"
                f" but row {odd} gives {list(column[odd].shape)}"
            )
    return list(map(stack_later, columns))


define_op("MapRows", _MapRows, "limit: int >= 1 = 8", one_at_a_time=True)


def add_map(
    mapped: Sequence[Tensor], whole: Sequence[Tensor], body: Subgraph, limit: int, name: str | None
) -> Node:
    """Finish a body that takes a row of each of `mapped` and then `whole`, and add its node."""
    body.finish(captured := all_captures(body))
    attrs = {"body": body, "limit": limit, "Tout": [x.dtype for x in body.outputs]}
    return subgraph_ops.add_subgraph_node("MapRows", [mapped, [*whole, *captured]], attrs, name)


@overload
def map_fn(
    fn: Callable[[Tensor], Results], xs: TensorLike, limit: int = 8, *, name: str | None = None
) -> Results: ...


@overload
def map_fn(
    fn: OfSeveral[Results],
    xs: Sequence[TensorLike],
    limit: int = 8,
    *,
    name: str | None = None,
) -> Results: ...


def map_fn(fn: Callable[..., Any], xs: Any, limit: int = 8, *, name: str | None = None) -> Any:
    """Apply `fn` to each row of `xs`, up to `limit` rows at once, and stack the results in order.

    `fn` is called once, now, to build its nodes. If `xs` is a tuple, or a list with tensors in it,
    `fn` gets a row of each as separate arguments. It returns tensors, alone or in lists, tuples and
    dicts. Where it returns a node, the result has the new MapRows node, to fetch or to depend on.
    """
    is_several = isinstance(xs, tuple) or (
        isinstance(xs, list) and any(isinstance(x, Tensor) for x in xs)
    )
    with all_or_nothing("MapRows", name, xs):
        subgraph_ops.require_callable(fn=fn)
        mapped = subgraph_ops.arguments(xs, is_several, "xs")
        row_count([x.shape for x in mapped])
        (body,) = subgraph_ops.new_subgraphs("MapRows", name, "body")
        with body.building():
            rows = [body.parameter(Facts(x.dtype, x.shape[1:]), "row") for x in mapped]
            results = build_body(body, fn, rows)
        return results(add_map(mapped, [], body, limit, name))
