"""MapRows: a subgraph on each row, several at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core import dims as d
from flowexec.core.control import Body, ControlKernel, Runs, Schedule
from flowexec.core.dtypes import Array
from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.inference import Facts, InferenceContext
from flowexec.core.shapes import Shape
from flowexec.core.sizes import Sizes
from flowexec.core.structure import flatten
from flowexec.graph.building import all_or_nothing
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control import holding
from flowexec.kernels.control.holding import here


class _MapRows(ControlKernel):
    repeats = True

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        self._body: Subgraph = attrs["body"]
        self._mapped, self._limit = len(attrs["Trows"]), attrs["limit"]
        self.needs_sizes = bodies_need_sizes

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        return {index: index for index in range(len(attrs["Trows"]), len(attrs["body"].inputs))}

    def run(self, bodies: Mapping[str, Body], inputs: list[Array], sizes: Sizes) -> list[Array]:
        return self._stacked([bodies["body"](*job) for job in self._jobs(inputs, sizes)], inputs)

    def schedule(self, inputs: list[Array], sizes: Sizes) -> Schedule:
        return self._stacked((yield Runs("body", self._jobs(inputs, sizes), self._limit)), inputs)

    def _jobs(self, inputs: list[Array], sizes: Sizes) -> Iterator[tuple[list[Array], Sizes]]:
        mapped, captured = inputs[: self._mapped], inputs[self._mapped :]
        count = _row_count([Shape(x.shape) for x in mapped])
        assert isinstance(count, int)
        return (
            (
                [*(x[row, ...] for x in mapped), *captured],
                sizes.copy() if self.needs_sizes else sizes,
            )
            for row in range(count)
        )

    def _stacked(self, rows: list[list[Array]], inputs: list[Array]) -> list[Array]:
        if not rows:
            return self._empty_results(inputs)
        columns = list(zip(*rows, strict=True))
        for column in columns:
            if odd := next((i for i, x in enumerate(column) if x.shape != column[0].shape), 0):
                raise InvalidArgumentError(
                    f"the results cannot be stacked: row 0 gives shape {list(column[0].shape)},"
                    f" but row {odd} gives {list(column[odd].shape)}"
                )
        return [np.stack(column) for column in columns]

    def _empty_results(self, inputs: list[Array]) -> list[Array]:
        """With no row to go by, inference says what shape one would have. Unknown sizes are 0."""
        shapes = [x.shape[index < self._mapped :] for index, x in enumerate(inputs)]
        known, sizes = [x._facts for x in self._body.outputs], Sizes()
        for shape, parameter in zip(shapes, self._body.inputs, strict=True):
            sizes.check(shape, parameter.shape)
        with contextlib.suppress(OpError):  # Nothing ran, so nothing has failed.
            rows = [Facts(x.dtype, Shape(x.shape[1:])) for x in inputs[: self._mapped]]
            known = self._body.outputs_given([*rows, *map(Facts.of, inputs[self._mapped :])])
        return [
            np.empty([0, *(sizes.resolve(dim) or 0 for dim in shape.dims or ())], dtype)
            for dtype, shape, _ in known
        ]


def _row_count(shapes: Sequence[Shape]) -> d.Dim:
    count: d.Dim = None
    for shape in shapes:
        if shape.rank == 0:
            raise InvalidArgumentError("a scalar has no rows to map over")
        if d.provably_differ(count, shape[0]):
            raise InvalidArgumentError(f"one tensor has {count} rows, but another has {shape[0]}")
        count = d.most_precise(count, shape[0])
    return count


def _map_shape(c: InferenceContext) -> None:
    dtypes, body = c.get_attr("Trows"), c.get_attr("body")
    holding.check_signature(c, "body", dtypes + c.get_attr("Tcaptured"), c.get_attr("Tout"))
    holding.note_values_relied_on(c, "body", _MapRows.passed_on(c._attrs))
    count = _row_count([c.input(index) for index in range(len(dtypes))])
    # A name that comes from within the body holds for one row only.
    lasting = {name for x in body.inputs for name in x.shape.names}
    for index, result in enumerate(body.outputs):
        if result.shape.dims is not None:
            passing = dict.fromkeys(result.shape.names - lasting)
            c.set_output(index, [count, *(d.substitute(dim, passing) for dim in result.shape)])


holding.control_op(
    "MapRows",
    inputs=["rows: Trows", "captured: Tcaptured"],
    outputs=["output: Tout"],
    attrs=[
        "Trows: list(type) >= 1",
        "Tcaptured: list(type)",
        "Tout: list(type)",
        "body: func",
        "limit: int >= 1 = 8",
    ],
    shape_fn=_map_shape,
    kernel=_MapRows,
)


def map_fn(fn: Callable[..., Any], xs: Any, limit: int = 8, *, name: str | None = None) -> Any:
    """What `fn` builds for each row of `xs`, stacked in order. Up to `limit` rows run at once.

    `fn` is called once, now. If `xs` is a tuple, or a list with tensors in it, `fn` gets a row of
    each as separate arguments. It returns tensors, alone or in lists, tuples and dicts. Where it
    returns a node, the result is the new node, to fetch or to depend on.
    """
    is_several = isinstance(xs, tuple) or (
        isinstance(xs, list) and any(isinstance(x, Tensor) for x in xs)
    )
    with all_or_nothing("MapRows", name, xs):
        holding.require_callable(fn=fn)
        mapped = list(map(here, xs if is_several else [xs]))
        _row_count([x.shape for x in mapped])
        (body,) = holding.new_subgraphs("MapRows", name, "body")
        leaves: list[Any] = []
        with body.building():
            rows = [body.parameter(Facts(x.dtype, x.shape[1:]), "row") for x in mapped]
            rebuild = flatten(fn(*rows), leaves)
            body.outputs = [here(leaf) for leaf in leaves if not isinstance(leaf, Node)]
            body.targets = [x for x in leaves if isinstance(x, Node) and body._wait_for(x)]
        body.finish(captured := all_captures(body))
        attrs = {"body": body, "limit": limit, "Tout": [x.dtype for x in body.outputs]}
        node = holding.add_holder("MapRows", [mapped, captured], attrs, name)
        outputs = iter(node.outputs)
        return rebuild(node if isinstance(leaf, Node) else next(outputs) for leaf in leaves)
