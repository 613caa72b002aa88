"""Sessions: from fetches and feeds to cached plans, and from plans to results."""

from flowexec.session.compiled import CompiledFunction
from flowexec.session.session import Session

__all__ = ["CompiledFunction", "Session"]
