"""Define transposed convolution, which spreads each pixel over the window that a convolution reads.

The compiled form works by *phases*. A phase is the results whose positions have the same remainder
by the stride, and is an ordinary convolution of the input with a part of the filter. Phases that
use equally many cells of the filter share one matrix product.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import Lowering
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import as_tensor, checked_int32, in_common_dtype
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import ints, require_rank, require_sizes
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.math.linalg import BLAS_ADVANTAGE
from flowexec.kernels.nn.channels import DataFormat, channels_last, with_layout
from flowexec.kernels.nn.convolution import (
    CONV2D_ATTRS,
    CONV3D_ATTRS,
    convolution_attrs,
    filter_layout,
)
from flowexec.kernels.nn.transposed_phases import lower_transposed
from flowexec.kernels.nn.windows import Padding, Slide, Steps, checked_slides, slides, slides_of


def _spread_dims(
    sizes: Sequence[Dim] | None, kernel: Shape, x: Shape, moves: list[Slide], data_format: str
) -> list[Any]:
    """Return the shape that a convolution would turn into `x`, given all or part of it in
    `sizes`.
    """
    x, depth = with_layout(x, "out_backprop", data_format), data_format.index("C")
    *window, channels, expected = with_layout(kernel, "the filter", filter_layout(data_format))
    if d.provably_differ(x[depth], expected):
        raise InvalidArgumentError(f"the input has {x[depth]} channels but the filter {expected}")
    dims: list[Dim] = [x[0], *[None] * (len(x) - 1)]
    dims[depth], spatial = channels, [axis for axis in range(1, len(x)) if axis != depth]
    if sizes is None:
        sizes = [None] * len(dims)
    require_sizes(sizes, "a size in input_sizes")
    if len(sizes) not in (len(dims), len(spatial)):
        raise InvalidArgumentError(
            f"input_sizes must hold {len(dims)} sizes or {len(spatial)}, not {len(sizes)}"
        )
    given = dict(zip(spatial, sizes, strict=True) if len(sizes) < len(dims) else enumerate(sizes))
    dims = list(Shape(dims).merge(map(given.get, range(len(dims)))))
    for axis, cells in zip(spatial, window, strict=True):
        if d.is_unknown(dims[axis]):
            dims[axis] = d.most_precise(dims[axis], moves[axis].only_size(x[axis], cells))
        if d.provably_differ(places := moves[axis].places(dims[axis], cells), x[axis]):
            raise InvalidArgumentError(
                f"a convolution turns a size of {dims[axis]} into {places}, not {x[axis]}"
            )
    return dims


def _transposed_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "input_sizes", 1)
    data_format = c.get_attr("data_format")
    c.set_output(
        0, _spread_dims(c.input_dims(0), c.input(1), c.input(2), checked_slides(c), data_format)
    )


def _spread(xp: ModuleType, x: Array, kernel: Array, sizes: list[int], moves: list[Slide]) -> Any:
    """Compute a transposed convolution with channels last, in one product for each filter cell."""
    *window, channels, depth = kernel.shape
    padded, inside, reaches = [], [], []
    for size, count, cells, slide in zip(sizes, x.shape[1:-1], window, moves, strict=True):
        before, after = slide.margins(size, cells)
        padded.append(before + size + after)
        inside.append(slice(before, before + size))
        starts = range(0, cells * slide.dilation, slide.dilation)
        reaches.append([slice(at, at + count * slide.stride, slide.stride) for at in starts])
    result = xp.zeros((len(x), *padded, channels), x.dtype)
    rows = x.reshape(math.prod(x.shape[:-1]), depth)
    taps = kernel.reshape(math.prod(window), channels, depth)
    for reach, weights in zip(itertools.product(*reaches), taps, strict=True):
        result[:, *reach] += xp.matmul(rows, weights.T).reshape(*x.shape[:-1], channels)
    return xp.ascontiguousarray(result[:, *inside])


def _transposed(
    sizes: Array,
    kernel: Array,
    x: Array,
    *,
    xp: ModuleType,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: Sequence[int] = (),
) -> Any:
    moves = slides(strides, padding, explicit_paddings, dilations)
    given = ints(sizes, "input_sizes", 1)
    shape = _spread_dims(given, Shape(kernel.shape), Shape(x.shape), moves, data_format)
    order, back = channels_last(data_format)
    plane, steps = [shape[i] for i in order[1:-1]], [moves[i] for i in order[1:-1]]
    result = _spread(xp, widened(x).transpose(order), widened(kernel), plane, steps)
    return result.transpose(back).astype(x.dtype, copy=False)


def _transposed_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    products = math.prod(inputs[2]) * math.prod(inputs[1][:-1])
    return max(products // BLAS_ADVANTAGE, math.prod(inputs[2]), math.prod(output))


for _name, _sizes, _attrs in [
    ("Conv2DBackpropInput", "int32", CONV2D_ATTRS),
    ("Conv3DBackpropInputV2", "Tshape", [*CONV3D_ATTRS, f"Tshape: {INDEX_TYPE}"]),
]:
    builtin(
        _name,
        inputs=[f"input_sizes: {_sizes}", "filter: T", "out_backprop: T"],
        outputs=["output: T"],
        attrs=_attrs,
        shape_fn=_transposed_shape,
        host_memory=["input_sizes"],
        lowering=Lowering(lower_transposed, "sum") if "2D" in _name else None,
        cost=_transposed_cost,
    )(_transposed)


def conv2d_transpose(
    x: TensorLike,
    filters: TensorLike,
    strides: Steps = 1,
    padding: Padding = "VALID",
    *,
    output_size: IntsLike | None = None,
    dilations: Steps = 1,
    data_format: DataFormat = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Apply the transpose of `conv2d` to the images `x`, with `filters` of [height, width, out,
    in].

    With a stride above 1, several sizes would convolve to the size of `x`, and `output_size` picks
    one as [height, width]. By default it is the smallest, or for "SAME" the size of `x` times the
    strides. The other arguments are those of `conv2d`.
    """
    with all_or_nothing("Conv2DBackpropInput", name, x, filters, output_size):
        attrs = convolution_attrs(strides, padding, dilations, data_format)
        x, filters = map(as_tensor, in_common_dtype(x, filters))
        if output_size is None:
            output_size = _natural_size(x, filters, attrs)
        sizes = checked_int32(int_vector(output_size), "output_size")
        return add_node("Conv2DBackpropInput", sizes, filters, x, name=name, **attrs)


def _natural_size(x: Tensor, filters: Tensor, attrs: dict[str, Any]) -> list[Tensor]:
    """Return the default height and width of the output of `conv2d_transpose`."""
    data_format = REGISTRY.op("Conv2DBackpropInput").accept_attrs(attrs)["data_format"]
    with_layout(x.shape, "the input", data_format)
    with_layout(filters.shape, "the filter", "HWIO")
    moves = slides_of(attrs)
    counts, window, sizes = add_node("Shape", x), add_node("Shape", filters), []
    for side, axis in enumerate(map(data_format.index, "HW")):
        stride, dilation, margins = moves[axis]
        size = counts[axis] * stride
        if margins is not None:
            size += (window[side] - 1) * dilation + (1 - stride - sum(margins))
        sizes.append(size)
    return sizes
