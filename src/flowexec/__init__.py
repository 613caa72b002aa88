"""Dataflow graphs that mix array maths with waiting. The names below are the whole public API."""

import typing as _typing

from flowexec.core.context import ComputeContext, ConstructionContext, current_context
from flowexec.core.dims import Dim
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
from flowexec.core.policies import Batch, Cache, Limit
from flowexec.core.shapes import Shape
from flowexec.graph.function_ops import op
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.scopes import device, name_scope
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.graph.user_ops import OpBuilder, register_kernel, register_op
from flowexec.kernels.activations import elu, leaky_relu, relu, relu6, sigmoid, softplus, tanh
from flowexec.kernels.arithmetic import add, divide, maximum, minimum, multiply, negative, subtract
from flowexec.kernels.axes import expand_dims, squeeze, transpose
from flowexec.kernels.casting import bitcast, cast, decode_raw
from flowexec.kernels.checks import assert_that, check_numerics
from flowexec.kernels.comparisons import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    not_equal,
)
from flowexec.kernels.complex_numbers import conj, imag, real
from flowexec.kernels.contraction import einsum
from flowexec.kernels.control.batching import batched
from flowexec.kernels.control.branches import cond
from flowexec.kernels.control.loops import while_loop
from flowexec.kernels.control.mapping import map_fn
from flowexec.kernels.convolution import conv2d, depthwise_conv2d
from flowexec.kernels.division import divide_no_nan, floor_divide, reciprocal, remainder
from flowexec.kernels.error_function import erf, erfc
from flowexec.kernels.filling import full, ones, ones_like, zeros, zeros_like
from flowexec.kernels.gathering import gather, gather_nd, take
from flowexec.kernels.grouping import unique
from flowexec.kernels.identity import (
    async_identity,
    ensure_shape,
    identity,
    placeholder_with_default,
    stop_gradient,
)
from flowexec.kernels.joining import concat, stack
from flowexec.kernels.linalg import matmul
from flowexec.kernels.logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    invert,
    left_shift,
    logical_and,
    logical_not,
    logical_or,
    right_shift,
)
from flowexec.kernels.magnitudes import abs, clip, sign
from flowexec.kernels.normalization import batch_norm
from flowexec.kernels.one_hot import one_hot
from flowexec.kernels.padding import pad
from flowexec.kernels.pooling import avg_pool, max_pool
from flowexec.kernels.powers import (
    exp,
    expm1,
    log,
    log1p,
    power,
    rsqrt,
    sqrt,
    square,
    squared_difference,
)
from flowexec.kernels.ranges import arange
from flowexec.kernels.ranking import top_k
from flowexec.kernels.reductions import all, any, max, mean, min, prod, sum
from flowexec.kernels.reordering import flip
from flowexec.kernels.repeating import broadcast_to, tile
from flowexec.kernels.reshape import reshape
from flowexec.kernels.resizing import resize_images
from flowexec.kernels.rounding import ceil, floor, round
from flowexec.kernels.sampling import (
    random_categorical,
    random_normal,
    random_shuffle,
    random_uniform,
    truncated_normal,
)
from flowexec.kernels.scans import cumprod, cumsum
from flowexec.kernels.searching import argmax, argmin
from flowexec.kernels.segments import unsorted_segment_sum
from flowexec.kernels.selecting import argwhere, where
from flowexec.kernels.shape_queries import rank, shape, size
from flowexec.kernels.softmax import log_softmax, softmax
from flowexec.kernels.sources import constant, no_op, placeholder
from flowexec.kernels.splitting import split, unstack
from flowexec.kernels.sums import add_n, bias_add
from flowexec.kernels.suppression import non_max_suppression
from flowexec.kernels.transposed_convolution import conv2d_transpose
from flowexec.kernels.trigonometry import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cos,
    cosh,
    sin,
    sinh,
    tan,
)
from flowexec.kernels.variables import Variable

if _typing.TYPE_CHECKING:
    from flowexec.display.explanation import explain_shape
    from flowexec.display.trace import Trace
    from flowexec.formats.importing import import_graph_def, load
    from flowexec.formats.onnx import onnx_op
    from flowexec.plugins.loading import OpLibrary, load_op_library
    from flowexec.session import AsyncStream, CompiledFunction, Session, Stats, Stream
    from flowexec.session.decorator import function
else:
    # Building a graph needs neither asyncio nor the compiler, which take most of the time to load.
    _LOADED_ON_USE = {
        "AsyncStream": "flowexec.session",
        "CompiledFunction": "flowexec.session",
        "OpLibrary": "flowexec.plugins.loading",
        "Session": "flowexec.session",
        "Stats": "flowexec.session",
        "Stream": "flowexec.session",
        "Trace": "flowexec.display.trace",
        "explain_shape": "flowexec.display.explanation",
        "function": "flowexec.session.decorator",
        "import_graph_def": "flowexec.formats.importing",
        "load": "flowexec.formats.importing",
        "load_op_library": "flowexec.plugins.loading",
        "onnx_op": "flowexec.formats.onnx",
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
    "AsyncStream",
    "Batch",
    "Cache",
    "CancelledError",
    "Code",
    "CompiledFunction",
    "ComputeContext",
    "ConstructionContext",
    "DataLossError",
    "DeadlineExceededError",
    "Dim",
    "FailedPreconditionError",
    "Graph",
    "InferenceContext",
    "InternalError",
    "InvalidArgumentError",
    "Limit",
    "Node",
    "NotFoundError",
    "OpBuilder",
    "OpError",
    "OpKernel",
    "OpLibrary",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "Session",
    "Shape",
    "Stats",
    "Stream",
    "Tensor",
    "TensorLike",
    "Trace",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "Variable",
    "abs",
    "add",
    "add_n",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argwhere",
    "assert_that",
    "async_identity",
    "avg_pool",
    "batch_norm",
    "batched",
    "bias_add",
    "bitcast",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "cast",
    "ceil",
    "check_numerics",
    "clip",
    "concat",
    "cond",
    "conj",
    "constant",
    "conv2d",
    "conv2d_transpose",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "current_context",
    "decode_raw",
    "depthwise_conv2d",
    "device",
    "divide",
    "divide_no_nan",
    "einsum",
    "elu",
    "ensure_shape",
    "equal",
    "erf",
    "erfc",
    "exp",
    "expand_dims",
    "explain_shape",
    "expm1",
    "flip",
    "floor",
    "floor_divide",
    "full",
    "function",
    "gather",
    "gather_nd",
    "greater",
    "greater_equal",
    "identity",
    "imag",
    "import_graph_def",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "leaky_relu",
    "left_shift",
    "less",
    "less_equal",
    "load",
    "load_op_library",
    "log",
    "log1p",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "map_fn",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "name_scope",
    "negative",
    "no_op",
    "non_max_suppression",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "onnx_op",
    "op",
    "pad",
    "placeholder",
    "placeholder_with_default",
    "power",
    "prod",
    "random_categorical",
    "random_normal",
    "random_shuffle",
    "random_uniform",
    "rank",
    "real",
    "reciprocal",
    "register_kernel",
    "register_op",
    "relu",
    "relu6",
    "remainder",
    "reshape",
    "resize_images",
    "right_shift",
    "round",
    "rsqrt",
    "shape",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "size",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "square",
    "squared_difference",
    "squeeze",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "tan",
    "tanh",
    "tile",
    "top_k",
    "transpose",
    "truncated_normal",
    "unchanged_shape",
    "unique",
    "unsorted_segment_sum",
    "unstack",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]
