"""Working out a segment for one set of real shapes: its steps, and the place of every value."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from flowexec.compiler.native.linking import Linked, link
from flowexec.compiler.native.loop_steps import record_loop
from flowexec.compiler.native.records import FIRST_INPUT
from flowexec.compiler.native.tape import NativeTape
from flowexec.compiler.program import Instruction, Value
from flowexec.compiler.statements import Group, Layer, Piece, Segment, instructions_of
from flowexec.core.attrs import fingerprint
from flowexec.core.dtypes import Array
from flowexec.core.errors import OpError
from flowexec.core.facts import Facts
from flowexec.core.lowering import Site, Unsuited
from flowexec.core.memo import Memo
from flowexec.core.shapes import Shape
from flowexec.core.templates import template

# The most elements of a value that is worked out here, and kept for each set of shapes.
MAX_KNOWN = 4096

RealShape = tuple[int, ...]


class Specialised(NamedTuple):
    linked: Linked
    inputs: list[Array]  # templates; a pinned input has its value too
    outputs: list[Array]  # templates
    # For a trace, by piece: where its steps end, and the shapes of its inputs and its outputs.
    pieces: list[tuple[int, list[RealShape], list[RealShape]]]


class Lasting:
    """What all the specialisations of one segment share."""

    def __init__(self, segment: Segment) -> None:
        self.finishes: Memo[Array] = Memo()
        read = [x for instruction in segment.instructions for x in instruction.inputs]
        self.constants = {x: Facts.of(x.constant) for x in read if x.constant is not None}
        # Instructions of one kind, as in the layers of a model, need inference only once.
        kinds: dict[Hashable, int] = {}
        self.kinds = {x: kinds.setdefault(_kind(x), len(kinds)) for x in segment.instructions}


def _kind(instruction: Instruction) -> Hashable:
    constants = [x.constant for x in instruction.inputs]
    # No shape function of an op that runs natively looks at the value of a float.
    facts = [
        x if x is None else x.shape if x.dtype.kind == "f" else fingerprint(x) for x in constants
    ]
    return instruction.signature(), *facts


def specialise(
    segment: Segment, lasting: Lasting, inputs: Sequence[Array]
) -> Specialised | frozenset[Instruction]:
    """Or else the instructions that must be left to their plain kernels."""
    try:
        return _Specialiser(segment, lasting, inputs).run()
    except (OpError, ValueError, IndexError, OverflowError, MemoryError):
        return frozenset(segment.instructions)  # The plain kernels say whose fault it is.


class _Specialiser:
    def __init__(self, segment: Segment, lasting: Lasting, inputs: Sequence[Array]) -> None:
        self._segment, self._kinds = segment, lasting.kinds
        self._tape = NativeTape(lasting.finishes)
        self._facts = lasting.constants.copy()
        self._arrays = {x: self._tape.constant(cast(Array, x.constant)) for x in self._facts}
        self._inferred: dict[Hashable, Sequence[Facts]] = {}
        self._unsuited: set[Instruction] = set()
        self._expected = []
        for base, (value, x) in enumerate(zip(segment.inputs, inputs, strict=True), FIRST_INPUT):
            if value in segment.pinned:
                self._expected.append(self._know(value, np.array(x, value.tensor.dtype, order="C")))
                continue
            self._expected.append(template(x.shape, value.tensor.dtype))
            self._facts[value] = Facts(value.tensor.dtype, Shape(x.shape))
            self._claim(self._new(value), base)

    def run(self) -> Specialised | frozenset[Instruction]:
        segment, pieces = self._segment, []
        for piece in segment.pieces:
            if not all(map(self._infer, instructions_of(piece))):
                return self._stop_at(piece)
            try:
                self._add(piece)
            except Unsuited:
                if isinstance(piece, Instruction):  # What comes after it may need its value.
                    return self._stop_at(piece)
                self._give_up(piece)
            shapes = (list(map(self._shape, values)) for values in (piece.inputs, piece.outputs))
            pieces.append((len(self._tape.steps), next(shapes), next(shapes)))
        for base, value in enumerate(segment.outputs, FIRST_INPUT + len(segment.inputs)):
            if not self._unsuited:
                self._export(value, base)
        if self._unsuited:
            return frozenset(self._unsuited)
        pieces[-1] = len(self._tape.steps), *pieces[-1][1:]
        outputs = [template(self._shape(x), x.tensor.dtype) for x in segment.outputs]
        return Specialised(link(self._tape), self._expected, outputs, pieces)

    def _add(self, piece: Piece) -> None:
        if isinstance(piece, Instruction):
            self._compute(piece)
        elif any(0 in self._shape(x) for x in piece.outputs):
            raise Unsuited
        elif isinstance(piece, Group):
            self._add_loop(piece)
        else:
            self._add_layer(piece)

    def _infer(self, instruction: Instruction) -> bool:
        """False if a shape is left open even now, as that of an empty Reshape to [0, -1] is."""
        variables = [self._facts[x] for x in instruction.inputs if x.constant is None]
        given = [(x.shape.dims, x.value is None or x.value.tobytes()) for x in variables]
        if (outputs := self._inferred.get(key := (self._kinds[instruction], *given))) is None:
            node, inputs = instruction.node, [self._facts[x] for x in instruction.inputs]
            outputs = node._def.infer(node.name, inputs, node._attrs).outputs
            if not all(x.shape.is_static for x in outputs):
                return False
            self._inferred[key] = outputs
        self._facts.update(zip(instruction.outputs, outputs, strict=True))
        return True

    def _compute(self, instruction: Instruction) -> None:
        if any(math.prod(self._shape(x)) > MAX_KNOWN for x in instruction.outputs):
            raise Unsuited
        results = _results(instruction, [self._arrays[x] for x in instruction.inputs])
        for value, result in zip(instruction.outputs, results, strict=True):
            self._know(value, np.array(result, order="C"))

    def _add_loop(self, group: Group) -> None:
        inputs = [self._arrays[x] for x in group.inputs]
        shape = _broadcast([x.shape for x in inputs])
        for instruction in group.instructions:
            operands = list(map(self._shape, instruction.inputs))
            if _reduces(instruction):
                fits = operands[0] == shape and math.prod(shape) > 0 and len(shape) > 0
            else:  # Some ops line their operands up in ways of their own.
                fits = self._shape(instruction.outputs[0]) == _broadcast(operands)
            if not fits:
                raise Unsuited
        for value, (index, _) in zip(group.outputs, group.spec.outputs, strict=True):
            if index not in group.spec.per_row and self._shape(value) != shape:
                raise Unsuited
        scalars = [self._arrays[x] for x in group.scalars]
        outputs = [self._new(x) for x in group.outputs]
        record_loop(self._tape, group.spec, shape, inputs, scalars, outputs)

    def _add_layer(self, layer: Layer) -> None:
        head, inputs = layer.instructions[0], [self._arrays[x] for x in layer.inputs]
        assert head.builtin is not None
        assert head.builtin.lowering is not None
        if (rule := head.builtin.lowering.rule) is None:
            self._arrays.update(zip(layer.outputs, _results(head, inputs), strict=True))
            return
        shape = self._shape(head.outputs[0])
        is_empty = any(not x.size and x.dtype == layer.outputs[0].tensor.dtype for x in inputs)
        if is_empty or self._shape(layer.outputs[0]) != shape:
            raise Unsuited
        site = Site(self._tape, head.node._attrs, shape, layer.finish)
        self._arrays[layer.outputs[0]] = rule(site, *inputs)

    def _give_up(self, piece: Group | Layer) -> None:
        """On the least that may help, and go on, so as to find all the others in one pass."""
        if isinstance(piece, Layer):
            self._unsuited.add(piece.instructions[0])
        else:
            self._unsuited.update([*filter(_reduces, piece.instructions)] or piece.instructions)
        for value in piece.outputs:
            self._new(value)

    def _stop_at(self, piece: Piece) -> frozenset[Instruction]:
        """With it go all that may fare the same, as finding each in turn would take a pass each."""
        kernels = [x.kernel for x in instructions_of(piece)]
        alike = [
            x
            for x in self._segment.instructions
            if x.kernel in kernels and not all(y.tensor.shape.is_static for y in x.outputs)
        ]
        return frozenset([*self._unsuited, *instructions_of(piece), *alike])

    def _export(self, value: Value, base: int) -> None:
        """The steps write straight into the output, if it is the whole of a buffer of theirs."""
        x = self._arrays[value]
        buffer = self._tape.ghosts.buffer(x)
        if buffer and buffer.base is None and x.flags.c_contiguous and x.nbytes == buffer.nbytes:
            self._claim(x, base)
            return
        self._claim(target := self._tape.empty(x.shape, x.dtype), base)
        try:
            self._tape.copy(target, x)
        except Unsuited:
            assert value.producer is not None
            self._unsuited.add(value.producer)

    def _claim(self, ghost: Array, base: int) -> None:
        buffer = self._tape.ghosts.buffer(ghost)
        assert buffer is not None
        buffer.base = base

    def _know(self, value: Value, array: Array) -> Array:
        self._facts[value], self._arrays[value] = Facts.of(array), array
        return self._tape.constant(array)

    def _new(self, value: Value) -> Array:
        ghost = self._arrays[value] = self._tape.empty(self._shape(value), value.tensor.dtype)
        return ghost

    def _shape(self, value: Value) -> RealShape:
        return cast(RealShape, self._facts[value].shape.dims)


def _results(instruction: Instruction, inputs: list[Array]) -> Sequence[Array]:
    result = instruction.bind()(*inputs)
    return result if instruction.node._def.gives_several else [result]


def _reduces(instruction: Instruction) -> bool:
    return instruction.builtin is not None and instruction.builtin.row_fusion is not None


def _broadcast(shapes: list[RealShape]) -> RealShape:
    """Of shapes that are known to fit. NumPy's own takes no more than 32 axes."""
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple([max(sizes) if all(sizes) else 0 for sizes in zip(*padded, strict=True)])
