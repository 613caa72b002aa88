"""These rules build sequences and optionals.

Whether an optional holds a value is always known before the run, so it is just that value or None.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.bodies import Body
from flowexec.formats.onnx.rules.lists import ANY_SHAPE, TensorSequence
from flowexec.formats.onnx.rules.loops import loop, sequence_of
from flowexec.formats.onnx.rules.operands import (
    Size,
    axis_of,
    cast,
    elements,
    moved,
    select,
    size,
    sliced,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.formats.onnx.weights import read_dtype
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat, stack
from flowexec.kernels.builders import add_outputs
from flowexec.kernels.control.checks import assert_that


@rule("Optional", ignore="type")
def _optional(x: Any = None) -> list[Any]:
    return [x]


@rule("OptionalHasElement")
def _has_element(x: Any = None) -> Tensor:
    return cast(x is not None, "bool")


@rule("OptionalGetElement")
def _get_element(x: Any = None) -> list[Any]:
    if x is None:
        raise InvalidArgumentError("the optional is empty")
    return [x]


@rule("SequenceEmpty")
def _empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(read_dtype(dtype), ())


@rule("SequenceConstruct")
def _construct(*items: Tensor) -> TensorSequence:
    return TensorSequence(items[0].dtype, items)


@rule("SequenceLength")
def _length(sequence: TensorSequence) -> Tensor:
    return cast(sequence.length(), "int64")


@rule("SequenceAt")
def _at(sequence: TensorSequence, position: Tensor) -> Tensor:
    return sequence.at(elements(position)[0])


def _place(sequence: TensorSequence, position: Size, spare: int) -> Size:
    """Return `position` counted from the start, and check that it is below the length plus
    `spare`.
    """
    place, limit = sequence.from_front(position), sequence.length() + spare
    if isinstance(fits := (place >= 0) & (place < limit), Tensor):
        check = assert_that(fits, "the sequence has no position", position)
        with fits.graph.control_dependencies([check]):
            return add_node("Identity", cast(place, "int64"))
    if not fits:
        raise InvalidArgumentError(f"the sequence has no position {position}")
    return place


@rule("SequenceInsert")
def _insert(sequence: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    if isinstance(sequence.items, Tensor):
        longer = TensorSequence(x.dtype, add_node("TensorListPushBack", sequence.items, x))
    else:
        longer = TensorSequence(x.dtype, (*sequence.items, x))
    if position is None:
        return longer
    place, last = _place(sequence, elements(position)[0], 1), sequence.length()

    def item(index: Size) -> Tensor:
        old_index = select(index < place, index, index - 1)
        return longer.at(select(index == place, last, old_index))

    return sequence_of(last + 1, item, x.dtype)


@rule("SequenceErase")
def _erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    place = _place(sequence, -1 if position is None else elements(position)[0], 0)
    return sequence_of(
        sequence.length() - 1, lambda i: sequence.at(select(i < place, i, i + 1)), sequence.dtype
    )


@rule("SplitToSequence")
def _split(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> TensorSequence:
    axis = axis_of(x, axis)
    if split is None and not keepdims:
        return sequence_of(size(x, axis), lambda i: x[(*[slice(None)] * axis, i)], x.dtype)
    if split is None or split.shape.rank == 0:
        (step,) = [1] if split is None else elements(split)
        count = (size(x, axis) + step - 1) // step
        return sequence_of(
            count, lambda i: sliced(x, {axis: slice(i * step, (i + 1) * step)}), x.dtype
        )
    if isinstance(count := size(split, 0), int) and 0 < count <= 64:
        return TensorSequence(
            x.dtype, tuple(add_outputs("SplitV", x, split, axis, num_split=count))
        )
    parts = TensorSequence(
        x.dtype, add_node("TensorListSplit", moved(x, axis, 0), ANY_SHAPE, cast(split, "int64"))
    )
    return sequence_of(count, lambda i: moved(parts.at(i), 0, axis), x.dtype) if axis else parts


@rule("ConcatFromSequence")
def _join(sequence: TensorSequence, *, axis: int, new_axis: int) -> Tensor:
    if not isinstance(sequence.items, Tensor):
        return stack(sequence.items, axis) if new_axis else concat(sequence.items, axis)
    if new_axis:
        whole = add_node("TensorListStack", sequence.items, ANY_SHAPE, element_dtype=sequence.dtype)
        return moved(whole, 0, axis)
    if axis:
        given = sequence
        sequence = sequence_of(given.length(), lambda i: moved(given.at(i), axis, 0), given.dtype)
    operands = sequence.handle(), ANY_SHAPE, np.zeros(0, np.int64)
    return moved(add_node("TensorListConcatV2", *operands, element_dtype=sequence.dtype), 0, axis)


@rule("SequenceMap")
def _map(first: TensorSequence, *others: Any, body: Body, site: Site) -> list[TensorSequence]:
    def results(index: Size) -> list[Tensor]:
        return site.build(
            body, [x.at(index) if isinstance(x, TensorSequence) else x for x in (first, *others)]
        )

    if isinstance(count := first.length(), int) and count:
        rows = list(map(results, range(count)))
        return [TensorSequence(column[0].dtype, column) for column in zip(*rows, strict=True)]
    _, collected = loop(site.name, lambda index, _: (None, [], results(index)), [], count)
    return [TensorSequence(x.dtype, x.handle) for x in collected]
