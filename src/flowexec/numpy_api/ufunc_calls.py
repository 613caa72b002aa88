"""Serve the calls of ufuncs and of their methods, other than those that stand for operators."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.graph.building import all_or_nothing
from flowexec.graph.tensor import Tensor
from flowexec.numpy_api import elementwise, products, reductions
from flowexec.numpy_api.dispatch import Rule, call_rule, no_rule, require_neutral
from flowexec.numpy_api.operands import tensor
from flowexec.numpy_api.ufuncs import apply

# These are listed by name, since older versions of NumPy lack some of the ufuncs.
_WITH_RULES: dict[str, Rule] = {
    "clip": elementwise.clip,  # An array's own `clip` calls a ufunc.
    "matmul": products.matmul,
    "matvec": products.matvec,
    "vecdot": products.vecdot,
    "vecmat": products.vecmat,
    "add.reduce": reductions.sum,
    "multiply.reduce": reductions.prod,
    "maximum.reduce": reductions.max,
    "minimum.reduce": reductions.min,
    "logical_and.reduce": reductions.all,
    "logical_or.reduce": reductions.any,
}


def call_ufunc(
    x: Tensor, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Add the nodes of a ufunc's call or method, which has `x` among its arguments."""
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    # Another library's ufunc may share a name with one of NumPy's, and compute other values.
    is_numpys = vars(np).get(ufunc.__name__) is ufunc
    with all_or_nothing(f"np.{name}" if is_numpys else name, None, x):
        require_neutral("out", kwargs.get("out"))
        if name in _WITH_RULES and (is_numpys or name == "clip"):
            defaults = {} if method == "__call__" else {"axis": 0}
            return call_rule(_WITH_RULES[name], inputs, {**defaults, **kwargs})
        if not is_numpys or ufunc.signature or method not in _METHODS:
            raise no_rule(name)
        return call_rule(_METHODS[method], [ufunc, *inputs], kwargs)


def _call(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Tensor | tuple[Tensor, ...]:
    result = functools.partial(apply, ufunc, *inputs, dtype=dtype)
    return result() if ufunc.nout == 1 else tuple(result(result=i) for i in range(ufunc.nout))


def _outer(ufunc: np.ufunc, a: Any, b: Any, *, dtype: Any = None) -> Tensor | tuple[Tensor, ...]:
    a, b = tensor(a), tensor(b)
    return _call(ufunc, a[(..., *[None] * b.ndim)], b, dtype=dtype)


_METHODS: dict[str, Rule] = {
    "__call__": _call,
    "accumulate": reductions.accumulate,
    "outer": _outer,
}
