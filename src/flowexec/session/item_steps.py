"""Starting the step for one item of a stream."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from flowexec.core.bulk import is_large
from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.devices import CPU, device_of
from flowexec.functions.items import bind_item
from flowexec.scheduler.background import BackgroundStep
from flowexec.scheduler.offloading import Work, on_a_helper
from flowexec.scheduler.waiting import complete
from flowexec.session.executable import count_refusal, deadline_after
from flowexec.session.window import Pending, Start

if TYPE_CHECKING:
    from flowexec.session.compiled import CompiledFunction


def starter(function: CompiledFunction[Any], timeout: float | None, is_awaited: bool) -> Start:
    """Return what starts the step for each item of a stream."""
    runtime = function._preparation.open_runtime(None if is_awaited else "map_async")
    if timeout is not None:
        deadline_after(timeout)  # A bad one is refused where it is written.
    if not is_awaited:
        complete(function._preparation.planned(None, is_awaited=False))

    async def refuse(error: InvalidArgumentError) -> None:
        count_refusal(runtime, error)
        raise error

    async def run(values: Sequence[Any], timeout: float | None = timeout) -> Any:
        by_position, by_name = function._definition.as_arguments(values)
        return await function.run_async(*by_position, timeout=timeout, **by_name)

    async def copy_and_run(work: Work, copying: Future[None]) -> Any:
        seconds = function._preparation.timeout if timeout is None else timeout
        deadline = None if seconds is None else deadline_after(seconds)
        runtime.hold_threads(work)  # So `close` drains it, though it is not yet counted.
        try:
            with runtime.early_call():
                try:
                    values = await on_a_helper(runtime, work, deadline, is_awaited=True)
                except OpError as error:
                    count_refusal(runtime, error)
                    raise
                work.value = None
                copying.set_result(None)
                return await run(values, deadline and deadline - time.monotonic())
        finally:
            runtime.release_threads(work)

    def start(item: Any) -> tuple[Pending, Future[None] | None]:
        try:
            values = bind_item(function._definition, item)
            # A source may fill one buffer again, while steps are still reading its items.
            copy = functools.partial(function._preparation.copied, values)
            if not (is_awaited and _is_slow_to_copy(values)):
                return BackgroundStep(runtime, functools.partial(run, copy()), is_awaited), None
        except InvalidArgumentError as error:
            return BackgroundStep(runtime, functools.partial(refuse, error), is_awaited), None
        work, copying = Work(copy, "feed", "its item was being copied"), Future[None]()
        step = BackgroundStep(runtime, functools.partial(copy_and_run, work, copying), True)
        step.outcome.add_done_callback(lambda _: copying.cancel())  # If it never copied.
        return step, copying

    return start


def _is_slow_to_copy(values: Sequence[Any]) -> bool:
    """An array on a GPU is not, and must be copied from the caller's own CUDA stream."""
    return is_large(values) and all(device_of(value) == CPU for value in values)
