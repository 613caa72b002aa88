"""Decide how many threads may compute at once in compiled code, C++ ops, BLAS and ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import os


class BusyThreads(ctypes.Structure):
    """The numbers of threads that are busy in long compiled calls and in C++ ops' parallel work.

    Each of the two thread pools writes its own count, and reads the other's to learn how much of
    the thread budget is left.
    """

    _fields_ = (("compiled", ctypes.c_int64), ("plugins", ctypes.c_int64))


BUSY = BusyThreads()


def thread_budget() -> int:
    """Return the number of cores that the process may use, capped by `OMP_NUM_THREADS`."""
    cores = _usable_cores()
    # The variable may hold a list, with a number for each level of nesting.
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(setting) or cores) if setting.isdecimal() else cores


@functools.cache
def pools_budget() -> int:
    """Return the thread budget as it was when compiled code or a C++ op first asked for it.

    Their thread pools last as long as the process, and must agree on how many threads they share.
    """
    return thread_budget()


def limit_blas() -> None:
    """Keep BLAS within a container's CPU quota. BLAS already obeys `OMP_NUM_THREADS`."""
    if (cores := _usable_cores()) < (os.cpu_count() or 1):
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            if library.num_threads > cores:
                library.set_num_threads(cores)


def _usable_cores() -> int:
    """Return the number of cores that the CPU affinity and a container's quota allow."""
    import loky  # This import takes tens of milliseconds, too long for `import flowexec`.

    count: int = loky.cpu_count()
    return count
