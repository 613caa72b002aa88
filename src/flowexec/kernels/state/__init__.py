"""This package defines variables and the random ops.

`variables` and `sampling` have kernels that are classes, whose instances keep their state for the
life of a session. The random ops in `stateless` take their seed as an input, and are pure.
"""
