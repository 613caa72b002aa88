"""The compiled form of a transposed convolution.

The results whose positions have one remainder by the stride, a *phase*, are a plain convolution of
the input with a part of the filter. Phases with as many cells of the filter share one product.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple, cast

import numpy as np

from flowexec.core.ops.lowering import AbstractArray, Int, Site, Tape, Unsupported
from flowexec.core.ops.lowering.integers import at_most, ceiling, equal, less, maximum
from flowexec.core.types.dtypes import Array
from flowexec.kernels.array.padding import lower_padded
from flowexec.kernels.nn.channels import channels_last
from flowexec.kernels.nn.windows import Slide, is_padded, slides_of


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


def lower_transposed(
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
        *map(functools.partial(_placed, tape), moves, window, plane, images.shape[1:3]), strict=True
    )
    padded = images = images.narrow(3, 0, depth)
    if is_padded(pairs) or not images.is_dense:
        padded = lower_padded(tape, images, [(0, 0), *pairs, (0, 0)], is_dense=True)
    result = _interleaved(tape, padded, kernel, moves, [pair[0] for pair in pairs])
    return result.narrow(1, starts[0], plane[0]).narrow(2, starts[1], plane[1]).transpose(back)


def _placed(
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
