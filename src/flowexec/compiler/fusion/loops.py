"""Group the elementwise nodes of a region, and the row reductions among them, into fused loops.

A node joins a loop only if everything in the region that depends on it is in that loop. A loop can
therefore run in the place of its last node, and loops never form a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flowexec.compiler.backend import Form
from flowexec.compiler.fusion.pieces import FusedLoop
from flowexec.compiler.ir import Instruction, Value
from flowexec.compiler.spec import Formula, LoopSpec, Operation
from flowexec.core.ops.emitter import Reduction, RowFusion
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape

# LLVM's time grows faster than a loop's length, and all of a loop's inputs are alive at once.
_MAX_OPERATIONS = 60
_MAX_ARRAYS = 8
# An op counts as this many more operations for each use of one of these primitives.
_LONG_PRIMITIVES = {"power": 19, "sin": 6, "cos": 6, "polynomial": 4, "log": 3, "fmod": 3}


class _RecordedRule(NamedTuple):
    """An op's `RowFusion`, with each of its rules recorded as a `Formula`."""

    steps: list[tuple[Formula | Reduction, tuple[int, ...]]]
    keeps_axis: bool
    length: int  # the time to compile it, in simple operations
    has_parameters: bool


class _Member(NamedTuple):
    """An instruction that can be in a loop. The first operands of `recorded` are its `reads`."""

    instruction: Instruction
    reads: list[Value]
    recorded: _RecordedRule
    loop_shape: Shape  # the shape that it would loop over by itself
    reduces: bool
    is_per_row: bool  # its result has one element for each row of a reduction
    row_lengths: frozenset[Hashable]  # of what it reads, as `_row_length` names them


@dataclass(eq=False)
class _LoopBuilder:
    """A fused loop that is being built, from its last instruction towards its first."""

    members: list[_Member] = field(default_factory=list)
    arrays: set[Value] = field(default_factory=set)
    length: int = 0
    # This is None while every member works only on the results of row reductions.
    loop_shape: Shape | None = None
    row_lengths: set[Hashable] = field(default_factory=set)  # These must broadcast together.

    def take(self, member: _Member) -> bool:
        """Add the member if it fits, and return whether it did. An empty loop takes any member."""
        read = {value for value in member.reads if not is_scalar(value)}
        arrays = self.arrays.difference(member.instruction.outputs) | read
        length = self.length + member.recorded.length
        if self.members and (
            length > _MAX_OPERATIONS or len(arrays) > _MAX_ARRAYS or not self._is_compatible(member)
        ):
            return False
        self.members.append(member)
        self.arrays, self.length = arrays, length
        self.row_lengths |= member.row_lengths
        if self.loop_shape is None and (member.reduces or not member.is_per_row):
            self.loop_shape = member.loop_shape
        return True

    def _is_compatible(self, member: _Member) -> bool:
        """Return whether the member's device and shape allow it to share this loop."""
        if member.instruction.kernel.device != self.members[0].instruction.kernel.device:
            return False
        # Its readers would broadcast the result along the wrong axes.
        if not member.recorded.keeps_axis:
            return False
        if self.loop_shape is None:
            if member.reduces:  # With another input, the loop's result would fill whole rows.
                return self.arrays == set(member.instruction.outputs)
            return member.is_per_row
        if member.reduces:
            # In `x / sum(y)`, the rows of `x` and `y` may differ in length, so need two loops.
            if member.is_per_row and self.row_lengths.isdisjoint(member.row_lengths):
                return False
            return not (
                _is_broadcast(member.loop_shape, self.loop_shape)
                or _narrower(self.loop_shape, member.loop_shape)
            )
        if member.is_per_row:
            return not _is_broadcast(member.loop_shape[:-1], self.loop_shape[:-1])
        return not _is_broadcast(member.loop_shape, self.loop_shape)


class LoopFinder:
    """A finder of the loops of one plan, which records each distinct fusion rule only once."""

    def __init__(self) -> None:
        self._recorded_rules: dict[Hashable, _RecordedRule | None] = {}

    def find(
        self,
        region: Sequence[Instruction],
        supports: Callable[[Instruction, Form], bool],
        exported: Container[Value],
    ) -> list[FusedLoop]:
        """Return the loops. `exported` holds the values that are needed outside the region."""
        members: dict[Instruction, _Member] = {}
        per_row: set[Value] = set()
        inherited: dict[Value, Hashable] = {}  # the row lengths that results have from operands
        for instruction in region:
            if member := self._member(instruction, supports, per_row, inherited):
                members[instruction] = member
                if member.is_per_row:
                    per_row.update(instruction.outputs)
                elif member.recorded.keeps_axis and len(member.row_lengths) == 1:
                    [inherited[instruction.outputs[0]]] = member.row_lengths
        builders: list[_LoopBuilder] = []
        dependents: defaultdict[Instruction, set[_LoopBuilder | None]] = defaultdict(set)
        for x in reversed(region):
            owner = None
            if member := members.get(x):
                owner = next(iter(dependents[x])) if len(dependents[x]) == 1 else None
                if owner is None or not owner.take(member):
                    builders.append(owner := _LoopBuilder())
                    owner.take(member)
            for value in x.inputs:
                if value.producer is not None:
                    dependents[value.producer].add(owner)
            for other in x.after:
                dependents[other].add(None)
        return [
            _fused_loop(each.members[::-1], each.length, exported) for each in reversed(builders)
        ]

    def _member(
        self,
        instruction: Instruction,
        supports: Callable[[Instruction, Form], bool],
        per_row: Container[Value],
        inherited: Mapping[Value, Hashable],
    ) -> _Member | None:
        """Describe the instruction as a member of a loop, or return None if it cannot be one."""
        kernel, reads = instruction.builtin, instruction.inputs
        if kernel is None or len(reads) > _MAX_ARRAYS:
            return None
        recorded, reduces = None, kernel.row_fusion is not None
        if kernel.fusion is not None and supports(instruction, Form.ELEMENTWISE):
            if (key := instruction.signature()) not in self._recorded_rules:
                rule, operands = kernel.fusion(instruction.attrs), tuple(range(len(reads)))
                self._recorded_rules[key] = _recorded(
                    RowFusion([(rule, operands)]) if rule else None
                )
            recorded = self._recorded_rules[key]
        elif kernel.row_fusion is not None and supports(instruction, Form.ROWS):
            facts = [Facts(x.dtype, x.shape, x.constant) for x in reads]
            recorded, reads = _recorded(kernel.row_fusion(instruction.attrs, facts)), reads[:1]
        if recorded is None:
            return None
        if reduces:
            is_per_row = recorded.keeps_axis and isinstance(recorded.steps[-1][0], str)
        else:
            arrays = [value for value in reads if not is_scalar(value)]
            is_per_row = bool(arrays) and all(value in per_row for value in arrays)
        loop_shape = (reads if reduces else instruction.outputs)[0].shape
        lengths = {_row_length(x, inherited) for x in reads if x not in per_row} - {1}
        return _Member(
            instruction, reads, recorded, loop_shape, reduces, is_per_row, frozenset(lengths)
        )


def _row_length(value: Value, inherited: Mapping[Value, Hashable]) -> Hashable:
    """Return a key that two values share only if their last axes have the same size."""
    dims = value.shape.dims
    size = None if dims is None else (1, *dims)[-1]
    return inherited.get(value, value) if size is None else size


def _recorded(fusion: RowFusion | None) -> _RecordedRule | None:
    if fusion is None:
        return None
    steps: list[tuple[Formula | Reduction, tuple[int, ...]]] = [
        (rule if isinstance(rule, str) else Formula(rule, len(operands)), operands)
        for rule, operands in fusion.steps
    ]
    formulas = [rule for rule, _ in steps if isinstance(rule, Formula)]
    used = [name for formula in formulas for name, _ in formula.primitives]
    length = len(steps) + sum(_LONG_PRIMITIVES.get(primitive, 0) for primitive in used)
    return _RecordedRule(steps, fusion.keeps_axis, length, any(x.parameters for x in formulas))


def is_scalar(value: Value) -> bool:
    """Return whether a loop takes the value as a number rather than as an array."""
    return value.constant is not None and value.constant.ndim == 0


def _is_broadcast(part: Shape, whole: Shape) -> bool:
    """Return whether computing `part` inside a loop over `whole` would repeat work."""
    if part.dims is None or whole.dims is None:
        return part.dims is not None
    return part.rank != whole.rank or any(a == 1 != b for a, b in zip(part, whole, strict=True))


def _narrower(a: Shape, b: Shape) -> bool:
    """Return whether `b` has a known rank, and `a` would be broadcast in a loop over it."""
    return b.dims is not None and _is_broadcast(a, b)


def _parameters(member: _Member) -> list[Array]:
    """Return the scalars that a member's formulas take, such as the values of its attrs."""
    formulas = [rule for rule, _ in member.recorded.steps if isinstance(rule, Formula)]
    return [x for formula in formulas for x in formula.scalars([y.dtype for y in member.reads])]


def _fused_loop(members: list[_Member], length: int, exported: Container[Value]) -> FusedLoop:
    """Number the values of the members, and return the loop with its spec."""
    made = [member.instruction.outputs[0] for member in members]
    read = dict.fromkeys(x for member in members for x in member.reads if x not in made)
    inputs = [value for value in read if not is_scalar(value)]
    constants = [value for value in read if is_scalar(value)]
    scalars = [value.constant for value in constants if value.constant is not None]
    next_parameter = len(inputs) + len(scalars)
    scalars += [
        x for member in members if member.recorded.has_parameters for x in _parameters(member)
    ]
    position = {value: index for index, value in enumerate(inputs + constants)}
    operations: list[Operation] = []
    for member, result in zip(members, made, strict=True):
        local = [position[x] for x in member.reads]
        for number, (rule, places) in enumerate(member.recorded.steps, 1):
            count = len(rule.parameters) if isinstance(rule, Formula) else 0
            operands = *[local[i] for i in places], *range(next_parameter, next_parameter + count)
            next_parameter += count
            local.append(len(inputs) + len(scalars) + len(operations))
            is_last = number == len(member.recorded.steps)
            operations.append(Operation(rule, operands, result.dtype if is_last else None))
        position[result] = local[-1]
    outputs = [value for value in made[:-1] if value in exported] + made[-1:]
    spec = LoopSpec(
        inputs=tuple(value.dtype for value in inputs),
        scalars=tuple(array.dtype for array in scalars),
        operations=tuple(operations),
        outputs=tuple((position[value], value.dtype) for value in outputs),
        length=length,
    )
    return FusedLoop([member.instruction for member in members], inputs, scalars, outputs, spec)
