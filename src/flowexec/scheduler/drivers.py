"""The two ways to drive a step. They differ only in how they wait."""

from __future__ import annotations

import time
from collections.abc import Mapping

from flowexec.compiler.plan import Plan
from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.bells import AwaitedBell, ThreadBell, awaited_bell
from flowexec.scheduler.frame import Frame
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import mark_blocked_loop
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.step import Step
from flowexec.scheduler.step_queue import StepQueue
from flowexec.scheduler.waiting import wait_shielded
from flowexec.scheduler.watching.watches import StepWatch

# How long a step that has stopped waits for its coroutines to unwind.
GRACE_SECONDS = 1.0


def run_blocking(
    runtime: Runtime,
    plan: Plan,
    kernels: Mapping[Node, HostedKernel],
    feeds: list[Array],
    sizes: Sizes,
    deadline: float | None,
    watch: StepWatch | None = None,
    queue: StepQueue | None = None,
) -> list[Array]:
    bell = ThreadBell()
    step = runtime.step_type(runtime, kernels, deadline, bell)
    frame = Frame(step.agenda, plan, feeds, sizes, watch.of_frame(step.id, plan) if watch else None)
    mark_blocked_loop(step.context)
    try:
        runtime.admit(step)
        if queue is not None:
            queue.enter(step)
            while queue.holds_back(step):
                bell.wait(deadline)
        while not step.advance(frame):
            bell.wait(deadline)
        if not step.failures:
            return frame.end()
        raise step.failures[0]
    except BaseException:
        grace_ends = _stop(step)
        while step.is_unwinding() and time.monotonic() < grace_ends:
            bell.wait(grace_ends)
        raise
    finally:
        if queue is not None:
            queue.leave(step)
        step.finish()


async def run_awaited(
    runtime: Runtime,
    plan: Plan,
    kernels: Mapping[Node, HostedKernel],
    feeds: list[Array],
    sizes: Sizes,
    deadline: float | None,
    watch: StepWatch | None = None,
    queue: StepQueue | None = None,
) -> list[Array]:
    bell = awaited_bell()
    step = runtime.step_type(runtime, kernels, deadline, bell, bell.loop)
    frame = Frame(step.agenda, plan, feeds, sizes, watch.of_frame(step.id, plan) if watch else None)
    try:
        runtime.admit(step)
        if bell.loop is None:
            await bell.give_way()  # Trio expects every await to be a point of cancellation.
        if queue is not None:
            queue.enter(step)
            while queue.holds_back(step):
                await bell.wait(lambda: not queue.holds_back(step), deadline)
        while not step.advance(frame):
            has_work = step.agenda.has_work()
            await (bell.give_way() if has_work else bell.wait(step.has_news, deadline))
        if not step.failures:
            return frame.end()
        raise step.failures[0]
    except GeneratorExit:  # The coroutine is being closed, so cannot await.
        _stop(step)
        step.finish()
        raise
    except BaseException:
        await _unwind(step, bell)
        raise
    finally:
        try:
            if queue is not None:
                queue.leave(step)
            if runtime.closed and not step.is_over:
                await runtime.close_behind(step)
        finally:
            step.finish()


def _stop(step: Step) -> float:
    """Stop the step, and say when its grace ends."""
    if not step.failures:
        step.fail(CancelledError("the caller left"))
    step.stop()
    return time.monotonic() + GRACE_SECONDS


async def _unwind(step: Step, bell: AwaitedBell) -> None:
    grace_ends = _stop(step)

    def is_unwound() -> bool:
        return not step.is_unwinding() or time.monotonic() >= grace_ends

    await wait_shielded(lambda: bell.wait(is_unwound, grace_ends), is_unwound)
