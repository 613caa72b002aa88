# This is the whole public API. Type checkers and editors read it, and so does `__init__.py`, which
# imports each name when it is first used.
# isort: skip_file

from .core.errors import (
    AbortedError as AbortedError,
    AlreadyExistsError as AlreadyExistsError,
    CancelledError as CancelledError,
    Code as Code,
    DataLossError as DataLossError,
    DeadlineExceededError as DeadlineExceededError,
    FailedPreconditionError as FailedPreconditionError,
    InternalError as InternalError,
    InvalidArgumentError as InvalidArgumentError,
    NotFoundError as NotFoundError,
    OpError as OpError,
    OutOfRangeError as OutOfRangeError,
    PermissionDeniedError as PermissionDeniedError,
    ResourceExhaustedError as ResourceExhaustedError,
    UnauthenticatedError as UnauthenticatedError,
    UnavailableError as UnavailableError,
    UnimplementedError as UnimplementedError,
    UnknownError as UnknownError,
)
from .core.ops.context import (
    ComputeContext as ComputeContext,
    ConstructionContext as ConstructionContext,
    current_context as current_context,
)
from .core.ops.inference import (
    InferenceContext as InferenceContext,
    unchanged_shape as unchanged_shape,
)
from .core.ops.kernel import AsyncOpKernel as AsyncOpKernel, OpKernel as OpKernel
from .core.ops.policies import Batch as Batch, Cache as Cache, Limit as Limit
from .core.types.dims import Dim as Dim
from .core.types.shapes import Shape as Shape
from .display.explanation import explain_shape as explain_shape
from .display.trace import Trace as Trace
from .formats.importing.graphs import import_graph_def as import_graph_def, load as load
from .formats.models import load_model as load_model
from .formats.onnx.runtime.models import onnx_op as onnx_op
from .graph.function_ops import op as op
from .graph.graph import Graph as Graph
from .graph.node import Node as Node
from .graph.scopes import device as device, name_scope as name_scope
from .graph.tensor import Tensor as Tensor, TensorLike as TensorLike
from .graph.user_ops import (
    OpBuilder as OpBuilder,
    register_kernel as register_kernel,
    register_op as register_op,
)
from .kernels.array.axes import (
    expand_dims as expand_dims,
    squeeze as squeeze,
    transpose as transpose,
)
from .kernels.array.filling import (
    full as full,
    one_hot as one_hot,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from .kernels.array.gathering import gather as gather, gather_nd as gather_nd, take as take
from .kernels.array.grouping import unique as unique
from .kernels.array.identity import (
    async_identity as async_identity,
    ensure_shape as ensure_shape,
    identity as identity,
    placeholder_with_default as placeholder_with_default,
    stop_gradient as stop_gradient,
)
from .kernels.array.joining import concat as concat, stack as stack
from .kernels.array.padding import pad as pad
from .kernels.array.ranges import arange as arange
from .kernels.array.reordering import flip as flip
from .kernels.array.repeating import broadcast_to as broadcast_to, tile as tile
from .kernels.array.reshape import reshape as reshape
from .kernels.array.selecting import argwhere as argwhere, where as where
from .kernels.array.shape_queries import rank as rank, shape as shape, size as size
from .kernels.array.sources import constant as constant, no_op as no_op, placeholder as placeholder
from .kernels.array.splitting import split as split, unstack as unstack
from .kernels.control.branches import cond as cond
from .kernels.control.checks import assert_that as assert_that, check_numerics as check_numerics
from .kernels.control.emitting import emit as emit
from .kernels.control.loops import while_loop as while_loop
from .kernels.control.mapping import map_fn as map_fn
from .kernels.control.policies import batched as batched, guarded as guarded
from .kernels.image.resizing import resize_images as resize_images
from .kernels.image.suppression import non_max_suppression as non_max_suppression
from .kernels.math.arithmetic import (
    add as add,
    add_n as add_n,
    bias_add as bias_add,
    divide as divide,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    subtract as subtract,
)
from .kernels.math.casting import bitcast as bitcast, cast as cast, decode_raw as decode_raw
from .kernels.math.comparisons import (
    equal as equal,
    greater as greater,
    greater_equal as greater_equal,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    not_equal as not_equal,
)
from .kernels.math.complex_numbers import conj as conj, imag as imag, real as real
from .kernels.math.contraction import einsum as einsum
from .kernels.math.division import (
    divide_no_nan as divide_no_nan,
    floor_divide as floor_divide,
    reciprocal as reciprocal,
    remainder as remainder,
)
from .kernels.math.error_function import erf as erf, erfc as erfc
from .kernels.math.linalg import matmul as matmul
from .kernels.math.logic import (
    bitwise_and as bitwise_and,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    invert as invert,
    left_shift as left_shift,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    right_shift as right_shift,
)
from .kernels.math.magnitudes import (
    abs as abs,
    ceil as ceil,
    clip as clip,
    floor as floor,
    round as round,
    sign as sign,
)
from .kernels.math.powers import (
    exp as exp,
    expm1 as expm1,
    log as log,
    log1p as log1p,
    power as power,
    rsqrt as rsqrt,
    sqrt as sqrt,
    square as square,
    squared_difference as squared_difference,
)
from .kernels.math.reductions import (
    all as all,
    any as any,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    sum as sum,
)
from .kernels.math.scans import cumprod as cumprod, cumsum as cumsum
from .kernels.math.searching import argmax as argmax, argmin as argmin, top_k as top_k
from .kernels.math.segments import unsorted_segment_sum as unsorted_segment_sum
from .kernels.math.trigonometry import (
    arccos as arccos,
    arccosh as arccosh,
    arcsin as arcsin,
    arcsinh as arcsinh,
    arctan as arctan,
    arctan2 as arctan2,
    arctanh as arctanh,
    cos as cos,
    cosh as cosh,
    sin as sin,
    sinh as sinh,
    tan as tan,
)
from .kernels.nn.activations import (
    elu as elu,
    leaky_relu as leaky_relu,
    relu as relu,
    relu6 as relu6,
    sigmoid as sigmoid,
    softplus as softplus,
    tanh as tanh,
)
from .kernels.nn.convolution import conv2d as conv2d, depthwise_conv2d as depthwise_conv2d
from .kernels.nn.normalization import batch_norm as batch_norm
from .kernels.nn.pooling import avg_pool as avg_pool, max_pool as max_pool
from .kernels.nn.softmax import log_softmax as log_softmax, softmax as softmax
from .kernels.nn.transposed_convolution import conv2d_transpose as conv2d_transpose
from .kernels.state.sampling import (
    random_categorical as random_categorical,
    random_normal as random_normal,
    random_shuffle as random_shuffle,
    random_uniform as random_uniform,
    truncated_normal as truncated_normal,
)
from .kernels.state.variables import Variable as Variable
from .plugins.loading import OpLibrary as OpLibrary, load_op_library as load_op_library
from .scheduler.counters import Stats as Stats
from .session.async_stream import AsyncStream as AsyncStream
from .session.compiled import CompiledFunction as CompiledFunction
from .session.session import Session as Session
from .session.stream import Stream as Stream
from .session.decorator import function as function
