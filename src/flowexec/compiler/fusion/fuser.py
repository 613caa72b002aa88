"""Deciding which nodes of a region run natively: as loops, as layers, and in which segments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from flowexec.compiler.cost import WORTH_COMPILING, static_cost
from flowexec.compiler.fusion import Fusion
from flowexec.compiler.fusion.layers import Readers, can_lower, host_inputs, make_layer
from flowexec.compiler.fusion.loops import MAX_OPERATIONS, find_groups, is_fusable
from flowexec.compiler.fusion.runs import find_runs
from flowexec.compiler.native.arena import Arenas
from flowexec.compiler.native.backend import is_available
from flowexec.compiler.native.specialising import MAX_KNOWN
from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.spec import Arithmetic, Kernel, LoopSpec
from flowexec.compiler.statements import Group, Layer, Piece, Segment, Statement, instructions_of
from flowexec.core.lowering import BLIND

# Bounds the time that one plan can spend compiling, in operations. Loops of equal structure count
# once, and a loop costs as much again as a few operations.
_COMPILING_BUDGET = 4000
_COST_OF_A_LOOP = 10
# Fewer pieces than this, with no arithmetic among them, do not repay planning for each new shape.
_FEWEST_MOVES = 3


class Fuser:
    """Fuses the regions of one plan."""

    def __init__(self, mode: Fusion, arenas: Arenas | None = None, known: Iterable[Value] = ()):
        self._mode = mode
        self._arenas = arenas or Arenas()
        # The small integer values that follow from shapes alone.
        self._known = set(known)
        self._budget = _COMPILING_BUDGET
        self._specs: set[LoopSpec] = set()

    def fuse(
        self,
        region: Sequence[Instruction],
        exported: Container[Value],
        unsuited: Container[Instruction] = (),
    ) -> list[Statement]:
        """The region's statements. `exported` holds the values needed outside it."""
        if self._mode is Fusion.NEVER:
            return list(region)
        allowed = [x for x in region if x.builtin and x.outputs and x not in unsuited]
        on_shapes = set(filter(self._follows_shapes, allowed))
        candidates = {x for x in allowed if x not in on_shapes and self._may_pay(x)}
        if not candidates or (self._mode is Fusion.ALWAYS and not is_available()):
            return list(region)
        readers = _readers(region)
        pieces = self._pieces(region, candidates, readers, exported)
        pieces |= {x: x for x in on_shapes if all(map(is_fusable, x.variables()))}
        ordered = [pieces.get(x, x) for x in region if instructions_of(pieces.get(x, x))[-1] is x]
        statements: list[Statement] = []
        for run in find_runs(ordered, {x for x in region if x not in pieces}):
            if isinstance(run, Instruction):
                statements.append(run)
            elif self._repays(segment := self._segment(run, readers, exported)):
                statements.append(segment)
            else:
                statements += segment.instructions
        return statements

    def _follows_shapes(self, instruction: Instruction) -> bool:
        """If it does, its outputs are known from then on."""
        kernel = instruction.builtin
        assert kernel is not None
        if kernel.lowering is not BLIND or kernel.is_view:
            if kernel.needs_sizes or instruction.nested or not instruction.node._def.pure:
                return False
            if not self._known.issuperset(instruction.variables()):
                return False
        for value in instruction.outputs:
            size = value.tensor.shape.size
            is_large = isinstance(size, int) and size > MAX_KNOWN
            if is_large or value.tensor.dtype.kind == "f" or not is_fusable(value):
                return False
        self._known.update(instruction.outputs)
        return True

    def _may_pay(self, instruction: Instruction) -> bool:
        """Whether even the longest loop over this node's tensors could be worth compiling."""
        if self._mode is Fusion.ALWAYS or (instruction.builtin and instruction.builtin.is_view):
            return True
        cost = static_cost(instruction)
        return cost is None or cost * MAX_OPERATIONS >= WORTH_COMPILING

    def _pieces(
        self,
        region: Sequence[Instruction],
        candidates: set[Instruction],
        readers: Readers,
        exported: Container[Value],
    ) -> dict[Instruction, Piece]:
        """By each of its instructions."""
        layers: dict[Instruction, Layer] = {}
        finishing: set[Instruction] = set()
        for x in region:
            is_head = x in candidates and x not in finishing and can_lower(x, self._known)
            if is_head and (layer := make_layer(x, candidates, readers, exported)):
                layers[x] = layer
                finishing.update(layer.instructions[1:])
        groups = filter(self._affords, find_groups(region, candidates - finishing, exported))
        pieces: dict[Instruction, Piece] = {x: y for y in layers.values() for x in y.instructions}
        pieces |= {x: group for group in groups for x in group.instructions}
        for head, layer in reversed(layers.items()):
            if _kernel_of(layer) is None and self._is_better_plain(
                layer, pieces, readers, exported
            ):
                del pieces[head]
        return pieces

    def _is_better_plain(
        self,
        move: Layer,
        pieces: Container[Instruction | None],
        readers: Readers,
        exported: Container[Value],
    ) -> bool:
        """For a layer with no arithmetic, once those after it have been decided."""
        users = [user for x in move.outputs for user in readers.get(x, ())]
        native = [x in pieces or not self._known.isdisjoint(x.outputs) for x in users]
        if (kernel := move.instructions[0].builtin) and kernel.is_view:
            # In Python, a view that Python needs copies nothing.
            return not all(native) or any(x in exported for x in move.outputs)
        # A move by itself would be planned anew for each size, as when a loop gathers rows.
        is_alone = not any(native) and not any(x.producer in pieces for x in move.inputs)
        return is_alone and not move.outputs[0].tensor.shape.is_static

    def _affords(self, group: Group) -> bool:
        if self._budget > 0 and group.spec not in self._specs:
            self._budget -= _COST_OF_A_LOOP + group.spec.length
            self._specs.add(group.spec)
        return group.spec in self._specs

    def _segment(
        self, pieces: list[Piece], readers: Readers, exported: Container[Value]
    ) -> Segment:
        instructions = [x for piece in pieces for x in instructions_of(piece)]
        inside, made = set(instructions), [x for piece in pieces for x in piece.outputs]
        read = [x for instruction in instructions for x in instruction.variables()]
        inputs = [x for x in dict.fromkeys(read) if x.producer not in inside]
        outputs = [x for x in made if x in exported or not inside.issuperset(readers.get(x, ()))]
        outputs = outputs or made[-1:]
        needed = [x.inputs if isinstance(x, Instruction) else _steering(x) for x in pieces]
        pinned = frozenset(self._known.intersection(inputs, (x for xs in needed for x in xs)))
        kernels = list(dict.fromkeys(filter(None, map(_kernel_of, pieces))))
        least_work = 0 if self._mode is Fusion.ALWAYS else WORTH_COMPILING * max(len(kernels), 1)
        mode, arenas = self._mode, self._arenas

        def without(unsuited: frozenset[Instruction]) -> list[Statement]:
            return Fuser(mode, arenas, pinned).fuse(instructions, set(outputs), unsuited)

        return Segment(
            pieces, instructions, inputs, outputs, pinned, kernels, least_work, arenas, without
        )

    def _repays(self, segment: Segment) -> bool:
        if self._mode is Fusion.ALWAYS:
            return bool(segment.kernels) or len(segment.pieces) >= _FEWEST_MOVES
        costs = list(map(static_cost, segment.instructions))
        if None in costs:  # A lone node would pay for the check of its size in every small step.
            return bool(segment.kernels) and len(costs) > 1
        return bool(segment.kernels) and sum(filter(None, costs)) >= segment.least_work


def _steering(piece: Group | Layer) -> list[Value]:
    return host_inputs(piece.instructions[0]) if isinstance(piece, Layer) else []


def _readers(region: Sequence[Instruction]) -> Readers:
    readers: defaultdict[Value, set[Instruction]] = defaultdict(set)
    for instruction in region:
        for value in [*instruction.inputs, *(x for y in instruction.after for x in y.outputs[:1])]:
            readers[value].add(instruction)
    return readers


def _kernel_of(piece: Piece) -> Kernel | None:
    if not isinstance(piece, Layer):
        return piece.spec if isinstance(piece, Group) else None
    kernel = piece.instructions[0].builtin
    uses = kernel and kernel.lowering and kernel.lowering.uses
    return Arithmetic(uses, piece.outputs[0].tensor.dtype) if uses else None
