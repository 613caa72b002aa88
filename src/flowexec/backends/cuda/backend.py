"""This module has the GPUs' `Backend`, which compiles a segment into a `CudaCall`."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from flowexec.backends.cuda.call import CudaCall, Input, Output
from flowexec.backends.cuda.tape import CudaTape, external_buffer
from flowexec.backends.lowering import PADDED_RANK, Scope
from flowexec.backends.support import has_kernels_for
from flowexec.compiler.backend import Form
from flowexec.compiler.fusion.pieces import Segment
from flowexec.compiler.fusion.sizes import may_hold_sizes
from flowexec.compiler.ir import Instruction, Value
from flowexec.core.ops.lowering import AbstractArray, Extent, Int
from flowexec.core.ops.lowering.integers import equal, product, variable
from flowexec.devices import CPU, find_gpu
from flowexec.devices.uploads import Uploads


class CudaBackend:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads

    def supports(self, instruction: Instruction, form: Form) -> bool:
        # The compiled gather always treats a bad index as an error.
        if form is Form.LAYER and instruction.attrs.get("bad_indices_policy") == "IGNORE":
            return False
        return form is not Form.CONTROL and has_kernels_for(instruction, form)

    def prefers(self, instruction: Instruction) -> bool:
        """Return whether the op is a gather, whose plain kernel must wait to check its indices."""
        return instruction.op.name.startswith("Gather")

    def compile(self, segment: Segment) -> CudaCall:
        scope = Scope(tape := CudaTape(find_gpu(segment.device)))
        read = segment.values_read()
        inputs = [_define_input(scope, value, read) for value in segment.inputs]
        scope.lower_all(segment.pieces)
        return CudaCall(segment, tape, inputs, _outputs(scope, tape, segment), self._uploads)


def _define_input(scope: Scope, value: Value, read: Container[Value]) -> Input:
    """Lower an input. Unless the input is in `read`, only its shape is used."""
    rank, axes = variable(0, is_fixed=True), value.shape.rank
    sizes: list[Int] = [
        variable(0, is_fixed=True) for _ in range(PADDED_RANK if axes is None else axes)
    ]
    if axes is None:
        scope.ranks[value] = rank
    else:
        scope.tape.require(equal(rank, axes))
    buffer = external_buffer(product(sizes) * value.dtype.itemsize)
    scope.define(value, AbstractArray.dense(buffer, value.dtype, sizes))
    if value.device != CPU:
        return Input(rank, sizes, (), buffer if value in read else None)
    if value in read and may_hold_sizes(value):
        return Input(rank, sizes, list(scope.define_integers(value).flat), None)
    return Input(rank, sizes, (), None)


def _outputs(scope: Scope, tape: CudaTape, segment: Segment) -> list[Output]:
    outputs: dict[Value, Output] = {}
    on_gpu = [value for value in segment.outputs if value.device != CPU]
    for value, (x, rank) in zip(on_gpu, scope.outputs(on_gpu), strict=True):
        tape.write_out(x.buffer)
        outputs[value] = Output(value.dtype, Extent(x.shape, rank), (), x.buffer)
    for value in segment.outputs:
        if value.device == CPU:
            elements = scope.get(value)
            assert isinstance(elements, np.ndarray)
            outputs[value] = Output(value.dtype, scope.extent(value), list(elements.flat), None)
    return [outputs[value] for value in segment.outputs]
