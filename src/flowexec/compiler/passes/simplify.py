"""This module has the driver of the rewrite rules, and the rules that remove instructions.

The docstring of the `passes` package says how to add a rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable
from typing import TypeAlias

import numpy as np

from flowexec.compiler.cost import SizeEstimates, instruction_cost
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.compiler.passes.expanding import Emit, expand
from flowexec.core.ops.attrs import fingerprint
from flowexec.core.types.arrays import QUIET, constant_array
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.ownership import read_only
from flowexec.devices import CPU

# A plan keeps what it folds for as long as it lives, and folding happens on the caller's thread.
_MAX_FOLDED_BYTES = 4 * 2**20
_MAX_FOLDED_BYTES_PER_PLAN = 64 * 2**20
_MAX_FOLDED_COST = 2**24
# Larger constants count as equal only if they are one tensor.
_MAX_COMPARED_BYTES = 4096
# A compiled loop writes to its TensorLists in place, so those are neither folded nor merged.
_LIST_SOURCES = (
    "TensorListReserve",
    "EmptyTensorList",
    "TensorListFromTensor",
    "TensorListScatterV2",
)

# This calls a user's kernel outside any step, or returns None if the kernel cannot run inline.
Evaluate: TypeAlias = Callable[[Instruction, list[Array]], list[Array] | None]
# A rule returns the values that replace an instruction's outputs, or None if it does not apply.
Rule: TypeAlias = Callable[[Instruction, Emit], list[Value] | None]


def simplify(program: Program, evaluate: Evaluate, expands_on: Collection[str]) -> None:
    """Apply the rules to `program` in one pass, expanding ops only on the devices given."""
    rules: dict[str, Rule] = {
        "forwarded": _forward_identity,
        "merged": _MergeEqual(),
        "folded": _FoldConstants(evaluate),
    }
    if expands_on:
        rules["expanded"] = functools.partial(expand, expands_on)
    kept: list[Instruction] = []
    replaced: dict[Value, Value] = {}
    stand_ins: dict[Instruction, list[Instruction]] = {}
    for instruction in program.instructions:
        instruction.inputs = [replaced.get(value, value) for value in instruction.inputs]
        instruction.after = [new for old in instruction.after for new in stand_ins.get(old, [old])]
        for name, rule in rules.items() if _is_pure(instruction) else ():
            if values := rule(instruction, kept.append):
                values = [replaced.get(value, value) for value in values]
                replaced.update(zip(instruction.outputs, values, strict=True))
                stand_ins[instruction] = [value.producer for value in values if value.producer]
                program.rewrites.setdefault(name, []).append(instruction.node)
                break
        else:
            kept.append(instruction)
    program.instructions = kept
    program.fetches = [replaced.get(value, value) for value in program.fetches]


def _is_pure(instruction: Instruction) -> bool:
    """Return whether the instruction may be removed, merged or run early.

    A built-in op's purity does not extend to a kernel that a user has registered for it.
    """
    op = instruction.node._def
    return op.pure and (op.module is not None or instruction.builtin is not None)


def _forward_identity(instruction: Instruction, emit: Emit) -> list[Value] | None:
    """Rewrite `Identity(x)` to `x`, and likewise an unfed default with no shape left to check."""
    node = instruction.node
    if node.op == "PlaceholderWithDefault":
        plain = node.inputs[0].shape.is_static and not node.outputs[0].shape.names
    else:
        plain = node.op in ("Identity", "PreventGradient", "Snapshot", "StopGradient")
    return instruction.inputs if plain and not instruction.after else None


class _MergeEqual:
    """The rule that replaces a repeated `f(x)` by the first one."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Instruction] = {}

    def __call__(self, instruction: Instruction, emit: Emit) -> list[Value] | None:
        if instruction.op.name in _LIST_SOURCES:
            return None
        inputs = tuple(map(_identity_of, instruction.inputs))
        key = instruction.signature(), inputs, *instruction.after
        first = self._seen.setdefault(key, instruction)
        return None if first is instruction else first.outputs


def _identity_of(value: Value) -> Hashable:
    """Return a key that identifies a value. Small constants are identified by content."""
    array = value.constant
    small = array is not None and array.nbytes <= _MAX_COMPARED_BYTES and not array.dtype.hasobject
    return fingerprint(array) if small else value


class _FoldConstants:
    """The rule that replaces `f(constants)` by its result, within limits on time and memory."""

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._bytes_left = _MAX_FOLDED_BYTES_PER_PLAN

    def __call__(self, instruction: Instruction, emit: Emit) -> list[Value] | None:
        inputs = [value.constant for value in instruction.inputs if value.constant is not None]
        if len(inputs) < len(instruction.inputs) or instruction.after or not instruction.outputs:
            return None
        if instruction.op.name in _LIST_SOURCES:
            return None
        try:
            arrays = self._compute(instruction, inputs)
        except Exception:
            return None  # The node stays, to fail in the step that needs it.
        if arrays is None:
            return None
        return [
            Value(tensor, None, x)
            for tensor, x in zip(instruction.node.outputs, arrays, strict=True)
        ]

    def _compute(self, instruction: Instruction, inputs: list[Array]) -> list[Array] | None:
        """Return the instruction's results, or None if it should be left to run in each step."""
        node, kernel = instruction.node, instruction.builtin
        if kernel is None and instruction.kernel.device != CPU:
            return None
        # A user's kernel binds a symbolic size in each step, so it must run in the step.
        if kernel is None and any(tensor.shape.names for tensor in node.outputs):
            return None
        facts = list(map(Facts.of, inputs))
        outputs = node._def.infer(node.name, facts, node._attrs).outputs
        estimates = SizeEstimates()
        estimates.add_outputs(outputs, [x.size for x in inputs])
        sizes = [(estimates.shape(x).size, x.dtype.itemsize) for x in outputs]
        nbytes = sum(size * itemsize for size, itemsize in sizes if isinstance(size, int))
        if kernel is None:
            return self._call_users_kernel(instruction, inputs) if self._fits(nbytes) else None
        cost = instruction_cost(instruction, [x.shape for x in facts], estimates.shape(outputs[0]))
        if kernel.needs_sizes or cost is None or cost > _MAX_FOLDED_COST:
            return None
        if not kernel.is_view:
            if not self._fits(nbytes):
                return None
            self._bytes_left -= nbytes
        result = QUIET.copy().run(instruction.bind(on_host=True), *inputs)
        return [read_only(np.asarray(x)) for x in (result if kernel.gives_several else [result])]

    def _call_users_kernel(
        self, instruction: Instruction, inputs: list[Array]
    ) -> list[Array] | None:
        arrays = self._evaluate(instruction, inputs)
        if arrays is None or not self._fits(nbytes := sum(x.nbytes for x in arrays)):
            return None
        self._bytes_left -= nbytes
        return [constant_array(x) for x in arrays]

    def _fits(self, nbytes: int) -> bool:
        return nbytes <= min(_MAX_FOLDED_BYTES, self._bytes_left)
