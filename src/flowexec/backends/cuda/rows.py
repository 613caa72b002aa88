"""The kernel of a loop that reduces rows: a softmax, a layer norm, a sum or a pooling.

Several threads of one block, the *lanes*, share each row. Each reduction is a pass over the row
that works out its operand afresh from the inputs, which are then in the cache. The lanes combine
their parts in shared memory, always in the same order, so results repeat exactly.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from flowexec.backends.cuda.emitter import CudaEmitter, Variable, apply, literal, loaded, scalar
from flowexec.backends.cuda.kernel import Kernel, KernelLaunch, Walk
from flowexec.compiler.spec import LoopSpec, Operation
from flowexec.core.dtypes import Array, DType
from flowexec.core.lowering import AbstractArray, Int, Tape
from flowexec.core.lowering.integers import at_most, ceiling, less, maximum, product, select
from flowexec.devices.cuda_source import THREADS, c_type, to_memory

# The elements for each lane, and the most lanes. Where neighbouring rows lie side by side in
# memory, neighbouring threads take those, so that they read together.
_ALONG_ROWS, _ACROSS_ROWS = (8, THREADS), (64, THREADS // 8)
# A few very long rows would leave most of a GPU idle, so they are left to the plain kernels.
_MOST_PER_LANE, _ENOUGH_BLOCKS = 1024, 64


def reduce_rows(
    tape: Tape,
    spec: LoopSpec,
    depth: int,
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
    outputs: Sequence[AbstractArray],
) -> KernelLaunch:
    """A row is the last `depth` axes of the inputs, which have one shape. Outputs are dense."""
    first = inputs[0]
    rows, length = product(first.shape[:-depth]), product(first.shape[-depth:])
    is_across = (
        first.itemsize != first.strides[-1] and first.itemsize in first.strides[:-depth][-1:]
    )
    lanes = _lane_count(length, *(_ACROSS_ROWS if is_across else _ALONG_ROWS))
    blocks = ceiling(rows, THREADS // lanes)
    tape.require(maximum(at_most(length, lanes * _MOST_PER_LANE), at_most(_ENOUGH_BLOCKS, blocks)))
    writer = _Writer(spec, depth, inputs, lanes, is_across)
    writer.write(scalars, outputs)
    return writer.kernel.launch(blocks, rows * length)


def _lane_count(length: Int, per_lane: int, most: int) -> Int:
    """Return a power of two."""
    lanes: Int = 1
    for power in range(1, most.bit_length()):
        lanes = select(less(per_lane << (power - 1), length), 1 << power, lanes)
    return lanes


class _Writer:
    def __init__(
        self,
        spec: LoopSpec,
        depth: int,
        inputs: Sequence[AbstractArray],
        lanes: Int,
        is_across: bool,
    ) -> None:
        self.kernel = kernel = Kernel()
        self._spec, self._inputs = spec, inputs
        self._first_operation = len(spec.inputs) + len(spec.scalars)
        self._of_row: dict[int, Variable] = {}  # by position in the spec
        self._shared: set[str] = set()
        outer, inner = inputs[0].shape[:-depth], inputs[0].shape[-depth:]
        self._length, rows = (
            kernel.number("length", product(inner)),
            kernel.number("rows", product(outer)),
        )
        lane, slot, gap = (
            ("threadIdx.x / per_block", "threadIdx.x % per_block", "per_block")
            if is_across
            else ("threadIdx.x % lanes", "threadIdx.x / lanes", "1")
        )
        kernel.write(
            f"const int lanes = {kernel.number('lanes', lanes, 'int')};",
            f"const int per_block = {THREADS} / lanes;",
            f"const int lane = {lane}, gap = {gap};  // between the threads of a row",
            f"const Index place = (Index)blockIdx.x * per_block + {slot};",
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
                kernel.write(f"if (lane == 0 && end) {store}")
        if whole := [(i, x) for i, x in targets if i not in spec.per_row]:
            with self._pass([i for i, _ in whole]) as values:
                for position, x in whole:
                    kernel.write(self._store(x, "row * end + j", values[position]))

    def _store(self, x: AbstractArray, offset: str, value: Variable) -> str:
        element = to_memory(value.name, x.dtype, value.dtype)
        return f"{self.kernel.pointer(x, is_written=True)}[{offset}] = {element};"

    @contextlib.contextmanager
    def _pass(self, wanted: Sequence[int]) -> Iterator[dict[int, Variable]]:
        """Write a loop over the row, and yield its values, which include those that are wanted."""
        kernel, spec, needed = self.kernel, self._spec, set(wanted)
        operations = list(enumerate(spec.operations, self._first_operation))
        for position, operation in reversed(operations):
            if position in needed and position not in self._of_row:
                needed.update(operation.operands)
        values = self._of_row.copy()
        with kernel.block("for (Index j = lane; j < end; j += lanes)"):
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
        kernel, how, [operand] = self.kernel, str(operation.rule), operation.operands
        e, name = CudaEmitter(kernel, operation.dtype), kernel.name("total")
        combine = {"max": e.maximum, "min": e.minimum}.get(how, e.add)
        place = kernel.reserve_line()  # The dtype of the total follows from the lines after it.
        with self._pass([operand]) as values:
            x = values[operand]
            total = Variable(name, _total_dtype(how, x.dtype))
            kernel.write(f"{total} = {combine(total, Variable(x.name, total.dtype))};")
        kernel.fill_line(place, f"{c_type(total.dtype)} {total} = {_neutral(how, total.dtype)};")
        parts = f"parts_{total.dtype.name}"
        if parts not in self._shared:
            self._shared.add(parts)
            kernel.write(f"__shared__ {c_type(total.dtype)} {parts}[{THREADS}];")
        kernel.write(f"{parts}[threadIdx.x] = {total};", "__syncthreads();")
        with kernel.block("for (int half = lanes / 2; half; half /= 2)"):
            with kernel.block("if (lane < half)"):
                own = Variable(f"{parts}[threadIdx.x]", total.dtype)
                other = e.let(total.dtype, f"{parts}[threadIdx.x + half * gap]")
                kernel.write(f"{own} = {combine(own, other)};")
            kernel.write("__syncthreads();")
        divisor = f" / {self._length}" * (how == "mean")
        result = e.let(x.dtype, f"({c_type(x.dtype)})({parts}[threadIdx.x - lane * gap]{divisor})")
        kernel.write("__syncthreads();")  # The next reduction writes to the same memory.
        return e.rounded(result)


def _total_dtype(how: str, dtype: DType) -> DType:
    """A lane adds its terms in order, so it does that in 64 bits. Memory is still the limit."""
    return dtype if how in ("max", "min") else np.dtype(f"{dtype.kind}8")


def _neutral(how: str, dtype: DType) -> str:
    highest = math.inf if dtype.kind == "f" else np.iinfo(dtype).max
    return literal({"max": -highest, "min": highest}.get(how, 0), dtype)
