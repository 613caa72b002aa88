"""How many threads may compute at once: in compiled code, C++ ops, BLAS and ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import os


class BusyThreads(ctypes.Structure):
    """How many threads are in long compiled calls, and how many in C++ ops' parallel work.

    Each side writes its own count, and takes only the helpers for which the other leaves room.
    """

    _fields_ = (("compiled", ctypes.c_int64), ("plugins", ctypes.c_int64))


BUSY = BusyThreads()


def thread_budget() -> int:
    """Return the cores that the process may use, or fewer if `OMP_NUM_THREADS` says so."""
    cores = _usable_cores()
    # It may be a list, with a number for each level of nesting.
    told = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(told) or cores) if told.isdecimal() else cores


@functools.cache
def pools_budget() -> int:
    """Return the budget as it was when compiled code or an op library first asked.

    Their pools last as long as the process, and must agree on how many threads they share.
    """
    return thread_budget()


def limit_blas() -> None:
    """Keep BLAS within a container's CPU quota. It follows `OMP_NUM_THREADS` by itself."""
    if (cores := _usable_cores()) < (os.cpu_count() or 1):
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            if library.num_threads > cores:
                library.set_num_threads(cores)


def _usable_cores() -> int:
    """Return the count that the affinity and a container's CPU quota allow."""
    import loky  # It takes a few hundredths of a second, which `import flowexec` should not.

    count: int = loky.cpu_count()
    return count
