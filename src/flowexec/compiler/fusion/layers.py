"""Finding the nodes that have native steps, and handing products the nodes that come after them."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Mapping
from typing import TypeAlias

import numpy as np

from flowexec.compiler.fusion.loops import is_fusable
from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.statements import Layer
from flowexec.core.lowering import Finish
from flowexec.core.op_def import flat_args

# By value: the instructions of the region that read it, or that wait for its producer.
Readers: TypeAlias = Mapping[Value, Collection[Instruction]]

# Each operation takes two rows of a table, where a loop would take a number.
_LONGEST_FINISH = 8


def host_inputs(instruction: Instruction) -> list[Value]:
    """Those that say how to compute, such as axes and shapes."""
    if not (names := instruction.kernel.host_memory):
        return []
    args = flat_args(instruction.node._def.inputs, instruction.node._attrs)
    return [x for x, arg in zip(instruction.inputs, args, strict=True) if arg.name in names]


def can_lower(instruction: Instruction, known: Container[Value]) -> bool:
    """`known` are the values that follow from shapes."""
    if instruction.builtin is None or (lowering := instruction.builtin.lowering) is None:
        return False
    on_host = host_inputs(instruction)
    data = [x for x in instruction.inputs if x not in on_host] + instruction.outputs
    return (
        all(x.constant is not None or x in known for x in on_host)
        and all(map(is_fusable, data))
        and (lowering.uses is None or all(x.tensor.dtype.kind == "f" for x in data))
    )


def make_layer(
    head: Instruction,
    candidates: Container[Instruction],
    readers: Readers,
    exported: Container[Value],
) -> Layer | None:
    """None if its lowering cannot give all that is needed of it. A head may be a finish itself."""
    assert head.builtin is not None
    assert head.builtin.lowering is not None
    lowering = head.builtin.lowering
    if lowering.rule is None:
        return Layer([head], head.inputs, head.outputs, Finish())

    def gives_only_its_first(instruction: Instruction) -> bool:
        return not any(x in exported or readers.get(x) for x in instruction.outputs[1:])

    finish = Finish() if head.builtin.finish is None else _joined(Finish(), head, head.inputs[0])
    if finish is None or not gives_only_its_first(head):
        return None
    layer = Layer([head], head.inputs, head.outputs[:1], finish)
    while lowering.finishes and (result := layer.outputs[0]) not in exported:
        if len(users := readers.get(result, ())) != 1:
            break
        (user,) = users
        if user not in candidates or user.after or not gives_only_its_first(user):
            break
        if not (finish := _joined(layer.finish, user, result)):
            break
        layer = Layer([*layer.instructions, user], head.inputs, user.outputs[:1], finish)
    return layer


@np.errstate(all="ignore")
def _joined(first: Finish, user: Instruction, result: Value) -> Finish | None:
    """Return a finish that applies `first` and then `user`, or None if there is none."""
    kernel, constants = user.builtin, [x.constant for x in user.inputs]
    if kernel is None or kernel.finish is None or user.variables() != [result]:
        return None
    then = kernel.finish(user.node._attrs, *constants)
    if then is None or first.low > -math.inf or first.high < math.inf:
        return None
    operations = first.operations + then.operations
    operands = [operand for _, operand in operations]
    if len(operations) > _LONGEST_FINISH or any(np.ndim(x) > 1 for x in operands):
        return None
    if len(set(map(np.size, operands)) - {1}) > 1:
        return None
    if then.low == 0 and _may_give_negative_zero(first):
        operations += (("+", 0.0),)  # Clipping would keep -0.0, where the plain kernels give 0.0.
    return then._replace(operations=operations)


def _may_give_negative_zero(finish: Finish) -> bool:
    """A sum is -0.0 only if both its terms are."""
    if not finish.operations:
        return True
    operator, operand = finish.operations[-1]
    return operator == "*" or bool((np.signbit(operand) & (operand == 0)).any())
