"""Machine code, by way of LLVM. Only `kernels` imports this package, on first use.

`generating` turns a spec into an object file for a `target`, and `jit` loads one. Each `*_kernel`
module writes one kind of kernel. `interpreter`, `sharing` and `entry` write the runtime, and the
rest is what those are made of.
"""
