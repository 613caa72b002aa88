"""The life of a step: admit, queue, run, wait, and unwind.

It is one coroutine for every kind of step and every kind of caller. A blocking caller runs it with
`waiting.complete`, on a waker that blocks.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any

from flowexec.core.errors import CancelledError, OpError
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import Scope
from flowexec.scheduler.waiting import shielded, wait_until

# How long a step that has stopped waits for its coroutines to unwind.
GRACE_SECONDS = 1.0

_STOPPED = CancelledError("the step has stopped")


class Step(Scope):
    """A scope with a driver. A subclass says what the work is, through the hooks below."""

    __slots__ = ()

    runtime: Runtime
    has_caller = True
    # Whether it counts towards `max_steps`.
    needs_a_permit = True

    async def run(self) -> Any:
        """Return the step's result, or raise its first failure once its coroutines have unwound."""
        runtime, waker = self.runtime, self.waker
        try:
            try:
                runtime.scopes.add(self)  # Before the check, so that `close` cannot miss it.
                if runtime.closed and self.has_caller:
                    runtime.check_open()
                if waker.is_woken:
                    await waker.wait(None)
                if (queue := runtime.queue) is not None and self.needs_a_permit:
                    queue.enter(self)
                    if not queue.is_wait_over(self):
                        await self._wait_for_a_permit(functools.partial(queue.is_wait_over, self))
                result = await self.work()
                if not self.failures:
                    return result
                del result
            except GeneratorExit:  # The coroutine is being closed, so cannot await.
                self._drop()
                raise
            except BaseException:
                await self._unwind()
                raise
            await self._unwind()
            raise self.failure()
        finally:
            if runtime.closed and waker.is_awaited and self.has_caller and not self.is_over:
                try:
                    await runtime.close_kernels_after(self)
                finally:
                    self.leave()
            else:
                self.leave()

    async def _wait_for_a_permit(self, may_go: Callable[[], bool]) -> None:
        began = time.monotonic()
        await wait_until(self.waker, may_go, self.deadline)
        if telemetry := self.runtime.telemetry:
            telemetry.note_step_wait(time.monotonic() - began)

    # The hooks

    def work(self) -> Coroutine[Any, Any, Any]:
        """Do the work, waiting on `waker`, until there is a result or the step has failed."""
        raise NotImplementedError

    def failure(self) -> OpError:
        """Return the error for the caller of a step that has failed, and unwound."""
        return self.failures[0]

    def stop(self) -> None:
        """Cancel what a step that has failed still has in flight."""
        self.cancel_running()

    def is_unwound(self) -> bool:
        return not any(child.delays_caller() for child in list(self.running))

    def leave(self) -> None:
        """Give up all that the caller holds. Calls that are running keep their kernels open."""
        self.is_over = True
        if self.failures:  # The error's traceback leads back here, and must not form a cycle.
            self.failures[:], self.failed_call = [_STOPPED], None
        self.waker.close()
        if self.ended:
            self._drop_ended()
        self.runtime.release(self)

    # The ways out

    def strand(self, is_left_behind: bool) -> None:
        """Leave in the driver's place, since that will never run again."""
        if not is_left_behind:
            self.runtime.stranded.add(self)
            self.failures.append(_STOPPED)
        super().strand(is_left_behind)
        if not is_left_behind:
            self.stop()
            self.leave()

    def _stop(self) -> None:
        if not self.failures:
            self.fail(CancelledError("the caller left"))
        self.stop()

    async def _unwind(self) -> None:
        self._stop()
        if not self.is_unwound():
            waker, grace_ends = self.waker, time.monotonic() + GRACE_SECONDS
            await shielded(lambda: wait_until(waker, self.is_unwound, grace_ends), waker.is_awaited)

    def _drop(self) -> None:
        if (loop := self.waker.loop) is not None and loop.is_closed():
            self.strand(is_left_behind=self.is_over)
            self.runtime.stranded.discard(self)  # Its caller is about to count it as ended.
        else:
            self._stop()
        self.is_over = True
