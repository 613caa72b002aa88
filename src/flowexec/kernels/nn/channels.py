"""Find the channel axis of a data format, and check vectors that hold a number for each channel."""

from __future__ import annotations

from typing import Literal, TypeAlias

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.inputs import require_rank

DataFormat: TypeAlias = Literal["NHWC", "NCHW"]
DATA_FORMAT = "data_format: {'NHWC', 'NCHW'} = 'NHWC'"
DATA_FORMAT_3D = "data_format: {'NDHWC', 'NCDHW'} = 'NDHWC'"


def channel_axis(data_format: str) -> int:
    return -1 if data_format.endswith("C") else 1


def channels_last(data_format: str) -> tuple[list[int], list[int]]:
    """Return the permutation that puts the channels last, and the one that puts them back."""
    last = data_format.replace("C", "") + "C"
    return list(map(data_format.index, last)), list(map(last.index, data_format))


def with_layout(shape: Shape, what: str, axes: str) -> Shape:
    """Return `shape` with a dimension for each letter of `axes`, and refuse any other rank."""
    if shape.rank not in (None, len(axes)):
        raise InvalidArgumentError(
            f"{what} must have {len(axes)} dimensions ({axes}), but has shape {shape}"
        )
    return shape.with_rank(len(axes))


def with_channels(shape: Shape, data_format: str, **vectors: Shape) -> Shape:
    """Return `shape` refined by `vectors`, each of which must have an element for every channel."""
    axis = channel_axis(data_format)
    channels = shape[axis]
    for what, vector in vectors.items():
        require_rank(vector, what, 1)
        if d.provably_differ(channels, vector[0]):
            raise InvalidArgumentError(
                f"{what} has {vector[0]} elements, but there are {channels} channels"
            )
        channels = d.most_precise(channels, vector[0])
    if shape.dims is None:
        return shape
    dims = list(shape.dims)
    dims[axis] = channels
    return Shape(dims)


def along_channels(vector: Array, x: Array, data_format: str) -> Array:
    """Reshape `vector` so that it broadcasts against the channels of `x`."""
    axis = channel_axis(data_format)
    if vector.shape != (x.shape[axis],):
        raise InvalidArgumentError(f"expected a number for each of {x.shape[axis]} channels")
    return vector if axis == -1 else vector.reshape(vector.shape + (1,) * (x.ndim - 2))
