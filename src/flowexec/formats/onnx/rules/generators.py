"""These rules build the ops that generate a tensor: constants, ranges and random numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import is_float
from flowexec.formats.onnx.rules.float_sizes import all_as_integers
from flowexec.formats.onnx.rules.operands import (
    cast,
    count_to,
    scalar,
    shape_of,
    size,
    vector,
    widened,
)
from flowexec.formats.onnx.rules.table import rule
from flowexec.formats.onnx.weights import Weight, read_dtype
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.ranges import arange
from flowexec.kernels.array.sources import constant
from flowexec.kernels.state.sampling import random_categorical, random_normal, random_uniform


@rule("Constant")
def _constant(
    *,
    value: Weight | None = None,
    sparse_value: Weight | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Weight | Tensor:
    if stored := value or sparse_value:
        return stored
    forms: dict[str, tuple[Any, Any]] = {
        "float32": (value_float, value_floats),
        "int64": (value_int, value_ints),
        "object": (value_string, value_strings),
    }
    for dtype, choices in forms.items():
        for given in choices:
            if given is not None:
                return constant(np.array(given, dtype))
    raise InvalidArgumentError("it has no value")


@rule("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: Weight | None = None) -> Tensor:
    fill = np.float32(0) if value is None else value.checked_array().reshape(())
    return add_node("Fill", vector(shape), fill)


@rule("Range", ignore="stash_type")
def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    bounds = [scalar(x) for x in (start, limit, delta)]
    if is_float(start.dtype):
        bounds = all_as_integers(*bounds) or list(map(widened, bounds))
    return cast(arange(*bounds), start.dtype)  # type: ignore[arg-type]


def diagonal_offsets(x: Tensor) -> Tensor:
    """Return a matrix of how far each element of the matrices in `x` lies above the diagonal."""
    return count_to(size(x, -1)) - count_to(size(x, -2))[:, None]


@rule("EyeLike")
def _eye_like(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    return cast(diagonal_offsets(x) == k, read_dtype(dtype) if dtype else x.dtype)


def _seed(seed: float | None) -> int | None:
    """Return ONNX's float seed as an int, by taking its bits."""
    return None if seed is None else int(np.float32(seed).view(np.uint32))


@rule("RandomNormal")
def _normal(
    *, shape: Any, dtype: int, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return random_normal(vector(shape), mean, scale, dtype=read_dtype(dtype), seed=_seed(seed))


@rule("RandomUniform")
def _uniform(
    *, shape: Any, dtype: int, low: float, high: float, seed: float | None = None
) -> Tensor:
    return random_uniform(vector(shape), low, high, dtype=read_dtype(dtype), seed=_seed(seed))


@rule("RandomNormalLike")
def _normal_like(
    x: Tensor, *, mean: float, scale: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    kind = read_dtype(dtype) if dtype else x.dtype
    return random_normal(shape_of(x), mean, scale, dtype=kind, seed=_seed(seed))


@rule("RandomUniformLike")
def _uniform_like(
    x: Tensor, *, low: float, high: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    kind = read_dtype(dtype) if dtype else x.dtype
    return random_uniform(shape_of(x), low, high, dtype=kind, seed=_seed(seed))


@rule("Bernoulli")
def _bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    drawn = _uniform_like(widened(x), low=0, high=1, seed=seed) < widened(x)
    return cast(drawn, read_dtype(dtype) if dtype else x.dtype)


@rule("Multinomial")
def _multinomial(
    logits: Tensor, *, dtype: int, sample_size: int, seed: float | None = None
) -> Tensor:
    return random_categorical(logits, sample_size, dtype=read_dtype(dtype), seed=_seed(seed))
