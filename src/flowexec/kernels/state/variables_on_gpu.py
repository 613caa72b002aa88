"""Define the kernels of a variable whose value stays on a GPU between steps.

An assignment waits until its new value is finished. Only then is the value safe from a caller who
writes to a feed once the step has ended.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowexec.core.ops.context import ComputeContext
from flowexec.core.ops.kernel import OpKernel
from flowexec.core.types.dtypes import Array, is_float
from flowexec.core.types.shapes import Shape
from flowexec.devices import current_gpu
from flowexec.kernels.state.variables import ADD, ASSIGN, READ, Cell, check_addable

if TYPE_CHECKING:
    from flowexec.devices.gpu import Gpu


class _Read(OpKernel):
    def compute(self, ctx: ComputeContext) -> None:
        ctx.set_output(0, _cell(ctx).read(current_gpu().name))


class _Assign(OpKernel):
    def compute(self, ctx: ComputeContext) -> None:
        gpu = current_gpu()
        own = gpu.snapshot(ctx.input(1))
        ctx.set_output(0, _cell(ctx).replace(gpu.name, lambda: own, ctx))


class _Add(OpKernel):
    def compute(self, ctx: ComputeContext) -> None:
        gpu, cell, amount = current_gpu(), _cell(ctx), ctx.input(1)

        def added() -> Array:
            value = cell.read(gpu.name)
            check_addable(Shape(amount.shape), Shape(value.shape))
            total: Array = gpu.run_pure(_sum, gpu, value, amount)
            gpu.wait()
            return total

        ctx.set_output(0, cell.replace(gpu.name, added, ctx))


def _cell(ctx: ComputeContext) -> Cell:
    cell: Cell = ctx.input(0).item()
    return cell


def _sum(gpu: Gpu, x: Array, y: Array) -> Array:
    """Return `x + y`, computing narrower floats in float64, since CuPy flushes float32 subnormals.

    A sum in float64 rounds to the right narrower sum.
    """
    if not is_float(x.dtype) or x.dtype == np.float64:
        return x + y
    wide = np.dtype(np.float64)
    return gpu.converted(gpu.converted(x, wide) + gpu.converted(y, wide), x.dtype)


KERNELS: dict[str, type[OpKernel]] = {READ: _Read, ASSIGN: _Assign, ADD: _Add}
