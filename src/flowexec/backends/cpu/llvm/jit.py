"""Load machine code into this process. Nothing here is thread-safe."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding

from flowexec.backends.cpu.llvm.target import Target
from flowexec.core.system import cpython
from flowexec.core.types.dtypes import Array

# llvmlite takes this process-wide lock for each call into LLVM. It has no public name.
LLVMLITE_LOCK = binding.ffi.lib._lock

YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
# Machine code refers to a Python function or object by this prefix and its C name.
PYTHON_PREFIX = "flowexec_"
_FROM_PYTHON = (
    *("PyArray_Empty", "PyArray_Type", "PyErr_Clear", "Py_IncRef", "Py_DecRef"),
    *("PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem"),
)
# A loop may call these in the C library. LLVM calls the last six if the CPU lacks the instruction.
_LIBM = "sin", "cos", "pow", "fmod", "fma", "fmaf", "floor", "floorf", "rint", "rintf"


def _new_engine(target: Target) -> Any:
    """Return an empty MCJIT engine.

    An engine owns its module and its target machine and frees both, so neither can be shared.
    """
    machine = binding.Target.from_triple(target.triple).create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


class Library:
    """A loaded object file. It has its own engine, since only a whole engine can be freed."""

    def __init__(self, target: Target, code: bytes) -> None:
        self._engine = _new_engine(target)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address_of(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        return address

    def close(self) -> None:
        self._engine.close()


class Runtime:
    """The entry points of the register machine and its thread pool.

    A `CFUNCTYPE` releases the GIL while it runs, and a `PYFUNCTYPE` keeps it.
    """

    def __init__(self, target: Target, code: bytes) -> None:
        cpython.check_layout()
        binding.check_jit_execution()
        addresses = {name: cpython.address_of(name) for name in _FROM_PYTHON} | {"None": id(None)}
        for name, address in addresses.items():
            binding.add_symbol(PYTHON_PREFIX + name, address)
        # LLVM ends the process if code calls a function that it cannot find. It searches the
        # process only once it has made an engine.
        _new_engine(target).close()
        if missing := [x for x in (*_LIBM, "memcpy", YIELD) if not binding.address_of_symbol(x)]:
            raise RuntimeError(f"it cannot find {', '.join(missing)} in the C library")
        self._library = library = Library(target, code)
        signature = ctypes.c_int64, ctypes.c_int64
        self.execute = ctypes.CFUNCTYPE(*signature)(library.address_of("execute"))
        self.execute_with_gil = ctypes.PYFUNCTYPE(*signature)(library.address_of("execute"))
        self.serve = ctypes.CFUNCTYPE(None, ctypes.c_int64)(library.address_of("serve"))
        self.reset_pool = ctypes.PYFUNCTYPE(None)(library.address_of("reset_pool"))
        self._entry = cpython.fastcall_method(library.address_of("entry"))

    def entry(self, frame: Array, keep_alive: object) -> Callable[..., Any]:
        """Return a builtin that makes a short call of the program with this initial frame."""
        return cpython.builtin_function(self._entry, (frame, keep_alive))
