"""These rules build arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import DType, is_float
from flowexec.formats.onnx.rules.float_sizes import all_as_integers, as_integers
from flowexec.formats.onnx.rules.operands import (
    as_float,
    cast,
    constant_list,
    constant_value,
    inferred_elements,
    is_all_zero,
    widened,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.formats.onnx.rules.text import cast_string
from flowexec.formats.onnx.weights import read_dtype
from flowexec.graph import operators
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where
from flowexec.kernels.math.magnitudes import clip

_SAME = """Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Equal Erf
    Exp Expm1 Floor Log1p Mul Neg Reciprocal Relu Round Sigmoid Sin Sinh Softplus
    Softsign Sqrt Sub Tan Tanh"""
_RENAMED = {
    "Add": "AddV2",
    "And": "LogicalAnd",
    "BitwiseNot": "Invert",
    "GreaterOrEqual": "GreaterEqual",
    "IsNaN": "IsNan",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Where": "SelectV2",
    "Xor": "NotEqual",
}


def _calling(op: str) -> Callable[..., Tensor]:
    """Return a rule that passes its inputs to flowexec's op `op`."""
    return lambda *inputs: add_node(op, *inputs)


def _folding(op: str) -> Callable[..., Tensor]:
    """Return a rule that combines any number of inputs with flowexec's binary op `op`."""
    return lambda *inputs: functools.reduce(functools.partial(add_node, op), inputs)


for _theirs, _ours in {**{op: op for op in _SAME.split()}, **_RENAMED}.items():
    rule(_theirs)(_calling(_ours))
for _theirs, _ours in {"Max": "Maximum", "Min": "Minimum", "Sum": "AddV2"}.items():
    rule(_theirs)(_folding(_ours))


def _comparing(op: str) -> Callable[[Tensor, Tensor], Tensor]:
    def convert(x: Tensor, y: Tensor) -> Tensor:
        # Before opset 9 only floats could be compared, so exporters cast sizes to those.
        if is_float(x.dtype) and "Cast" in (x.node.op, y.node.op):
            x, y = all_as_integers(x, y) or (x, y)
        return add_node(op, x, y)

    return convert


rule("Greater")(_comparing("Greater"))
rule("Less")(_comparing("Less"))


@rule("Identity", stored=[0])
def _identity(x: Any) -> list[Any]:
    return [x]


@rule("Dropout", ignore="seed")
def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Tensor | None = None, *, site: Site
) -> list[Tensor]:
    if training_mode is not None and not is_all_zero(training_mode) and not is_all_zero(ratio):
        raise UnimplementedError("dropout in training mode is not supported")
    if not site.uses(1):
        return [x]
    kept = np.ones((), bool if site.version >= 10 else x.dtype)
    return [x, add_node("Fill", add_node("Shape", x), kept)]


@rule("Mean")
def _mean(*inputs: Tensor) -> Tensor:
    return _folding("AddV2")(*inputs) / len(inputs)


@rule("Abs")
def _abs(x: Tensor) -> Tensor:
    return operators.absolute(x)


@rule("Sign")
def _sign(x: Tensor) -> Tensor:
    return add_node("Minimum", x, 1) if x.dtype.kind == "u" else add_node("Sign", x)


@rule("Log")
def _log(x: Tensor) -> Tensor:
    if x.node.op == "Sum" and x.dtype.itemsize < 4:
        # Rounded to 16 bits, a sum near 1 would lose the small terms that its logarithm is made of.
        terms, axes = x.node.inputs
        total = add_node("Sum", widened(terms), axes, keep_dims=x.node.attrs["keep_dims"])
        return cast(add_node("Log", total), x.dtype)
    return add_node("Log", x)


@rule("Div")
def _divide(x: Tensor, y: Tensor, *, site: Site) -> Tensor:
    if is_float(x.dtype):
        return add_node("RealDiv", x, y)
    return add_node("FloorDiv" if _counts_windows(x, y, site) else "Div", x, y)


def _counts_windows(x: Tensor, y: Tensor, site: Site) -> bool:
    """Return whether `x // y + 1` is the number of windows of an earlier convolution.

    Exporters recompute that number in order to reshape the convolution's result. There is at least
    one window, so `x` is not negative, and floor division gives the same symbolic size as the
    convolution's own formula.
    """
    if not site.window_counts or x.shape.size != 1 or y.shape.size != 1:
        return False
    (top,), (bottom,) = inferred_elements(x), inferred_elements(y)
    if not isinstance(bottom, int) or bottom < 1:
        return False
    return d.add(d.floor_divide(top, bottom), 1) in site.window_counts


@rule("Mod")
def _modulo(x: Tensor, y: Tensor, *, fmod: int) -> Any:
    if not fmod and not is_float(x.dtype):
        return x % y
    return cast((np.fmod if fmod else np.remainder)(widened(x), widened(y)), x.dtype)


@rule("Pow")
def _power(x: Tensor, y: Tensor) -> Tensor:
    exponent = constant_list(y) if y.shape.rank == 0 else None
    if exponent == [2]:
        return x * x
    if exponent == [3]:
        wide = widened(x)
        return cast(wide * wide * wide, x.dtype)
    if not is_float(x.dtype) and y.dtype.kind == "i":
        base, power = (x, y) if x.dtype == y.dtype else (cast(x, "int64"), cast(y, "int64"))
        return cast(_integer_power(base, power), x.dtype)
    if x.dtype == y.dtype:
        return add_node("Pow", x, y)
    if is_float(x.dtype):
        shared = widened(x).dtype if y.dtype != np.float64 else y.dtype
    else:
        shared = np.dtype("float64" if is_float(y.dtype) else "int64")
    return cast(add_node("Pow", cast(x, shared), cast(y, shared)), x.dtype)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """Return `x ** y`. flowexec's Pow refuses a negative power, which ONNX Runtime truncates."""
    if (value := constant_value(y)) is not None and not (value < 0).any():
        return add_node("Pow", x, y)
    # Only 1 and -1 have negative powers that do not truncate to 0, and for them the parity decides.
    power = add_node("Pow", x, where(y < 0, y % 2, y))
    return where((y >= 0) | (x == 1) | (x == -1), power, 0)


@rule("BitShift")
def _shift(x: Tensor, y: Tensor, *, direction: str) -> Any:
    """Shift with NumPy's ops, which can shift out every bit, whereas TensorFlow's clamp the
    count.
    """
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y)


@rule("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    if detect_negative and detect_positive:
        return add_node("IsInf", x)
    if not (detect_negative or detect_positive):
        return add_node("Fill", add_node("Shape", x), False)
    return x == (math.inf if detect_positive else -math.inf)


@rule("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Build a Clip. Before opset 11 the bounds are float attributes, which may overflow `x`'s
    dtype.
    """
    with np.errstate(over="ignore"):
        low, high = (np.asarray(y).astype(x.dtype) if type(y) is float else y for y in (min, max))
    if x.shape.rank and constant_list(low) == [0] and constant_list(high) == [6]:
        return add_node("Relu6", x)
    return x if low is None and high is None else clip(x, low, high)


@rule("Cast", ignore="round_mode saturate")
def _cast(x: Tensor, *, to: int) -> Tensor:
    return _converted(x, read_dtype(to))


@rule("CastLike", ignore="round_mode saturate")
def _cast_like(x: Tensor, like: Tensor) -> Tensor:
    return _converted(x, like.dtype)


def _converted(x: Tensor, dtype: DType) -> Tensor:
    """Cast `x`. A float that was computed from sizes is recomputed in integers, so inference
    follows it.
    """
    if x.dtype.hasobject != dtype.hasobject:
        return cast_string(x, dtype)
    if is_float(x.dtype) and dtype in (np.int32, np.int64):
        whole = as_integers(x, truncate=True)
        x = x if whole is None else whole
    return cast(x, dtype)


@rule("BitCast")
def _bitcast(x: Tensor, *, to: int) -> Tensor:
    if (dtype := read_dtype(to)).itemsize != x.dtype.itemsize:
        raise InvalidArgumentError(f"{x.dtype} and {dtype} differ in width")
    bits = cast(x, "uint8") if x.dtype == bool else x
    return bits != 0 if dtype.kind == "b" else add_node("Bitcast", bits, type=dtype)


@rule("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return add_node("LeakyRelu", x, alpha=alpha)


@rule("PRelu")
def _parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@rule("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return add_node("Elu", x) if alpha == 1 else where(x < 0, alpha * add_node("Expm1", x), x)


@rule("Selu")
def _selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@rule("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return clip(alpha * x + beta, 0, 1)


@rule("HardSwish")
def _hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@rule("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x > alpha, x, 0)


@rule("Shrink")
def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    """Build Shrink. ONNX's own function casts the attributes to integers for an integer `x`."""
    wide = as_float(x)
    moved = cast(where(wide < -lambd, wide + bias, wide - bias), x.dtype) if bias else x
    return where((wide < -lambd) | (wide > lambd), moved, 0)


@rule("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    wide = widened(x)
    if approximate == "tanh":
        curve = add_node("Tanh", math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    elif approximate == "none":
        curve = add_node("Erf", wide * math.sqrt(0.5))
    else:
        raise InvalidArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return cast(0.5 * wide * (curve + 1), x.dtype)
