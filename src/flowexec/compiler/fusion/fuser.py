"""Decide which nodes of a region are compiled, as which pieces, and in which segments."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeGuard

from flowexec.compiler.backend import Backend, Form, Rejected
from flowexec.compiler.calls import SegmentCall, Statement
from flowexec.compiler.fusion.loops import LoopFinder
from flowexec.compiler.fusion.pieces import (
    Attention,
    Control,
    FusedLoop,
    Layer,
    Piece,
    Segment,
    SizeArithmetic,
    devices_of,
)
from flowexec.compiler.fusion.runs import Item, find_runs
from flowexec.compiler.fusion.sizes import find_size_arithmetic, is_counter
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.devices import CPU

# This maps a value to the region's instructions that read it or wait for its producer.
_Readers: TypeAlias = Mapping[Value, Collection[Instruction]]

# The budget, in operations, bounds the time that one plan spends compiling. Loops of equal
# structure count once, and each loop has a fixed cost on top of its operations.
_COMPILING_BUDGET = 4000
_COST_OF_A_LOOP = 10
# A segment that only moves data needs this many pieces to be quicker as a compiled call.
_FEWEST_MOVES = 3
_REARRANGEMENTS = "Reshape", "Squeeze", "ExpandDims", "Transpose"


class Fuser:
    """The fusion pass for the regions of one plan, which share a compilation budget."""

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._loops = LoopFinder()
        self._budget = _COMPILING_BUDGET
        self._specs: set[str] = set()
        self._rejected: set[Instruction] = set()

    def fuse(self, region: Sequence[Instruction], exported: Container[Value]) -> list[Statement]:
        """Return the region's statements. `exported` holds the values that are needed outside."""
        if not self._backends or not region or region[0].builtin is None:
            return list(region)
        # Inserted copies of results come last. Counting them as readers would split loops.
        if copies := [*itertools.takewhile(lambda x: x.note, reversed(region))][::-1]:
            rest = region[: -len(copies)]
            needed = {value for x in rest for value in x.outputs if value in exported}
            return [*self.fuse(rest, needed.union(*[x.inputs for x in copies])), *copies]
        readers = _readers(region)
        pieces = self._pieces(region, readers, exported)
        for piece in reversed(_in_order(region, pieces)):
            if not isinstance(piece, Layer) or self._is_preferred(piece):
                continue
            if _is_better_plain(piece, pieces, readers, exported):
                del pieces[piece.instruction]
        statements: list[Statement] = []
        for run in find_runs(_in_order(region, pieces)):
            if isinstance(run, Instruction):
                statements.append(run)
            else:
                statements += self._compile(_segment(run, readers, exported))
        return statements

    def _compile(self, segment: Segment) -> list[Statement]:
        """Return the segment's statements, fusing again without whatever the back end rejects."""
        if not self._is_worth_compiling(segment):
            return list(segment.instructions)
        try:
            return [SegmentCall(segment, self._backends[segment.device].compile(segment))]
        except Rejected as rejection:
            self._rejected.update(rejection.instructions)
        return self.fuse(segment.instructions, set(segment.outputs))

    def _is_worth_compiling(self, segment: Segment) -> bool:
        # Arithmetic on sizes may have been chosen for a GPU's segment and then joined none. It is
        # then alone on the CPU, which may have no back end.
        first, backend = segment.instructions[0], self._backends.get(segment.device)
        if not (backend and backend.supports(first, Form.SIZES) and segment.outputs):
            return False
        return len(segment.pieces) >= _FEWEST_MOVES or any(
            isinstance(x, FusedLoop | Control)
            or x.instruction.lowering_kind in ("sum", "search")
            or self._is_preferred(x)
            for x in segment.pieces
            if not isinstance(x, SizeArithmetic)
        )

    def _is_preferred(self, piece: Layer | Attention) -> bool:
        return self._backends[piece.instruction.kernel.device].prefers(piece.instruction)

    def _supports(self, instruction: Instruction, form: Form) -> bool:
        if instruction.builtin is None or instruction in self._rejected:
            return False
        device = instruction.kernel.device
        if form is Form.SIZES and device == CPU:
            return any(x.supports(instruction, form) for x in self._backends.values())
        return device in self._backends and self._backends[device].supports(instruction, form)

    def _pieces(
        self,
        instructions: Sequence[Instruction],
        readers: _Readers,
        exported: Container[Value],
        counters: Iterable[Value] = (),
    ) -> dict[Instruction, Piece]:
        """Return the piece of each instruction that can have one."""
        on_sizes = functools.partial(self._supports, form=Form.SIZES)
        sizes = find_size_arithmetic(instructions, counters, on_sizes)
        pieces: dict[Instruction, Piece] = {x: SizeArithmetic(x) for x in sizes}
        groups = self._loops.find(
            instructions, lambda x, form: x not in sizes and self._supports(x, form), exported
        )
        pieces |= {
            x: group for group in filter(self._fits_budget, groups) for x in group.instructions
        }
        # Going backwards makes a loop the epilogue of the last product or pooling that it reads.
        for instruction in reversed(instructions):
            if instruction in pieces:
                continue
            if instruction.subprograms:
                pieces |= self._control(instruction)
            elif self._supports(instruction, Form.LAYER):
                layer = _layer(instruction, pieces, readers, exported)
                pieces |= dict.fromkeys(layer.instructions, layer)
        for piece in dict.fromkeys(pieces.values()):
            if attention := _attention(piece, pieces, readers, exported):
                pieces |= dict.fromkeys(attention.instructions, attention)
        return pieces

    def _control(self, instruction: Instruction) -> dict[Instruction, Piece]:
        """Return the piece of an If or a While, or nothing unless all its subprograms compile."""
        is_on_host = all(x.device == CPU for x in instruction.inputs + instruction.outputs)
        if not (is_on_host and self._supports(instruction, Form.CONTROL)):
            return {}
        bodies = {}
        for attr, program in instruction.subprograms.items():
            if (body := self._whole_body(program)) is None:
                return {}
            bodies[attr] = body
        return {instruction: Control(instruction, bodies)}

    def _whole_body(self, program: Program) -> list[Piece] | None:
        """Return the pieces of a subprogram, or None unless the CPU can compile all of it."""
        instructions, counters = program.instructions, filter(is_counter, program.feeds)
        pieces = self._pieces(instructions, _readers(instructions), set(program.fetches), counters)
        if len(pieces) < len(instructions) or devices_of(pieces.values()) - {CPU}:
            return None
        return [x for x in _in_order(instructions, pieces) if not isinstance(x, Instruction)]

    def _fits_budget(self, group: FusedLoop) -> bool:
        """Return whether the loop may be compiled, and charge the budget if its spec is new."""
        if self._budget > 0 and repr(group.spec) not in self._specs:
            self._budget -= _COST_OF_A_LOOP + group.spec.length
            self._specs.add(repr(group.spec))
        return repr(group.spec) in self._specs


def _readers(instructions: Sequence[Instruction]) -> _Readers:
    readers: defaultdict[Value, set[Instruction]] = defaultdict(set)
    for instruction in instructions:
        for value in [*instruction.inputs, *(x for y in instruction.after for x in y.outputs[:1])]:
            readers[value].add(instruction)
    return readers


def _in_order(
    instructions: Sequence[Instruction], pieces: Mapping[Instruction, Piece]
) -> list[Item]:
    """Return the instructions, with each piece in the place of its last instruction."""
    return [pieces.get(x, x) for x in instructions if pieces.get(x, x).instructions[-1] is x]


def _layer(
    head: Instruction,
    pieces: Mapping[Instruction, Piece],
    readers: _Readers,
    exported: Container[Value],
) -> Layer:
    """Return the layer that starts at `head`.

    A product or a pooling takes an elementwise loop as its epilogue if only that loop reads its
    result, directly or through reshapes and transposes.
    """
    head_and_views = [head]
    while head.lowering_kind == "sum":
        reader, result = (
            _only_reader(head_and_views[-1], pieces, readers, exported),
            head_and_views[-1].outputs[0],
        )
        if isinstance(reader, FusedLoop) and not reader.spec.per_row and result in reader.inputs:
            return Layer(head, head_and_views[1:], reader)
        is_view = isinstance(reader, Layer) and reader.instruction.op.name in _REARRANGEMENTS
        if not (reader and is_view and reader.inputs[0] is result):
            break
        head_and_views.append(reader.instructions[0])
    return Layer(head)


def _attention(
    scores: Piece,
    pieces: Mapping[Instruction, Piece],
    readers: _Readers,
    exported: Container[Value],
) -> Attention | None:
    """Return the attention that starts with this piece, if there is one."""
    if not _multiplies_batches(scores) or len(scores.head_and_views) > 1:
        return None
    if pieces[scores.instruction] is not scores:  # The piece already ends another attention.
        return None
    weights = _only_reader(scores.instructions[-1], pieces, readers, exported)
    if not isinstance(weights, FusedLoop) or not weights.spec.per_row:
        return None
    result = _only_reader(weights.instructions[-1], pieces, readers, exported)
    if not _multiplies_batches(result) or len(scores.outputs + weights.outputs) > 2:
        return None
    places = [index for index, x in enumerate(result.inputs) if x is weights.outputs[0]]
    is_chain = scores.outputs[0] in weights.inputs and places == [0]
    return Attention(scores, weights, result) if is_chain else None


def _multiplies_batches(piece: Piece | None) -> TypeGuard[Layer]:
    """Return whether the piece is a product of batches of matrices, as in attention.

    A single matrix on the right does not count, since it may be too large for each task to read.
    """
    if not isinstance(piece, Layer) or not piece.instruction.op.name.startswith("BatchMatMul"):
        return False
    return all((x.shape.rank or 0) > 2 for x in piece.instruction.inputs)


def _only_reader(
    instruction: Instruction,
    pieces: Mapping[Instruction, Piece],
    readers: _Readers,
    exported: Container[Value],
) -> Piece | None:
    """Return the piece on the same device that alone reads the instruction's result, if any."""
    users = {
        pieces.get(x) if x.kernel.device == instruction.kernel.device else None
        for x in readers.get(instruction.outputs[0], ())
    }
    return users.pop() if len(users) == 1 and instruction.outputs[0] not in exported else None


def _is_better_plain(
    layer: Layer,
    pieces: Mapping[Instruction, Piece],
    readers: _Readers,
    exported: Container[Value],
) -> bool:
    """Return whether a layer that only moves data is better left to its NumPy kernel.

    The answer depends on the layers after this one, so those must be decided first.
    """
    instruction = layer.instruction
    if instruction.builtin is None:
        return False
    if not instruction.inputs or not instruction.outputs:  # It is a constant or a check.
        return True
    if instruction.builtin.is_view:
        # If uncompiled code needs the view, NumPy can make it without the copy that a call would.
        users = [user for x in layer.outputs for user in readers.get(x, ())]
        return not all(x in pieces for x in users) or any(x in exported for x in layer.outputs)
    if instruction.lowering_kind != "move":
        return False
    # A gather reads little of its table, but a compiled call would first copy the whole table if
    # that were not contiguous.
    table = instruction.inputs[0] if instruction.builtin.cost else None
    return table is not None and table.constant is None and table.producer not in pieces


def _segment(pieces: list[Piece], readers: _Readers, exported: Container[Value]) -> Segment:
    """Return the segment of a run of pieces, with the values that enter and leave it."""
    instructions = [x for piece in pieces for x in piece.instructions]
    inside, made = set(instructions), [x for piece in pieces for x in piece.outputs]
    read = [x for instruction in instructions for x in instruction.variables()]
    inputs = [x for x in dict.fromkeys(read) if x.producer not in inside]
    outputs = [x for x in made if x in exported or not inside.issuperset(readers.get(x, ()))]
    return Segment(pieces, instructions, inputs, outputs or made[-1:])
