"""A call of a done-callback kernel. It costs no task."""

from __future__ import annotations

import logging

from flowexec.core.errors import FailedPreconditionError, InternalError
from flowexec.core.ops.context import running_call
from flowexec.scheduler.calls.call import LoopCall
from flowexec.scheduler.loops import Loop


class CallbackCall(LoopCall):
    """An `AsyncOpKernel`. The call ends when `compute_async` has returned and `done` has come."""

    __slots__ = ("has_returned", "is_done")

    blocking_hint = "compute_async should only start the work, and return"

    def start(self, loop: Loop) -> None:
        if self.scope.failures:
            self.scope.end_call(self)
            return
        # Each event sets its flag before it reads the other, so at least one of them sees both.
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
            # A second `done`, or a use of the dead context, changes nothing.
            logging.getLogger("flowexec").exception("node %r raised after `done`", self.node_name)
        self.has_returned = True
        if self.is_done:
            self.scope.end_call(self)

    def drop(self) -> None:
        """`done` was collected uncalled. That can be at any point of any thread, so do little."""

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
        """One that its step left behind has been told so, and may be at work on a thread."""
        if not (is_left_behind or self.ended):
            self._run_cancel_callbacks()
            self.scope.end_call(self)


class _Done:
    """The `done` that a kernel is given. Only the kernel holds it, so dropping it is noticed."""

    __slots__ = ("__weakref__", "call", "is_unused")

    call: CallbackCall
    is_unused: bool

    def __call__(self) -> None:
        call = self.call
        try:
            del self.is_unused  # This is `claim`, without the cost of a call.
        except AttributeError:
            name = call.node_name
            raise FailedPreconditionError(f"`done` of node {name!r} was called twice") from None
        if call.ended:
            return  # compute_async raised, or its loop has closed.
        call.ended = True  # The context dies now, even if compute_async has yet to return.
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
