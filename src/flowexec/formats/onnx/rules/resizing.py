"""These rules build Resize and Upsample, which resample one axis after another."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.formats.onnx.rules.float_sizes import as_integers
from flowexec.formats.onnx.rules.operands import (
    Size,
    as_float,
    axis_of,
    cast,
    constant_list,
    elements,
    inferred_elements,
    length_of,
    rank_of,
    size,
    vector,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor


class _Resampling(NamedTuple):
    """How one axis is resized. A `scale` of 0 stands for the ratio of its new and old lengths."""

    axis: int
    length: Size
    scale: Any
    is_same: bool


def _given(x: Tensor | None) -> Tensor | None:
    """Return None for an empty tensor, which stands for an input that is left out."""
    return None if x is None or x.shape.size == 0 else x


def _scaled(length: Size, scale: Any) -> Size:
    """Return `floor(length * scale)`, in integer arithmetic where possible so that inference
    follows it.
    """
    if not isinstance(scale, Tensor) and scale.is_integer():
        return length * int(scale)
    product = cast(length, "float32") * cast(scale, "float32")
    whole = as_integers(product, truncate=True)
    return cast(product, "int64") if whole is None else whole


def _by_scales(x: Tensor, axes: list[int], scales: Tensor) -> list[_Resampling]:
    if (values := constant_list(scales)) is None:
        factors: list[Any] = [scales[index] for index in range(len(axes))]
    else:
        factors = list(map(np.float32, values))
    plan = []
    for axis, factor in zip(axes, factors, strict=True):
        is_same = values is not None and factor == 1
        plan.append(_Resampling(axis, _scaled(size(x, axis), factor), factor, is_same))
    return plan


def _by_sizes(x: Tensor, axes: list[int], sizes: Tensor) -> list[_Resampling]:
    plan = []
    for axis, length, dim in zip(axes, elements(sizes), inferred_elements(sizes), strict=True):
        is_same = dim is not None and dim == x.shape[axis]
        plan.append(_Resampling(axis, length, 0, is_same))
    return plan


def _in_proportion(x: Tensor, axes: list[int], sizes: Tensor, policy: str) -> list[_Resampling]:
    """Resize all of `axes` by one scale, so that they fit within `sizes` or cover them."""
    own = cast(vector([size(x, axis) for axis in axes]), "float32")
    op = {"not_larger": "Min", "not_smaller": "Max"}[policy]
    scale = add_node(op, cast(sizes, "float32") / own, 0)
    lengths = elements(cast(own * scale + 0.5, "int64"))
    return [_Resampling(*pair, scale, False) for pair in zip(axes, lengths, strict=True)]


@rule("Resize")
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    site: Site,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "by_direction",
) -> Tensor:
    if site.version < 11:
        roi, scales = None, roi
    roi, scales, sizes = map(_given, (roi, scales, sizes))
    if (given := scales if sizes is None else sizes) is None:
        raise InvalidArgumentError("it needs scales or sizes")
    if axes:
        listed = [axis_of(x, axis) for axis in axes]
    else:
        listed = list(range(rank_of(x) if x.shape else length_of(given)))
    if d.provably_differ(given.shape.size, len(listed)):
        raise InvalidArgumentError(
            f"it needs {len(listed)} scales or sizes, not {given.shape.size}"
        )
    if sizes is None:
        plan = _by_scales(x, listed, given)
    elif keep_aspect_ratio_policy == "stretch":
        plan = _by_sizes(x, listed, sizes)
    else:
        plan = _in_proportion(x, listed, sizes, keep_aspect_ratio_policy)
    attrs: dict[str, Any] = {
        "mode": "linear" if mode == "bilinear" else mode,
        "coordinates": coordinate_transformation_mode,
        "rounding": nearest_mode,
        "antialias": bool(antialias),
        "exclude_outside": bool(exclude_outside),
        "cubic_coefficient": cubic_coeff_a,
        "outside": extrapolation_value,
    }
    # Integers are rounded once, at the end.
    y = x if mode == "nearest" or x.dtype.kind == "f" else as_float(x)
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    for index, (axis, length, scale, is_same) in enumerate(plan):
        region: Any = [0, 1]
        if is_cropped and roi is not None:
            region = cast(roi, "float32")[index :: len(plan)]
        if is_cropped or not is_same:
            y = add_node("fx.ResizeAxis", y, length, scale, region, axis=axis, **attrs)
    if x.dtype.kind in "iu" and y.dtype != x.dtype:
        # ONNX Runtime rounds to the nearest integer with antialiasing, and otherwise toward zero.
        y = add_node("Round", y) if antialias else y
        limits = np.iinfo(x.dtype)
        # The largest 64-bit integers would round up as floats, and then overflow in the cast.
        highest = limits.max if limits.bits < 64 else math.nextafter(limits.max, 0)
        y = add_node("ClipByValue", y, limits.min, highest)
    return cast(y, x.dtype)


@rule("Upsample")
def _upsample(x: Tensor, scales: Any, *, mode: str, site: Site) -> Tensor:
    return _resize(x, cast(scales, "float32"), mode=mode, site=site)
