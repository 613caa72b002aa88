"""Holding a kernel to its op's declared dtypes and shapes, with the sizes of the real inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowexec.core.arrays import convert, read_only
from flowexec.core.context import UNSET
from flowexec.core.dtypes import Array, DType
from flowexec.core.errors import InternalError, InvalidArgumentError
from flowexec.core.inference import Facts
from flowexec.core.memo import Memo
from flowexec.core.op_def import flat_args
from flowexec.core.shapes import Shape
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node


@dataclass(frozen=True, slots=True)
class Expected:
    """One output. A real shape equal to `exact` needs no other check."""

    dtype: DType
    shape: Shape
    exact: object


class Contract:
    """With `converts`, outputs convert like feeds; without it, an array must have its dtype."""

    def __init__(self, node: Node, converts: bool) -> None:
        self._node = node
        self._converts = converts
        self._by_shapes: Memo[list[Expected]] = Memo()
        self._input_names = {name for tensor in node.inputs for name in tensor.shape.names}
        settled = all(x.shape.is_static for x in node.inputs) and not node._asked_for_shapes
        # What every call expects, if the inputs of a call can add nothing to it.
        self.fixed = self._expectations([x._facts for x in node.outputs]) if settled else None

    def expect(self, inputs: Sequence[Array]) -> list[Expected]:
        """What the outputs must be. Raises if the inputs break the op's shapes."""
        shapes = inputs[0].shape if len(inputs) == 1 else tuple([array.shape for array in inputs])
        if (expected := self._by_shapes.get(shapes)) is None:
            node = self._node
            inferred = node._def.infer(node.name, list(map(Facts.of, inputs)), node._attrs)
            expected = self._expectations(inferred.outputs)
            if not inferred.asked_for_shapes:
                self._by_shapes.keep(shapes, expected)
        return expected

    def _expectations(self, outputs: Sequence[Facts]) -> list[Expected]:
        expected = []
        for facts, tensor in zip(outputs, self._node.outputs, strict=True):
            # A name that the inputs do not carry has yet to be checked against the step's sizes.
            settled = facts.shape.is_static and tensor.shape.names <= self._input_names
            shape = facts.shape.merge(tensor.shape.as_list() if tensor.shape else None)
            expected.append(Expected(facts.dtype, shape, shape.dims if settled else None))
        return expected

    def accept(self, index: int, value: Any, expected: Expected, sizes: Sizes) -> Array:
        """An output, checked and read-only. The kernel may still hold a way to write to it."""
        dtype, shape, exact = expected.dtype, expected.shape, expected.exact
        try:
            if type(value) is not np.ndarray or value.dtype is not dtype:
                value = self._as_array(value, expected)
            if value.shape != exact:
                sizes.check(value.shape, shape)
                sizes.check(value.shape, self._node.outputs[index].shape)
        except InvalidArgumentError as error:
            name = flat_args(self._node._def.outputs, self._node._attrs)[index].name
            raise InternalError(
                f"the kernel's output {index} ({name!r}) is wrong: {error}"
            ) from None
        return read_only(value) if value.flags.writeable else value

    def _as_array(self, value: Any, expected: Expected) -> Array:
        if value is UNSET:
            raise InvalidArgumentError("it was left unset")
        if not self._converts and isinstance(value, np.ndarray | np.generic):
            is_text = expected.dtype.hasobject and value.dtype.kind in "SUT"
            if value.dtype.name != expected.dtype.name and not is_text:
                raise InvalidArgumentError(f"it is {value.dtype}, but must be {expected.dtype}")
        return convert(value, expected.dtype, expected.shape.dims)
