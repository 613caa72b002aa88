"""What a session's options come to, which all its plans share."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from flowexec.compiler.passes.placement import Placer
from flowexec.scheduler.binding import Binder
from flowexec.scheduler.runtime import Runtime
from flowexec.session.overrides import Overrides


class Fusion(enum.Enum):
    """When a plan's nodes are compiled for the CPU."""

    NEVER = enum.auto()
    WHEN_LARGE = enum.auto()
    ALWAYS = enum.auto()


@dataclass(eq=False)
class Setup:
    runtime: Runtime
    placer: Placer
    overrides: Overrides
    binder: Binder
    checks_numerics: bool
