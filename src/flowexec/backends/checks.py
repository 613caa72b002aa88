"""Lower the ops that only check a value or pass it on, which imported loop bodies often contain.

Their inputs may be text or TensorLists, which a kernel's own lowering rule is never given.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowexec.backends import control
from flowexec.compiler.ir import Instruction

if TYPE_CHECKING:
    from flowexec.backends.lowering import Lowered, Scope


def has_rule(instruction: Instruction) -> bool:
    """Return whether this module lowers the instruction."""
    name = instruction.op.name
    # A symbolic size must be bound for the whole step, which only the NumPy kernel does.
    if name == "EnsureShape":
        return not instruction.attrs["shape"].names and not instruction.attrs["T"].hasobject
    if name in ("Identity", "IdentityN"):
        return any(x.tensor._facts.items is not None for x in instruction.inputs)
    return name in ("Assert", "NoOp")


def lower(scope: Scope, instruction: Instruction) -> list[Lowered]:
    """Lower an instruction for which `has_rule` is true, and return its outputs."""
    if instruction.op.name == "Assert":
        scope.tape.require(control.truth(scope, instruction.inputs[0]))
        return []
    if instruction.op.name == "EnsureShape":
        x, dims = scope.array(instruction.inputs[0]), instruction.attrs["shape"].dims
        for dim, size in zip(dims, x.shape, strict=True) if dims is not None else ():
            scope.tape.merge([size if dim is None else dim], [size])
    return list(map(scope.whole, instruction.inputs))
