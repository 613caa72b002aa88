"""Do long work that surrounds a step, such as planning or converting feeds, on another thread.

The caller's wait for that work is itself a step, so it obeys the deadline, and `close` can cancel
it.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from flowexec.core.errors import DeadlineExceededError, OpError, Phase, copy_error, locate
from flowexec.scheduler.lifecycle import Step
from flowexec.scheduler.loops import blocking_context
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import next_step_id
from flowexec.scheduler.waiting import wait_until
from flowexec.scheduler.wakers import Waker, new_waker


class Work:
    """One call of a function, for which any number of callers may wait.

    `doing` describes the work in the message of a timeout.
    """

    def __init__(self, fn: Callable[[], object], phase: Phase, doing: str) -> None:
        self.phase, self.doing = phase, doing
        # The thread that does or refuses the work sets these three, `has_ended` last.
        self.has_ended = False
        self.value: Any = None
        self.error: OpError | None = None
        # Each waiting caller adds and removes its own waker.
        self.wakers: dict[Waker, None] = {}
        self._fn: Callable[[], object] | None = fn

    def run(self, is_inline: bool = False) -> None:
        try:
            assert self._fn is not None
            self.value = self._fn()
        except OpError as error:
            self.error = error
        except BaseException as error:
            if is_inline and not isinstance(error, Exception):
                # Ctrl-C is meant for this caller alone. The others get None, and may try again.
                raise
            self.error = locate(error, self.phase)
        finally:
            self.end()

    def refuse(self, error: OpError) -> None:
        self.error = locate(error, self.phase)
        self.end()

    def end(self) -> None:
        self._fn = None  # The function may refer to a session, which a caller may now drop.
        self.has_ended = True
        for waker in list(self.wakers):
            waker.wake()


class WaitingStep(Step):
    """A step that waits for a `Work`, and returns its value.

    Once the step is admitted, it calls `begin`, which starts the work or finds it under way.
    """

    needs_a_permit = False

    def __init__(
        self,
        runtime: Runtime,
        begin: Callable[[WaitingStep], Work],
        deadline: float | None,
        is_awaited: bool,
    ) -> None:
        context = contextvars.copy_context() if is_awaited else blocking_context()
        super().__init__(runtime, next_step_id(), deadline, context, new_waker(is_awaited))
        self._begin = begin

    async def work(self) -> Any:
        work, waker = self._begin(self), self.waker
        # `begin` may refer to a session, and an error's traceback would keep it alive.
        del self._begin
        work.wakers[waker] = None
        try:
            await wait_until(waker, lambda: work.has_ended or bool(self.failures), self.deadline)
        finally:
            del work.wakers[waker]
        if work.error is not None and not self.failures:
            raise copy_error(work.error)  # Each caller gets a copy, to put its own step id on.
        if not (work.has_ended or self.failures):
            reason = DeadlineExceededError(f"the step timed out while {work.doing}")
            self.fail(locate(reason, work.phase))
        return work.value

    def stop(self) -> None:
        if (job := self.job) is not None:
            self.runtime.helpers.abandon(job)

    def leave(self) -> None:
        self.job = None
        super().leave()


async def on_a_helper(
    runtime: Runtime, work: Work, deadline: float | None, is_awaited: bool
) -> Any:
    """Have one of the session's helper threads do `work`, and return its value."""

    def begin(step: WaitingStep) -> Work:
        step.job = step.new_job(work.run, work.refuse, work.doing)
        step.submit(step.job, runtime.helpers)
        return work

    return await WaitingStep(runtime, begin, deadline, is_awaited).run()
