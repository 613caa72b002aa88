"""This package defines the ops that make tensors, or move their elements without arithmetic.

Start with `axes`, whose ops are short and have every part: a shape function, a value function, a
lowering rule, a kernel and a builder. `reshape` and `slicing` have the hardest shape functions.
Many kernels here return views of their inputs, and must say so with `is_view`.
"""
