"""Write the kernels in which each thread computes a few elements alone: loops, copies, gathers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flowexec.backends.cuda.emitter import Variable, apply, loaded, scalar
from flowexec.backends.cuda.kernel import Kernel, KernelLaunch, Walk
from flowexec.compiler.spec import LoopSpec
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.integers import ceiling, product
from flowexec.core.types.dtypes import Array
from flowexec.devices.cuda_source import THREADS, c_type, to_memory

# A thread loads this many elements before it uses the first, so that the loads overlap.
_PER_THREAD = 4
PER_BLOCK = THREADS * _PER_THREAD

# A body takes each input's element and the flat index, and returns each output's stored element.
_Body = Callable[[list[str], str], list[str]]


def _map(
    kernel: Kernel, inputs: Sequence[AbstractArray], outputs: Sequence[AbstractArray], body: _Body
) -> KernelLaunch:
    """Return the launch that applies `body` to each element. All the arrays have one shape."""
    shape, each = outputs[0].shape, f"for (int k = 0; k < {_PER_THREAD}; ++k)"
    count, walk = kernel.number("count", product(shape)), Walk(kernel, shape, [*inputs, *outputs])
    kernel.write(f"const Index first = (Index)blockIdx.x * {PER_BLOCK} + threadIdx.x;")
    kernel.write(*[f"{c_type(x.dtype)} loaded{n}[{_PER_THREAD}];" for n, x in enumerate(inputs)])
    if inputs:
        kernel.write("#pragma unroll")
        with kernel.block(each):
            kernel.write(
                f"const Index i = first + k * {THREADS} < {count} ? first + k * {THREADS} : 0;"
            )
            for n, offset in enumerate(walk.offsets("i", slice(len(inputs)))):
                kernel.write(f"loaded{n}[k] = {kernel.pointer(inputs[n])}[{offset}];")
    kernel.write("#pragma unroll")
    with kernel.block(each):
        kernel.write(f"const Index i = first + k * {THREADS};", f"if (i >= {count}) return;")
        elements = body([f"loaded{n}[k]" for n in range(len(inputs))], "i")
        offsets = walk.offsets("i", slice(len(inputs), None))
        for x, offset, element in zip(outputs, offsets, elements, strict=True):
            kernel.write(f"{kernel.pointer(x, is_written=True)}[{offset}] = {element};")
    return kernel.launch(ceiling(product(shape), PER_BLOCK), product(shape))


def loop(
    spec: LoopSpec,
    inputs: Sequence[AbstractArray],
    scalars: Sequence[Array],
    outputs: Sequence[AbstractArray],
) -> KernelLaunch:
    """Return the launch of a fused loop that has no reductions."""
    kernel = Kernel()

    def body(elements: list[str], index: str) -> list[str]:
        pairs = zip(elements, inputs, spec.inputs, strict=True)
        values: list[Variable] = [loaded(kernel, name, x.dtype, dtype) for name, x, dtype in pairs]
        values += [scalar(kernel, x) for x in scalars]
        for operation in spec.operations:
            values.append(apply(kernel, operation, [values[i] for i in operation.operands]))
        return [to_memory(values[i].name, dtype, values[i].dtype) for i, dtype in spec.outputs]

    return _map(kernel, inputs, outputs, body)


def copy(target: AbstractArray, source: AbstractArray) -> KernelLaunch:
    return _map(Kernel(), [_as_bits(source)], [_as_bits(target)], lambda elements, index: elements)


def count(start: Int, step: Int, result: AbstractArray) -> KernelLaunch:
    """Return the launch that fills a vector with evenly spaced integers."""
    kernel = Kernel()
    # These are unsigned, since a product may wrap around on the way to a sum that fits.
    first, gap = (kernel.number("term", x, "unsigned long long") for x in (start, step))
    kind = c_type(result.dtype)
    return _map(kernel, [], [result], lambda _, index: [f"({kind})({first} + {index} * {gap})"])


def store(elements: Array, result: AbstractArray) -> KernelLaunch:
    """Return the launch that writes symbolic integers, which travel as its arguments."""
    kernel = Kernel()
    output, kind = kernel.pointer(result, is_written=True), c_type(result.dtype)
    kernel.write("if (threadIdx.x) return;")
    for index, value in enumerate(elements.flat):
        kernel.write(f"{output}[{index}] = ({kind}){kernel.number('value', value, 'long long')};")
    return kernel.launch(1, elements.size)


def gather(
    table: AbstractArray,
    indices: AbstractArray,
    picked: tuple[Int, Int],
    result: AbstractArray,
    is_bad: AbstractArray,
) -> KernelLaunch:
    """Return the launch that reads `table`, offset by each index along the gathered axis.

    `picked` is the size and the stride of that axis. A bad index gives 0, and sets `is_bad`.
    """
    kernel, table = Kernel(), _as_bits(table)
    walk, source = Walk(kernel, result.shape, [table]), kernel.pointer(table)
    size = kernel.number("size", picked[0], "long long")
    stride = kernel.number("stride", picked[1] // table.itemsize)

    def body(elements: list[str], index: str) -> list[str]:
        [offset], [picks] = walk.offsets(index), elements
        kernel.write(
            f"const bool is_good = {picks} >= 0 && {picks} < {size};",
            f"if (!is_good) *{kernel.pointer(is_bad, is_written=True)} = 1;",
        )
        return [f"is_good ? {source}[{offset} + (Index){picks} * {stride}] : 0"]

    return _map(kernel, [indices], [_as_bits(result)], body)


def _as_bits(x: AbstractArray) -> AbstractArray:
    """Return `x` as unsigned integers, so that all dtypes of one width share their kernels."""
    return AbstractArray(x.buffer, np.dtype(f"u{x.itemsize}"), x.shape, x.strides, x.offset)
