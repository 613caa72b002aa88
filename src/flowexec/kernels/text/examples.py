"""Define the ops that parse `tf.train.Example` messages into dense, sparse and ragged tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import new_dim, require_rank, require_shape
from flowexec.kernels.sparse.layouts import ragged_of, sparse_of
from flowexec.kernels.text.encoding import (
    excerpt,
    scalar_string,
    string_cost,
    strings_of,
    to_bytes,
    vector,
)

# This schema is in the notation of `core.system.notation`. The map of features is read as a list of
# its entries, since a key need not be UTF-8.
_MESSAGES = {
    "Example": "Features features=1",
    "Features": "Entry* feature=1",
    "Entry": "bytes key=1 Feature value=2",
    "Feature": "| BytesList bytes_list=1 FloatList float_list=2 Int64List int64_list=3",
    "BytesList": "bytes* value=1",
    "FloatList": "float* value=1",
    "Int64List": "int64* value=1",
}
_FIELD_OF_KIND = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}

_TYPES = "list({float32, int64, string}) >= 0"
_ATTRS = [f"sparse_types: {_TYPES}", f"Tdense: {_TYPES}", "dense_shapes: list(shape) >= 0"]


@functools.cache
def _example_class() -> Any:
    from flowexec.core.system.notation import message_classes  # Protobuf is slow to import.

    return message_classes("proto3", _MESSAGES, {})["Example"]


class _Examples:
    """The parsed examples of one call. A scalar input gives outputs that have no batch axis."""

    def __init__(self, serialized: Array) -> None:
        from google.protobuf.message import DecodeError

        self._batch = serialized.shape
        self._features: list[dict[bytes, Any]] = []
        for row, string in enumerate(strings_of(serialized)):
            try:
                entries = _example_class().FromString(string).features.feature
            except DecodeError:
                raise InvalidArgumentError(
                    f"example {row} is not a serialised tf.train.Example: {excerpt(string)}"
                ) from None
            self._features.append({entry.key: entry.value for entry in entries})

    def _column(self, key: bytes, dtype: DType) -> list[Any]:
        """Return the values of a feature in each example, or None where it is missing."""
        column, wanted = [], _FIELD_OF_KIND[dtype.kind]
        for row, features in enumerate(self._features):
            field = features[key].WhichOneof("value") if key in features else None
            if field not in (None, wanted):
                raise _bad_feature(key, row, f"must be in {wanted}, but is in {field}")
            column.append(field and getattr(features[key], wanted).value[:])
        return column

    def _rows(self, key: bytes, dtype: DType) -> list[Any]:
        return [values or [] for values in self._column(key, dtype)]

    def sparse(self, keys: Sequence[bytes], dtypes: Sequence[DType]) -> list[Array]:
        """Return the indices of each feature, then the values of each, then the shapes."""
        parts = [sparse_of(self._rows(*x), x[1]) for x in zip(keys, dtypes, strict=True)]
        if not self._batch:
            parts = [[indices[:, 1:].copy(), values, shape[1:]] for indices, values, shape in parts]
        return list(itertools.chain(*zip(*parts, strict=True)))

    def ragged(
        self, keys: Sequence[bytes], dtypes: Sequence[DType], split_types: Sequence[DType]
    ) -> list[Array]:
        """Return the values of each feature, then the row splits of each."""
        features = zip(keys, dtypes, split_types, strict=True)
        parts = [ragged_of(self._rows(key, dtype), dtype, to) for key, dtype, to in features]
        if not self._batch:  # There are no rows to split, so TensorFlow leaves these empty.
            parts = [[values, splits[:0]] for values, splits in parts]
        return list(itertools.chain(*zip(*parts, strict=True)))

    def dense(
        self, keys: Sequence[bytes], defaults: Sequence[Array], shapes: Sequence[Shape]
    ) -> list[Array]:
        """Return an array for each dense feature, in which its default fills what is missing."""
        outputs = []
        for key, default, shape in zip(keys, defaults, shapes, strict=True):
            _check_default(Shape(default.shape), shape)
            filler = strings_of(default) if default.dtype.hasobject else default.ravel().tolist()
            read = self._padded if _has_open_length(shape) else self._fixed
            rows, sizes = read(key, default.dtype, filler, [size or 0 for size in shape.as_list()])
            values = vector(itertools.chain.from_iterable(rows), default.dtype)
            outputs.append(values.reshape([*self._batch, *sizes]))
        return outputs

    def _fixed(
        self, key: bytes, dtype: DType, default: list[Any], sizes: list[int]
    ) -> tuple[list[Any], list[int]]:
        """Return the rows of a feature of fixed shape, filled by `default`, and their shape."""
        rows, count = self._column(key, dtype), math.prod(sizes)
        for row, values in enumerate(rows):
            if values is None and not default:
                raise _bad_feature(key, row, "is missing, and has no default")
            if values is not None and len(values) != count:
                raise _bad_feature(key, row, f"has {len(values)} values, but its shape is {sizes}")
        return [values or default for values in rows], sizes

    def _padded(
        self, key: bytes, dtype: DType, filler: list[Any], sizes: list[int]
    ) -> tuple[list[Any], list[int]]:
        """Return the rows of a feature of open length, padded to the longest, and their shape."""
        rows, step = self._rows(key, dtype), math.prod(sizes[1:])
        for row, values in enumerate(rows):
            if len(values) % step if step else values:
                raise _bad_feature(key, row, f"has {len(values)} values, not a multiple of {step}")
        longest = max(map(len, rows), default=0)
        padded = [values + filler * (longest - len(values)) for values in rows]
        return padded, [longest // max(step, 1), *sizes[1:]]


def _bad_feature(key: bytes, row: int, fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"feature {excerpt(key)} of example {row} {fault}")


def _has_open_length(shape: Shape) -> bool:
    return bool(shape.rank) and shape[0] is None


def _check_default(default: Shape, shape: Shape) -> None:
    if not (shape[1:] if _has_open_length(shape) else shape).is_static:
        raise InvalidArgumentError(f"only the first size of a feature may be open, not in {shape}")
    if _has_open_length(shape):
        if d.provably_differ(default.size, 1):
            raise InvalidArgumentError(
                f"a feature of shape {shape} is padded with one value, but got shape {default}"
            )
    elif d.provably_differ(default.size, 0):
        require_shape(default, "a default that is not empty", shape)


def _require_counts(**groups: Sequence[object]) -> None:
    if len(set(map(len, groups.values()))) > 1:
        counts = ", ".join(f"{name} has {len(group)}" for name, group in groups.items())
        raise InvalidArgumentError(f"the numbers of features differ: {counts}")


def _set_shapes(c: InferenceContext, batch: Shape, sparse_count: int, ragged_count: int) -> None:
    dense = c.get_attr("dense_shapes")
    _require_counts(dense_shapes=dense, dense_defaults=c.get_attr("Tdense"))
    _require_counts(sparse_types=c.get_attr("sparse_types"), sparse_keys=range(sparse_count))
    rank = len(batch) + 1 if batch else None
    counts = [new_dim(c, f"n{index}") for index in range(sparse_count)]
    shapes: list[Any] = [*([n, rank] for n in counts), *([n] for n in counts)]
    shapes += [[rank]] * sparse_count
    for index, shape in enumerate(dense):
        _check_default(c.input(c.num_inputs - len(dense) + index), shape)
        sizes = [new_dim(c, f"length{index}") if size is None else size for size in shape]
        shapes.append([*batch, *sizes] if batch else UNKNOWN)
    shapes += [[new_dim(c, f"n{sparse_count + index}")] for index in range(ragged_count)]
    shapes += [[0 if batch.rank == 0 else d.add(batch.size, 1)]] * ragged_count
    for output, shape in enumerate(shapes):
        c.set_output(output, shape)


def _sparse_shapes(c: InferenceContext) -> list[list[Dim] | None] | None:
    """Return the values of the outputs that hold the shapes of sparse features."""
    if not (batch := c.input(0)):
        return None
    count = len(c.get_attr("sparse_types"))
    shapes = [[*batch, new_dim(c, f"width{i}" if batch.rank else f"n{i}")] for i in range(count)]
    return [*[None] * (2 * count), *shapes]


def _parsing_cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 8 * len(inputs) * string_cost(inputs, output)


def _outputs(count: str) -> list[str]:
    return [
        f"sparse_indices: {count} * int64",
        "sparse_values: sparse_types",
        f"sparse_shapes: {count} * int64",
        "dense_values: Tdense",
    ]


_COMMON: Mapping[str, Any] = {"value_fn": _sparse_shapes, "cost": _parsing_cost}


def _parse_v2_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "serialized", 0, 1)
    ragged = c.get_attr("ragged_value_types")
    _require_counts(ragged_value_types=ragged, ragged_split_types=c.get_attr("ragged_split_types"))
    _set_shapes(c, c.input(0), c.get_attr("num_sparse"), len(ragged))


@builtin(
    "fx.ParseExampleV2",
    inputs=[
        "serialized: string",
        "names: string",
        "sparse_keys: string",
        "dense_keys: string",
        "ragged_keys: string",
        "dense_defaults: Tdense",
    ],
    outputs=[
        *_outputs("num_sparse"),
        "ragged_values: ragged_value_types",
        "ragged_row_splits: ragged_split_types",
    ],
    attrs=[
        *_ATTRS,
        "num_sparse: int >= 0",
        f"ragged_value_types: {_TYPES}",
        "ragged_split_types: list({int32, int64}) >= 0",
    ],
    shape_fn=_parse_v2_shape,
    **_COMMON,
)
def _parse_v2(
    serialized: Array,
    names: Array,
    sparse_keys: Array,
    dense_keys: Array,
    ragged_keys: Array,
    *defaults: Array,
    sparse_types: list[DType],
    dense_shapes: list[Shape],
    ragged_value_types: list[DType],
    ragged_split_types: list[DType],
) -> list[Array]:
    require_rank(serialized.shape, "serialized", 0, 1)
    sparse, dense, ragged = map(strings_of, (sparse_keys, dense_keys, ragged_keys))
    _require_counts(sparse_keys=sparse, sparse_types=sparse_types)
    _require_counts(dense_keys=dense, dense_defaults=defaults)
    _require_counts(ragged_keys=ragged, ragged_value_types=ragged_value_types)
    examples = _Examples(serialized)
    return [
        *examples.sparse(sparse, sparse_types),
        *examples.dense(dense, defaults, dense_shapes),
        *examples.ragged(ragged, ragged_value_types, ragged_split_types),
    ]


def _parse_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "serialized", 1)
    _require_counts(dense_keys=range(c.get_attr("Ndense")), dense_defaults=c.get_attr("Tdense"))
    _set_shapes(c, c.input(0).with_rank(1), c.get_attr("Nsparse"), 0)


@builtin(
    "fx.ParseExample",
    inputs=[
        "serialized: string",
        "names: string",
        "sparse_keys: Nsparse * string",
        "dense_keys: Ndense * string",
        "dense_defaults: Tdense",
    ],
    outputs=_outputs("Nsparse"),
    attrs=[*_ATTRS, "Nsparse: int >= 0", "Ndense: int >= 0"],
    shape_fn=_parse_shape,
    **_COMMON,
)
def _parse(
    serialized: Array,
    names: Array,
    *rest: Array,
    sparse_types: list[DType],
    dense_shapes: list[Shape],
) -> list[Array]:
    require_rank(serialized.shape, "serialized", 1)
    count, examples = len(sparse_types), _Examples(serialized)
    keys = [scalar_string(key, "a key") for key in rest[: count + len(dense_shapes)]]
    return [
        *examples.sparse(keys[:count], sparse_types),
        *examples.dense(keys[count:], rest[len(keys) :], dense_shapes),
    ]


def _parse_single_shape(c: InferenceContext) -> None:
    require_rank(c.input(0), "serialized", 0)
    _require_counts(dense_keys=c.get_attr("dense_keys"), dense_defaults=c.get_attr("Tdense"))
    _require_counts(sparse_keys=c.get_attr("sparse_keys"), sparse_types=c.get_attr("sparse_types"))
    _set_shapes(c, c.input(0).with_rank(0), c.get_attr("num_sparse"), 0)


@builtin(
    "fx.ParseSingleExample",
    inputs=["serialized: string", "dense_defaults: Tdense"],
    outputs=_outputs("num_sparse"),
    attrs=[
        *_ATTRS,
        "num_sparse: int >= 0",
        "sparse_keys: list(string) >= 0",
        "dense_keys: list(string) >= 0",
    ],
    shape_fn=_parse_single_shape,
    **_COMMON,
)
def _parse_single(
    serialized: Array,
    *defaults: Array,
    sparse_keys: list[str | bytes],
    dense_keys: list[str | bytes],
    sparse_types: list[DType],
    dense_shapes: list[Shape],
) -> list[Array]:
    require_rank(serialized.shape, "serialized", 0)
    examples = _Examples(serialized)
    return [
        *examples.sparse(list(map(to_bytes, sparse_keys)), sparse_types),
        *examples.dense(list(map(to_bytes, dense_keys)), defaults, dense_shapes),
    ]
