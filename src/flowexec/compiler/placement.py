"""Deciding where each node runs. The kernel that a node is given names its device in full."""

from __future__ import annotations

import dataclasses

from flowexec.compiler.crossing import is_bookkeeping, settle_holder
from flowexec.compiler.program import Instruction, Program, Value
from flowexec.core.errors import FailedPreconditionError, NotFoundError, OpError
from flowexec.core.kernel import KernelDef
from flowexec.core.op_def import flat_args
from flowexec.core.registry import REGISTRY
from flowexec.devices import CPU, Unplaced, canonical_device, device_kind, find_gpu
from flowexec.devices.uploads import Uploads
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import Subgraph
from flowexec.kernels.on_gpu import register_gpu_kernels

# No shape has more entries than this.
_MAX_SHAPE_LENGTH = 64


class Placer:
    """A session's choice of devices: `device` is for the nodes that were given none."""

    def __init__(self, device: str = CPU, is_soft: bool = False) -> None:
        self._device = canonical_device(device)
        self._is_soft = is_soft
        # Equal nodes are merged only if they have the very same kernel.
        self._placed: dict[tuple[KernelDef, str], KernelDef] = {}
        self.uploads = Uploads()

    def kernel_for(self, node: Node) -> KernelDef:
        try:
            return self._away_from_cpu(node) or _registered(node, CPU)
        except OpError as error:
            raise node_error(node, error, "construction") from None

    def has_users_gpu_kernel(self, node: Node) -> bool:
        """Whether one would be chosen for it, on a machine that has the GPU."""
        device = self._device if isinstance(node.device, Unplaced) else node.device
        try:
            return device != CPU and _registered(node, device).module is not None
        except OpError:
            return False

    def _away_from_cpu(self, node: Node) -> KernelDef | None:
        is_unplaced = isinstance(node.device, Unplaced)
        device = self._device if is_unplaced else node.device
        # These compute nothing themselves, and the nodes of a subgraph have their own devices.
        if device == CPU or node.op in ("Const", "NoOp") or node._def.function_attrs:
            return None
        register_gpu_kernels()
        if is_unplaced and not self._is_soft:
            find_gpu(device)  # Or a misspelt device, which has no kernels, would mean the CPU.
        try:
            kernel = _registered(node, device)
            find_gpu(device)
        except (NotFoundError, FailedPreconditionError):
            if is_unplaced or self._is_soft:
                return None
            raise
        return self._placed.setdefault((kernel, device), dataclasses.replace(kernel, device=device))


def _registered(node: Node, device: str) -> KernelDef:
    return REGISTRY.kernel(node._def, device_kind(device), node._attrs, node._generation)


def settle(program: Program) -> None:
    """Say where each value lives, after moving the arithmetic on shapes to the CPU."""
    steering = _steering_values(program)
    from_shapes: set[Value] = set()
    for instruction in program.instructions:
        inputs, outputs = instruction.inputs, instruction.outputs
        variables = [x for x in inputs if x.constant is None]
        if instruction.reads_only_shapes():
            # It goes to its input, not its input to it.
            _move(instruction, next((x.device for x in inputs if x.device != CPU), CPU))
            from_shapes.update(outputs)
        elif instruction.builtin and all(x.device == CPU for x in inputs):
            if variables and from_shapes.issuperset(variables) and all(map(_is_short, outputs)):
                _move(instruction, CPU)
                from_shapes.update(outputs)
            elif not steering.isdisjoint(outputs) and all(map(_may_be_a_shape, inputs)):
                _move(instruction, CPU)
        for value, device in zip(outputs, instruction.output_devices(), strict=True):
            value.device = device
        if instruction.subprograms:
            settle_holder(instruction)


def _move(instruction: Instruction, device: str) -> None:
    """A built-in kernel is the same on every device."""
    if instruction.kernel.device != device:
        instruction.kernel = dataclasses.replace(instruction.kernel, device=device)


def _steering_values(program: Program) -> set[Value]:
    """Arguments in `host_memory`, control flow's counters, and the small values behind them."""
    ends = [x for x in program.fetches if isinstance(x.tensor.graph, Subgraph)]
    ends += [value for x in program.instructions if x.subprograms for value in x.inputs]
    steering = set(filter(is_bookkeeping, ends))
    for instruction in reversed(program.instructions):
        inputs, kernel = instruction.inputs, instruction.kernel
        args = flat_args(instruction.node._def.inputs, instruction.node._attrs)
        steering.update(
            x for x, a in zip(inputs, args, strict=True) if a.name in kernel.host_memory
        )
        leads_there = not (
            steering.isdisjoint(instruction.outputs) or instruction.reads_only_shapes()
        )
        if leads_there and instruction.builtin and all(map(_may_be_a_shape, inputs)):
            steering.update(inputs)
    return steering


def _is_short(value: Value) -> bool:
    size = value.tensor.shape.size
    return isinstance(size, int) and size <= _MAX_SHAPE_LENGTH


def _may_be_a_shape(value: Value) -> bool:
    shape, is_integer = value.tensor.shape, value.tensor.dtype.kind in "iu"
    return _is_short(value) or (is_integer and shape.rank in (None, 1) and not shape.is_static)
