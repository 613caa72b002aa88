"""This module runs a plugin's shape function.

The function sees each symbolic size as a negative code, so that the size's name survives.
"""

from __future__ import annotations

import ctypes
from typing import Any

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.op_def import OpDef
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.plugins import bridge
from flowexec.plugins.describing import c_array, describe


def infer(runtime: bridge.Runtime, registration: Any, op: OpDef, c: InferenceContext) -> None:
    callbacks = _Callbacks(c)
    outputs = c_array(bridge.ShapeHandle, [callbacks.handle(UNKNOWN)] * c.num_outputs)
    context = bridge.Inference(
        ctypes.pointer(registration),
        ctypes.pointer(describe(c._node_name, op, c._attrs)),
        c_array(bridge.ShapeHandle, [callbacks.handle(c.input(i)) for i in range(c.num_inputs)]),
        outputs,
        bridge.CombineDims(callbacks.combine_dims),
        bridge.InputArray(callbacks.input_array),
        bridge.InputAsShape(callbacks.input_as_shape),
    )
    try:
        runtime.infer(context)
    except OpError as error:
        raise InvalidArgumentError(*error.args) from None
    for index, handle in enumerate(outputs):
        c.set_output(index, callbacks.shape(handle))


class _Callbacks:
    """The callbacks of one run of a shape function, and its codes for symbolic sizes.

    C calls these, so none of them may raise.
    """

    def __init__(self, c: InferenceContext) -> None:
        self._c = c
        self._named: list[Symbolic] = []  # The first has the code -2, the next -3, and so on.

    def handle(self, shape: Shape) -> Any:
        if shape.dims is None:
            return bridge.ShapeHandle(bridge.UNKNOWN)
        return bridge.ShapeHandle(len(shape.dims), tuple(map(self._code, shape.dims)))

    def shape(self, handle: Any) -> Shape:
        is_known = handle.rank != bridge.UNKNOWN
        return Shape(map(self._dim, handle.dims[: handle.rank])) if is_known else UNKNOWN

    def combine_dims(self, operation: bytes, first: int, second: int) -> int:
        a, b = self._dim(first), self._dim(second)
        if operation == b"/":
            return self._code(d.floor_divide(d.as_size(a), d.as_size(b)))
        return self._code({b"+": d.add, b"-": d.subtract, b"*": d.multiply}[operation](a, b))

    def input_array(self, index: int) -> int | None:
        """Return the address of an input's value, or None if it is unknown or holds objects."""
        value = self._c.input_value(index)  # The input's node keeps the array alive.
        return None if value is None or value.dtype.hasobject else id(value)

    def input_as_shape(self, index: int, result: Any) -> None:
        dims = self._c.input_dims(index)
        codes = tuple(map(self._code, dims or ()))
        result[0] = bridge.ShapeHandle(bridge.UNKNOWN if dims is None else len(codes), codes)

    def _code(self, dim: Dim) -> int:
        if not isinstance(dim, Symbolic):
            return dim if type(dim) is int and 0 <= dim < 2**63 else bridge.UNKNOWN
        if dim not in self._named:
            self._named.append(dim)
        return -2 - self._named.index(dim)

    def _dim(self, code: int) -> Dim:
        return code if code >= 0 else None if code == bridge.UNKNOWN else self._named[-2 - code]
