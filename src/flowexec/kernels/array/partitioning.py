"""Define the ops that partition rows by an id, and that merge them again."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import new_dim
from flowexec.kernels.math.segments import row_shape
from flowexec.kernels.value_functions import rearranged


def _partition_shape(c: InferenceContext) -> None:
    if row := row_shape(c.input(0), c.input(1), "partitions"):
        for index in range(c.num_outputs):
            c.set_output(index, [new_dim(c, f"n{index}"), *row])


@builtin(
    "DynamicPartition",
    inputs=["data: T", "partitions: int32"],
    outputs=["outputs: num_partitions * T"],
    attrs=["num_partitions: int >= 1", "T: type"],
    shape_fn=_partition_shape,
)
def _partition(data: Array, partitions: Array, *, xp: ModuleType, num_partitions: int) -> Any:
    row_shape(Shape(data.shape), Shape(partitions.shape), "partitions")
    ids = partitions.ravel()
    if (stray := ids[(ids < 0) | (ids >= num_partitions)]).size:
        raise InvalidArgumentError(f"there is no partition {stray[0]} among {num_partitions}")
    rows = data.reshape(len(ids), *data.shape[partitions.ndim :])
    ends = xp.bincount(ids, minlength=num_partitions).cumsum()
    return [rows[part] for part in xp.split(ids.argsort(kind="stable"), ends[:-1])]


def _stitched_row(shapes: Sequence[Shape]) -> Shape:
    """Return the shape of a merged row, given those of all the indices and then all the data."""
    count = len(shapes) // 2
    rows = [
        row_shape(data, ids, "indices")
        for ids, data in zip(shapes[:count], shapes[count:], strict=True)
    ]
    return functools.reduce(Shape.merge, rows)


def _stitched_count(indices: Sequence[Array]) -> int:
    if (first := min(int(ids.min(initial=0)) for ids in indices)) < 0:
        raise InvalidArgumentError(f"an index cannot be negative, but got {first}")
    return max(int(ids.max(initial=-1)) for ids in indices) + 1


def _stitch_shape(c: InferenceContext) -> None:
    if row := _stitched_row(list(map(c.input, range(c.num_inputs)))):
        count = c.num_inputs // 2
        known = [ids for ids in map(c.input_value, range(count)) if ids is not None]
        c.set_output(0, [_stitched_count(known) if len(known) == count else new_dim(c, "n"), *row])


def _stitch(*inputs: Array, xp: ModuleType) -> Any:
    row, count = _stitched_row([Shape(x.shape) for x in inputs]), len(inputs) // 2
    indices, parts, dtype = inputs[:count], inputs[count:], inputs[-1].dtype
    merged = xp.full((_stitched_count(indices), *row), scalar_of(0, dtype), dtype)
    for ids, data in zip(indices, parts, strict=True):  # Of rows with one index, the last wins.
        merged[ids.ravel()] = data.reshape(ids.size, *merged.shape[1:])
    return merged


def _stitch_value(c: InferenceContext) -> Any:
    data = range(c.num_inputs // 2, c.num_inputs)
    merged = rearranged(c, functools.partial(_stitch, xp=np), data)
    # Positions that no index names were filled with the zero of objects, which is empty text.
    return None if merged is None else np.where(merged == scalar_of(0, merged.dtype), 0, merged)


for _name in ("DynamicStitch", "ParallelDynamicStitch"):
    builtin(
        _name,
        inputs=["indices: N * int32", "data: N * T"],
        outputs=["merged: T"],
        attrs=["N: int >= 1", "T: type"],
        shape_fn=_stitch_shape,
        value_fn=_stitch_value,
        cost=lambda inputs, output: sum(map(math.prod, [*inputs, output])),
    )(_stitch)
