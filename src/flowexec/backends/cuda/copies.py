"""Insert the copies between the host and the GPUs: one for each value and device that needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

from flowexec.backends.cuda.plain import fit_to_gpu
from flowexec.compiler.fusion.sizes import may_hold_sizes
from flowexec.compiler.inserted import inserted, inserted_op
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.compiler.passes.aliasing import buffer_owners
from flowexec.core.ops.op_def import OpDef
from flowexec.core.types.dtypes import Array
from flowexec.devices import CPU, find_gpu
from flowexec.devices.arrays import Unstacked
from flowexec.devices.gpu import Gpu
from flowexec.devices.uploads import Uploads

_TO_DEVICE, _TO_HOST = inserted_op("CopyToDevice"), inserted_op("CopyToHost")
_CONSTANT, _WAIT = inserted_op("DeviceConstant"), inserted_op("WaitForDevice")
_STACK = inserted_op("StackRows")


def insert_copies(program: Program, uploads: Uploads, to_host: bool, fuses: bool) -> None:
    """Bring each input to the device that its instruction needs, and fit the GPU's kernels.

    With `to_host`, the fetches are brought to the host, or to `program.fetches_on`. `fuses` says
    whether the GPUs have a back end.
    """
    copier = _Copier(uploads, program.feeds)
    for instruction in program.instructions:
        if not instruction.reads_only_shapes():
            is_built_in = instruction.builtin is not None
            instruction.inputs = [
                x if fuses and is_built_in and _needs_no_copy(x) else copier.on(device, x)
                for device, x in zip(instruction.input_devices(), instruction.inputs, strict=True)
            ]
            if is_built_in and instruction.kernel.device != CPU:
                fit_to_gpu(instruction, uploads)
        copier.instructions.append(instruction)
        if instruction.node.op == "MapRows":
            copier.stack_results(instruction)
    if to_host:
        wanted = program.fetches_on or [CPU] * len(program.fetches)
        program.fetches = list(map(copier.on, wanted, program.fetches))
    program.instructions = copier.instructions
    if not to_host or program.is_timed:
        _finish_fetches(program, copier, are_for_a_user=not to_host)
    program.instructions = copier.first + copier.instructions


def _needs_no_copy(x: Value) -> bool:
    """Return whether a compiled call takes `x` from the host, as a constant or as integers."""
    return x.device == CPU and (x.constant is not None or may_hold_sizes(x))


def _finish_fetches(program: Program, copier: _Copier, are_for_a_user: bool) -> None:
    """Make the program wait for each fetch that stays on a GPU.

    CuPy has no read-only arrays, so a user gets a copy of a result that shares a buffer.
    """
    kept = [v for x in program.instructions if x.builtin is None for v in x.inputs + x.outputs]
    kept += [x.outputs[0] for x in program.instructions if x.node._def is _CONSTANT]
    shared = set(buffer_owners(program, kept))
    for index, owner in enumerate(buffer_owners(program, program.fetches)):
        if (value := program.fetches[index]).device != CPU:
            is_shared = owner in shared or owner.constant is not None
            program.fetches[index] = copier.finished(value, is_shared and are_for_a_user)
            shared.add(owner)


def _stacked(gpu: Gpu, rows: Unstacked | Array) -> Array:
    """Stack the rows of a map on a GPU. A map over no rows gives an empty host array to upload."""
    stacked: Array = gpu.xp.stack(rows.rows) if isinstance(rows, Unstacked) else gpu.upload(rows)
    return stacked


class _Copier:
    """The new instruction list of a program, with the copies that have been made so far."""

    def __init__(self, uploads: Uploads, feeds: Collection[Value]) -> None:
        # The uploads of the feeds go `first`, where they split no compiled call.
        self.first: list[Instruction] = []
        self.instructions: list[Instruction] = []
        self._uploads, self._feeds = uploads, set(feeds)
        self._copies: dict[tuple[Value, str], Value] = {}

    def on(self, device: str, value: Value) -> Value:
        """Return `value` on `device`, adding a copy if there is none yet."""
        if value.device == device:
            return value
        if (value, device) not in self._copies:
            copy = self._download(value) if device == CPU else self._upload(device, value)
            self._copies[value, device] = copy
        return self._copies[value, device]

    def finished(self, value: Value, is_shared: bool) -> Value:
        """Return a result that stays on its GPU, once it is complete for any stream to read."""
        gpu = find_gpu(value.device)

        def finish(array: Array) -> Array:
            result = array.copy() if is_shared else array
            gpu.wait()
            return result

        return self._add(_WAIT, "finished", gpu.name, finish, value, f"stays on {gpu.name}")

    def stack_results(self, parent: Instruction) -> None:
        """Add an instruction that stacks each GPU result of a map.

        A map may end on an event loop, which must not wait for a GPU, so a region stacks its rows.
        """
        for index, whole in enumerate(parent.outputs):
            if whole.device != CPU:
                rows = parent.outputs[index] = Value(whole.tensor, parent, device=whole.device)
                stack = functools.partial(_stacked, find_gpu(whole.device))
                self._add(_STACK, "stacked", whole.device, stack, rows, "is stacked")
                whole.producer = self.instructions[-1]
                whole.producer.outputs = [whole]

    def _download(self, value: Value) -> Value:
        gpu = find_gpu(value.device)
        note = f"is copied from {gpu.name} to CPU"
        copy = self._add(_TO_HOST, "to_CPU", gpu.name, gpu.download, value, note)
        copy.device = CPU
        return copy

    def _upload(self, device: str, value: Value) -> Value:
        suffix = f"to_{device.replace(':', '')}"
        if value.constant is None:
            upload, note = find_gpu(device).upload, f"is copied from CPU to {device}"
            return self._add(_TO_DEVICE, suffix, device, upload, self.on(CPU, value), note)
        get = functools.partial(self._uploads.get, device, value.constant)
        note = f"is a constant, uploaded to {device} once"
        return self._add(_CONSTANT, suffix, device, lambda _: get(), value, note)

    def _add(
        self, op: OpDef, suffix: str, device: str, fn: Callable[..., Any], value: Value, note: str
    ) -> Value:
        tensor = value.tensor
        name = f"{tensor.name.removesuffix(':0').replace(':', '_')}/{suffix}"
        copy = inserted(op, name, device, fn, [value], value, f"{tensor.name!r} {note}")
        is_first = op is _TO_DEVICE and value in self._feeds
        (self.first if is_first else self.instructions).append(copy)
        return copy.outputs[0]
