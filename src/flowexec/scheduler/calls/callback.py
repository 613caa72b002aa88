"""Call a kernel that reports its end through a `done` callback. Such a call needs no task."""

from __future__ import annotations

import logging

from flowexec.core.errors import FailedPreconditionError, InternalError
from flowexec.core.ops.context import running_call
from flowexec.scheduler.calls.call import LoopCall
from flowexec.scheduler.loops import Loop


class CallbackCall(LoopCall):
    """A call of an `AsyncOpKernel`.

    It ends once `compute_async` has returned and `done` has been called, in either order.
    """

    __slots__ = ("has_returned", "is_done")

    blocking_hint = "compute_async should only start the work, and return"

    def start(self, loop: Loop) -> None:
        if self.scope.failures:
            self.scope.end_call(self)
            return
        # The loop sets `has_returned`, and the thread that calls `done` sets `is_done`. Each sets
        # its own flag before it reads the other, so at least one of them sees both.
        self.has_returned = self.is_done = False
        self.kernel.last_loop = loop
        done = _Done()
        done.call, done.is_unused = self, True
        try:
            running_call.set(self)
            self.kernel.begin(self, done)
        except BaseException as error:
            if not (self.ended and isinstance(error, FailedPreconditionError)):
                self.refuse(error)
                if isinstance(error, KeyboardInterrupt) and self.scope.waker.loop is not None:
                    raise
                return
            # Calling `done` again, or using the context after it, does not change the outcome.
            logging.getLogger("flowexec").exception("node %r raised after `done`", self.node_name)
        self.has_returned = True
        if self.is_done:
            self.scope.end_call(self)

    def drop(self) -> None:
        """Fail the call, because its `done` was collected without being called.

        A finalizer can run at any point on any thread, so the work is posted to the loop.
        """

        def report() -> None:
            self.fail(InternalError("the kernel dropped `done` without calling it"))
            self.is_done = True
            if self.has_returned:
                self.scope.end_call(self)

        try:
            self.scope.loop.call_soon_threadsafe(report)
        except RuntimeError:  # The loop has closed.
            report()

    def strand(self, is_left_behind: bool) -> None:
        """End the call, unless its step had already left it behind.

        A call that was left behind has been cancelled, and may still be at work on a thread.
        """
        if not (is_left_behind or self.ended):
            self._run_cancel_callbacks()
            self.scope.end_call(self)


class _Done:
    """The `done` callback of a call. Only the kernel holds it, so its finalizer sees it dropped."""

    __slots__ = ("__weakref__", "call", "is_unused")

    call: CallbackCall
    is_unused: bool

    def __call__(self) -> None:
        call = self.call
        try:
            del self.is_unused  # This is `scope.claim`, inlined to save a call.
        except AttributeError:
            name = call.node_name
            raise FailedPreconditionError(f"`done` of node {name!r} was called twice") from None
        if call.ended:
            return  # compute_async raised, or its loop has closed.
        # The context is invalid from now on, even if compute_async has yet to return.
        call.ended = True
        try:
            if not call.scope.failures:
                call.outputs = call.kernel.collect(call)
        except Exception as error:
            call.fail(error)
        call.is_done = True
        if call.has_returned:
            call.scope.end_call(call)

    def __del__(self) -> None:
        if not self.call.ended:
            self.call.drop()
