"""Define `CompiledFunction`, which `fx.function` and `Session.compile` return."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, overload

import numpy as np

from flowexec.compiler.explain import explain
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import Array
from flowexec.functions.arguments import as_feeds
from flowexec.functions.definition import Definition
from flowexec.functions.inlining import inline
from flowexec.graph import upward
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.operands import holds_tensors
from flowexec.graph.tensor import Tensor, type_of
from flowexec.scheduler import shutdown
from flowexec.scheduler.loops import running_loop
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.async_stream import AsyncStream, Reader
from flowexec.session.executable import Executable, deadline_after
from flowexec.session.item_steps import starter
from flowexec.session.preparation import Preparation, check_sizes
from flowexec.session.remote import Runnable
from flowexec.session.reporting import count_refusal, note_failure, refuse_if_closed
from flowexec.session.stream import Stream
from flowexec.session.streamed_step import StreamedStep
from flowexec.session.window import Window

if TYPE_CHECKING:
    # Type checkers have this module. Python's own TypeVar has defaults only from 3.13.
    from typing_extensions import TypeVar

    from flowexec.session.session import Session

    Result = TypeVar("Result", covariant=True, default=Any)
else:
    Result = typing.TypeVar("Result", covariant=True)


class CompiledFunction(Generic[Result]):
    """A graph with named inputs. Call it, or await `run_async`, to run a step.

    If it is called with a tensor, it adds its nodes to that tensor's graph instead. It keeps its
    session alive.
    """

    def __init__(
        self, definition: Definition, timeout: float | None = None, to_host: bool = True
    ) -> None:
        self._definition = definition
        self._repack: Callable[[list[Array]], Result] = definition.repack
        # A call with this many arguments, all by position, needs no binding.
        self._arity = len(definition.inputs) if definition.is_all_positional else -1
        self._tensors = list(definition.inputs.values())
        self._preparation = Preparation(definition, timeout, to_host)

    def __repr__(self) -> str:
        if self._definition.name is not None:
            return f"<CompiledFunction {self._definition.describe()}>"
        inputs = [f"{x.name!r} {type_of(x)}" for x in self._definition.inputs.values()]
        return f"<CompiledFunction of ({', '.join(inputs)})>"

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    @property
    def graph(self) -> Graph:
        """The graph that holds the function's nodes."""
        return self._definition.graph

    @property
    def session(self) -> Session:
        """The session that runs the function. If none was given, one is made when first needed."""
        return self._preparation.session

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The function's inputs by name, in order."""
        return dict(self._definition.inputs)

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors of the result, by their paths in it, such as "best", "0" or "a/1"."""
        return self._definition.outputs()

    @overload
    def __call__(self, first: Tensor, /, *inputs: Any, **named: Any) -> Any: ...
    @overload
    def __call__(
        self,
        /,
        *inputs: Any,
        timeout: float | None = ...,
        trace: Recorder | None = ...,
        **named: Any,
    ) -> Result: ...
    def __call__(
        self,
        /,
        *inputs: Any,
        timeout: float | None = None,
        trace: Recorder | None = None,
        **named: Any,
    ) -> Any:
        """Run one step, blocking. Given any tensor, add the nodes to that tensor's graph instead.

        Inputs go by position or by name. An input that is named `timeout` or `trace` takes a
        trailing underscore. `timeout` replaces the one that was given to `compile`.
        """
        prepared = self._preparation
        if not named and timeout is None and trace is None:
            result = prepared.shortcut(inputs)
            if result is not None:
                return result
        values: Sequence[Any] = inputs
        if named or len(inputs) != self._arity:
            try:
                values = self._definition.bind(inputs, named)
            except InvalidArgumentError as error:
                if any(map(holds_tensors, (*inputs, *named.values()))):
                    # Inlining raises the error again, with the user's line.
                    return self._inline(inputs, named, timeout, trace)
                if (runtime := self.session._runtime).closed:
                    refuse_if_closed(runtime)
                count_refusal(runtime, error)
                raise
        for value in values:
            if type(value) is not np.ndarray and type(value) is not str:
                if (feeds := as_feeds(values, self._tensors)) is None:
                    return self._inline(inputs, named, timeout, trace)
                values = feeds
                break
        if values is not inputs and timeout is None and trace is None:
            result = prepared.bound_shortcut(values)
            if result is not None:
                return result
        runtime = prepared.runtime or prepared.session._runtime
        if runtime.closed:
            refuse_if_closed(runtime)
        counters = runtime.counters
        try:
            next(counters.begun)
            if timeout is None:
                timeout = prepared.timeout
            deadline = None if timeout is None else deadline_after(timeout)
            run = prepared.run or prepared.plan_and_run
            return self._repack(complete(run(values, deadline, trace, False)))
        except BaseException as error:
            note_failure(counters, error)
            raise
        finally:
            next(counters.ended)

    async def run_async(
        self,
        /,
        *inputs: Any,
        timeout: float | None = None,
        trace: Recorder | None = None,
        **named: Any,
    ) -> Result:
        """Run one step, awaited. A first call is planned and compiled off the event loop."""
        prepared = self._preparation
        runtime = prepared.runtime or prepared.session._runtime
        if runtime.closed:
            refuse_if_closed(runtime)
        if named or len(inputs) != self._arity:
            inputs = self._bind(runtime, inputs, named)
        counters = runtime.counters
        try:
            next(counters.begun)
            if timeout is None:
                timeout = prepared.timeout
            deadline = None if timeout is None else deadline_after(timeout)
            if trace is not None or (step := prepared.awaited_shortcut(inputs, deadline)) is None:
                run = prepared.run or prepared.plan_and_run
                step = run(inputs, deadline, trace, True)
            return self._repack(await step)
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
        """Return an iterator of the result for each item, running up to `window` steps at once.

        An item is the value of the one input, or a tuple if there are several. A dict gives the
        inputs by name, unless the function is from `Session.compile`. The first failure ends the
        stream, unless `return_exceptions` is set, which yields it instead. `timeout` applies to
        each step. Closing or dropping the iterator cancels the remaining steps. `progress` shows a
        tqdm bar.
        """
        start = starter(self, timeout, is_awaited=False)
        return Stream(Window(start, items, True, window, ordered, return_exceptions, progress))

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
        """Return an async iterator that works as `map` does. `items` may be an async iterable."""
        start = starter(self, timeout, is_awaited=True)
        source = aiter(items) if isinstance(items, AsyncIterable) else None
        steps = Window(start, items, source is None, window, ordered, return_exceptions, progress)
        return AsyncStream(steps, None if source is None else Reader(steps, source))

    def stream(
        self,
        /,
        *inputs: Any,
        timeout: float | None = None,
        trace: Recorder | None = None,
        **named: Any,
    ) -> Stream:
        """Return an iterator of the values that one step gives to `fx.emit`.

        The arguments are those of a call. The step starts when the first value is asked for, and
        waits while the consumer is behind. Closing or dropping the iterator cancels the step. Once
        the iterator is exhausted, its `result` is the function's return value.
        """
        return Stream(self._streamed_step(inputs, named, timeout, trace, is_awaited=False))

    def stream_async(
        self,
        /,
        *inputs: Any,
        timeout: float | None = None,
        trace: Recorder | None = None,
        **named: Any,
    ) -> AsyncStream:
        """Return an async iterator that works as `stream` does.

        The first step is planned and compiled off the event loop.
        """
        return AsyncStream(self._streamed_step(inputs, named, timeout, trace, is_awaited=True))

    def show(
        self,
        /,
        around: Tensor | Node | str | None = None,
        *,
        depth: int = 2,
        expand: Iterable[Tensor | Node | str] = (),
        trace: Recorder | None = None,
        **sizes: int,
    ) -> upward.Drawing:
        """Draw the nodes that a call runs, under the function's signature, as `Graph.show` does."""
        ends, signature = self._definition.ends(), self._definition.describe()
        return upward.show(self.graph, around, depth, expand, trace, sizes, ends, signature)

    def summary(
        self,
        /,
        *,
        expand: Iterable[Tensor | Node | str] = (),
        trace: Recorder | None = None,
        **sizes: int,
    ) -> upward.Summary:
        """Return a table of the nodes that a call runs, as `Graph.summary` does."""
        return upward.summary(self.graph, expand, trace, sizes, self._definition.ends())

    def explain(self) -> str:
        """Return the plan as text: what was folded and merged, and the regions with their code."""
        executable = self._executable
        return (
            explain(executable.plan) if isinstance(executable, Executable) else executable.explain()
        )

    def with_options(self, *, to_host: bool | None = None, **session_options: Any) -> Self:
        """Return the same function on a new session, which takes `Session`'s keywords.

        With `to_host=False`, results on a GPU stay there. Earlier options carry over, and variables
        start afresh.
        """
        earlier = self._preparation
        to_host = earlier.to_host if to_host is None else to_host
        function = type(self)(self._definition, earlier.timeout, to_host)
        function._preparation.make_session({**earlier.options, **session_options})
        if (fn := getattr(self, "__wrapped__", None)) is not None:
            function._wrap(fn, inspect.signature(self))
        return function

    def warm_up(self, /, **sizes: int) -> None:
        """Do now what a first call would do: plan, construct kernels, compile and start threads.

        None of your ops is run. Sizes such as `batch=32` are checked, but the plan serves all
        sizes.
        """
        check_sizes(self._definition, sizes)
        self._preparation.warm_up()

    def close(self, drain: float = shutdown.DRAIN_SECONDS) -> None:
        """Close the function's session, as `Session.close` does.

        A function from `Session.compile` does not own its session, and leaves it open.
        """
        if self._preparation.owns_session:
            self.session.close(drain)

    async def aclose(self, drain: float = shutdown.DRAIN_SECONDS) -> None:
        """Close the function's session as `close` does, without blocking the event loop."""
        if self._preparation.owns_session:
            await self.session.aclose(drain)

    def __enter__(self) -> Self:
        if running_loop() is not None:  # With no loop to record, the session need not be made yet.
            self.session.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(shutdown.drain_after(error))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose(shutdown.drain_after(error))

    @property
    def _executable(self) -> Runnable:
        """The function's plan, which is made now if there is none yet."""
        return complete(self._preparation.planned(None, is_awaited=False))

    def _wrap(self, fn: Callable[..., Any], signature: inspect.Signature) -> None:
        """Take on the name, docstring and signature of the Python function that was traced."""
        functools.update_wrapper(self, fn, updated=())
        self.__signature__ = signature

    def _inline(
        self, inputs: Sequence[Any], named: Mapping[str, Any], timeout: object, trace: object
    ) -> Any:
        if timeout is not None or trace is not None:
            raise InvalidArgumentError(
                "a call with tensors adds nodes and runs no step, so it takes no timeout or trace;"
                " an input of such a name takes a trailing underscore"
            )
        return inline(self._definition, inputs, named)

    def _streamed_step(
        self,
        inputs: Sequence[Any],
        named: Mapping[str, Any],
        timeout: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> StreamedStep:
        prepared = self._preparation
        if (runtime := prepared.session._runtime).closed:
            refuse_if_closed(runtime)
        prepared.open_runtime(None if is_awaited else "stream_async")
        if timeout is None:
            timeout = prepared.timeout
        try:
            if timeout is not None:
                deadline_after(timeout)  # A bad timeout is refused here, where the user wrote it.
            # The caller goes on while the step runs, and may fill its arrays again.
            values = prepared.copied(self._definition.bind(inputs, named))
        except InvalidArgumentError as error:
            count_refusal(runtime, error)
            raise
        return StreamedStep(prepared, self._repack, values, timeout, trace, is_awaited)

    def _bind(
        self, runtime: Runtime, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        try:
            return tuple(self._definition.bind(inputs, named))
        except InvalidArgumentError as error:
            count_refusal(runtime, error)
            raise
