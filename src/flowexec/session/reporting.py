"""Report each step to the session's statistics, and to OpenTelemetry if that is turned on."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from flowexec.core.errors import FailedPreconditionError, OpError, code_of
from flowexec.core.options import invalid_option
from flowexec.core.types.dtypes import Array
from flowexec.scheduler.counters import Counters
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import next_step_id

if TYPE_CHECKING:
    from flowexec.scheduler.telemetry import Telemetry

# Such a function takes the arguments of `Executable.run`.
Run: TypeAlias = Callable[..., Coroutine[Any, Any, list[Array]]]


def telemetry_for(wanted: object) -> Telemetry | None:
    """Check the `telemetry` option, and return a reporter if it is True."""
    if not isinstance(wanted, bool):
        raise invalid_option("telemetry", "True or False", wanted)
    if not wanted:
        return None
    try:
        from flowexec.scheduler.telemetry import Telemetry
    except ImportError as error:
        raise FailedPreconditionError(
            f"telemetry needs OpenTelemetry's API ({error}); install flowexec[otel]"
        ) from error
    return Telemetry()


def reported(telemetry: Telemetry, run: Run) -> Run:
    """Return `run`, wrapped so that each step has a span."""

    async def run_in_a_span(*arguments: Any) -> list[Array]:
        with telemetry.step(None):
            return await run(*arguments)

    return run_in_a_span


def refuse_if_closed(runtime: Runtime) -> None:
    """Count a refusal and raise, unless the session still admits this call.

    A refused call is never counted as in flight, or callers that retry would prolong the drain.
    """
    try:
        runtime.check_open()
    except OpError as error:
        count_refusal(runtime, error)
        raise


def count_refusal(runtime: Runtime, error: OpError) -> None:
    """Count a step that was refused before it could begin."""
    runtime.counters.add("refusals")
    note_failure(runtime.counters, error)


def note_failure(counters: Counters, error: BaseException) -> None:
    """Count the error that a step's caller is about to get, and make sure that it has a step id."""
    if isinstance(error, OpError):
        assign_step_id(error)
    counters.add_failure(code_of(error))


def assign_step_id(error: OpError) -> None:
    """Give a step id to an error that arose outside any `Step`."""
    if error.step_id is None:
        error.step_id = next_step_id()
        if error.phase == "build":
            error.phase = "feed"
