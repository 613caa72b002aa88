"""This module defines the contexts that a kernel gets at construction and in each call."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from flowexec.core.errors import FailedPreconditionError, InvalidArgumentError
from flowexec.core.ops.attrs import get_attr
from flowexec.core.ops.inference import checked_index
from flowexec.core.types.dtypes import Array, DType

if TYPE_CHECKING:
    from flowexec.core.ops.op_def import OpDef

UNSET: Any = object()


class ConstructionContext:
    """The argument of a kernel's `__init__`. It cannot be used after `__init__` has returned."""

    def __init__(
        self, node_name: str, op: OpDef, attrs: Mapping[str, Any], resources: Mapping[str, Any]
    ) -> None:
        self._node_name = node_name
        self._op = op
        self._attrs = attrs
        self._resources = resources
        self._error: BaseException | None = None
        self._ended = False

    @property
    def node_name(self) -> str:
        """The name of the node that this kernel will compute."""
        self._check_alive()
        return self._node_name

    @property
    def resources(self) -> Mapping[str, Any]:
        """The mapping that the session was given as `resources`."""
        self._check_alive()
        return self._resources

    def get_attr(self, name: str) -> Any:
        """Return the value of one of the node's attrs."""
        self._check_alive()
        return get_attr(self._attrs, name)

    def fail(self, error: BaseException) -> None:
        """Fail the construction, as raising `error` would. Only the first failure is kept."""
        self._check_alive()
        if self._error is None:
            self._error = _checked_error(error)

    def _check_alive(self) -> None:
        if self._ended:
            raise _dead(self._node_name)


class KernelCall(Protocol):
    """The scheduler's record of one call of a kernel, which a `ComputeContext` wraps."""

    ended: bool
    inputs: list[Array]
    outputs: list[Any]  # This attribute is not set while an `@fx.op` function runs.

    @property
    def node_name(self) -> str: ...
    @property
    def output_dtypes(self) -> Sequence[DType]: ...
    @property
    def step_id(self) -> int: ...
    @property
    def deadline(self) -> float | None: ...
    @property
    def cancelled(self) -> bool: ...
    @property
    def resources(self) -> Mapping[str, Any]: ...
    def random_stream(self) -> tuple[int, ...]: ...
    def zeros(self, index: int, shape: Sequence[int]) -> Array: ...
    def fail(self, error: BaseException) -> None: ...
    def on_cancel(self, callback: Callable[[], object]) -> None: ...


class ComputeContext:
    """The context of one call of a kernel, which gives it its inputs and takes its outputs.

    Any thread may use it until the call ends. Any later use raises `FailedPreconditionError`.
    """

    __slots__ = ("_call",)

    def __init__(self, call: KernelCall) -> None:
        self._call = call

    @property
    def num_inputs(self) -> int:
        """The number of inputs, counting each tensor of a list input."""
        return len(self._live().inputs)

    @property
    def num_outputs(self) -> int:
        """The number of outputs, counting each tensor of a list output."""
        return len(self._live().output_dtypes)

    @property
    def step_id(self) -> int:
        """The positive id that all kernels of this step share."""
        return self._live().step_id

    @property
    def node_name(self) -> str:
        """The name of the node being computed."""
        return self._live().node_name

    @property
    def deadline(self) -> float | None:
        """The `time.monotonic()` at which the step or this attempt times out, or None if never."""
        return self._live().deadline

    @property
    def cancelled(self) -> bool:
        """Whether the step or this attempt has stopped, so that the result is no longer needed."""
        return self._live().cancelled

    @property
    def resources(self) -> Mapping[str, Any]:
        """The mapping that the session was given as `resources`."""
        return self._live().resources

    def input(self, index: int) -> Array:
        """Return the input at `index` as a read-only array."""
        inputs = self._call.inputs
        if self._call.ended or type(index) is not int or not 0 <= index < len(inputs):
            index = checked_index(index, len(self._live().inputs), "input")
        return inputs[index]

    def expected_output_dtype(self, index: int) -> DType:
        """Return the dtype that the output at `index` must have."""
        dtypes = self._live().output_dtypes
        return dtypes[checked_index(index, len(dtypes), "output")]

    def set_output(self, index: int, value: object) -> None:
        """Set the output at `index`. The value is read and checked when the call ends."""
        try:
            outputs = (self._live() if self._call.ended else self._call).outputs
        except AttributeError:
            raise FailedPreconditionError("an @fx.op function must return its outputs") from None
        if type(index) is not int or not 0 <= index < len(outputs):
            index = checked_index(index, len(outputs), "output")
        outputs[index] = value

    def allocate_output(self, index: int, shape: Sequence[int]) -> Array:
        """Set an output to a new array of zeros, and return it to be filled in."""
        index = checked_index(index, self.num_outputs, "output")
        try:
            array = self._call.zeros(index, shape)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot allocate shape {shape!r}: {error}") from None
        self.set_output(index, array)
        return array

    def fail(self, error: BaseException) -> None:
        """Fail the node without ending the call: a callback kernel must still call `done`."""
        self._live().fail(_checked_error(error))

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Call `callback` once if the step stops during this call, or now if it already has."""
        self._live().on_cancel(callback)

    def _live(self) -> KernelCall:
        if self._call.ended:
            raise _dead(self._call.node_name)
        return self._call


running_call: contextvars.ContextVar[KernelCall | None] = contextvars.ContextVar(
    "flowexec_running_call", default=None
)


def current_context() -> ComputeContext:
    """Return the context of the kernel or `@fx.op` function that is running."""
    call = running_call.get()
    if call is None:
        raise FailedPreconditionError("fx.current_context() was called outside any running kernel")
    return ComputeContext(call)


def _dead(node_name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"this context of node {node_name!r} is dead: its call has ended"
    )


def _checked_error(error: object) -> BaseException:
    if isinstance(error, BaseException):
        return error
    return InvalidArgumentError(f"ctx.fail takes an exception, but got {error!r}")
