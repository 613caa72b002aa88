"""This module has the rules for strings, and for ragged and sparse tensors made from the rows.

The parts of such a tensor are described as `Ragged`. They become `Rows` again through an op that
gives each row a fixed width, as padding to a given length and counting into bins do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.kernels.mixing.axis_maps import RULES, kept, rule
from flowexec.kernels.mixing.folding import sliced_axes
from flowexec.kernels.mixing.site import Rule, Site, placed
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    COUNT,
    COUNT_NAME,
    Counted,
    Mixed,
    Mixes,
    Partition,
    Ragged,
    Role,
    Rows,
    Shared,
    Value,
    is_counted,
    untraceable,
)

_BY_LONGEST = "each row is padded to the longest in the batch; give the result a fixed width"
_UNKNOWN_USE = untraceable(
    "it uses the parts of a ragged or sparse tensor in a way that is not known"
)

# These ops treat axes just as Add and Sum do.
rule(
    """fx.AsString fx.BesselI0e fx.DecodeBase64 fx.EncodeBase64 fx.RegexFullMatch fx.RegexReplace
    fx.StaticRegexFullMatch fx.StaticRegexReplace fx.StringJoin fx.StringLength fx.StringLower
    fx.StringStrip fx.StringToHashBucket fx.StringToHashBucketFast fx.StringToHashBucketStrong
    fx.StringToNumber fx.StringUpper fx.Substr fx.UnicodeTranscode"""
)(RULES["Add"])
rule("fx.ReduceJoin")(RULES["Sum"])


@rule("fx.DecodeRaw")
def _decode_raw(site: Site) -> Sequence[Value]:
    return site.follow({0: kept(site.rank(0))})


def _require_shared(site: Site, *indexes: int) -> None:
    if not all(isinstance(site.inputs[index], Shared) for index in indexes):
        raise Mixes(ACROSS_ROWS)


def _partition_of_strings(site: Site) -> Partition:
    """Return a new partition for an op that makes a row from each string of its first input."""
    if not isinstance(rows := site.inputs[0], Rows) or site.rank(0) != 1:
        raise Mixes(ACROSS_ROWS)
    _require_shared(site, *range(1, len(site.inputs)))
    return _partition(site, rows)


def _partition(site: Site, rows: Rows) -> Partition:
    return Partition(dataclasses.replace(rows, interchangeable=False), _by_batch(site))


def _by_batch(site: Site) -> Dim:
    """Return a new size that depends on the whole batch."""
    return d.named(f"{COUNT_NAME}{site.new_size()}")


def _values(partition: Partition) -> Ragged:
    return Ragged(Shape([partition.count]), "values", partition)


def _splits(partition: Partition) -> Ragged:
    return Ragged(Shape([d.add(partition.rows.length, 1)]), "splits", partition)


def _sparse(partition: Partition, width: Dim) -> list[Value]:
    """Describe the indices, the values and the dense shape of a sparse matrix of this `width`."""
    indices = Ragged(Shape([partition.count, 2]), "indices", partition)
    shape = Counted(Shape([2]), np.array([partition.rows.length, width], object))
    return [indices, _values(partition), shape]


def _partition_of(site: Site, roles: dict[int, Role]) -> Partition:
    """Return the one partition in which the inputs at these indexes have these roles."""
    parts = [(site.inputs[index], role) for index, role in roles.items()]
    partitions = [x.partition for x, role in parts if isinstance(x, Ragged) and x.role == role]
    if len(partitions) < len(roles) or len(set(partitions)) > 1:
        raise Mixes(_UNKNOWN_USE)
    return partitions[0]


def _dense(site: Site, partition: Partition) -> list[Value]:
    return [placed(partition.rows, site.outputs[0].shape)]


@rule("fx.StringSplit fx.StringSplitV2")
def _split(site: Site) -> Sequence[Value]:
    return _sparse(_partition_of_strings(site), _by_batch(site))


@rule("fx.SplitText fx.Tokenize")
def _padded_tokens(site: Site) -> Sequence[Value]:
    (counts,) = dataclasses.replace(site, outputs=site.outputs[1:]).follow({0: kept(site.rank(0))})
    return Mixed(site.node, "each row's tokens are padded to the longest in the batch"), counts


@rule("fx.UnicodeDecode fx.UnicodeDecodeWithOffsets")
def _decode(site: Site) -> Sequence[Value]:
    partition = _partition_of_strings(site)
    return [_splits(partition), *[_values(partition)] * (len(site.outputs) - 1)]


@rule("fx.ParseExample fx.ParseExampleV2")
def _parse(site: Site) -> Sequence[Value]:
    rows, sparse_count = _partition_of_strings(site).rows, len(site.attr("sparse_types"))
    sparse = [_sparse(_partition(site, rows), _by_batch(site)) for _ in range(sparse_count)]
    ragged = [_partition(site, rows) for _ in site.attr("ragged_value_types", ())]
    dense: list[Value] = [
        placed(rows, Shape([None, *shape])) if shape.is_static else Mixed(site.node, _BY_LONGEST)
        for shape in site.attr("dense_shapes")
    ]
    parts = [feature[part] for part in range(3) for feature in sparse]
    return [*parts, *dense, *map(_values, ragged), *map(_splits, ragged)]


@rule("fx.SparseCross fx.SparseCrossHashed fx.SparseCrossV2")
def _cross(site: Site) -> Sequence[Value]:
    count = len(site.attr("dense_types"))
    features = [x for x in site.inputs[:count] if isinstance(x, Rows) and x.axis == 0]
    if site.attr("N") or len(features) < count:
        raise Mixes(_UNKNOWN_USE)
    _require_shared(site, *range(count, len(site.inputs)))
    rows = min(features, key=lambda x: x.interchangeable)
    if not all(map(rows.is_laid_out_like, features)):
        raise Mixes(ACROSS_ROWS)
    return _sparse(_partition(site, rows), d.product(site.dims(i)[1] for i in range(count)))


# These are the rules for ops that take the parts of a ragged or sparse tensor. Each raises `Mixes`
# for a use that it does not know.
PART_RULES: dict[str, Rule] = {}


@rule("StridedSlice", PART_RULES)
def _column_of_indices(site: Site) -> Sequence[Value]:
    partition, (sliced, added) = _partition_of(site, {0: "indices"}), sliced_axes(site)
    whole = 0, partition.count, 1
    if added or sliced.get(0, whole) != whole or sliced.get(1) not in [(0, None, 1), (1, None, 1)]:
        raise Mixes(_UNKNOWN_USE)
    return [Ragged(Shape([partition.count]), "values" if sliced[1][0] else "row ids", partition)]


@rule("Cast Reshape", PART_RULES)
def _unchanged(site: Site) -> Sequence[Value]:
    part, output = site.inputs[0], site.outputs[0]
    is_flat = site.node.op == "Cast" or (site.rank(0) == 1 and site.elements(1) == [-1])
    if not is_flat or output.dtype.name not in ("int32", "int64"):
        raise Mixes(_UNKNOWN_USE)
    return [part]


@rule("DenseBincount", PART_RULES)
def _lengths(site: Site) -> Sequence[Value]:
    partition = _partition_of(site, {0: "row ids"})
    length, is_plain = partition.rows.length, site.inputs[2].shape.size == 0
    if site.elements(1) != [length] or site.attr("binary_output") or not is_plain:
        raise Mixes(_UNKNOWN_USE)
    return [Ragged(Shape([length]), "lengths", partition)]


@rule("Cumsum", PART_RULES)
def _ends(site: Site) -> Sequence[Value]:
    partition = _partition_of(site, {0: "lengths"})
    if site.attr("exclusive") or site.attr("reverse") or site.axes(1, 1) != [0]:
        raise Mixes(_UNKNOWN_USE)
    return [Ragged(site.inputs[0].shape, "ends", partition)]


@rule("ConcatV2", PART_RULES)
def _splits_of_ends(site: Site) -> Sequence[Value]:
    if len(site.inputs) != 3 or site.elements(0) != [0]:
        raise Mixes(_UNKNOWN_USE)
    return [_splits(_partition_of(site, {1: "ends"}))]


@rule("fx.StringNGrams", PART_RULES)
def _ngrams(site: Site) -> Sequence[Value]:
    rows = _partition_of(site, {0: "values", 1: "splits"}).rows
    if site.attr("pad_width"):
        raise Mixes("an empty row gets n-grams of padding only if another row has tokens")
    partition = _partition(site, rows)
    return [_values(partition), _splits(partition)]


@rule("fx.UnicodeEncode", PART_RULES)
def _encode(site: Site) -> Sequence[Value]:
    return _dense(site, _partition_of(site, {0: "values", 1: "splits"}))


@rule("fx.RaggedBincount", PART_RULES)
def _bincount(site: Site) -> Sequence[Value]:
    weights: dict[int, Role] = {} if site.inputs[3].shape.size == 0 else {3: "values"}
    _require_shared(site, 2)
    return _dense(site, _partition_of(site, {0: "splits", 1: "values", **weights}))


@rule("fx.RaggedTensorToTensor", PART_RULES)
def _ragged_to_dense(site: Site) -> Sequence[Value]:
    kinds = site.attr("row_partition_types")
    if kinds == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        partition = _partition_of(site, {1: "values", 4: "row ids"})
        is_known = site.elements(3) == [partition.rows.length]
    else:
        partition, is_known = _partition_of(site, {1: "values", 3: "splits"}), len(kinds) == 1
    _require_shared(site, 2)
    rows, *sizes = site.elements(0)
    if not is_known or rows not in (-1, partition.rows.length) or any(map(is_counted, sizes)):
        raise Mixes(_UNKNOWN_USE)
    if not sizes or not d.never_negative(sizes[0]):
        raise Mixes(_BY_LONGEST)
    return _dense(site, partition)


@rule("SparseToDense", PART_RULES)
def _sparse_to_dense(site: Site) -> Sequence[Value]:
    partition = _partition_of(site, {0: "indices", 2: "values"})
    _require_shared(site, 3)
    rows, *sizes = site.elements(1)
    if rows != partition.rows.length or any(map(is_counted, sizes)):
        raise Mixes(_BY_LONGEST)
    return _dense(site, partition)


def reads_layout(inputs: Sequence[Value]) -> bool:
    """Return whether one of the inputs says which row each value belongs to."""
    return any(isinstance(x, Ragged) and x.role != "values" for x in inputs)


def follow_values(
    node: Node, inputs: Sequence[Value], visit: Callable[[Node, list[Value]], Sequence[Value]]
) -> Sequence[Value]:
    """Describe the outputs of a node that takes ragged values, by the rule for its op.

    The values are shown to that rule as if each were a row of the batch. An op that treats each row
    by itself then treats each value by itself, so its result has the same partition.
    """
    lost = Mixed(node, _UNKNOWN_USE)
    partition, *others = {x.partition for x in inputs if isinstance(x, Ragged)}
    is_alone = all(isinstance(x, Shared | Ragged) for x in inputs)
    if others or not is_alone or reads_layout(inputs):
        return visit(node, [lost if isinstance(x, Ragged) else x for x in inputs])

    def as_rows(x: Value) -> Value:
        return Rows(Shape([COUNT, *x.shape[1:]]), 0) if isinstance(x, Ragged) else x

    def as_values(x: Value) -> Value:
        if isinstance(x, Rows) and x.shape and (x.axis, x.outer, x.inner) == (0, 1, 1):
            return Ragged(Shape([partition.count, *x.shape[1:]]), "values", partition)
        return x if isinstance(x, Shared | Mixed) else lost

    return list(map(as_values, visit(node, list(map(as_rows, inputs)))))
