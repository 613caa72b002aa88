"""`cublasGemmStridedBatchedEx` on NumPy, as NVIDIA's manual describes it."""

import ctypes
from typing import NamedTuple

import ml_dtypes
import numpy as np

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTE_TYPES = {68: "32F", 70: "64F", 77: "32F_FAST_TF32"}
# The compute type, and the dtypes of the sides and of the result.
_SUPPORTED = {
    ("32F", "float16", "float16"),
    ("32F", "float16", "float32"),
    ("32F", "bfloat16", "bfloat16"),
    ("32F", "bfloat16", "float32"),
    ("32F", "float32", "float32"),
    ("32F_FAST_TF32", "float32", "float32"),
    ("64F", "float64", "float64"),
}


class Product(NamedTuple):
    compute_type: str
    dtype: str
    batches: int


def _matrices(address, kind, leading, stride, batches, rows, columns):
    """Return matrices that are stored column by column."""
    dtype = np.dtype(_DTYPES[kind])
    if not (max(rows, 1) <= leading < 2**31 and stride >= 0):
        raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
    assert address % dtype.itemsize == 0, "a misaligned address"
    count = (batches - 1) * stride + (columns - 1) * leading + rows
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    steps = [dtype.itemsize * x for x in (stride, 1, leading)]
    return np.ndarray((batches, rows, columns), dtype, memory, strides=steps)


def gemm_strided_batched(capability, flips_a, flips_b, m, n, k, alpha, *others):
    """Set each C to `alpha * op(A) @ op(B) + beta * C`."""
    assert all(type(x) is int for x in (flips_a, flips_b, m, n, k, alpha, *others))
    a, b, beta, c = others[:4], others[4:8], others[8], others[9:13]
    batches, compute, algorithm = others[13:]
    assert min(m, n, k, batches) > 0
    assert algorithm == -1
    left, right = (
        _matrices(*x, batches, *shape[::-1]).mT if flips else _matrices(*x, batches, *shape)
        for x, flips, shape in [(a, flips_a, (m, k)), (b, flips_b, (k, n))]
    )
    result, compute_type = _matrices(*c, batches, m, n), _COMPUTE_TYPES[compute]
    is_supported = (compute_type, left.dtype.name, result.dtype.name) in _SUPPORTED
    if not is_supported or a[1] != b[1] or (left.dtype.name == "bfloat16" and capability < 80):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    assert not any(np.may_share_memory(result, x) for x in (left, right))
    wide, scalar = (np.float64, ctypes.c_double) if compute == 70 else (np.float32, ctypes.c_float)
    alpha, beta = (scalar.from_address(x).value for x in (alpha, beta))
    sums = alpha * (left.astype(wide) @ right.astype(wide))
    result[...] = sums + beta * result if beta else sums
    return Product(compute_type, left.dtype.name, batches)
