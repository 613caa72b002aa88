"""Reshape, whose shape function does the algebra that lets named dimensions survive it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flowexec.core import dims as d
from flowexec.core.dims import Dim, Symbolic
from flowexec.core.dtypes import Array
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.inference import InferenceContext
from flowexec.core.lowering import Lowering
from flowexec.core.shapes import Shape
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
    """What -1 stands for, beside the sizes `others`."""
    if x.dims is None or None in others or 0 in others:
        return None
    rest = list(x.dims)
    for size in others:
        if isinstance(size, Symbolic):
            # Dividing by a name is unsound where it is 0; striking out an equal dimension is not.
            if size not in rest:
                return None
            rest.remove(size)
    divisor = math.prod(size for size in others if isinstance(size, int))
    if isinstance(x.size, int) and x.size % divisor:
        raise InvalidArgumentError(f"{x.size} elements cannot be split into groups of {divisor}")
    return d.divide(d.product(rest), divisor)


def _reshape_shape(c: InferenceContext) -> None:
    require_rank(c.input(1), "shape", 1)
    x, target = c.input(0), c.input_dims(1)
    if target is None:
        return
    _check_sizes(target)
    # A value such as n-1 may turn out to be -1, and so stand for another size.
    dims = [size if size == -1 or d.never_negative(size) else None for size in target]
    if 0 in dims and d.provably_differ(x.size, 0):
        raise InvalidArgumentError(f"cannot reshape {x.size} elements to a shape with a 0 in it")
    if -1 in dims:
        dims[dims.index(-1)] = _missing_size(x, [size for size in dims if size != -1])
    elif d.provably_differ(x.size, d.product(dims)):
        raise InvalidArgumentError(f"cannot reshape {x.size} elements to {Shape(dims)}")
    elif dims.count(None) == 1:
        others = [size for size in dims if size is not None]
        if all(isinstance(size, int) for size in others):
            dims[dims.index(None)] = _missing_size(x, others)
    c.set_output(0, dims)


@builtin(
    "Reshape",
    inputs=["tensor: T", "shape: Tshape"],
    outputs=["output: T"],
    attrs=["T: type", f"Tshape: {INDEX_TYPE}"],
    shape_fn=_reshape_shape,
    value_fn=same_elements,
    host_memory=["shape"],
    lowering=Lowering(lambda site, x, shape: site.tape.dense(x).reshape(site.shape)),
    is_view=True,
)
def _reshape(x: Array, shape: Array, *, inferred: Shape) -> Array:
    target = ints(shape, "shape", 1)
    if min(target, default=0) < -1:
        _check_sizes(target)
    if 0 in target and -1 in target:
        # Any size would do. TensorFlow divides what is not 0; a static shape must hold too.
        at = target.index(-1)
        still_empty = inferred[at] is not None and x.shape.count(0) > target.count(0)
        nonzero = math.prod(filter(None, x.shape)) // -math.prod(filter(None, target))
        target[at] = 0 if still_empty else nonzero
    return x.reshape(target)


def reshape(x: TensorLike, shape: IntsLike, *, name: str | None = None) -> Tensor:
    """The elements of `x` in a new shape: ints and scalar tensors, of which one may be -1."""
    with all_or_nothing("Reshape", name, x, shape):
        return add_node("Reshape", x, int_vector(shape), name=name)
