"""Finding the arithmetic on sizes: what follows from shapes, and what shapes follow from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from flowexec.compiler.ir import Instruction, Value
from flowexec.core.types.dtypes import name_of
from flowexec.core.types.facts import MAX_FOLLOWED

_DTYPES = "int32", "int64", "bool"


def may_hold_sizes(value: Value) -> bool:
    """Return whether it is small enough, and of a dtype, to be held as symbolic integers."""
    size = value.shape.size if name_of(value.dtype) in _DTYPES else None
    return isinstance(size, int) and size <= MAX_FOLLOWED


def is_counter(value: Value) -> bool:
    """Return whether control flow carries it as one symbolic integer."""
    return value.shape.dims == () and may_hold_sizes(value)


def find_size_arithmetic(
    instructions: Sequence[Instruction],
    known: Iterable[Value],
    is_supported: Callable[[Instruction], bool],
) -> set[Instruction]:
    """Return those to compute on symbolic integers, given values that are held so already."""
    able = [x for x in instructions if _has_form(x) and is_supported(x)]
    found: set[Instruction] = set()
    if not able:
        return found
    wanted = {
        value
        for x in instructions
        if x.builtin and x.builtin.lowering
        for value in x.steering_inputs()
    }
    for instruction in reversed(able):
        if not wanted.isdisjoint(instruction.outputs):
            found.add(instruction)
            wanted.update(() if instruction.reads_only_shapes() else instruction.inputs)
    held = set(known)
    for x in able:
        if x in found or x.reads_only_shapes() or held.issuperset(x.variables()):
            found.add(x)
            held.update(x.outputs)
    return found


def _has_form(instruction: Instruction) -> bool:
    kernel, outputs = instruction.builtin, instruction.outputs
    if kernel is None or not outputs or not all(map(may_hold_sizes, outputs)):
        return False
    if kernel.reads_only_shapes:
        return instruction.inputs[0].shape.rank is not None
    is_move = kernel.lowering is not None and kernel.lowering.kind == "move"
    has_rule = kernel.on_sizes or is_move or (kernel.fusion and kernel.fusion(instruction.attrs))
    return bool(has_rule) and all(map(may_hold_sizes, instruction.inputs))
