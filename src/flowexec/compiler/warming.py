"""Specialising a plan's native code for given sizes, from shapes alone and without a step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from flowexec.compiler.codegen import Routine
from flowexec.compiler.native.specialising import MAX_KNOWN
from flowexec.compiler.plan import Plan
from flowexec.compiler.program import Instruction, Value
from flowexec.core import dims as d
from flowexec.core.arrays import QUIET
from flowexec.core.dtypes import Array
from flowexec.core.facts import Facts
from flowexec.core.shapes import Shape
from flowexec.core.templates import template
from flowexec.devices import CPU
from flowexec.graph.tensor import Tensor


def specialise_ahead(plan: Plan, feeds: Mapping[Tensor, Facts], sizes: Mapping[str, int]) -> None:
    """Specialise each segment whose inputs' shapes follow from `feeds` and the named `sizes`.

    The others depend on data, and are left to the step that meets them.
    """
    known = _Known(feeds, sizes)
    for instruction in plan.instructions:
        inputs = list(map(known.facts, instruction.inputs))
        if instruction.nested is not None:
            for attr, inner in instruction.nested.plans.items():
                specialise_ahead(inner, _parameters(instruction, attr, inputs), sizes)
        known.infer(instruction, inputs)
    for unit in plan.units:
        if unit.region is not None:
            _warm(unit.region.routine, known)


class _Known:
    """What is known of a plan's values at these sizes."""

    def __init__(self, feeds: Mapping[Tensor, Facts], sizes: Mapping[str, int]) -> None:
        self._feeds, self._sizes = feeds, sizes
        self._made: dict[Value, Facts] = {}

    def facts(self, value: Value) -> Facts:
        if value.constant is not None and value.device == CPU:
            return Facts.of(value.constant)
        tensor = value.tensor
        facts = self._made.get(value) or self._feeds.get(tensor)
        facts = facts or Facts(dtype=tensor.dtype, shape=tensor.shape)
        if facts.shape.names:
            dims = [d.substitute(dim, self._sizes) for dim in facts.shape]
            facts = facts._replace(shape=Shape([x if _is_size(x) else None for x in dims]))
        return facts

    def infer(self, instruction: Instruction, inputs: Sequence[Facts]) -> None:
        node = instruction.node
        try:
            outputs = node._def.infer(node.name, inputs, node._attrs).outputs
            if _only_counts(instruction, inputs, outputs):
                arrays = QUIET.copy().run(
                    instruction.bind(on_host=True), *[x.known_value for x in inputs]
                )
                several = arrays if node._def.gives_several else [arrays]
                outputs = [Facts.of(np.asarray(x)) for x in several]
        except Exception:
            return  # The step that needs the node will say what is wrong.
        self._made.update(zip(instruction.outputs, outputs, strict=False))


def _is_size(dim: d.Dim) -> bool:
    return not isinstance(dim, int) or dim >= 0


def _only_counts(
    instruction: Instruction, inputs: Sequence[Facts], outputs: Sequence[Facts]
) -> bool:
    """Return whether it is built-in arithmetic on known sizes, which a segment may be pinned to."""
    kernel = instruction.builtin
    if kernel is None or kernel.needs_sizes or instruction.nested or not instruction.node._def.pure:
        return False
    return all(x.known_value is not None for x in inputs) and all(
        x.dtype.kind in "biu" and x.shape.is_static and math.prod(_dims(x)) <= MAX_KNOWN
        for x in outputs
    )


def _dims(facts: Facts) -> list[int]:
    return [size or 0 for size in facts.shape.as_list()]


def _parameters(holder: Instruction, attr: str, inputs: Sequence[Facts]) -> dict[Tensor, Facts]:
    """Return what the first run of a subgraph is given."""
    node, parameters = holder.node, holder.node._attrs[attr].inputs
    mapped = len(node._attrs["Trows"]) if node.op == "MapRows" else 0
    given = inputs[len(inputs) - len(parameters) :]
    return {
        parameter: Facts(dtype=facts.dtype, shape=facts.shape[1:]) if index < mapped else facts
        for index, (parameter, facts) in enumerate(zip(parameters, given, strict=True))
    }


def _warm(routine: Routine, known: _Known) -> None:
    for segment, call in routine.native_calls():
        inputs = [_stand_in(known.facts(x), x in segment.pinned) for x in segment.inputs]
        arrays = [x for x in inputs if x is not None]
        if len(arrays) == len(inputs) and isinstance(parts := call.warm_up(arrays), Routine):
            _warm(parts, known)


def _stand_in(facts: Facts, is_pinned: bool) -> Array | None:
    if not facts.shape.is_static:
        return None
    if is_pinned and math.prod(_dims(facts)) <= MAX_KNOWN:
        return facts.known_value
    try:
        return template(_dims(facts), facts.dtype)
    except ValueError:  # No array can be that large.
        return None
