"""Holding a kernel to its op's declared dtypes and shapes, with the sizes of the real inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from flowexec.core.errors import InternalError, InvalidArgumentError
from flowexec.core.ops.context import UNSET
from flowexec.core.ops.op_def import flat_args
from flowexec.core.system.memo import Memo
from flowexec.core.types.arrays import convert, is_one_object
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.facts import Facts
from flowexec.core.types.ownership import read_only
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.core.types.sizes import Sizes
from flowexec.graph.node import Node


@dataclass(frozen=True, slots=True)
class Expected:
    """One output. A real shape equal to `exact` needs no other check."""

    dtype: DType
    shape: Shape
    exact: object


def contract_violation(reason: str) -> InternalError:
    """The error for outputs that do not fit. It is marked, since a kernel may raise its like."""
    error = InternalError(reason)
    error.__dict__["_is_contract_violation"] = True
    return error


def is_contract_violation(error: object) -> bool:
    return hasattr(error, "_is_contract_violation")


class Contract:
    """With `converts`, outputs convert like feeds; without it, an array must have its dtype.

    Calls that are `joined` from several have other shapes than the node, and only its op's hold.
    """

    _takes_numpy = True  # for every output, as it is

    def __init__(self, node: Node, converts: bool, joined: bool = False) -> None:
        self._node = node
        self.converts = converts
        self._shapes = [UNKNOWN if joined else tensor.shape for tensor in node.outputs]
        self._by_shapes: Memo[list[Expected]] = Memo()
        self._input_names = {name for tensor in node.inputs for name in tensor.shape.names}
        is_fixed = all(x.shape.is_static for x in node.inputs) and not node._asked_for_shapes
        is_fixed = is_fixed and not joined
        # What every call expects, if the inputs of a call can add nothing to it.
        self.fixed = self._expectations([x._facts for x in node.outputs]) if is_fixed else None

    def for_whole_calls(self) -> Contract:
        """The contract of what comes out of the kernel's policies."""
        return Contract(self._node, converts=False)

    def known_for(self, inputs: Sequence[Array]) -> list[Expected] | None:
        """What `expect` would give, if it has been asked before, and needs only the shapes."""
        shapes = inputs[0].shape if len(inputs) == 1 else tuple([array.shape for array in inputs])
        return self.fixed or self._by_shapes.get(shapes)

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
        for facts, static in zip(outputs, self._shapes, strict=True):
            # A name that the inputs do not carry has yet to be checked against the step's sizes.
            is_fixed = facts.shape.is_static and static.names <= self._input_names
            try:
                shape = facts.shape.merge(static.as_list() if static else None)
            except InvalidArgumentError as error:
                raise self._with_advice(error) from None
            expected.append(Expected(facts.dtype, shape, shape.dims if is_fixed else None))
        return expected

    def accept(self, index: int, value: Any, expected: Expected, sizes: Sizes) -> Array:
        """An output, checked and read-only. The kernel may still hold a way to write to it."""
        array = self._checked(index, value, expected, sizes)
        return read_only(array) if array.flags.writeable else array

    def _checked(self, index: int, value: Any, expected: Expected, sizes: Sizes) -> Array:
        try:
            is_array = type(value) is ndarray and value.dtype is expected.dtype
            if not (self._takes_numpy and is_array) or expected.dtype.hasobject:
                value = self._as_array(index, value, expected)
            if value.shape != expected.exact:
                self._check_shape(index, value.shape, expected, sizes)
        except InvalidArgumentError as error:
            name = flat_args(self._node._def.outputs, self._node._attrs)[index].name
            raise contract_violation(
                f"the kernel's output {index} ({name!r}) is wrong: {error}"
            ) from None
        return value  # type: ignore[no-any-return]

    def _check_shape(
        self, index: int, shape: tuple[int, ...], expected: Expected, sizes: Sizes
    ) -> None:
        try:
            sizes.check(shape, expected.shape)
            sizes.check(shape, self._shapes[index])
        except InvalidArgumentError as error:
            raise self._with_advice(error) from None

    def _with_advice(self, error: InvalidArgumentError) -> InvalidArgumentError:
        advice = self._node._def.shape_advice
        return InvalidArgumentError(f"{error}. {advice}") if advice else error

    def _as_array(self, index: int, value: Any, expected: Expected) -> Array:
        if value is UNSET:
            raise InvalidArgumentError("it was left unset")
        takes_any = self.converts or is_one_object(expected.dtype, expected.shape.rank)
        if not takes_any and isinstance(value, np.ndarray | np.generic):
            is_text = expected.dtype.hasobject and value.dtype.kind in "SUT"
            if value.dtype.name != expected.dtype.name and not is_text:
                raise InvalidArgumentError(f"it is {value.dtype}, but must be {expected.dtype}")
        return convert(value, expected.dtype, expected.shape.dims)
