"""Close one kernel, whose `close` may be async, and wait for the outcome."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from flowexec.core.errors import CancelledError, OpError, reason_of
from flowexec.graph.node import node_error
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.loops import Loop
from flowexec.scheduler.waiting import poll, poll_shielded

# An async `close` may delay a cancelled caller, or the process's exit, by this long.
CLOSING_GRACE_SECONDS = 1.0

# The result of this future is the error of a kernel's `close`, or None if it succeeded.
Closing = Future[OpError | None]


async def wait_for(closings: list[Closing], is_awaited: bool) -> None:
    """Wait until the kernels have closed, or for a grace period if this is cancelled."""

    def are_done() -> bool:
        return all(closing.done() for closing in closings)

    try:
        await poll(are_done, math.inf, is_awaited)
    except GeneratorExit:
        raise
    except BaseException:
        await poll_shielded(are_done, CLOSING_GRACE_SECONDS, is_awaited)
        raise


def log_failure(closing: Closing) -> None:
    if failure := closing.result():
        logging.getLogger("flowexec").error("a kernel failed to close", exc_info=failure)


def begin_closing(
    kernel: HostedKernel, closing: Closing, loop_for: Callable[[HostedKernel], Loop]
) -> None:
    """Call the kernel's `close`, and put the outcome in `closing`.

    If `close` returns an awaitable, it is awaited on the loop that `loop_for` chooses.
    """

    def settle(error: BaseException | None) -> None:
        failure = None if error is None else node_error(kernel.node, error, "construction")
        if failure:
            failure.args = (f"close() failed: {reason_of(failure)}",)
        closing.set_result(failure)

    async def await_close(pending: Awaitable[object]) -> None:
        await pending

    try:
        if inspect.isawaitable(pending := kernel.close()):
            loop = loop_for(kernel)
            task = asyncio.run_coroutine_threadsafe(await_close(pending), loop)
            task.add_done_callback(
                lambda task: settle(
                    CancelledError("its loop ended") if task.cancelled() else task.exception()
                )
            )
        else:
            settle(None)
    except BaseException as error:
        settle(error)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise


def raise_first_failure(closings: list[Closing]) -> None:
    for closing in closings:
        if failure := closing.result():
            raise failure
