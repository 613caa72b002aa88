"""What `Session.compile` returns."""

from __future__ import annotations

import functools
import typing
from collections.abc import AsyncIterable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic

from flowexec.compiler.explain import explain
from flowexec.core.dtypes import Array
from flowexec.core.errors import InvalidArgumentError
from flowexec.graph.tensor import type_of
from flowexec.scheduler.background import BackgroundStep
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.async_stream import AsyncStream
from flowexec.session.executable import Executable, deadline_after, note_failure, refuse_step
from flowexec.session.fetches import Repack
from flowexec.session.remote import Runnable
from flowexec.session.shortcut import Shortcut, make_shortcut, no_shortcut
from flowexec.session.stream import Stream
from flowexec.session.window import Pending, Start, Window

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # Checkers have it. Python has defaults from 3.13.

    from flowexec.session.session import Session

    Result = TypeVar("Result", covariant=True, default=Any)
else:
    Result = typing.TypeVar("Result", covariant=True)


class CompiledFunction(Generic[Result]):
    """Call it, or await `run_async`, with a value for each input. It keeps its session alive."""

    def __init__(
        self, session: Session, executable: Runnable, repack: Repack, timeout: float | None
    ) -> None:
        self._session = session  # A session that is collected closes itself.
        self._runtime = session._runtime
        self._counters = session._counters
        self._executable = executable
        self._arity = len(executable.feeds.tensors)
        self._repack: Callable[[list[Array]], Result] = repack
        self._timeout = timeout
        self._shortcut: Shortcut = no_shortcut
        if timeout is None and isinstance(executable, Executable) and executable.direct is not None:
            self._shortcut = make_shortcut(executable.plan, executable.feeds, self._runtime)

    def __repr__(self) -> str:
        inputs = [f"{x.name!r} {type_of(x)}" for x in self._executable.feeds.tensors]
        return f"<CompiledFunction of ({', '.join(inputs)})>"

    def __call__(
        self, *inputs: Any, timeout: float | None = None, trace: Recorder | None = None
    ) -> Result:
        """Run one step, blocking. `timeout` replaces the one given to `compile`."""
        if self._runtime.closed:
            refuse_step(self._runtime)
        counters = self._counters
        try:
            next(counters.begun)
            if (
                timeout is not None
                or trace is not None
                or (results := self._shortcut(inputs)) is None
            ):
                results = self._executable.run(inputs, self._admit(inputs, timeout), trace)
            return self._repack(results)
        except BaseException as error:
            note_failure(counters, error)
            raise
        finally:
            next(counters.ended)

    async def run_async(
        self, *inputs: Any, timeout: float | None = None, trace: Recorder | None = None
    ) -> Result:
        """Run one step, awaited. `timeout` replaces the one given to `compile`."""
        if self._runtime.closed:
            refuse_step(self._runtime)
        counters = self._counters
        try:
            next(counters.begun)
            return self._repack(
                await self._executable.run_async(inputs, self._admit(inputs, timeout), trace)
            )
        except BaseException as error:
            note_failure(counters, error)
            raise
        finally:
            next(counters.ended)

    def map(
        self,
        items: Iterable[Any],
        *,
        window: int = 8,
        ordered: bool = True,
        return_exceptions: bool = False,
        progress: bool = False,
        timeout: float | None = None,
    ) -> Stream:
        """An iterator of the result for each item, from up to `window` steps at once.

        An item is the value of the one input, or a tuple if there are several. The first failure
        ends the stream, unless `return_exceptions` yields it. `timeout` is for each step.
        Closing or dropping the iterator cancels the rest. `progress` shows a tqdm bar.
        """
        start = self._starter(timeout, is_awaited=False)
        return Stream(Window(start, items, window, ordered, return_exceptions, progress), items)

    def map_async(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        window: int = 8,
        ordered: bool = True,
        return_exceptions: bool = False,
        progress: bool = False,
        timeout: float | None = None,
    ) -> AsyncStream:
        """As `map`, for `async for`. `items` may be an async iterable."""
        start = self._starter(timeout, is_awaited=True)
        steps = Window(start, items, window, ordered, return_exceptions, progress)
        return AsyncStream(steps, items)

    def explain(self) -> str:
        """The plan as text: what was folded and merged, the regions, their loops and source."""
        executable = self._executable
        return (
            explain(executable.plan) if isinstance(executable, Executable) else executable.explain()
        )

    def _starter(self, timeout: float | None, is_awaited: bool) -> Start:
        self._runtime.check_open()
        if self._session._link and not is_awaited:
            self._session._link.check_may_block("map_async")
        if timeout is not None:
            deadline_after(timeout)  # A bad one is refused where it is written.

        def start(item: Any) -> Pending:
            is_several = self._arity != 1 and isinstance(item, tuple | list)
            inputs = item if is_several else [item]
            try:
                self._admit(tuple(inputs), None)
                # A source may fill one buffer again, while steps are still reading its items.
                inputs = self._executable.copied(inputs)
                step = functools.partial(self.run_async, *inputs, timeout=timeout)
            except InvalidArgumentError as error:
                step = functools.partial(self._refuse, error)
            return BackgroundStep(self._runtime, step, is_awaited)

        return start

    async def _refuse(self, error: InvalidArgumentError) -> Result:
        """Be the step of a stream's item that was refused as it was taken."""
        next(self._counters.begun)
        note_failure(self._counters, error)
        next(self._counters.ended)
        raise error

    def _admit(self, inputs: tuple[Any, ...], timeout: float | None) -> float | None:
        """Check the call, and give its deadline."""
        if len(inputs) != self._arity:
            names = [tensor.name for tensor in self._executable.feeds.tensors]
            raise InvalidArgumentError(
                f"expected a value for each of {names}, but got {len(inputs)}"
            )
        if timeout is None:
            timeout = self._timeout
        return None if timeout is None else deadline_after(timeout)
