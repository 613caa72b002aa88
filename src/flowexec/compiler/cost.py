"""How much work built-in nodes are, in elementwise operations, judged from shapes alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from flowexec.compiler.nesting import Nested
from flowexec.compiler.program import Instruction, Value
from flowexec.core import dims as d
from flowexec.core.errors import OpError
from flowexec.core.facts import Facts
from flowexec.core.shapes import Shape

# Several times the 100 µs that a round trip to a worker thread costs.
WORTH_A_THREAD = 2**20
# Enough to repay compiling a loop in a few dozen steps. It is above WORTH_A_THREAD so that a
# step compiles on a worker, never on an event loop.
WORTH_COMPILING = 2**21


class Guesses:
    """Sizes for the names that remain once real shapes are known: those that depend on data.

    The output that first has such a name is taken to be as large as its node's largest input.
    """

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}

    def learn(self, outputs: Sequence[Facts], input_sizes: Sequence[int]) -> None:
        largest = max(input_sizes, default=1)
        for output in outputs:
            if new := output.shape.names - self._sizes.keys():
                rest = math.prod(size or 1 for size in self.shape(output).as_list())
                self._sizes.update(dict.fromkeys(new, -(-largest // rest)))

    def shape(self, facts: Facts) -> Shape:
        if not facts.shape.names:
            return facts.shape
        dims = [d.substitute(dim, self._sizes) for dim in facts.shape]
        return Shape([max(dim, 0) if isinstance(dim, int) else dim for dim in dims])


def instruction_cost(
    instruction: Instruction, inputs: Sequence[Shape], output: Shape
) -> int | None:
    """None if the shapes do not say."""
    kernel = instruction.builtin
    assert kernel is not None
    if kernel.is_view and kernel.cost is None:
        return 0
    shapes = [*inputs, output]
    if not all(shape.is_static for shape in shapes):
        return None
    sizes = [tuple(size or 0 for size in shape.as_list()) for shape in shapes]
    return kernel.cost(sizes[:-1], sizes[-1]) if kernel.cost else max(map(math.prod, sizes))


def static_cost(instruction: Instruction) -> int | None:
    inputs = [x.tensor.shape for x in instruction.inputs]
    return instruction_cost(instruction, inputs, instruction.outputs[0].tensor.shape)


def _holds_much(nested: Nested, inputs: Sequence[Facts]) -> bool:
    return nested.kernel.repeats or any(
        is_worth_a_thread(
            region.instructions,
            {
                region.inputs[parameter]: inputs[i].shape
                for parameter, i in nested.passed_on.items()
            },
        )
        for region in nested.regions.values()
    )


def is_worth_a_thread(instructions: Sequence[Instruction], shapes: Mapping[Value, Shape]) -> bool:
    facts = {value: Facts(value.tensor.dtype, shape) for value, shape in shapes.items()}
    return costs_at_least(WORTH_A_THREAD, instructions, facts)


def costs_at_least(
    work: int, instructions: Sequence[Instruction], given: Mapping[Value, Facts]
) -> bool:
    """Runs inference again from the real inputs, so that a broadcast is seen coming."""
    known = dict(given)
    bounds: dict[Value, int] = {}  # the most elements that a value of unknown shape can have
    guesses = Guesses()

    def most_elements(value: Value, facts: Facts) -> int:
        size = bounds.get(value) or guesses.shape(facts).size
        return size if isinstance(size, int) and size else 1

    total = 0
    for instruction in instructions:
        node = instruction.node
        inputs = [
            known[x] if x.constant is None else Facts.of(x.constant) for x in instruction.inputs
        ]
        if instruction.nested and _holds_much(instruction.nested, inputs):
            return True
        try:
            outputs = node._def.infer(node.name, inputs, node._attrs).outputs
        except OpError:
            return False  # The node will fail, so little runs.
        if not outputs:
            continue
        known.update(zip(instruction.outputs, outputs, strict=True))
        input_sizes = list(map(most_elements, instruction.inputs, inputs))
        guesses.learn(outputs, input_sizes)
        cost = instruction_cost(
            instruction, [*map(guesses.shape, inputs)], guesses.shape(outputs[0])
        )
        if cost is None:  # A shape that is itself data: suppose the worst, an outer product.
            cost = math.prod(input_sizes)
        for result, facts in zip(instruction.outputs, outputs, strict=True):
            if not guesses.shape(facts).is_static:
                # What costs nothing is a view, and no larger than its inputs.
                bounds[result] = cost or max(input_sizes)
        total += cost
        if total >= work:
            return True
    return False
