"""The calls that start on an event loop, by the style of their kernel."""

from __future__ import annotations

from flowexec.scheduler.calls.callback import CallbackCall
from flowexec.scheduler.calls.coroutine import CoroutineCall

LoopCall = CoroutineCall | CallbackCall

ON_LOOP: dict[str, type[LoopCall]] = {"coroutine": CoroutineCall, "callback": CallbackCall}
