"""What a shape function sees, and what it can say."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.errors import OutOfRangeError
from flowexec.core.ops.attrs import get_attr
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import MAX_FOLLOWED, Facts, ListFacts
from flowexec.core.types.shapes import UNKNOWN, Shape, ShapeLike, as_shape


class InferenceContext:
    """Handed to a shape function. An output that it leaves unset has an unknown shape."""

    __slots__ = ("_attrs", "_inputs", "_lists", "_node_name", "_outputs", "_values_asked")

    def __init__(
        self, node_name: str, inputs: Sequence[Facts], attrs: Mapping[str, Any], num_outputs: int
    ) -> None:
        self._node_name = node_name
        self._inputs = inputs
        self._attrs = attrs
        self._outputs = [UNKNOWN] * num_outputs
        self._values_asked: list[int] = []
        self._lists: dict[int, ListFacts | None] = {}  # for the outputs that are TensorLists

    @property
    def num_inputs(self) -> int:
        """The number of inputs, with lists flattened."""
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        """The number of outputs, with lists flattened."""
        return len(self._outputs)

    def input(self, index: int) -> Shape:
        """The shape of an input."""
        if type(index) is not int or not 0 <= index < len(self._inputs):
            checked_index(index, len(self._inputs), "input")
        return self._inputs[index].shape

    def input_value(self, index: int) -> Array | None:
        """The value of an input if all of it is known before the run, and otherwise None."""
        return self._ask(index).known_value

    def input_dims(self, index: int) -> list[Dim] | None:
        """The elements of a small integer input as dimensions, each of which may be unknown.

        None if even their number is unknown, or is over 64.
        """
        _, shape, value, _, _ = self._ask(index)
        size = shape.size
        if not isinstance(size, int) or size > MAX_FOLLOWED:
            return None
        return [None] * size if value is None else list(value.ravel().tolist())

    def get_attr(self, name: str) -> Any:
        """The value of one of the node's attrs."""
        return get_attr(self._attrs, name)

    def set_output(self, index: int, shape: ShapeLike) -> None:
        """State the shape of an output."""
        self._outputs[checked_index(index, len(self._outputs), "output")] = as_shape(shape)

    def _ask(self, index: int) -> Facts:
        self._values_asked.append(checked_index(index, len(self._inputs), "input"))
        return self._inputs[index]


ShapeFn: TypeAlias = Callable[[InferenceContext], None]
# Gives the elements of a small integer output, as dimensions in any nesting, or None. For an op
# with several outputs, it gives one such answer for each of them, or None for all.
ValueFn: TypeAlias = Callable[[InferenceContext], Any]


def unchanged_shape(c: InferenceContext) -> None:
    """The shape function of an op whose first output is shaped like its first input."""
    c.set_output(0, c.input(0))


def checked_index(index: int, count: int, what: str) -> int:
    if not isinstance(index, (int, np.integer)) or not 0 <= index < count:
        raise OutOfRangeError(f"there is no {what} {index!r}: the node has {count}")
    return index
