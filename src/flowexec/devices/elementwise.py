"""CUDA kernels that apply one piece of code to every element of their broadcast inputs.

CuPy's `ElementwiseKernel` does this too, but it is always compiled to flush float32 subnormals to
zero. Sizes and strides are arguments here, so a new shape seldom needs a new kernel.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowexec.core.dtypes import Array, DType
from flowexec.core.memo import Memo

if TYPE_CHECKING:
    from flowexec.devices.gpu import Gpu

C_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
_NAME = "flowexec_fused"
_THREADS = 256
# A thread loads this many elements before it uses the first, so that the loads overlap.
_PER_THREAD = 4
_PER_BLOCK = _THREADS * _PER_THREAD
# A GPU divides 32-bit integers several times faster than 64-bit ones.
_LARGEST_INT32_INDEX = 2**31 - 1 - _PER_BLOCK

_SOURCE = """\
extern "C" __global__ void {name}({parameters}) {{
    const {index} first = ({index})blockIdx.x * {per_block} + threadIdx.x;
{declarations}
    #pragma unroll
    for (int k = 0; k < {per_thread}; ++k) {{
        const {index} i = first + k * {threads} < count ? first + k * {threads} : 0;
{loads}
    }}
    #pragma unroll
    for (int k = 0; k < {per_thread}; ++k) {{
{body}
        if (first + k * {threads} < count) result[first + k * {threads}] = out;
    }}
}}
"""


class KernelSource(NamedTuple):
    """`body` sets `out` from `in0`, `in1` and so on, which are the arrays and then the scalars."""

    arrays: tuple[DType, ...]
    scalars: tuple[DType, ...]
    output: DType
    body: str


class _Launch(NamedTuple):
    """What follows from the shapes and strides of a call's inputs."""

    shape: tuple[int, ...]
    function: Callable[..., None] | None  # An empty result needs none.
    grid: tuple[int]
    numbers: list[Any]  # NumPy's integers, which CuPy passes by value


class ElementwiseKernel:
    """It is compiled when it is first called, and its result is always contiguous."""

    def __init__(self, gpu: Gpu, source: KernelSource) -> None:
        self._gpu, self._source = gpu, source
        self._launches: Memo[_Launch] = Memo()

    def __call__(self, arrays: Sequence[Array], scalars: Sequence[Any]) -> Array:
        key = tuple([(x.shape, x.strides) for x in arrays])
        launch = self._launches.get(key) or self._launches.keep(key, self._prepare(arrays))
        result: Array = self._gpu.xp.empty(launch.shape, self._source.output)
        if launch.function is not None:
            launch.function(launch.grid, (_THREADS,), (result, *arrays, *scalars, *launch.numbers))
        return result

    def _prepare(self, arrays: Sequence[Array]) -> _Launch:
        shape = np.broadcast_shapes(*[x.shape for x in arrays])
        if not (count := math.prod(shape)):
            return _Launch(shape, None, (0,), [])
        sizes, strides = _merged_axes(shape, [_broadcast_strides(x, len(shape)) for x in arrays])
        dense = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        strided = {number: each for number, each in enumerate(strides) if each != dense}
        spans = [sum(abs(a) * (n - 1) for a, n in zip(x, sizes, strict=True)) for x in strides]
        index = np.dtype(np.int32 if max(count, *spans) <= _LARGEST_INT32_INDEX else np.int64)
        numbers = [count, *sizes[1:], *[stride for each in strided.values() for stride in each]]
        text = _cuda_source(self._source, len(sizes), list(strided), C_TYPES[index.name])
        grid = (-(-count // _PER_BLOCK),)
        return _Launch(shape, self._gpu.compile(text, _NAME), grid, list(np.array(numbers, index)))


def _broadcast_strides(array: Array, rank: int) -> list[int]:
    """Return the strides in elements, with 0 for each axis along which `array` is repeated."""
    pairs = zip(array.shape, array.strides, strict=True)
    return [0] * (rank - array.ndim) + [0 if n == 1 else x // array.itemsize for n, x in pairs]


def _merged_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Return the same walk over the fewest axes, since each axis costs a division per element."""
    sizes: list[int] = []
    kept: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if kept and all(each[kept[-1]] == each[axis] * size for each in strides):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return sizes, [[each[axis] for axis in kept] for each in strides]


def _cuda_source(source: KernelSource, rank: int, strided: Sequence[int], index: str) -> str:
    """Write the kernel. The arrays that are not listed in `strided` have the result's layout."""
    types = [C_TYPES[dtype.name] for dtype in source.arrays + source.scalars]
    arrays, output = range(len(source.arrays)), C_TYPES[source.output.name]
    parameters = [
        f"{output}* __restrict__ result",
        *[f"const {types[n]}* __restrict__ array{n}" for n in arrays],
        *[f"const {types[n]} in{n}" for n in range(len(arrays), len(types))],
        f"const {index} count",
        *[f"const {index} size{axis}" for axis in range(1, rank)],
        *[f"const {index} stride{n}_{axis}" for n in strided for axis in range(rank)],
    ]
    loads = []
    if strided:
        loads.append(f"unsigned {index} rest = i;")
        for axis in range(rank - 1, 0, -1):
            loads.append(f"const {index} at{axis} = rest % size{axis}; rest /= size{axis};")
        loads.append(f"const {index} at0 = rest;")
    for n in arrays:
        terms = [f"at{axis} * stride{n}_{axis}" for axis in range(rank)] if n in strided else ["i"]
        loads.append(f"loaded{n}[k] = array{n}[{' + '.join(terms)}];")
    body = [*[f"const {types[n]} in{n} = loaded{n}[k];" for n in arrays], f"{output} out;"]
    return _SOURCE.format(
        name=_NAME,
        parameters=", ".join(parameters),
        index=index,
        threads=_THREADS,
        per_thread=_PER_THREAD,
        per_block=_PER_BLOCK,
        declarations="\n".join(f"    {types[n]} loaded{n}[{_PER_THREAD}];" for n in arrays),
        loads=textwrap.indent("\n".join(loads), " " * 8),
        body=textwrap.indent("\n".join([*body, source.body]), " " * 8),
    )
