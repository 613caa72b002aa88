"""Loading machine code into this process."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding

from flowexec.compiler.native.llvm.driver import CLEAR, RUN, SERVE, YIELD
from flowexec.compiler.native.llvm.entry import ENTRY, entry_imports
from flowexec.compiler.native.llvm.floats import LIBM
from flowexec.compiler.native.llvm.target import host_target
from flowexec.compiler.spec import Kernel
from flowexec.core import cpython
from flowexec.core.dtypes import Array


class Compiled(NamedTuple):
    address: int
    scratch_per_element: int


class Driver:
    """The functions of `driver` and `entry`. A CFUNCTYPE releases the GIL while it runs."""

    def __init__(self, address_of: Callable[[str], int]) -> None:
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(address_of(RUN))
        self.serve = ctypes.CFUNCTYPE(None)(address_of(SERVE))
        self.clear_board = ctypes.PYFUNCTYPE(None)(address_of(CLEAR))
        self._entry = cpython.fastcall_method(address_of(ENTRY))

    def entry(self, words: Array, keeps: object) -> Callable[..., Any]:
        """A builtin that checks its inputs, makes the outputs, and runs the `Call` in `words`."""
        return cpython.builtin_function(self._entry, (words, keeps))


class Jit:
    """Compiles for this machine's CPU. Not for use by two threads at once."""

    def __init__(self) -> None:
        cpython.check_layout()
        self.target = host_target()
        for name, address in entry_imports().items():
            binding.add_symbol(name, address)
        binding.check_jit_execution()
        # The engine takes ownership of a target machine, so it gets one of its own.
        machine = binding.Target.from_triple(self.target.triple).create_target_machine(jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        # LLVM ends the process if code calls a function that it cannot find.
        needed = *LIBM, "memcpy", "memcmp", YIELD
        if missing := [name for name in needed if not binding.address_of_symbol(name)]:
            raise RuntimeError(f"it cannot find {', '.join(missing)} in the C library")
        self._numbers = itertools.count()
        self._load(self.target.driver_code())
        self.driver = Driver(self._engine.get_function_address)

    def compile(self, kernel: Kernel) -> Compiled:
        code, scratch = self.target.kernel_code(name := f"kernel_{next(self._numbers)}", kernel)
        self._load(code)
        return Compiled(self._engine.get_function_address(name), scratch)

    def _load(self, code: bytes) -> None:
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
