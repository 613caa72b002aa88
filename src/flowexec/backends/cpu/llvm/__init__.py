"""This package generates and loads machine code with LLVM. Only `kernels` imports it, lazily.

The IR is vectorised as it is written, so no optimisation pass runs. Its pointers are opaque.
Callers hold the lock in `kernels`, since nothing here is thread-safe.

`generating` turns a spec into an object file for a `target`, and `jit` loads one. Read those first,
and then `builder` and `reader`, which all the generators use. The other modules fall into groups:

- Each `*_kernel` module, and `copy_kernels`, writes one kind of kernel.
- `tile`, `reduction`, `emitter` and `storage` write the body of a fused loop.
- `floats`, `exponentials`, `trig` and `half_floats` write the maths functions and conversions.
- `panels` holds what the kernels of products and poolings share.
- `interpreter`, `sharing` and `entry` write the runtime: the register machine, its thread pool, and
  the entry point for short calls.
"""
