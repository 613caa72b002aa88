"""The process's one JIT, loaded on first use, and the kernels that it has compiled."""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING

from flowexec.compiler.spec import Kernel
from flowexec.core.source import user_line, warn_at

if TYPE_CHECKING:
    from flowexec.compiler.native.llvm.jit import Compiled, Driver, Jit

_OLDEST_LLVM = 20

# Held around every use of llvmlite, and across `fork`: a child would otherwise hang on the lock
# that llvmlite itself takes.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

# Machine code is never freed, since a call into freed code crashes. A kernel takes a few pages.
_compiled: dict[Kernel, Compiled] = {}


@functools.cache
def _jit() -> Jit | None:
    try:
        from llvmlite.binding import llvm_version_info

        # Where flowexec does not ask for llvmlite, another package may have brought an old one.
        if llvm_version_info[0] < _OLDEST_LLVM:
            raise RuntimeError("llvmlite is older than 0.45")
        from flowexec.compiler.native.llvm.jit import Jit

        return Jit()
    except Exception as error:  # A later llvmlite may differ in any way.
        warn_at(user_line(), f"LLVM is not usable ({error}), so flowexec runs on NumPy, unfused")
        return None


def is_available() -> bool:
    """Whether kernels can be compiled. If not, the first call warns."""
    with _lock:
        return _jit() is not None


def _usable_jit() -> Jit:
    jit = _jit()
    assert jit is not None, "ask `is_available` first"
    return jit


def compiled(kernel: Kernel) -> Compiled:
    if (code := _compiled.get(kernel)) is None:
        with _lock:
            code = _compiled.get(kernel) or _usable_jit().compile(kernel)
            _compiled[kernel] = code
    return code


def driver() -> Driver:
    return _usable_jit().driver


def panel_bytes() -> int:
    """The width of a panel: the columns of a product or a pooling that go together."""
    return _usable_jit().target.panel_bytes
