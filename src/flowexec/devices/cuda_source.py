"""This module has the C++ that all our CUDA kernels share: conversions and the argument struct.

A kernel has one parameter, a struct whose fields each fill a word of 8 bytes. A launch therefore
passes one array of int64 by value, and a narrower field reads the low bytes of its word.
"""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence

import numpy as np

from flowexec.core.types.dtypes import Array, DType, accumulator, name_of

KERNEL_NAME = "flowexec_kernel"
THREADS = 256  # in each block

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    # These are held as their bits, since NVRTC comes without the headers that define their types.
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
}

_CONVERSIONS = {
    "float16": """\
__device__ float from_float16(unsigned short y) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(y));
    return x;
}
__device__ unsigned short to_float16(float y) {
    unsigned short x;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x) : "f"(y));
    return x;
}
__device__ unsigned short to_float16(double y) {
    unsigned short x;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(x) : "d"(y));
    return x;
}
""",
    "bfloat16": """\
__device__ float from_bfloat16(unsigned short y) { return __int_as_float((unsigned)y << 16); }
__device__ unsigned short to_bfloat16(float y) {
    const unsigned bits = __float_as_int(y);
    return y != y ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ unsigned short to_bfloat16(double y) {
    const float x = y;
    if (x == y || y != y) return to_bfloat16(x);
    // Of the two floats around y, the odd one is never a tie, so y is rounded only once.
    return to_bfloat16(__int_as_float((__float_as_int(x) - (fabs((double)x) > fabs(y))) | 1));
}
""",
}
# A GPU saturates when a float is out of an integer's range. These match NumPy on x86 instead.
_TRUNCATIONS = {
    "int32": """\
template <class T> __device__ int to_int32(T y) {
    return y > -0x1p31f && y < 0x1p31f ? (int)y : ~0x7fffffff;
}
""",
    "int64": """\
template <class T> __device__ long long to_int64(T y) {
    return y > -0x1p63f && y < 0x1p63f ? (long long)y : ~0x7fffffffffffffff;
}
""",
    "uint64": """\
template <class T> __device__ unsigned long long to_uint64(T y) {
    if (y >= 0) return y < 0x1p64f ? (unsigned long long)y : 0;
    return y > -0x1p63f ? (unsigned long long)(long long)y : 1ULL << 63;
}
""",
}


def c_type(dtype: DType) -> str:
    """Return the C++ type of an element in memory."""
    return C_TYPES[name_of(dtype)]


def from_memory(element: str, dtype: DType) -> str:
    """Return C++ for the number that a stored element stands for."""
    return f"from_{name}({element})" if (name := name_of(dtype)) in _CONVERSIONS else element


def to_memory(number: str, dtype: DType, source: DType) -> str:
    """Return C++ that casts a number of the dtype `source` to a stored element of `dtype`."""
    if source.kind == "f" and dtype.kind in "iu":
        way = {"uint64": "uint64", "int64": "int64", "uint32": "int64"}.get(name_of(dtype), "int32")
        return f"({c_type(dtype)})to_{way}({number})"
    if (name := name_of(dtype)) not in _CONVERSIONS:
        return number if dtype == source else f"({c_type(dtype)}){number}"
    return f"to_{name}({'(double)' * (source.kind != 'f')}{number})"


def kernel_source(fields: Sequence[str], body: str) -> str:
    """Return a whole kernel, whose `body` finds the `fields` in the struct `a`."""
    functions = _CONVERSIONS | _TRUNCATIONS
    helpers = "".join(text for name, text in functions.items() if f"_{name}(" in body)
    members = "".join(f"    alignas(8) {field};\n" for field in fields)
    return (
        f"{helpers}struct Arguments {{\n{members}}};\n"
        f'extern "C" __global__ void __launch_bounds__({THREADS}) {KERNEL_NAME}(const Arguments a)'
        f" {{\n{textwrap.indent(body, '    ')}\n}}\n"
    )


def as_struct(words: Array) -> Array:
    """Return a vector of int64 as one record, which CuPy passes to a kernel by value."""
    return words.view(_struct_of(len(words)))


@functools.cache
def _struct_of(count: int) -> DType:
    return np.dtype([("words", np.int64, (count,))])


@functools.cache
def conversion_source(source: DType, target: DType) -> str:
    """Return the kernel that converts a dense array. Its arguments are two addresses and a size."""
    fields = [f"const {c_type(source)}* input", f"{c_type(target)}* output", "long long count"]
    element = to_memory(from_memory("a.input[i]", source), target, accumulator(source))
    body = (
        f"const long long i = (long long)blockIdx.x * {THREADS} + threadIdx.x;\n"
        f"if (i < a.count) a.output[i] = {element};"
    )
    return kernel_source(fields, body)
