"""Fused loops, compiled by LLVM. Only `jit` and the `ir_*` modules import llvmlite."""
