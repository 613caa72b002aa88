"""Run matrix products on cuBLAS, through the bindings and the handles that CuPy keeps.

`cupy.matmul` would copy a batch whose rows have gaps, widen one of float16, and refuse bfloat16.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from flowexec.core.types.dtypes import DType, accumulator, name_of

# These numbers are CUDA's `cudaDataType`, `cublasComputeType_t` and `cublasGemmAlgo_t`.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1

# cuBLAS works out `1 * product + 0 * result`, and takes both numbers by address.
_ONE_AND_ZERO = {size: np.array([1, 0], f"f{size}") for size in (4, 8)}


def multiply(cupy: ModuleType, dtype: DType, words: Sequence[int]) -> None:
    """Queue a batch of products of `dtype`. The result is dense, in the accumulator's dtype.

    `words` starts with the batch count, the rows, the inner dimension, the columns and the result's
    address. Each operand then has its address, whether it is transposed, its leading dimension, and
    the stride between its matrices. The last two count elements.
    """
    batches, rows, length, columns, result = words[:5]
    (a, a_flips, a_line, a_matrix), (b, b_flips, b_line, b_matrix) = words[5:9], words[9:]
    if not batches * rows * columns:
        return
    kind, wide = _DATA_TYPES[name_of(dtype)], accumulator(dtype)
    one = _ONE_AND_ZERO[wide.itemsize].ctypes.data
    # cuBLAS reads by columns, and so sees each matrix transposed. The sides therefore swap.
    cupy.cuda.cublas.gemmStridedBatchedEx(
        cupy.cuda.get_cublas_handle(),
        *(b_flips, a_flips, columns, rows, length, one),
        *(b, kind, b_line, b_matrix),
        *(a, kind, a_line, a_matrix),
        *(one + wide.itemsize, result, _DATA_TYPES[wide.name], columns, rows * columns),
        *(batches, _compute_type(dtype), _DEFAULT_ALGORITHM),
    )


def _compute_type(dtype: DType) -> int:
    if dtype == np.float32 and os.environ.get("CUPY_TF32") == "1":
        return _COMPUTE_32F_FAST_TF32
    return _COMPUTE_64F if dtype == np.float64 else _COMPUTE_32F
