"""A GPU, through CuPy.

All work for one GPU is queued on its null stream, whichever thread or step it comes from. So an
array is complete before anything that was queued later reads it, and only the host has to wait.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from flowexec.core.dtypes import Array
from flowexec.core.errors import FailedPreconditionError, NotFoundError

# Without this, NVRTC would contract a product and a sum that NumPy rounds one by one.
NVRTC_OPTIONS = ("--fmad=false",)


class KernelSource(NamedTuple):
    """The arguments of CuPy's `ElementwiseKernel`."""

    inputs: str
    output: str
    body: str


class Gpu:
    """Any method may wait for the device, except `run`, `owns` and `adopt`."""

    def __init__(self, name: str, index: int) -> None:
        self.name, self._index = name, index
        try:
            self.xp = importlib.import_module("cupy")
        except ImportError as error:
            raise FailedPreconditionError(
                f"device {name} needs CuPy, which cannot be imported ({error});"
                " install it with: pip install 'flowexec[gpu]'"
            ) from None
        try:
            count = self.xp.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise NotFoundError(f"there is no device {name}: CUDA says {error}") from None
        if index >= count:
            raise NotFoundError(f"there is no device {name}: CUDA finds {count}, numbered from 0")
        self._kernels: dict[KernelSource, Callable[..., Array]] = {}

    def run(self, fn: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `fn` with this GPU and its null stream current. CuPy keeps both per thread."""
        cuda = self.xp.cuda
        with cuda.Device(self._index), cuda.Stream.null:
            return fn(*arguments, **keywords)

    def owns(self, value: object) -> bool:
        return isinstance(value, self.xp.ndarray) and value.device.id == self._index

    def adopt(self, value: object) -> Array:
        """Any library's array on this GPU, uncopied, behind what the caller has queued for it."""
        cuda = self.xp.cuda
        with cuda.Device(self._index):
            array: Array = self.xp.from_dlpack(value)
            if (stream := cuda.get_current_stream()).ptr != cuda.Stream.null.ptr:
                cuda.Stream.null.wait_event(stream.record())
        return array

    def upload(self, array: Array) -> Array:
        uploaded: Array = self.run(self.xp.asarray, array, order="C")
        return uploaded

    def download(self, array: Array) -> Array:
        downloaded: Array = self.run(self.xp.asnumpy, array)
        return downloaded

    def wait(self) -> None:
        self.run(self.xp.cuda.Stream.null.synchronize)

    def kernel(self, source: KernelSource) -> Callable[..., Array]:
        """It broadcasts its arguments, and is compiled when first called."""
        if source not in self._kernels:
            self._kernels[source] = self.xp.ElementwiseKernel(
                *source, "flowexec_fused", options=NVRTC_OPTIONS
            )
        return self._kernels[source]
