"""Define the ops that resize images. Like TensorFlow's, they work out positions in float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import all_of, equal
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import REALS, Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.builders import checked_int32
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.image import sampling
from flowexec.kernels.image.sampling import FLOAT32, Sampler, sampler
from flowexec.kernels.inputs import require_rank, require_shape
from flowexec.kernels.nn.channels import with_layout

PIXEL_TYPES = REALS - {"uint32", "uint64"}
# TensorFlow looks cubic weights up in a table with this many steps to a pixel.
_CUBIC_STEPS = 1024


def resampled_dims(images: Shape, size: Shape, sizes: list[Dim] | None, what: str) -> list[Any]:
    """Return the dimensions of `images` with the new height and width `sizes`.

    `size` is the shape of the input that holds `sizes`, and `what` is its name.
    """
    batch, *plane, channels = with_layout(images, "the images", "NHWC")
    if 0 in plane:
        raise InvalidArgumentError(f"the images have no pixels: their shape is {images}")
    require_rank(size, what, 1)
    if d.provably_differ(size[0], 2):
        raise InvalidArgumentError(f"{what} must hold a height and a width, but has shape {size}")
    if any(isinstance(length, int) and length < 1 for length in sizes or ()):
        raise InvalidArgumentError(f"{what} must be positive, not {sizes}")
    return [batch, *(sizes or [None, None]), channels]


def blend(first: Array, second: Array, share: Array) -> Any:
    """Return the point `share` of the way from `first` to `second`, overwriting `second`."""
    second -= first
    second *= share
    second += first
    return second


def round_half_up(xp: ModuleType, x: Array) -> Any:
    return xp.floor(x.astype(np.float64) + 0.5)


class _Axis(NamedTuple):
    """The old and new size of one axis, and how its pixels are aligned."""

    old: int
    new: int
    align_corners: bool
    half_pixel_centers: bool

    @property
    def scale(self) -> Any:
        ends = self.align_corners and min(self.old, self.new) > 1
        return np.float32(self.old - ends) / np.float32(self.new - ends)

    def positions(self, xp: ModuleType, shift: float = 0.5) -> Any:
        """Return the position of each new pixel among the old ones."""
        steps = xp.arange(self.new, dtype=np.float32)
        return (steps + 0.5) * self.scale - shift if self.half_pixel_centers else steps * self.scale

    def inside(self, positions: Array) -> Any:
        """Clamp `positions` to the old axis, and truncate them to indices."""
        return positions.clip(0, self.old - 1).astype(np.intp)


def _resize_shape(c: InferenceContext, flags: list[str]) -> None:
    if sum(map(c.get_attr, flags)) > 1:
        raise InvalidArgumentError("align_corners and half_pixel_centers cannot both be set")
    c.set_output(0, resampled_dims(c.input(0), c.input(1), c.input_dims(1), "size"))


def _samplers(site: Site, x: AbstractArray, size: Array, shift: float) -> list[Sampler]:
    """Return a sampler for the rows and one for the columns, which compile `_Axis.positions`."""
    if x.ndim != 4 or size.shape != (2,):
        raise Unsupported

    def position(e: Emitter, step: Element, old: Element, new: Element) -> Element:
        number = functools.partial(e.constant, like=step)
        if site.attrs["align_corners"]:
            ends = e.cast(e.compare(">", e.minimum(old, new), number(1)), FLOAT32)
            old, new = e.subtract(old, ends), e.subtract(new, ends)
        if not site.attrs["half_pixel_centers"]:
            return e.multiply(step, e.divide(old, new))
        return e.subtract(e.multiply(e.add(step, number(0.5)), e.divide(old, new)), number(shift))

    return [sampler(site.tape, i, x.shape[i], n, position) for i, n in enumerate(size.tolist(), 1)]


def _lower_nearest(site: Site, x: AbstractArray, size: Array) -> AbstractArray:
    def half_up(e: Emitter, at: Element) -> Element:
        is_far = e.compare(">=", e.subtract(at, e.floor(at)), e.constant(0.5, at))
        return e.add(e.floor(at), e.cast(is_far, FLOAT32))

    for samples in reversed(_samplers(site, x, size, shift=0)):
        x = samples.read(x, half_up if site.attrs["align_corners"] else sampling.down)
    return x


def _lower_bilinear(site: Site, x: AbstractArray, size: Array) -> AbstractArray:
    def blended(e: Emitter, first: Element, second: Element, at: Element) -> Element:
        first, second = e.cast(first, FLOAT32), e.cast(second, FLOAT32)
        return e.add(e.multiply(e.subtract(second, first), e.subtract(at, e.floor(at))), first)

    samplers = _samplers(site, x, size, shift=0.5)
    # At the same size the NumPy kernel only casts, and so keeps an infinity.
    site.tape.require(1 - all_of(map(equal, x.shape[1:3], size.tolist())))
    for samples in reversed(samplers):
        sides = [samples.read(x, rounding) for rounding in (sampling.down, sampling.up)]
        x = site.tape.apply(blended, [*sides, samples.along(x)], FLOAT32)
    return x


def _resize_op(
    name: str, result: str = "float32", rule: Callable[..., AbstractArray] | None = None
) -> Callable[[Any], Any]:
    flags = ["align_corners"] if name == "ResizeArea" else ["align_corners", "half_pixel_centers"]

    def register(resample: Callable[[ModuleType, Array, _Axis, _Axis], Any]) -> Any:
        def kernel(
            x: Array,
            size: Array,
            *,
            xp: ModuleType,
            align_corners: bool,
            half_pixel_centers: bool = False,
        ) -> Any:
            shape = resampled_dims(Shape(x.shape), Shape(size.shape), size.ravel().tolist(), "size")
            axes = [_Axis(x.shape[i], shape[i], align_corners, half_pixel_centers) for i in (1, 2)]
            return resample(xp, x, *axes)

        return builtin(
            name,
            inputs=["images: T", "size: int32"],
            outputs=[f"resized_images: {result}"],
            attrs=[type_attr("T", PIXEL_TYPES), *(f"{flag}: bool = false" for flag in flags)],
            shape_fn=lambda c: _resize_shape(c, flags),
            host_memory=["size"],
            lowering=Lowering(rule, "other") if rule else None,
            cost=lambda inputs, output: 8 * math.prod(output) + math.prod(inputs[0]),
        )(kernel)

    return register


@_resize_op("ResizeNearestNeighbor", "T", _lower_nearest)
def _nearest(xp: ModuleType, x: Array, down: _Axis, across: _Axis) -> Any:
    steps = [(1, down), (2, across)]
    for index, axis in steps if down.new < down.old else steps[::-1]:  # Whole rows copy quicker.
        at = axis.positions(xp, shift=0)
        x = x.take(axis.inside(round_half_up(xp, at) if axis.align_corners else at), index)
    return x


def _neighbours(xp: ModuleType, axis: _Axis) -> tuple[Any, Any]:
    """Return the old pixels before and after each new one, and its distance from the first."""
    at = axis.positions(xp)
    before = xp.floor(at)
    return axis.inside(xp.stack([before, xp.ceil(at)])), at - before


def _working_dtype(xp: ModuleType) -> DType:
    """Return the dtype to compute in. A GPU needs float64, since CuPy flushes float32 subnormals.

    The caller rounds the result to float32.
    """
    return np.dtype(np.float32 if xp is np else np.float64)


@_resize_op("ResizeBilinear", rule=_lower_bilinear)
def _bilinear(xp: ModuleType, x: Array, down: _Axis, across: _Axis) -> Any:
    if (down.old, across.old) == (down.new, across.new):
        return x.astype(_working_dtype(xp))
    (rows, lower), (columns, further) = _neighbours(xp, down), _neighbours(xp, across)
    if rows.size < down.old:  # Only some rows are needed.
        x, rows = x.take(rows.ravel(), 1), xp.arange(rows.size).reshape(rows.shape)
    left, right = (x.take(side, 2).astype(_working_dtype(xp), copy=False) for side in columns)
    # The shares are repeated so that NumPy's inner loop is a row, not the few channels of a pixel.
    wide = blend(left, right, further[:, None].repeat(x.shape[3], 1))
    return blend(wide.take(rows[0], 1), wide.take(rows[1], 1), lower[:, None, None])


def weighted_sums(
    xp: ModuleType, x: Array, down: tuple[Array, Array], across: tuple[Array, Array]
) -> Any:
    """Resample the rows of `x` by `down`, and then its columns by `across`.

    Each holds the old positions that every new position reads, and a weight for each of them.
    """
    for axis, (sources, weights) in [(1, down), (2, across)]:
        terms = x.swapaxes(0, axis).take(sources, 0).astype(_working_dtype(xp), copy=False)
        x = xp.einsum("ij...,ij->i...", terms, weights.astype(np.float32)).swapaxes(0, axis)
    return xp.ascontiguousarray(x)


def _cubic_taps(xp: ModuleType, axis: _Axis) -> tuple[Array, Array]:
    at = axis.positions(xp)[:, None]
    before, offsets = xp.floor(at), xp.arange(-1, 3)
    far = xp.abs(xp.rint((at - before) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    a = -0.5 if axis.half_pixel_centers else -0.75
    inner, outer = ((a + 2) * far - (a + 3)) * far**2 + 1, a * (((far - 5) * far + 8) * far - 4)
    weights, sources = xp.where(far <= 1, inner, outer), axis.inside(before + offsets)
    # Taps outside the image are dropped here, and otherwise read the edge.
    if axis.half_pixel_centers:
        weights *= sources == before + offsets
        weights /= weights.sum(1, keepdims=True)
    return sources, weights


@_resize_op("ResizeBicubic")
def _bicubic(xp: ModuleType, x: Array, down: _Axis, across: _Axis) -> Any:
    return weighted_sums(xp, x, _cubic_taps(xp, down), _cubic_taps(xp, across))


def _area_taps(xp: ModuleType, axis: _Axis) -> tuple[Array, Array]:
    edges = xp.arange(axis.new + 1, dtype=np.float32)[:, None] * axis.scale
    start, stop = edges[:-1], edges[1:]
    cells = xp.floor(start) + xp.arange(max((xp.ceil(stop) - xp.floor(start)).max(), 1))
    overlap = (xp.minimum(cells + 1, stop) - xp.maximum(cells, start)).clip(0)
    # A cell of no weight must not bring in a NaN from outside the area.
    return axis.inside(xp.where(overlap > 0, cells, cells[:, :1])), overlap / axis.scale


@_resize_op("ResizeArea")
def _area(xp: ModuleType, x: Array, down: _Axis, across: _Axis) -> Any:
    return weighted_sums(xp, x, _area_taps(xp, down), _area_taps(xp, across))


_METHODS = {
    "bilinear": "ResizeBilinear",
    "bicubic": "ResizeBicubic",
    "nearest": "ResizeNearestNeighbor",
    "area": "ResizeArea",
}


def resize_images(
    x: TensorLike,
    size: IntsLike,
    method: Literal["bilinear", "bicubic", "nearest", "area"] = "bilinear",
    *,
    name: str | None = None,
) -> Tensor:
    """Resize the NHWC images `x` to `size`, which is [height, width].

    Each pixel is taken to lie at the centre of its square. The result is float32, except that
    "nearest" keeps the dtype. Only "area" averages the pixels as it shrinks an image.
    """
    op = _METHODS.get(method) if isinstance(method, str) else None
    with all_or_nothing(op or "ResizeBilinear", name, x, size):
        if op is None:
            raise InvalidArgumentError(f"method is one of {list(_METHODS)}, not {method!r}")
        attrs: dict[str, Any] = {} if method == "area" else {"half_pixel_centers": True}
        return add_node(op, x, checked_int32(int_vector(size), "size"), name=name, **attrs)


_Filter = tuple[float, Callable[[Array], Any]]


def _lanczos(radius: int) -> _Filter:
    return radius, lambda x: np.sinc(x) * np.sinc(x / radius)


def _cubic_filter(near: list[float], far: list[float]) -> _Filter:
    return 2, lambda x: np.where(x < 1, np.polyval(near, x), np.polyval(far, x))


# These are the filters of ScaleAndTranslate, which `tf.image.resize` uses to antialias and for
# Lanczos. Each is the distance from which the weight is 0, and the weight at a shorter distance.
_FILTERS: dict[str, _Filter] = {
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x)),
    "box": (1, lambda x: (np.sign(0.5 - x) + 1) / 2),
    "triangle": (1, lambda x: 1 - x),
    "keyscubic": _cubic_filter([1.5, -2.5, 0, 1], [-0.5, 2.5, -4, 2]),
    "mitchellcubic": _cubic_filter([7 / 6, -2, 0, 8 / 9], [-7 / 18, 2, -10 / 3, 16 / 9]),
}


def _scaled_dims(shapes: list[Shape], sizes: list[Dim] | None) -> list[Any]:
    images, size, scale, translation = shapes
    require_shape(scale, "scale", [2])
    require_shape(translation, "translation", [2])
    return resampled_dims(images, size, sizes, "size")


def _scaled_shape(c: InferenceContext) -> None:
    if (name := c.get_attr("kernel_type")).lower() not in _FILTERS:
        raise InvalidArgumentError(f"kernel_type is one of {list(_FILTERS)}, not {name!r}")
    c.set_output(0, _scaled_dims(list(map(c.input, range(4))), c.input_dims(1)))


def _filter_taps(
    old: int, new: int, scale: Any, shift: Any, name: str, antialias: bool
) -> tuple[Array, Array]:
    """Return the old positions that each new position reads along one axis, and their weights."""
    (radius, weigh), step = _FILTERS[name], 1 / scale
    stretch = max(step, np.float32(1)) if antialias else np.float32(1)
    centres = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step - step * shift
    count = int(min(2 * np.ceil(radius * stretch) + 1, old))
    first = np.ceil(centres - radius * stretch - 0.5).clip(0, old - count)
    sources = first + np.arange(count, dtype=np.float32)
    far = abs((sources + 0.5 - centres) * (1 / stretch))
    weights = np.where((far < radius) & (centres >= 0) & (centres <= old), weigh(far), 0)
    totals = weights.sum(1, keepdims=True)
    return sources.astype(np.intp), np.where(totals == 0, 0, weights / totals)


@builtin(
    "ScaleAndTranslate",
    inputs=["images: T", "size: int32", "scale: float32", "translation: float32"],
    outputs=["resized_images: float32"],
    attrs=[
        type_attr("T", PIXEL_TYPES),
        "kernel_type: string = 'lanczos3'",
        "antialias: bool = true",
    ],
    shape_fn=_scaled_shape,
    host_memory=["size", "scale", "translation"],
    cost=lambda inputs, output: 16 * (math.prod(output) + math.prod(inputs[0])),
)
def _scale_and_translate(*inputs: Array, xp: ModuleType, kernel_type: str, antialias: bool) -> Any:
    x, size, scale, shift = inputs
    shape = _scaled_dims([Shape(array.shape) for array in inputs], size.ravel().tolist())
    if not ((scale > 0).all() and np.isfinite([1 / scale, shift]).all()):
        raise InvalidArgumentError(
            f"scale must be positive and translation finite, but they are {scale} and {shift}"
        )
    axes = zip(x.shape[1:3], shape[1:3], scale, shift, strict=True)
    return weighted_sums(
        xp, x, *[_filter_taps(*axis, kernel_type.lower(), antialias) for axis in axes]
    )
