"""Run a plan once, starting each unit when its inputs are ready.

Policy. The driver calls `advance`, which repeats the first of these that applies until it has to
wait:

1. record the calls that have ended, which makes further units ready;
2. launch every ready async or expensive kernel, and every node whose subgraphs have one;
3. hand the results of a finished subgraph to its node, which may start it again;
4. run the first ready inline unit of the frame whose turn it is.

Coroutines and `compute_async` start on the step's event loop. Expensive work goes to a worker
thread if there is other work to overlap with, an event loop to keep free, or a deadline to keep. A
node with policies is a single call here. `policies/` makes its attempts, and may defer calls to the
driver.

State. Only the driver touches the frames. A call that ends on another thread just appends itself to
`ended`, and wakes the driver.
"""

from __future__ import annotations

import contextvars
import functools
import time
from collections import deque
from collections.abc import Callable, Collection
from time import perf_counter
from typing import Any

from flowexec.core.errors import OpError
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.calls.call import Call, LoopCall, RegionCall, start_calls
from flowexec.scheduler.calls.coroutine import CoroutineCall
from flowexec.scheduler.frame import Agenda, BoundPlan, Frame
from flowexec.scheduler.lifecycle import Step
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import Origin, Scope, next_step_id
from flowexec.scheduler.wakers import Waker
from flowexec.scheduler.watching.watches import StepWatch

# After this much inline work, an awaited step gives the loop a turn, so that it can be cancelled.
_TURN_SECONDS = 0.005
_NO_OUTPUTS: Any = ()


class PlanStep(Step):
    """A step that can run any plan. Its result is the list of the plan's fetches."""

    __slots__ = ("_agenda", "_bound", "_inline_call", "origin", "root")

    calls_inline = True
    ended: deque[Any]

    def __init__(
        self,
        runtime: Runtime,
        bound: BoundPlan,
        feeds: list[Array],
        sizes: Sizes,
        deadline: float | None,
        context: contextvars.Context,
        waker: Waker,
        watch: StepWatch | None = None,
        origin: Origin | None = None,
    ) -> None:
        id = next_step_id() if origin is None else origin.step_id
        Scope.__init__(self, runtime, id, deadline, context, waker)
        self._bound, self.origin = bound, origin
        self.ended = deque()
        # If the driver may not call sync kernels, a worker runs them one at a time, and this is the
        # one in progress. Only the driver changes it.
        self._inline_call: Call | None = None
        self._agenda = agenda = Agenda()
        frame_watch = None if watch is None else watch.of_frame(id, bound.plan)
        self.root = Frame(agenda, bound, feeds, sizes, frame_watch)
        if origin is not None:
            origin.note_start(self)

    @property
    def kernel_nodes(self) -> Collection[Node]:  # type: ignore[override]
        return self._bound.kernel_nodes

    # From any thread

    def launch_soon(self, start: Callable[[], object]) -> None:
        if self.waker.loop is None:
            super().launch_soon(start)
        else:
            self._agenda.deferred_launches.append(start)
            self.waker.wake()

    def work_soon(self, work: Callable[[], object]) -> None:
        self._agenda.deferred_work.append(work)
        self.waker.wake()

    def _timeout(self, running: list[Node]) -> OpError:
        holders = self._agenda.inner.copy().values()
        return super()._timeout([*dict.fromkeys([*running, *holders])])

    # From the driver

    async def work(self) -> list[Array] | None:
        while not self.advance():
            await self.waker.wait(self.deadline)
        root = self.root
        results = None if self.failures else root.plan.read_fetches(root.values)
        root.abandon()
        return results

    def advance(self) -> bool:
        """Work until nothing is ready or the loop is due a turn. Return whether the step is done.

        A step that has failed is done too.
        """
        ended, failures, agenda, waker = self.ended, self.failures, self._agenda, self.waker
        turn_ends, has_new_tasks = None, False
        while True:
            waker.is_woken = False
            # A call reports its failure before it ends, so a call that is seen here with no failure
            # has outputs.
            while ended and not failures:
                call = ended.popleft()
                call.frame.finish(call.unit, call.outputs)
                call.outputs = _NO_OUTPUTS
                if call is self._inline_call:
                    self._inline_call = None
            if self.deadline is not None and time.monotonic() >= self.deadline:
                self.check_deadline()
            if failures or not self.root.unfinished:
                return True
            if agenda.launching or agenda.deferred_launches or agenda.finished:
                is_inline = False
            elif (agenda.working or agenda.deferred_work) and self._inline_call is None:
                is_inline = True
            else:
                return False
            if waker.is_awaited:
                # A new task begins only at the loop's next turn, and must not wait for inline work.
                now = time.monotonic()
                turn_ends = turn_ends or now + _TURN_SECONDS
                if now > turn_ends or (is_inline and has_new_tasks):
                    waker.is_woken = True
                    return False
            if agenda.launching:
                has_new_tasks |= self._launch(agenda.launching.pop(0))
            elif agenda.deferred_launches:
                agenda.deferred_launches.pop(0)()
                has_new_tasks = True
            elif agenda.finished:
                agenda.finished.pop().end()
            elif agenda.deferred_work:
                agenda.deferred_work.pop(0)()
            else:
                self._run_inline(agenda.working.popleft())

    def stop(self) -> None:
        self.root.abandon()
        self._agenda.clear()
        self._inline_call = None
        self.cancel_running()

    def _launch(self, frame: Frame) -> bool:
        """Start the frame's ready launches. Return whether the driver's loop has new tasks."""
        units, frame.launches = frame.launches, []
        now, calls, values = perf_counter(), frame.calls, frame.values
        on_loop: list[LoopCall] = []
        here: list[Call] = []
        for unit in units:
            kind, kernel = calls[unit.index]
            inputs = frame.take_inputs(unit) if unit.releases else unit.read(values)
            offloads = not kind.runs_on_loop and (len(units) > 1 or self._should_offload())
            call = kind(self, frame, unit, kernel, inputs, now)
            if kind.runs_on_loop:
                on_loop.append(call)
            elif not isinstance(call, Call):
                call.start()
            elif offloads and call.is_expensive():
                call.offload()
            else:
                here.append(call)
        has_new_tasks = False
        if on_loop and (loop := self.waker.loop) is not None:
            start_calls(on_loop, loop)
            has_new_tasks = any(type(call) is CoroutineCall for call in on_loop)
        elif on_loop:
            self._send_to_loop(on_loop)
        for call in here:
            self._call_here(call)
        return has_new_tasks

    def _send_to_loop(self, calls: list[LoopCall]) -> None:
        """Have a session loop start the calls, for a driver that has no asyncio loop of its own."""
        try:
            self.launch_soon(functools.partial(start_calls, calls, self.loop))
        except OpError as error:
            for call in calls:
                call.refuse(error)

    def _run_inline(self, frame: Frame) -> None:
        """Run the frame's next inline unit, or give it to a worker if the driver must stay free."""
        unit = frame.next_inline()
        inputs, region = frame.take_inputs(unit), unit.region
        if region is None:
            kind, kernel = frame.calls[unit.index]
            call = kind(self, frame, unit, kernel, inputs, 0.0)
            if self.calls_inline:
                self._call_here(call)
            else:
                self._inline_call = call
                call.offload()
        elif frame.watch is None and (quick_outputs := region.quick(*inputs)):
            frame.finish(unit, quick_outputs)
        elif self._should_offload() and region.is_expensive(inputs):
            RegionCall(self, frame, unit, inputs).offload()
        else:
            try:
                outputs = frame.run_region(unit, inputs, self.failures)
            except OpError as error:
                self.fail(error)
            else:
                if not self.failures:
                    frame.finish(unit, outputs)

    def _should_offload(self) -> bool:
        """Return whether expensive work should go to a worker, instead of running on the driver."""
        # On a cluster's worker, the driver stays free so that it can obey the caller's stop.
        if self.waker.is_awaited or self.deadline is not None or self.origin is not None:
            return True
        return bool(self.running or self.ended or self._agenda.has_work())

    def _call_here(self, call: Call) -> None:
        self.context.copy().run(call.run, True)
        self.check_deadline(call)
