"""This package makes a whole ONNX model one op, which ONNX Runtime computes.

Start with `models`, which is `fx.onnx_op`. `files` reads the model, `external_data` detaches it
from the user's files, and `shapes` gives the op its shape function. Only `sessions` imports ONNX
Runtime, and nothing here needs the `onnx` package.
"""
