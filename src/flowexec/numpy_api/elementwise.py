"""This module has the rules for elementwise functions other than ufuncs, and for dtype queries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Symbolic, as_int
from flowexec.core.types.dtypes import DType
from flowexec.graph.building import add_node, int_vector
from flowexec.graph.size_tensors import may_not_fit
from flowexec.graph.tensor import Tensor
from flowexec.kernels.math import complex_numbers
from flowexec.numpy_api import indexing, reductions
from flowexec.numpy_api.dispatch import RULES, Unsupported, rule
from flowexec.numpy_api.operands import (
    along,
    ask_numpy,
    axis_of,
    flat,
    is_inexact,
    numbers,
    numpy_dtype,
    promoted,
    promoted_arrays,
    read,
    result_type,
    sizes_of,
    stand_in,
    tensor,
)
from flowexec.numpy_api.ufuncs import apply


@rule(np.where)
def where(condition: Any, *branches: Any) -> Any:
    if not branches:
        return indexing.nonzero(condition)
    if len(branches) != 2:
        raise InvalidArgumentError("give both x and y, or neither")
    return add_node("SelectV2", tensor(condition, bool), *promoted(*branches))


@rule(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    conditions = list(map(tensor, condlist))
    *choices, result = promoted(*choicelist, default)
    if len(conditions) != len(choices) or any(x.dtype != bool for x in conditions):
        raise InvalidArgumentError("there must be one condition, of bools, for each choice")
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = add_node("SelectV2", condition, choice, result)
    return result


@rule(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tensor:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise InvalidArgumentError("give a_min and a_max, or min and max, but not both")
    x, low, high = numbers(a), min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu":
        low, high = _bounds_in_range(low, high, x.dtype)
    if low is None:
        return x if high is None else apply(np.minimum, x, high)
    if high is None:
        return apply(np.maximum, x, low)
    x, low, high = promoted(x, low, high)
    if x.dtype.kind == "c":
        raise Unsupported("complex numbers have no order to clip by; clip .real and .imag")
    return apply(np.minimum, apply(np.maximum, x, low), high)


def _bounds_in_range(low: Any, high: Any, dtype: DType) -> tuple[Any, Any]:
    """Adjust the bounds of a clip to the range of an integer dtype.

    A Python int beyond the range clips nothing, so it becomes None. A symbolic size is clamped.
    """
    limits = np.iinfo(dtype)
    if may_not_fit(low, dtype):
        low = d.maximum(low, limits.min)
    if may_not_fit(high, dtype) and dtype.itemsize < 4:
        high = d.minimum(high, limits.max)
    return (
        None if type(low) is int and low <= limits.min else low,
        None if type(high) is int and high >= limits.max else high,
    )


def _by_parts(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `fn` to a real tensor, or to each part of a complex one."""
    if x.dtype.kind != "c":
        return fn(x)
    return add_node("Complex", fn(real(x)), fn(imag(x)), Tout=x.dtype)


@rule(np.round, np.around)
def round(a: Any, decimals: Any = 0, out: None = None) -> Tensor:
    x, places = numbers(a), as_int(decimals)
    if places is None:
        raise InvalidArgumentError(f"decimals must be an int, not {decimals!r}")
    dtype = ask_numpy(np.round, stand_in(x), places).dtype
    if x.dtype.kind in "iu" and places >= 0:
        return x
    scale = float(ask_numpy(np.power, 10.0, abs(places)))
    there, back = (np.multiply, np.divide) if places > 0 else (np.divide, np.multiply)

    def rounded(part: Tensor) -> Tensor:
        if not places:
            return apply(np.rint, part)
        return apply(back, apply(np.rint, apply(there, part, scale)), scale)

    return tensor(_by_parts(rounded, x), dtype)


@rule(np.fix)
def fix(x: Any, out: None = None) -> Tensor:
    return apply(np.trunc, x)


@rule(np.nan_to_num)
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    if not copy:
        raise Unsupported("copy=False asks for a write in place; use the result instead")

    def replaced(part: Tensor) -> Tensor:
        largest = np.nextafter(part.dtype.type(np.inf), part.dtype.type(0))
        result = part
        for mask, value in [
            (add_node("IsNan", part), nan),
            (isposinf(part), largest if posinf is None else posinf),
            (isneginf(part), -largest if neginf is None else neginf),
        ]:
            result = add_node("SelectV2", mask, tensor(value, part.dtype), result)
        return result

    x = numbers(x)
    return _by_parts(replaced, x) if is_inexact(x.dtype) else x


def _equals_infinity(value: Any, infinity: float) -> Tensor:
    if (x := numbers(value)).dtype.kind == "c":
        raise Unsupported("a complex infinity has no sign; test .real or .imag")
    return apply(np.equal, x, infinity)


@rule(np.isposinf)
def isposinf(x: Any, out: None = None) -> Tensor:
    return _equals_infinity(x, np.inf)


@rule(np.isneginf)
def isneginf(x: Any, out: None = None) -> Tensor:
    return _equals_infinity(x, -np.inf)


@rule(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Tensor:
    x, y = read(a), read(b)
    # The tolerance stays a Python number, so it is weak in promotion.
    if isinstance(y, int | float | complex):
        y = y * 1.0
        size: Any = abs(y)
    else:
        y = tensor(y, result_type(y, 1.0))
        size = apply(np.absolute, y)
    if all(type(number) in (int, float) for number in (size, rtol, atol)):
        bound = atol + rtol * size
    else:
        bound = apply(np.add, atol, apply(np.multiply, rtol, size))
    is_near = apply(np.less_equal, apply(np.absolute, apply(np.subtract, x, y)), bound)
    close = is_near & apply(np.isfinite, y) | apply(np.equal, x, y)
    return close | apply(np.isnan, x) & apply(np.isnan, y) if equal_nan else close


@rule(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Tensor:
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


@rule(np.isin)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: Any = False,
    invert: Any = False,
    *,
    kind: Any = None,
) -> Tensor:
    x, choices = tensor(element), flat(tensor(test_elements))
    found = reductions.any(apply(np.equal, x[..., None], choices), -1)
    return ~found if invert else found


@rule(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x, order = numbers(a), as_int(n)
    if order is None or order < 0:
        raise InvalidArgumentError(f"n must be an int that is not negative, not {n!r}")
    if order == 0:
        return x
    axis = axis_of(x, axis)
    parts = promoted_arrays([part for part in (prepend, x, append) if part is not None])
    if len(parts) > 1:
        edge = int_vector([1 if i == axis else size for i, size in enumerate(sizes_of(x))])
        parts = [add_node("Fill", edge, part) if part.shape.rank == 0 else part for part in parts]
        x = add_node("ConcatV2", parts, axis)
    for _ in range(order):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@rule(np.real)
def real(val: Any) -> Tensor:
    x = numbers(val)
    return complex_numbers.real(x) if x.dtype.kind == "c" else x


@rule(np.imag)
def imag(val: Any) -> Tensor:
    x = numbers(val)
    return complex_numbers.imag(x) if x.dtype.kind == "c" else add_node("ZerosLike", x)


@rule(np.angle)
def angle(z: Any, deg: Any = False) -> Tensor:
    x = numbers(z)
    radians = apply(np.arctan2, imag(x) if x.dtype.kind == "c" else 0, real(x))
    return apply(np.multiply, radians, 180 / np.pi) if deg else radians


@rule(np.astype)
def astype(x: Any, dtype: Any, *, copy: Any = True, casting: Any = "unsafe") -> Tensor:
    x, dtype = tensor(x), numpy_dtype(dtype)
    if not ask_numpy(np.can_cast, x.dtype, dtype, casting):
        raise Unsupported(f"casting={casting!r} does not allow {x.dtype} to become {dtype}")
    return tensor(x, dtype)


@rule(np.copy)
def copy(a: Any, order: Any = "K") -> Tensor:
    return add_node("Identity", a)


@rule(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    x = tensor(a)
    value = tensor(fill_value, x.dtype if dtype is None else numpy_dtype(dtype))
    sizes = add_node("Shape", x, out_type="int64") if shape is None else int_vector(shape)
    if value.shape.rank == 0:
        return add_node("Fill", sizes, value)
    return add_node("BroadcastTo", value, sizes)


def _like(op: str, number: int, x: Tensor, dtype: Any, shape: Any) -> Tensor:
    if dtype is None and shape is None and not x.dtype.hasobject:
        return add_node(op, x)  # This op can be fused, whereas a Fill cannot.
    return full_like(x, number, dtype, shape=shape)


@rule(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _like("ZerosLike", 0, tensor(a), dtype, shape)


@rule(np.ones_like)
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _like("OnesLike", 1, tensor(a), dtype, shape)


def _about_dtypes(function: Callable[..., Any]) -> Callable[..., DType | type | bool]:
    """Make the rule for a function that reads only the dtypes of its arguments."""

    def answer(*args: Any) -> Any:
        plain = [0 if isinstance(x, Symbolic) else x for x in args]
        return ask_numpy(function, *[stand_in(x) if isinstance(x, Tensor) else x for x in plain])

    return answer


for _function in (np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.result_type):
    RULES[_function] = _about_dtypes(_function)
