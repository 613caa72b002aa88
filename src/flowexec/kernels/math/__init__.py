"""This package defines the ops that calculate: elementwise functions, reductions and products.

Read `elementwise` first, whose `unary` and `binary` declare most of these ops, and then
`arithmetic`. `reductions` and `linalg` show ops with lowering rules, and `accumulating` keeps long
sums precise. Operands are never promoted to another dtype. Most kernels compute 16-bit floats in
float32, and round the result once.
"""
