"""A demand for a node's outputs, which ends exactly once. It takes no lock."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from flowexec.core.dtypes import Array
from flowexec.core.errors import DeadlineExceededError

if TYPE_CHECKING:
    from flowexec.compiler.plan import Unit
    from flowexec.scheduler.step import Step
    from flowexec.scheduler.watching.watches import FrameWatch

# The outputs, or the error as the kernel raised it. Neither may be changed: requests share them.
Outcome: TypeAlias = list[Array] | BaseException
OnEnd: TypeAlias = Callable[[Outcome], object]
# Takes a request on, and sees that it is settled unless it ends otherwise. It does not raise.
Stage: TypeAlias = Callable[["Request"], None]


class Request:
    """Whoever pops `_on_end` first, on any thread, decides how it ends."""

    __slots__ = ("_clean_ups", "_on_end", "deadline", "inputs", "prepare", "step", "unit", "watch")

    def __init__(
        self,
        step: Step,
        unit: Unit,
        watch: FrameWatch | None,
        inputs: list[Array],
        deadline: float | None,
        on_end: OnEnd,
    ) -> None:
        self.step = step
        self.unit = unit
        self.watch = watch
        self.inputs = inputs
        self.deadline = deadline
        # If set, it gives the request its inputs, at the last moment.
        self.prepare: Callable[[Request], None] | None = None
        self._on_end = [on_end]
        self._clean_ups: list[Callable[[], object]] = []

    @property
    def is_over(self) -> bool:
        return not self._on_end

    def is_abandoned(self) -> bool:
        """Whether its caller may have left. Until then, no one writes to its inputs."""
        return not self._on_end or bool(self.step.failures)

    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def get_ready(self) -> None:
        """For the last stage. The request may have ended afterwards."""
        if prepare := self.prepare:
            self.prepare = None
            prepare(self)

    def child(self, on_end: OnEnd, inputs: list[Array] | None = None) -> Request:
        """A request on behalf of this one, which is withdrawn when this one ends."""
        inputs = self.inputs if inputs is None else inputs
        child = Request(self.step, self.unit, self.watch, inputs, self.deadline, on_end)
        self.when_over(child.withdraw)
        return child

    def settle(self, outcome: Outcome) -> None:
        if on_end := self._close():
            on_end(outcome)

    def withdraw(self) -> bool:
        """End it with no outcome. False if it had ended already."""
        return self._close() is not None

    def when_over(self, clean_up: Callable[[], object]) -> None:
        """Clean-ups run however it ends: the latest first, and before the outcome is passed on."""
        self._clean_ups.append(clean_up)
        if not self._on_end:
            self._clean_up()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        """Have the step's loop call `action` then, unless the request has ended."""
        if self._on_end:
            self.when_over(Timer(self.step.loop, seconds, action).cancel)

    def expire_in(self, seconds: float, reason: str) -> None:
        deadline = time.monotonic() + seconds
        if self.deadline is not None and self.deadline <= deadline:
            return
        self.deadline = deadline

        def expire() -> None:
            if on_end := self._close():
                # A turn later, by when a coroutine that this cancelled has begun to unwind.
                self.step.loop.call_soon(on_end, DeadlineExceededError(reason))

        self.after(seconds, expire)

    def _close(self) -> OnEnd | None:
        try:
            on_end = self._on_end.pop()
        except IndexError:
            return None
        self._clean_up()
        return on_end

    def _clean_up(self) -> None:
        while self._clean_ups:
            try:
                clean_up = self._clean_ups.pop()
            except IndexError:  # Another thread took the last.
                return
            clean_up()


class Timer:
    """`loop.call_later` for any thread. It never fires early, however coarse the loop's clock."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, seconds: float, action: Callable[[], object]
    ) -> None:
        self._loop, self._due = loop, time.monotonic() + seconds
        self._action: Callable[[], object] | None = action
        self._handle: asyncio.TimerHandle | None = None
        on_loop(loop, self._arm)

    def cancel(self) -> None:
        if self._action is not None:
            self._action = None
            on_loop(self._loop, self._disarm)

    def _arm(self) -> None:
        if self._action is not None:
            self._handle = self._loop.call_later(self._due - time.monotonic(), self._fire)

    def _disarm(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _fire(self) -> None:
        self._handle = None
        if time.monotonic() < self._due:
            self._arm()
        elif action := self._action:
            self._action = None
            action()


def on_loop(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """Call `action` on `loop`: now if that is this thread's, and never if it has closed."""
    if asyncio._get_running_loop() is loop:
        action()
    else:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(action)
