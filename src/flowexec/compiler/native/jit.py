"""From LLVM IR to functions that Python can call."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir

from flowexec.compiler.native.ir_entry import define_entry, entry_imports
from flowexec.compiler.native.ir_floats import LIBM
from flowexec.compiler.native.ir_loop import define_loop
from flowexec.compiler.native.spec import LoopSpec
from flowexec.core import cpython
from flowexec.core.dtypes import Array

# A CFUNCTYPE releases the GIL for the length of the call.
_LOOP = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


class CompiledLoop:
    def __init__(self, loop_address: int, entry_address: int) -> None:
        self._loop = _LOOP(loop_address)
        self._method = cpython.fastcall_method(entry_address)

    def entry(
        self, geometry: Array, scalars: Array, templates: Sequence[Array]
    ) -> Callable[..., Any]:
        """A builtin that checks its inputs against `templates`, makes outputs, and loops."""
        return cpython.builtin_function(self._method, (geometry, scalars, *templates))

    def job(self, geometry: Array, scalars: Array, arrays: Sequence[Array]) -> Callable[[], None]:
        """A function that any number of threads may call to share the loop over `arrays`."""
        pointers = np.array([array.ctypes.data for array in arrays], np.uintp)
        arguments = [geometry, scalars, pointers, np.zeros(1, np.int64)]
        addresses = [argument.ctypes.data for argument in arguments]

        def work(keep_alive: object = (arrays, arguments)) -> None:
            self._loop(*addresses)

        return work


class Jit:
    """Compiles for this machine's CPU. Not for use by two threads at once."""

    def __init__(self) -> None:
        cpython.check_layout()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        for name, address in entry_imports().items():
            binding.add_symbol(name, address)
        target = binding.Target.from_triple(binding.get_process_triple())
        features = binding.get_host_cpu_features().flatten()
        self._machine = target.create_target_machine(
            binding.get_host_cpu_name(), features, opt=2, jit=True
        )
        # The engine takes ownership of a target machine, so it gets one of its own.
        binding.check_jit_execution()
        self._engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), target.create_target_machine(jit=True)
        )
        # LLVM ends the process if code calls a function that it cannot find.
        if missing := [name for name in LIBM if not binding.address_of_symbol(name)]:
            raise RuntimeError(f"it cannot find {', '.join(missing)} in the C library")
        self._numbers = itertools.count()

    def compile(self, spec: LoopSpec) -> CompiledLoop:
        number = next(self._numbers)
        module = ir.Module()
        module.triple = self._machine.triple
        module.data_layout = str(self._machine.target_data)
        loop = define_loop(module, f"loop_{number}", spec)
        entry = define_entry(module, f"entry_{number}", spec, loop)
        # The IR is vectorised as written, so it needs no optimisation passes.
        with (
            binding.create_context() as context,
            binding.parse_assembly(str(module), context) as parsed,
        ):
            parsed.verify()
            code = self._machine.emit_object(parsed)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return CompiledLoop(*(self._engine.get_function_address(f.name) for f in (loop, entry)))
