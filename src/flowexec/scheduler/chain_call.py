"""A call of a chain of native kernels. `kernel` and `inputs` are the current link's."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from flowexec.scheduler.calls import Call

if TYPE_CHECKING:
    from flowexec.scheduler.step import Step

# Ten round trips to a worker thread.
_QUICK_SECONDS = 0.001
_CURE = "make it an async kernel, or in C++ have IsExpensive() return true"


class ChainCall(Call):
    __slots__ = ()

    step: Step

    def is_expensive(self) -> bool:
        """Kernels that have not said are taken to be, until they are seen to be quick."""
        assert self.unit.chain is not None
        return not self.unit.chain.was_quick.get(self._shapes())

    def _shapes(self) -> Hashable:
        return tuple([array.shape for array in self.inputs])

    def _compute(self, on_loop: bool) -> None:
        step, chain, shapes, started = self.step, self.unit.chain, self._shapes(), time.monotonic()
        assert chain is not None
        values: list[Any] = self.inputs
        kernels, failures, has_deadline = step.kernels, step.failures, step.deadline is not None
        try:
            for node, read, dead in chain.links:
                self.kernel = kernel = kernels[node]
                self.inputs = read(values)
                result = self._begin_on_loop(_CURE) if on_loop else kernel.begin(self)
                if has_deadline:
                    step.check_deadline()
                if failures:
                    return
                values += kernel.collect(self, result)
                del result
                for slot in dead:
                    values[slot] = None
            self.outputs = chain.read_outputs(values)
        finally:
            is_slow = time.monotonic() - started >= _QUICK_SECONDS
            if self.kernel.style == "measured" and (is_slow or not failures):
                chain.was_quick.keep(shapes, not is_slow)
