"""What `CompiledFunction.map` returns."""

from __future__ import annotations

import reprlib
from collections.abc import AsyncIterable, Iterable, Iterator
from concurrent import futures
from typing import Any, Self

from flowexec.core.errors import InvalidArgumentError
from flowexec.scheduler.lifecycle import GRACE_SECONDS
from flowexec.scheduler.waiting import complete, wait_until
from flowexec.scheduler.wakers import ThreadWaker
from flowexec.session.window import Window


class Stream(Iterator[Any]):
    """The results of `CompiledFunction.map`: an iterator, and a context manager that closes it.

    Items are taken on the consumer's thread, and only while it asks for a result.
    """

    def __init__(self, window: Window, items: Iterable[Any]) -> None:
        self._window = window
        self._items = iterator_of(items)

    def __next__(self) -> Any:
        window, waker = self._window, ThreadWaker()
        window.check_process()
        window.wake = waker.wake
        try:
            top_up(window, self._items)
            complete(wait_until(waker, window.has_news))
            return window.take(StopIteration)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancel the steps in flight, and wait for their coroutines to unwind."""
        futures.wait(self._window.cancel(), GRACE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._window.cancel()


def iterator_of(items: Iterable[Any]) -> Iterator[Any]:
    try:
        return iter(items)
    except TypeError as error:
        advice = "use map_async" if isinstance(items, AsyncIterable) else error
        raise InvalidArgumentError(f"cannot map over {reprlib.repr(items)}: {advice}") from None


def top_up(window: Window, items: Iterator[Any]) -> None:
    """Fill the window; but a slow source holds up a result that is ready for one item at most."""
    try:
        while window.has_room():
            window.add(next(items))
            if window.has_result():
                return
    except StopIteration:
        window.end_items()
    except Exception as error:
        window.end_items(error)
