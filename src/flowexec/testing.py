"""Help users to test their graphs and ops."""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from flowexec.core.errors import (
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    OpError,
    reason_of,
)
from flowexec.core.ops.context import current_context
from flowexec.core.ops.op_def import regroup
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.graph.building import build
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.sources import placeholder
from flowexec.scheduler.scope import claim
from flowexec.scheduler.waiting import poll
from flowexec.session.session import Session

__all__ = ["ManualCall", "ManualKernel", "check_shape_fn"]


class ManualCall:
    """One call of a `ManualKernel`. Any thread may end it, but only once.

    `inputs` are the arguments that an `@fx.op` function would get.
    """

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        context = current_context()
        self.inputs, self.node_name, self.step_id = inputs, context.node_name, context.step_id
        self._outcome: Future[tuple[object, BaseException | None]] = Future()
        self._is_open = True
        context.on_cancel(self._outcome.cancel)

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled before it ended. Ending it then changes nothing."""
        return self._outcome.cancelled()

    def finish(self, *outputs: object) -> None:
        """End the call with a value for each output."""
        self._end(outputs[0] if len(outputs) == 1 else outputs or None, None)

    def fail(self, error: BaseException) -> None:
        """End the call as if the kernel had raised `error`."""
        if not isinstance(error, BaseException):
            raise InvalidArgumentError(f"fail takes an exception, but got {error!r}")
        self._end(None, error)

    def _end(self, result: object, error: BaseException | None) -> None:
        if not claim(self, "_is_open"):
            raise FailedPreconditionError(f"this call of {self.node_name!r} has ended")
        with contextlib.suppress(InvalidStateError):
            self._outcome.set_result((result, error))


class ManualKernel:
    """An implementation for `Session(overrides=)` or `@fx.op`, whose calls a test ends by hand."""

    def __init__(self) -> None:
        # A `SimpleQueue` can miss its timeout if the waiting thread is preempted.
        self._calls: queue.Queue[ManualCall] = queue.Queue()

    async def __call__(self, *inputs: Any) -> Any:
        call = ManualCall(inputs)
        self._calls.put(call)
        result, error = await asyncio.wrap_future(call._outcome)
        if error is not None:
            raise error
        return result

    def next_call(self, timeout: float = 10) -> ManualCall:
        """Return the oldest call not yet returned, waiting up to `timeout` seconds for one."""
        try:
            return self._calls.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("the kernel was not called in time") from None

    async def next_call_async(self, timeout: float = 10) -> ManualCall:
        """Return the next call as `next_call` does, without blocking the event loop."""
        await poll(lambda: not self._calls.empty(), timeout, is_awaited=True)
        return self.next_call(0)


def check_shape_fn(
    builder: Callable[..., Any],
    /,
    *inputs: object,
    resources: Mapping[str, Any] | None = None,
    **attrs: object,
) -> None:
    """Run `builder(*inputs, **attrs)` on plain values, and check its op's shapes against the run.

    The shapes are inferred again with the inputs' sizes known, named and unknown. Raise
    `AssertionError` if the op then refuses the inputs, or infers a shape that the run contradicts.
    """
    with Graph() as graph:
        builder(*inputs, **attrs)
        node = graph.nodes[-1] if graph.nodes else None
        if node is None or any(x.node.op != "Const" for x in node.inputs):
            raise InvalidArgumentError(f"{builder!r} must add one node, on the inputs as they are")
        outputs, arrays = _run(node, resources), [x.node._attrs["value"] for x in node.inputs]
        _check_inferred(node, node.inputs, arrays, outputs)
        for shapes in _partial_shapes([array.shape for array in arrays]):
            placeholders = [
                placeholder(x.dtype, shape) for x, shape in zip(arrays, shapes, strict=True)
            ]
            _check_inferred(node, placeholders, arrays, outputs)


def _run(node: Node, resources: Mapping[str, Any] | None) -> list[Array]:
    with Session(node.graph, optimize=False, resources=resources) as session:
        try:
            return list(session.run([node, *node.outputs])[1:])
        except InternalError as error:
            raise AssertionError(str(error)) from None


def _partial_shapes(
    shapes: Sequence[tuple[int, ...]],
) -> Iterator[list[Sequence[Dim | str] | None]]:
    """Yield versions of `shapes` in which some sizes or ranks are symbolic or unknown."""
    yield [*shapes]
    yield [[f"in{i}_{axis}" for axis in range(len(shape))] for i, shape in enumerate(shapes)]
    yield [[f"size{size}" for size in shape] for shape in shapes]
    yield [[None] * len(shape) for shape in shapes]
    yield [None] * len(shapes)
    for index, shape in enumerate(shapes):
        before, after = shapes[:index], shapes[index + 1 :]
        yield [*before, None, *after]
        for axis in range(len(shape)):
            for unknown in (None, "n"):
                yield [*before, [*shape[:axis], unknown, *shape[axis + 1 :]], *after]


def _check_inferred(
    node: Node, inputs: Sequence[Tensor], arrays: list[Array], outputs: list[Array]
) -> None:
    """Build the node again on `inputs`, and check its inferred shapes against the real outputs."""
    case = f"op {node.op}, for inputs {', '.join(str(x.shape) for x in inputs) or 'none'}"
    try:
        rebuilt = build(
            node._def, regroup(node._def.inputs, node._attrs, inputs), node._attrs, None
        )
    except OpError as error:
        reason = reason_of(error)
        raise AssertionError(f"{case}: the kernel runs, but the shapes fail: {reason}") from error
    sizes = Sizes()
    for tensor, array in zip(inputs, arrays, strict=True):
        sizes.check(array.shape, tensor.shape)
    for index, (tensor, array) in enumerate(zip(rebuilt.outputs, outputs, strict=True)):
        try:
            sizes.check(array.shape, tensor.shape)
        except InvalidArgumentError as error:
            raise AssertionError(f"{case}: the kernel's output {index} of {error}") from None
