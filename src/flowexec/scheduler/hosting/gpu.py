"""Run a user's GPU kernel with its GPU current, and check that its outputs are on that GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowexec.compiler.ir import argument_devices
from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.context import UNSET
from flowexec.core.ops.kernel import KernelDef, OpKernel
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import copy_retained_outputs
from flowexec.core.types.sizes import Sizes
from flowexec.devices import CPU, device_of, find_gpu
from flowexec.graph.node import Node, node_error
from flowexec.scheduler.hosting.contract import Contract, Expected
from flowexec.scheduler.hosting.kernels import HostedCall, HostedInstance, resumed_through


def check_policies(node: Node, kernel: KernelDef) -> None:
    """Refuse the policies that a GPU kernel cannot have."""
    for name in ("batch", "cache", "fallback"):
        if getattr(kernel.policies, name, None) is not None:
            reason = f"{name}= works on the host's arrays, so a GPU kernel cannot have it"
            raise node_error(node, UnimplementedError(reason), "construction")


class HostedOnGpu(HostedInstance):
    """An `OpKernel` instance whose code runs with its GPU current."""

    def __init__(self, node: Node, instance: OpKernel, kernel: KernelDef) -> None:
        super().__init__(node, instance)
        self._gpu = find_gpu(kernel.device)
        self._devices = argument_devices(node._attrs, kernel, node._def.outputs)
        self.contract = _GpuContract(node, self._devices)
        if self.style == "inline":  # Any call of CuPy may wait for the device, or compile.
            self.style = "expensive"

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        result = self._gpu.run(super().begin, call, done)
        # The GPU is current only while the coroutine runs, since other tasks share the thread.
        return resumed_through(self._gpu.run, result) if self.style == "coroutine" else result

    def collect(self, call: HostedCall) -> list[Array]:
        outputs = call.outputs = self._accept_all(call, call.outputs)
        copy_retained_outputs(outputs, call.inputs)
        return outputs

    def zeros(self, index: int, shape: Any) -> Array:
        if self._devices[index] == CPU:
            return super().zeros(index, shape)
        array: Array = self._gpu.run(self._gpu.xp.zeros, shape, self.output_dtypes[index])
        return array


class _GpuContract(Contract):
    """A contract that also requires each output to be on its declared device."""

    _takes_numpy = False

    def __init__(self, node: Node, devices: list[str]) -> None:
        super().__init__(node, converts=False)
        self._devices = devices

    def for_whole_calls(self) -> Contract:
        return self

    def _as_array(self, index: int, value: Any, expected: Expected) -> Array:
        device = self._devices[index]
        if value is UNSET or device == CPU == device_of(value):
            return super()._as_array(index, value, expected)
        if device == CPU or not find_gpu(device).owns(value):
            wanted = "a NumPy array, as it is in host_memory" if device == CPU else "a CuPy array"
            raise InvalidArgumentError(
                f"it is of type {type(value).__name__} on {device_of(value)},"
                f" but must be on {device}: {wanted}"
            )
        if value.dtype != expected.dtype:
            raise InvalidArgumentError(f"it is {value.dtype}, but must be {expected.dtype}")
        return value  # type: ignore[no-any-return]

    def accept(self, index: int, value: Any, expected: Expected, sizes: Sizes) -> Array:
        if self._devices[index] == CPU:
            return super().accept(index, value, expected, sizes)
        return self._checked(index, value, expected, sizes)
