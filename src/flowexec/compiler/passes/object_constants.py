"""Give each step its own copies of the Python objects that it takes from a constant.

A read-only array does not stop anyone from editing a dict that it holds. Built-in ops only move
objects about, so the copy is made where the objects leave those ops. A step that picks one row of a
large table then copies that row alone.
"""

from __future__ import annotations

from flowexec.compiler.inserted import inserted, inserted_op
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.compiler.nesting import control_kernel
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import deep_copy
from flowexec.devices import CPU

_COPY = inserted_op("CopyObjects")


def copy_object_constants(program: Program) -> None:
    """Insert a copy wherever a constant's mutable objects would reach other code or a fetch."""
    instructions: list[Instruction] = []
    sharing: dict[Value, bool] = {}  # whether a value may hold a constant's mutable objects

    def shares_objects(value: Value) -> bool:
        if value not in sharing:
            sharing[value] = _is_editable(value.constant)
        return sharing[value]

    def copied(value: Value) -> Value:
        if not (value.tensor.dtype.hasobject and shares_objects(value)):
            return value
        name = value.tensor.node.name
        note = f"the objects of {name!r} are copied"
        instructions.append(inserted(_COPY, f"{name}/copy", CPU, deep_copy, [value], value, note))
        return instructions[-1].outputs[0]

    for instruction in program.instructions:
        objects = [value for value in instruction.inputs if value.tensor.dtype.hasobject]
        if instruction.builtin is not None and instruction.node.op == "Const":
            sharing[instruction.outputs[0]] = _is_editable(instruction.node._attrs["value"])
        elif any(map(shares_objects, objects)):
            is_constant = [shares_objects(x) or x.constant is not None for x in objects]
            if instruction.builtin is not None and all(is_constant):
                sharing.update(dict.fromkeys(instruction.outputs, True))
            else:
                inside = _constants_inside(instruction)
                instruction.inputs = [
                    value if index in inside else copied(value)
                    for index, value in enumerate(instruction.inputs)
                ]
        instructions.append(instruction)
    program.fetches = list(map(copied, program.fetches))
    program.instructions = instructions


def _is_editable(constant: Array | None) -> bool:
    """Return whether the constant holds a mutable object."""
    return constant is not None and deep_copy(constant) is not constant


def _constants_inside(instruction: Instruction) -> set[int]:
    """Return the indices of the inputs that stay constants in the subgraphs, which copy them.

    A While has none, since its body returns all that it captures, in every iteration.
    """
    if not instruction.subprograms or instruction.node.op == "While":
        return set()
    indexes = control_kernel(instruction).passed_on(instruction.attrs).values()
    return {index for index in indexes if instruction.inputs[index].constant is not None}
