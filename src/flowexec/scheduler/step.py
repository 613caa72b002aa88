"""One run of a plan.

Policy. A step has one *driver*: the thread that called `run`, or the task that awaits
`run_async`. The driver calls `advance`, which repeats these until it must wait:

1. record the calls that have ended, which makes further units ready;
2. launch every ready async or expensive kernel, and every node that holds such;
3. hand the results of a subgraph that has finished to its node, which may start it again;
4. run the first ready inline unit of the frame whose turn it is.

Coroutines and `compute_async` start on the step's event loop. Expensive work goes to a thread
if there is something to overlap with, an event loop to keep free, or a deadline to keep. A node
with policies is one call here; `policies/` makes the attempts, and may send the driver on errands.

State. The agenda and its frames are the driver's alone. Other threads reach a step only through
the methods under "From any thread", which make atomic changes to lists, a dict and a deque and then
wake the driver. Ending or failing takes no lock, so it is safe even from a finalizer.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import itertools
import time
from asyncio.tasks import _enter_task, _leave_task
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from flowexec.compiler.plan import Unit
from flowexec.core.collector import collections_since_full, collector_paused
from flowexec.core.context import running_call
from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError, DeadlineExceededError, OpError, locate
from flowexec.core.workers import Job
from flowexec.graph.node import Node, node_error, node_names
from flowexec.scheduler.bells import Bell
from flowexec.scheduler.calls.call import Call, RegionCall
from flowexec.scheduler.calls.chain import ChainCall
from flowexec.scheduler.calls.styles import ON_LOOP, LoopCall
from flowexec.scheduler.calls.subgraphs import SubgraphRun
from flowexec.scheduler.frame import Agenda, Frame
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import forget_async_library, lowest_free_level
from flowexec.scheduler.policies.policy_call import PolicyCall

if TYPE_CHECKING:
    from flowexec.scheduler.policies.attempt import Attempt
    from flowexec.scheduler.runtime import Runtime

next_step_id = itertools.count(1).__next__

# How long an awaited step works inline before the loop gets a turn, to deliver a cancellation.
_TURN_SECONDS = 0.005
_NAMES_IN_A_TIMEOUT = 100
_MANY = 64
_NO_INPUTS: Any = ()
_STOPPED = CancelledError("the step has stopped")


class Step:
    has_driver = True

    def __init__(
        self,
        runtime: Runtime,
        kernels: Mapping[Node, HostedKernel],
        deadline: float | None,
        bell: Bell,
        callers_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.id = next_step_id()
        self.kernels = kernels
        self.agenda = Agenda()
        self.deadline = deadline
        self.is_awaited = callers_loop is not None
        # Also true under Trio, where the coroutines run on the session's loop.
        self.holds_a_loop = bell.is_awaited
        self.context = contextvars.copy_context()
        # Not empty once the step has stopped. The first entry is the one that the caller gets.
        self.failures: list[OpError] = []
        # Each call that has not ended, with its job if it went to a worker.
        self.running: dict[Call | RegionCall | PolicyCall | Attempt, Job | None] = {}
        # Kept here rather than on each call, as few calls ever need them.
        self.culprits: list[Call] = []
        self.told: set[Call] = set()
        self.cancel_callbacks: dict[Call, list[Callable[[], object]]] = {}
        self.is_over = False
        self._is_telling = False
        self.runtime = runtime
        self.bell = bell
        self._loop = callers_loop
        self._ended: deque[Any] = deque()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = self.runtime.loops.for_blocking_step(self.context)
        return self._loop

    @property
    def enclosing_call(self) -> Call | None:
        """That of the kernel in which the step was started."""
        return self.context.get(running_call)  # type: ignore[return-value]

    @property
    def level(self) -> int:
        """That of the session's loop that it may use. It holds up those below."""
        return self.context.get(lowest_free_level, 0)

    def has_stopped(self) -> bool:
        return bool(self.failures) or self.is_overdue()

    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def has_news(self) -> bool:
        agenda = self.agenda
        return bool(self._ended or self.failures or agenda.errands or agenda.launch_errands)

    # From any thread

    def fail(self, error: OpError) -> None:
        error.step_id = self.id
        self.failures.append(error)
        if self._loop is not None and not self.is_awaited:
            # The driver may be held by an inline kernel, and the others should not go on meanwhile.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._cancel_running)
        self.bell.ring()

    def fail_call(self, call: Call, error: BaseException) -> None:
        shapes = [array.shape for array in call.inputs]
        self.check_deadline()  # A kernel that gives up at the deadline is not the one at fault.
        if not self.failures:
            self.culprits.append(call)
            if call.counts is not None:
                call.counts.failures += 1
            self.fail(node_error(call.kernel.node, error, "compute", shapes))

    def check_deadline(self, just_ended: Call | None = None) -> None:
        if self.failures or not self.is_overdue():
            return
        calls = [just_ended, *list(self.running)]
        nodes = [node for call in calls if call for node in call.nodes]
        if nodes := [*dict.fromkeys(filter(None, [*nodes, *self.agenda.live.values()]))]:
            reason = f"the step timed out; still running: {node_names(nodes, _NAMES_IN_A_TIMEOUT)}"
            self.fail(node_error(nodes[0], DeadlineExceededError(reason), "compute"))
        else:
            self.fail(locate(DeadlineExceededError("the step timed out between nodes"), "compute"))

    def end_call(self, call: Call | RegionCall | PolicyCall) -> None:
        if (counts := call.counts) is not None:
            seconds = perf_counter() - call.began  # Read first, so that the addition has no call.
            counts.seconds += seconds
        call.ended = True
        call.inputs = _NO_INPUTS
        self._ended.append(call)
        self.running.pop(call, None)
        if self.cancel_callbacks:
            self.cancel_callbacks.pop(call, None)  # type: ignore[arg-type]
        if self.is_over:
            self._release()
        elif self.bell.listeners:
            self.bell.ring()

    def forget(self, attempt: Attempt) -> None:
        """Its kernel has ended."""
        self.running.pop(attempt, None)
        if self.is_over:
            self._release()
        elif self.failures:
            self.bell.ring()

    def launch_soon(self, start: Callable[[], None]) -> None:
        """Have `start` called on the step's loop, ahead of any inline work."""
        if self.is_awaited:
            self.agenda.launch_errands.append(start)
            self.bell.ring()
        else:
            self.loop.call_soon_threadsafe(start)

    def work_soon(self, work: Callable[[], None]) -> None:
        self.agenda.errands.append(work)
        self.bell.ring()

    def as_job(self, work: Callable[[], None]) -> Job:
        forget_async_library(context := self.context.copy())
        return functools.partial(context.run, work)

    def submit(self, job: Job) -> None:
        # The kernel that started this step may hold a worker, or a loop that the workers wait for.
        self.runtime.workers.submit(job, is_urgent=self.enclosing_call is not None)

    # From the driver

    def advance(self, root: Frame) -> bool:
        """Work until there is nothing ready or the turn is up. True if finished or failed."""
        ended, failures, agenda = self._ended, self.failures, self.agenda
        turn_ends = time.monotonic() + _TURN_SECONDS if self.holds_a_loop else None
        while True:
            # In this order, since a call that fails says so before it ends.
            while ended and not failures:
                call = ended.popleft()
                call.frame.finish(call.unit, call.outputs)
            if self.deadline is not None:
                self.check_deadline()
            if failures or not root.unfinished:
                return True
            if turn_ends is not None and time.monotonic() > turn_ends:
                return False
            if agenda.launching:
                self._launch(agenda.launching.pop(0))
            elif agenda.launch_errands:
                agenda.launch_errands.pop(0)()
            elif agenda.finished:
                self._fail_on_error(agenda.finished.pop().end)
            elif agenda.errands:
                agenda.errands.pop(0)()
            elif agenda.working:
                self._run_inline(agenda.working.popleft())
            else:
                return False

    def stop(self) -> None:
        """Cancel the coroutines in flight, and tell the other kernels."""
        self.agenda.abandon()
        for call, job in self.running.copy().items():
            if job is not None:
                call.cancel()
                self.runtime.workers.exempt(job)  # If it is stuck, later steps must not be.
            elif type(call) is PolicyCall:
                call.cancel()
        if self.running and self._loop is not None:
            self._is_telling = True
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                self._on_loop(self._finish_telling)

    def is_unwinding(self) -> bool:
        return self._is_telling or any(call.holds_caller() for call in list(self.running))

    def finish(self) -> None:
        """The caller is leaving. Calls still running keep their kernels open until they end."""
        self.is_over = True
        if self.failures:  # The error's traceback leads back here, and must not form a cycle.
            self.failures[:] = [_STOPPED]
            self.culprits.clear()
        self._release()

    def _release(self) -> None:
        self._ended.clear()
        if not self.running:
            self.told.clear()
        self.runtime.release(self)

    def _launch(self, frame: Frame) -> None:
        units, frame.launches = frame.launches, []
        now = perf_counter()
        on_loop: list[LoopCall] = []
        here: list[Call] = []
        for unit in units:
            inputs = frame.take_inputs(unit) if unit.releases else unit.read(frame._values)
            if unit.nested is not None:
                if unit.nested.kernel.is_shared:
                    stages = self.runtime.policies.stages_of_body(unit)
                    PolicyCall(self, frame, unit, inputs, None).start(stages)
                else:
                    self._fail_on_error(SubgraphRun, frame, unit, inputs)
                continue
            kernel = self.kernels[unit.nodes[0]]
            if kernel.style in ON_LOOP:
                on_loop.append(call := ON_LOOP[kernel.style](self, frame, unit, kernel, inputs))
                self.running[call], call.began = None, now
                continue
            if kernel.style == "policies":
                PolicyCall(self, frame, unit, inputs, kernel.contract).start(kernel.stages)
                continue
            sync = self._sync_call(frame, unit, inputs)
            sync.began = now
            if (len(units) > 1 or self._should_offload()) and sync.is_expensive():
                self._offload(sync)
            else:
                here.append(sync)
        if on_loop:
            self._on_loop(self._start_many if len(on_loop) >= _MANY else self.start_all, on_loop)
        for sync in here:
            self._call_here(sync)

    def _run_inline(self, frame: Frame) -> None:
        unit = frame.next_inline()
        inputs, region = frame.take_inputs(unit), unit.region
        if region is None:
            self._call_here(self._sync_call(frame, unit, inputs))
        elif self._should_offload() and region.is_expensive(inputs):
            self._offload(RegionCall(self, frame, unit, inputs))
        else:
            try:
                outputs = frame.run_region(unit, inputs, self.failures)
            except OpError as error:
                self.fail(error)
            else:
                if not self.failures:
                    frame.finish(unit, outputs)

    def _fail_on_error(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except OpError as error:
            self.fail(error.with_traceback(None))

    def _sync_call(self, frame: Frame, unit: Unit, inputs: list[Array]) -> Call:
        kind = Call if unit.chain is None else ChainCall
        return kind(self, frame, unit, self.kernels[unit.nodes[0]], inputs)

    def _should_offload(self) -> bool:
        if self.holds_a_loop or self.deadline is not None:
            return True
        return bool(self.running or self._ended or self.agenda.has_work())

    def _call_here(self, call: Call) -> None:
        self.running[call] = None
        self.context.copy().run(call.run, True)
        self.check_deadline(call)

    def _offload(self, call: Call | RegionCall) -> None:
        job = self.running[call] = self.as_job(call.run)
        self.submit(job)

    def _on_loop(self, action: Callable[..., None], *arguments: object) -> None:
        if self.is_awaited:
            action(*arguments)
        else:
            self.loop.call_soon_threadsafe(action, *arguments)

    def _start_many(self, calls: Sequence[LoopCall]) -> None:
        """Collections on the way would find nothing, and age these brief objects into old ones."""
        with collector_paused():
            self.start_all(calls)

    def start_all(self, calls: Sequence[LoopCall]) -> None:
        loop, young_collections = self.loop, collections_since_full()
        on_session_loop = loop in self.runtime.loops.owned
        # A coroutine's first step runs as its own task, and asyncio allows one task at a time.
        if driver := asyncio.current_task(loop):
            _leave_task(loop, driver)
        try:
            for call in calls:
                if self.failures:
                    call.step.end_call(call)
                else:
                    call.kernel.ran_on_session_loop = on_session_loop
                    call.start(loop, young_collections)
        finally:
            if driver:
                _enter_task(loop, driver)

    def _cancel_running(self) -> None:
        for call in list(self.running):
            call.cancel()

    def _finish_telling(self) -> None:
        self._cancel_running()
        self._is_telling = False
        self.bell.ring()
