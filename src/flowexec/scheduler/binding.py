"""Construct a session's kernels, and decide once for each plan how each of its units is called."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from flowexec.compiler.plan import Plan, Unit
from flowexec.core.ops.context import ConstructionContext
from flowexec.core.ops.kernel import FunctionKernel, KernelDef, OpKernel, PluginKernel
from flowexec.core.ops.policies import parse_policies
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node, node_error
from flowexec.scheduler.calls.chain import ChainCall
from flowexec.scheduler.calls.subgraphs import SubgraphRun
from flowexec.scheduler.frame import BoundPlan
from flowexec.scheduler.hosting.kernels import (
    HostedFunction,
    HostedInstance,
    HostedKernel,
    HostedPlugin,
)
from flowexec.scheduler.hosting.watched import WatchedKernel
from flowexec.scheduler.policies.attempt import call_class
from flowexec.scheduler.policies.policy_call import PolicyCall
from flowexec.scheduler.policies.stages import KernelWithPolicies, around_kernel, around_subgraph
from flowexec.scheduler.policies.state import PolicyState
from flowexec.scheduler.runtime import Runtime


class Binder:
    """The object that joins a session's plans to its kernels.

    A session has just one, because its plans share kernels, slots, caches and batches.
    """

    def __init__(self, runtime: Runtime, checks_numerics: bool) -> None:
        self._runtime, self.policies = runtime, PolicyState(runtime, checks_numerics)

    def kernel(self, node: Node, definition: KernelDef) -> HostedKernel:
        """Return the node's kernel, which is constructed at the first request."""
        return self._runtime.kernel(node, functools.partial(self._construct, node, definition))

    def bind(
        self, plan: Plan, kernels: Mapping[Node, HostedKernel], is_watched: bool = False
    ) -> BoundPlan:
        """Choose the call class and the kernel for each unit of a plan and of its subgraphs."""
        bound = BoundPlan(plan, [], kernels, has_launches=False, needs_a_loop=False)
        for unit in plan.units:
            bound.calls.append(call := self._call_of(unit, kernels, is_watched))
            kind, given = call
            if kind is SubgraphRun:
                bound.has_launches |= any(x.has_launches for x in given.values())
                bound.needs_a_loop |= any(x.needs_a_loop for x in given.values())
            elif unit.launched:
                bound.has_launches = True
                bound.needs_a_loop |= kind.runs_on_loop or kind is PolicyCall
        return bound

    def _call_of(
        self, unit: Unit, kernels: Mapping[Node, HostedKernel], is_watched: bool
    ) -> tuple[Any, Any]:
        """Return the class of a unit's calls, and the kernel or subgraphs to give that class.

        A region needs neither, so both are None for it.
        """
        if unit.region is not None:
            return None, None
        if (nested := unit.nested) is not None:
            if nested.kernel.has_policies:
                bind = functools.partial(self.bind, nested.plans["body"], kernels)
                return PolicyCall, around_subgraph(self.policies, unit, kernels, bind)
            plans = nested.plans.items()
            return SubgraphRun, {attr: self.bind(x, kernels, is_watched) for attr, x in plans}
        kernel = kernels[unit.nodes[0]]
        if isinstance(kernel, KernelWithPolicies):
            return PolicyCall, kernel.entry
        if unit.chain is not None:
            links = [kernels[link[0]] for link in unit.chain.links]
            return ChainCall, list(map(WatchedKernel, links)) if is_watched else links
        return call_class(kernel), WatchedKernel(kernel) if is_watched else kernel

    def _construct(self, node: Node, definition: KernelDef) -> HostedKernel:
        """Return a new kernel for the node, wrapped in any policies that it has."""
        plain = functools.partial(construct, node, definition, self._runtime.resources)
        if definition.policies is None:
            kernel = plain()
            if kernel.style == "inline" or isinstance(kernel, HostedPlugin):
                return kernel
            # The node's span is a policy stage, so a session without telemetry pays nothing for it.
            if self._runtime.telemetry:
                return around_kernel(self.policies, node, parse_policies(), lambda: kernel)
            kernel.counts = self._runtime.counters.of_node(node.name)
            return kernel
        if definition.device != CPU:
            from flowexec.scheduler.hosting.gpu import check_policies

            check_policies(node, definition)
        return around_kernel(self.policies, node, definition.policies, plain)


def construct(node: Node, kernel: KernelDef, resources: Mapping[str, Any]) -> HostedKernel:
    """Return a new kernel for the node, without its policies."""
    implementation = kernel.implementation
    if isinstance(implementation, FunctionKernel):
        return HostedFunction(node, implementation)
    assert isinstance(implementation, type)
    assert issubclass(implementation, OpKernel)
    context = ConstructionContext(node.name, node._def, node._attrs, resources)
    try:
        if kernel.device == CPU:
            instance = implementation(context)
        else:
            instance = find_gpu(kernel.device).run(implementation, context)
        if context._error is None:
            if kernel.device != CPU:
                from flowexec.scheduler.hosting.gpu import HostedOnGpu

                return HostedOnGpu(node, instance, kernel)
            if isinstance(instance, PluginKernel):
                return HostedPlugin(node, instance)
            return HostedInstance(node, instance)
    except Exception as error:
        context.fail(error)
    finally:
        context._ended = True
    assert context._error is not None
    raise node_error(node, context._error, "construction")
