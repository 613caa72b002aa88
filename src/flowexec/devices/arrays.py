"""These are the operations that the engine itself applies to arrays on any device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import read_only
from flowexec.devices import CPU, device_of, find_gpu, on_host

T = TypeVar("T")


def any_on_a_gpu(arrays: Iterable[Array]) -> bool:
    """Return whether any array is on a GPU. Work on one may block, so must stay off event loops."""
    return any(device_of(x) != CPU for x in arrays)


def on_device(device: str, array: Array) -> Array:
    """Return a host array on `device`, uploading it if that is a GPU."""
    return array if device == CPU else find_gpu(device).upload(array)


def call_with_xp(array: Array, fn: Callable[..., T], *arguments: Any) -> T:
    """Return `fn(xp, *arguments)`, where `xp` is NumPy or CuPy to suit the device of `array`."""
    if (device := device_of(array)) == CPU:
        return fn(np, *arguments)
    gpu = find_gpu(device)
    result: T = gpu.run_pure(fn, gpu.xp, *arguments)
    return result


def concatenate(arrays: Sequence[Array]) -> Array:
    """Join arrays that are on one device along their first axis."""
    if type(arrays[0]) is np.ndarray:
        return np.concatenate(arrays)
    joined: Array = call_with_xp(arrays[0], lambda xp: xp.concatenate(arrays))
    return joined


class Unstacked:
    """Rows on a GPU that will be stacked later, by a thread that is allowed to wait for the GPU."""

    def __init__(self, rows: Sequence[Array]) -> None:
        self.rows, self.dtype, self.shape = rows, rows[0].dtype, (len(rows), *rows[0].shape)
        self.ndim = len(self.shape)

    def __array__(self, *arguments: object, **keywords: object) -> Array:
        return np.stack(list(map(on_host, self.rows)))


def stack_later(rows: Sequence[Array]) -> Any:
    """Stack rows that are on the host, or wrap rows that are on a GPU in an `Unstacked`."""
    return np.stack(rows) if device_of(rows[0]) == CPU else Unstacked(rows)


def sealed(array: Array) -> Array:
    """Return a read-only view of a NumPy array. A CuPy array has none, and is returned as it is."""
    return read_only(array) if isinstance(array, np.ndarray) else array
