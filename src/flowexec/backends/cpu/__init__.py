"""This package is the back end for the CPU.

A segment becomes a *program* for a small register machine. The program works out sizes, strides and
addresses from the call's inputs, checks them, and launches kernels. A *launch* is a kernel, a
*record* of its arguments, and a number of *tasks* that threads may share.

Only the kernels and the register machine are machine code. Neither depends on a size, so all plans
and all shapes share them. The way that a launch is cut into tasks never changes its result.

Read the modules in this order:

1. `backend` drives the compilation of a segment.
2. `tape` turns lowered work into launches, by way of `copies`, `loops`, `products`,
   `integer_products`, `pools`, `attention` and `forests`. `sums` and `panels` hold what products
   and poolings share. `records` defines the arguments of each kernel, and `specs` identifies it.
3. `machine` defines the register machine, and `assembler` writes its program.
4. `call` runs a program, with memory from `arenas` and helper threads from `threads`.
5. `kernels` caches and loads the machine code that `llvm` generates.
"""
