"""Define the ops that cross features: each row gets every combination of one value per feature."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.op_def import split
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import ints, new_dim, require_rank, require_shape, require_sizes
from flowexec.kernels.sparse.layouts import (
    checked_sparse,
    lengths_of_ids,
    row_count,
    row_lengths,
    rows_and_columns,
    set_sparse_outputs,
    sparse_dims,
    sparse_rows,
    splits_of,
)
from flowexec.kernels.text.encoding import map_strings, scalar_string, strings_of, vector
from flowexec.kernels.text.hashing import MURMUR_FACTOR, WORD, Hash, fast_hash, keyed_hash

_TYPES = "list({int64, string}) >= 0"
_VALUE_TYPE = "{int64, string}"
_SEPARATOR = b"_X_"
_HASHING = ["hashed_output: bool", "num_buckets: int >= 0", "hash_key: int"]


class _Feature(NamedTuple):
    """The values of all rows, in order, and how many of them each row has."""

    values: Array
    lengths: Array


def _dense_feature(x: Array) -> _Feature:
    require_rank(x.shape, "a dense feature", 2)
    return _Feature(x.ravel(), np.full(len(x), x.shape[1]))


def _sparse_feature(indices: Array, values: Array, shape: Array) -> _Feature:
    require_shape(Shape(shape.shape), "the shape of a sparse feature", [2])
    rows, _ = checked_sparse(indices, values, shape)
    return _Feature(values, lengths_of_ids(indices[:, 0], rows))


def _ragged_feature(values: Array, splits: Array) -> _Feature:
    require_rank(values.shape, "the values of a ragged feature", 1)
    return _Feature(values, row_lengths(splits, len(values), "row splits"))


def _combinations(features: Sequence[_Feature]) -> tuple[list[Array], Array]:
    """Return the value that each combination picks from each feature, and the count in each row."""
    _common_rows([len(x.lengths) for x in features])
    counts = np.prod([x.lengths for x in features], 0, np.float64)  # Integers could wrap around.
    if not counts.sum() < 2**48:
        raise InvalidArgumentError(f"the features would make {counts.sum():.3g} combinations")
    rows, rest = rows_and_columns(counts := counts.astype(np.int64))
    picks = []
    for feature in reversed(features):  # The last feature varies fastest.
        rest, column = np.divmod(rest, feature.lengths[rows])
        picks.append(splits_of(feature.lengths)[rows] + column)
    return picks[::-1], counts


def _joined(features: Sequence[_Feature], separator: bytes) -> _Feature:
    """Return each combination of the features as one string, joined by `separator`."""
    picks, counts = _combinations(features)
    columns = [_as_strings(x.values)[pick] for x, pick in zip(features, picks, strict=True)]
    return _Feature(vector(map(separator.join, zip(*columns, strict=True))), counts)


def _as_strings(values: Array) -> Array:
    if values.dtype.hasobject:
        return vector(strings_of(values))
    return vector(b"%d" % number for number in values.tolist())


def _fingerprints(feature: _Feature, hash_fn: Hash, hashes_integers: bool = False) -> _Feature:
    """Return the feature with each value as a 64-bit word."""
    values = feature.values
    if hashes_integers and not values.dtype.hasobject:
        # TensorFlow hashes only the low four bytes.
        values = vector((number % 2**32).to_bytes(4, "little") for number in values.tolist())
    if values.dtype.hasobject:
        values = map_strings(hash_fn, values, np.uint64)
    return _Feature(values.astype(np.uint64), feature.lengths)


def _combined(first: Array, second: Array) -> Any:
    """Return TensorFlow's fingerprint of two fingerprints."""
    factor = np.uint64(MURMUR_FACTOR)
    word = second * factor
    state = (first ^ factor ^ (word ^ word >> 47) * factor) * factor
    state = (state ^ state >> 47) * factor
    return state ^ state >> 47


def _hashed(features: Sequence[_Feature], buckets: int, key: int | None) -> _Feature:
    """Return the bucket of each combination of fingerprints. The chain starts at `key`, if any."""
    picks, counts = _combinations(features)
    columns = [x.values[pick] for x, pick in zip(features, picks, strict=True)]
    state = columns.pop(0) if key is None else np.full(len(picks[0]), key % WORD, np.uint64)
    for column in columns:
        state = _combined(state, column)
    return _Feature((state % np.uint64(buckets or 2**63 - 1)).astype(np.int64), counts)


def _crossed(features: Sequence[_Feature], is_hashed: bool, buckets: int, key: int) -> _Feature:
    if is_hashed:
        return _hashed([_fingerprints(x, fast_hash()) for x in features], buckets, key)
    return _joined(features, _SEPARATOR)


def _common_rows(counts: Sequence[Dim]) -> Dim:
    if not counts:
        raise InvalidArgumentError("there must be at least one feature")
    rows = counts[0]
    for count in counts:
        if d.provably_differ(rows, count):
            raise InvalidArgumentError(f"one feature has {rows} rows, and another has {count}")
        rows = d.most_precise(rows, count)
    return rows


def _check_output_type(c: InferenceContext, attr: str) -> None:
    if is_hashed := c.get_attr("hashed_output"):
        fast_hash()
    if c.get_attr(attr).hasobject == is_hashed:
        raise InvalidArgumentError(f"{attr} must be int64 if hashed_output is set, or else string")


def _row_counts(c: InferenceContext, first: int, sparse: int, dense: int) -> list[Dim]:
    """Return the number of rows of each feature, for the inputs from `first` on.

    The inputs are the parts of `sparse` sparse features, and then `dense` dense features.
    """
    counts = []
    for index in range(first, first + sparse):
        sparse_dims(*(c.input(index + part * sparse) for part in range(3)))
        require_shape(c.input(index + 2 * sparse), "the shape of a sparse feature", [2])
        counts.append(d.as_size((c.input_dims(index + 2 * sparse) or [None])[0]))
    for index in range(first + 3 * sparse, first + 3 * sparse + dense):
        require_rank(c.input(index), "a dense feature", 2)
        counts.append(c.input(index)[0])
    return counts


def _cross_dims(c: InferenceContext) -> tuple[Dim, list[Dim]]:
    """Return the number of combinations and the dense shape of a sparse cross."""
    sparse, dense = c.get_attr("N"), len(c.get_attr("dense_types"))
    if sparse != len(c.get_attr("sparse_types")):
        raise InvalidArgumentError("each sparse feature needs indices, values and a shape")
    rows = _common_rows(_row_counts(c, 0, sparse, dense))
    if sparse:
        return new_dim(c, "n"), [rows, new_dim(c, "width")]
    width = d.product(c.input(index)[1] for index in range(dense))
    return d.multiply(rows, width), [rows, d.multiply(width, d.minimum(rows, 1))]


def _crossing_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 256 * sum(map(math.prod, [*inputs, output]))


def _sparse_cross(
    name: str,
    inputs: Sequence[str],
    result: str,
    attrs: Sequence[str],
    check: Callable[[InferenceContext], object],
) -> Callable[[Any], Any]:
    def shape_fn(c: InferenceContext) -> None:
        check(c)
        set_sparse_outputs(c, _cross_dims(c)[0], 2)

    features = ["indices: N * int64", "values: sparse_types", "shapes: N * int64"]
    return builtin(
        name,
        inputs=[*features, "dense_inputs: dense_types", *inputs],
        outputs=["output_indices: int64", f"output_values: {result}", "output_shape: int64"],
        attrs=["N: int >= 0", f"sparse_types: {_TYPES}", f"dense_types: {_TYPES}", *attrs],
        shape_fn=shape_fn,
        value_fn=lambda c: [None, None, _cross_dims(c)[1]],
        cost=_crossing_cost,
    )


def _features(inputs: Sequence[Array], sparse: int) -> list[_Feature]:
    *parts, dense = split(inputs, [sparse, sparse, sparse, len(inputs) - 3 * sparse])
    return [*map(_sparse_feature, *parts), *map(_dense_feature, dense)]


@_sparse_cross(
    "fx.SparseCross",
    [],
    "out_type",
    [*_HASHING, f"out_type: {_VALUE_TYPE}", f"internal_type: {_VALUE_TYPE}"],
    lambda c: _check_output_type(c, "out_type"),
)
def _cross(
    *inputs: Array, N: int, hashed_output: bool, num_buckets: int, hash_key: int
) -> list[Array]:
    return sparse_rows(*_crossed(_features(inputs, N), hashed_output, num_buckets, hash_key))


@_sparse_cross(
    "fx.SparseCrossV2",
    ["sep: string"],
    "string",
    [],
    lambda c: require_rank(c.input(c.num_inputs - 1), "sep", 0),
)
def _cross_strings(*inputs: Array, N: int) -> list[Array]:
    return sparse_rows(*_joined(_features(inputs[:-1], N), scalar_string(inputs[-1], "sep")))


@_sparse_cross(
    "fx.SparseCrossHashed",
    ["num_buckets: int64", "strong_hash: bool", "salt: int64"],
    "int64",
    [],
    lambda c: fast_hash(),
)
def _cross_hashed(*inputs: Array, N: int) -> list[Array]:
    *parts, num_buckets, strong_hash, salt = inputs
    (buckets,), (is_strong,) = ints(num_buckets, "num_buckets", 0), ints(strong_hash, "strong", 0)
    require_sizes([buckets], "num_buckets")
    hash_fn = keyed_hash(ints(salt, "salt", 1)) if is_strong else fast_hash()
    features = [
        _fingerprints(x, hash_fn, hashes_integers=bool(is_strong) or index < N)
        for index, x in enumerate(_features(parts, N))
    ]
    return sparse_rows(*_hashed(features, buckets, None))


def _ragged_cross_shape(c: InferenceContext) -> None:
    _check_output_type(c, "out_values_type")
    order = list(c.get_attr("input_order"))
    ragged, splits, sparse, dense = (
        len(c.get_attr(f"{part}_types"))
        for part in ("ragged_values", "ragged_splits", "sparse_values", "dense")
    )
    is_whole = (ragged, sparse) == (splits, c.get_attr("Nsparse"))
    if not is_whole or sorted(order) != [*"D" * dense, *"R" * ragged, *"S" * sparse]:
        raise InvalidArgumentError("input_order does not list the features that are given")
    counts = [row_count(c.input(ragged + index)) for index in range(ragged)]
    rows = _common_rows([*counts, *_row_counts(c, 2 * ragged, sparse, dense)])
    c.set_output(0, [new_dim(c, "n")])
    c.set_output(1, [d.add(rows, 1)])


@builtin(
    "fx.RaggedCross",
    inputs=[
        "ragged_values: ragged_values_types",
        "ragged_row_splits: ragged_splits_types",
        "sparse_indices: Nsparse * int64",
        "sparse_values: sparse_values_types",
        "sparse_shape: Nsparse * int64",
        "dense_inputs: dense_types",
    ],
    outputs=["output_values: out_values_type", "output_row_splits: out_row_splits_type"],
    attrs=[
        "Nsparse: int >= 0",
        "input_order: string",
        *_HASHING,
        f"ragged_values_types: {_TYPES}",
        "ragged_splits_types: list({int32, int64}) >= 0",
        f"sparse_values_types: {_TYPES}",
        f"dense_types: {_TYPES}",
        f"out_values_type: {_VALUE_TYPE}",
        "out_row_splits_type: {int32, int64}",
    ],
    shape_fn=_ragged_cross_shape,
    cost=_crossing_cost,
)
def _ragged_cross(
    *inputs: Array,
    Nsparse: int,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: DType,
) -> list[Array]:
    count = input_order.count("R")
    others = _features(inputs[2 * count :], Nsparse)
    by_kind = {
        "R": map(_ragged_feature, inputs[:count], inputs[count : 2 * count]),
        "S": iter(others[:Nsparse]),
        "D": iter(others[Nsparse:]),
    }
    features = [next(by_kind[kind]) for kind in input_order]
    values, lengths = _crossed(features, hashed_output, num_buckets, hash_key)
    return [values, splits_of(lengths, out_row_splits_type)]
