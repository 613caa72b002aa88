"""Write the kernel of a loop that reduces rows: a softmax, a layer norm, a sum or a pooling.

Several threads of one block, the *lanes*, share each row. Each reduction is a pass over the row
that recomputes its operand from the inputs, which are then in the cache. The lanes combine their
totals in shared memory, always in the same order, so results repeat exactly.

A few very long rows would leave most of a GPU idle, so each is then split into *parts*, with a
block for each. Blocks cannot wait for each other, so the kernel is launched once more for each
reduction. That *stage* stores the totals of the parts and ends, and later stages add those up.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flowexec.backends.cuda.emitter import CudaEmitter, Variable, apply, literal, loaded, scalar
from flowexec.backends.cuda.kernel import Kernel, Walk
from flowexec.backends.statements import StatementTape
from flowexec.compiler.spec import LoopSpec, Operation
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.integers import ceiling, less, maximum, minimum, product, select
from flowexec.core.types.dtypes import Array, DType
from flowexec.devices.cuda_source import THREADS, c_type, to_memory

# Each pair is the elements per lane, and the most lanes. The second is for rows that lie side by
# side in memory, where neighbouring threads take neighbouring rows so that their reads coalesce.
_ALONG_ROWS, _ACROSS_ROWS = (8, THREADS), (64, THREADS // 8)
# A part has at least this many elements per lane, and splitting stops at this many blocks.
_FEWEST_PER_LANE, _ENOUGH_BLOCKS = 256, 1024


def launch_rows(
    tape: StatementTape,
    spec: LoopSpec,
    depth: int,
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
    outputs: Sequence[AbstractArray],
) -> None:
    """Add the launches of a loop over rows, where a row is the last `depth` axes of the inputs.

    The inputs all have one shape, and the outputs are dense.
    """
    shape, strides, itemsize = inputs[0].shape, inputs[0].strides, inputs[0].itemsize
    rows, length = product(shape[:-depth]), product(shape[-depth:])
    is_across = strides[-1] != itemsize and itemsize in strides[:-depth][-1:]
    lanes = _lane_count(length, *(_ACROSS_ROWS if is_across else _ALONG_ROWS))
    blocks = ceiling(rows, THREADS // lanes)
    wanted = ceiling(_ENOUGH_BLOCKS, maximum(blocks, 1))
    parts = maximum(minimum(length // (lanes * _FEWEST_PER_LANE), wanted), 1)
    writer = _Writer(tape, spec, depth, inputs, lanes, parts, is_across)
    writer.write(scalars, outputs)
    # The index of a lane's last step lies past its row.
    launch = writer.kernel.launch(blocks * parts, rows * length + lanes * parts)
    is_split, words = less(1, parts), launch.words[1:]
    for stage in range(writer.stages):
        tape.add(launch._replace(blocks=launch.blocks * is_split, words=[stage, *words]))
    tape.add(launch._replace(words=[select(is_split, writer.stages, -1), *words]))


def _lane_count(length: Int, per_lane: int, most: int) -> Int:
    """Return the least power of two, up to `most`, that leaves no lane over `per_lane` elements."""
    lanes: Int = 1
    for power in range(1, most.bit_length()):
        lanes = select(less(per_lane << (power - 1), length), 1 << power, lanes)
    return lanes


class _Writer:
    """The writer of the kernel. Its first argument is the stage, or -1 if rows are not split."""

    def __init__(
        self,
        tape: StatementTape,
        spec: LoopSpec,
        depth: int,
        inputs: Sequence[AbstractArray],
        lanes: Int,
        parts: Int,
        is_across: bool,
    ) -> None:
        self.kernel = kernel = Kernel()
        self.stages = 0  # how many stages come before the last
        self._stage = kernel.number("stage", -1, "int")
        self._tape, self._spec, self._inputs = tape, spec, inputs
        self._first_operation = len(spec.inputs) + len(spec.scalars)
        self._of_row: dict[int, Variable] = {}  # by position in the spec
        self._shared: set[str] = set()
        outer, inner = inputs[0].shape[:-depth], inputs[0].shape[-depth:]
        self._parts_shape = [product(outer) * less(1, parts), parts] if parts != 1 else None
        self._length = kernel.number("length", product(inner))
        rows = kernel.number("rows", product(outer))
        lane, slot, gap = (
            ("threadIdx.x / per_block", "threadIdx.x % per_block", "per_block")
            if is_across
            else ("threadIdx.x % lanes", "threadIdx.x / lanes", "1")
        )
        kernel.write(
            f"const int lanes = {kernel.number('lanes', lanes, 'int')};",
            f"const int parts = {1 if parts == 1 else kernel.number('parts', parts, 'int')};",
            f"const int per_block = {THREADS} / lanes, part = blockIdx.x % parts;",
            f"const int lane = {lane}, gap = {gap};  // between the threads of a row",
            f"const Index place = (Index)(blockIdx.x / parts) * per_block + {slot};",
            # A thread that has no row must still reach every barrier.
            f"const Index row = place < {rows} ? place : 0;",
            f"const Index end = place < {rows} ? {self._length} : 0;",
        )
        for n, offset in enumerate(Walk(kernel, outer, inputs).offsets("row")):
            start = f"{kernel.pointer(inputs[n])} + ({offset})"
            kernel.write(f"const {c_type(inputs[n].dtype)}* __restrict__ row{n} = {start};")
        self._cells = Walk(kernel, inner, [x.restrided(inner, x.strides[-depth:]) for x in inputs])

    def write(self, scalars: Sequence[Array], outputs: Sequence[AbstractArray]) -> None:
        kernel, spec = self.kernel, self._spec
        self._of_row |= {i: scalar(kernel, x) for i, x in enumerate(scalars, len(spec.inputs))}
        for position, operation in enumerate(spec.operations, self._first_operation):
            if operation.reduces:
                self._of_row[position] = self._reduce(operation)
            elif position in spec.per_row:
                operands = [self._of_row[i] for i in operation.operands]
                self._of_row[position] = apply(kernel, operation, operands)
        targets = [(i, x) for (i, _), x in zip(spec.outputs, outputs, strict=True)]
        for position, x in targets:
            if position in spec.per_row:
                store = self._store(x, "row", self._of_row[position])
                kernel.write(f"if (lane == 0 && part == 0 && end) {store}")
        if whole := [(i, x) for i, x in targets if i not in spec.per_row]:
            with self._pass([i for i, _ in whole]) as values:
                for position, x in whole:
                    kernel.write(self._store(x, "row * end + j", values[position]))

    def _store(self, x: AbstractArray, offset: str, value: Variable) -> str:
        element = to_memory(value.name, x.dtype, value.dtype)
        return f"{self.kernel.pointer(x, is_written=True)}[{offset}] = {element};"

    @contextlib.contextmanager
    def _pass(self, wanted: Sequence[int], stop: str = "end") -> Iterator[dict[int, Variable]]:
        """Write a loop over the row, and yield its values, which include those that are wanted."""
        kernel, spec, needed = self.kernel, self._spec, set(wanted)
        operations = list(enumerate(spec.operations, self._first_operation))
        for position, operation in reversed(operations):
            if position in needed and position not in self._of_row:
                needed.update(operation.operands)
        values = self._of_row.copy()
        with kernel.block(f"for (Index j = part * lanes + lane; j < {stop}; j += parts * lanes)"):
            for n, offset in enumerate(self._cells.offsets("j")):
                if n in needed:
                    stored = self._inputs[n].dtype
                    values[n] = loaded(kernel, f"row{n}[{offset}]", stored, spec.inputs[n])
            for position, operation in operations:
                if position in needed and position not in values:
                    operands = [values[i] for i in operation.operands]
                    values[position] = apply(kernel, operation, operands)
            yield values

    def _reduce(self, operation: Operation) -> Variable:
        """Write the pass for one reduction, and return its result, which every lane then has."""
        kernel, how, [operand] = self.kernel, str(operation.rule), operation.operands
        e, name = CudaEmitter(kernel, operation.dtype), kernel.name("total")
        combine = {"max": e.maximum, "min": e.minimum}.get(how, e.add)
        is_stored = f"{self._stage} > {self.stages}"
        place = kernel.reserve_line()  # The dtype of the total follows from the lines after it.
        with self._pass(
            [operand], f"({is_stored} ? 0 : end)" if self._parts_shape else "end"
        ) as values:
            x = values[operand]
            total = Variable(name, _total_dtype(how, x.dtype))
            kernel.write(f"{total} = {combine(total, Variable(x.name, total.dtype))};")
        kernel.fill_line(place, f"{c_type(total.dtype)} {total} = {_neutral(how, total.dtype)};")
        if self._parts_shape is None:
            self._combine_lanes(total, combine)
        else:
            stored = kernel.pointer(
                self._tape.empty(self._parts_shape, total.dtype), is_written=True
            )
            with kernel.block(f"for (int j = lane; {is_stored} && j < parts; j += lanes)"):
                earlier = e.let(total.dtype, f"{stored}[row * parts + j]")
                kernel.write(f"{total} = {combine(total, earlier)};")
            self._combine_lanes(total, combine)
            with kernel.block(f"if ({self._stage} == {self.stages})"):
                kernel.write(
                    f"if (lane == 0 && end) {stored}[row * parts + part] = {total};", "return;"
                )
            self.stages += 1
        divisor = f" / {self._length}" * (how == "mean")
        return e.rounded(e.let(x.dtype, f"({c_type(x.dtype)})({total}{divisor})"))

    def _combine_lanes(self, total: Variable, combine: Callable[..., Variable]) -> None:
        """Set each lane's `total` to that of all the lanes of its row."""
        kernel, shared = self.kernel, f"shared_{total.dtype.name}"
        if shared not in self._shared:
            self._shared.add(shared)
            kernel.write(f"__shared__ {c_type(total.dtype)} {shared}[{THREADS}];")
        own, other = (
            Variable(f"{shared}[threadIdx.x{x}]", total.dtype) for x in ("", " + half * gap")
        )
        kernel.write(f"{own} = {total};", "__syncthreads();")
        with kernel.block("for (int half = lanes / 2; half; half /= 2)"):
            with kernel.block("if (lane < half)"):
                kernel.write(f"{own} = {combine(own, other)};")
            kernel.write("__syncthreads();")
        kernel.write(f"{total} = {shared}[threadIdx.x - lane * gap];")
        kernel.write("__syncthreads();")  # The next reduction writes to the same memory.


def _total_dtype(how: str, dtype: DType) -> DType:
    """Return the dtype of a running total.

    A lane adds its terms in order, so sums use 64 bits. Memory bandwidth still limits the speed.
    """
    return dtype if how in ("max", "min") else np.dtype(f"{dtype.kind}8")


def _neutral(how: str, dtype: DType) -> str:
    highest = math.inf if dtype.kind == "f" else np.iinfo(dtype).max
    return literal({"max": -highest, "min": highest}.get(how, 0), dtype)
