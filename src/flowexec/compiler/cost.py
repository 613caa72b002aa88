"""Estimate the work of built-in nodes before they run, in elementwise operations."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from flowexec.compiler.ir import Instruction, Value
from flowexec.compiler.nesting import control_kernel
from flowexec.core.errors import OpError
from flowexec.core.system.memo import Memo
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import MAX_FOLLOWED, Facts
from flowexec.core.types.shapes import Shape

# This much work takes several times the 100 µs of a round trip to a worker thread.
WORTH_A_THREAD = 2**20
# With this much work in a step, compiling a few nodes pays off within a few dozen steps.
WORTH_COMPILING = 2**21


class SizeEstimates:
    """Estimates for the symbolic sizes that depend on data, and so outlast the real input shapes.

    The first output that has such a size is assumed to be as large as its node's largest input.
    """

    def __init__(self, known: Mapping[str, int] | None = None) -> None:
        self._sizes = dict(known or {})

    def add_outputs(self, outputs: Sequence[Facts], input_sizes: Sequence[int]) -> None:
        """Estimate each new symbolic size in a node's outputs from its inputs' element counts."""
        largest = max(input_sizes, default=1)
        for output in outputs:
            if new := output.shape.names - self._sizes.keys():
                rest = math.prod(size or 1 for size in self.shape(output).as_list())
                self._sizes.update(dict.fromkeys(new, -(-largest // rest)))

    def shape(self, facts: Facts) -> Shape:
        """Return the shape of `facts`, with the estimates in place of its symbolic sizes."""
        if not facts.shape.names:
            return facts.shape
        dims = [d.substitute(dim, self._sizes) for dim in facts.shape]
        return Shape([max(dim, 0) if isinstance(dim, int) else dim for dim in dims])


def instruction_cost(
    instruction: Instruction, inputs: Sequence[Shape], output: Shape
) -> int | None:
    """Return the cost of a built-in instruction, or None if a shape is not fully known."""
    kernel = instruction.builtin
    assert kernel is not None
    if kernel.is_view and kernel.cost is None:
        return 0
    shapes = [*inputs, output]
    if not all(shape.is_static for shape in shapes):
        return None
    sizes = [tuple(size or 0 for size in shape.as_list()) for shape in shapes]
    return kernel.cost(sizes[:-1], sizes[-1]) if kernel.cost else max(map(math.prod, sizes))


class CostOfInputs:
    """A test of whether `instructions` cost at least `work`, given the real arrays for `inputs`.

    It runs shape inference again on the real shapes, so it foresees the effect of a broadcast or of
    a fed size. A loop counts as one iteration. With `assumes_the_worst`, an output whose size is
    computed from data is assumed to reach `work`.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        instructions: Sequence[Instruction],
        work: int,
        assumes_the_worst: bool,
    ) -> None:
        self._inputs, self._instructions = inputs, instructions
        self._work, self._assumes_the_worst = work, assumes_the_worst
        sizing = _sizing_values(instructions)
        self._sizing = [index for index, value in enumerate(inputs) if value in sizing]
        self._verdicts: Memo[bool] = Memo()
        self._is_fixed = not self._sizing and all(x.tensor.shape.is_static for x in inputs)

    def is_reached(self, arrays: Sequence[Array]) -> bool:
        """Return whether the cost reaches `work`. The answer is cached by shapes and fed sizes."""
        key: Hashable = () if self._is_fixed else tuple([array.shape for array in arrays])
        if self._sizing:
            key = key, *[arrays[i].tobytes() for i in self._sizing if _is_readable(arrays[i])]
        if (verdict := self._verdicts.get(key)) is None:
            facts = [Facts(x.dtype, Shape(x.shape)) for x in arrays]
            for index in filter(lambda i: _is_readable(arrays[i]), self._sizing):
                facts[index] = Facts.of(arrays[index])
            given = dict(zip(self._inputs, facts, strict=True))
            verdict = self._verdicts.keep(key, self._total(self._instructions, given) >= self._work)
        return verdict

    def _total(self, instructions: Sequence[Instruction], given: Mapping[Value, Facts]) -> int:
        """Return the cost of the instructions, counting no further once it has reached `work`."""
        known, total, estimates = dict(given), 0, SizeEstimates(_named_sizes(given))
        bounds: dict[Value, int] = {}  # the most elements that a value of unknown shape can have

        def most_elements(value: Value, facts: Facts) -> int:
            size = bounds.get(value) or estimates.shape(facts).size
            return size if isinstance(size, int) and size else 1

        for x in instructions:
            inputs = [known[y] if y.constant is None else Facts.of(y.constant) for y in x.inputs]
            total += self._nested_cost(x, inputs) if x.subprograms else 0
            try:
                outputs, is_sized_by_data = _inferred(x, inputs)
            except OpError:
                break  # The node will fail, so little more runs.
            if is_sized_by_data and self._assumes_the_worst:
                return self._work
            known.update(zip(x.outputs, outputs, strict=True))
            input_sizes, cost = list(map(most_elements, x.inputs, inputs)), 0
            estimates.add_outputs(outputs, input_sizes)
            if outputs and x.builtin is not None:
                exact = instruction_cost(
                    x, [*map(estimates.shape, inputs)], estimates.shape(outputs[0])
                )
                # Where a shape depends on data, assume the cost of an outer product.
                cost = math.prod(input_sizes) if exact is None else exact
            for result, facts in zip(x.outputs, outputs, strict=True):
                if not estimates.shape(facts).is_static:
                    # An instruction that costs nothing is a view, so it is no larger than its
                    # inputs.
                    bounds[result] = cost or max(input_sizes, default=1)
            if (total := total + cost) >= self._work:
                break
        return total

    def _nested_cost(self, parent: Instruction, inputs: Sequence[Facts]) -> int:
        """Return the cost of one run of the costliest subprogram."""
        passed_on, costs = control_kernel(parent).passed_on(parent.attrs), []
        for program in parent.subprograms.values():
            given = {x: Facts(x.dtype, x.tensor.shape) for x in program.feeds}
            given |= {program.feeds[parameter]: inputs[i] for parameter, i in passed_on.items()}
            if parent.op.name == "While":
                given = {x: Facts(y.dtype, y.shape) for x, y in zip(given, inputs, strict=True)}
            costs.append(self._total(program.instructions, given))
        return max(costs)


def has_a_loop(instructions: Sequence[Instruction]) -> bool:
    """Return whether any of the instructions, at any depth, repeats a subprogram."""
    return any(x.subprograms and control_kernel(x).repeats for x in walk_instructions(instructions))


def count_open_shapes(instructions: Sequence[Instruction]) -> int:
    """Count the instructions with an output whose shape must be inferred again for new inputs."""
    return sum(
        not all(y.shape.is_static for y in x.outputs) for x in walk_instructions(instructions)
    )


def walk_instructions(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Yield each instruction, followed by all the instructions of its subprograms."""
    for instruction in instructions:
        yield instruction
        for program in instruction.subprograms.values():
            yield from walk_instructions(program.instructions)


def _inferred(instruction: Instruction, inputs: Sequence[Facts]) -> tuple[Sequence[Facts], bool]:
    """Return the facts of the outputs, and whether an output's size depends on an unknown value."""
    built = [x.tensor._facts for x in instruction.outputs]
    kernel = instruction.builtin
    if kernel is None:  # A user's shape function is not called again.
        return [Facts(x.dtype, x.shape) for x in built], False
    if instruction.op.value_fn is None and all(x.shape.is_static for x in built):
        return built, False
    outputs, asked, _ = instruction.infer(inputs)
    if kernel.is_view or instruction.subprograms or all(x.shape.is_static for x in outputs):
        return outputs, False
    values = [(inputs[index].tracked or inputs[index]).value for index in asked]
    return outputs, any(x is None or (x.dtype.hasobject and None in x.flat) for x in values)


def _sizing_values(instructions: Sequence[Instruction]) -> set[Value]:
    """Return the values whose elements shape inference may read to work out a shape."""
    found: set[Value] = set()
    for x in reversed(instructions):
        if x.subprograms:
            inner = [_sizing_values(y.instructions) for y in x.subprograms.values()]
            found.update(x.inputs if any(inner) else ())
        elif x.op is x.node._def and not all(y.shape.is_static for y in x.outputs):
            found.update(x.inputs[index] for index in x.node._asked_for_shapes)
        if x.op.value_fn and not found.isdisjoint(x.outputs) and not x.reads_only_shapes():
            found.update(x.inputs)
    return {value for value in found if value.constant is None}


def _is_readable(array: Array) -> bool:
    """Return whether inference may read the elements. Reading a GPU's array would wait for it."""
    return type(array) is np.ndarray and array.size <= MAX_FOLLOWED and not array.dtype.hasobject


def _named_sizes(given: Mapping[Value, Facts]) -> dict[str, int]:
    """Return the real size of each named dimension of the given values."""
    return {
        dim.name: size
        for value, facts in given.items()
        for dim, size in zip(value.tensor.shape.dims or (), facts.shape.dims or (), strict=False)
        if isinstance(dim, d.Symbolic) and dim.name is not None and isinstance(size, int)
    }
