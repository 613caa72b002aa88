"""Grouping the elementwise nodes of a region into loops.

A node joins a group only if all that depends on it in the region is in that group. A group can
therefore run in the place of its last node, and groups never form a cycle.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from flowexec.compiler.cost import WORTH_COMPILING
from flowexec.compiler.native.backend import is_available
from flowexec.compiler.native.spec import LoopSpec, Operation
from flowexec.compiler.program import Instruction, Value
from flowexec.core.attrs import fingerprint
from flowexec.core.dtypes import name_of
from flowexec.core.emitter import FUSABLE_DTYPES, FusionRule
from flowexec.core.inference import Facts
from flowexec.core.shapes import Shape

# LLVM's time grows faster than a loop's length, and all of a loop's inputs are alive at once.
_MAX_OPERATIONS = 60
_MAX_ARRAYS = 8
# Bounds the time that one plan can spend compiling, in operations. Loops of equal structure count
# once, and a loop costs as much again as a few operations.
_COMPILING_BUDGET = 4000
_COST_OF_A_LOOP = 10
# Towards both limits, an op that uses one of these counts as that many more.
_LONG_PRIMITIVES = {"power": 19, "sin": 6, "cos": 6, "polynomial": 4, "log": 3, "fmod": 3}


class Fusion(enum.Enum):
    NEVER = enum.auto()
    WHEN_LARGE = enum.auto()
    ALWAYS = enum.auto()


@dataclass(eq=False)
class Group:
    """Instructions that run as one loop. `scalars` are its 0-d constants; `inputs`, the rest."""

    instructions: list[Instruction]
    inputs: list[Value]
    scalars: list[Value]
    outputs: list[Value]
    spec: LoopSpec


def instructions_of(statement: Instruction | Group) -> list[Instruction]:
    return statement.instructions if isinstance(statement, Group) else [statement]


@dataclass(eq=False)
class _Growing:
    """A group on its way from its last instruction to its first."""

    instructions: list[Instruction] = field(default_factory=list)
    arrays: set[Value] = field(default_factory=set)
    length: int = 0

    def take(self, instruction: Instruction) -> bool:
        read = {value for value in instruction.inputs if not _is_scalar(value)}
        arrays = self.arrays.difference(instruction.outputs) | read
        length = self.length + _length(instruction)
        if self.instructions and (
            length > _MAX_OPERATIONS
            or len(arrays) > _MAX_ARRAYS
            or _is_broadcast(_shape_of(instruction), _shape_of(self.instructions[0]))
        ):
            return False
        self.instructions.append(instruction)
        self.arrays, self.length = arrays, length
        return True


class Fuser:
    """Fuses the regions of one plan."""

    def __init__(self, mode: Fusion) -> None:
        self._mode = mode
        self._budget = _COMPILING_BUDGET
        self._specs: set[LoopSpec] = set()

    def fuse(
        self, region: Sequence[Instruction], exported: Container[Value]
    ) -> list[Instruction | Group]:
        """The region's statements. `exported` holds the values needed outside it."""
        owners: dict[Instruction, _Growing | None] = {}
        dependents: defaultdict[Instruction, set[_Growing | None]] = defaultdict(set)
        for instruction in reversed(region):
            owner = None
            if self._may_pay(instruction) and _rule(instruction):
                users = dependents[instruction]
                owner = next(iter(users)) if len(users) == 1 else None
                if owner is None or not owner.take(instruction):
                    owner = _Growing()
                    owner.take(instruction)
            owners[instruction] = owner
            for value in instruction.inputs:
                if value.producer is not None:
                    dependents[value.producer].add(owner)
            for other in instruction.after:
                dependents[other].add(None)
        statements: list[Instruction | Group] = []
        for instruction in region:
            if (owner := owners[instruction]) is None:
                statements.append(instruction)
            elif owner.instructions[0] is instruction:
                statements += self._finish(owner.instructions[::-1], exported)
        return statements

    def _may_pay(self, instruction: Instruction) -> bool:
        """Whether even the longest loop over this node's output could be worth compiling."""
        if self._mode is Fusion.NEVER or not instruction.outputs:
            return False
        return self._mode is Fusion.ALWAYS or _repays(instruction, _MAX_OPERATIONS)

    def _finish(
        self, instructions: list[Instruction], exported: Container[Value]
    ) -> Sequence[Instruction | Group]:
        if self._mode is Fusion.ALWAYS:
            pays = is_available()
        else:
            pays = _repays(instructions[-1], len(instructions))
        if not pays:
            return instructions
        group = _group(instructions, exported)
        if self._budget > 0 and group.spec not in self._specs:
            self._budget -= _COST_OF_A_LOOP + sum(map(_length, instructions))
            self._specs.add(group.spec)
        return [group] if group.spec in self._specs else instructions


def _repays(last: Instruction, operations: int) -> bool:
    size = _shape_of(last).size
    if isinstance(size, int):
        return size * operations >= WORTH_COMPILING
    return operations > 1  # A lone node would pay for the size check in every small step.


def _shape_of(instruction: Instruction) -> Shape:
    return instruction.outputs[0].tensor.shape


def _is_scalar(value: Value) -> bool:
    return value.constant is not None and value.constant.ndim == 0


def _is_broadcast(part: Shape, whole: Shape) -> bool:
    """Whether computing `part` inside the loop over `whole` would repeat its work."""
    if part.dims is None or whole.dims is None:
        return part.dims is not None
    return part.rank != whole.rank or any(a == 1 != b for a, b in zip(part, whole, strict=True))


def _rule(instruction: Instruction) -> FusionRule | None:
    kernel = instruction.builtin
    if kernel is None or kernel.fusion is None or len(instruction.inputs) > _MAX_ARRAYS:
        return None
    values = instruction.inputs + instruction.outputs
    supported = all(name_of(value.tensor.dtype) in FUSABLE_DTYPES for value in values)
    return kernel.fusion(instruction.node._attrs) if supported else None


class _Tally(list[str]):
    """An emitter that only lists the primitives that are asked of it."""

    def __getattr__(self, primitive: str) -> Callable[..., None]:
        return lambda *operands, **options: self.append(primitive)


def _length(instruction: Instruction) -> int:
    """How many plain operations take as long to compile."""
    rule, used = _rule(instruction), _Tally()
    assert rule is not None
    rule(used, *instruction.inputs)
    return 1 + sum(_LONG_PRIMITIVES.get(primitive, 0) for primitive in used)


def _shape_function(instruction: Instruction) -> Callable[..., Shape]:
    """It holds no node, since the spec of a compiled loop is kept for ever."""
    op, attrs = instruction.node._def, instruction.node._attrs
    dtypes = [value.tensor.dtype for value in instruction.inputs]
    return lambda *shapes: op.infer("", list(map(Facts, dtypes, shapes)), attrs).outputs[0].shape


def _group(instructions: list[Instruction], exported: Container[Value]) -> Group:
    made = [instruction.outputs[0] for instruction in instructions]
    read = dict.fromkeys(
        x for instruction in instructions for x in instruction.inputs if x not in made
    )
    inputs = [value for value in read if not _is_scalar(value)]
    scalars = [value for value in read if _is_scalar(value)]
    outputs = [value for value in made[:-1] if value in exported] + made[-1:]
    position = {value: index for index, value in enumerate(inputs + scalars + made)}
    operations = []
    for instruction in instructions:
        rule, attrs = _rule(instruction), instruction.node._attrs
        assert rule is not None
        identity = instruction.kernel, *(fingerprint(attrs[name]) for name in sorted(attrs))
        operands = tuple(position[x] for x in instruction.inputs)
        operations.append(Operation(identity, operands, rule, _shape_function(instruction)))
    spec = LoopSpec(
        inputs=tuple(value.tensor.dtype for value in inputs),
        scalars=tuple(value.tensor.dtype for value in scalars),
        operations=tuple(operations),
        outputs=tuple((position[value], value.tensor.dtype) for value in outputs),
    )
    return Group(instructions, inputs, scalars, outputs, spec)
