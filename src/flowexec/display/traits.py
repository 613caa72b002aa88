"""This module answers questions about a node without constructing its kernel."""

from __future__ import annotations

import contextlib
import inspect

from flowexec.core.errors import OpError
from flowexec.core.ops.control import ControlKernel
from flowexec.core.ops.kernel import ArrayKernel, AsyncOpKernel, FunctionKernel, OpKernel
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.shapes import Shape
from flowexec.devices import CPU, device_kind
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor


def is_async(node: Node) -> bool:
    kernel = _kernel(node)
    if isinstance(kernel, FunctionKernel):
        return any(map(inspect.iscoroutinefunction, (kernel.fn, type(kernel.fn).__call__)))
    if isinstance(kernel, type) and issubclass(kernel, OpKernel):
        return issubclass(kernel, AsyncOpKernel) or inspect.iscoroutinefunction(kernel.compute)
    return False


def is_partly_unknown(shape: Shape) -> bool:
    return shape.dims is None or None in shape.dims


def viewed_input(tensor: Tensor) -> Tensor | None:
    """Return the input whose memory `tensor` shares, or None if it has memory of its own."""
    node, kernel = tensor.node, _kernel(tensor.node)
    if isinstance(kernel, ArrayKernel) and kernel.is_view:
        return node.inputs[kernel.viewed_input(tensor.index)]
    if node.op == "While" and tensor.index in passed_on(node):
        return node.inputs[tensor.index]
    return None


def arguments(holder: Node, subgraph: Subgraph) -> list[Tensor]:
    """Return the input of `holder` that each parameter of `subgraph` starts from.

    These are the holder's last inputs, which come after any condition.
    """
    return list(holder.inputs[len(holder.inputs) - len(subgraph.inputs) :])


def passed_on(holder: Node) -> set[int]:
    """Return the indexes of the subgraph parameters that always receive their argument
    unchanged.
    """
    kernel = _kernel(holder)
    if isinstance(kernel, type) and issubclass(kernel, ControlKernel):
        return set(kernel.passed_on(holder._attrs))
    return set()


def _kernel(node: Node) -> object:
    """Return the implementation of a node's kernel, or None if it has none.

    If the node's device has no kernel for it, the CPU's kernel is returned.
    """
    if node._def.obstacle is None:
        for device in dict.fromkeys([device_kind(node.device), CPU]):
            with contextlib.suppress(OpError):
                kernel = REGISTRY.kernel(node._def, device, node._attrs, node._generation)
                return kernel.implementation
    return None
