"""This package wraps each kind of user kernel in one interface, and checks its outputs.

Read `kernels` for the interface, and `contract` for the checks. `gpu` adapts both to a GPU, and
`watched` adds tracing. The outputs that reach a step have the dtypes and shapes that the op
declares, and are copied if the kernel has kept them.
"""
