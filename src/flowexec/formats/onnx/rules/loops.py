"""Build the loops that rules need, and collect a tensor from each of their iterations."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import DType
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import UNKNOWN, Shape, common_shape
from flowexec.formats.onnx.rules.lists import ANY_SHAPE, TensorSequence, as_tensor, like
from flowexec.formats.onnx.rules.operands import Size, cast
from flowexec.formats.onnx.rules.trip_counts import trip_count
from flowexec.graph.building import add_node, all_or_nothing, current_graph
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control.loops import add_while
from flowexec.kernels.control.subgraph_ops import in_current_graph

# A loop's body is rebuilt this many times to find its shape invariants. After that, its variables
# get unknown shapes.
_MAX_SHAPE_PASSES = 8
_MOST_UNROLLED = 256


def free_name(wanted: str) -> str:
    """Return an unused node name under the current prefix."""
    return current_graph()._names.free(current_scope.get().prefix + wanted)


# This builds a loop's body, given the iteration's number and the variables. It returns the
# condition to continue or None, the variables' next values, and the tensors to collect.
IterationBuilder = Callable[[Tensor, list[Any]], tuple[Tensor | None, list[Any], list[Tensor]]]


def loop(
    name: str,
    step: IterationBuilder,
    initial: Sequence[Any],
    count: Size | None,
    condition: Tensor | None = None,
    seen: list[Shape] | None = None,
) -> tuple[list[Any], list[Collected]]:
    """Add a loop of at most `count` iterations, and return its final variables and what it
    collected.

    There is no iteration unless `condition` holds. The body is built repeatedly, relaxing the
    variables' shapes until it preserves them. `seen` keeps those shapes for the next time that this
    loop is built, so that nested loops do not take exponential time.
    """
    starts = [as_tensor(x) for x in initial]
    seen = [] if seen is None else seen
    for search in itertools.count(1):
        shapes = [x.shape for x in starts]
        if seen:
            shapes = list(map(common_shape, shapes, seen))
        body = Subgraph(current_graph(), f"{name}/body/")
        with body.building():
            index = body.parameter(Facts(np.dtype("int64"), Shape([])), "index")
            going = body.parameter(Facts(np.dtype("bool"), Shape([])), "condition")
            variables = [
                body.parameter(Facts(x.dtype, shape))
                for x, shape in zip(starts, shapes, strict=True)
            ]
            keep_going, values, items = step(index, list(map(like, initial, variables)))
            if len(values) != len(starts):
                raise InvalidArgumentError(f"its body must give its {len(starts)} variables")
            condition_value = going if keep_going is None else in_current_graph(keep_going)
            body.outputs = [index + 1, condition_value, *map(as_tensor, values)]
        seen[:] = map(common_shape, shapes, (x.shape for x in body.outputs[2:]))
        if seen == shapes:
            break
        if search == _MAX_SHAPE_PASSES:
            seen[:] = [UNKNOWN] * len(starts)
    first_values = {index: 0, **dict(zip(variables, starts, strict=True))}
    trips = trip_count(body, first_values, condition, keep_going, count)
    lists = [_collect(body, index, item, trips) for item in items]
    test = _test(name, body, count, trips)
    first = [
        in_current_graph(np.int64(0)),
        in_current_graph(True if condition is None else condition),
    ]
    with scope_with(prefix=""):
        results = add_while([*first, *starts, *lists], test, body, name).outputs[2:]
    collected = zip(items, results[len(starts) :], strict=False)
    return list(map(like, initial, results)), [Collected(x.dtype, x.shape, y) for x, y in collected]


def _test(name: str, body: Subgraph, most: Size | None, trips: Size | None) -> Subgraph:
    """Return the subgraph that decides whether to run another iteration."""
    test = Subgraph(current_graph(), f"{name}/cond/")
    with test.building():
        index, going, *_ = (test.parameter(x._facts) for x in body.inputs)
        if trips is not None:
            test.outputs = [index < trips]
        else:
            test.outputs = [going if most is None else going & (index < most)]
    return test


def _collect(body: Subgraph, index: Tensor, item: Tensor, count: Size | None) -> Tensor:
    """Add a loop variable to `body`, a list that gains `item` in each iteration. Return its first
    value.
    """
    with body.building():
        handle = body.parameter(Facts(np.dtype(object), Shape([])), "list")
        if count is None:
            body.outputs.append(add_node("TensorListPushBack", handle, item))
        else:
            body.outputs.append(add_node("TensorListSetItem", handle, cast(index, "int32"), item))
    if count is None:
        return add_node("EmptyTensorList", ANY_SHAPE, -1, element_dtype=item.dtype)
    return add_node("TensorListReserve", ANY_SHAPE, cast(count, "int32"), element_dtype=item.dtype)


@dataclass(frozen=True)
class Collected:
    """A TensorList with one tensor from each iteration of a loop, and the type of those tensors."""

    dtype: DType
    shape: Shape
    handle: Tensor

    def stacked(self) -> Tensor:
        """Stack the tensors along a new first axis.

        With no iteration, the result's shape can come only from the item shape that the node is
        given. So it is given the symbolic sizes too, if those can be computed outside the loop.
        """
        if self.shape.dims is None:
            return self._stacked(ANY_SHAPE)
        with (
            contextlib.suppress(InvalidArgumentError),
            all_or_nothing("TensorListStack", None, self.handle),
        ):
            return self._stacked([-1 if size is None else size for size in self.shape])
        return self._stacked([-1 if size is None else size for size in self.shape.as_list()])

    def _stacked(self, shape: Any) -> Tensor:
        return add_node("TensorListStack", self.handle, shape, element_dtype=self.dtype)


def sequence_of(count: Size, item: Callable[[Size], Tensor], dtype: DType) -> TensorSequence:
    """Return the sequence of `item(i)` for each `i` below `count`, unrolled if it is short and
    constant.
    """
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        return TensorSequence(dtype, tuple(map(item, range(count))))
    _, [collected] = loop(free_name("While"), lambda i, _: (None, [], [item(i)]), [], count)
    return TensorSequence(dtype, collected.handle)
