"""Constructing a node's kernel from its definition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowexec.core.ops.context import ConstructionContext
from flowexec.core.ops.kernel import FunctionKernel, KernelDef, OpKernel, PluginKernel
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node, node_error
from flowexec.scheduler.hosting.kernels import (
    HostedFunction,
    HostedInstance,
    HostedKernel,
    HostedPlugin,
)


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
