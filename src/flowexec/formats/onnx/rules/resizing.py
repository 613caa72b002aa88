"""Rules for Resize and Upsample, which resample one axis after another."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core import dims as d
from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.rules.fractions import as_integers
from flowexec.formats.onnx.rules.operands import (
    Size,
    axis_of,
    cast,
    elements,
    followed,
    known_list,
    rank_of,
    size,
    vector,
)
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor


def _given(x: Tensor | None) -> Tensor | None:
    """An empty tensor stands for an input that is left out."""
    return None if x is None or x.shape.size == 0 else x


def _scaled(length: Size, scale: Tensor) -> Size:
    product = cast(length, "float32") * scale
    whole = as_integers(product, truncate=True)
    return cast(product, "int64") if whole is None else whole


def _kept_in_proportion(
    x: Tensor, axes: list[int], wanted: Tensor, policy: str
) -> tuple[list[Size], list[Tensor]]:
    own = cast(vector([size(x, axis) for axis in axes]), "float32")
    op = {"not_larger": "Min", "not_smaller": "Max"}[policy]
    scale = add_node(op, cast(wanted, "float32") / own, 0)
    return elements(cast(own * scale + 0.5, "int64")), [scale] * len(axes)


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
    rank = x.shape.rank or given.shape.size
    listed = [
        axis_of(x, axis) for axis in axes or range(rank if isinstance(rank, int) else rank_of(x))
    ]
    if d.provably_differ(given.shape.size, len(listed)):
        raise InvalidArgumentError(
            f"it needs {len(listed)} scales or sizes, not {given.shape.size}"
        )
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    factors: list[Any]
    if sizes is None:
        factors = [np.float32(y) for y in known_list(given) or ()] or [
            given[i] for i in range(len(listed))
        ]
        lengths = [None] * len(listed)
    elif keep_aspect_ratio_policy == "stretch":
        lengths, factors = elements(sizes), [0] * len(listed)
    else:
        lengths, factors = _kept_in_proportion(x, listed, sizes, keep_aspect_ratio_policy)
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
    y = x if mode == "nearest" or x.dtype.kind == "f" else cast(x, "float32")
    for index, (axis, length, factor) in enumerate(zip(listed, lengths, factors, strict=True)):
        if length is None:
            is_kept = not isinstance(factor, Tensor) and factor == 1
        else:
            is_kept = not isinstance(factor, Tensor) and followed(length)[0] in {x.shape[axis]} - {
                None
            }
        if is_kept and not is_cropped:
            continue
        length = _scaled(size(x, axis), cast(factor, "float32")) if length is None else length
        region = (
            cast(roi, "float32")[index :: len(listed)] if is_cropped and roi is not None else [0, 1]
        )
        y = add_node("fx.ResizeAxis", y, length, factor, region, axis=axis, **attrs)
    if x.dtype.kind in "iu" and y.dtype != x.dtype:
        y = add_node("ClipByValue", y, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return cast(y, x.dtype)


@rule("Upsample")
def _upsample(x: Tensor, scales: Any, *, mode: str, site: Site) -> Tensor:
    return _resize(x, cast(scales, "float32"), mode=mode, site=site)
