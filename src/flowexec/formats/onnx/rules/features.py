"""These rules build the ops of ai.onnx.ml that prepare features: scalers, imputers and encoders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import Array, is_float
from flowexec.formats.onnx.rules.operands import (
    cast,
    product,
    rank_of,
    reshaped,
    size,
    sizes,
    vector,
)
from flowexec.formats.onnx.rules.padding import padded
from flowexec.formats.onnx.rules.table import Site, rule
from flowexec.formats.onnx.rules.text import looked_up, positions_in
from flowexec.formats.onnx.weights import Weight
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat
from flowexec.kernels.array.selecting import where
from flowexec.kernels.control.checks import assert_that


def as_rows(x: Tensor) -> Tensor:
    """Return `x` as a batch. A vector is taken to be the features of one example."""
    return x[None] if x.shape.rank == 1 else x


def first_given(what: str, **forms: Any) -> Array:
    """Return as an array the first of several alternative attributes that a node has.

    Each keyword is the dtype of its attribute, except that a `Weight` has its own dtype.
    """
    for dtype, value in forms.items():
        if value is not None:
            return value.checked_array() if isinstance(value, Weight) else np.array(value, dtype)
    raise InvalidArgumentError(f"it has no {what}")


def _per_feature(values: Sequence[float], dtype: Any) -> Array:
    """Return an attribute that has either one value for all features, or one for each."""
    return np.array(values[0] if len(values) == 1 else values, dtype)


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def _extract(x: Tensor, indices: Tensor) -> Tensor:
    return add_node("GatherV2", as_rows(x), vector(indices), -1)


@rule("ai.onnx.ml.Binarizer")
def _binarize(x: Tensor, *, threshold: float) -> Tensor:
    return cast((x if is_float(x.dtype) else cast(x, "float64")) > threshold, x.dtype)


@rule("ai.onnx.ml.Scaler")
def _scale(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    y = x if x.dtype == np.float64 else cast(x, "float32")
    return cast((y - _per_feature(offset, y.dtype)) * _per_feature(scale, y.dtype), "float32")


@rule("ai.onnx.ml.Normalizer")
def _normalize(x: Tensor, *, norm: str) -> Tensor:
    y = cast(x, "float32")
    if norm == "MAX":
        total = add_node("Max", y, -1, keep_dims=True)
    elif norm == "L1":
        total = add_node("Sum", abs(y), -1, keep_dims=True)
    elif norm == "L2":
        total = add_node("Sqrt", add_node("Sum", y * y, -1, keep_dims=True))
    else:
        raise InvalidArgumentError(f"there is no norm {norm!r}")
    return y / where(total == 0, 1, total)


@rule("ai.onnx.ml.Imputer")
def _impute(
    x: Tensor,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Tensor:
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    fill = _per_feature(imputed_value_floats or imputed_value_int64s, x.dtype)
    return where(add_node("IsNan", x) if np.isnan(missing) else x == missing, fill, x)


@rule("ai.onnx.ml.FeatureVectorizer")
def _join(*inputs: Tensor, inputdimensions: list[int]) -> Tensor:
    parts = []
    for x, width in zip(map(as_rows, inputs), inputdimensions, strict=True):
        count, *rest = sizes(x)
        flat = reshaped(cast(x, "float32"), [count, product(rest)])
        parts.append(padded(flat, [(0, 0), (0, width - size(flat, 1))]))
    return concat(parts, 1)


@rule("ai.onnx.ml.OneHotEncoder")
def _encode(
    x: Tensor, *, zeros: int, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()
) -> Tensor:
    categories = cats_strings or cats_int64s
    places = positions_in(categories, x if cats_strings else cast(x, "int64"))
    checks = []
    if not zeros:
        are_known = add_node("All", places >= 0, list(range(rank_of(x))))
        checks.append(assert_that(are_known, "a category is unknown among", x))
    with places.graph.control_dependencies(checks):
        return add_node("OneHot", places, len(categories), np.float32(1), 0)


@rule("ai.onnx.ml.CategoryMapper")
def _map_categories(
    x: Tensor,
    *,
    cats_int64s: Sequence[int],
    cats_strings: list[str],
    default_int64: int,
    default_string: str,
) -> Tensor:
    if x.dtype.hasobject:
        return looked_up(x, cats_strings, np.array(cats_int64s, np.int64), default_int64)
    return looked_up(x, cats_int64s, np.array(cats_strings, object), default_string)


@rule("ai.onnx.ml.LabelEncoder")
def _encode_labels(
    x: Tensor,
    *,
    default_int64: int,
    default_string: str,
    site: Site,
    classes_strings: Sequence[str] = (),
    default_float: float = -0.0,
    default_tensor: Weight | None = None,
    keys_floats: Any = None,
    keys_int64s: Any = None,
    keys_strings: Any = None,
    keys_tensor: Any = None,
    values_floats: Any = None,
    values_int64s: Any = None,
    values_strings: Any = None,
    values_tensor: Any = None,
) -> Tensor:
    if site.version == 1:
        numbers, names = range(len(classes_strings)), list(classes_strings)
        defaults: dict[str, Any] = {
            "default_int64": default_int64,
            "default_string": default_string,
        }
        return _map_categories(x, cats_int64s=numbers, cats_strings=names, **defaults)
    keys = first_given(
        "keys", float32=keys_floats, int64=keys_int64s, object=keys_strings, stored=keys_tensor
    )
    values = first_given(
        "values",
        float32=values_floats,
        int64=values_int64s,
        object=values_strings,
        stored=values_tensor,
    )
    default: Any = {"O": default_string, "i": default_int64}.get(values.dtype.kind, default_float)
    if default_tensor is not None:
        default = default_tensor.checked_array().reshape(())
    return looked_up(x, keys, values, default)


@rule("ai.onnx.ml.ZipMap", ignore="classlabels_int64s classlabels_strings")
def _zip_map(scores: Tensor) -> Tensor:
    """Keep the scores as a matrix with a column for each class, since a graph has no maps."""
    return as_rows(scores)
