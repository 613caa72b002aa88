"""The caller's half of a step that runs on a worker.

It is a `Step` with no kernels, so `max_steps`, `close` and Ctrl-C treat it as any other. Its
deadline is kept here, whatever the cluster does. Once stopped, it waits for the worker's half to
unwind, for the usual grace.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import TYPE_CHECKING, Any

from flowexec.cluster.dispatch import Route, Ticket
from flowexec.cluster.messages import Failure, Reply
from flowexec.core.errors import (
    Code,
    DeadlineExceededError,
    InvalidArgumentError,
    OpError,
    UnavailableError,
    described,
    locate,
)
from flowexec.scheduler.bells import AwaitedBell, Bell, ThreadBell
from flowexec.scheduler.drivers import GRACE_SECONDS
from flowexec.scheduler.step import Step
from flowexec.scheduler.waiting import wait_shielded
from flowexec.scheduler.watching.spans import Recorder, TracedStep

if TYPE_CHECKING:
    from flowexec.cluster.link import Link

# A client that closes may take its loop with it, and then nobody is left to say so.
_CHECK_SECONDS = 0.25


class RemoteStep(Step):
    def __init__(
        self,
        link: Link,
        route: Route,
        feeds: bytes | None,
        deadline: float | None,
        trace: Recorder | None,
        bell: Bell,
    ) -> None:
        super().__init__(link.runtime, {}, deadline, bell)
        self._link, self._trace = link, trace
        self._queue = None if feeds is None else link.queue  # Planning takes no place in it.
        self._start = time.perf_counter()
        self._is_sent = False
        self._grace_ends: float | None = None  # until it has been told to stop
        turns = link.turns.take(route.random_nodes)
        self._ticket = Ticket(
            route, self.id, feeds, turns, deadline, trace is not None, bell.is_awaited, bell.ring
        )

    def run_blocking(self, bell: ThreadBell) -> Any:
        try:
            self._enter()
            while self._is_held_back():
                bell.wait(self.deadline)
            self._send()
            while not self.has_news():
                bell.wait(self._next_check())
            if self.is_overdue():
                grace_ends = self._tell_to_stop()
                while self.is_unwinding() and time.monotonic() < grace_ends:
                    bell.wait(grace_ends)
            return self._result()
        except BaseException as error:
            grace_ends = self._tell_to_stop()
            while self.is_unwinding() and time.monotonic() < grace_ends:
                bell.wait(grace_ends)
            self._record(error)
            raise
        finally:
            self._leave()

    async def run_awaited(self, bell: AwaitedBell) -> Any:
        try:
            self._enter()
            while self._is_held_back():
                await bell.wait(lambda: not self._is_held_back(), self.deadline)
            self._send()
            while not self.has_news():
                await bell.wait(self.has_news, self._next_check())
            if self.is_overdue():
                await self._unwind(bell)
            return self._result()
        except GeneratorExit:  # The coroutine is being closed, so cannot await.
            self._tell_to_stop()
            raise
        except BaseException as error:
            await self._unwind(bell)
            self._record(error)
            raise
        finally:
            self._leave()

    def has_news(self) -> bool:
        if self._ticket.answer is None and (trouble := self._link.trouble(self.deadline)):
            self.fail(locate(UnavailableError(trouble), "compute"))
        return self._ticket.answer is not None or self.has_stopped()

    def is_unwinding(self) -> bool:
        return self._is_sent and self._ticket.answer is None

    def _enter(self) -> None:
        self.runtime.admit(self)
        if self._queue is not None:
            self._queue.enter(self)

    def _is_held_back(self) -> bool:
        return self._queue is not None and self._queue.holds_back(self)

    def _send(self) -> None:
        if not self.has_news():
            with contextlib.suppress(RuntimeError):  # `has_news` will tell.
                self._is_sent = True
                self._link.dispatcher.send(self._ticket)

    def _next_check(self) -> float:
        soon = time.monotonic() + _CHECK_SECONDS
        return soon if self.deadline is None else min(soon, self.deadline)

    def _tell_to_stop(self) -> float:
        """Gives the end of the grace, which is given once."""
        if self._grace_ends is None:
            self._grace_ends = time.monotonic()
            if self.is_unwinding():
                with contextlib.suppress(RuntimeError):  # The client's loop has closed.
                    self._link.dispatcher.stop(self._ticket, self.is_overdue())
                    self._grace_ends += GRACE_SECONDS
        return self._grace_ends

    async def _unwind(self, bell: AwaitedBell) -> None:
        grace_ends = self._tell_to_stop()

        def is_unwound() -> bool:
            return not self.is_unwinding() or time.monotonic() >= grace_ends

        await wait_shielded(lambda: bell.wait(is_unwound, grace_ends), is_unwound)

    def _result(self) -> Any:
        answer = self._ticket.answer
        outcome = answer.outcome if isinstance(answer, Reply) else answer
        # The worker's word for a timeout is the better one, as it names the nodes.
        is_timeout = isinstance(outcome, Failure) and outcome.code == Code.DEADLINE_EXCEEDED
        if self._grace_ends is not None and not is_timeout and not self.failures:
            self.fail(locate(DeadlineExceededError("the step timed out on the cluster"), "compute"))
        if isinstance(outcome, bytes) and not self.failures:
            try:
                results = pickle.loads(outcome)
            except Exception as error:
                reason = InvalidArgumentError(f"the results could not be loaded: {error}")
                self.fail(locate(reason, "compute"))
            else:
                self._record(None)
                return results
        elif isinstance(outcome, Failure | OpError):
            self.fail(outcome.error() if isinstance(outcome, Failure) else outcome)
        raise self.failures[0]

    def _record(self, error: BaseException | None) -> None:
        """The worker's clock is not ours, so its spans are put midway through the round trip."""
        if (trace := self._trace) is None:
            return
        end, answer = time.perf_counter(), self._ticket.answer
        text = None if error is None else described(error)
        step = TracedStep(self.id, self._start, end, [], text, 0)
        if isinstance(answer, Reply) and (theirs := answer.trace):
            shift = (step.start + step.end - theirs.start - theirs.end) / 2
            step.spans = theirs.spans[: max(trace._room, 0)]
            step.dropped = theirs.dropped + len(theirs.spans) - len(step.spans)
            trace._room -= len(step.spans)
            for span in step.spans:
                span.start, span.end = span.start + shift, span.end + shift
                span._slices = span._slices and [(a + shift, b + shift) for a, b in span._slices]
        trace.steps.append(step)

    def _leave(self) -> None:
        if self._queue is not None:
            self._queue.leave(self)
        self.finish()
        if self.runtime.closed:
            self._link.release_if_unused()
