"""ONNX's sequences of tensors, and the loops that rules build.

A sequence whose length is known is just its tensors, each with a shape of its own. Any other is a
TensorList.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowexec.core.dtypes import DType
from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.facts import Facts
from flowexec.core.shapes import UNKNOWN, Shape, common_shape
from flowexec.formats.onnx.rules.operands import Size, cast
from flowexec.formats.onnx.rules.trip_counts import trip_count
from flowexec.graph.building import add_node, all_or_nothing, graph_for
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where
from flowexec.kernels.control.holding import here
from flowexec.kernels.control.loops import add_while

ANY_SHAPE = np.int32(-1)
# How often a loop's body is built in search of its shapes, before they are given up as unknown.
_SEARCHES = 8
_MOST_UNROLLED = 256


@dataclass(frozen=True)
class Tensors:
    """A sequence: its items, or the handle of a TensorList."""

    dtype: DType
    items: tuple[Tensor, ...] | Tensor

    def handle(self) -> Tensor:
        if isinstance(self.items, Tensor):
            return self.items
        handle = add_node("EmptyTensorList", ANY_SHAPE, -1, element_dtype=self.dtype)
        for item in self.items:
            handle = add_node("TensorListPushBack", handle, item)
        return handle

    def length(self) -> Size:
        if isinstance(self.items, Tensor):
            return cast(add_node("TensorListLength", self.items), "int64")
        return len(self.items)

    def at(self, position: Size) -> Tensor:
        """Return an item. A negative position counts from the end."""
        if isinstance(position, int) and not isinstance(self.items, Tensor):
            if not -len(self.items) <= position < len(self.items):
                raise InvalidArgumentError(
                    f"there is no item {position} in a sequence of {len(self.items)}"
                )
            return self.items[position]
        index = cast(self.from_front(position), "int32")
        return add_node(
            "TensorListGetItem", self.handle(), index, ANY_SHAPE, element_dtype=self.dtype
        )

    def from_front(self, position: Size) -> Size:
        if isinstance(position, int):
            return position if position >= 0 else position + self.length()
        return where(position < 0, position + self.length(), position)


def as_tensor(value: Any) -> Tensor:
    """Return what carries a value into or out of a subgraph."""
    if not isinstance(value, Tensor | Tensors):
        raise UnimplementedError("an empty optional cannot pass through a loop or a branch")
    return here(value.handle() if isinstance(value, Tensors) else value)


def like(original: Any, tensor: Tensor) -> Any:
    return Tensors(original.dtype, tensor) if isinstance(original, Tensors) else tensor


def free_name(wanted: str) -> str:
    return graph_for([])._names.free(current_scope.get().prefix + wanted)


# Given the iteration's number and the variables, it returns whether to go on, the variables' next
# values, and the tensors to collect.
Step = Callable[[Tensor, list[Any]], tuple[Tensor | None, list[Any], list[Tensor]]]


def loop(
    name: str,
    step: Step,
    initial: Sequence[Any],
    count: Size | None,
    condition: Tensor | None = None,
    seen: list[Shape] | None = None,
) -> tuple[list[Any], list[Collected]]:
    """Add a loop of at most `count` steps. Return its last variables, and what it collected.

    It takes no step unless `condition` holds. The variables' shapes are
    loosened until they hold. `seen` keeps them for the next time, so that nested loops do not take
    exponential time.
    """
    starts = [as_tensor(x) for x in initial]
    seen = [] if seen is None else seen
    for search in itertools.count(1):
        shapes = list(
            map(common_shape, (x.shape for x in starts), seen or [x.shape for x in starts])
        )
        body = Subgraph(graph_for([]), f"{name}/body/")
        with body.building():
            index = body.parameter(Facts(np.dtype("int64"), Shape([])), "index")
            going = body.parameter(Facts(np.dtype("bool"), Shape([])), "condition")
            variables = [
                body.parameter(Facts(x.dtype, shape))
                for x, shape in zip(starts, shapes, strict=True)
            ]
            goes_on, values, items = step(index, list(map(like, initial, variables)))
            if len(values) != len(starts):
                raise InvalidArgumentError(f"its body must give its {len(starts)} variables")
            body.outputs = [
                index + 1,
                going if goes_on is None else here(goes_on),
                *map(as_tensor, values),
            ]
        seen[:] = map(common_shape, shapes, (x.shape for x in body.outputs[2:]))
        if seen == shapes:
            break
        if search == _SEARCHES:
            seen[:] = [UNKNOWN] * len(starts)
    trips = trip_count(
        body, {index: 0, **dict(zip(variables, starts, strict=True))}, condition, goes_on, count
    )
    lists = [_collect(body, index, item, trips) for item in items]
    test = Subgraph(graph_for([]), f"{name}/cond/")
    with test.building():
        index, going, *_ = (test.parameter(x._facts) for x in body.inputs)
        if trips is not None:
            test.outputs = [index < trips]
        else:
            test.outputs = [going if count is None else going & (index < count)]
    first = [here(np.int64(0)), here(True if condition is None else condition)]
    with scope_with(prefix=""):
        results = add_while([*first, *starts, *lists], test, body, name).outputs[2:]
    collected = zip(items, results[len(starts) :], strict=False)
    return list(map(like, initial, results)), [Collected(x.dtype, x.shape, y) for x, y in collected]


def _collect(body: Subgraph, index: Tensor, item: Tensor, count: Size | None) -> Tensor:
    """Give `body` one more variable, a list that gains `item` in each step. Return its start."""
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
    """The tensors that each step of a loop gave."""

    dtype: DType
    shape: Shape
    handle: Tensor

    def stacked(self) -> Tensor:
        """After no step, only the shape that the node is told of says what to give."""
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


def tabulated(count: Size, item: Callable[[Size], Tensor], dtype: DType) -> Tensors:
    """Return the sequence of `item(i)` for each `i` up to `count`."""
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        return Tensors(dtype, tuple(map(item, range(count))))
    _, [collected] = loop(free_name("While"), lambda i, _: (None, [], [item(i)]), [], count)
    return Tensors(dtype, collected.handle)
