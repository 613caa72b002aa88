"""A run of built-in nodes that the scheduler treats as one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Container, Sequence

from flowexec.compiler.codegen import Routine, blame
from flowexec.compiler.cost import is_worth_a_thread
from flowexec.compiler.program import Value
from flowexec.compiler.statements import Statement, instructions_of
from flowexec.core.arrays import QUIET
from flowexec.core.dtypes import Array
from flowexec.core.memo import Memo
from flowexec.core.shapes import Shape
from flowexec.core.sizes import Sizes
from flowexec.core.watching import Watch
from flowexec.devices import CPU


class Region:
    def __init__(
        self,
        inputs: Sequence[Value],
        statements: Sequence[Statement],
        outputs: Sequence[Value],
        sealed: Container[Value],
    ) -> None:
        self.instructions = [x for statement in statements for x in instructions_of(statement)]
        self.needs_sizes = any(x.builtin and x.builtin.needs_sizes for x in self.instructions)
        self.routine = Routine(inputs, statements, outputs, sealed)
        self._fn = self.routine.fn
        self.inputs, self.outputs = inputs, outputs
        self._verdicts: Memo[bool] = Memo()

    def run(
        self, inputs: list[Array], sizes: Sizes, failures: Sequence[object] = ()
    ) -> list[Array]:
        """Compute the outputs; see `Routine`. Raises an `OpError` that names the node at fault."""
        try:
            return QUIET.copy().run(self._fn, inputs, sizes, failures)  # type: ignore[no-any-return]
        except Exception as error:
            failure = blame(error)
        try:
            raise failure
        finally:
            del failure  # Its traceback holds this frame, and a cycle would keep the inputs alive.

    def run_watched(
        self, inputs: list[Array], sizes: Sizes, failures: Sequence[object], watch: Watch
    ) -> list[Array]:
        twin = copy.copy(self)
        twin._fn = functools.partial(self.routine.watched_fn, watch=watch)
        return twin.run(inputs, sizes, failures)

    def uses_a_gpu(self) -> bool:
        """If so, any line may wait for it, however small the tensors."""
        return any(
            x.kernel.device != CPU
            or (x.nested and any(inner.uses_a_gpu() for inner in x.nested.regions.values()))
            for x in self.instructions
        )

    def is_expensive(self, inputs: Sequence[Array]) -> bool:
        shapes = tuple([array.shape for array in inputs])
        if (verdict := self._verdicts.get(shapes)) is None:
            verdict = self.uses_a_gpu() or is_worth_a_thread(
                self.instructions, dict(zip(self.inputs, map(Shape, shapes), strict=True))
            )
            self._verdicts.keep(shapes, verdict)
        return verdict
