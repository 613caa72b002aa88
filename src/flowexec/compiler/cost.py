"""How much work built-in nodes are, in elementwise operations, judged from shapes alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from flowexec.compiler.program import Instruction, Value
from flowexec.core.errors import OpError
from flowexec.core.inference import Facts
from flowexec.core.shapes import Shape

# Several times the 100 µs that a round trip to a worker thread costs.
WORTH_A_THREAD = 2**20
# Enough to repay compiling a loop in a few dozen steps. It is above WORTH_A_THREAD so that a
# step compiles on a worker, never on an event loop.
WORTH_COMPILING = 2**21


def instruction_cost(
    instruction: Instruction, inputs: Sequence[Facts], output: Facts
) -> int | None:
    """None if the shapes do not say."""
    kernel = instruction.builtin
    assert kernel is not None
    if kernel.is_view and kernel.cost is None:
        return 0
    shapes = [facts.shape for facts in (*inputs, output)]
    if not all(shape.is_static for shape in shapes):
        return None
    sizes = [tuple(size or 0 for size in shape.as_list()) for shape in shapes]
    return kernel.cost(sizes[:-1], sizes[-1]) if kernel.cost else max(map(math.prod, sizes))


def is_worth_a_thread(
    instructions: Sequence[Instruction], shapes: Mapping[Value, tuple[int, ...]]
) -> bool:
    """Runs inference again from the real input `shapes`, so that a broadcast is seen coming."""
    known = {value: Facts(value.tensor.dtype, Shape(shape)) for value, shape in shapes.items()}
    bounds: dict[Value, int] = {}  # the most elements that a value of unknown shape can have

    def most_elements(value: Value, facts: Facts) -> int:
        size = bounds.get(value) or facts.shape.size
        return size if isinstance(size, int) and size else 1

    total = 0
    for instruction in instructions:
        node = instruction.node
        inputs = [
            known[x] if x.constant is None else Facts.of(x.constant) for x in instruction.inputs
        ]
        try:
            outputs = node._def.infer(node.name, inputs, node._attrs).outputs
        except OpError:
            return False  # The node will fail, so little runs.
        if not outputs:
            continue
        known.update(zip(instruction.outputs, outputs, strict=True))
        cost = instruction_cost(instruction, inputs, outputs[0])
        if cost is None:  # A shape that is itself data: suppose the worst, an outer product.
            cost = math.prod(map(most_elements, instruction.inputs, inputs))
        for result, facts in zip(instruction.outputs, outputs, strict=True):
            if not facts.shape.is_static:
                # What costs nothing is a view, and no larger than its inputs.
                bounds[result] = cost or max(map(most_elements, instruction.inputs, inputs))
        total += cost
        if total >= WORTH_A_THREAD:
            return True
    return False
