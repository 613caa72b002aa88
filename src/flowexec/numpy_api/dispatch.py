"""Find the rule for a NumPy function, and reject the calls that no rule can serve."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.graph.building import all_or_nothing
from flowexec.graph.tensor import Tensor

Rule: TypeAlias = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[object, Rule] = {}

# A rule that lacks one of these keywords still accepts these values, which change nothing.
_NEUTRAL: dict[str, list[object]] = {
    "casting": ["same_kind"],
    "device": ["cpu"],
    "order": ["C"],
    "overwrite_input": [False],
    "returned": [False],
    "subok": [False, True],
    "where": [True],
}
# This is NumPy's default for `keepdims` and other keywords. A wrapper may pass it on explicitly.
_NOT_GIVEN = vars(np)["_NoValue"]
_INSTEAD_OF_KEYWORD = {
    "out": "a tensor is never written in place, so use the result: `a = a + t`, not `a += t`",
    "where": "choose the elements with np.where",
    "order": "a tensor has neither a layout nor fields; for Fortran order, transpose it",
    "casting": "cast the operands with .astype",
}
_INSTEAD_OF_FUNCTION = {
    name: advice
    for names, advice in {
        "unique unique_values unique_inverse": "use fx.unique, which keeps the order first seen",
        "partition argpartition": "use fx.top_k, np.sort or np.argsort",
        "bincount histogram add.at add.reduceat": "use fx.unsorted_segment_sum",
        "apply_along_axis": "use fx.map_fn",
        "array_equal array_equiv": "use np.all(np.equal(a, b))",
        "copyto place put put_along_axis putmask fill_diagonal": "use np.where for a new tensor",
        "compress extract": "index with the mask, as in x[mask]",
        "delete insert": "join slices with np.concatenate",
        "convolve correlate": "use fx.conv2d",
        "linspace": "scale fx.arange",
        "erf": "use fx.erf",
        "erfc": "use fx.erfc",
        "expit": "use fx.sigmoid",
    }.items()
    for name in names.split()
}


class Unsupported(InvalidArgumentError, TypeError):
    """A call that cannot be traced. NumPy's protocols promise callers a TypeError for that."""


def rule(*functions: object) -> Callable[[_Rule], _Rule]:
    """Register the decorated function as the rule for these NumPy functions.

    A rule lists the parameters that it serves, in NumPy's order. An `out` parameter only keeps the
    later ones in position, since a call that passes `out` is rejected before the rule runs.
    """

    def register(fn: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(functions, fn))
        return fn

    return register


def call_function(
    tensor: Tensor, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Add the nodes of `function(*args, **kwargs)`, which has `tensor` among its arguments."""
    module = str(function.__module__).replace("numpy", "np", 1)
    with all_or_nothing(f"{module}.{function.__name__}", None, tensor):
        if function not in RULES:
            raise no_rule(function.__name__)
        return call_rule(RULES[function], args, kwargs)


def no_rule(name: str) -> Unsupported:
    """Return the error for a function that has no rule, with advice on what to use instead."""
    advice = _INSTEAD_OF_FUNCTION.get(
        name, "write it with other NumPy functions or fx builders, or call it in an fx.op"
    )
    return Unsupported(f"{name} cannot be traced; {advice}")


_signature = functools.cache(inspect.signature)


def call_rule(fn: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a rule, after checking that it serves every argument that would change the result."""
    signature = _signature(fn)
    kwargs = {name: value for name, value in kwargs.items() if value is not _NOT_GIVEN}
    for name in kwargs.keys() - signature.parameters.keys():
        require_neutral(name, kwargs[name])
    served = {name: value for name, value in kwargs.items() if name in signature.parameters}
    try:
        bound = signature.bind(*args, **served)
    except TypeError as error:
        raise Unsupported(f"{error}; on tensors it takes {list(signature.parameters)}") from None
    require_neutral("out", bound.arguments.get("out"))
    return fn(*args, **served)


def require_neutral(keyword: str, value: object) -> None:
    """Raise an error for an argument that no rule serves, unless its value changes nothing."""
    is_neutral = isinstance(value, str | bool) and value in _NEUTRAL.get(keyword, [])
    if value is not None and not is_neutral:
        advice = _INSTEAD_OF_KEYWORD.get(keyword, "leave it out, or call NumPy in an fx.op")
        raise Unsupported(f"{keyword}= is not supported on tensors; {advice}")
