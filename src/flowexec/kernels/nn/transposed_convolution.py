"""Define transposed convolution, which spreads each pixel over the window that a convolution reads.

The compiled form works by *phases*. A phase is the results whose positions have the same remainder
by the stride, and is an ordinary convolution of the input with a part of the filter. Phases that
use equally many cells of the filter share one matrix product.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site, Tape, Unsupported
from flowexec.core.ops.lowering.integers import at_most, ceiling, equal, less, maximum
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.padding import lower_padded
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
from flowexec.kernels.nn.windows import (
    Padding,
    Slide,
    Steps,
    checked_slides,
    is_padded,
    slides,
    slides_of,
)


class _Phases(NamedTuple):
    """A run of `length` phases along one axis, starting at the remainder `first`.

    Each of these phases uses `taps` cells of the filter.
    """

    first: int
    length: int
    taps: int


def _phases(cells: int, stride: int) -> list[_Phases]:
    """Group the phases of a filter with this many `cells` by the number of cells that each uses."""
    taps, rest = divmod(cells, stride)
    return [x for x in (_Phases(0, rest, taps + 1), _Phases(rest, stride - rest, taps)) if x.length]


def _lower_transposed(
    site: Site, sizes: Array, kernel: AbstractArray, x: AbstractArray
) -> AbstractArray:
    tape, (order, back) = site.tape, channels_last(site.attrs["data_format"])
    # The border that is added to `x` would turn an infinite weight into NaN.
    if (weights := kernel.buffer.constant) is None or not np.isfinite(weights).all():
        raise Unsupported
    images, moves = tape.factor(x.transpose(order)), [slides_of(site.attrs)[i] for i in order[1:3]]
    *window, channels, depth = cast(tuple[int, ...], kernel.shape)
    if not all(isinstance(n, int) and n for n in kernel.shape) or sizes.shape not in [(2,), (4,)]:
        raise Unsupported
    plane = sizes.tolist()
    if len(plane) == 4:
        batch, *plane, count = (plane[axis] for axis in order)
        tape.merge([batch, count], [images.shape[0], channels])
    tape.merge(images.shape[3:], [depth])
    starts, pairs = zip(
        *map(functools.partial(_offset_and_padding, tape), moves, window, plane, images.shape[1:3]),
        strict=True,
    )
    padded = images = images.narrow(3, 0, depth)
    if is_padded(pairs) or not images.is_dense:
        padded = lower_padded(tape, images, [(0, 0), *pairs, (0, 0)], is_dense=True)
    result = _interleaved(tape, padded, kernel, moves, [pair[0] for pair in pairs])
    return result.narrow(1, starts[0], plane[0]).narrow(2, starts[1], plane[1]).transpose(back)


def _offset_and_padding(
    tape: Tape, slide: Slide, cells: int, size: Int, count: Int
) -> tuple[Int, tuple[Int, Int]]:
    """Return the result's offset within the interleaved phases, and the padding of the input."""
    if min(slide.stride, slide.dilation) > 1:
        raise Unsupported
    before, after = slide.margins(size, cells)
    room = before + size + after - (cells - 1) * slide.dilation - 1
    tape.require(less(0, size), at_most(0, room), equal(count, room // slide.stride + 1))
    reach = (ceiling(cells, slide.stride) - 1) * slide.dilation
    return before, (reach, maximum(ceiling(before + size, slide.stride) - count, 0))


def _interleaved(
    tape: Tape, x: AbstractArray, kernel: AbstractArray, moves: list[Slide], reaches: list[Int]
) -> AbstractArray:
    """Return the results of all phases, interleaved. `reaches` is the padding before `x`."""
    (batch, *_, depth), channels = x.shape, kernel.shape[2]
    height, width = (x.shape[axis] - reach for axis, reach in enumerate(reaches, 1))
    spread = [batch, height, moves[0].stride, width, moves[1].stride, channels]
    shape = [batch, height * moves[0].stride, width * moves[1].stride, channels]

    def convolved(down: _Phases, across: _Phases) -> AbstractArray:
        patches, taps = x.narrow(1, 0, height).narrow(2, 0, width), kernel
        for axis, (phases, slide) in enumerate(zip((down, across), moves, strict=True)):
            start = reaches[axis] - (phases.taps - 1) * slide.dilation
            patches = _with_steps(
                patches.narrow(1 + axis, start, patches.shape[1 + axis]),
                1 + axis,
                phases.taps,
                slide.dilation,
            )
            last = phases.first + (phases.taps - 1) * slide.stride
            taps = _with_steps(
                taps.narrow(axis, last, phases.length), axis, phases.taps, -slide.stride
            )
        columns = down.length * across.length * channels
        matrix = tape.reshape(
            taps.transpose([3, 4, 5, 0, 1, 2]), [down.taps * across.taps * depth, columns]
        )
        parts = [batch, height, width, down.length, across.length, channels]
        return tape.reshape(tape.multiply(patches, matrix, 3), parts).transpose([0, 1, 3, 2, 4, 5])

    groups = list(
        itertools.product(*map(_phases, cast(Any, kernel.shape), [m.stride for m in moves]))
    )
    if len(groups) == 1:
        return tape.reshape(convolved(*groups[0]), shape)
    result, zero = tape.empty(spread, kernel.dtype), tape.constant(np.zeros((), kernel.dtype))
    for down, across in groups:
        part = result.narrow(2, down.first, down.length).narrow(4, across.first, across.length)
        tape.copy(part, convolved(down, across) if down.taps and across.taps else zero)
    return tape.reshape(result, shape)


def _with_steps(x: AbstractArray, axis: int, count: int, step: int) -> AbstractArray:
    """Return `x` with a new axis before its last, which takes steps along `axis`."""
    strides = *x.strides[:-1], x.strides[axis] * step, x.strides[-1]
    return x.restrided([*x.shape[:-1], count, x.shape[-1]], strides)


def _spread_dims(
    sizes: Sequence[Dim] | None, kernel: Shape, x: Shape, moves: list[Slide], data_format: str
) -> list[Any]:
    """Return the shape that a convolution would turn into `x`. `sizes` has all or part of it."""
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
            dims[axis] = d.most_precise(dims[axis], moves[axis].input_size(x[axis], cells))
        if d.provably_differ(places := moves[axis].output_size(dims[axis], cells), x[axis]):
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
        lowering=Lowering(_lower_transposed, "sum") if "2D" in _name else None,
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
    """Apply the transpose of `conv2d` to the images `x`.

    `filters` has shape [height, width, out, in]. With a stride above 1, several sizes would
    convolve to the size of `x`, and `output_size` picks one as [height, width]. By default it is
    the smallest, or for "SAME" the size of `x` times the strides. The other arguments are those of
    `conv2d`.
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
