"""Keeping a GPU busy, and taking its memory: on a real one, and on the test device."""

import contextlib
import threading

import numpy as np

# It gives up after some ten seconds, so that a test that goes wrong cannot hang the GPU.
_SPIN = """
extern "C" __global__ void spin(const volatile int* released) {
    const long long start = clock64();
    while (!*released && clock64() - start < 20000000000LL) {}
}
"""


class Real:
    def __init__(self, cupy):
        self._cupy = cupy

    @contextlib.contextmanager
    def busy(self, stream):
        """Hold up all that is queued on `stream`, until the end or a call of what this gives."""
        cupy = self._cupy
        released = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.int32, 1)
        released[0] = 0
        with stream:
            cupy.RawKernel(_SPIN, "spin")((1,), (1,), (np.uint64(released.ctypes.data),))
        try:
            yield lambda: released.fill(1)
        finally:
            released.fill(1)
            stream.synchronize()

    @contextlib.contextmanager
    def memory_left(self, count):
        """Take all of the GPU's memory but for at most `count` bytes."""
        cuda = self._cupy.cuda
        self._cupy.get_default_memory_pool().free_all_blocks()
        spare, taken, size = cuda.Memory(count // 2**21 * 2**21), [], 2**36
        while size >= 2**20:
            try:
                taken.append(cuda.Memory(size))
            except cuda.runtime.CUDARuntimeError:
                size //= 2
        del spare
        try:
            yield
        finally:
            taken.clear()

    @contextlib.contextmanager
    def memory_kept_by_the_pool(self):
        """Leave all of the GPU's memory in CuPy's pool, unused, as a large step does."""
        cupy, taken, size = self._cupy, [], 2**36
        while size >= 2**20:
            try:
                taken.append(cupy.empty(size, "uint8"))
            except MemoryError:
                size //= 2
        taken.clear()
        try:
            yield
        finally:
            cupy.get_default_memory_pool().free_all_blocks()


class Simulated:
    def __init__(self, machine):
        self._machine = machine

    @contextlib.contextmanager
    def busy(self, stream):
        released = threading.Event()
        self._machine.on_wait = released.wait if stream.ptr == 0 else self._behind(stream, released)
        try:
            yield released.set
        finally:
            released.set()

    def _behind(self, stream, released):
        """Another stream holds up the null stream only if that was told to wait for it."""
        return lambda: stream in self._machine.events and released.wait()

    @contextlib.contextmanager
    def memory_left(self, count):
        self._machine.largest_allocation = count
        try:
            yield
        finally:
            self._machine.largest_allocation = np.inf

    @contextlib.contextmanager
    def memory_kept_by_the_pool(self):
        self._machine.pool_holds_all = True
        yield
