"""Pick the nodes for an elementwise ufunc.

NumPy says which dtypes the ufunc's loop takes. A built-in op is used if it gives NumPy's values for
those dtypes, since built-in ops can be fused and can run on a GPU. Any other case gets an fx.Ufunc
node, whose kernel is the ufunc itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import DType, is_float, name_of
from flowexec.graph.building import add_node
from flowexec.graph.size_tensors import may_not_fit
from flowexec.graph.tensor import Tensor
from flowexec.numpy_api.operands import (
    Operand,
    ask_numpy,
    numpy_dtype,
    read,
    require_numbers,
    strong,
    tensor,
    type_of,
)

_COMPARISONS = {
    np.equal: "Equal",
    np.not_equal: "NotEqual",
    np.less: "Less",
    np.less_equal: "LessEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterEqual",
}
_LOGIC = {
    np.logical_and: "LogicalAnd",
    np.logical_or: "LogicalOr",
    np.logical_xor: "NotEqual",
    np.logical_not: "LogicalNot",
}
_ON_BOOLS: dict[Any, str] = {
    **_LOGIC,
    **dict.fromkeys([np.multiply, np.minimum, np.bitwise_and], "LogicalAnd"),
    **dict.fromkeys([np.add, np.maximum, np.bitwise_or], "LogicalOr"),
    np.bitwise_xor: "NotEqual",
    np.invert: "LogicalNot",
}
# Each op is used for all the dtypes that it accepts, unless `_differs` says otherwise.
_OPS: dict[Any, str] = {
    **_COMPARISONS,
    np.absolute: "Abs",
    np.add: "AddV2",
    np.arccos: "Acos",
    np.arccosh: "Acosh",
    np.arcsin: "Asin",
    np.arcsinh: "Asinh",
    np.arctan: "Atan",
    np.arctan2: "Atan2",
    np.arctanh: "Atanh",
    np.bitwise_and: "BitwiseAnd",
    np.bitwise_or: "BitwiseOr",
    np.bitwise_xor: "BitwiseXor",
    np.ceil: "Ceil",
    np.conjugate: "Conj",
    np.cos: "Cos",
    np.cosh: "Cosh",
    np.divide: "RealDiv",
    np.exp: "Exp",
    np.expm1: "Expm1",
    np.fabs: "Abs",
    np.float_power: "Pow",
    np.floor: "Floor",
    np.floor_divide: "FloorDiv",
    np.fmod: "Mod",
    np.invert: "Invert",
    np.isfinite: "IsFinite",
    np.isinf: "IsInf",
    np.isnan: "IsNan",
    np.left_shift: "LeftShift",
    np.log: "Log",
    np.log1p: "Log1p",
    np.maximum: "Maximum",
    np.minimum: "Minimum",
    np.multiply: "Mul",
    np.negative: "Neg",
    np.power: "Pow",
    np.reciprocal: "Reciprocal",
    np.remainder: "FloorMod",
    np.right_shift: "RightShift",
    np.rint: "Rint",
    np.sign: "Sign",
    np.sin: "Sin",
    np.sinh: "Sinh",
    np.sqrt: "Sqrt",
    np.square: "Square",
    np.subtract: "Sub",
    np.tan: "Tan",
    np.tanh: "Tanh",
}
# These powers of a float have quicker ops. A square root differs from a power at -0.0 and -inf, so
# it is used only with the versions of NumPy that take the same shortcut.
_POWERS: dict[float, str] = {2: "Square", -1: "Reciprocal"}
if np.lib.NumpyVersion(np.__version__) >= "2.3.0":
    _POWERS[0.5] = "Sqrt"


def apply(ufunc: np.ufunc, *values: Any, dtype: Any = None, result: int = 0) -> Tensor:
    """Return `ufunc(*values)`, or if the ufunc has several results, the one numbered `result`."""
    operands = list(map(read, values))
    dtypes = loop_dtypes(ufunc, operands, dtype)
    if ufunc not in (np.equal, np.not_equal):
        require_numbers(*dtypes)
    if ufunc in _LOGIC:
        return add_node(_LOGIC[ufunc], *[tensor(x, bool) for x in operands])
    if ufunc in _COMPARISONS and any(map(_is_out_of_range, operands, dtypes)):
        return _compare_out_of_range(ufunc, operands)
    if ufunc in _COMPARISONS and any(map(may_not_fit, operands, dtypes)):
        return apply(ufunc, *map(strong, operands))
    if ufunc is np.divmod:
        return apply((np.floor_divide, np.remainder)[result], *operands, dtype=dtype)
    # Only a plain operand's value is certain, since a feed may replace even a constant tensor.
    last = operands[-1]
    is_plain = isinstance(last, np.ndarray | int | float | complex)
    known = ask_numpy(np.asarray, last, dtypes[ufunc.nin - 1]) if is_plain else None
    if ufunc is np.power and known is not None and known.ndim == 0:
        is_compiled = name_of(dtypes[0]) in ("float32", "float64")
        if is_compiled and (op := _POWERS.get(known.item())):
            return add_node(op, tensor(operands[0], dtypes[0]))
    inputs = list(map(tensor, operands, dtypes))
    if (nodes := _from_built_in_ops(ufunc, inputs, known)) is not None:
        return nodes
    wanted = dtypes[ufunc.nin + result]
    return add_node("fx.Ufunc", inputs, ufunc=ufunc.__name__, result=result, Tout=wanted)


def loop_dtypes(ufunc: np.ufunc, operands: Sequence[Operand], dtype: Any) -> tuple[DType, ...]:
    """Return the dtypes of the inputs and then of the outputs of the loop that NumPy would run."""
    given = (*map(type_of, operands), *[None] * ufunc.nout)
    if dtype is None:
        return ask_numpy(ufunc.resolve_dtypes, given)
    signature = (*[None] * ufunc.nin, *[numpy_dtype(dtype)] * ufunc.nout)
    return ask_numpy(ufunc.resolve_dtypes, given, signature=signature)


def _is_out_of_range(operand: Operand, dtype: DType) -> bool:
    if type(operand) is not int or dtype.kind not in "iu":
        return False
    return not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


def _compare_out_of_range(ufunc: np.ufunc, operands: Sequence[Operand]) -> Tensor:
    """Compare integers with a Python int outside their range, which gives one answer for all."""
    (x,) = [tensor(x) for x in operands if type(x) is not int]
    samples = [x if type(x) is int else np.zeros((), type_of(x)) for x in operands]
    return add_node("Equal" if ask_numpy(ufunc, *samples) else "NotEqual", x, x)


def _from_built_in_ops(ufunc: np.ufunc, inputs: list[Tensor], known: Any) -> Tensor | None:
    """Return the ufunc's result from built-in ops, or None if they would not give NumPy's values.

    `known` is the value of the last operand if that is plain, and otherwise None.
    """
    x, y = inputs[0], inputs[-1]
    dtype = x.dtype
    if dtype != y.dtype:
        return None
    if _changes_nothing(ufunc, dtype):
        return x
    if dtype.kind == "b" and ufunc in _ON_BOOLS:
        return add_node(_ON_BOOLS[ufunc], *inputs)
    if ufunc is np.absolute and dtype.kind == "c":
        return abs(x)
    if ufunc is np.trunc:
        return add_node("SelectV2", x < 0, add_node("Ceil", x), add_node("Floor", x))
    if ufunc in (np.fmax, np.fmin) and is_float(dtype):
        keeps_x = (x >= y if ufunc is np.fmax else x <= y) | add_node("IsNan", y)
        return add_node("SelectV2", keeps_x, x, y)
    if (op := _OPS.get(ufunc)) is None or _differs(op, dtype, known):
        return None
    allowed = REGISTRY.op(op).attrs["T"].allowed
    return add_node(op, *inputs) if allowed is None or name_of(dtype) in allowed else None


def _changes_nothing(ufunc: np.ufunc, dtype: DType) -> bool:
    return (
        ufunc is np.positive
        or (ufunc is np.conjugate and dtype.kind != "c")
        or (ufunc is np.absolute and dtype.kind in "bu")
        or (ufunc in (np.floor, np.ceil, np.trunc) and dtype.kind in "biu")
    )


def _differs(op: str, dtype: DType, known: Any) -> bool:
    """Return whether an op may give other values than its ufunc does."""
    if op in ("FloorDiv", "FloorMod", "Mod") and dtype.kind in "iu":
        return known is None or not known.all()  # The op refuses a divisor of 0; NumPy gives 0.
    if op in ("LeftShift", "RightShift"):  # The op clamps a count; NumPy shifts all bits out.
        return known is None or not ((known >= 0) & (known < 8 * dtype.itemsize)).all()
    return op == "FloorDiv" or (op == "Log1p" and dtype.kind == "c")
