"""Build the pipeline of stages for a node's policies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from flowexec.compiler.cost import walk_instructions
from flowexec.compiler.plan import Plan, Unit
from flowexec.core.errors import OpError
from flowexec.core.ops.op_def import flat_args
from flowexec.core.ops.policies import Batch, Policies
from flowexec.core.ops.policy_checks import check_rows, declared
from flowexec.core.system.cores import thread_budget
from flowexec.graph.node import Node, node_error
from flowexec.kernels.control.batching import Batched
from flowexec.kernels.control.guarding import Guarded
from flowexec.kernels.state.sampling import RANDOM_OPS
from flowexec.scheduler.counters import NodeCounts
from flowexec.scheduler.frame import BoundPlan
from flowexec.scheduler.hosting.contract import Contract
from flowexec.scheduler.hosting.kernels import HostedKernel
from flowexec.scheduler.policies.attempt import Attempter
from flowexec.scheduler.policies.batch_queue import BatchSite
from flowexec.scheduler.policies.batching import Batcher
from flowexec.scheduler.policies.bodies import HostedBody
from flowexec.scheduler.policies.caching import CacheSite
from flowexec.scheduler.policies.fallback_log import FallbackLog
from flowexec.scheduler.policies.fallbacks import hosted_fallback
from flowexec.scheduler.policies.keys import sameness_key
from flowexec.scheduler.policies.policy_call import PolicyEntry
from flowexec.scheduler.policies.recovery import with_fallback, with_retries
from flowexec.scheduler.policies.reporting import as_one_span, with_telemetry
from flowexec.scheduler.policies.request import Request, Stage
from flowexec.scheduler.policies.rows import RowLayout
from flowexec.scheduler.policies.splitting import MOST_PARTS
from flowexec.scheduler.policies.state import PolicyState


class KernelWithPolicies(HostedKernel):
    """A kernel together with its stages.

    It is never called directly. A `PolicyCall` goes through its `entry`.
    """

    def __init__(self, kernel: HostedKernel, stage: Stage, counts: NodeCounts) -> None:
        self._inner = kernel
        super().__init__(kernel.node, "policies", converts=False)
        self.entry = PolicyEntry(stage, kernel.contract.for_whole_calls(), counts)

    @property
    def last_loop(self) -> object:
        return self._inner.last_loop

    @last_loop.setter
    def last_loop(self, value: object) -> None:
        self._inner.last_loop = value

    @property
    def is_async(self) -> bool:
        return self._inner.is_async

    def close(self) -> Any:
        return self._inner.close()


class _Core(NamedTuple):
    """The facts that the stages need about the kernel or the subgraph inside them."""

    kernel: HostedKernel
    key: Hashable  # Nodes with an equal key compute the same function.
    layout: RowLayout | None
    may_repeat: bool
    is_async: bool
    own_inputs: int
    # The remaining fields are for a subgraph. `varying` has the indexes of the captured inputs that
    # are not constants.
    varying: Sequence[int] = ()
    most_at_once: float = math.inf
    runs_alone: bool = False
    keeps_order: bool = False


def around_kernel(
    state: PolicyState, node: Node, policies: Policies, construct: Callable[[], HostedKernel]
) -> HostedKernel:
    """Construct the node's kernel, and return it wrapped in its stages."""
    # This comes before the kernel is constructed, since it may refuse the node.
    layout = _layout(node, policies) if policies.regroups_rows else None
    kernel = construct()
    if layout is not None:
        kernel.contract = Contract(node, kernel.contract.converts, joined=True)
    key, may_repeat = state.kernel_key(kernel), not node._def.has_effects
    core = _Core(kernel, key, layout, may_repeat, kernel.is_async, len(node.inputs))
    counts = state.session.counters.of_node(node.name)
    return KernelWithPolicies(kernel, _stages(state, node, policies, core), counts)


def around_subgraph(
    state: PolicyState,
    unit: Unit,
    kernels: Mapping[Node, HostedKernel],
    bind: Callable[[bool], BoundPlan],
) -> PolicyEntry:
    """Return the entry to the stages of an `fx.guarded` or `fx.batched` node in one plan.

    `bind(is_watched)` returns the body's plan, bound to `kernels`.
    """
    nested, (node,) = unit.nested, unit.nodes
    assert nested is not None
    holder, plan = nested.kernel, nested.plans["body"]
    assert isinstance(holder, Guarded)
    nodes = [x.node for x in walk_instructions(plan.instructions)]
    called = [kernels[x] for x in nodes if x in kernels]
    # Calls are shared only if the tensors that the body captures are the same for them all.
    captured = {i: plan.values[i] for i in nested.passed_on if i >= holder.own_inputs}
    constants = {(i, sameness_key(x)) for i, x in captured.items() if x is not None}
    core = _Core(
        kernel=HostedBody(node, functools.cache(bind), state.checks_numerics),
        # The devices are in the key, since plans may place the body's arrays differently. A
        # frozenset caches its hash.
        key=frozenset([*constants, nested.devices]),
        layout=None,
        may_repeat=_may_repeat(plan),
        is_async=any(kernel.is_async for kernel in called),
        own_inputs=holder.own_inputs,
        varying=[index for index, value in captured.items() if value is None],
        # A user's kernel may block, but built-in ops only compute.
        most_at_once=math.inf if any(x._def.module for x in nodes) else thread_budget(),
        keeps_order=any(map(_is_seeded, nodes)),
    )
    if isinstance(holder, Batched):
        layout = RowLayout(holder.batch, holder.inputs, holder.outputs, core.varying)
        core = core._replace(layout=layout, runs_alone=holder.runs_alone)
    stage = _stages(state, node, holder.policies, core)
    return PolicyEntry(stage, None, state.session.counters.of_node(node.name))


def _stages(state: PolicyState, node: Node, policies: Policies, core: _Core) -> Stage:
    """Build the stages from the inside out, and return the outermost."""
    attempter = Attempter(core.kernel, policies.timeout, policies.may_abandon)
    stage: Stage = attempter
    if policies.limit:
        stage = functools.partial(state.slots(node, policies).enter, attempter)
    if policies.batch and core.layout:
        site = BatchSite(
            layout=core.layout,
            inner=stage,
            uses_a_loop=attempter.uses_a_loop,
            waits_for_running=not (core.is_async or policies.limit),
            most_at_once=core.most_at_once,
            may_repeat=core.may_repeat or policies.retries > 0,
            runs_alone=core.runs_alone,
            most_parts=_most_parts(state, policies, core),
        )
        stage = functools.partial(_batch, state.batcher(node, policies), core, site)
    if policies.retries:
        stage = functools.partial(with_retries, policies, stage)
    if cache := policies.cache:
        layout = core.layout if cache.by_row and not core.runs_alone else None
        keys = CacheSite(
            core.key, core.own_inputs, core.varying, layout, stage, attempter.uses_a_loop
        )
        stage = functools.partial(state.cache(node, policies).serve, keys)
    if policies.batch or cache:
        stage = functools.partial(as_one_span, stage)
    if policies.fallback is not None:
        fallback, log = hosted_fallback(node, policies.fallback), FallbackLog(node.name)
        stage = functools.partial(with_fallback, policies, Attempter(fallback), log, stage)
    return functools.partial(with_telemetry, stage) if state.session.telemetry else stage


def _most_parts(state: PolicyState, policies: Policies, core: _Core) -> int:
    """Return how many parts of a large request may be in flight."""
    if core.keeps_order:
        return 1
    if core.is_async or policies.limit:
        return MOST_PARTS
    # Further parts would queue for a core or a worker, where small requests could not take turns
    # with them.
    return max(min(thread_budget(), state.session.workers.limit // 2, MOST_PARTS), 1)


def _batch(batcher: Batcher, core: _Core, site: BatchSite, request: Request) -> None:
    """Give a request to the batcher, keyed also by the captured inputs that are not constants."""
    key = core.key
    if core.varying:
        key = key, *((index, sameness_key(request.inputs[index])) for index in core.varying)
    batcher.serve(key, site, request)


def _layout(node: Node, policies: Policies) -> RowLayout:
    inputs = [
        x._replace(dtype=tensor.dtype)
        for x, tensor in zip(
            declared("input", flat_args(node._def.inputs, node._attrs)), node.inputs, strict=True
        )
    ]
    outputs = declared("output", flat_args(node._def.outputs, node._attrs))
    try:
        # The check is repeated, now that the dtypes are known.
        check_rows(policies, inputs, outputs)
    except OpError as error:
        raise node_error(node, error, "construction") from None
    return RowLayout(policies.batch or Batch(), inputs, outputs)


def _may_repeat(plan: Plan) -> bool:
    """Return whether a plan may run again, as it may if each op with effects has retries."""
    return all(
        not x.node._def.has_effects or (x.kernel.policies and x.kernel.policies.retries)
        for x in walk_instructions(plan.instructions)
    )


def _is_seeded(node: Node) -> bool:
    """Return whether a node draws seeded random numbers, which repeat only in one order."""
    return node.op in RANDOM_OPS and bool(node._attrs["seed"] or node._attrs["seed2"])
