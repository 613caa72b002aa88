"""Define the iterator that `CompiledFunction.map_async` and `stream_async` return."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from flowexec.core.errors import CancelledError, FailedPreconditionError
from flowexec.scheduler.lifecycle import GRACE_SECONDS
from flowexec.scheduler.waiting import poll_shielded, wait_until
from flowexec.scheduler.wakers import Waker, new_waker
from flowexec.session.stream import Producer
from flowexec.session.window import Window


class AsyncStream(AsyncIterator[Any]):
    """An async iterator of the values of `CompiledFunction.map_async` or `stream_async`.

    It is also an async context manager. If a wait for a value is cancelled, nothing is lost, and
    the value can be asked for again.
    """

    def __init__(self, producer: Producer, reader: Reader | None = None) -> None:
        self._producer, self._reader = producer, reader
        self._is_awaited = False

    async def __anext__(self) -> Any:
        if self._is_awaited:
            raise FailedPreconditionError("another task is already waiting for this stream")
        self._is_awaited = True
        try:
            await self._wait_until_ready()
        finally:
            self._is_awaited = False
        try:
            return self._producer.take(StopAsyncIteration)
        except BaseException:
            await self.aclose()
            raise
        finally:
            if self._reader is not None:
                self._reader.wake()

    @property
    def result(self) -> Any:
        """The function's return value, once the values of `stream_async` are exhausted."""
        return self._producer.result()

    async def aclose(self) -> None:
        """Cancel the steps in flight, and wait for their coroutines to unwind."""
        outcomes, reader = self._producer.cancel(), self._reader
        if reader is not None:
            reader.cancel()
        elif not outcomes:
            # There is nothing to wait for, and the first shield in a process would block the loop
            # while anyio loads.
            return
        await poll_shielded(
            lambda: all(x.done() for x in outcomes) and (reader is None or reader.has_ended()),
            GRACE_SECONDS,
            is_awaited=True,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        self._producer.cancel()
        if self._reader is not None:
            self._reader.cancel()

    async def _wait_until_ready(self) -> None:
        producer, waker = self._producer, new_waker(is_awaited=True)
        producer.check_process()
        producer.wake_with(waker.wake)
        if self._start_steps():
            waker.wake()
            # Without this wait, a consumer whose values are always ready could not be cancelled.
            await waker.wait(None)
        await wait_until(waker, lambda: producer.is_ready() or self._start_steps())

    def _start_steps(self) -> bool:
        """Start as many steps as there is room for, and return whether the producer is ready."""
        (self._reader or self._producer).start_steps()
        return self._producer.is_ready()


class Reader:
    """A task that reads the items of an async source, so that results flow while the source waits.

    One task reads all the items, since a source may keep a timeout or a cancel scope open across
    them. The reader does not refer to the stream, so the stream can be collected.
    """

    def __init__(self, window: Window, items: AsyncIterator[Any]) -> None:
        self._window, self._items = window, items
        self._waker: Waker | None = None  # This is None until the task starts.
        self._cancel_soon: Callable[[], object] | None = None
        self.has_ended: Callable[[], bool] = lambda: True

    def start_steps(self) -> None:
        """Have the task fill the window, and start the task if this is the first time."""
        if not self._window.has_room():
            return
        if self._waker is not None:
            self._waker.wake()
            return
        self._waker = waker = new_waker(is_awaited=True)
        if waker.loop is None:
            self._start_on_trio(waker)
        else:
            task = asyncio.create_task(self._read(waker))
            self._cancel_soon = lambda: task.get_loop().call_soon_threadsafe(task.cancel)
            self.has_ended = task.done

    def wake(self) -> None:
        if self._waker is not None:
            self._waker.wake()

    def cancel(self) -> None:
        """Cancel the task just once, so that the source can unwind. A finalizer may call this."""
        cancel_soon, self._cancel_soon = self._cancel_soon, None
        if cancel_soon is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and ended the task.
                cancel_soon()

    def _start_on_trio(self, waker: Waker) -> None:
        """Read in a Trio system task, since a stream may have no `with` block for a nursery."""
        import trio

        scope, token, ended = trio.CancelScope(), trio.lowlevel.current_trio_token(), trio.Event()

        async def read() -> None:
            with scope:
                await self._read(waker)
            ended.set()

        trio.lowlevel.spawn_system_task(read, context=contextvars.copy_context())
        self._cancel_soon = lambda: token.run_sync_soon(scope.cancel)
        self.has_ended = ended.is_set

    async def _read(self, waker: Waker) -> None:
        window = self._window
        try:
            while True:
                await wait_until(waker, window.has_room)
                window.add(await anext(self._items))
        except StopAsyncIteration:
            window.end_items()
        except Exception as error:
            window.end_items(error)
        finally:
            window.end_items(CancelledError("the source of the items was cancelled"))
