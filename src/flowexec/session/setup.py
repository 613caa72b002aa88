"""What a session's options come to, which all its plans share."""

from __future__ import annotations

from dataclasses import dataclass

from flowexec.compiler.placement import Placer
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.step_queue import StepQueue
from flowexec.session.overrides import Overrides


@dataclass(eq=False)
class Setup:
    runtime: Runtime
    placer: Placer
    overrides: Overrides
    queue: StepQueue | None
    checks_numerics: bool
