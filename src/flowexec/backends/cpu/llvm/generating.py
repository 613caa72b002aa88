"""Generate the object file for a spec."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import binding

from flowexec.backends.cpu.llvm.attention_kernel import define_attention
from flowexec.backends.cpu.llvm.builder import Module
from flowexec.backends.cpu.llvm.copy_kernels import define_copy, define_count, define_gather
from flowexec.backends.cpu.llvm.entry import define_entry
from flowexec.backends.cpu.llvm.epilogue_kernel import define_epilogue
from flowexec.backends.cpu.llvm.forest_kernel import define_forest
from flowexec.backends.cpu.llvm.interpreter import define_interpreter
from flowexec.backends.cpu.llvm.loop_kernel import define_loop
from flowexec.backends.cpu.llvm.pool_kernel import define_pool
from flowexec.backends.cpu.llvm.product_kernel import define_product, define_strip
from flowexec.backends.cpu.llvm.sharing import define_helpers
from flowexec.backends.cpu.llvm.target import Target
from flowexec.backends.cpu.specs import (
    EpilogueSpec,
    ForestSpec,
    PoolSpec,
    ProductSpec,
    Spec,
    StripSpec,
)
from flowexec.compiler.spec import LoopSpec


def generate(target: Target, spec: Spec) -> tuple[bytes, int]:
    """Return an object file, and the bytes of scratch that it needs for each element of a row."""
    machine = _machine(target)
    module, scratch = Module(target, str(machine.target_data)), 0
    match spec:
        case LoopSpec():
            scratch = define_loop(module, spec)
        case ProductSpec():
            define_product(module, spec, target)
        case StripSpec():
            define_strip(module, spec, target)
        case PoolSpec():
            define_pool(module, spec, target)
        case EpilogueSpec():
            define_epilogue(module, spec)
        case ForestSpec():
            define_forest(module, spec)
        case "attention":
            define_attention(module)
        case "runtime":
            define_helpers(module)
            define_entry(module, define_interpreter(module))
        case _:
            {"copy": define_copy, "gather": define_gather, "count": define_count}[spec](module)
    # The IR is vectorised as written, so it needs no optimisation passes.
    with (
        binding.create_context() as context,
        binding.parse_assembly(str(module), context) as parsed,
    ):
        parsed.verify()
        return machine.emit_object(parsed), scratch


@functools.cache
def _machine(target: Target) -> Any:
    """Return the target machine for emitting code. It is shared, so no engine may be given it."""
    architecture = binding.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, opt=2, jit=True)
