"""Run the steps for one set of fetches and feeds on a cluster, from the caller's side."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.cluster.dispatch import RemotePlan
from flowexec.cluster.messages import Endpoint, PlanSpec
from flowexec.cluster.pickling import dumps
from flowexec.cluster.remote_step import RemoteStep
from flowexec.core.errors import InvalidArgumentError, UnimplementedError, locate
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.bulk import is_large
from flowexec.core.types.dtypes import Array
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import nodes_needed_by, subgraphs
from flowexec.graph.tensor import Tensor
from flowexec.kernels.state.sampling import RANDOM_OPS
from flowexec.scheduler.offloading import Work, on_a_helper
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.watching.spans import Recorder
from flowexec.session.feeds import FedElsewhere, FeedChecker
from flowexec.session.setup import Fusion

if TYPE_CHECKING:
    from flowexec.cluster.link import Link

NO_VARIABLES = (
    "a variable cannot change on a cluster, where each worker would have a value of its own;"
    " keep the state in a store that all of them reach"
)


class RemoteExecutable:
    """The caller's stand-in for a plan that each worker makes for itself.

    Making one refuses what a cluster cannot run, and pickles the nodes that have not been sent.
    """

    def __init__(
        self, link: Link, fetches: Sequence[Tensor | Node], feeds: Sequence[Tensor], fusion: Fusion
    ) -> None:
        self.feeds = FeedChecker(feeds)
        self._link = link
        nodes = list(_needed_nodes(fetches, feeds))
        if writer := next((x for x in nodes if x._def.writes_a_variable), None):
            raise node_error(writer, UnimplementedError(NO_VARIABLES), "construction")
        for node in nodes:
            if link.placer.has_users_gpu_kernel(node):
                reason = (
                    "a GPU kernel of your own cannot go to a cluster; place its node on the CPU"
                )
                raise node_error(node, UnimplementedError(reason), "construction")
        self._generation = REGISTRY.generation
        ends = [x.node if isinstance(x, Tensor) else x for x in [*fetches, *feeds]]
        self._remote_plan = RemotePlan(
            PlanSpec(tuple(map(_endpoint, fetches)), tuple(map(_endpoint, feeds)), fusion),
            chunks=link.packer.pack(ends),
            at_most_once=not link.may_rerun and any(x._def.has_effects for x in nodes),
            random_nodes=[*{node.name for node in nodes if node.op in RANDOM_OPS}],
        )

    async def run(
        self,
        values: Collection[Any],
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> list[Array]:
        if not isinstance(trace, Recorder | None):
            raise InvalidArgumentError(f"trace is an fx.Trace() or None, not {trace!r}")
        runtime, pack = self._link.runtime, functools.partial(self._packed, list(values))
        with runtime.admitted_call():
            if (is_awaited or deadline is not None) and is_large(values):
                work = Work(pack, "feed", "its feeds were being packed")
                feeds = await on_a_helper(runtime, work, deadline, is_awaited)
            else:
                feeds = pack()
            return await self._run(self._remote_plan, feeds, deadline, trace, is_awaited)  # type: ignore[no-any-return]

    def copied(self, values: Iterable[Any]) -> list[Array]:
        """Check the feeds, and return a copy of each.

        Objects are copied too, since the step pickles them only once it has started.
        """
        arrays = self._checked(values)
        if any(array.dtype.hasobject for array in arrays):
            with contextlib.suppress(Exception):  # The step will say what cannot be sent.
                arrays = pickle.loads(dumps(arrays))
        return [array.copy("K") for array in arrays]

    def _checked(self, values: Iterable[Any]) -> list[Array]:
        try:
            return self.feeds.check(values)[0]
        except FedElsewhere:
            raise InvalidArgumentError("a cluster takes feeds on the host, not on a GPU") from None

    def explain(self) -> str:
        """Have a worker make the plan and construct the kernels, and return the plan as text."""
        remote_plan = RemotePlan(
            self._remote_plan.spec, self._remote_plan.chunks, at_most_once=False
        )
        return str(complete(self._run(remote_plan, None, None, None, is_awaited=False)))

    async def _run(
        self,
        remote_plan: RemotePlan,
        feeds: bytes | None,
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
    ) -> Any:
        if not is_awaited:
            self._link.check_may_block("run_async")
        step = RemoteStep(self._link, remote_plan, feeds, deadline, trace, is_awaited)
        try:
            load = functools.partial(_loaded, content := await step.run(), step.id)
            if is_awaited and is_large([content]):
                work = Work(load, "compute", "its results were being loaded")
                results = await on_a_helper(self._link.runtime, work, deadline, is_awaited)
            else:
                results = load()
        except BaseException as error:
            step.record(error)
            raise
        step.record(None)
        return results

    def _packed(self, values: Iterable[Any]) -> bytes:
        """Check the feeds, and return them pickled."""
        # A kernel that the plan lacked may have been registered since.
        if (generation := REGISTRY.generation) != self._generation:
            self._remote_plan.chunks, self._generation = self._link.packer.pack([]), generation
        arrays = self._checked(values)
        try:
            return dumps(arrays)
        except Exception as error:
            reason = f"the feeds cannot be sent to the cluster: {error}"
            raise InvalidArgumentError(reason) from error


def _loaded(content: bytes, step_id: int) -> Any:
    try:
        return pickle.loads(content)
    except Exception as error:
        failure = locate(
            InvalidArgumentError(f"the results could not be loaded: {error}"), "compute"
        )
        failure.step_id = step_id
        raise failure from None


def _endpoint(end: Tensor | Node) -> Endpoint:
    return (end.node.name, end.index) if isinstance(end, Tensor) else (end.name, None)


def _needed_nodes(fetches: Sequence[Tensor | Node], feeds: Sequence[Tensor]) -> Iterator[Node]:
    """Yield the nodes that a step would run, including those within subgraphs."""
    tensors = [fetch for fetch in fetches if isinstance(fetch, Tensor)]
    targets = [fetch for fetch in fetches if isinstance(fetch, Node)]
    for node in nodes_needed_by(tensors, targets, set(feeds)):
        yield node
        for inner in subgraphs(node):
            yield from _needed_nodes([*inner.outputs, *inner.targets], inner.inputs)
