"""Machine code, by way of LLVM. Only `backend` imports this package, on first use.

`target` turns a spec into an object file, and `jit` loads it. Each `*_kernel` module writes one
kind of kernel, `driver` and `entry` write what runs them, and the rest is what those are made of.
"""
