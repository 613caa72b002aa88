"""The devices that nodes can run on: their names, and finding one by name."""

from __future__ import annotations

import functools
import importlib
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, NotFoundError
from flowexec.core.types.dtypes import Array

if TYPE_CHECKING:
    from flowexec.devices.gpu import Gpu

CPU, GPU = "CPU", "GPU"
_DLPACK_CUDA = 2, 13  # plain and managed memory


class Unplaced(str):
    """The device of a node that was given none: the CPU, unless its session has another."""

    __slots__ = ()


UNPLACED = Unplaced(CPU)


def canonical_device(name: str) -> str:
    """`CPU` or `GPU:1`, from any case, and from TensorFlow's `/device:GPU:1` too."""
    match = re.fullmatch(r"/?(?:DEVICE:)?([A-Z][A-Z_]*)(?::(\d+))?", str(name).upper())
    if not isinstance(name, str) or match is None:
        raise InvalidArgumentError(f'{name!r} is not a device; write one like "CPU" or "GPU:1"')
    return f"{match[1]}:{int(match[2])}" if int(match[2] or 0) else match[1]


def device_kind(name: str) -> str:
    return name.partition(":")[0]


@functools.cache
def find_gpu(name: str) -> Gpu:
    """The first call imports CuPy."""
    from flowexec.devices.gpu import Gpu

    kind, _, index = name.partition(":")
    if kind != GPU:
        raise NotFoundError(f"there is no device {name}; nodes run on the CPU or on a GPU")
    return Gpu(name, int(index or 0))


def current_gpu() -> Gpu:
    """Return the GPU that a GPU's kernel is running on."""
    index = importlib.import_module("cupy").cuda.runtime.getDevice()
    return find_gpu(canonical_device(f"{GPU}:{index}"))


def device_of(value: Any) -> str:
    """Where a value lives, by DLPack's account."""
    if type(value) is np.ndarray or not hasattr(type(value), "__dlpack_device__"):
        return CPU
    try:
        kind, index = value.__dlpack_device__()
    except (
        Exception
    ):  # Arrow raises for text or nulls. Converting it will say if anything is wrong.
        return CPU
    return canonical_device(f"{GPU}:{index}") if kind in _DLPACK_CUDA else CPU


def on_host(array: Array) -> Array:
    """`array`, or if it is on a GPU, a copy. That waits for the GPU."""
    device = device_of(array)
    return array if device == CPU else find_gpu(device).download(array)
