"""Grouping the elementwise nodes of a region into loops, with the reductions of rows among them.

A node joins a group only if all that depends on it in the region is in that group. A group can
therefore run in the place of its last node, and groups never form a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.spec import LoopSpec, Operation
from flowexec.compiler.statements import Group
from flowexec.core.dtypes import name_of
from flowexec.core.emitter import FUSABLE_DTYPES, RowFusion
from flowexec.core.facts import Facts
from flowexec.core.shapes import Shape

# LLVM's time grows faster than a loop's length, and all of a loop's inputs are alive at once.
MAX_OPERATIONS = 60
_MAX_ARRAYS = 8
# Towards that length, an op that uses one of these counts as that many more.
_LONG_PRIMITIVES = {"power": 19, "sin": 6, "cos": 6, "polynomial": 4, "log": 3, "fmod": 3}


class _Member(NamedTuple):
    """An instruction that can be in a loop. The first operands of `form` are what it `reads`."""

    instruction: Instruction
    reads: list[Value]
    form: RowFusion
    walks: Shape  # the shape of the loop that it would have to itself
    reduces: bool
    is_per_row: bool  # its result has one element for each row of a reduction
    length: int


@dataclass(eq=False)
class _Growing:
    """A group on its way from its last instruction to its first."""

    members: list[_Member] = field(default_factory=list)
    arrays: set[Value] = field(default_factory=set)
    length: int = 0
    walks: Shape | None = None  # None while all its members work on whole rows' results

    def take(self, member: _Member) -> bool:
        read = {value for value in member.reads if not _is_scalar(value)}
        arrays = self.arrays.difference(member.instruction.outputs) | read
        length = self.length + member.length
        if self.members and (
            length > MAX_OPERATIONS or len(arrays) > _MAX_ARRAYS or not self._suits(member)
        ):
            return False
        self.members.append(member)
        self.arrays, self.length = arrays, length
        if self.walks is None and (member.reduces or not member.is_per_row):
            self.walks = member.walks
        return True

    def _suits(self, member: _Member) -> bool:
        if not member.form.keeps_axis:  # What reads it would line it up with the wrong axes.
            return False
        if self.walks is None:
            return member.reduces or member.is_per_row
        if member.reduces:
            return not (
                _is_broadcast(member.walks, self.walks) or _narrower(self.walks, member.walks)
            )
        if member.is_per_row:
            return not _is_broadcast(member.walks[:-1], self.walks[:-1])
        return not _is_broadcast(member.walks, self.walks)


def find_groups(
    region: Sequence[Instruction], candidates: Container[Instruction], exported: Container[Value]
) -> list[Group]:
    """`exported` holds the values that are needed outside the region."""
    members: dict[Instruction, _Member] = {}
    per_row: set[Value] = set()
    for instruction in region:
        if instruction in candidates and (member := _member(instruction, per_row)):
            members[instruction] = member
            per_row.update(instruction.outputs if member.is_per_row else ())
    growing: list[_Growing] = []
    dependents: defaultdict[Instruction, set[_Growing | None]] = defaultdict(set)
    for instruction in reversed(region):
        owner = None
        if member := members.get(instruction):
            users = dependents[instruction]
            owner = next(iter(users)) if len(users) == 1 else None
            if owner is None or not owner.take(member):
                growing.append(owner := _Growing())
                owner.take(member)
        for value in instruction.inputs:
            if value.producer is not None:
                dependents[value.producer].add(owner)
        for other in instruction.after:
            dependents[other].add(None)
    return [_group(each.members[::-1], each.length, exported) for each in reversed(growing)]


def _member(instruction: Instruction, per_row: Container[Value]) -> _Member | None:
    kernel, attrs, reads = instruction.builtin, instruction.node._attrs, instruction.inputs
    if kernel is None or len(reads) > _MAX_ARRAYS:
        return None
    form = None
    if kernel.fusion is not None and (rule := kernel.fusion(attrs)):
        form = RowFusion([(rule, tuple(range(len(reads))))])
    elif kernel.row_fusion is not None and reads[0].tensor.dtype.kind == "f":
        facts = [Facts(x.tensor.dtype, x.tensor.shape, x.constant) for x in reads]
        form, reads = kernel.row_fusion(attrs, facts), reads[:1]
    if form is None or not all(map(is_fusable, reads + instruction.outputs)):
        return None
    reduces = kernel.row_fusion is not None
    if reduces:
        is_per_row = form.keeps_axis and isinstance(form.steps[-1][0], str)
    else:
        arrays = [value for value in reads if not _is_scalar(value)]
        is_per_row = bool(arrays) and all(value in per_row for value in arrays)
    walks = (reads if reduces else instruction.outputs)[0].tensor.shape
    return _Member(instruction, reads, form, walks, reduces, is_per_row, _length(form))


def is_fusable(value: Value) -> bool:
    return name_of(value.tensor.dtype) in FUSABLE_DTYPES


def _is_scalar(value: Value) -> bool:
    return value.constant is not None and value.constant.ndim == 0


def _is_broadcast(part: Shape, whole: Shape) -> bool:
    """Whether computing `part` inside the loop over `whole` would repeat its work."""
    if part.dims is None or whole.dims is None:
        return part.dims is not None
    return part.rank != whole.rank or any(a == 1 != b for a, b in zip(part, whole, strict=True))


def _narrower(a: Shape, b: Shape) -> bool:
    return b.dims is not None and _is_broadcast(a, b)


class _Tally(list[str]):
    """An emitter that only lists the primitives that are asked of it."""

    def __getattr__(self, primitive: str) -> Callable[..., None]:
        return lambda *operands, **options: self.append(primitive)


def _length(form: RowFusion) -> int:
    """How many plain operations take as long to compile."""
    used = _Tally()
    for rule, operands in form.steps:
        if not isinstance(rule, str):
            rule(used, *operands)
    return len(form.steps) + sum(_LONG_PRIMITIVES.get(primitive, 0) for primitive in used)


def _group(members: list[_Member], length: int, exported: Container[Value]) -> Group:
    made = [member.instruction.outputs[0] for member in members]
    read = dict.fromkeys(x for member in members for x in member.reads if x not in made)
    inputs = [value for value in read if not _is_scalar(value)]
    scalars = [value for value in read if _is_scalar(value)]
    outputs = [value for value in made[:-1] if value in exported] + made[-1:]
    position = {value: index for index, value in enumerate(inputs + scalars)}
    operations: list[Operation] = []
    for member, result in zip(members, made, strict=True):
        op, local = member.instruction.signature(), [position[x] for x in member.reads]
        for number, (rule, operands) in enumerate(member.form.steps):
            local.append(len(read) + len(operations))
            operations.append(Operation((op, number), tuple(local[i] for i in operands), rule))
        position[result] = local[-1]
    spec = LoopSpec(
        inputs=tuple(value.tensor.dtype for value in inputs),
        scalars=tuple(value.tensor.dtype for value in scalars),
        operations=tuple(operations),
        outputs=tuple((position[value], value.tensor.dtype) for value in outputs),
        length=length,
    )
    return Group([member.instruction for member in members], inputs, scalars, outputs, spec)
