"""The process's one JIT, loaded on first use, and the loops that it has compiled."""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING

from flowexec.compiler.native.spec import LoopSpec
from flowexec.core.source import user_line

if TYPE_CHECKING:
    from flowexec.compiler.native.jit import CompiledLoop, Jit

# Held around every use of llvmlite, and across `fork`: a child would otherwise hang on the lock
# that llvmlite itself takes.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

# Machine code is never freed, since a call into freed code crashes. A loop takes a few pages.
_compiled: dict[LoopSpec, CompiledLoop] = {}


@functools.cache
def _jit() -> Jit | None:
    try:
        from flowexec.compiler.native.jit import Jit

        return Jit()
    except (ImportError, OSError, RuntimeError) as error:
        user_line().warn(f"LLVM is not usable ({error}), so flowexec runs on NumPy, without fusing")
        return None


def is_available() -> bool:
    """Whether loops can be compiled. If not, the first call warns."""
    with _lock:
        return _jit() is not None


def compiled_loop(spec: LoopSpec) -> CompiledLoop | None:
    if spec not in _compiled:
        with _lock:
            if spec not in _compiled and (jit := _jit()) is not None:
                _compiled[spec] = jit.compile(spec)
    return _compiled.get(spec)
