"""This module defines the interface of a shape function.

A *shape function* states the shapes of an op's outputs, given the shapes of its inputs:

    def _matvec_shape(c: InferenceContext) -> None:
        rows, columns = c.input(0).with_rank(2)
        (length,) = c.input(1).with_rank(1)
        if provably_differ(columns, length):
            raise InvalidArgumentError(f"expected {columns} elements, got {length}")
        c.set_output(0, [rows])

It runs when a node is built, where a size may be an int, a symbolic size or None. It runs again on
real shapes, to check a user's kernel, to explain why a built-in kernel raised, and to estimate
costs. So it must have no side effects, and must raise only for a mismatch that is proven. Its error
gives the reason alone, and the caller adds the node.
"""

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
    """The argument of a shape function, which gives it the inputs' shapes and takes the outputs'.

    Each size is an int, a symbolic size such as `batch`, or None if it is unknown. An output that
    the function does not set has an unknown shape.
    """

    __slots__ = ("_attrs", "_inputs", "_lists", "_node_name", "_outputs", "_values_asked")

    def __init__(
        self, node_name: str, inputs: Sequence[Facts], attrs: Mapping[str, Any], num_outputs: int
    ) -> None:
        self._node_name = node_name
        self._inputs = inputs
        self._attrs = attrs
        self._outputs = [UNKNOWN] * num_outputs
        self._values_asked: list[int] = []
        # This has an entry for each output that is a TensorList.
        self._lists: dict[int, ListFacts | None] = {}

    @property
    def num_inputs(self) -> int:
        """The number of inputs, counting each tensor of a list input."""
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        """The number of outputs, counting each tensor of a list output."""
        return len(self._outputs)

    def input(self, index: int) -> Shape:
        """Return the shape of the input at `index`."""
        if type(index) is not int or not 0 <= index < len(self._inputs):
            checked_index(index, len(self._inputs), "input")
        return self._inputs[index].shape

    def input_value(self, index: int) -> Array | None:
        """Return the value of an input if all of it is known before the run, or else None."""
        return self._ask(index).known_value

    def input_dims(self, index: int) -> list[Dim] | None:
        """Return the elements of a small integer input, such as a shape, as a list of sizes.

        An element that is unknown is None. The result itself is None if the number of elements is
        unknown, or is over 64.
        """
        _, shape, value, _, _ = self._ask(index)
        size = shape.size
        if not isinstance(size, int) or size > MAX_FOLLOWED:
            return None
        return [None] * size if value is None else list(value.ravel().tolist())

    def get_attr(self, name: str) -> Any:
        """Return the value of one of the node's attrs."""
        return get_attr(self._attrs, name)

    def set_output(self, index: int, shape: ShapeLike) -> None:
        """Set the shape of the output at `index`."""
        self._outputs[checked_index(index, len(self._outputs), "output")] = as_shape(shape)

    def _ask(self, index: int) -> Facts:
        """Return the facts of an input, and record that the result may depend on its value."""
        self._values_asked.append(checked_index(index, len(self._inputs), "input"))
        return self._inputs[index]


ShapeFn: TypeAlias = Callable[[InferenceContext], None]
# A *value function* returns the elements of a small integer output as sizes, in lists of any
# nesting, or None if they are unknown. For an op with several outputs, it returns a sequence with
# one such answer for each output, or None if all are unknown.
ValueFn: TypeAlias = Callable[[InferenceContext], Any]


def unchanged_shape(c: InferenceContext) -> None:
    """Give the first output the shape of the first input. Pass this function as a `shape_fn`."""
    c.set_output(0, c.input(0))


def checked_index(index: int, count: int, what: str) -> int:
    if not isinstance(index, (int, np.integer)) or not 0 <= index < count:
        raise OutOfRangeError(f"there is no {what} {index!r}: the node has {count}")
    return index
