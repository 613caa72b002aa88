"""The session: it runs a graph, and owns the kernels, threads and plans that takes."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from flowexec.compiler.fusion import Fusion
from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.spans import Recorder
from flowexec.session.compiled import CompiledFunction
from flowexec.session.executable import Executable, claim_for_step, deadline_after
from flowexec.session.feeds import resolve_feed
from flowexec.session.fetches import Repack, flatten_fetches
from flowexec.session.growth import GrowthWatch

_MAX_PLANS = 64


class Session:
    """Runs steps of `graph`, from any number of threads and tasks at once.

    `optimize=False` runs every node through its plain kernel: nothing is folded, merged or fused.
    `check_numerics=True` does so too, and fails a step at the node that makes a NaN or an infinity.
    `resources` reaches kernels as `ctx.resources`; the session does not close what it holds.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        optimize: bool = True,
        check_numerics: bool = False,
        resources: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(f"a session runs an fx.Graph, not {graph!r}")
        if not isinstance(resources, Mapping | None):
            raise InvalidArgumentError(
                f"resources is a dict of names to objects, not a {type(resources).__name__}"
            )
        self._graph = graph
        self._optimize = optimize and not check_numerics
        self._check_numerics = check_numerics
        self._runtime = Runtime()
        self._runtime.resources = MappingProxyType(dict(resources or {}))
        self._plans: OrderedDict[Hashable, Executable] = OrderedDict()
        self._growth = GrowthWatch(graph)
        weakref.finalize(self, self._runtime.abandon)

    @property
    def graph(self) -> Graph:
        """The graph that it runs, including nodes added since."""
        return self._graph

    def run(
        self,
        fetches: Any,
        feeds: Mapping[Any, Any] | None = None,
        *,
        timeout: float | None = None,
        trace: Recorder | None = None,
    ) -> Any:
        """Run one step, blocking, and return arrays in the structure of `fetches`.

        `fetches` are tensors, nodes (which give None) or names, alone or in lists, tuples and
        dicts. `feeds` maps tensors or names to values. `timeout` is in seconds, and `trace` is an
        `fx.Trace` to record the step in.
        """
        try:
            deadline = None if timeout is None else deadline_after(timeout)
            executable, repack = self._prepare(fetches, feeds)
            return repack(executable.run(feeds.values() if feeds else (), deadline, trace))
        except OpError as error:
            claim_for_step(error)
            raise

    async def run_async(
        self,
        fetches: Any,
        feeds: Mapping[Any, Any] | None = None,
        *,
        timeout: float | None = None,
        trace: Recorder | None = None,
    ) -> Any:
        """As `run`, awaited. Cancelling it cancels the step."""
        try:
            deadline = None if timeout is None else deadline_after(timeout)
            executable, repack = self._prepare(fetches, feeds)
            return repack(
                await executable.run_async(feeds.values() if feeds else (), deadline, trace)
            )
        except OpError as error:
            claim_for_step(error)
            raise

    def compile(
        self, fetches: Any, inputs: Iterable[Tensor | str] = (), *, timeout: float | None = None
    ) -> CompiledFunction:
        """Plan, construct and fuse now, and return a function from `inputs` to `fetches`.

        `timeout` applies to each call that gives none of its own.
        """
        self._runtime.check_open()
        if timeout is not None:
            deadline_after(timeout)  # A bad one is refused where it is written.
        flat, repack = flatten_fetches(self._graph, fetches)
        keys = (
            inputs
            if isinstance(inputs, Iterable) and not isinstance(inputs, Tensor | str)
            else [inputs]
        )
        tensors = [resolve_feed(self._graph, key) for key in keys]
        executable = self._plan(flat, tensors, Fusion.ALWAYS)
        return CompiledFunction(self, executable, repack, timeout)

    def close(self) -> None:
        """Refuse new steps, and close each kernel: now, or when its last step has ended."""
        self._plans.clear()
        self._runtime.close()

    async def aclose(self) -> None:
        """As `close`, awaited."""
        self._plans.clear()
        await self._runtime.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _plan(
        self, fetches: Sequence[Tensor | Node], feeds: Sequence[Tensor], wanted: Fusion
    ) -> Executable:
        fusion = wanted if self._optimize else Fusion.NEVER
        return Executable(self._runtime, fetches, feeds, fusion, self._check_numerics)

    def _prepare(self, fetches: Any, feeds: Mapping[Any, Any] | None) -> tuple[Executable, Repack]:
        self._runtime.check_open()
        self._growth.note_run()
        if type(feeds) is not dict and feeds is not None and not isinstance(feeds, Mapping):
            raise InvalidArgumentError(
                f"feeds is a dict of tensors or names to values, not a {type(feeds).__name__}"
            )
        flat, repack = flatten_fetches(self._graph, fetches)
        fed = tuple([resolve_feed(self._graph, key) for key in feeds or ()])
        # Tensors hash by identity, and equal keys hold the very same ones, so `==` adds no node.
        key = flat, fed
        try:
            self._plans.move_to_end(key)
            return self._plans[key], repack
        except KeyError:
            pass
        executable = self._plans[key] = self._plan(flat, fed, Fusion.WHEN_LARGE)
        while len(self._plans) > _MAX_PLANS:
            with contextlib.suppress(KeyError):  # Another thread got there first.
                self._plans.popitem(last=False)
        return executable, repack
