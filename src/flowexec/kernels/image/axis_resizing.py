"""Define ResizeAxis, which resamples one axis in each of the ways that ONNX's Resize can."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.emitter import Element, Emitter
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Lowering, Site, Unsupported
from flowexec.core.ops.lowering.integers import at_most, equal, less
from flowexec.core.types.dtypes import FLOATS, REALS, Array, accumulator
from flowexec.core.types.shapes import normalize_axis
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.image.sampling import Sampler, down, sampler, up
from flowexec.kernels.inputs import known_size, require_rank, require_shape, require_sizes
from flowexec.kernels.math.elementwise import widened

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
}
_COORDINATES = """align_corners asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel
    tf_crop_and_resize tf_half_pixel_for_nn""".split()  # noqa: SIM905


def _sources(how: str, before: int, after: int, scale: np.float32, region: Array) -> Any:
    """Return the position in the input of each result, in float32 so that ties round as in ONNX."""
    places = np.arange(after, dtype=np.float32)
    if how == "asymmetric":
        return places / scale
    if how == "tf_half_pixel_for_nn":
        return (places + 0.5) / scale
    if how == "align_corners":
        return places * (before - 1) / max(after - 1, 1)
    if how == "tf_crop_and_resize":
        start, end = region * (before - 1)
        return (
            start + places * (end - start) / (after - 1)
            if after > 1
            else places + (start + end) / 2
        )
    if how == "pytorch_half_pixel" and after == 1:
        return places
    offset = before / 2 * (1 - after / (before * scale)) if how == "half_pixel_symmetric" else 0
    return offset + (places + 0.5) / scale - 0.5


def _cubic(distance: Array, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _shape(c: InferenceContext) -> None:
    length = known_size(c, 1, "size")
    require_rank(c.input(2), "scale", 0)
    require_shape(c.input(3), "region", [2])
    if c.get_attr("mode") != "nearest" and c.get_attr("T").name not in FLOATS:
        raise InvalidArgumentError("only floats can be interpolated")
    if (dims := c.input(0).dims) is not None:
        axis = normalize_axis(c.get_attr("axis"), len(dims))
        c.set_output(0, [*dims[:axis], length, *dims[axis + 1 :]])


_FUSED_ROUNDINGS: dict[str, Callable[[Emitter, Element], Element]] = {
    "ceil": up,
    "floor": down,
    "round_prefer_ceil": lambda e, x: down(e, e.add(x, e.constant(0.5, x))),
    "round_prefer_floor": lambda e, x: up(e, e.subtract(x, e.constant(0.5, x))),
}
# Each pair is what is added to a position before it is divided by the scale, and what is subtracted
# afterwards.
_SHIFTS = {
    "asymmetric": (0, 0),
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0),
}


def _lower(site: Site, x: AbstractArray, size: Array, scale: Array, region: Array) -> AbstractArray:
    tape, attrs = site
    how, rounding, factor = attrs["coordinates"], attrs["rounding"], scale.item()
    is_usual = attrs["mode"] != "cubic" and not (attrs["antialias"] or attrs["exclude_outside"])
    if not (is_usual and how in (*_SHIFTS, "align_corners") and 0 <= factor < math.inf):
        raise Unsupported
    axis = normalize_axis(attrs["axis"], x.ndim)
    before, after = x.shape[axis], size.item()
    if factor == 1 or before == after:
        tape.require(equal(before, after), int(factor in (0, 1)))
        return x
    if not factor and (
        attrs["mode"] != "nearest" or how in ("tf_half_pixel_for_nn", "align_corners")
    ):
        tape.require(1 - equal(before, after))  # The NumPy kernel would only copy.
    tape.require(less(how == "pytorch_half_pixel", after))

    def source(e: Emitter, place: Element, old: Element, new: Element) -> Element:
        number = functools.partial(e.constant, like=place)
        if how == "align_corners":
            last = e.maximum(e.subtract(new, number(1)), number(1))
            return e.divide(e.multiply(place, e.subtract(old, number(1))), last)
        ratio = number(factor) if factor else e.divide(new, old)
        added, taken = map(number, _SHIFTS[how])
        return e.subtract(e.divide(e.add(place, added), ratio), taken)

    samples = sampler(tape, axis, before, after, source)
    if attrs["mode"] == "linear":
        return _lower_linear(samples, x)
    if rounding == "by_direction":
        tape.require(1 if factor else at_most(before, after))
        rounding = "ceil" if 0 < factor < 1 else "floor"
    return samples.read(x, _FUSED_ROUNDINGS[rounding])


def _lower_linear(samples: Sampler, x: AbstractArray) -> AbstractArray:
    def following(e: Emitter, source: Element) -> Element:
        return e.add(e.floor(source), e.constant(1, source))

    def blend(e: Emitter, first: Element, second: Element, source: Element) -> Element:
        source = e.cast(source, accumulator(x.dtype))
        shares = e.subtract(following(e, source), source), e.subtract(source, e.floor(source))
        return e.add(e.multiply(first, shares[0]), e.multiply(second, shares[1]))

    inputs = samples.read(x, down), samples.read(x, following), samples.along(x)
    return samples.tape.apply(blend, inputs, x.dtype)


def _choices(name: str, values: Any) -> str:
    return f"{name}: {{{', '.join(map(repr, values))}}}"


@builtin(
    "fx.ResizeAxis",
    inputs=["input: T", "size: int64", "scale: float32", "region: float32"],
    outputs=["output: T"],
    attrs=[
        type_attr("T", REALS | {"bool"}),
        "axis: int",
        _choices("mode", ["nearest", "linear", "cubic"]),
        _choices("coordinates", _COORDINATES),
        _choices("rounding", [*_ROUNDINGS, "by_direction"]) + " = 'round_prefer_floor'",
        "antialias: bool = false",
        "exclude_outside: bool = false",
        "cubic_coefficient: float = -0.75",
        "outside: float = 0.0",
    ],
    shape_fn=_shape,
    host_memory=["size", "scale", "region"],
    lowering=Lowering(_lower, "other"),
    cost=lambda inputs, output: 4 * max(math.prod(inputs[0]), math.prod(output)),
)
def _resize_axis(
    x: Array,
    size: Array,
    scale: Array,
    region: Array,
    *,
    axis: int,
    mode: str,
    coordinates: str,
    rounding: str,
    antialias: bool,
    exclude_outside: bool,
    cubic_coefficient: float,
    outside: float,
) -> Any:
    """Resize one axis of `x` to `size`.

    A `scale` of 0 stands for the ratio of the two sizes. Only tf_crop_and_resize uses `region`.
    """
    axis = normalize_axis(axis, x.ndim)
    before, after = x.shape[axis], size.item()
    require_sizes([after], "size")
    if not after:
        return np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype)
    factor: Any = scale[()] or np.float32(after) / np.float32(before)
    if not before or not 0 < factor < math.inf:
        raise InvalidArgumentError(
            f"cannot resize {before} elements to {after} by a scale of {factor}"
        )
    if factor == 1 and before == after and coordinates != "tf_crop_and_resize":
        return x.copy()
    sources = _sources(coordinates, before, after, factor, region)
    spread = (..., *[None] * (x.ndim - axis - 1))
    if mode == "nearest":
        rounding = {"by_direction": "ceil" if factor < 1 else "floor"}.get(rounding, rounding)
        y = x.take(_ROUNDINGS[rounding](sources).astype(np.intp), axis, mode="clip")
    else:
        stretch = max(min(float(factor), 1), 1 / (2 * before)) if antialias else 1
        reach = math.ceil((1 if mode == "linear" else 2) / stretch)
        taps = np.floor(sources).astype(np.intp) + np.arange(1 - reach, 1 + reach)[:, None]
        distances = np.abs(taps - sources.astype(np.float64)) * stretch
        weights = (
            np.maximum(1 - distances, 0)
            if mode == "linear"
            else _cubic(distances, cubic_coefficient)
        )
        if exclude_outside:
            weights *= (taps >= 0) & (taps < before)
        if exclude_outside or antialias:
            weights /= weights.sum(0)
        y = _weighted(widened(x), taps, weights[spread], axis).astype(x.dtype, copy=False)
    if coordinates == "tf_crop_and_resize":
        is_outside = (sources < 0) | (sources > before - 1)
        np.copyto(y, outside, casting="unsafe", where=is_outside[spread])
    return y


def _weighted(x: Array, taps: Array, weights: Array, axis: int) -> Any:
    """Return the weighted sum of the slices of `x` at `taps`, which are clamped to the axis."""
    total = None
    for places, weight in zip(taps, weights.astype(x.dtype), strict=True):
        term = x.take(places, axis, mode="clip")
        term *= weight
        total = term if total is None else np.add(total, term, out=total)
    return total
