"""Turning telemetry on, and running each step in a span."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from flowexec.core.errors import FailedPreconditionError
from flowexec.core.options import refusal
from flowexec.core.types.dtypes import Array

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
