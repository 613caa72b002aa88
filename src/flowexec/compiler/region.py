"""This module defines a region, a run of built-in nodes that the scheduler treats as one unit."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Container, Sequence

from flowexec.compiler.backend import no_quick_call
from flowexec.compiler.calls import SegmentCall, Statement
from flowexec.compiler.codegen import Routine
from flowexec.compiler.cost import WORTH_A_THREAD, CostOfInputs, count_open_shapes, has_a_loop
from flowexec.compiler.failures import locate_failure
from flowexec.compiler.ir import Value
from flowexec.core.ops.watching import Watch
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import read_only
from flowexec.core.types.sizes import Sizes
from flowexec.devices import CPU
from flowexec.devices.deferred_checks import with_deferred_checks

# This is in nanoseconds, and is about what the NumPy kernels take for `WORTH_A_THREAD`.
_LONGEST_INLINE_CALL = 200_000
# Inferring one node's shape takes about as long as a round trip to a worker thread.
_MOST_INFERRED = 32


class Region:
    """A generated function, with the means to run it and to judge whether it needs a thread."""

    def __init__(
        self,
        inputs: Sequence[Value],
        statements: Sequence[Statement],
        outputs: Sequence[Value],
        sealed: Container[Value],
    ) -> None:
        self.instructions = [x for statement in statements for x in statement.instructions]
        self.needs_sizes = any(x.builtin and x.builtin.needs_sizes for x in self.instructions)
        # Any line of a region that uses a GPU may wait for it, however small the tensors are.
        self.uses_a_gpu: bool = any(
            x.kernel.device != CPU
            or (x.nested and any(inner.uses_a_gpu for inner in x.nested.regions.values()))
            for x in self.instructions
        )
        self.routine = Routine(inputs, statements, outputs, sealed)
        self._fn = self.routine.fn
        if self.uses_a_gpu:
            self._fn = functools.partial(with_deferred_checks, self._fn)
        self.inputs, self.outputs = inputs, outputs
        self._statements, self._sealed = statements, sealed
        # If the whole region is one compiled call, this has the call and, for each of the call's
        # inputs, its index among the region's.
        self.sole_call: tuple[SegmentCall, list[int]] | None = None
        match statements:
            case [SegmentCall() as call] if set(call.inputs) == set(inputs):
                if call.outputs == list(outputs):
                    self.sole_call = call, list(map(inputs.index, call.inputs))
        # This function returns the outputs if they take only microseconds, and otherwise None.
        self.quick = self._quick_call()

    def _quick_call(self) -> Callable[..., Sequence[Array] | None]:
        """Return the fast path of the sole call, adapted to the region's inputs and outputs."""
        if self.sole_call is None or self.uses_a_gpu:
            return no_quick_call
        (call, order), is_sealed = self.sole_call, [x in self._sealed for x in self.outputs]
        quick = call.quick
        if order == list(range(len(self.inputs))) and not any(is_sealed):
            return quick

        def adapted(*inputs: Array) -> Sequence[Array] | None:
            if not (outputs := quick(*[inputs[index] for index in order])):
                return None
            return [
                read_only(x) if seals else x for x, seals in zip(outputs, is_sealed, strict=True)
            ]

        return adapted

    @functools.cached_property
    def watched_routine(self) -> Routine:
        return Routine(self.inputs, self._statements, self.outputs, self._sealed, is_watched=True)

    def run(
        self, inputs: list[Array], sizes: Sizes, failures: Sequence[object] = ()
    ) -> list[Array]:
        """Compute the outputs as `Routine` describes, or raise an `OpError` that names the node."""
        try:
            return QUIET.copy().run(self._fn, inputs, sizes, failures)  # type: ignore[no-any-return]
        except Exception as error:
            failure = locate_failure(error)
        try:
            raise failure
        finally:
            del failure  # Its traceback holds this frame, and a cycle would keep the inputs alive.

    def run_watched(
        self, inputs: list[Array], sizes: Sizes, failures: Sequence[object], watch: Watch
    ) -> list[Array]:
        """Compute the outputs as `run` does, and report each node to `watch`."""
        twin = copy.copy(self)
        twin._fn = functools.partial(self.watched_routine.fn, watch=watch)
        return twin.run(inputs, sizes, failures)

    def is_expensive(self, inputs: Sequence[Array]) -> bool:
        """Return whether a run on these inputs is worth a thread."""
        if self.sole_call is not None:
            call, order = self.sole_call
            if (time := call.code.nanoseconds([inputs[i] for i in order])) is not None:
                return time > _LONGEST_INLINE_CALL
        return self._cost is None or self._cost.is_reached(inputs)

    @functools.cached_property
    def _cost(self) -> CostOfInputs | None:
        """The test of the region's cost, or None if it is expensive whatever its inputs are."""
        if self.uses_a_gpu or has_a_loop(self.instructions):
            return None
        # Estimating each new shape would block the event loop far longer than the compiled step.
        is_compiled = any(isinstance(x, SegmentCall) for x in self._statements)
        if is_compiled and count_open_shapes(self.instructions) > _MOST_INFERRED:
            return None
        return CostOfInputs(self.inputs, self.instructions, WORTH_A_THREAD, assumes_the_worst=True)
