"""This module reads the arrays that constants and variables hold, and summarises their values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.display import wording as w
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

_FIRST_VALUES = 6


def count_parameters(weights: Iterable[Tensor]) -> int:
    return sum(held_array(x.node).size for x in weights)


def held_array(node: Node) -> Array:
    """Return a constant's value, or a variable's initial value."""
    array: Array = node._attrs["value" if node.op == "Const" else "initial"]
    return array


def stored_shape(weight: Tensor) -> Shape:
    """Return a weight's shape in its model's file, even if the graph holds it in another layout."""
    origin = weight.node._origin
    return Shape((origin and origin.shape) or held_array(weight.node).shape)


def values_of(array: Array) -> str:
    """Return an array's range and its first values."""
    if not array.size:
        return "empty"
    first = [_number(x) for x in array.flat[:_FIRST_VALUES].tolist()]
    if array.size <= _FIRST_VALUES:
        return ", ".join(first)
    text = f"starts {', '.join(first)}"
    if array.dtype.kind in "bcOSU":
        return text
    # A weight that repeats one number may be a broadcast view that is far larger than its memory.
    distinct = array[tuple(slice(None) if step else slice(1) for step in array.strides)]
    with np.errstate(all="ignore"), contextlib.suppress(TypeError):
        text = f"from {_number(distinct.min().item())} to {_number(distinct.max().item())}; {text}"
    return text


def _number(value: object) -> str:
    if isinstance(value, str | bytes):
        return w.clip(repr(value[:100]), 24)
    if isinstance(value, float | complex):
        return f"{value:.4g}"
    return w.attr_text(value)
