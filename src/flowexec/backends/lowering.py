"""Write the pieces of a segment on a tape, with symbolic sizes.

Each value is lowered to an abstract array, to an array of symbolic integers, or to a list. Shape
inference is not trusted: where an inferred size is used to simplify, the call checks it first.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from flowexec.backends import checks, control, lists
from flowexec.backends.sizes import compute_sizes
from flowexec.backends.statements import Mark, StatementTape
from flowexec.compiler.backend import Rejected
from flowexec.compiler.fusion.pieces import (
    Attention,
    Control,
    FusedLoop,
    Layer,
    Piece,
    main_node,
    piece_nodes,
)
from flowexec.compiler.fusion.sizes import may_hold_sizes
from flowexec.compiler.ir import Instruction, Value
from flowexec.core.errors import OpError
from flowexec.core.ops.lowering import AbstractArray, Extent, Int, Site, Unsupported
from flowexec.core.ops.lowering.arrays import Buffer, dense_strides, inverse
from flowexec.core.ops.lowering.integers import (
    at_most,
    equal,
    is_fixed,
    less,
    maximum,
    range_of,
    variable,
)
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array

# A value of unknown rank is given this many axes, the first of which may be padding.
PADDED_RANK = 5
# A rule may run a kernel's own checks, or NumPy's, so any of these means that it cannot lower.
_LOWERING_ERRORS = Unsupported, OpError, ValueError, IndexError, OverflowError

Lowered: TypeAlias = "AbstractArray | Array | lists.AbstractList"


class Scope:
    """The lowered values of a segment, or of one subprogram in it."""

    def __init__(self, tape: StatementTape, sizes: ChainMap[Dim, Int] | None = None) -> None:
        self.tape = tape
        self.values: dict[Value, Lowered] = {}
        self.ranks: dict[Value, Int] = {}  # of the values whose rank inference left open
        # This has the size that each inferred dimension stands for in this scope.
        self._sizes: ChainMap[Dim, Int] = ChainMap() if sizes is None else sizes
        self._stored: dict[Value, AbstractArray] = {}

    def inner(self) -> Scope:
        """Return an empty scope for a subprogram, which inherits the sizes known here."""
        return Scope(self.tape, self._sizes.new_child())

    def get(self, value: Value) -> Lowered:
        return self.values[value] if value.constant is None else value.constant

    def whole(self, value: Value) -> Lowered:
        """Return a value to pass on unchanged, or raise `Unsupported` if its axes are padded."""
        if value in self.ranks:
            raise Unsupported
        return self.get(value)

    def array(self, value: Value, may_be_padded: bool = False) -> AbstractArray:
        """Return a value as an abstract array, storing it in memory first if need be."""
        x = self.get(value)
        if isinstance(x, lists.AbstractList) or value.dtype.hasobject:
            raise Unsupported
        if value in self.ranks and not may_be_padded:
            raise Unsupported
        if isinstance(x, AbstractArray):
            return x
        if value not in self._stored:
            is_symbolic = x.dtype.hasobject
            stored = self.tape.stored(x, value.dtype) if is_symbolic else self.tape.constant(x)
            self._stored[value] = stored
        return self._stored[value]

    def integers(self, value: Value) -> Array:
        """Return a small value as a real array, whose elements may be symbolic."""
        x = self.get(value)
        if isinstance(x, np.ndarray):
            return x
        if not may_hold_sizes(value):
            raise Unsupported
        self._stored[value] = array = self.array(value)
        self.values[value] = elements = self.tape.load(array)
        return elements

    def extent(self, value: Value) -> Extent:
        x = self.get(value)
        shape = () if isinstance(x, lists.AbstractList) else x.shape
        return Extent(shape, self.ranks.get(value, len(shape)))

    def define(self, value: Value, x: Lowered) -> None:
        """Record the lowered form of a value, and require that an array has its inferred shape."""
        if isinstance(x, AbstractArray) and value not in self.ranks:
            x = _in_shape(x, self.require_inferred_shape(value, x.shape))
        self.values[value] = x

    def require_inferred_shape(self, value: Value, shape: Sequence[Int]) -> list[Int]:
        """Require that `shape` is the value's inferred shape, and return its simplest form."""
        if (dims := value.shape.dims) is None:
            return list(shape)
        known = [self._size_of(dim, size) for dim, size in zip(dims, shape, strict=True)]
        return self.tape.merge(known, shape)

    def _size_of(self, dim: Dim, size: Int) -> Int:
        """Return the size of an inferred dimension. A symbolic one keeps the first `size` seen."""
        if dim is None:
            return size
        return dim if isinstance(dim, int) else self._sizes.setdefault(dim, size)

    def lower_all(self, pieces: Sequence[Piece]) -> None:
        """Lower the pieces of a segment, or raise `Rejected` with all that cannot be lowered."""
        rejected: list[Instruction] = []
        for piece in pieces:
            try:
                self.lower(piece)
            except _LOWERING_ERRORS:
                rejected += self._instructions_to_reject(piece)
                for value in piece.outputs:  # Continue, to find every rejection in one pass.
                    self._define_unknown(value)
        if rejected:
            raise Rejected(rejected)

    def outputs(self, values: Sequence[Value]) -> list[tuple[AbstractArray, Int]]:
        """Return a call's outputs with their ranks, each as the whole of a buffer of its own."""
        outputs: dict[Buffer, tuple[AbstractArray, Int]] = {}
        lists_that_leave = []
        for value in values:
            try:
                x = self.array(value, may_be_padded=True)
            except Unsupported:
                assert value.producer is not None
                lists_that_leave.append(value.producer)
                continue
            buffer = x.buffer
            is_temporary = buffer.constant is None and not buffer.is_input and buffer not in outputs
            is_whole = x.is_dense and x.offset == 0 and x.size * x.itemsize == buffer.nbytes
            if not (is_temporary and is_whole and is_fixed(buffer.address, *x.shape)):
                x = self.tape.copied(x)
            outputs[x.buffer] = x, self.extent(value).rank
        if lists_that_leave:
            raise Rejected(lists_that_leave)
        return list(outputs.values())

    def lower(self, piece: Piece) -> None:
        """Lower a piece, between the marks that tell a trace where it begins and ends."""
        subject = piece_nodes(piece), main_node(piece)
        self.tape.add(Mark("begin", subject, list(map(self.extent, piece.inputs))))
        self._lower_unmarked(piece)
        self.tape.add(Mark("end", None, list(map(self.extent, piece.outputs))))

    def _lower_unmarked(self, piece: Piece) -> None:
        if isinstance(piece, FusedLoop):
            self._lower_loop(piece, is_epilogue=False)
        elif isinstance(piece, Control):
            control.lower(self, piece)
        elif isinstance(piece, Attention):
            self.tape.attend(lambda: self._lower_attention(piece))
        elif isinstance(piece, Layer):
            for instruction in piece.head_and_views:
                self._lower_layer(instruction)
            if piece.epilogue is not None:
                self._lower_loop(piece.epilogue, is_epilogue=True)
        else:
            self._lower_sizes(piece.instruction)

    def _lower_attention(self, piece: Attention) -> tuple[AbstractArray, AbstractArray]:
        """Lower the three parts, and return the scores and the weights that pass between them."""
        for part in piece.parts:
            self._lower_unmarked(part)
        return self.array(piece.parts[0].outputs[0]), self.array(piece.parts[1].outputs[0])

    def _lower_sizes(self, instruction: Instruction) -> None:
        if not instruction.reads_only_shapes():
            inputs: list[Any] = list(map(self.integers, instruction.inputs))
        elif self.ranks.keys().isdisjoint(instruction.inputs):
            inputs = [self.extent(x).shape for x in instruction.inputs]
        else:
            raise Unsupported
        try:
            results = compute_sizes(self.tape, instruction, inputs)
        except Unsupported:
            if instruction.lowering_kind is None or instruction.kernel.device != self.tape.device:
                raise
            self._lower_layer(instruction)  # An example is a gather with symbolic indices.
        else:
            self.values.update(zip(instruction.outputs, results, strict=True))

    def _lower_layer(self, instruction: Instruction) -> None:
        if checks.has_rule(instruction):
            for value, x in zip(instruction.outputs, checks.lower(self, instruction), strict=True):
                self.define(value, x)
            return
        if instruction.op.name in lists.RULES:
            results = lists.RULES[instruction.op.name](self, instruction.attrs, *instruction.inputs)
        else:
            assert instruction.builtin is not None
            assert instruction.builtin.lowering is not None
            inputs = [
                self.integers(x) if is_host_input else self._operand(x, instruction)
                for x, is_host_input in zip(
                    instruction.inputs, instruction.host_input_mask(), strict=True
                )
            ]
            results = instruction.builtin.lowering.rule(Site(self.tape, instruction.attrs), *inputs)
        several = results if instruction.gives_several else [results]
        for value, x in zip(instruction.outputs, several, strict=bool(instruction.outputs)):
            self.define(value, x)

    def _operand(self, value: Value, reader: Instruction) -> AbstractArray:
        """Return a data input of a layer.

        Only a product or a pooling may read an input of unknown rank, which must then have the rank
        of the result.
        """
        if value not in self.ranks:
            return self.array(value)
        x, rank = self.array(value, may_be_padded=True), reader.outputs[0].shape.rank
        if reader.lowering_kind != "sum" or reader.host_inputs() or not rank or rank > x.ndim:
            raise Unsupported
        self.tape.require(equal(self.ranks[value], rank))
        return x.transpose(range(x.ndim - rank, x.ndim))

    def _lower_loop(self, group: FusedLoop, is_epilogue: bool) -> None:
        inputs = [self.array(x, may_be_padded=True) for x in group.inputs]
        extents, reduced = self._extents(group)
        shape = self.tape.broadcast_shapes(*[x.shape for x in inputs])
        # A loop may broadcast the rows that it reduces, but not the elements within them.
        for rows in reduced:
            if len(rows) != len(shape):
                raise Unsupported
            shape[-1:] = self.tape.merge(rows[-1:], shape[-1:])
        per_row = [index in group.spec.per_row for index, _ in group.spec.outputs]
        # The last output depends on all the inputs, so it is not broadcast along any axis.
        last = extents[group.outputs[-1]].shape
        shape = self.tape.merge(
            [*last[: len(shape) - 1], shape[-1]] if per_row[-1] else last, shape
        )
        run = self.tape.epilogue_loop if is_epilogue else self.tape.loop
        results = run(group.spec, shape, inputs, group.scalars)
        for value, x, is_per_row in zip(group.outputs, results, per_row, strict=True):
            own, rank = extents[value]
            if not isinstance(rank, int):
                self.ranks[value] = rank
            if is_per_row and len(own) < x.ndim:
                x = x.pick(-1, 0)
            self.define(value, self._without_repeats(x, own))

    def _without_repeats(self, x: AbstractArray, shape: Sequence[Int]) -> AbstractArray:
        """Return the array of `shape` that a loop has written as `x`, perhaps broadcast."""
        for axis, (own, written) in enumerate(zip(shape, x.shape, strict=True)):
            if own != written:
                self.tape.require(at_most(own, written))
                x = x.narrow(axis, 0, own)
        return x

    def _extents(self, group: FusedLoop) -> tuple[Mapping[Value, Extent], list[Sequence[Int]]]:
        """Return the extent of each value in a loop, and the shapes whose rows are reduced."""
        extents: dict[Value, Extent] = {}
        reduced: list[Sequence[Int]] = []
        for instruction in group.instructions:
            kernel, result = instruction.builtin, instruction.outputs[0]
            assert kernel is not None
            operands = [extents.get(x) or self.extent(x) for x in instruction.inputs]
            if kernel.row_fusion is not None:
                shape, rank = operands[0]
                self.tape.require(less(0, rank), less(0, shape[-1]))
                reduced.append(shape)
                if (keeps_axis := instruction.attrs.get("keep_dims")) is not None:
                    shape, rank = [*shape[:-1], *[1] * keeps_axis], rank - 1 + keeps_axis
            else:
                if kernel.check_operands is not None:
                    kernel.check_operands(self.tape, *operands)
                shape, rank = self.tape.broadcast_shapes(*[x.shape for x in operands]), 0
                for operand in operands:
                    rank = maximum(rank, operand.rank)
            if isinstance(rank, int):
                # An operand of unknown rank has been padded beyond the rank of the result.
                if rank < len(shape):
                    raise Unsupported
                shape = self.require_inferred_shape(result, shape)
            extents[result] = Extent(shape, rank)
        return extents, reduced

    def define_integers(self, value: Value) -> Array:
        """Return a new variable for each element of a value that `may_hold_sizes`."""
        elements = np.empty([size or 0 for size in value.shape.as_list()], object)
        for index in np.ndindex(elements.shape):
            elements[index] = variable(*range_of(value.dtype), is_fixed=True)
        self.values[value] = elements
        return elements

    def _define_unknown(self, value: Value) -> None:
        """Give a placeholder to an output of a rejected piece, so that lowering can continue."""
        if value.device != self.tape.device and may_hold_sizes(value):
            self.define_integers(value)
            return
        if (dims := value.shape.dims) is None:
            self.ranks[value] = variable(0, PADDED_RANK, is_fixed=True)
        shape = [
            dim if isinstance(dim, int) else variable(0, is_fixed=True)
            for dim in ([None] * PADDED_RANK if dims is None else dims)
        ]
        buffer = Buffer(variable(0, is_fixed=True), variable(0, is_fixed=True), is_input=True)
        self.values[value] = AbstractArray.dense(buffer, value.dtype, shape)

    def _instructions_to_reject(self, piece: Piece) -> list[Instruction]:
        """Return the smallest part of a failed piece whose removal may let the rest be lowered."""
        if isinstance(piece, Attention):
            undone = [x for x in piece.parts[:-1] if x.outputs[0] not in self.values]
            return self._instructions_to_reject([*undone, piece.parts[-1]][0])
        if isinstance(piece, FusedLoop):
            reductions = [x for x in piece.instructions if x.builtin and x.builtin.row_fusion]
            return reductions or piece.instructions
        if isinstance(piece, Layer) and piece.epilogue is not None:
            failed = [x for x in piece.head_and_views if x.outputs[0] not in self.values]
            return failed[:1] or piece.epilogue.instructions
        return [piece.instruction]


def _in_shape(x: AbstractArray, shape: Sequence[Int]) -> AbstractArray:
    """Return `x` with `shape`, whose sizes equal its own but are different expressions."""
    if x.shape == tuple(shape):
        return x
    if (order := x.dense_order()) is None:
        return x.restrided(shape, x.strides)
    ordered = [shape[axis] for axis in order]
    return x.restrided(ordered, dense_strides(ordered, x.itemsize)).transpose(inverse(order))
