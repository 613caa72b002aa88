"""The back end for the CPU.

A segment becomes a *program*: instructions for a small register machine (`machine`) that works out
sizes, strides and addresses from the call's inputs, checks them, and launches kernels. Only the
kernels and that machine are machine code, which `llvm` generates and `kernels` loads. Neither
depends on a size, so all plans and all shapes share them.

`backend` is the way in. `tape` turns lowered work into launches, with `copies`, `loops`,
`products`, `integer_products`, `pools`, `attention` and `forests`; `assembler` makes a program of
those; and `call` runs it, with the helpers of `threads`.
"""
