"""Hold the objects that a session makes from its options, and that all its plans share."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from flowexec.compiler.passes.placement import Placer
from flowexec.scheduler.binding import Binder
from flowexec.scheduler.runtime import Runtime
from flowexec.session.overrides import Overrides


class Fusion(enum.Enum):
    """The choice of when a plan's nodes are compiled for the CPU."""

    NEVER = enum.auto()
    WHEN_LARGE = enum.auto()
    ALWAYS = enum.auto()


@dataclass(eq=False)
class Setup:
    """Everything of a session that planning needs."""

    runtime: Runtime
    placer: Placer
    overrides: Overrides
    binder: Binder
    checks_numerics: bool
