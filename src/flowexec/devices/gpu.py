"""Drive one GPU through CuPy.

All work for one GPU is queued on its null stream, whichever thread or step it comes from. An array
is therefore complete before any later work reads it, and only the host has to wait.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import FailedPreconditionError, NotFoundError
from flowexec.core.types.dtypes import Array, DType, is_float
from flowexec.devices.cuda_source import KERNEL_NAME, THREADS, as_struct, conversion_source
from flowexec.devices.deferred_checks import run_checks

# As NumPy does, a kernel rounds a product before it adds to it, and keeps subnormals.
_NVRTC_OPTIONS = "--fmad=false", "--ftz=false"
# CuPy raises these as a RuntimeError. They concern memory that does not come from its pool.
_OUT_OF_MEMORY = (
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


class Gpu:
    """One CUDA device. Any method but `run`, `owns` and `adopt` may wait for the device."""

    def __init__(self, name: str, index: int) -> None:
        self.name, self._index = name, index
        try:
            self.xp = importlib.import_module("cupy")
        except ImportError as error:
            raise FailedPreconditionError(
                f"device {name} needs CuPy, which cannot be imported ({error});"
                " install it with: pip install 'flowexec[gpu]' for CUDA 12,"
                " or 'flowexec[gpu-cuda13]' for CUDA 13"
            ) from None
        try:
            count = self.xp.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise NotFoundError(f"there is no device {name}: CUDA says {error}") from None
        if index >= count:
            raise NotFoundError(f"there is no device {name}: CUDA finds {count}, numbered from 0")
        self.capability = int(self.xp.cuda.Device(index).compute_capability)  # 80 for 8.0
        self._functions: dict[str, Callable[..., None]] = {}  # by source

    def run(self, fn: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `fn` with this GPU and its null stream current. CuPy keeps both per thread."""
        cuda = self.xp.cuda
        with cuda.Device(self._index), cuda.Stream.null:
            return fn(*arguments, **keywords)

    def run_pure(self, fn: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `fn` as `run` does, and retry once if CUDA runs out of memory.

        `fn` must be safe to call twice. A second failure is raised as a `MemoryError`.

        CuPy's pool keeps freed blocks, which may leave no room to load a kernel or to start cuBLAS
        on a new thread. CuPy releases them only when its own allocation fails, so the retry does it
        here.
        """
        for is_retry in (False, True):
            try:
                return self.run(fn, *arguments, **keywords)
            except RuntimeError as error:
                if not str(error).startswith(_OUT_OF_MEMORY):
                    raise
                if is_retry:
                    raise MemoryError(str(error)) from None
            self.run(self.xp.get_default_memory_pool().free_all_blocks)

    def owns(self, value: object) -> bool:
        return isinstance(value, self.xp.ndarray) and value.device.id == self._index

    def adopt(self, value: object) -> Array:
        """Wrap any library's array on this GPU without copying it.

        Later work on the null stream waits for what the caller has queued on its current stream.
        """
        cuda = self.xp.cuda
        with cuda.Device(self._index):
            array: Array = self.xp.from_dlpack(value)
            if (stream := cuda.get_current_stream()).ptr != cuda.Stream.null.ptr:
                cuda.Stream.null.wait_event(stream.record())
        return array

    def upload(self, array: Array) -> Array:
        if not array.ndim and is_float(array.dtype):  # CuPy would upload -0.0 as 0.0.
            scalar: Array = self.run(self.upload(array.reshape(1)).reshape, ())
            return scalar
        uploaded: Array = self.run_pure(self.xp.asarray, array, order="C")
        return uploaded

    def download(self, array: Array) -> Array:
        """Return a copy on the host, after running the deferred checks."""
        run_checks()
        downloaded: Array = self.run_pure(self.xp.asnumpy, array)
        return downloaded

    def snapshot(self, array: Array) -> Array:
        """Copy `array` and wait for the copy, so that any stream may then write to `array`."""
        copy: Array = self.run_pure(array.copy)
        self.wait()
        return copy

    def wait(self) -> None:
        """Run the deferred checks, and block until all queued work has ended."""
        run_checks()
        self.run(self.xp.cuda.Stream.null.synchronize)

    def load(self, source: str) -> Callable[..., None]:
        """Return the kernel for `source`, compiling it on first use. This GPU must be current.

        CuPy's `RawKernel` is not used, since it would add `-ftz=true` after our options.
        """
        if source not in self._functions:
            code, _ = self.xp.cuda.compiler.compile_using_nvrtc(source, _NVRTC_OPTIONS)
            module = self.xp.cuda.Module()
            module.load(code)
            self._functions.setdefault(source, module.get_function(KERNEL_NAME))
        return self._functions[source]

    def launch(self, source: str, blocks: int, words: Array) -> None:
        """Queue a kernel whose arguments are `words`. This GPU must be current."""
        if blocks:
            self.load(source)((blocks,), (THREADS,), (as_struct(words),))

    def converted(self, array: Array, dtype: DType) -> Array:
        """Return a copy in `dtype`. Unlike CuPy's `astype`, this keeps float32 subnormals."""
        dense, result = self.xp.ascontiguousarray(array), self.xp.empty(array.shape, dtype)
        words = np.array([dense.data.ptr, result.data.ptr, array.size], np.int64)
        self.launch(conversion_source(array.dtype, dtype), -(-array.size // THREADS), words)
        return result  # type: ignore[no-any-return]
