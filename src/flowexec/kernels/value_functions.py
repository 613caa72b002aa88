"""This module has the parts from which ops build their value functions.

A value function tells inference the elements of a small tensor of ints or bools, so that arithmetic
on shapes keeps its symbolic sizes. Each element is a `Dim`, which here may be negative. A bool is 0
or 1, and an unknown element is None.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext, ValueFn
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.kernels.inputs import elements


def each_element(on_dims: Callable[..., Dim]) -> ValueFn:
    """Return the value function of an op that applies `on_dims` to its broadcast inputs."""

    def value(c: InferenceContext) -> Any:
        if c._inputs[0].dtype.kind not in "bi" or all(x.value is None for x in c._inputs):
            return None
        if c._outputs[0].dims == ():  # Most values are scalars, which need no arrays.
            values = [c._ask(index).value for index in range(c.num_inputs)]
            return on_dims(*[None if x is None else x.item() for x in values])
        operands = [elements(c, index) for index in range(c.num_inputs)]
        if any(x is None for x in operands):
            return None
        return np.frompyfunc(on_dims, len(operands), 1)(*operands)

    return value


def rearranged(c: InferenceContext, kernel: Callable[..., Any], moved: Collection[int]) -> Any:
    """Return the value of an op that only moves the elements of the inputs listed in `moved`.

    This runs `kernel` on those inputs as object arrays of dimensions. The result is None unless the
    other inputs are known in full. It is None too if the kernel refuses them, since the run will
    report that.
    """
    inputs = [elements(c, i) if i in moved else c.input_value(i) for i in range(c.num_inputs)]
    if any(x is None for x in inputs):
        return None
    try:
        return kernel(*inputs)
    except InvalidArgumentError:
        return None


def negated(x: Dim) -> Dim:
    return d.multiply(-1, x)


def magnitude(x: Dim) -> Dim:
    return d.as_size(d.maximum(x, negated(x)))


def clamped(x: Dim, low: Dim, high: Dim) -> Dim:
    return d.maximum(d.minimum(x, high), low)


def negated_flag(flag: Dim) -> Dim:
    """Return the logical negation of a flag that is 0 or 1."""
    return d.as_size(d.subtract(1, flag))


def is_less(x: Dim, y: Dim) -> Dim:
    return d.minimum(d.maximum(d.subtract(y, x), 0), 1)


def is_at_most(x: Dim, y: Dim) -> Dim:
    return negated_flag(is_less(y, x))


def is_unequal(x: Dim, y: Dim) -> Dim:
    return 1 if d.provably_differ(x, y) else d.add(is_less(x, y), is_less(y, x))


def chosen(flag: Dim, then: Dim, otherwise: Dim) -> Dim:
    """Return `then` where `flag` is 1, and `otherwise` where it is 0."""
    if isinstance(flag, int) or then == otherwise:
        return then if flag else otherwise
    if flag is None:
        return None
    if flag in (is_less(then, otherwise), is_at_most(then, otherwise)):
        return d.minimum(then, otherwise)
    if flag in (is_less(otherwise, then), is_at_most(otherwise, then)):
        return d.maximum(then, otherwise)
    mixed = d.add(otherwise, d.multiply(flag, d.subtract(then, otherwise)))
    return d.as_size(mixed) if d.never_negative(then) and d.never_negative(otherwise) else mixed
