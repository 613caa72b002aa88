"""Check a kernel's outputs against its op's dtypes and shapes, for the real input sizes."""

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
    """The dtype and shape that one output must have.

    An output whose shape equals `exact` needs no further check of its shape.
    """

    dtype: DType
    shape: Shape
    exact: object


def contract_violation(reason: str) -> InternalError:
    """Return the error for outputs that do not fit the op.

    It is marked, to tell it from an `InternalError` that the kernel raises itself.
    """
    error = InternalError(reason)
    error.__dict__["_is_contract_violation"] = True
    return error


def is_contract_violation(error: object) -> bool:
    return hasattr(error, "_is_contract_violation")


class Contract:
    """The requirements on the outputs of one node's kernel.

    With `converts`, outputs are converted as feeds are. Without it, an array must already have the
    right dtype. A call that is `joined` from several requests has other shapes than the node, so
    only the op's shape function applies to it.
    """

    # This says whether a NumPy array of the right dtype is accepted for every output.
    _takes_numpy = True

    def __init__(self, node: Node, converts: bool, joined: bool = False) -> None:
        self._node = node
        self.converts = converts
        self._shapes = [UNKNOWN if joined else tensor.shape for tensor in node.outputs]
        self._by_shapes: Memo[list[Expected]] = Memo()
        self._input_names = {name for tensor in node.inputs for name in tensor.shape.names}
        is_fixed = all(x.shape.is_static for x in node.inputs) and not node._asked_for_shapes
        is_fixed = is_fixed and not joined
        # If the real inputs can add nothing to the static shapes, every call expects this.
        self.fixed = self._expectations([x._facts for x in node.outputs]) if is_fixed else None

    def for_whole_calls(self) -> Contract:
        """Return the contract for the outputs of the node as a whole, after its policies."""
        return Contract(self._node, converts=False)

    def known_for(self, inputs: Sequence[Array]) -> list[Expected] | None:
        """Return the remembered result of `expect` for inputs of these shapes, or None."""
        shapes = inputs[0].shape if len(inputs) == 1 else tuple([array.shape for array in inputs])
        return self.fixed or self._by_shapes.get(shapes)

    def expect(self, inputs: Sequence[Array]) -> list[Expected]:
        """Return what the outputs must be for these inputs. Raise if the op refuses the inputs."""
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
            # A symbolic size that no input has must still be checked against the step's sizes.
            is_fixed = facts.shape.is_static and static.names <= self._input_names
            try:
                shape = facts.shape.merge(static.as_list() if static else None)
            except InvalidArgumentError as error:
                raise self._with_advice(error) from None
            expected.append(Expected(facts.dtype, shape, shape.dims if is_fixed else None))
        return expected

    def accept(self, index: int, value: Any, expected: Expected, sizes: Sizes) -> Array:
        """Check an output, and return it read-only. The kernel may still be able to write to it."""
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
