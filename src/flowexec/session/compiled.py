"""What `fx.function` and `Session.compile` return."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, overload

import numpy as np

from flowexec.compiler.explain import explain
from flowexec.compiler.fusion import Fusion
from flowexec.core.dtypes import Array
from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.ownership import deep_copy
from flowexec.core.shapes import MAX_RANK
from flowexec.functions.definition import Definition
from flowexec.functions.inlining import inline
from flowexec.functions.items import bind_item
from flowexec.graph import upward
from flowexec.graph.graph import Graph
from flowexec.graph.operands import holds_tensors
from flowexec.graph.tensor import Tensor, type_of
from flowexec.scheduler import shutdown
from flowexec.scheduler.background import BackgroundStep
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session import warming
from flowexec.session.async_stream import AsyncStream
from flowexec.session.executable import (
    Executable,
    copied_feeds,
    deadline_after,
    note_failure,
    refuse_step,
)
from flowexec.session.feeds import FeedChecker
from flowexec.session.planning import Planning, early_call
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

# Arguments of these types hold no tensor, which one look-up can tell.
_PLAIN = frozenset({np.ndarray, float, int, str, bool, bytes})


class CompiledFunction(Generic[Result]):
    """A graph with named inputs. Call it, or await `run_async`, to run a step.

    Called with a tensor, it adds its nodes to that tensor's graph. It keeps its session alive.
    """

    def __init__(
        self, definition: Definition, timeout: float | None = None, to_host: bool = True
    ) -> None:
        self._definition = definition
        self._repack: Callable[[list[Array]], Result] = definition.repack
        # A call with this many arguments, all by position, needs no binding.
        self._arity = len(definition.inputs) if definition.is_all_positional else -1
        # Lists that lie deeper in an argument are objects, and need no search for tensors.
        ranks = [x.shape.rank if x.shape else MAX_RANK for x in definition.inputs.values()]
        self._depth = max(filter(None, ranks), default=0)
        self._timeout = timeout
        self._to_host = to_host
        self._planning = Planning()
        self._session: Session | None = None  # A session that is collected closes itself.
        self._runtime: Runtime | None = None
        self._owns_session = True
        self._executable: Runnable | None = None
        # The first takes a value for each input, and the second a call's positional arguments.
        self._bound_shortcut: Shortcut = no_shortcut
        self._shortcut: Shortcut = no_shortcut

    def __repr__(self) -> str:
        if self._definition.name is not None:
            return f"<CompiledFunction {self._definition.describe()}>"
        inputs = [f"{x.name!r} {type_of(x)}" for x in self._definition.inputs.values()]
        return f"<CompiledFunction of ({', '.join(inputs)})>"

    def _repr_html_(self) -> str:
        return upward.function_html(self._definition.describe(), self.graph)

    @property
    def graph(self) -> Graph:
        """The graph that holds its nodes."""
        return self._definition.graph

    @property
    def session(self) -> Session:
        """The session that runs it. Unless it was given one, that is made when first needed."""
        with self._planning.lock:
            return self._session or self._make_session({})

    @property
    def inputs(self) -> dict[str, Tensor]:
        """Its inputs by name, in order."""
        return dict(self._definition.inputs)

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors of its result by their places there, such as "best", "0" or "a/1"."""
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
        """Run one step, blocking; or, given any tensor, add its nodes to that tensor's graph.

        Inputs go by position or by name. One that is called `timeout` or `trace` takes a trailing
        underscore. `timeout` replaces the one given to `compile`.
        """
        if not named and timeout is None and trace is None:
            result = self._shortcut(inputs)
            if result is not None:
                return result
        for value in (*inputs, *named.values()) if named else inputs:
            if type(value) not in _PLAIN and holds_tensors(value, self._depth):
                return self._inline(inputs, named, timeout is None and trace is None)
        runtime = self._runtime or self.session._runtime
        if named or len(inputs) != self._arity:
            inputs = self._bind(runtime, inputs, named)
            result = self._bound_shortcut(inputs) if timeout is None and trace is None else None
            if result is not None:
                return result
        if runtime.closed:
            refuse_step(runtime)
        counters = runtime.counters
        try:
            next(counters.begun)
            if timeout is None:
                timeout = self._timeout
            deadline = None if timeout is None else deadline_after(timeout)
            if (executable := self._executable) is not None:
                return self._repack(executable.run(inputs, deadline, trace))
            with early_call(runtime):
                return self._repack(self._planned(deadline).run(inputs, deadline, trace))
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
        runtime = self._runtime or self.session._runtime
        if named or len(inputs) != self._arity:
            inputs = self._bind(runtime, inputs, named)
        if runtime.closed:
            refuse_step(runtime)
        counters = runtime.counters
        try:
            next(counters.begun)
            if timeout is None:
                timeout = self._timeout
            deadline = None if timeout is None else deadline_after(timeout)
            if (executable := self._executable) is not None:
                return self._repack(await executable.run_async(inputs, deadline, trace))
            with early_call(runtime):
                while (executable := self._executable) is None:
                    job = functools.partial(self._plan, inputs)
                    await self._planning.run_awaited(runtime, job, deadline)
                return self._repack(await executable.run_async(inputs, deadline, trace))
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

        An item is the value of the one input, or a tuple if there are several. A dict gives the
        inputs by name, unless the function is from `Session.compile`. The first failure ends the
        stream, unless `return_exceptions` yields it. `timeout` is for each step. Closing or
        dropping the iterator cancels the rest. `progress` shows a tqdm bar.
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
        executable = self._planned()
        return (
            explain(executable.plan) if isinstance(executable, Executable) else executable.explain()
        )

    def with_options(self, **session_options: Any) -> Self:
        """The same function on a new session, which takes `Session`'s keywords.

        Earlier options carry over, and variables start afresh.
        """
        function = type(self)(self._definition, self._timeout, self._to_host)
        earlier = {} if self._session is None else self._session._options
        function._make_session({**earlier, **session_options})
        if (fn := getattr(self, "__wrapped__", None)) is not None:
            function._stand_for(fn, inspect.signature(self))
        return function

    def warm_up(self, /, **sizes: int) -> None:
        """Do now what a first call would, given a size for each name, as in `batch=32`.

        It plans, constructs kernels, compiles and starts threads. It runs none of your ops.
        """
        known = warming.checked_sizes(self._definition, sizes)
        runtime = self._open_runtime("run_async")
        plans: list[Runnable] = []

        def plan() -> None:
            plans.append(executable := self._executable or self._make_plan(may_call_ops=False))
            # Folding would call one of the user's ops, so the first call has to plan again.
            if not (isinstance(executable, Executable) and executable.skipped_a_fold):
                self._adopt_plan(executable)

        while not plans and self._executable is None:
            self._planning.run_blocking(runtime, plan, None)
        if isinstance(executable := self._executable or plans[0], Executable):
            warming.specialise_for_sizes(executable, known)
            warming.start_threads(runtime, executable.plan)

    def close(self, drain: float = shutdown.DRAIN_SECONDS) -> None:
        """Close its session as `Session.close` does, unless it was given that session."""
        if self._owns_session:
            self.session.close(drain)

    async def aclose(self, drain: float = shutdown.DRAIN_SECONDS) -> None:
        """As `close`, awaited."""
        if self._owns_session:
            await self.session.aclose(drain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(shutdown.drain_after(error))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose(shutdown.drain_after(error))

    def _stand_for(self, fn: Callable[..., Any], signature: inspect.Signature) -> None:
        """Take on the name and the docstring of the Python function that it was made from."""
        functools.update_wrapper(self, fn, updated=())
        self.__signature__ = signature

    def _make_session(self, options: Mapping[str, Any]) -> Session:
        from flowexec.session.session import Session  # That module imports this one.

        keywords = Session.__init__.__kwdefaults__ or {}
        if unknown := [key for key in options if key not in keywords]:
            hint = suggestion(unknown[0], keywords) or f"; it has {list(keywords)}"
            raise InvalidArgumentError(f"a session has no option {unknown[0]!r}{hint}")
        self._adopt_session(session := Session(self.graph, **options), is_own=True)
        return session

    def _adopt_session(self, session: Session, is_own: bool) -> None:
        self._session, self._runtime, self._owns_session = session, session._runtime, is_own

    def _open_runtime(self, instead: str | None) -> Runtime:
        """Return the runtime, if it is open. A caller that blocks names what to await instead."""
        session = self.session
        session._runtime.check_open()
        if session._link and instead:
            session._link.check_may_block(instead)
        return session._runtime

    def _planned(self, deadline: float | None = None) -> Runnable:
        while self._executable is None:
            self._planning.run_blocking(self._open_runtime("run_async"), self._plan, deadline)
        return self._executable

    def _plan(self, values: Sequence[Any] | None = None) -> None:
        """Plan, unless that is done. Given a call's values, compile for their sizes too."""
        if self._executable is None:
            executable = self._make_plan(may_call_ops=True)
            if values is not None and isinstance(executable, Executable):
                warming.specialise_for_values(executable, values)
            self._adopt_plan(executable)

    def _make_plan(self, may_call_ops: bool) -> Runnable:
        definition = self._definition
        feeds = list(definition.inputs.values())
        return self.session._plan(
            definition.fetches, feeds, Fusion.ALWAYS, self._to_host, may_call_ops
        )

    def _adopt_plan(self, executable: Runnable) -> None:
        if self._timeout is None and isinstance(executable, Executable) and executable.direct:
            runtime = self.session._runtime
            self._bound_shortcut = make_shortcut(executable, self._definition, runtime)
            if self._definition.is_all_positional:
                self._shortcut = self._bound_shortcut
        self._executable = executable

    def _inline(self, inputs: Sequence[Any], named: Mapping[str, Any], is_plain: bool) -> Any:
        if not is_plain:
            raise InvalidArgumentError(
                "a call with tensors adds nodes and runs no step, so it takes no timeout or trace;"
                " an input of such a name takes a trailing underscore"
            )
        return inline(self._definition, inputs, named)

    def _bind(
        self, runtime: Runtime, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        try:
            return tuple(self._definition.bind(inputs, named))
        except InvalidArgumentError as error:
            _count_refusal(runtime, error)
            raise

    def _starter(self, timeout: float | None, is_awaited: bool) -> Start:
        runtime = self._open_runtime(None if is_awaited else "map_async")
        if timeout is not None:
            deadline_after(timeout)  # A bad one is refused where it is written.
        if not is_awaited:
            self._planned()

        async def refuse(error: InvalidArgumentError) -> None:
            _count_refusal(runtime, error)
            raise error

        def start(item: Any) -> Pending:
            try:
                # A source may fill one buffer again, while steps are still reading its items.
                values = self._copied(bind_item(self._definition, item))
                by_position, by_name = self._definition.as_arguments(values)
                step = functools.partial(self.run_async, *by_position, timeout=timeout, **by_name)
            except InvalidArgumentError as error:
                return BackgroundStep(runtime, functools.partial(refuse, error), is_awaited)
            return BackgroundStep(runtime, step, is_awaited)

        return start

    def _copied(self, values: Sequence[Any]) -> list[Array]:
        if self._executable is not None:
            return self._executable.copied(values)
        tensors = list(self._definition.inputs.values())
        feeds = FeedChecker(tensors, FeedChecker(tensors).devices_of(values))
        arrays = copied_feeds(feeds, values)
        # A step on a cluster pickles its objects only once it has started.
        return list(map(deep_copy, arrays)) if self.session._link else arrays


def _count_refusal(runtime: Runtime, error: InvalidArgumentError) -> None:
    """Count a step whose inputs were refused before it could begin."""
    runtime.counters.add("refusals")
    note_failure(runtime.counters, error)
