"""These helpers give rules their inputs' constant values, sizes and axes, and rearrange tensors.

Each works on what is known before the run where it can, and otherwise adds nodes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.errors import UnimplementedError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array, DTypeLike, as_dtype, is_float
from flowexec.core.types.shapes import normalize_axis, unknown_shape
from flowexec.formats.onnx.weights import Weight
from flowexec.graph.building import add_node, int_vector
from flowexec.graph.positions import size_along
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import as_tensor, in_dtype
from flowexec.kernels.evaluating import evaluate

# A size or an index: an int if it is known before the run, and otherwise an int64 scalar.
Size: TypeAlias = Any
# A list of ints, which may be an input in newer opsets and an attribute in older ones.
Ints: TypeAlias = Tensor | Sequence[int]
Stored: TypeAlias = Tensor | Weight

_MOST_EVALUATED = 4096
_DEEPEST_EVALUATED = 24


def constant_value(x: Any) -> Array | None:
    """Return the value of an attribute or of a constant tensor, or None if only the run gives it.

    A small tensor that pure ops compute from constants counts as a constant.
    """
    return _evaluate(x, {}, 0) if isinstance(x, Tensor) else np.asarray(x)


def _evaluate(x: Tensor, found: dict[Tensor, Array | None], depth: int) -> Array | None:
    if (value := x._facts.known_value) is not None or x in found:
        return found.get(x, value)
    node, count = x.node, x.shape.size
    is_small = isinstance(count, int) and count <= _MOST_EVALUATED
    if not (is_small and node._def.pure and node.inputs) or depth > _DEEPEST_EVALUATED:
        return None
    found[x], inputs = None, []
    for tensor in node.inputs:
        if (value := _evaluate(tensor, found, depth + 1)) is None or value.size > _MOST_EVALUATED:
            return None
        inputs.append(value)
    if results := evaluate(node.op, node._attrs, inputs):
        found[x] = results[x.index]
    return found[x]


def constant_list(x: Any) -> list[Any] | None:
    """Return the result of `constant_value` as a flat list, or None."""
    return None if (value := constant_value(x)) is None else list(value.ravel().tolist())


def is_all_zero(x: Any) -> bool:
    """Return whether an input is given, and is known to hold nothing but zeros."""
    return x is not None and (value := constant_value(x)) is not None and not value.any()


def rank_of(x: Stored) -> int:
    """Return the rank of `x`, or refuse the node if the rank is not known before the run."""
    if x.shape.rank is None:
        raise UnimplementedError(
            "the rank of an input is not known before the run; fix the model's sizes with shapes="
        )
    return x.shape.rank


def with_rank_of(x: Tensor, other: Tensor) -> Tensor:
    """Return `x`, which must have the same rank as `other`, with its rank known if either one's
    is.
    """
    if x.shape or not other.shape:
        return x
    return add_node("EnsureShape", x, shape=unknown_shape(rank_of(other)))


def axis_of(x: Tensor, axis: int) -> int:
    """Return an axis of `x` as a non-negative index."""
    return axis if axis >= 0 and not x.shape else normalize_axis(axis, rank_of(x))


def size(x: Stored, axis: int) -> Size:
    """Return the size of one axis, as an int if it is known and otherwise as a tensor."""
    return x.shape[axis] if isinstance(x, Weight) else size_along(x, axis)


def sizes(x: Stored, axes: Iterable[int] | None = None) -> list[Size]:
    return [size(x, axis) for axis in (range(rank_of(x)) if axes is None else axes)]


def shape_of(x: Tensor) -> Tensor:
    return add_node("Shape", x, out_type="int64")


def product(factors: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, list(factors) or [1])


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else add_node("Maximum", a, b)


def select(condition: bool | Tensor, then: Size, otherwise: Size) -> Size:
    """Return `then` if `condition` holds, or else `otherwise`. A bool is decided before the run."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return where(condition, cast(then, "int64"), otherwise)


def vector(items: Ints | Sequence[Size]) -> Tensor:
    """Return sizes, or an input or attribute that holds them, as an int64 vector."""
    if isinstance(items, Tensor):
        return cast(items if items.shape.rank == 1 else reshaped(items, [-1]), "int64")
    packed = int_vector(items)
    return cast(packed, "int64") if isinstance(packed, Tensor) else as_tensor(packed, "int64")


def length_of(x: Ints) -> int:
    """Return the number of elements of `x`, or refuse the node if that is not known before the
    run.
    """
    if not isinstance(count := x.shape.size if isinstance(x, Tensor) else len(x), int):
        raise UnimplementedError(
            "the length of a list of sizes or axes must be known before the run"
        )
    return count


def inferred_elements(x: Ints | Size) -> list[Dim]:
    """Return each element of a small integer input as inference knows it: an int, a symbolic size
    or None.
    """
    if not isinstance(x, Tensor):
        return [x] if isinstance(x, int) else list(x)
    if (value := (x._facts.tracked or x._facts).value) is None:
        return constant_list(x) or [None] * _few(length_of(x))
    return list(value.ravel().tolist())


def _few(count: int) -> int:
    if count > _MOST_EVALUATED:
        raise UnimplementedError(f"a list of {count} sizes or axes is too long")
    return count


def elements(x: Ints) -> list[Size]:
    """Return each element of a small integer input, as an int if it is known and otherwise as a
    tensor.
    """
    dims = inferred_elements(x)
    if all(isinstance(dim, int) for dim in dims):
        return dims
    whole = vector(x)
    return [dim if isinstance(dim, int) else whole[index] for index, dim in enumerate(dims)]


def never_negative(x: Size) -> bool:
    """Return whether inference proves that no element of `x` is negative."""
    return all(map(d.never_negative, inferred_elements(x)))


def scalar(x: Tensor) -> Tensor:
    """Return `x` as a scalar. Exporters often give a vector of one element where a scalar
    belongs.
    """
    return x if x.shape.rank == 0 else reshaped(x, [])


def reshaped(x: Tensor, shape: Tensor | Sequence[Size]) -> Tensor:
    return add_node("Reshape", x, vector(shape))


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == list(range(len(order))) else add_node("Transpose", x, list(order))


def moved(x: Tensor, axis: int, to: int) -> Tensor:
    """Return `x` with the axis `axis` moved to the position `to`."""
    if axis == to:
        return x
    order = list(range(rank := rank_of(x)))
    order.insert(normalize_axis(to, rank), order.pop(normalize_axis(axis, rank)))
    return transposed(x, order)


def sliced(x: Tensor, parts: dict[int, slice]) -> Tensor:
    """Return `x` with some axes sliced. The keys of `parts` are non-negative axes."""
    return x[tuple(parts.get(axis, slice(None)) for axis in range(max(parts) + 1))] if parts else x


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Return the vector `x`, shaped to broadcast along one axis of a tensor of rank `rank`."""
    after = rank - 1 - normalize_axis(axis, rank)
    return x[(..., *[None] * after)] if after and x.shape.rank != 0 else x


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def count_to(stop: Size) -> Tensor:
    """Return the int64 vector 0, 1, ..., `stop - 1`."""
    return add_node("Range", np.int64(0), stop, 1)


def cast(x: Any, dtype: DTypeLike) -> Tensor:
    """Return a tensor or a plain value as a tensor of `dtype`."""
    return in_dtype(x, as_dtype(dtype)) if isinstance(x, Tensor) else as_tensor(x, dtype)


def widened(x: Tensor) -> Tensor:
    """Return a 16-bit float tensor as float32, to avoid overflow, and any other tensor
    unchanged.
    """
    return cast(x, "float32") if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def as_float(x: Tensor) -> Tensor:
    """Return `x` in a float dtype of 32 bits or more that holds it exactly, as far as one can."""
    if is_float(x.dtype):
        return widened(x)
    return cast(x, "float32" if x.dtype.itemsize < 4 else "float64")


def arranged(x: Stored, layout: Hashable, arrange: Callable[[Any], Any]) -> Tensor:
    """Return `arrange(x)`, where `arrange` works on both arrays and tensors.

    A weight is rearranged as it is loaded, and all uses with an equal `layout` share the result.
    """
    return x.arranged(layout, arrange) if isinstance(x, Weight) else arrange(x)
