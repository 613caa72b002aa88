"""This package names the devices that nodes can run on, and drives NVIDIA's GPUs through CuPy.

A device is known by its canonical name, such as `CPU`, `GPU` or `GPU:1`. CuPy is imported only when
a GPU is first looked up, and all work for one GPU is queued on one stream, in order.

This module handles the names. Read `gpu` next, which runs code on a GPU and copies arrays to and
from it. `arrays` has operations for an array on any device, `uploads` caches constants on a GPU,
and `deferred_checks` postpones reading error flags. `cuda_source` and `cublas` serve the kernels
and the matrix products of the CUDA back end.
"""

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
    """Return a name like `CPU` or `GPU:1`, given one in any case or like `/device:GPU:1`."""
    match = re.fullmatch(r"/?(?:DEVICE:)?([A-Z][A-Z_]*)(?::(\d+))?", str(name).upper())
    if not isinstance(name, str) or match is None:
        raise InvalidArgumentError(f'{name!r} is not a device; write one like "CPU" or "GPU:1"')
    return f"{match[1]}:{int(match[2])}" if int(match[2] or 0) else match[1]


def device_kind(name: str) -> str:
    """Return a canonical name without its index."""
    return name.partition(":")[0]


@functools.cache
def find_gpu(name: str) -> Gpu:
    """Return the GPU with this canonical name. The first call imports CuPy."""
    from flowexec.devices.gpu import Gpu

    kind, _, index = name.partition(":")
    if kind != GPU:
        raise NotFoundError(f"there is no device {name}; nodes run on the CPU or on a GPU")
    return Gpu(name, int(index or 0))


def current_gpu() -> Gpu:
    """Return this thread's current GPU, which inside a GPU kernel is the one that it runs on."""
    index = importlib.import_module("cupy").cuda.runtime.getDevice()
    return find_gpu(canonical_device(f"{GPU}:{index}"))


def device_of(value: Any) -> str:
    """Return the device that a value is on, as its `__dlpack_device__` reports."""
    if type(value) is np.ndarray or not hasattr(type(value), "__dlpack_device__"):
        return CPU
    try:
        kind, index = value.__dlpack_device__()
    except Exception:
        # Arrow raises for text or nulls. Converting the value will report any real problem.
        return CPU
    return canonical_device(f"{GPU}:{index}") if kind in _DLPACK_CUDA else CPU


def on_host(array: Array) -> Array:
    """Return `array`, or a copy on the host if it is on a GPU. Copying waits for the GPU."""
    device = device_of(array)
    return array if device == CPU else find_gpu(device).download(array)
