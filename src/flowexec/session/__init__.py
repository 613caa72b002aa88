"""Sessions: from fetches and feeds to cached plans, and from plans to results."""

from flowexec.scheduler.counters import Stats
from flowexec.session.async_stream import AsyncStream
from flowexec.session.compiled import CompiledFunction
from flowexec.session.session import Session
from flowexec.session.stream import Stream

__all__ = ["AsyncStream", "CompiledFunction", "Session", "Stats", "Stream"]
