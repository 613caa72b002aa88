"""Keep the process's machine code. A kernel stays loaded for as long as some plan uses it.

Object files are stored in the user's cache folder, so that only a first run generates them.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from flowexec.backends.cpu.specs import Spec
from flowexec.core.system import cache, progress
from flowexec.core.system.source import user_line, warn_at

if TYPE_CHECKING:
    from flowexec.backends.cpu.llvm.jit import Library, Runtime
    from flowexec.backends.cpu.llvm.target import Target

_OLDEST_LLVM = 20
_SCRATCH_BYTES = 4  # A cache entry starts with the kernel's scratch size, in this many bytes.

# This is held around every use of llvmlite, whose own lock covers only one call at a time.
_lock = threading.RLock()
# These are held across `fork`, or a child could inherit one that is locked for ever. llvmlite's
# lock is added once LLVM has started, since other libraries such as Numba take it without ours.
_fork_locks: list[AbstractContextManager[object]] = [_lock]
_held_for_fork = ExitStack()

_loaded: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_unused: deque[Library] = deque()


def _before_fork() -> None:
    for lock in _fork_locks:
        _held_for_fork.enter_context(lock)


def _after_fork() -> None:
    # The stack is emptied first, since another thread may fork as soon as `_lock` is free.
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


class Kernel:
    """A loaded kernel. Its `address` is valid only for as long as this object is alive."""

    def __init__(self, library: Library, scratch_per_element: int) -> None:
        self.address = library.address_of("kernel")
        self.scratch_per_element = scratch_per_element  # in bytes, for each element of a row
        # The code is not freed at exit, when a daemon thread may still be running it.
        weakref.finalize(self, _free, library).atexit = False


def _free(library: Library | None = None) -> None:
    """Free `library` and any other unused code, without waiting for the lock.

    This runs as a finalizer, in any thread. If another thread is compiling, that thread frees the
    code when it has finished.
    """
    _unused.extend([library] if library else [])
    while _unused and _lock.acquire(blocking=False):
        try:
            if _unused:
                _unused.pop().close()
        finally:
            _lock.release()


@functools.cache
def _start() -> tuple[Target, Runtime] | None:
    """Start LLVM and load the runtime, or warn and return None. The caller holds `_lock`."""
    try:
        from llvmlite.binding import llvm_version_info

        # Where flowexec does not ask for llvmlite, another package may have brought an old one.
        if llvm_version_info[0] < _OLDEST_LLVM:
            raise RuntimeError("llvmlite is older than 0.45")
        from flowexec.backends.cpu.llvm import jit, target

        _fork_locks.append(jit.LLVMLITE_LOCK)
        host = target.host_target()
        return host, jit.Runtime(host, _entry(host, "runtime")[_SCRATCH_BYTES:])
    except Exception as error:  # A later llvmlite may differ in any way.
        warn_at(user_line(), f"LLVM is not usable ({error}), so flowexec runs on NumPy, unfused")
        return None


def is_available() -> bool:
    """Return whether kernels can be compiled. If not, the first call warns."""
    with _lock:
        return _start() is not None


def _started() -> tuple[Target, Runtime]:
    started = _start()
    assert started is not None, "ask `is_available` first"
    return started


def runtime() -> Runtime:
    return _started()[1]


def target() -> Target:
    return _started()[0]


def load(spec: Spec) -> Kernel:
    """Return the kernel, which is generated only if neither this process nor the cache has it."""
    if (kernel := _loaded.get(key := repr(spec))) is None:
        from flowexec.backends.cpu.llvm.jit import Library

        with _lock:
            if (kernel := _loaded.get(key)) is None:
                entry = _entry(target(), spec)
                scratch = int.from_bytes(entry[:_SCRATCH_BYTES])
                kernel = _loaded[key] = Kernel(Library(target(), entry[_SCRATCH_BYTES:]), scratch)
        _free()
    return kernel


def _entry(host: Target, spec: Spec) -> bytes:
    """Return a kernel's scratch size and object file, generating them if they are not cached."""
    if (entry := cache.load(key := f"machine code for {host}: {spec!r}")) is None:
        from flowexec.backends.cpu.llvm.generating import generate

        code, scratch = generate(host, spec)
        cache.store(key, entry := scratch.to_bytes(_SCRATCH_BYTES) + code)
        progress.count("kernels")
    return entry
