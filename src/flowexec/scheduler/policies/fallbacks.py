"""Wrap the fallback function of an op, or of an `fx.guarded` node, as a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowexec.core.ops.context import running_call
from flowexec.core.ops.functions import keyword_parameters
from flowexec.core.ops.kernel import FunctionKernel
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import copy_retained_outputs
from flowexec.graph.node import Node
from flowexec.kernels.control.guarding import StructuredFallback
from flowexec.scheduler.hosting.contract import Expected
from flowexec.scheduler.hosting.kernels import HostedCall, HostedFunction, HostedKernel, style_of


def hosted_fallback(node: Node, fn: Callable[..., Any]) -> HostedKernel:
    return _OfSubgraph(node, fn) if isinstance(fn, StructuredFallback) else _OfOp(node, fn)


def _offer_error(declared: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, wrapped to pass it the failure if `declared` has an `error` keyword."""
    if all(parameter.name != "error" for parameter in keyword_parameters(declared)):
        return fn

    def call(*inputs: object) -> Any:
        attempt: Any = running_call.get().scope  # type: ignore[union-attr]
        return fn(*inputs, error=attempt.request.cause)

    return call


class _OfOp(HostedFunction):
    """The fallback of an op, which is called as the op's own function would be."""

    def __init__(self, node: Node, fn: Callable[..., Any]) -> None:
        super().__init__(node, FunctionKernel(fn, expensive=False))
        if "error" not in node._attrs:
            self._fn = _offer_error(fn, self._fn)


class _OfSubgraph(HostedKernel):
    """The fallback of an `fx.guarded` node, which returns the same structure as the body."""

    def __init__(self, node: Node, fallback: StructuredFallback) -> None:
        super().__init__(node, style_of(fallback.fn, expensive=False), converts=True)
        self._fallback, self._fn = fallback, _offer_error(fallback.fn, fallback.fn)
        self._expected = [Expected(x.dtype, x.shape, None) for x in node.outputs]

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        pairs = list(zip(call.inputs, self.node.inputs, strict=True))
        for array, tensor in pairs:  # The outputs must agree with the sizes of the inputs.
            call.frame.sizes.check(array.shape, tensor.shape)
        call.expected, own = self._expected, pairs[: self._fallback.inputs]
        return self._fn(*(array.item() if x.shape.rank == 0 else array for array, x in own))

    def collect(self, call: HostedCall) -> list[Array]:
        outputs = self._accept_all(call, self._fallback.outputs_in(call.result))
        call.result = None
        copy_retained_outputs(outputs, call.inputs)
        return outputs
