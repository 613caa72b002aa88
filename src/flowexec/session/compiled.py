"""What `Session.compile` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flowexec.compiler.explain import explain
from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.scheduler.spans import Recorder
from flowexec.session.executable import Executable, claim_for_step, deadline_after
from flowexec.session.fetches import Repack
from flowexec.session.shortcut import Shortcut, make_shortcut, no_shortcut

if TYPE_CHECKING:
    from flowexec.session.session import Session


class CompiledFunction:
    """Call it, or await `run_async`, with a value for each input. It keeps its session alive."""

    def __init__(
        self, session: Session, executable: Executable, repack: Repack, timeout: float | None
    ) -> None:
        self._session = session  # A session that is collected closes itself.
        self._runtime = session._runtime
        self._executable = executable
        self._arity = len(executable.feeds.tensors)
        self._repack = repack
        self._timeout = timeout
        self._shortcut: Shortcut = no_shortcut
        if timeout is None and not executable.checks_numerics:
            self._shortcut = make_shortcut(executable.plan, executable.feeds, self._runtime)

    def __call__(
        self, *inputs: Any, timeout: float | None = None, trace: Recorder | None = None
    ) -> Any:
        """Run one step, blocking. `timeout` replaces the one given to `compile`."""
        try:
            if (
                timeout is not None
                or trace is not None
                or (results := self._shortcut(inputs)) is None
            ):
                results = self._executable.run(inputs, self._admit(inputs, timeout), trace)
            return self._repack(results)
        except OpError as error:
            claim_for_step(error)
            raise

    async def run_async(
        self, *inputs: Any, timeout: float | None = None, trace: Recorder | None = None
    ) -> Any:
        """Run one step, awaited. `timeout` replaces the one given to `compile`."""
        try:
            return self._repack(
                await self._executable.run_async(inputs, self._admit(inputs, timeout), trace)
            )
        except OpError as error:
            claim_for_step(error)
            raise

    def explain(self) -> str:
        """The plan as text: what was folded and merged, the regions, their loops and source."""
        return explain(self._executable.plan)

    def _admit(self, inputs: tuple[Any, ...], timeout: float | None) -> float | None:
        """Check the call, and give its deadline."""
        if len(inputs) != self._arity or self._runtime.closed:
            self._runtime.check_open()
            names = [tensor.name for tensor in self._executable.feeds.tensors]
            raise InvalidArgumentError(
                f"expected a value for each of {names}, but got {len(inputs)}"
            )
        if timeout is None:
            timeout = self._timeout
        return None if timeout is None else deadline_after(timeout)
