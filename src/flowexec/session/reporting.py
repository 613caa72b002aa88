"""Turning telemetry on, and running each step in a span."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from flowexec.core.errors import FailedPreconditionError, OpError, code_of
from flowexec.core.options import refusal
from flowexec.core.types.dtypes import Array
from flowexec.scheduler.counters import Counters
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import next_step_id

if TYPE_CHECKING:
    from flowexec.scheduler.telemetry import Telemetry

# As `Executable.run`.
Run: TypeAlias = Callable[..., Coroutine[Any, Any, list[Array]]]


def telemetry_for(wanted: object) -> Telemetry | None:
    if not isinstance(wanted, bool):
        raise refusal("telemetry", "True or False", wanted)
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
    """Return `run`, made to report each step."""

    async def run_in_a_span(*arguments: Any) -> list[Array]:
        with telemetry.step(None):
            return await run(*arguments)

    return run_in_a_span


def refuse_if_closed(runtime: Runtime) -> None:
    """Of a closed session. It is never in flight, or callers that retry would hold up the drain."""
    try:
        runtime.check_open()
    except OpError as error:
        count_refusal(runtime, error)
        raise


def count_refusal(runtime: Runtime, error: OpError) -> None:
    """Count a step whose inputs were refused before it could begin."""
    runtime.counters.add("refusals")
    note_failure(runtime.counters, error)


def note_failure(counters: Counters, error: BaseException) -> None:
    """For the error that a step's caller is about to get."""
    if isinstance(error, OpError):
        assign_step_id(error)
    counters.add_failure(code_of(error))


def assign_step_id(error: OpError) -> None:
    """Number the step of an error that came before there was a `Step`, or without one."""
    if error.step_id is None:
        error.step_id = next_step_id()
        if error.phase == "build":
            error.phase = "feed"
