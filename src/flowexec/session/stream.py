"""Define the iterator that `CompiledFunction.map` and `stream` return."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, Protocol, Self

from flowexec.scheduler.lifecycle import GRACE_SECONDS
from flowexec.scheduler.waiting import complete, wait_until
from flowexec.scheduler.wakers import ThreadWaker


class Producer(Protocol):
    """The steps behind a stream. None of its methods waits for a step."""

    def wake_with(self, wake: Callable[[], None]) -> None:
        """Have `wake` called, on any thread, whenever the producer may have become ready."""

    def check_process(self) -> None:
        """Raise in a forked child, which would wait for its parent's steps for ever."""

    def start_steps(self) -> None:
        """Start the steps that there is room for."""

    def is_ready(self) -> bool:
        """Return whether there is a value, a failure or the end to take."""

    def take(self, end: type[Exception]) -> Any:
        """Return the next value, or raise a failure or `end`. The producer must be ready."""

    def cancel(self) -> list[futures.Future[Any]]:
        """Stop every step, and return the outcomes to wait for. A finalizer may call this."""

    def result(self) -> Any:
        """Return the function's return value, or raise if there is none."""


class Stream(Iterator[Any]):
    """An iterator of the values of `CompiledFunction.map` or `stream`, and a context manager.

    The items of `map` are read on the consumer's thread, and only while it asks for a result.
    """

    def __init__(self, producer: Producer) -> None:
        self._producer = producer

    def __next__(self) -> Any:
        producer, waker = self._producer, ThreadWaker()
        producer.check_process()
        producer.wake_with(waker.wake)
        try:
            producer.start_steps()
            complete(wait_until(waker, producer.is_ready))
            return producer.take(StopIteration)
        except BaseException:
            self.close()
            raise

    @property
    def result(self) -> Any:
        """The function's return value, once the values of `stream` are exhausted."""
        return self._producer.result()

    def close(self) -> None:
        """Cancel the steps in flight, and wait for their coroutines to unwind."""
        futures.wait(self._producer.cancel(), GRACE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._producer.cancel()
