"""The driver of all rewrites, and the rules that remove instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable
from typing import TypeAlias

import numpy as np

from flowexec.compiler.cost import Guesses, instruction_cost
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

# Calls a user's kernel outside any run; gives None if that cannot be done inline.
Evaluate: TypeAlias = Callable[[Instruction, list[Array]], list[Array] | None]
# Gives the values that replace an instruction's outputs, or None if it does not apply.
Rule: TypeAlias = Callable[[Instruction, Emit], list[Value] | None]


def simplify(program: Program, evaluate: Evaluate, expands_on: Collection[str]) -> None:
    """Rewrite `program`. The rules of `expanding` apply only on the devices `expands_on`."""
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
    """A user's kernel for a built-in op has made no such promise."""
    op = instruction.node._def
    return op.pure and (op.module is not None or instruction.builtin is not None)


def _forward_identity(instruction: Instruction, emit: Emit) -> list[Value] | None:
    """Identity(x) -> x, and so for a default that is not fed and has no shape left to check"""
    node = instruction.node
    if node.op == "PlaceholderWithDefault":
        plain = node.inputs[0].shape.is_static and not node.outputs[0].shape.names
    else:
        plain = node.op in ("Identity", "PreventGradient", "Snapshot", "StopGradient")
    return instruction.inputs if plain and not instruction.after else None


class _MergeEqual:
    """f(x), f(x) -> f(x)"""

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
    array = value.constant
    small = array is not None and array.nbytes <= _MAX_COMPARED_BYTES and not array.dtype.hasobject
    return fingerprint(array) if small else value


class _FoldConstants:
    """f(constant) -> constant"""

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._room = _MAX_FOLDED_BYTES_PER_PLAN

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
        node, kernel = instruction.node, instruction.builtin
        if kernel is None and instruction.kernel.device != CPU:
            return None
        # A user's kernel ties a name to its size in each step, so must run there.
        if kernel is None and any(tensor.shape.names for tensor in node.outputs):
            return None
        facts = list(map(Facts.of, inputs))
        outputs = node._def.infer(node.name, facts, node._attrs).outputs
        guesses = Guesses()
        guesses.learn(outputs, [x.size for x in inputs])
        sizes = [(guesses.shape(x).size, x.dtype.itemsize) for x in outputs]
        nbytes = sum(size * itemsize for size, itemsize in sizes if isinstance(size, int))
        if kernel is None:
            return self._call_users_kernel(instruction, inputs) if self._fits(nbytes) else None
        cost = instruction_cost(instruction, [x.shape for x in facts], guesses.shape(outputs[0]))
        if kernel.needs_sizes or cost is None or cost > _MAX_FOLDED_COST:
            return None
        if not kernel.is_view:
            if not self._fits(nbytes):
                return None
            self._room -= nbytes
        result = QUIET.copy().run(instruction.bind(on_host=True), *inputs)
        return [read_only(np.asarray(x)) for x in (result if kernel.gives_several else [result])]

    def _call_users_kernel(
        self, instruction: Instruction, inputs: list[Array]
    ) -> list[Array] | None:
        arrays = self._evaluate(instruction, inputs)
        if arrays is None or not self._fits(nbytes := sum(x.nbytes for x in arrays)):
            return None
        self._room -= nbytes
        return [constant_array(x) for x in arrays]

    def _fits(self, nbytes: int) -> bool:
        return nbytes <= min(_MAX_FOLDED_BYTES, self._room)
