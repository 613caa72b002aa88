"""A demand for a node's outputs, which ends exactly once. It takes no lock."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from flowexec.compiler.plan import Unit
from flowexec.core.errors import DeadlineExceededError, OpError
from flowexec.core.types.dtypes import Array
from flowexec.graph.node import Node
from flowexec.scheduler.loops import on_loop
from flowexec.scheduler.scope import Scope
from flowexec.scheduler.watching.watches import FrameWatch

if TYPE_CHECKING:
    from opentelemetry.trace import Span

# The outputs, or the error as the kernel raised it. Neither may be changed: requests share them.
Outcome: TypeAlias = list[Array] | BaseException
OnEnd: TypeAlias = Callable[[Outcome], object]
# Takes a request on, and sees that it is settled unless it ends otherwise. It does not raise.
Stage: TypeAlias = Callable[["Request"], None]


class Request:
    """Whoever pops `_on_end` first, on any thread, decides how it ends."""

    __slots__ = (
        "__weakref__",
        "_clean_ups",
        "_on_end",
        "cause",
        "deadline",
        "inputs",
        "prepare",
        "scope",
        "span",
        "unit",
        "watch",
    )

    def __init__(
        self,
        scope: Scope,
        unit: Unit,
        watch: FrameWatch | None,
        inputs: list[Array],
        deadline: float | None,
        on_end: OnEnd,
    ) -> None:
        self.scope = scope
        self.unit = unit
        self.watch = watch
        self.inputs = inputs
        self.deadline = deadline
        # If set, it gives the request its inputs at the last moment, and then calls the action.
        self.prepare: Callable[[Request, Callable[[], object]], None] | None = None
        self.cause: BaseException | None = None  # the error that a fallback is called for
        self.span: Span | None = None  # With telemetry, it is current while the kernel runs.
        self._on_end = [on_end]
        self._clean_ups: list[Callable[[], object]] = []

    @property
    def is_over(self) -> bool:
        return not self._on_end

    @property
    def node(self) -> Node:
        return self.unit.nodes[0]

    def is_abandoned(self) -> bool:
        """Whether its caller may have left. Until then, no one writes to its inputs."""
        return not self._on_end or bool(self.scope.failures)

    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def when_ready(self, action: Callable[[], object]) -> None:
        """For the last stage: call `action` once the request has its inputs, or has ended."""
        if prepare := self.prepare:
            self.prepare = None
            prepare(self, action)
        else:
            action()

    def offload(self, action: Callable[[], object]) -> None:
        """Have a helper call an action that may be long.

        If none will, the request ends first, and `action` is called here, so it must then be quick.
        """

        def run() -> None:
            try:
                action()
            except BaseException as error:
                self.settle(error)

        def refuse(error: OpError) -> None:
            self.settle(error)
            run()

        helpers = self.scope.runtime.helpers
        self.scope.submit(job := self.scope.new_job(run, refuse, self.node.name), helpers)
        self.when_over(functools.partial(helpers.abandon, job))

    def child(self, on_end: OnEnd) -> Request:
        """Return a request on behalf of this one, which is withdrawn when this one ends."""
        child = self.like(on_end, self.inputs)
        self.when_over(child.withdraw)
        return child

    def like(self, on_end: OnEnd, inputs: list[Array]) -> Request:
        other = Request(self.scope, self.unit, self.watch, inputs, self.deadline, on_end)
        other.span = self.span
        return other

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
        """Have the scope's loop call `action` then, unless the request has ended."""
        try:
            if self._on_end:
                self.when_over(Timer(self.scope.loop, seconds, action).cancel)
        except OpError as error:
            self.settle(error)

    def shorten_deadline(self, seconds: float) -> bool:
        """Leave it only so many seconds. False if it has no more than that already."""
        deadline = time.monotonic() + seconds
        if self.deadline is not None and self.deadline <= deadline:
            return False
        self.deadline = deadline
        return True

    def expire_at_deadline(self, reason: str) -> None:
        def expire() -> None:
            if on_end := self._close():
                # A turn later, by when a coroutine that this cancelled has begun to unwind.
                self.scope.loop.call_soon(on_end, DeadlineExceededError(reason))

        assert self.deadline is not None
        self.after(self.deadline - time.monotonic(), expire)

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
