"""Deciding where each value lives, once each node has a kernel on some device."""

from __future__ import annotations

import dataclasses

from flowexec.backends.cuda.crossing import is_bookkeeping, settle_holder
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.core.types.shapes import MAX_RANK
from flowexec.devices import CPU
from flowexec.graph.subgraph import Subgraph


def settle(program: Program, to_host: bool) -> None:
    """Say where each value lives, after moving the arithmetic on shapes to the CPU."""
    ends = zip(program.fetches, program.fetches_on, strict=False)
    kept = {x for x, device in ends if device != CPU} if to_host else set(program.fetches)
    steering = _steering_values(program)
    from_shapes: set[Value] = set()
    for instruction in program.instructions:
        inputs, outputs = instruction.inputs, instruction.outputs
        variables = instruction.variables()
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
            settle_holder(instruction, program, kept)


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
        inputs = instruction.inputs
        steering.update(instruction.steering_inputs())
        leads_there = not (
            steering.isdisjoint(instruction.outputs) or instruction.reads_only_shapes()
        )
        if leads_there and instruction.builtin and all(map(_may_be_a_shape, inputs)):
            steering.update(inputs)
    return steering


def _is_short(value: Value) -> bool:
    size = value.tensor.shape.size
    return isinstance(size, int) and size <= MAX_RANK


def _may_be_a_shape(value: Value) -> bool:
    shape, is_integer = value.tensor.shape, value.tensor.dtype.kind in "iu"
    return _is_short(value) or (is_integer and shape.rank in (None, 1) and not shape.is_static)
