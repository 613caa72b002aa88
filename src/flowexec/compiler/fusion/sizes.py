"""Find the arithmetic on sizes: the small integers that come from shapes or determine them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from flowexec.compiler.ir import Instruction, Value
from flowexec.core.types.dtypes import name_of
from flowexec.core.types.facts import MAX_FOLLOWED

_DTYPES = "int32", "int64", "bool"


def may_hold_sizes(value: Value) -> bool:
    """Return whether the value's size and dtype allow it to be held as symbolic integers."""
    size = value.shape.size if name_of(value.dtype) in _DTYPES else None
    return isinstance(size, int) and size <= MAX_FOLLOWED


def is_counter(value: Value) -> bool:
    """Return whether control flow carries the value as one symbolic integer."""
    return value.shape.dims == () and may_hold_sizes(value)


def find_size_arithmetic(
    instructions: Sequence[Instruction],
    known: Iterable[Value],
    is_supported: Callable[[Instruction], bool],
) -> set[Instruction]:
    """Return the instructions to compute on symbolic integers.

    These lead to an axis or a shape that a lowering rule needs, or read only shapes and other
    symbolic integers. The values in `known` are symbolic integers already.
    """
    able = [x for x in instructions if _has_form(x) and is_supported(x)]
    found: set[Instruction] = set()
    if not able:
        return found
    wanted = {
        value for x in instructions if x.builtin and x.builtin.lowering for value in x.host_inputs()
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
    """Return whether the instruction can be computed on symbolic integers at all."""
    kernel, outputs = instruction.builtin, instruction.outputs
    if kernel is None or not outputs or not all(map(may_hold_sizes, outputs)):
        return False
    if kernel.reads_only_shapes:
        return instruction.inputs[0].shape.rank is not None
    is_move = kernel.lowering is not None and kernel.lowering.kind == "move"
    has_rule = kernel.on_sizes or is_move or (kernel.fusion and kernel.fusion(instruction.attrs))
    return bool(has_rule) and all(map(may_hold_sizes, instruction.inputs))
