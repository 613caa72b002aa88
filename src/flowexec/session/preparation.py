"""Make a compiled function's session and plans, each of them once, when it is first needed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.compiler.plan import Plan
from flowexec.core.errors import InvalidArgumentError, UnimplementedError, suggestion
from flowexec.core.options import checked_count
from flowexec.core.system.workers import Job
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import deep_copy
from flowexec.functions.definition import Definition
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import all_nodes, nodes_needed_by
from flowexec.kernels.control.subgraph_ops import EMIT, emits
from flowexec.scheduler.loops import lowest_free_level
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.emissions import EmitKernel
from flowexec.session.executable import Executable, copied_feeds
from flowexec.session.feeds import FeedChecker
from flowexec.session.planning import Planning
from flowexec.session.remote import Runnable
from flowexec.session.reporting import Run
from flowexec.session.setup import Fusion
from flowexec.session.shortcut import (
    AwaitedShortcut,
    Shortcut,
    make_awaited_shortcut,
    make_shortcut,
    no_shortcut,
)

if TYPE_CHECKING:
    from flowexec.session.session import Session


class Preparation:
    """The session, plans and shortcuts that a compiled function needs to run a step.

    Calls read these fields without a lock. The thread that makes the session or a plan sets them,
    and each has a usable value at all times.
    """

    def __init__(self, definition: Definition, timeout: float | None, to_host: bool) -> None:
        self.timeout = timeout
        self.to_host = to_host
        self.owns_session = True
        self.runtime: Runtime | None = None
        self.executable: Runnable | None = None
        # This is the executable's `run` once there is one, unless the session has telemetry.
        self.run: Run | None = None
        # `bound_shortcut` takes a value for each input, and `shortcut` a call's positional
        # arguments.
        self.bound_shortcut: Shortcut = no_shortcut
        self.shortcut: Shortcut = no_shortcut
        self.awaited_shortcut: AwaitedShortcut = no_shortcut
        self._definition = definition
        self._planning = Planning[Runnable]()
        # Streamed steps have their own plan, in which an emit waits for the consumer.
        self._streaming: Runnable | None = None
        self._stream_planning = Planning[Runnable]()
        # This reference keeps the session open, since one that is collected closes itself.
        self._session: Session | None = None

    @property
    def session(self) -> Session:
        with self._planning.lock:
            return self._session or self.make_session({})

    @property
    def options(self) -> Mapping[str, Any]:
        """The keywords that the session was made with."""
        return {} if self._session is None else self._session._options

    def make_session(self, options: Mapping[str, Any]) -> Session:
        from flowexec.session.session import Session  # That module imports this one.

        keywords = Session.__init__.__kwdefaults__ or {}
        if unknown := [key for key in options if key not in keywords]:
            hint = suggestion(unknown[0], keywords) or f"; it has {list(keywords)}"
            raise InvalidArgumentError(f"a session has no option {unknown[0]!r}{hint}")
        self._session = session = Session(self._definition.graph, **options)
        self.runtime = session._runtime
        return session

    def use_session(self, session: Session, executable: Runnable) -> None:
        """Use a session that someone else will close, and an executable that it has made."""
        self._session, self.runtime, self.owns_session = session, session._runtime, False
        self._set_executable(executable)

    def open_runtime(self, instead: str | None) -> Runtime:
        """Return the runtime, or raise if the session is closed.

        A caller that will block gives the name of its async counterpart as `instead`. The error
        suggests that name if blocking here would stall a cluster's client.
        """
        session = self.session
        session._runtime.check_open()
        if session._link and instead:
            session._link.check_may_block(instead)
        return session._runtime

    async def planned(self, deadline: float | None, is_awaited: bool) -> Runnable:
        """Return the executable, planning it first if there is none."""
        while self.executable is None:  # `warm_up` may have made a plan that cannot be kept.
            runtime = self.open_runtime(None if is_awaited else "run_async")
            await self._planning.run(runtime, self._plan, deadline, is_awaited)
        return self.executable

    async def planned_for_streams(self, deadline: float | None) -> Runnable:
        """Return the executable of streamed steps, which another thread plans if need be."""
        while self._streaming is None:
            runtime = self.open_runtime(None)
            await self._stream_planning.run(runtime, self._plan_streams, deadline, is_awaited=True)
        return self._streaming

    async def plan_and_run(
        self,
        values: Sequence[Any],
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> list[Array]:
        """Run a step when there may be no plan yet, or when the session has telemetry.

        An awaited call converts its small values before it waits for the plan.
        """
        with self.reported():
            if (executable := self.executable) is not None:
                return await executable.run(values, deadline, trace, is_awaited)
            with self.session._runtime.admitted_call():
                values = self._feeds.snapshot(values) if is_awaited else values
                executable = await self.planned(deadline, is_awaited)
                return await executable.run(values, deadline, trace, is_awaited)

    def reported(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that gives a step its span, if the session has telemetry."""
        telemetry = (self.runtime or self.session._runtime).telemetry
        return telemetry.step(self._definition.name) if telemetry else contextlib.nullcontext()

    def warm_up(self) -> None:
        """Make a first call's plans and start its threads, without calling the user's ops."""
        runtime = self.open_runtime("run_async")

        def plan() -> Runnable:
            executable = self.executable or self._make_plan(may_call_ops=False)
            # Folding would call one of the user's ops, so the first call has to plan again.
            if not _skipped_a_fold(executable):
                self._set_executable(executable)
            return executable

        executable = self.executable or complete(self._planning.run(runtime, plan, None, False))
        if not isinstance(executable, Executable):
            return
        _start_threads(runtime, executable.plan)
        if self._emitting_node is not None:
            plan_streams = functools.partial(self._plan_streams, may_call_ops=False)
            streaming = complete(self._stream_planning.run(runtime, plan_streams, None, False))
            assert isinstance(streaming, Executable)
            _start_threads(runtime, streaming.plan)

    def copied(self, values: Sequence[Any]) -> list[Array]:
        """Check the feeds, and return a copy of each in a buffer of its own. This needs no plan."""
        if self.executable is not None:
            return self.executable.copied(values)
        arrays = copied_feeds(self._feeds, values)
        # A step on a cluster pickles its objects only once it has started.
        return list(map(deep_copy, arrays)) if self.session._link else arrays

    @functools.cached_property
    def _feeds(self) -> FeedChecker:
        return FeedChecker(list(self._definition.inputs.values()))

    @functools.cached_property
    def _emitting_node(self) -> Node | None:
        """The first node that a step needs which emits, itself or in a subgraph, or None."""
        definition = self._definition
        fed = set(definition.inputs.values())
        needed = nodes_needed_by(definition.tensors, definition.targets, fed)
        return next(filter(emits, needed), None)

    def _plan(self) -> Runnable:
        if (executable := self.executable) is None:
            self._set_executable(executable := self._make_plan(may_call_ops=True))
        return executable

    def _make_plan(self, may_call_ops: bool) -> Runnable:
        fetches, feeds = self._definition.fetches, list(self._definition.inputs.values())
        return self.session._plan(fetches, feeds, Fusion.ALWAYS, self.to_host, may_call_ops)

    def _plan_streams(self, may_call_ops: bool = True) -> Runnable:
        if (executable := self._streaming) is None:
            executable = self._make_streaming_plan(may_call_ops)
            if not _skipped_a_fold(executable):
                self._streaming = executable
        return executable

    def _make_streaming_plan(self, may_call_ops: bool) -> Runnable:
        session, node = self.session, self._emitting_node
        if node is None:
            return complete(self.planned(None, is_awaited=False))
        if session._link:
            reason = "emitted values cannot come back from a cluster; stream on a local session"
            raise node_error(node, UnimplementedError(reason), "construction")
        overrides = session._setup.overrides.with_kernel(EMIT, EmitKernel)
        return Executable(
            dataclasses.replace(session._setup, overrides=overrides),
            self._definition.fetches,
            list(self._definition.inputs.values()),
            Fusion.ALWAYS if session._optimize else Fusion.NEVER,
            self.to_host,
            may_call_ops=may_call_ops,
        )

    def _set_executable(self, executable: Runnable) -> None:
        if self.session._runtime.telemetry is None:
            self._take_shortcuts(executable)
        self.executable = executable

    def _take_shortcuts(self, executable: Runnable) -> None:
        self.run = executable.run
        if self.timeout is None and isinstance(executable, Executable) and executable.direct:
            self.bound_shortcut = make_shortcut(executable, self._definition, self.session._runtime)
            if self._definition.is_all_positional:
                self.shortcut = self.bound_shortcut
        if isinstance(executable, Executable):
            self.awaited_shortcut = make_awaited_shortcut(executable, self.session._runtime)


def _skipped_a_fold(executable: Runnable) -> bool:
    return isinstance(executable, Executable) and executable.skipped_a_fold


def check_sizes(definition: Definition, given: Mapping[str, Any]) -> None:
    """Refuse a size given to `warm_up` if the function has no such name, or the value is bad."""
    needed = sorted({name for x in definition.inputs.values() for name in x.shape.names})
    if others := given.keys() - set(needed):
        # A size that depends on data may be given too.
        outputs = (x for node in all_nodes(definition.graph) for x in node.outputs)
        if unknown := sorted(others.difference(*(x.shape.names for x in outputs))):
            hint = suggestion(unknown[0], needed) or f"; the inputs have {needed or 'none'}"
            raise InvalidArgumentError(f"there is no size named {unknown[0]!r}{hint}")
    for name, size in given.items():
        checked_count(f"the size {name}", size, least=0)


def _start_threads(runtime: Runtime, plan: Plan) -> None:
    """Start the thread pool of compiled code, and a loop and a worker if a step would use them."""
    for call in plan.calls():
        call.code.warm_up()
    if not any(unit.launched for unit in plan.units):
        return
    holder = object()
    try:
        # This comes before the check, so that `close` cannot miss the new threads.
        runtime.retain_threads(holder)
        runtime.check_open()
        runtime.loops.at_level(lowest_free_level.get())
        runtime.workers.submit(Job(lambda: None))
    finally:
        runtime.release_threads(holder)
