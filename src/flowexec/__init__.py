"""Dataflow graphs that mix array maths with waiting. The names below are the whole public API."""

import typing as _typing

from flowexec.core.context import ComputeContext, ConstructionContext, current_context
from flowexec.core.errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    Code,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)
from flowexec.core.inference import InferenceContext, unchanged_shape
from flowexec.core.kernel import AsyncOpKernel, OpKernel
from flowexec.core.shapes import Shape
from flowexec.graph.function_ops import op
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.scopes import device, name_scope
from flowexec.graph.tensor import Tensor
from flowexec.graph.user_ops import register_kernel, register_op
from flowexec.kernels import slicing as _slicing  # noqa: F401  (its builder is `tensor[...]`)
from flowexec.kernels.activations import exp, relu, sigmoid, softmax, tanh
from flowexec.kernels.arithmetic import add, divide, maximum, minimum, multiply, negative, subtract
from flowexec.kernels.axes import expand_dims, squeeze, transpose
from flowexec.kernels.casting import bitcast, cast
from flowexec.kernels.comparisons import equal, greater, greater_equal, less, less_equal, not_equal
from flowexec.kernels.identity import async_identity, ensure_shape, identity
from flowexec.kernels.joining import concat, stack
from flowexec.kernels.linalg import matmul
from flowexec.kernels.reductions import argmax, max, mean, sum
from flowexec.kernels.reshape import reshape
from flowexec.kernels.shape_queries import rank, shape, size
from flowexec.kernels.sources import constant, no_op, placeholder

if _typing.TYPE_CHECKING:
    from flowexec.plugins.loading import load_op_library
    from flowexec.session import CompiledFunction, Session
else:
    # Building a graph needs neither asyncio nor the compiler, which take most of the time to load.
    _LOADED_ON_USE = {
        "CompiledFunction": "flowexec.session",
        "Session": "flowexec.session",
        "load_op_library": "flowexec.plugins.loading",
    }

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        module = importlib.import_module(_LOADED_ON_USE[name])
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "AsyncOpKernel",
    "CancelledError",
    "Code",
    "CompiledFunction",
    "ComputeContext",
    "ConstructionContext",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "Graph",
    "InferenceContext",
    "InternalError",
    "InvalidArgumentError",
    "Node",
    "NotFoundError",
    "OpError",
    "OpKernel",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "Session",
    "Shape",
    "Tensor",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "add",
    "argmax",
    "async_identity",
    "bitcast",
    "cast",
    "concat",
    "constant",
    "current_context",
    "device",
    "divide",
    "ensure_shape",
    "equal",
    "exp",
    "expand_dims",
    "greater",
    "greater_equal",
    "identity",
    "less",
    "less_equal",
    "load_op_library",
    "matmul",
    "max",
    "maximum",
    "mean",
    "minimum",
    "multiply",
    "name_scope",
    "negative",
    "no_op",
    "not_equal",
    "op",
    "placeholder",
    "rank",
    "register_kernel",
    "register_op",
    "relu",
    "reshape",
    "shape",
    "sigmoid",
    "size",
    "softmax",
    "squeeze",
    "stack",
    "subtract",
    "sum",
    "tanh",
    "transpose",
    "unchanged_shape",
]
