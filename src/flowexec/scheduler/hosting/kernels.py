"""Give each kind of kernel one interface, once it is constructed for a node of a session."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, Literal, Protocol

from numpy import ndarray, zeros

from flowexec.core.ops.attrs import get_attr
from flowexec.core.ops.context import UNSET, ComputeContext, KernelCall
from flowexec.core.ops.functions import keyword_parameters
from flowexec.core.ops.kernel import (
    AsyncOpKernel,
    FunctionKernel,
    OpKernel,
    PluginKernel,
)
from flowexec.core.ops.op_def import arg_length, flat_args, regroup
from flowexec.core.ops.patterns import ShapePattern
from flowexec.core.system.source import warn_at
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import copy_retained_outputs, read_only
from flowexec.graph.node import Node
from flowexec.scheduler.counters import NodeCounts
from flowexec.scheduler.frame import Bindings
from flowexec.scheduler.hosting.contract import Contract, Expected, contract_violation

# A kernel's style says how it is called. A "measured" kernel is a plugin's, which counts as
# expensive until it has been seen to be quick.
Style = Literal["inline", "expensive", "measured", "coroutine", "callback", "policies"]


class HostedCall(KernelCall, Protocol):
    """The fields of a call that a hosted kernel reads, or keeps between `begin` and `collect`."""

    frame: Bindings
    expected: Sequence[Expected]
    # This is the result of `begin`, or of awaiting that result.
    result: Any
    # Only a watched call has a span.
    open_span: Any


class HostedKernel:
    """The base class of constructed kernels, each of which all the steps of a session share.

    To call one, call `begin`, wait for its coroutine or its `done` if `style` requires that, and
    then call `collect`.
    """

    def __init__(self, node: Node, style: Style, converts: bool) -> None:
        self.node = node
        self.name = node.name
        self.style = style
        self.output_dtypes = [tensor.dtype for tensor in node.outputs]
        self.contract = Contract(node, converts)
        self._has_warned = False
        # The binder sets this for a kernel that is not inline, is no plugin's, and has no policies.
        self.counts: NodeCounts | None = None
        # Each async call sets this to its loop. If that is a session loop, an async `close` runs
        # there too.
        self.last_loop: object = None

    @property
    def is_async(self) -> bool:
        """Whether the kernel waits on an event loop, instead of occupying a thread."""
        return self.style in ("coroutine", "callback")

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        """Run the user's code on the call's inputs, and return its result or its coroutine."""
        raise NotImplementedError

    def collect(self, call: HostedCall) -> list[Array]:
        """Return the call's outputs, checked, read-only, and out of the kernel's reach.

        This clears `call.result`, since an array that anything else refers to has to be copied.
        """
        raise NotImplementedError

    def close(self) -> Any:
        """Close the kernel. The result may be an awaitable, which the caller must then await."""

    def zeros(self, index: int, shape: Any) -> Array:
        """Return a new array of zeros for an output."""
        return zeros(shape, self.output_dtypes[index])

    def unwatched(self) -> HostedKernel:
        """Return the session's own kernel, without any wrapper that watches it."""
        return self

    def warn_once(self, complaint: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_at(self.node.source, f"node {self.name!r} (op {self.node.op}) {complaint}")

    def _accept_all(self, call: HostedCall, values: list[Any]) -> list[Array]:
        accept, sizes = self.contract.accept, call.frame.sizes
        return [accept(i, value, call.expected[i], sizes) for i, value in enumerate(values)]


def style_of(fn: Callable[..., Any], expensive: bool) -> Style:
    if inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__):
        return "coroutine"
    return "expensive" if expensive else "inline"


class HostedInstance(HostedKernel):
    """An instance of an `OpKernel` or `AsyncOpKernel` class."""

    def __init__(self, node: Node, instance: OpKernel) -> None:
        style: Style
        self._compute: Callable[..., Any]
        if isinstance(instance, AsyncOpKernel):
            style, self._compute = "callback", instance.compute_async
        else:
            style, self._compute = style_of(instance.compute, instance.expensive), instance.compute
        super().__init__(node, style, converts=False)
        self._instance = instance
        self._checks_its_inputs = instance._checks_its_inputs
        self._unset = [UNSET] * len(self.output_dtypes)

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        if not self._checks_its_inputs:
            call.expected = self.contract.fixed or self.contract.expect(call.inputs)
        call.outputs = self._unset.copy()
        context = ComputeContext(call)
        return self._compute(context) if done is None else self._compute(context, done)

    def collect(self, call: HostedCall) -> list[Array]:
        if self._checks_its_inputs:
            call.expected = self.contract.fixed or self.contract.expect(call.inputs)
        if len(outputs := call.outputs) == 1:
            value, expected = outputs[0], call.expected[0]
            is_array = type(value) is ndarray and value.dtype is expected.dtype
            if not (is_array and value.shape == expected.exact):
                outputs[0] = self.contract.accept(0, value, expected, call.frame.sizes)
            elif call.inputs and value is call.inputs[0]:
                return outputs
            else:
                outputs[0] = read_only(value)
            del value
        else:
            outputs[:] = self._accept_all(call, outputs)
        call.result = None
        copy_retained_outputs(outputs, call.inputs)
        return outputs

    def close(self) -> Any:
        return self._instance.close()


class HostedPlugin(HostedKernel):
    """A sync kernel that is written in C or C++."""

    def __init__(self, node: Node, instance: PluginKernel) -> None:
        style: Style = "expensive" if instance.expensive else "inline"
        super().__init__(node, "measured" if instance.is_measured else style, converts=False)
        self._call = instance.call
        self.instance = instance

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        return self._call(call.step_id, call.inputs)

    def collect(self, call: HostedCall) -> list[Array]:
        result: list[Array] = call.result
        call.result = None
        call.expected = expected = self.contract.fixed or self.contract.expect(call.inputs)
        if len(result) == 1 and result[0].shape == expected[0].exact:
            return result
        return self._accept_all(call, result)

    def close(self) -> Any:
        return self.instance.close()


class HostedFunction(HostedKernel):
    """A Python function that takes the inputs as arguments, as `@fx.op` defines."""

    def __init__(self, node: Node, kernel: FunctionKernel) -> None:
        super().__init__(node, style_of(kernel.fn, kernel.expensive), converts=True)
        op, attrs = node._def, node._attrs
        names = [p.name for p in keyword_parameters(kernel.fn)]
        keywords = {name: get_attr(attrs, name) for name in names if name in attrs}
        self.definition = kernel
        self._fn = functools.partial(kernel.fn, **keywords) if keywords else kernel.fn
        self._scalars = [arg.pattern == ShapePattern(()) for arg in flat_args(op.inputs, attrs)]
        self._takes_arrays = not any(self._scalars) and not any(x.length_attr for x in op.inputs)
        self._gives_one_array = len(op.outputs) == 1 and not op.outputs[0].length_attr

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        inputs = call.inputs
        call.expected = self.contract.fixed or self.contract.expect(inputs)
        if self._takes_arrays:
            # A call with a star leaves the interpreter's loop, and so is slower than a plain one.
            return self._fn(inputs[0]) if len(inputs) == 1 else self._fn(*inputs)
        flat = [
            x.item() if scalar else x for x, scalar in zip(call.inputs, self._scalars, strict=True)
        ]
        return self._fn(*regroup(self.node._def.inputs, self.node._attrs, flat))

    def collect(self, call: HostedCall) -> list[Array]:
        result, call.result = call.result, None
        if self._gives_one_array:
            expected = call.expected[0]
            is_array = type(result) is ndarray and result.dtype is expected.dtype
            if not (is_array and result.shape == expected.exact):
                outputs = [self.contract.accept(0, result, expected, call.frame.sizes)]
            elif call.inputs and result is call.inputs[0]:
                return [result]
            else:
                outputs = [read_only(result)]
        else:
            outputs = self._accept_all(call, self._flattened(result))
        del result
        copy_retained_outputs(outputs, call.inputs)
        return outputs

    def _flattened(self, result: Any) -> list[Any]:
        """Return the function's result as a flat list with one value for each output tensor."""
        args = self.node._def.outputs
        if not args and result is None:
            return []
        results = [result] if len(args) == 1 else _several(result, len(args), "outputs")
        flat: list[Any] = []
        for arg, value in zip(args, results, strict=True):
            length = arg_length(arg, self.node._attrs) or 0
            flat += (
                _several(value, length, f"items in {arg.name!r}") if arg.length_attr else [value]
            )
        return flat


def _several(result: Any, count: int, what: str) -> list[Any]:
    """Return `result` as a list, or raise unless it is a tuple or list of `count` items."""
    if not isinstance(result, tuple | list) or len(result) != count:
        got = len(result) if isinstance(result, tuple | list) else f"one {type(result).__name__}"
        raise contract_violation(f"the function must return {count} {what}, but returned {got}")
    return list(result)


@types.coroutine
def resumed_through(
    run: Callable[[Callable[[Any], Any], Any], Any], coroutine: Coroutine[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Await `coroutine`, calling `run(resume, value)` in place of each `resume(value)`.

    This lets `run` wrap each stretch that the coroutine runs between two waits.
    """
    resume, value = coroutine.send, None
    while True:
        try:
            wait = run(resume, value)
        except StopIteration as returned:
            return returned.value
        try:
            resume, value = coroutine.send, (yield wait)
        except BaseException as error:
            resume, value = coroutine.throw, error
