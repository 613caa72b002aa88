"""Grouping the elementwise nodes of a region into loops, with the reductions of rows among them.

A node joins a group only if all that depends on it in the region is in that group. A group can
therefore run in the place of its last node, and groups never form a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flowexec.compiler.backend import Form
from flowexec.compiler.fusion.pieces import Group
from flowexec.compiler.ir import Instruction, Value
from flowexec.compiler.spec import Formula, LoopSpec, Operation
from flowexec.core.ops.emitter import Reduction, RowFusion
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape

# LLVM's time grows faster than a loop's length, and all of a loop's inputs are alive at once.
_MAX_OPERATIONS = 60
_MAX_ARRAYS = 8
# Towards that length, an op that uses one of these counts as that many more.
_LONG_PRIMITIVES = {"power": 19, "sin": 6, "cos": 6, "polynomial": 4, "log": 3, "fmod": 3}


class _Form(NamedTuple):
    """An op's `RowFusion`, with each rule recorded."""

    steps: list[tuple[Formula | Reduction, tuple[int, ...]]]
    keeps_axis: bool
    length: int  # how many plain operations take as long to compile
    has_parameters: bool


class _Member(NamedTuple):
    """An instruction that can be in a loop. The first operands of `form` are what it `reads`."""

    instruction: Instruction
    reads: list[Value]
    form: _Form
    walks: Shape  # the shape of the loop that it would have to itself
    reduces: bool
    is_per_row: bool  # its result has one element for each row of a reduction
    row_lengths: frozenset[Hashable]  # of what it reads, as `_row_length` names them


@dataclass(eq=False)
class _Growing:
    """A group on its way from its last instruction to its first."""

    members: list[_Member] = field(default_factory=list)
    arrays: set[Value] = field(default_factory=set)
    length: int = 0
    walks: Shape | None = None  # None while all its members work on whole rows' results
    row_lengths: set[Hashable] = field(default_factory=set)  # that must broadcast together

    def take(self, member: _Member) -> bool:
        read = {value for value in member.reads if not is_scalar(value)}
        arrays = self.arrays.difference(member.instruction.outputs) | read
        length = self.length + member.form.length
        if self.members and (
            length > _MAX_OPERATIONS or len(arrays) > _MAX_ARRAYS or not self._suits(member)
        ):
            return False
        self.members.append(member)
        self.arrays, self.length = arrays, length
        self.row_lengths |= member.row_lengths
        if self.walks is None and (member.reduces or not member.is_per_row):
            self.walks = member.walks
        return True

    def _suits(self, member: _Member) -> bool:
        if member.instruction.kernel.device != self.members[0].instruction.kernel.device:
            return False
        if not member.form.keeps_axis:  # What reads it would line it up with the wrong axes.
            return False
        if self.walks is None:
            if member.reduces:  # With another input, the group's result would fill whole rows.
                return self.arrays == set(member.instruction.outputs)
            return member.is_per_row
        if member.reduces:
            # In `x / sum(y)`, the rows of `y` may have any length, so one loop cannot walk both.
            if member.is_per_row and self.row_lengths.isdisjoint(member.row_lengths):
                return False
            return not (
                _is_broadcast(member.walks, self.walks) or _narrower(self.walks, member.walks)
            )
        if member.is_per_row:
            return not _is_broadcast(member.walks[:-1], self.walks[:-1])
        return not _is_broadcast(member.walks, self.walks)


class LoopFinder:
    """Finds the loops of one plan, and records the rule of each kind of instruction once."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, _Form | None] = {}

    def find(
        self,
        region: Sequence[Instruction],
        supports: Callable[[Instruction, Form], bool],
        exported: Container[Value],
    ) -> list[Group]:
        """Return the groups. `exported` holds the values that are needed outside the region."""
        members: dict[Instruction, _Member] = {}
        per_row: set[Value] = set()
        inherited: dict[Value, Hashable] = {}  # the row lengths that results have from operands
        for instruction in region:
            if member := self._member(instruction, supports, per_row, inherited):
                members[instruction] = member
                if member.is_per_row:
                    per_row.update(instruction.outputs)
                elif member.form.keeps_axis and len(member.row_lengths) == 1:
                    [inherited[instruction.outputs[0]]] = member.row_lengths
        growing: list[_Growing] = []
        dependents: defaultdict[Instruction, set[_Growing | None]] = defaultdict(set)
        for x in reversed(region):
            owner = None
            if member := members.get(x):
                owner = next(iter(dependents[x])) if len(dependents[x]) == 1 else None
                if owner is None or not owner.take(member):
                    growing.append(owner := _Growing())
                    owner.take(member)
            for value in x.inputs:
                if value.producer is not None:
                    dependents[value.producer].add(owner)
            for other in x.after:
                dependents[other].add(None)
        return [_group(each.members[::-1], each.length, exported) for each in reversed(growing)]

    def _member(
        self,
        instruction: Instruction,
        supports: Callable[[Instruction, Form], bool],
        per_row: Container[Value],
        inherited: Mapping[Value, Hashable],
    ) -> _Member | None:
        kernel, reads = instruction.builtin, instruction.inputs
        if kernel is None or len(reads) > _MAX_ARRAYS:
            return None
        form, reduces = None, kernel.row_fusion is not None
        if kernel.fusion is not None and supports(instruction, Form.ELEMENTWISE):
            if (key := instruction.signature()) not in self._forms:
                rule, operands = kernel.fusion(instruction.attrs), tuple(range(len(reads)))
                self._forms[key] = _recorded(RowFusion([(rule, operands)]) if rule else None)
            form = self._forms[key]
        elif kernel.row_fusion is not None and supports(instruction, Form.ROWS):
            facts = [Facts(x.dtype, x.shape, x.constant) for x in reads]
            form, reads = _recorded(kernel.row_fusion(instruction.attrs, facts)), reads[:1]
        if form is None:
            return None
        if reduces:
            is_per_row = form.keeps_axis and isinstance(form.steps[-1][0], str)
        else:
            arrays = [value for value in reads if not is_scalar(value)]
            is_per_row = bool(arrays) and all(value in per_row for value in arrays)
        walks = (reads if reduces else instruction.outputs)[0].shape
        lengths = {_row_length(x, inherited) for x in reads if x not in per_row} - {1}
        return _Member(instruction, reads, form, walks, reduces, is_per_row, frozenset(lengths))


def _row_length(value: Value, inherited: Mapping[Value, Hashable]) -> Hashable:
    """Return a key that two values share only if their last axes have the same size."""
    dims = value.shape.dims
    size = None if dims is None else (1, *dims)[-1]
    return inherited.get(value, value) if size is None else size


def _recorded(fusion: RowFusion | None) -> _Form | None:
    if fusion is None:
        return None
    steps: list[tuple[Formula | Reduction, tuple[int, ...]]] = [
        (rule if isinstance(rule, str) else Formula(rule, len(operands)), operands)
        for rule, operands in fusion.steps
    ]
    formulas = [rule for rule, _ in steps if isinstance(rule, Formula)]
    used = [name for formula in formulas for name, _ in formula.primitives]
    length = len(steps) + sum(_LONG_PRIMITIVES.get(primitive, 0) for primitive in used)
    return _Form(steps, fusion.keeps_axis, length, any(x.parameters for x in formulas))


def is_scalar(value: Value) -> bool:
    """Return whether a loop takes it as a number rather than as an array."""
    return value.constant is not None and value.constant.ndim == 0


def _is_broadcast(part: Shape, whole: Shape) -> bool:
    """Whether computing `part` inside the loop over `whole` would repeat its work."""
    if part.dims is None or whole.dims is None:
        return part.dims is not None
    return part.rank != whole.rank or any(a == 1 != b for a, b in zip(part, whole, strict=True))


def _narrower(a: Shape, b: Shape) -> bool:
    return b.dims is not None and _is_broadcast(a, b)


def _parameters(member: _Member) -> list[Array]:
    formulas = [rule for rule, _ in member.form.steps if isinstance(rule, Formula)]
    return [x for formula in formulas for x in formula.scalars([y.dtype for y in member.reads])]


def _group(members: list[_Member], length: int, exported: Container[Value]) -> Group:
    made = [member.instruction.outputs[0] for member in members]
    read = dict.fromkeys(x for member in members for x in member.reads if x not in made)
    inputs = [value for value in read if not is_scalar(value)]
    constants = [value for value in read if is_scalar(value)]
    scalars = [value.constant for value in constants if value.constant is not None]
    next_parameter = len(inputs) + len(scalars)
    scalars += [x for member in members if member.form.has_parameters for x in _parameters(member)]
    position = {value: index for index, value in enumerate(inputs + constants)}
    operations: list[Operation] = []
    for member, result in zip(members, made, strict=True):
        local = [position[x] for x in member.reads]
        for number, (rule, places) in enumerate(member.form.steps, 1):
            count = len(rule.parameters) if isinstance(rule, Formula) else 0
            operands = *[local[i] for i in places], *range(next_parameter, next_parameter + count)
            next_parameter += count
            local.append(len(inputs) + len(scalars) + len(operations))
            is_last = number == len(member.form.steps)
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
    return Group([member.instruction for member in members], inputs, scalars, outputs, spec)
