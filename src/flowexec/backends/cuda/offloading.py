"""Decide which device each value lives on, once each node has a kernel on some device."""

from __future__ import annotations

import dataclasses

from flowexec.backends.cuda.copies import insert_copies
from flowexec.backends.cuda.subgraphs import assign_boundary_devices, is_counter_or_flag
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.core.types.shapes import MAX_RANK
from flowexec.devices import CPU
from flowexec.devices.uploads import Uploads
from flowexec.graph.subgraph import Subgraph


def offload(program: Program, to_host: bool, *, uploads: Uploads, fuses: bool) -> None:
    """Run the passes for a program that uses a GPU: assign devices, and then insert the copies."""
    assign_devices(program, to_host)
    insert_copies(program, uploads, to_host, fuses)


def assign_devices(program: Program, to_host: bool) -> None:
    """Set the device of each value, and move the arithmetic on shapes to the CPU."""
    ends = zip(program.fetches, program.fetches_on, strict=False)
    kept = {x for x, device in ends if device != CPU} if to_host else set(program.fetches)
    needed = _values_needed_on_host(program)
    from_shapes: set[Value] = set()
    for instruction in program.instructions:
        inputs, outputs = instruction.inputs, instruction.outputs
        variables = instruction.variables()
        if instruction.reads_only_shapes():
            # Moving the instruction to its input avoids copying the input.
            _move(instruction, next((x.device for x in inputs if x.device != CPU), CPU))
            from_shapes.update(outputs)
        elif instruction.builtin and all(x.device == CPU for x in inputs):
            if variables and from_shapes.issuperset(variables) and all(map(_is_short, outputs)):
                _move(instruction, CPU)
                from_shapes.update(outputs)
            elif not needed.isdisjoint(outputs) and all(map(_may_be_a_shape, inputs)):
                _move(instruction, CPU)
        for value, device in zip(outputs, instruction.output_devices(), strict=True):
            value.device = device
        if instruction.subprograms:
            assign_boundary_devices(instruction, program, kept)


def _move(instruction: Instruction, device: str) -> None:
    """Run a built-in instruction on another device. Its kernel is the same on all of them."""
    if instruction.kernel.device != device:
        instruction.kernel = dataclasses.replace(instruction.kernel, device=device)


def _values_needed_on_host(program: Program) -> set[Value]:
    """Return the `host_memory` inputs, loop counters, flags, and the small values behind them."""
    ends = [x for x in program.fetches if isinstance(x.tensor.graph, Subgraph)]
    ends += [value for x in program.instructions if x.subprograms for value in x.inputs]
    needed = set(filter(is_counter_or_flag, ends))
    for instruction in reversed(program.instructions):
        inputs = instruction.inputs
        needed.update(instruction.host_inputs())
        leads_there = not (
            needed.isdisjoint(instruction.outputs) or instruction.reads_only_shapes()
        )
        if leads_there and instruction.builtin and all(map(_may_be_a_shape, inputs)):
            needed.update(inputs)
    return needed


def _is_short(value: Value) -> bool:
    size = value.tensor.shape.size
    return isinstance(size, int) and size <= MAX_RANK


def _may_be_a_shape(value: Value) -> bool:
    shape, is_integer = value.tensor.shape, value.tensor.dtype.kind in "iu"
    return _is_short(value) or (is_integer and shape.rank in (None, 1) and not shape.is_static)
