"""This module has the CPU's `Backend`, which compiles a segment into a `CpuCall`."""

from __future__ import annotations

from flowexec.backends import control, lists
from flowexec.backends.cpu import kernels
from flowexec.backends.cpu.arenas import Arenas
from flowexec.backends.cpu.assembler import Assembler
from flowexec.backends.cpu.call import CpuCall
from flowexec.backends.cpu.tape import CpuTape
from flowexec.backends.lowering import PADDED_RANK, Scope
from flowexec.backends.statements import Load
from flowexec.backends.support import MOVABLE, NARROW_INTEGERS, data_dtypes, has_kernels_for
from flowexec.compiler.backend import Form, Rejected
from flowexec.compiler.fusion.pieces import Control, FusedLoop, Segment
from flowexec.compiler.ir import Instruction, Value
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import (
    at_most,
    equal,
    less,
    product,
    select,
    variable,
)
from flowexec.core.system import cpython
from flowexec.core.types.dtypes import name_of

# A loop widens narrow integers and NumPy does not, so NumPy is quicker for fewer ops than this.
_FEWEST_NARROW_OPS = 6


class CpuBackend:
    """The back end for the segments of one plan, which share their arenas."""

    def __init__(self) -> None:
        self._arenas = Arenas()

    def supports(self, instruction: Instruction, form: Form) -> bool:
        return _has_code_for(instruction, form) and kernels.is_available()

    def prefers(self, instruction: Instruction) -> bool:
        return False

    def compile(self, segment: Segment) -> CpuCall:
        if ops := _quicker_in_numpy(segment):
            raise Rejected(ops)
        tape, arguments = CpuTape(), variable(0, is_fixed=True)
        scope = Scope(tape)
        for index, value in enumerate(segment.inputs):
            _define_input(scope, value, _load(tape, arguments + 8 * index))
        scope.lower_all(segment.pieces)
        outputs = scope.outputs(segment.outputs)
        read = segment.values_read()
        dtypes = [x.dtype if x in read else None for x in segment.inputs]
        inputs = [
            (id(x.dtype), cpython.CONTIGUOUS_AND_ALIGNED * (x in read)) for x in segment.inputs
        ]
        try:
            program = Assembler(arguments, inputs).assemble(tape, outputs)
        except OverflowError:  # Some size is too large for any array.
            raise Rejected(segment.instructions) from None
        keep_alive = tape.constants, tape.kernels, [x.dtype for x in segment.inputs]
        return CpuCall(program, dtypes, self._arenas, keep_alive)


def _has_code_for(instruction: Instruction, form: Form) -> bool:
    if form is Form.CONTROL:
        return instruction.op.name in control.OPS
    if form is Form.LAYER and instruction.op.name in lists.RULES:
        return data_dtypes(instruction) <= MOVABLE | {"object"}
    return has_kernels_for(instruction, form)


def _quicker_in_numpy(segment: Segment) -> list[Instruction]:
    """Return the segment's elementwise ops if it computes only a few, all on narrow integers."""
    ops: list[Instruction] = []
    for piece in segment.pieces:
        if isinstance(piece, FusedLoop) and not piece.spec.per_row:
            ops += piece.instructions
        elif isinstance(piece, FusedLoop | Control) or piece.instruction.lowering_kind == "sum":
            return []
    dtypes = ({name_of(x.dtype) for x in op.inputs + op.outputs} for op in ops)
    is_quicker = len(ops) < _FEWEST_NARROW_OPS and all(x & NARROW_INTEGERS for x in dtypes)
    return ops if is_quicker else []


def _load(tape: CpuTape, address: Int, itemsize: int = 8) -> Int:
    """Return a field of an input's array object, which is never negative."""
    tape.prologue.append(Load(value := variable(0, is_fixed=True), address, itemsize))
    return value


def _define_input(scope: Scope, value: Value, array: Int) -> None:
    """Lower an input, given the address of its array object."""
    tape = scope.tape
    assert isinstance(tape, CpuTape)
    rank, sizes = _load(tape, array + cpython.NDIM, 4), _load(tape, array + cpython.DIMENSIONS)
    if (axes := value.shape.rank) is not None:
        tape.require(equal(rank, axes))
        shape = [_load(tape, sizes + 8 * axis) for axis in range(axes)]
    else:
        tape.require(at_most(rank, PADDED_RANK))
        scope.ranks[value], shape = rank, []
        for from_end in range(PADDED_RANK, 0, -1):
            # For a padding axis the loaded size is ignored, so any readable address will do.
            is_padding = less(rank, from_end)
            size = _load(tape, select(is_padding, array, sizes + 8 * (rank - from_end)))
            shape.append(select(is_padding, 1, size))
    nbytes = product(shape) * value.dtype.itemsize
    buffer = Buffer(_load(tape, array + cpython.DATA), nbytes, is_input=True)
    scope.define(value, AbstractArray.dense(buffer, value.dtype, shape))
