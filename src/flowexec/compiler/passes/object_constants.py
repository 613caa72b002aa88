"""Gives each step its own copies of the objects that it takes from a constant.

A read-only array does not stop anyone from editing a dict that it holds. Built-in ops only move
objects about, so the copy is made where they leave those ops. A step that picks one row of a large
table then copies that row alone.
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
    instructions: list[Instruction] = []
    is_lasting: dict[Value, bool] = {}  # whether it may hold a constant's own, editable objects

    def lasts(value: Value) -> bool:
        if value not in is_lasting:
            is_lasting[value] = _is_editable(value.constant)
        return is_lasting[value]

    def copied(value: Value) -> Value:
        if not (value.tensor.dtype.hasobject and lasts(value)):
            return value
        name = value.tensor.node.name
        note = f"the objects of {name!r} are copied"
        instructions.append(inserted(_COPY, f"{name}/copy", CPU, deep_copy, [value], value, note))
        return instructions[-1].outputs[0]

    for instruction in program.instructions:
        objects = [value for value in instruction.inputs if value.tensor.dtype.hasobject]
        if instruction.builtin is not None and instruction.node.op == "Const":
            is_lasting[instruction.outputs[0]] = _is_editable(instruction.node._attrs["value"])
        elif any(map(lasts, objects)):
            is_constant = [lasts(x) or x.constant is not None for x in objects]
            if instruction.builtin is not None and all(is_constant):
                is_lasting.update(dict.fromkeys(instruction.outputs, True))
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
    return constant is not None and deep_copy(constant) is not constant


def _constants_inside(instruction: Instruction) -> set[int]:
    """Return the inputs that are constants of the node's subgraphs too, which make the copies.

    A loop is left out, since its body gives back all that it captures, in every iteration.
    """
    if not instruction.subprograms or instruction.node.op == "While":
        return set()
    indexes = control_kernel(instruction).passed_on(instruction.attrs).values()
    return {index for index in indexes if instruction.inputs[index].constant is not None}
