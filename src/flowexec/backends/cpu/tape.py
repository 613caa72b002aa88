"""This module has the tape on which a segment is lowered for the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowexec.backends.cpu import (
    attention,
    copies,
    forests,
    integer_products,
    kernels,
    loops,
    pools,
    products,
    sums,
)
from flowexec.backends.cpu.records import words
from flowexec.backends.cpu.specs import Spec
from flowexec.backends.cpu.threads import helpers_for
from flowexec.backends.statements import Launch, StatementTape
from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import AbstractArray, Int, Pooling
from flowexec.core.ops.lowering.integers import minimum
from flowexec.core.types.dtypes import Array, DType
from flowexec.devices import CPU


class CpuTape(StatementTape):
    """A tape that turns each operation into launches of the CPU's kernels."""

    def __init__(self) -> None:
        super().__init__(CPU)
        self.kernels: set[kernels.Kernel] = set()  # all that the statements launch
        # The latest product or pooling waits here, in case the next loop can be its epilogue.
        self._pending: sums.PendingSum | None = None
        self._stages: list[attention.Stage] | None = None  # the launches so far, within `attend`

    def kernel(self, spec: Spec) -> kernels.Kernel:
        """Load a kernel, and keep it alive for the program."""
        self.kernels.add(kernel := kernels.load(spec))
        return kernel

    def launch(
        self, spec: Spec, record: Any, tasks: Int, time: Int, arrays: Sequence[AbstractArray]
    ) -> None:
        """Add a launch. `arrays` are all that its record points into."""
        helpers, buffers = minimum(helpers_for(time), tasks - 1), [x.buffer for x in arrays]
        launch = Launch(
            self.kernel(spec).address, list(words(record)), tasks, helpers, time, buffers
        )
        self.add(launch)
        if self._stages is not None:
            self._stages.append(attention.Stage(record, list(arrays), launch))

    def attend(self, lower: Callable[[], tuple[AbstractArray, AbstractArray]]) -> None:
        self._launch_pending()
        self._stages = stages = list[attention.Stage]()
        try:
            with self.writing([]) as block:
                scores, weights = lower()
                self._launch_pending()
        finally:
            self._stages = None
        if not attention.launch_attention(self, block, stages, scores, weights):
            self.add(block)

    def add(self, statement: Any) -> None:
        self._launch_pending()
        super().add(statement)

    def _launch_pending(self) -> None:
        """Launch the sum that is waiting for an epilogue, if there is one, with no epilogue."""
        if (pending := self._take_pending()) is not None:
            sums.launch_without_epilogue(self, pending)

    def _take_pending(self) -> sums.PendingSum | None:
        pending, self._pending = self._pending, None
        return pending

    def copy(self, target: AbstractArray, source: AbstractArray) -> None:
        copies.launch_copy(self, target, source)

    def gather(
        self, x: AbstractArray, indices: AbstractArray, axis: int, is_batched: bool = False
    ) -> AbstractArray:
        return copies.launch_gather(self, x, indices, axis, is_batched)

    def add_leaves(self, x: AbstractArray, *tables: Array) -> AbstractArray:
        return forests.launch_forest(self, x, *tables)

    def count(self, start: Int, step: Int, length: Int, dtype: DType) -> AbstractArray:
        return copies.launch_count(self, start, step, length, dtype)

    def _launch_loop(
        self,
        spec: LoopSpec,
        shape: Sequence[Int],
        inputs: Sequence[AbstractArray],
        scalars: Sequence[Array],
    ) -> list[AbstractArray]:
        return loops.launch_loop(self, spec, shape, inputs, scalars)

    def multiply(self, a: AbstractArray, b: AbstractArray, depth: int = 1) -> AbstractArray:
        return self._defer(products.plan_product(self, a, b, depth))

    def multiply_integers(
        self, a: AbstractArray, b: AbstractArray, a_zero: AbstractArray, b_zero: AbstractArray
    ) -> AbstractArray:
        return self._defer(integer_products.plan_integer_product(self, a, b, a_zero, b_zero))

    def pool(
        self, how: Pooling, x: AbstractArray, depth: int, weights: AbstractArray | None = None
    ) -> AbstractArray:
        by_rows = pools.reduce_rows(self, how, x, depth)
        return by_rows or self._defer(pools.plan_pool(self, how, x, depth, weights))

    def _defer(self, pending: sums.PendingSum) -> AbstractArray:
        """Hold back the launch of a sum until its epilogue is known, and return its result."""
        self._launch_pending()
        self._pending = pending
        return pending.result

    def epilogue_loop(
        self,
        spec: LoopSpec,
        shape: Sequence[Int],
        inputs: Sequence[AbstractArray],
        scalars: Sequence[Array],
    ) -> list[AbstractArray]:
        if (pending := self._take_pending()) is not None:
            if outputs := sums.launch_with_epilogue(self, pending, spec, shape, inputs, scalars):
                return outputs
            sums.launch_without_epilogue(self, pending)
        return self.loop(spec, shape, inputs, scalars)
