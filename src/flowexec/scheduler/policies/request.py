"""Define the request for a node's outputs, which stages pass to each other.

Policy. A request ends exactly once. It is *settled* with an outcome, as a promise is, or
*withdrawn* with none. Either way, its clean-ups run.

State. A request takes no lock. Any thread may end it, and the first to pop `_on_end` decides how.
"""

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

# An outcome is the outputs, or the error as the kernel raised it. Requests may share one, so it
# must not be changed.
Outcome: TypeAlias = list[Array] | BaseException
OnEnd: TypeAlias = Callable[[Outcome], object]
# A stage accepts a request, and settles it sooner or later unless it ends otherwise. A stage does
# not raise.
Stage: TypeAlias = Callable[["Request"], None]


class Request:
    """A request for the outputs of a node, whose outcome goes to `on_end`."""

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
        # Only the stage that currently has the request changes its public fields.
        self.scope = scope
        self.unit = unit
        self.watch = watch
        self.inputs = inputs
        self.deadline = deadline
        # If this is set, the last stage calls it with the request and a continuation, just before
        # the attempt. A batch gets its inputs this way.
        self.prepare: Callable[[Request, Callable[[], object]], None] | None = None
        self.cause: BaseException | None = None  # This is the error that a fallback is called for.
        self.span: Span | None = None  # With telemetry, this span is current while the kernel runs.
        # Any thread may pop from these two lists, and append a clean-up.
        self._on_end = [on_end]
        self._clean_ups: list[Callable[[], object]] = []

    @property
    def is_over(self) -> bool:
        return not self._on_end

    @property
    def node(self) -> Node:
        return self.unit.nodes[0]

    def is_abandoned(self) -> bool:
        """Return whether the caller may have left, and so may be writing to the inputs again."""
        return not self._on_end or bool(self.scope.failures)

    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def when_ready(self, action: Callable[[], object]) -> None:
        """Call `action` once the request has its inputs or has ended. The last stage calls this."""
        if prepare := self.prepare:
            self.prepare = None
            prepare(self, action)
        else:
            action()

    def offload(self, action: Callable[[], object]) -> None:
        """Have a helper thread call an action that may take long.

        If the pool refuses the job, the request is failed and `action` is called all the same, on
        the refusing thread. It must therefore return quickly when the request is over.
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
        """Return an independent request with this one's scope, deadline and span."""
        other = Request(self.scope, self.unit, self.watch, inputs, self.deadline, on_end)
        other.span = self.span
        return other

    def settle(self, outcome: Outcome) -> None:
        """End the request with an outcome, unless it has ended already."""
        if on_end := self._close():
            on_end(outcome)

    def withdraw(self) -> bool:
        """End the request with no outcome. Return False if it had ended already."""
        return self._close() is not None

    def when_over(self, clean_up: Callable[[], object]) -> None:
        """Have `clean_up` called when the request ends, or now if it has ended.

        Clean-ups run newest first, and before the outcome is passed on.
        """
        self._clean_ups.append(clean_up)
        if not self._on_end:
            self._clean_up()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        """Have the scope's loop call `action` after `seconds`, unless the request ends first."""
        try:
            if self._on_end:
                self.when_over(Timer(self.scope.loop, seconds, action).cancel)
        except OpError as error:
            self.settle(error)

    def shorten_deadline(self, seconds: float) -> bool:
        """Move the deadline to `seconds` from now. Return False if it is already no later."""
        deadline = time.monotonic() + seconds
        if self.deadline is not None and self.deadline <= deadline:
            return False
        self.deadline = deadline
        return True

    def expire_at_deadline(self, reason: str) -> None:
        """Fail the request with `DeadlineExceededError(reason)` when its deadline comes."""

        def expire() -> None:
            if on_end := self._close():
                # The error is passed on a turn later, so that the cancelled coroutine has begun to
                # unwind.
                self.scope.loop.call_soon(on_end, DeadlineExceededError(reason))

        assert self.deadline is not None
        self.after(self.deadline - time.monotonic(), expire)

    def _close(self) -> OnEnd | None:
        """End the request, and return its callback, or None if it had ended already."""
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
    """A `loop.call_later` that any thread may set or cancel.

    It never fires early, however coarse the loop's clock is.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, seconds: float, action: Callable[[], object]
    ) -> None:
        self._loop, self._due = loop, time.monotonic() + seconds
        # Any thread may clear the action, to cancel it. Only the loop touches the handle.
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
