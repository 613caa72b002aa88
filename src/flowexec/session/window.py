"""Keep the window of steps for `map`, and decide whose result comes next.

Policy. At most `size` items have a step that is running or whose result has not been taken. Results
come in the order of the items, or if unordered, in the order that the steps end. The window knows
nothing of where steps run, or of how to wait.

State. Only the stream's consumer and its reader change a window. The exception is a step that has
copied its item or has ended, which makes atomic changes and wakes the consumer.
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
        """A future that is done once the step has ended, however it ended."""

    def cancel(self) -> None:
        """Ask the step to stop, without waiting. A finalizer may call this."""


# This starts the step for an item, or raises if no step can start any more. If the step copies its
# item after it has started, this also returns a future that is done once it has.
Start: TypeAlias = Callable[[Any], tuple[Pending, Future[None] | None]]


class Window:
    """The `Producer` of `map`.

    If `takes_items` is true, it reads the items itself. Otherwise a `Reader` passes them to `add`.
    """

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
        # Each step is here, by the index of its item, until its result is taken.
        self._steps: dict[int, Pending] = {}
        # If results are unordered, each step appends its index here as it ends.
        self._ended: deque[int] = deque()
        self._started = 0
        # While an item is being copied, neither its source nor the consumer may go on. The step
        # that copies it clears this.
        self._is_copying = False
        self._process = os.getpid()
        # A step that fails clears this too, unless failures are yielded.
        self._wants_items = True
        self._source_error: BaseException | None = None
        self._bar = _progress_bar(items) if shows_progress else None

    def wake_with(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def check_process(self) -> None:
        """Raise in a forked child that has its parent's steps, for which it would wait for ever."""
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
        """Fill the window, but stop once a result is ready, lest a slow source delay it."""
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
        """Note that the source has ended. Its `error` is raised after the earlier results."""
        if self._wants_items:
            self._wants_items, self._source_error = False, error
            self._wake()

    def take(self, end: type[Exception]) -> Any:
        """Return the next result, or raise a failure or `end`. The window must be ready."""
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
        """Stop every step, and return the outcomes to wait for. No result follows."""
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
