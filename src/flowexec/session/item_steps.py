"""Start the step for each item of `map`.

An item is copied before its step runs, since the source may reuse its buffer. `map_async` has a
helper thread copy a large item, so as not to block the event loop.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.types.bulk import is_large
from flowexec.devices import CPU, device_of
from flowexec.functions.items import bind_item
from flowexec.scheduler.background import BackgroundStep
from flowexec.scheduler.offloading import Work, on_a_helper
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.step_queue import StreamTicket, holding_ticket
from flowexec.scheduler.waiting import complete, wait_until
from flowexec.scheduler.wakers import Waker, new_waker
from flowexec.session.executable import deadline_after
from flowexec.session.reporting import count_refusal
from flowexec.session.window import Pending, Start

if TYPE_CHECKING:
    from flowexec.session.compiled import CompiledFunction


def starter(function: CompiledFunction[Any], timeout: float | None, is_awaited: bool) -> Start:
    """Return the function that starts the step for each item of a stream."""
    runtime = function._preparation.open_runtime(None if is_awaited else "map_async")
    if timeout is not None:
        deadline_after(timeout)  # A bad timeout is refused here, where the user wrote it.
    if not is_awaited:
        complete(function._preparation.planned(None, is_awaited=False))

    queue = runtime.queue
    # A stream within one of the session's kernels skips the queue.
    semaphore = (
        None
        if queue is None or runtime.is_in_kernel()
        else _ItemSemaphore(runtime, queue.max_steps)
    )

    async def refuse(error: InvalidArgumentError) -> None:
        count_refusal(runtime, error)
        raise error

    async def run(
        values: Sequence[Any], ticket: StreamTicket | None, timeout: float | None = timeout
    ) -> Any:
        by_position, by_name = function._definition.as_arguments(values)
        if semaphore is None or ticket is None:
            return await function.run_async(*by_position, timeout=timeout, **by_name)
        async with semaphore.acquired():
            with holding_ticket(queue, ticket):
                return await function.run_async(*by_position, timeout=timeout, **by_name)

    async def copy_and_run(work: Work, copying: Future[None], ticket: StreamTicket | None) -> Any:
        seconds = function._preparation.timeout if timeout is None else timeout
        deadline = None if seconds is None else deadline_after(seconds)
        # This makes `close` wait for the item, which is not yet counted as a step.
        runtime.retain_threads(work)
        try:
            with runtime.admitted_call():
                try:
                    values = await on_a_helper(runtime, work, deadline, is_awaited=True)
                except OpError as error:
                    count_refusal(runtime, error)
                    raise
                work.value = None
                copying.set_result(None)
                return await run(values, ticket, deadline and deadline - time.monotonic())
        finally:
            runtime.release_threads(work)

    def start(item: Any) -> tuple[Pending, Future[None] | None]:
        ticket = None if semaphore is None else StreamTicket(is_item=True)
        try:
            values = bind_item(function._definition, item)
            # A source may fill one buffer again, while steps are still reading its items.
            copy = functools.partial(function._preparation.copied, values)
            if not (is_awaited and _is_slow_to_copy(values)):
                run_copy = functools.partial(run, copy(), ticket)
                return BackgroundStep(runtime, run_copy, is_awaited), None
        except InvalidArgumentError as error:
            return BackgroundStep(runtime, functools.partial(refuse, error), is_awaited), None
        work, copying = Work(copy, "feed", "its item was being copied"), Future[None]()
        step = BackgroundStep(runtime, functools.partial(copy_and_run, work, copying, ticket), True)
        # The step may end without having copied the item.
        step.outcome.add_done_callback(lambda _: copying.cancel())
        return step, copying

    return start


class _ItemSemaphore:
    """A semaphore that lets only `max_steps` items of one stream ask for a permit at a time.

    The other items wait here, where their timeouts have not begun and other callers go ahead of
    them. They may be on different event loops, so an `asyncio.Semaphore` will not do.
    """

    def __init__(self, runtime: Runtime, max_steps: int) -> None:
        self._runtime, self._max_steps = runtime, max_steps
        # Each item appends and removes its own waker, which is atomic. The first `max_steps` may
        # go.
        self._wakers: list[Waker] = []

    @contextlib.asynccontextmanager
    async def acquired(self) -> AsyncIterator[None]:
        runtime, wakers, waker = self._runtime, self._wakers, new_waker(is_awaited=True)
        try:
            wakers.append(waker)
            # This makes `close` wait for the item, which is not yet counted as a step.
            runtime.retain_threads(waker)
            with runtime.admitted_call():
                await wait_until(waker, lambda: waker in wakers[: self._max_steps])
                yield
        finally:
            wakers.remove(waker)
            if len(wakers) >= self._max_steps:
                for ahead in wakers[: self._max_steps]:
                    ahead.wake()
            runtime.release_threads(waker)


def _is_slow_to_copy(values: Sequence[Any]) -> bool:
    """Return whether a helper thread should copy the values.

    An array on a GPU never goes to a helper, as it must be copied on the caller's own CUDA stream.
    """
    return is_large(values) and all(device_of(value) == CPU for value in values)
