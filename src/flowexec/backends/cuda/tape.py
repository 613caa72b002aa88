"""This module has the tape on which a segment is lowered for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowexec.backends.cuda import maps
from flowexec.backends.cuda.products import launch_product
from flowexec.backends.cuda.rows import launch_rows
from flowexec.backends.statements import StatementTape, as_constant
from flowexec.compiler.spec import Formula, LoopSpec, Operation
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.lowering import AbstractArray, Int, Pooling, Unsupported
from flowexec.core.ops.lowering.arrays import Buffer, shared_order
from flowexec.core.ops.lowering.integers import at_most, less, product, variable
from flowexec.core.types.dtypes import Array, DType, accumulator, name_of
from flowexec.devices.gpu import Gpu
from flowexec.kernels.math.accumulating import finite_range

# cuBLAS multiplies bfloat16 only on GPUs of this compute capability or higher.
_FIRST_WITH_BFLOAT16 = 80


def external_buffer(nbytes: Int) -> Buffer:
    """Return a buffer that lies outside the arena, and whose address each call supplies."""
    return Buffer(variable(0, is_fixed=True), nbytes, is_input=True)


class CudaTape(StatementTape):
    """A tape that turns each operation into launches of CUDA kernels and calls of cuBLAS."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.name)
        self._gpu = gpu
        self.uploaded: dict[Buffer, Array] = {}  # the constants, which are dense on the GPU
        # A gather sets this when it meets an index that is out of range.
        self.is_bad = AbstractArray.dense(external_buffer(4), np.dtype(np.int32), [])
        # These are written only once a launch reads them, since often none does. The first holds
        # symbolic integers. The second maps a product of 16-bit floats to its sums in float32.
        self._unstored: dict[Buffer, tuple[Array, AbstractArray]] = {}
        self._unrounded: dict[Buffer, tuple[AbstractArray, AbstractArray]] = {}

    def add(self, statement: Any) -> None:
        for buffer in getattr(statement, "buffers", ()):
            self.write_out(buffer)
        super().add(statement)

    def write_out(self, buffer: Buffer) -> None:
        """Add the launch that fills a buffer, if that has been put off."""
        if buffer in self._unstored:
            self.add(maps.store(*self._unstored.pop(buffer)))
        elif buffer in self._unrounded:
            sums, result = self._unrounded.pop(buffer)
            self.add(
                maps.loop(
                    LoopSpec((result.dtype,), (), (), ((0, result.dtype),)), [sums], [], [result]
                )
            )

    def constant(self, array: Array) -> AbstractArray:
        buffer = external_buffer(array.nbytes)
        # The host's array then has the same layout as the GPU's copy.
        if array.flags.c_contiguous and array.flags.aligned:
            buffer.constant = array
        self.uploaded[buffer] = array
        return AbstractArray.dense(buffer, array.dtype, array.shape)

    def store(self, elements: Array, x: AbstractArray) -> None:
        self._unstored[x.buffer] = elements.astype(object), x

    def load(self, x: AbstractArray) -> Array:
        """Return integers that the host already knows. Reading others would wait for the GPU."""
        if (array := as_constant(x)) is not None:
            return array
        if x.buffer in self._unstored and x.size == self._unstored[x.buffer][1].size == 1:
            return self._unstored[x.buffer][0].reshape([1] * x.ndim)
        raise Unsupported

    def copy(self, target: AbstractArray, source: AbstractArray) -> None:
        order = shared_order([target])
        source = self.broadcast_to(source, target.shape)
        self.add(maps.copy(target.transpose(order), source.transpose(order)))

    def count(self, start: Int, step: Int, length: Int, dtype: DType) -> AbstractArray:
        self.add(maps.count(start, step, result := self.empty([length], dtype)))
        return result

    def gather(
        self, x: AbstractArray, indices: AbstractArray, axis: int, is_batched: bool = False
    ) -> AbstractArray:
        is_known = indices.buffer.constant is not None or indices.buffer in self._unstored
        if indices.ndim == 0 and is_known and indices.buffer.nbytes == indices.itemsize:
            index = self.load(indices).item()
            self.require(at_most(0, index), less(index, x.shape[axis]))
            return x.pick(axis, index)
        own, after = indices.shape[axis * is_batched :], x.shape[axis + 1 :]
        # With empty slices, no thread would check the indices.
        self.require(less(0, product(after)))
        result = self.empty(shape := [*x.shape[:axis], *own, *after], x.dtype)
        table = x.restrided(shape, [*x.strides[:axis], *[0] * len(own), *x.strides[axis + 1 :]])
        before = [0] * (0 if is_batched else axis)
        indices = indices.restrided(shape, [*before, *indices.strides, *[0] * len(after)])
        self.add(maps.gather(table, indices, (x.shape[axis], x.strides[axis]), result, self.is_bad))
        return result

    def _launch_loop(
        self,
        spec: LoopSpec,
        shape: Sequence[Int],
        inputs: Sequence[AbstractArray],
        scalars: Sequence[Array],
    ) -> list[AbstractArray]:
        inputs = [self.broadcast_to(self._with_sums(x), shape) for x in inputs]
        outputs = self.loop_outputs(spec, shape)
        if not spec.per_row:
            self.add(maps.loop(spec, inputs, scalars, outputs))
        elif inputs:
            launch_rows(self, spec, 1, inputs, scalars, outputs)
        else:
            raise Unsupported
        return outputs

    def _with_sums(self, x: AbstractArray) -> AbstractArray:
        """Return a view of a product as the same view of its sums, which a loop rounds itself."""
        if x.buffer not in self._unrounded:
            return x
        sums, strides = self._unrounded[x.buffer][0], tuple([2 * stride for stride in x.strides])
        return AbstractArray(sums.buffer, sums.dtype, x.shape, strides, 2 * x.offset)

    # cuBLAS has written the sums by then, so an epilogue is a kernel like any other loop.
    epilogue_loop = StatementTape.loop

    def attend(self, lower: Callable[[], tuple[AbstractArray, AbstractArray]]) -> None:
        lower()

    def factor(self, x: AbstractArray) -> AbstractArray:
        is_lacking = name_of(x.dtype) == "bfloat16" and self._gpu.capability < _FIRST_WITH_BFLOAT16
        return self.widened(x) if is_lacking else x

    def multiply(self, a: AbstractArray, b: AbstractArray, depth: int = 1) -> AbstractArray:
        shape, dtype = [*a.shape[:-depth], b.shape[-1]], b.dtype
        sums = self.empty(shape, accumulator(dtype))
        self.add(launch_product(self, a, b if a.dtype == dtype else self.widened(b), sums))
        if sums.dtype == dtype:
            return sums
        result = self.empty(shape, dtype)
        self._unrounded[result.buffer] = sums, result
        return result

    def pool(
        self, how: Pooling, x: AbstractArray, depth: int, weights: AbstractArray | None = None
    ) -> AbstractArray:
        leading = x.ndim - depth - 1
        self.require(less(0, product(x.shape[leading:-1])))
        order = [*range(leading), x.ndim - 1, *range(leading, x.ndim - 1)]
        inputs = [
            self.broadcast_to(y, x.shape).transpose(order) for y in filter(None, [x, weights])
        ]
        result = self.empty([*x.shape[:leading], x.shape[-1]], x.dtype)
        launch_rows(self, _pooling_spec(how, x.dtype), depth, inputs, [], [result])
        return result

    def multiply_integers(
        self, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
    ) -> AbstractArray:
        raise Unsupported

    def add_leaves(self, x: AbstractArray, *tables: Array) -> AbstractArray:
        raise Unsupported


def _pooling_spec(how: Pooling, dtype: DType) -> LoopSpec:
    """Return the loop over rows that amounts to a pooling."""

    def at_least_lowest(e: Emitter, x: Element) -> Element:
        lowest = e.constant(float(finite_range(dtype)[0]), x)
        return e.select(e.compare(">", x, lowest), x, lowest)

    if how == "weigh":
        weighed = Operation(Formula(lambda e, x, weight: e.multiply(x, weight), 2), (0, 1), None)
        return LoopSpec((dtype, dtype), (), (weighed, Operation("sum", (2,), dtype)), ((3, dtype),))
    if how == "fmax":
        raised = Operation(Formula(at_least_lowest, 1), (0,), None)
        return LoopSpec((dtype,), (), (raised, Operation("max", (1,), dtype)), ((2, dtype),))
    return LoopSpec.of_one(how, [dtype], dtype)
