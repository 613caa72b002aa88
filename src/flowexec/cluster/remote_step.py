"""Wait, on the caller's side, for a step that runs on a worker.

It has the usual lifecycle, so `max_steps`, `close` and Ctrl-C treat it as any other step. Its
deadline is enforced here, whatever the cluster does. Once it has stopped, it waits the usual grace
period for the worker's side to unwind.
"""

from __future__ import annotations

import contextlib
import contextvars
import time
from typing import TYPE_CHECKING

from flowexec.cluster.dispatch import PendingStep, RemotePlan
from flowexec.cluster.messages import Failure, Reply
from flowexec.core.errors import (
    Code,
    DeadlineExceededError,
    OpError,
    UnavailableError,
    describe_error,
    locate,
)
from flowexec.graph.node import Node
from flowexec.scheduler.lifecycle import Step
from flowexec.scheduler.scope import next_step_id
from flowexec.scheduler.wakers import new_waker
from flowexec.scheduler.watching.spans import Recorder, TracedStep

if TYPE_CHECKING:
    from flowexec.cluster.link import Link

# The driver checks the link this often, since a client that closes may stop the loop that would
# have reported it.
_CHECK_SECONDS = 0.25


class RemoteStep(Step):
    """A step that returns the worker's pickled results. With no `feeds`, it only plans."""

    def __init__(
        self,
        link: Link,
        remote_plan: RemotePlan,
        feeds: bytes | None,
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> None:
        waker = new_waker(is_awaited)
        super().__init__(link.runtime, next_step_id(), deadline, contextvars.copy_context(), waker)
        self.needs_a_permit = feeds is not None
        self._link, self._trace = link, trace
        self._start = time.perf_counter()
        self._is_sent = self._is_stopping = False
        step_numbers = link.step_numbers.take(remote_plan.random_nodes)
        self._pending = PendingStep(
            remote_plan,
            self.id,
            feeds,
            step_numbers,
            deadline,
            trace is not None,
            is_awaited,
            waker.wake,
        )

    async def work(self) -> bytes | Failure | OpError | None:
        while not self._advance():
            soon = time.monotonic() + _CHECK_SECONDS
            await self.waker.wait(soon if self.deadline is None else min(soon, self.deadline))
        return self._outcome()

    def _advance(self) -> bool:
        """Send the step if it is unsent, and return whether it has an outcome or has failed."""
        self.waker.is_woken = False
        if self._pending.answer is None and (outage := self._link.outage(self.deadline)):
            self.fail(locate(UnavailableError(outage), "compute"))
        self.check_deadline()
        if not (self._is_sent or self.failures):
            self._is_sent = True
            # The next check of the link will report the outage.
            with contextlib.suppress(RuntimeError):
                self._link.dispatcher.send(self._pending)
        if isinstance(outcome := self._outcome(), Failure | OpError):
            self.fail(outcome.error() if isinstance(outcome, Failure) else outcome)
        return outcome is not None or bool(self.failures)

    def failure(self) -> OpError:
        """Return the first failure, or for a timeout the worker's error, which names nodes."""
        first, outcome = self.failures[0], self._outcome()
        if isinstance(outcome, Failure) and outcome.code == first.code == Code.DEADLINE_EXCEEDED:
            first = outcome.error()
            first.step_id = self.id
        return first

    def stop(self) -> None:
        if self._is_sent and self._pending.answer is None and not self._is_stopping:
            with contextlib.suppress(RuntimeError):  # The client's loop has closed.
                self._link.dispatcher.stop(self._pending, self.is_overdue())
                self._is_stopping = True

    def is_unwound(self) -> bool:
        return not self._is_stopping or self._pending.answer is not None

    def leave(self) -> None:
        super().leave()
        if self.runtime.closed:
            self._link.release_if_unused()

    def _timeout(self, running: list[Node]) -> OpError:
        return locate(DeadlineExceededError("the step timed out on the cluster"), "compute")

    def _outcome(self) -> bytes | Failure | OpError | None:
        answer = self._pending.answer
        return answer.outcome if isinstance(answer, Reply) else answer

    def record(self, error: BaseException | None) -> None:
        """Add the step to the caller's trace, if there is one.

        The worker has a different clock, so its spans are centred in the round trip.
        """
        if (trace := self._trace) is None:
            return
        end, answer = time.perf_counter(), self._pending.answer
        text = None if error is None else describe_error(error)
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
