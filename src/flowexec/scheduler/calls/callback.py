"""A call of a done-callback kernel."""

from __future__ import annotations

import asyncio
import logging

from flowexec.core.context import running_call
from flowexec.core.errors import FailedPreconditionError, InternalError
from flowexec.core.ownership import snapshot_kept
from flowexec.scheduler.calls.call import Call

_CURE = "compute_async should only start the work, and return"


class CallbackCall(Call):
    """An `AsyncOpKernel`. The call ends when `compute_async` has returned and `done` has come."""

    __slots__ = ("_events",)

    def start(self, loop: asyncio.AbstractEventLoop, young_collections: int) -> None:
        # Whichever of the two events pops the True came last. Popping is atomic.
        self._events = [True, False]
        self.step.context.copy().run(self._run, young_collections)

    def _run(self, young_collections: int) -> None:
        done = _Done(self)
        try:
            running_call.set(self)
            self._begin_on_loop(_CURE, young_collections, done)
        except BaseException as error:
            if self.ended and isinstance(error, FailedPreconditionError):
                # A second `done`, or a use of the dead context, changes nothing.
                logging.getLogger("flowexec").exception(
                    "node %r raised after `done`", self.node_name
                )
                self._arrive()
                return
            self.fail(error)
            self.step.end_call(self)
            if isinstance(error, KeyboardInterrupt) and self.step.is_awaited:
                raise
        else:
            if self._events.pop():
                self.step.end_call(self)

    def drop(self) -> None:
        """`done` was collected uncalled. That can be at any point of any thread, so do little."""
        if self.ended:
            return

        def report() -> None:
            self.fail(InternalError("the kernel dropped `done` without calling it"))
            self._arrive()

        try:
            self.step.loop.call_soon_threadsafe(report)
        except RuntimeError:  # The loop has closed.
            report()

    def _arrive(self) -> None:
        if self._events.pop():
            self.step.end_call(self)


class _Done:
    """The `done` that a kernel is given. Only the kernel holds it, so dropping it is noticed."""

    __slots__ = ("__weakref__", "_call", "_unused")

    def __init__(self, call: CallbackCall) -> None:
        self._call = call
        self._unused = [True]

    def __call__(self) -> None:
        call = self._call
        try:
            self._unused.pop()
        except IndexError:
            name = call.node_name
            raise FailedPreconditionError(f"`done` of node {name!r} was called twice") from None
        if call.ended:
            return  # compute_async raised.
        call.ended = True  # The context dies now, even if compute_async has yet to return.
        try:
            if not call.step.failures:
                call.outputs = call.kernel.collect(call, None)
                if call.may_keep_outputs:
                    snapshot_kept(call.outputs, call.inputs)
        except Exception as error:
            call.fail(error)
        if call._events.pop():
            call.step.end_call(call)

    def __del__(self) -> None:
        if self._unused:
            self._call.drop()
