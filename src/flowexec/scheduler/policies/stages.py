"""Putting a node's stages in their order, and the state that a session keeps for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from flowexec.compiler.plan import Unit
from flowexec.core.attrs import fingerprint
from flowexec.core.batch_axes import check_batchable
from flowexec.core.errors import OpError
from flowexec.core.kernel import FunctionKernel
from flowexec.core.op_def import flat_args
from flowexec.core.policies import Batch, Policies
from flowexec.core.policy_checks import declared
from flowexec.graph.node import Node, node_error
from flowexec.kernels.control.batching import Batched
from flowexec.scheduler.counters import Counters, NodeCounts
from flowexec.scheduler.frame import BoundPlan
from flowexec.scheduler.hosting.contract import Contract
from flowexec.scheduler.hosting.kernels import HostedFunction, HostedKernel
from flowexec.scheduler.policies.attempt import Attempter
from flowexec.scheduler.policies.batching import Batcher, Site
from flowexec.scheduler.policies.bodies import BatchedBody
from flowexec.scheduler.policies.caching import ResultCache
from flowexec.scheduler.policies.fallback_log import FallbackLog
from flowexec.scheduler.policies.limits import Slots
from flowexec.scheduler.policies.policy_call import Entry
from flowexec.scheduler.policies.recovery import with_fallback, with_retries
from flowexec.scheduler.policies.request import Outcome, Request, Stage
from flowexec.scheduler.policies.rows import RowLayout

T = TypeVar("T")


class KernelWithPolicies(HostedKernel):
    """It is never called itself. A `PolicyCall` goes through its `entry`."""

    def __init__(self, kernel: HostedKernel, stage: Stage, counts: NodeCounts) -> None:
        self._inner = kernel
        super().__init__(kernel.node, "policies", converts=False)
        self.entry = Entry(stage, kernel.contract.for_whole_calls(), counts)

    @property
    def last_loop(self) -> object:
        return self._inner.last_loop

    @last_loop.setter
    def last_loop(self, value: object) -> None:
        self._inner.last_loop = value

    def close(self) -> Any:
        return self._inner.close()


class PolicyState:
    """The slots, caches and batchers of one session, each made when a node first needs it."""

    def __init__(self) -> None:
        self._parts: dict[Hashable, Any] = {}

    def wrap(
        self,
        node: Node,
        policies: Policies,
        construct: Callable[[], HostedKernel],
        counters: Counters,
    ) -> HostedKernel:
        """The node's kernel, behind its stages, which are built from the inside out."""
        op = node._def
        layout = policies.batch and _layout(node, policies.batch)  # It may refuse the node.
        kernel = construct()
        attempter = Attempter(kernel, policies.timeout, policies.budget is not None)
        stage: Stage = attempter
        if limit := policies.limit:
            slots = self._part(limit if policies.shares_limit else (op, limit), Slots, limit.size)
            stage = functools.partial(slots.enter, attempter)
        if (batch := policies.batch) and layout:
            kernel.contract = Contract(node, kernel.contract.converts, joined=True)
            site = Site(layout, stage, may_repeat=not op.has_effects or policies.retries > 0)
            batcher = self._part((op, batch), Batcher, batch)
            stage = functools.partial(batcher.serve, _kernel_key(kernel), site)
        if policies.retries:
            stage = functools.partial(with_retries, policies, stage)
        if cache := policies.cache:
            results = self._part((op, cache), ResultCache, cache)
            stage = functools.partial(results.serve, _kernel_key(kernel), stage)
        if batch or cache:
            stage = functools.partial(_as_one_span, stage)
        if policies.fallback is not None:
            fallback = HostedFunction(node, FunctionKernel(policies.fallback, expensive=False))
            log = FallbackLog(node.name)
            stage = functools.partial(with_fallback, policies, Attempter(fallback), log, stage)
        return KernelWithPolicies(kernel, stage, counters.of_node(node.name))

    def batched(self, unit: Unit, bind: Callable[[bool], BoundPlan], counters: Counters) -> Entry:
        """Return the way into an `fx.batched` node, whose body `bind` gives with its kernels."""
        nested, (node,) = unit.nested, unit.nodes
        assert nested is not None
        assert isinstance(nested.kernel, Batched)
        body = BatchedBody(self._part(node, Batcher, nested.kernel.batch), node, nested, bind)
        return Entry(functools.partial(_as_one_span, body), None, counters.of_node(node.name))

    def _part(self, key: Hashable, make: Callable[[Any], T], declaration: object) -> T:
        part: T = self._parts.get(key) or self._parts.setdefault(key, make(declaration))
        return part


def _kernel_key(kernel: HostedKernel) -> Hashable:
    """A function is the same for all nodes with equal attrs. An instance may have state."""
    node = kernel.node
    if not isinstance(kernel, HostedFunction):
        return node
    return frozenset((name, fingerprint(value)) for name, value in node._attrs.items())


def _layout(node: Node, batch: Batch) -> RowLayout:
    inputs = [
        x._replace(dtype=tensor.dtype)
        for x, tensor in zip(
            declared("input", flat_args(node._def.inputs, node._attrs)), node.inputs, strict=True
        )
    ]
    outputs = declared("output", flat_args(node._def.outputs, node._attrs))
    try:
        check_batchable(batch, inputs, outputs)  # Again, now that the dtypes are known.
    except OpError as error:
        raise node_error(node, error, "construction") from None
    return RowLayout(batch, inputs, outputs)


def _as_one_span(inner: Stage, request: Request) -> None:
    """A shared call is in no step's trace. Each that waits for it gets a span for the wait."""
    if (watch := request.watch) is None:
        inner(request)
        return
    begun = watch.begin(request.unit.nodes, request.inputs)
    begun.span._slices = []

    def on_end(outcome: Outcome) -> None:
        try:
            if isinstance(outcome, list):
                watch.end(begun, outcome)
        except OpError as error:
            outcome = error
        if not isinstance(outcome, list):
            watch.fail(begun, outcome)
        request.settle(outcome)

    inner(request.child(on_end))
