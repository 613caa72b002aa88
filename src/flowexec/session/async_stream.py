"""What `CompiledFunction.map_async` returns."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any, Self

from flowexec.core.errors import CancelledError, FailedPreconditionError
from flowexec.scheduler.lifecycle import GRACE_SECONDS
from flowexec.scheduler.waiting import poll_shielded, wait_until
from flowexec.scheduler.wakers import new_waker
from flowexec.session.stream import iterator_of, top_up
from flowexec.session.window import Window


class AsyncStream(AsyncIterator[Any]):
    """The results of `CompiledFunction.map_async`, for `async for` and `async with`.

    A wait for a result can be cancelled, and asked for again, with nothing lost.
    """

    def __init__(self, window: Window, items: Iterable[Any] | AsyncIterable[Any]) -> None:
        self._window = window
        self._reader: _Reader | None = None
        self._is_awaited = False
        self._has_async_items = isinstance(items, AsyncIterable)
        self._items: Any = aiter(items) if isinstance(items, AsyncIterable) else iterator_of(items)

    async def __anext__(self) -> Any:
        if self._is_awaited:
            raise FailedPreconditionError("another task is already waiting for this stream")
        self._is_awaited = True
        try:
            await self._wait_for_news()
        finally:
            self._is_awaited = False
        try:
            return self._window.take(StopAsyncIteration)
        except BaseException:
            await self.aclose()
            raise
        finally:
            if self._reader is not None:
                self._reader.waker.wake()

    async def aclose(self) -> None:
        """Cancel the steps in flight, and wait for their coroutines to unwind."""
        outcomes, reader = self._window.cancel(), self._reader
        if reader is not None:
            reader.cancel()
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
        self._window.cancel()
        if self._reader is not None:
            self._reader.cancel()

    async def _wait_for_news(self) -> None:
        window, waker = self._window, new_waker(is_awaited=True)
        window.check_process()
        window.wake = waker.wake
        if self._has_async_items and self._reader is None and window.has_room():
            self._reader = _Reader(window, self._items)
        if self._take_items():
            waker.wake()
            await waker.wait(None)  # Or a consumer that never waits could not be cancelled.
        await wait_until(waker, lambda: window.has_news() or self._take_items())

    def _take_items(self) -> bool:
        """Have the window filled, and return whether it has news."""
        if not self._has_async_items:
            top_up(self._window, self._items)
        elif self._reader is not None and self._window.has_room():
            self._reader.waker.wake()
        return self._window.has_news()


class _Reader:
    """A task that takes the items of an async source, so that results flow while it is idle.

    It is one task throughout, as a source may hold a timeout or a cancel scope across its items.
    It does not refer to the stream, which can therefore be collected.
    """

    def __init__(self, window: Window, items: AsyncIterator[Any]) -> None:
        self.waker = new_waker(is_awaited=True)
        self._window, self._items = window, items
        self._cancel_soon: Callable[[], object] | None
        self.has_ended: Callable[[], bool]
        if self.waker.loop is None:
            self._start_on_trio()
        else:
            task = asyncio.create_task(self._read())
            self._cancel_soon = lambda: task.get_loop().call_soon_threadsafe(task.cancel)
            self.has_ended = task.done

    def cancel(self) -> None:
        """Only the first time, so that the source can unwind. A finalizer may call this."""
        cancel_soon, self._cancel_soon = self._cancel_soon, None
        if cancel_soon is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and ended the task.
                cancel_soon()

    def _start_on_trio(self) -> None:
        """Start a system task. anyio's task groups need a `with` block, which may be absent."""
        import trio

        scope, token, ended = trio.CancelScope(), trio.lowlevel.current_trio_token(), trio.Event()

        async def read() -> None:
            with scope:
                await self._read()
            ended.set()

        trio.lowlevel.spawn_system_task(read, context=contextvars.copy_context())
        self._cancel_soon = lambda: token.run_sync_soon(scope.cancel)
        self.has_ended = ended.is_set

    async def _read(self) -> None:
        window = self._window
        try:
            while True:
                await wait_until(self.waker, window.has_room)
                window.add(await anext(self._items))
        except StopAsyncIteration:
            window.end_items()
        except Exception as error:
            window.end_items(error)
        finally:
            window.end_items(CancelledError("the source of the items was cancelled"))
