"""The steps of `map`: which are alive, and whose result comes next.

It knows nothing of where steps run, or of how to wait. Only the stream's consumer changes it,
except that a step that has copied its item or ended makes atomic changes and wakes the consumer.
"""

from __future__ import annotations

import functools
import os
import reprlib
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import Any, Protocol, TypeAlias

from flowexec.core.errors import FailedPreconditionError, InvalidArgumentError, OpError
from flowexec.core.options import checked_count


class Pending(Protocol):
    """A step that has been started."""

    @property
    def outcome(self) -> Future[Any]:
        """Done once the step has ended, however it ended."""

    def cancel(self) -> None:
        """Ask the step to stop, without waiting. A finalizer may call this."""


# Starts the step for an item, or raises if no step can start any more.
# If the step copies its item after it has started, the future is done once it has.
Start: TypeAlias = Callable[[Any], tuple[Pending, Future[None] | None]]


class Window:
    """A `Producer`. Unless it `takes_items` itself, a `Reader` passes them to `add`."""

    def __init__(
        self,
        start: Start,
        items: Any,
        takes_items: bool,
        size: int,
        is_ordered: bool,
        returns_exceptions: bool,
        shows_progress: bool,
    ) -> None:
        self._wake: Callable[[], None] = lambda: None
        self._start = start
        self._size = checked_count("window", size)
        self._items = _iterator_of(items) if takes_items else None
        self._is_ordered = is_ordered
        self._returns_exceptions = returns_exceptions
        self._steps: dict[int, Pending] = {}  # by item, until the result is taken
        self._ended: deque[int] = deque()  # in the order that they ended, if results are unordered
        self._started = 0
        # While an item is being copied, neither its source nor the consumer may go on.
        self._is_copying = False
        self._process = os.getpid()
        self._wants_items = True
        self._source_error: BaseException | None = None
        self._bar = _progress_bar(items) if shows_progress else None

    def wake_with(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def check_process(self) -> None:
        """Steps do not survive `fork`, so a child would wait for its parent's for ever."""
        if not self._steps:
            self._process = os.getpid()
        elif self._process != os.getpid():
            raise FailedPreconditionError("this stream's steps are in the process that forked")

    def has_room(self) -> bool:
        return self._wants_items and not self._is_copying and len(self._steps) < self._size

    def has_result(self) -> bool:
        step = self._steps.get(self._next_index())
        return step is not None and step.outcome.done() and not self._is_copying

    def is_finished(self) -> bool:
        return not self._wants_items and not self._steps

    def is_ready(self) -> bool:
        return self.has_result() or self.is_finished()

    def start_steps(self) -> None:
        """Fill the window; but a slow source holds up a ready result for one item at most."""
        try:
            while self._items is not None and self.has_room():
                self.add(next(self._items))
                if self.has_result():
                    return
        except StopIteration:
            self.end_items()
        except Exception as error:
            self.end_items(error)

    def add(self, item: object) -> None:
        if self._wants_items:
            index, (step, copying) = self._started, self._start(item)
            if copying is not None:
                self._is_copying = True
                copying.add_done_callback(self._note_copied)
            self._steps[index] = step
            self._started += 1
            step.outcome.add_done_callback(functools.partial(self._note_end, index))

    def end_items(self, error: BaseException | None = None) -> None:
        """The source has ended. Its `error` comes after the results of the items that it gave."""
        if self._wants_items:
            self._wants_items, self._source_error = False, error
            self._wake()

    def take(self, end: type[Exception]) -> Any:
        """The next result, or else raise a failure or `end`. There must be news."""
        if not self._steps:
            error, self._source_error = self._source_error, None
            raise end if error is None else error
        index = self._next_index() if self._is_ordered else self._ended.popleft()
        outcome = self._steps.pop(index).outcome
        if self._bar is not None:
            self._bar.update()
        if isinstance(error := outcome.exception(), OpError):
            error.item_index = index
            if self._returns_exceptions:
                return error
        return outcome.result()

    def cancel(self) -> list[Future[Any]]:
        """Stop every step, and give the outcomes to wait for. No result follows."""
        self._wants_items, self._source_error = False, None
        steps, self._steps = self._steps, {}
        for step in steps.values():
            step.cancel()
        if self._bar is not None:
            self._bar.close()
        self._wake()
        return [step.outcome for step in steps.values()]

    def result(self) -> Any:
        raise FailedPreconditionError("a stream from `map` yields its results, and has no other")

    def _next_index(self) -> int:
        if self._is_ordered:
            return self._started - len(self._steps)
        return self._ended[0] if self._ended else -1

    def _note_copied(self, copying: Future[None]) -> None:
        self._is_copying = False
        self._wake()

    def _note_end(self, index: int, outcome: Future[Any]) -> None:
        if outcome.exception() is not None and not self._returns_exceptions:
            self._wants_items = False
        if not self._is_ordered:
            self._ended.append(index)
        self._wake()


def _iterator_of(items: Iterable[Any]) -> Iterator[Any]:
    try:
        return iter(items)
    except TypeError as error:
        advice = "use map_async" if isinstance(items, AsyncIterable) else error
        raise InvalidArgumentError(f"cannot map over {reprlib.repr(items)}: {advice}") from None


def _progress_bar(items: object) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=len(items) if isinstance(items, Sized) else None)
