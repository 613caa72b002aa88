"""The CPU that code is generated for, and the way from a spec to its machine code."""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir

from flowexec.compiler.native.llvm.copy_kernel import define_copy
from flowexec.compiler.native.llvm.driver import define_driver
from flowexec.compiler.native.llvm.entry import define_entry
from flowexec.compiler.native.llvm.loop_kernel import define_loop
from flowexec.compiler.native.llvm.pool_kernel import define_pool
from flowexec.compiler.native.llvm.product_kernel import define_product
from flowexec.compiler.spec import Kernel, LoopSpec


class Target:
    def __init__(self, triple: str, cpu: str, features: str) -> None:
        self.triple = triple
        self._machine = binding.Target.from_triple(triple).create_target_machine(
            cpu, features, opt=2, jit=True
        )
        has = features.split(",")
        self._vector_bytes = 64 if "+avx512f" in has else 32 if "+avx" in has else 16
        # A tile of six rows must fit in the vector registers: 16 of them, or on ARM 32.
        self.panel_bytes = self._vector_bytes * (2 if triple.startswith("x86") else 4)

    def driver_code(self) -> bytes:
        module = self._new_module()
        define_entry(module, define_driver(module))
        return self._emit(module)

    def kernel_code(self, name: str, kernel: Kernel) -> tuple[bytes, int]:
        """With the bytes of scratch that the kernel needs for each element of a row."""
        module, scratch = self._new_module(), 0
        if isinstance(kernel, LoopSpec):
            scratch = define_loop(module, name, kernel)
        elif isinstance(kernel, str):
            define_copy(module, name)
        elif kernel.kind == "multiply":
            define_product(module, name, kernel.dtype, self._vector_bytes, self.panel_bytes)
        else:
            widths = self._vector_bytes, self.panel_bytes
            define_pool(module, name, kernel.kind, kernel.dtype, *widths)
        return self._emit(module), scratch

    def _new_module(self) -> Any:
        module = ir.Module()
        module.triple, module.data_layout = self.triple, str(self._machine.target_data)
        return module

    def _emit(self, module: Any) -> bytes:
        """An object file. The IR is vectorised as written, so it needs no optimisation passes."""
        with (
            binding.create_context() as context,
            binding.parse_assembly(str(module), context) as parsed,
        ):
            parsed.verify()
            code: bytes = self._machine.emit_object(parsed)
        return code


def host_target() -> Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
