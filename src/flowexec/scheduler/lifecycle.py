"""Take a step through its life: admit it, queue it, run it, and unwind it if it stops.

Policy. `Step.run` is one coroutine for every kind of step and every kind of caller. A blocking
caller runs it with `waiting.complete`, on a waker that blocks the thread. A step stops at its first
failure, or when its caller is cancelled or interrupted. It then cancels its calls, and waits up to
`GRACE_SECONDS` for its coroutines to unwind before it raises.

State. A step's fields are those of `Scope`. Its methods run on the driver, except that any thread
may call `strand` once the driver's event loop has closed.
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

# A step that has stopped waits this long for its coroutines to unwind.
GRACE_SECONDS = 1.0

_STOPPED = CancelledError("the step has stopped")


class Step(Scope):
    """A scope that has a driver. A subclass supplies the work, by overriding the hooks below."""

    __slots__ = ()

    runtime: Runtime
    has_caller = True
    # This says whether the step counts towards `max_steps`.
    needs_a_permit = True

    async def run(self) -> Any:
        """Return the step's result, or raise its first failure once its coroutines have unwound."""
        runtime, waker = self.runtime, self.waker
        try:
            try:
                # This comes before the check, so that `close` cannot miss the step.
                runtime.scopes.add(self)
                if runtime.closed and self.has_caller:
                    runtime.check_open()
                # A Trio waker starts out woken, so that every step there is a checkpoint.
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
            except GeneratorExit:  # The coroutine is being closed, so it cannot await.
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
        """Do the work, sleeping on `waker`, until there is a result or the step has failed."""
        raise NotImplementedError

    def failure(self) -> OpError:
        """Return the error to raise to the caller, once a failed step has unwound."""
        return self.failures[0]

    def stop(self) -> None:
        """Cancel whatever a failed step still has in flight."""
        self.cancel_running()

    def is_unwound(self) -> bool:
        """Return whether a stopped step has nothing left that its caller should wait for."""
        return not any(child.delays_caller() for child in list(self.running))

    def leave(self) -> None:
        """Release the step's permit and waker, as the caller leaves.

        Calls that are still running keep their kernels open.
        """
        self.is_over = True
        if self.failures:  # The error's traceback leads back here, and must not form a cycle.
            self.failures[:], self.failed_call = [_STOPPED], None
        self.waker.close()
        if self.ended:
            self._drop_ended()
        self.runtime.release(self)

    # Stopping

    def strand(self, is_left_behind: bool) -> None:
        """Stop and leave on the driver's behalf, since its event loop will never run it again."""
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
        """Stop the step, and give its calls the grace period, even if the task is cancelled."""
        self._stop()
        if not self.is_unwound():
            waker, grace_ends = self.waker, time.monotonic() + GRACE_SECONDS
            await shielded(lambda: wait_until(waker, self.is_unwound, grace_ends), waker.is_awaited)

    def _drop(self) -> None:
        """Stop the step without waiting, because its coroutine is being closed."""
        if (loop := self.waker.loop) is not None and loop.is_closed():
            self.strand(is_left_behind=self.is_over)
            self.runtime.stranded.discard(self)  # Its caller is about to count it as ended.
        else:
            self._stop()
        self.is_over = True
