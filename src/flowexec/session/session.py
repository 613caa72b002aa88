"""Define `Session`, which runs a graph, and owns the kernels, threads and plans for that."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, TypeAlias, overload

from flowexec.compiler.passes.placement import Placer
from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.options import checked_count, checked_seconds
from flowexec.core.types.dtypes import Array
from flowexec.functions.definition import Definition
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import all_nodes
from flowexec.graph.tensor import Tensor
from flowexec.graph.user_ops import OpBuilder
from flowexec.scheduler import shutdown
from flowexec.scheduler.binding import Binder
from flowexec.scheduler.counters import Stats
from flowexec.scheduler.runtime import DEFAULT_THREADS, Runtime
from flowexec.scheduler.step_queue import StepQueue
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.compiled import CompiledFunction
from flowexec.session.executable import Executable, deadline_after
from flowexec.session.feeds import FeedChecker, resolve_feed
from flowexec.session.fetches import Repack, flatten_fetches, resolve_fetches
from flowexec.session.growth import GrowthWatch
from flowexec.session.overrides import Overrides
from flowexec.session.planning import Planning
from flowexec.session.policies import invalidate, with_policies
from flowexec.session.remote import Cluster, Runnable, connect
from flowexec.session.reporting import Run, note_failure, refuse_if_closed, reported, telemetry_for
from flowexec.session.setup import Fusion, Setup
from flowexec.session.variables import SessionVariables

Feeds: TypeAlias = Mapping[Any, Any]  # Feeds map tensors or their names to values.

# A plan is cached by its fetches, its fed tensors and `to_host`.
_PlanKey: TypeAlias = tuple[tuple[Tensor | Node, ...], tuple[Tensor, ...], bool]

_MAX_PLANS = 64


class Session:
    """A runner of steps of `graph`, for any number of threads and tasks at once.

    - `optimize=False` runs every node through its NumPy kernel: nothing is folded, merged or fused.
    - `check_numerics=True` does so too, and fails a step at the node that makes a NaN or an
      infinity.
    - `device` is where the nodes that were given no device run, if they have a kernel there.
    - `soft_placement=True` runs a node on the CPU if it cannot run where it was placed.
    - `resources` reaches kernels as `ctx.resources`. The session does not close its values.
    - `overrides` maps ops to functions or kernel classes that take the place of their own.
    - `max_steps` bounds the steps that run at once, and further steps queue. Once `max_queued` are
      queued, further steps fail with `RESOURCE_EXHAUSTED`.
    - `threads` bounds the worker threads that expensive kernels run on.
    - `telemetry=True` reports spans and metrics to OpenTelemetry's global providers.
    - `policies_from` is another session, whose limits and cached results the same ops share here.
    - `cluster` is a Dask `Client`, on whose workers the steps run. If a worker dies, its pure steps
      run again elsewhere. Those with effects fail with `UNAVAILABLE`, unless `rerun=True`.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        optimize: bool = True,
        check_numerics: bool = False,
        device: str = "CPU",
        soft_placement: bool = False,
        resources: Mapping[str, Any] | None = None,
        overrides: Mapping[Any, Any] | None = None,
        max_steps: int | None = None,
        max_queued: int | None = None,
        threads: int | None = None,
        telemetry: bool = False,
        policies_from: Session | None = None,
        cluster: Any = None,
        rerun: bool = False,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(f"a session runs an fx.Graph, not {graph!r}")
        if not isinstance(resources, Mapping | None):
            raise InvalidArgumentError(
                f"resources is a dict of names to objects, not a {type(resources).__name__}"
            )
        self._graph = graph
        self._optimize = optimize and not check_numerics
        self._runtime = runtime = Runtime(
            DEFAULT_THREADS if threads is None else checked_count("threads", threads),
            MappingProxyType(dict(resources or {})),
            _queue(max_steps, max_queued),
        )
        self._counters, runtime.telemetry = runtime.counters, telemetry_for(telemetry)
        self._setup = Setup(
            runtime,
            Placer(device, soft_placement),
            Overrides(graph, overrides),
            Binder(runtime, check_numerics),
            check_numerics,
        )
        if policies_from is not None:
            self._share_policies(policies_from, cluster)
        self._variables = SessionVariables(graph, runtime, self._setup.binder)
        # Any thread may change these two, by single atomic operations. The first is an LRU cache,
        # and the second has the plans that are being made.
        self._plans: OrderedDict[Hashable, Runnable] = OrderedDict()
        self._plannings: dict[Hashable, Planning[Runnable]] = {}
        self._growth = GrowthWatch(graph)
        for_workers = {
            "optimize": optimize,
            "check_numerics": check_numerics,
            "device": device,
            "soft_placement": soft_placement,
            "resources": dict(runtime.resources),
            "threads": threads,
        }
        # `CompiledFunction.with_options` carries these over. `policies_from` is left out, so that
        # it keeps no other session alive.
        self._options: dict[str, Any] = {
            **for_workers,
            "overrides": dict(overrides or {}),
            "max_steps": max_steps,
            "max_queued": max_queued,
            "telemetry": telemetry,
            "cluster": cluster,
            "rerun": rerun,
        }
        self._link: Cluster | None = None
        if cluster is not None:
            self._link = connect(self, cluster, rerun, for_workers)
        elif rerun:
            raise InvalidArgumentError("rerun does nothing without a cluster")
        shutdown.close_when_abandoned(self, self._runtime)

    def __repr__(self) -> str:
        return f"<{'Closed session' if self._runtime.closed else 'Session'} of {self._graph!r}>"

    @property
    def graph(self) -> Graph:
        """The graph that the session runs, including any nodes added since the session was made."""
        return self._graph

    @overload
    def run(
        self,
        fetches: Tensor,
        feeds: Feeds | None = ...,
        *,
        timeout: float | None = ...,
        trace: Recorder | None = ...,
        to_host: bool = ...,
    ) -> Array: ...
    @overload
    def run(
        self,
        fetches: Any,
        feeds: Feeds | None = ...,
        *,
        timeout: float | None = ...,
        trace: Recorder | None = ...,
        to_host: bool = ...,
    ) -> Any: ...
    def run(
        self,
        fetches: Any,
        feeds: Feeds | None = None,
        *,
        timeout: float | None = None,
        trace: Recorder | None = None,
        to_host: bool = True,
    ) -> Any:
        """Run one step, blocking, and return arrays in the structure of `fetches`.

        `fetches` are tensors, nodes (which give None) or names, alone or in lists, tuples and
        dicts. `feeds` maps tensors or names to values. `timeout` is in seconds, and `trace` is an
        `fx.Trace` to record the step in. With `to_host=False`, results on a GPU stay there.
        """
        if self._runtime.closed:
            refuse_if_closed(self._runtime)
        counters = self._counters
        try:
            next(counters.begun)
            deadline = None if timeout is None else deadline_after(timeout)
            run, repack = self._prepare(fetches, feeds, to_host)
            return repack(complete(run(feeds.values() if feeds else (), deadline, trace, False)))
        except BaseException as error:
            note_failure(counters, error)
            raise
        finally:
            next(counters.ended)

    @overload
    async def run_async(
        self,
        fetches: Tensor,
        feeds: Feeds | None = ...,
        *,
        timeout: float | None = ...,
        trace: Recorder | None = ...,
        to_host: bool = ...,
    ) -> Array: ...
    @overload
    async def run_async(
        self,
        fetches: Any,
        feeds: Feeds | None = ...,
        *,
        timeout: float | None = ...,
        trace: Recorder | None = ...,
        to_host: bool = ...,
    ) -> Any: ...
    async def run_async(
        self,
        fetches: Any,
        feeds: Feeds | None = None,
        *,
        timeout: float | None = None,
        trace: Recorder | None = None,
        to_host: bool = True,
    ) -> Any:
        """Run one step as `run` does, but awaited.

        Cancelling the await cancels the step. Planning is done off the event loop.
        """
        if self._runtime.closed:
            refuse_if_closed(self._runtime)
        counters = self._counters
        try:
            next(counters.begun)
            deadline = None if timeout is None else deadline_after(timeout)
            run, repack = self._prepare(fetches, feeds, to_host)
            return repack(await run(feeds.values() if feeds else (), deadline, trace, True))
        except BaseException as error:
            note_failure(counters, error)
            raise
        finally:
            next(counters.ended)

    @overload
    def compile(
        self,
        fetches: Tensor,
        inputs: Iterable[Tensor | str] = ...,
        *,
        timeout: float | None = ...,
        to_host: bool = ...,
    ) -> CompiledFunction[Array]: ...
    @overload
    def compile(
        self,
        fetches: Any,
        inputs: Iterable[Tensor | str] = ...,
        *,
        timeout: float | None = ...,
        to_host: bool = ...,
    ) -> CompiledFunction[Any]: ...
    def compile(
        self,
        fetches: Any,
        inputs: Iterable[Tensor | str] = (),
        *,
        timeout: float | None = None,
        to_host: bool = True,
    ) -> CompiledFunction:
        """Plan, construct and fuse now, and return a function from `inputs` to `fetches`.

        `timeout` applies to each call that gives none of its own.
        """
        self._runtime.check_open()
        if timeout is not None:
            deadline_after(timeout)  # A bad timeout is refused here, where the user wrote it.
        result = resolve_fetches(self._graph, fetches)
        keys = (
            inputs
            if isinstance(inputs, Iterable) and not isinstance(inputs, Tensor | str)
            else [inputs]
        )
        tensors = [resolve_feed(self._graph, key) for key in keys]
        definition = Definition.of_fetches(self._graph, tensors, result)
        executable = self._plan(definition.fetches, tensors, Fusion.ALWAYS, to_host)
        function = CompiledFunction(definition, timeout, to_host)
        function._preparation.use_session(self, executable)
        return function

    def stats(self) -> Stats:
        """Return a new dict that counts the steps so far, their failures, and what policies did."""
        return self._runtime.stats()

    def invalidate(self, op: OpBuilder | str, /, *inputs: Any) -> None:
        """Have the cache of an op, or of the node with this name, forget its result for `inputs`.

        A cache by row forgets each of their rows. With no inputs, the cache forgets everything.
        Calls in flight still answer the steps that wait for them, but their results are not stored.
        """
        if self._link:
            raise UnimplementedError("a cluster's caches are on its workers; give them a ttl")
        invalidate(self._setup, self._graph, op, inputs)

    def save_variables(self, path: str | os.PathLike[str]) -> None:
        """Write the values of the graph's variables to a file, whole or not at all."""
        self._variables.save(path)

    def load_variables(self, path: str | os.PathLike[str]) -> None:
        """Set every variable from a file, or none of them if the file does not fit the graph."""
        if self._link:
            self._link.refuse_variables()
        self._variables.load(path)

    def close(self, drain: float = shutdown.DRAIN_SECONDS) -> None:
        """Refuse new steps, give those in flight `drain` seconds, and cancel the rest.

        Then close each kernel. A kernel that is still busy is closed when its call ends.
        """
        complete(self._close(drain, is_awaited=False))

    async def aclose(self, drain: float = shutdown.DRAIN_SECONDS) -> None:
        """Close the session as `close` does, but awaited.

        Cancelling the await ends the drain, and the kernels are still closed.
        """
        await self._close(drain, is_awaited=True)

    async def _close(self, drain: float, is_awaited: bool) -> None:
        drain = checked_seconds("drain", drain)
        self._plans.clear()
        self._setup.placer.uploads.clear()
        try:
            await shutdown.close(self._runtime, drain, is_awaited)
        finally:
            if self._link:
                await self._link.close(is_awaited)

    def __enter__(self) -> Self:
        self._runtime.loops.note_home()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(shutdown.drain_after(error))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose(shutdown.drain_after(error))

    def _share_policies(self, other: Session, cluster: object) -> None:
        if not isinstance(other, Session):
            raise InvalidArgumentError(
                f"policies_from is a session, such as a function's .session, not {other!r}"
            )
        if cluster is not None or other._link:
            raise UnimplementedError("a cluster's limits and caches cannot be shared")
        nodes = with_policies(self._setup, all_nodes(self._graph))
        self._setup.binder.policies.share_with(other._setup.binder.policies, nodes)

    def _plan(
        self,
        fetches: Sequence[Tensor | Node],
        feeds: Sequence[Tensor],
        wanted: Fusion,
        to_host: bool,
        may_call_ops: bool = True,
    ) -> Runnable:
        """Return a new executable, here or on the cluster, without using the plan cache."""
        if self._link:
            if not to_host:
                raise InvalidArgumentError("a cluster sends its results back; leave to_host True")
            return self._link.plan(fetches, feeds, wanted)
        fusion = wanted if self._optimize else Fusion.NEVER
        return Executable(self._setup, fetches, feeds, fusion, to_host, (), may_call_ops)

    def _prepare(self, fetches: Any, feeds: Feeds | None, to_host: bool) -> tuple[Run, Repack]:
        """Return a function that plans if need be and runs the step, and one that repacks it."""
        self._growth.note_run()
        if type(feeds) is not dict and feeds is not None and not isinstance(feeds, Mapping):
            raise InvalidArgumentError(
                f"feeds is a dict of tensors or names to values, not a {type(feeds).__name__}"
            )
        flat, repack = flatten_fetches(self._graph, fetches)
        fed = tuple([resolve_feed(self._graph, key) for key in feeds or ()])
        # Tensors hash by identity, and equal keys hold the very same ones, so `==` adds no node.
        key = flat, fed, to_host
        try:
            self._plans.move_to_end(key)
            run: Run = self._plans[key].run
        except KeyError:
            run = functools.partial(self._plan_and_run, key)
        telemetry = self._runtime.telemetry
        return run if telemetry is None else reported(telemetry, run), repack

    async def _plan_and_run(
        self,
        key: _PlanKey,
        values: Collection[Any],
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> list[Array]:
        if is_awaited:
            values = FeedChecker(key[1]).snapshot(values)
        planning = self._plannings.setdefault(key, Planning())
        plan = functools.partial(self._keep_plan, key)
        with self._runtime.admitted_call():
            # An inline kernel may count on being constructed on the thread that will call it.
            executable = await planning.run(self._runtime, plan, deadline, is_awaited, True)
            return await executable.run(values, deadline, trace, is_awaited)

    def _keep_plan(self, key: _PlanKey) -> Runnable:
        """Make the plan for a key and cache it, dropping the least recently used plans."""
        fetches, feeds, to_host = key
        try:
            executable = self._plans.get(key) or self._plan(
                fetches, feeds, Fusion.WHEN_LARGE, to_host
            )
            self._plans[key] = executable
        finally:
            self._plannings.pop(key, None)
        while len(self._plans) > _MAX_PLANS:
            with contextlib.suppress(KeyError):  # Another thread got there first.
                self._plans.popitem(last=False)
        return executable


def _queue(max_steps: int | None, max_queued: int | None) -> StepQueue | None:
    if max_steps is None:
        if max_queued is not None:
            raise InvalidArgumentError("max_queued needs max_steps: without it, no step queues")
        return None
    room = math.inf if max_queued is None else checked_count("max_queued", max_queued, least=0)
    return StepQueue(checked_count("max_steps", max_steps), room)
