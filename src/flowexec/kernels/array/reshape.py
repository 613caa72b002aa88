"""Define Reshape, whose shape function does the algebra that keeps symbolic sizes known."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.kernel import StaticShapes
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site
from flowexec.core.ops.lowering.integers import equal, less, product, select
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.core.types.sizes import Sizes
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import ints, require_rank, same_elements


def _check_sizes(target: Sequence[Dim]) -> None:
    if target.count(-1) > 1:
        raise InvalidArgumentError(f"only one size may be -1, but shape is {list(target)}")
    if any(isinstance(size, int) and size < -1 for size in target):
        raise InvalidArgumentError(f"a size cannot be below -1, but shape is {list(target)}")


def _missing_size(x: Shape, others: Sequence[Dim]) -> Dim:
    """Return the size that -1 stands for, given the shape `x` and the `others` of the new sizes.

    If one of `others` turns out to be 0, any size would fit. So a size is returned only if the
    kernel would pick the same one in that case.
    """
    if x.dims is None or None in others or 0 in others:
        return None
    rest, divisors = list(x.dims), list[Dim]()
    for size in others:
        if isinstance(size, Symbolic) and size in rest:
            rest.remove(size)
        else:
            divisors.append(size)
    elements, divisor = d.product(rest), d.product(divisors)
    if isinstance(x.size, int) and isinstance(divisor, int) and x.size % divisor:
        raise InvalidArgumentError(f"{x.size} elements cannot be split into groups of {divisor}")
    size = d.floor_divide(elements, divisor)
    if isinstance(size, int) or _are_positive(others):
        return size
    if size is None or d.is_unknown(size):
        return None
    own_names = {dim.name for dim in x if isinstance(dim, Symbolic)}
    is_readable = size.names <= own_names and d.quotient(elements, divisor) is not None
    return size if is_readable or _are_positive(divisors) else None


def _are_positive(sizes: Sequence[Dim]) -> bool:
    return all(d.provably_differ(size, 0) for size in sizes)


def _reshape_shape(c: InferenceContext) -> None:
    require_rank(c.input(1), "shape", 1)
    x, target = c.input(0), c.input_dims(1)
    if target is None:
        return
    _check_sizes(target)
    # A value such as n-1 may turn out to be -1, and so stand for another size.
    dims = [
        size if -1 in target or d.never_negative(size) or size in (x.dims or ()) else None
        for size in target
    ]
    if 0 in dims and d.provably_differ(x.size, 0):
        raise InvalidArgumentError(f"cannot reshape {x.size} elements to a shape with a 0 in it")
    if -1 in dims:
        dims[dims.index(-1)] = _missing_size(x, [d.as_size(size) for size in dims if size != -1])
    elif d.provably_differ(x.size, d.product(dims)):
        raise InvalidArgumentError(f"cannot reshape {x.size} elements to {Shape(dims)}")
    elif len(unknown := [at for at, size in enumerate(dims) if d.is_unknown(size)]) == 1:
        (at,) = unknown
        if _are_positive(others := dims[:at] + dims[at + 1 :]):
            dims[at] = d.most_precise(dims[at], _missing_size(x, others))
    c.set_output(0, dims)


def _lower_reshape(site: Site, x: AbstractArray, shape: Array) -> AbstractArray:
    given = ints(shape, "shape", 1)
    flags = site.tape.open_size(given)
    others = product([select(flag, 1, size) for flag, size in zip(flags, given, strict=True)])
    # A shape with both a 0 and a -1 is left to the NumPy kernel.
    site.tape.require(select(sum(flags), less(0, others), 1))
    missing = 0 if others == 0 else x.size // others
    target = [select(flag, missing, size) for flag, size in zip(flags, given, strict=True)]
    site.tape.require(equal(product(target), x.size))
    return site.tape.reshape(x, target)


@builtin(
    "Reshape",
    inputs=["tensor: T", "shape: Tshape"],
    outputs=["output: T"],
    attrs=["T: type", f"Tshape: {INDEX_TYPE}"],
    shape_fn=_reshape_shape,
    value_fn=same_elements,
    host_memory=["shape"],
    lowering=Lowering(_lower_reshape),
    is_view=True,
)
def _reshape(x: Array, shape: Array, *, inferred: StaticShapes) -> Array:
    target = ints(shape, "shape", 1)
    if min(target, default=0) < -1:
        _check_sizes(target)
    if 0 in target and -1 in target:
        target[target.index(-1)] = _size_beside_a_zero(x, target, inferred)
    return x.reshape(target)


def _size_beside_a_zero(x: Array, target: list[int], inferred: StaticShapes) -> int:
    """Return the size that -1 stands for when another size is 0, so that any size would fit.

    The inferred size is preferred. Without one, the zeros are left out of the division, as in
    TensorFlow.
    """
    stated, sizes = inferred.output[target.index(-1)], Sizes()
    sizes.check(x.shape, inferred.input)
    if (size := sizes.resolve(stated)) is not None:
        return size
    if stated is not None and x.shape.count(0) > target.count(0):
        return 0
    return math.prod(filter(None, x.shape)) // -math.prod(filter(None, target))


def reshape(x: TensorLike, shape: IntsLike, *, name: str | None = None) -> Tensor:
    """Return the elements of `x` in a new `shape`.

    `shape` may mix ints, symbolic sizes and scalar tensors. One size may be -1, which stands for
    whatever size keeps the number of elements.
    """
    with all_or_nothing("Reshape", name, x, shape):
        if isinstance(x, Tensor) and isinstance(shape, list | tuple):
            shape = _with_explicit_size(x.shape, list(shape))
        return add_node("Reshape", x, int_vector(shape), name=name)


def _with_explicit_size(x: Shape, target: list[Any]) -> list[Any]:
    """Replace a -1 with its size where the op could not infer it, since a named size may be 0."""
    if Symbolic in map(type, target) and all(isinstance(size, int | Symbolic) for size in target):
        others = [size for size in target if size != -1]
        if len(others) == len(target) - 1 and _missing_size(x, others) is None:
            target[target.index(-1)] = d.floor_divide(x.size, d.product(others)) or -1
    return target
