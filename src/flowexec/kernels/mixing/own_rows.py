"""Follow `arange(rows)` into a gather or a scatter by which each row reaches only itself.

Exporters write `x[arange(n), i]` as a GatherNd, or as a gather from the flattened `x` at
`arange(n) * width + i`. As the interpreter goes forward, a tensor that is made from the rows'
numbers is described as `Numbered`, which records only its layout. The rule for the gather or the
scatter then looks back at how its indices were made.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import Shape, normalize_axis
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.mixing.axis_maps import ELEMENTWISE, RULES, SCATTERS, rule
from flowexec.kernels.mixing.site import Site, placed
from flowexec.kernels.mixing.sizes import FROM_END
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_POSITION,
    COUNT,
    Counted,
    Mixed,
    Mixes,
    Numbered,
    Rows,
    Shared,
    Value,
    is_counted,
    is_padded,
)

# Each element of the output of one of these is an element of its first input.
_MOVES = frozenset(
    {"BroadcastTo", "ExpandDims", "Identity", "Reshape", "Squeeze", "StridedSlice", "Transpose"}
)
_JOINS = frozenset({"ConcatV2", "Pack"})
_INDEXING = SCATTERS | {"GatherNd", "GatherV2"}
_FOLLOWED = ELEMENTWISE | _MOVES | _JOINS | _INDEXING | {"Shape"}
# Narrower integers could wrap around.
_INDEX_TYPES = "int32", "int64"
_DEEPEST = 64


@rule("Range")
def _range(site: Site) -> Sequence[Value]:
    if any(isinstance(x, Rows) for x in site.inputs):
        raise Mixes(ACROSS_ROWS)
    bounds = [x.value.item() for x in site.inputs if _has_elements(x)]  # type: ignore[union-attr]
    if bounds != [0, COUNT, 1] or site.outputs[0].dtype.name not in _INDEX_TYPES:
        raise Mixes(BY_POSITION)
    return [Numbered(Rows(Shape([COUNT]), 0), Mixed(site.node, BY_POSITION))]


def _has_elements(value: Value) -> bool:
    return isinstance(value, Shared | Counted) and value.value is not None


def follow_numbers(
    node: Node, values: Mapping[Tensor, Value], site_of: Callable[[Node, list[Value]], Site]
) -> Sequence[Value] | None:
    """Describe the outputs of a node that has a `Numbered` input, or return None if it mixes."""
    inputs = [values[x] for x in node.inputs]
    if node._def.module is not None or node.op not in _FOLLOWED:
        return None
    if not all(isinstance(x, Shared | Counted | Rows | Numbered) for x in inputs):
        return None
    if node.op == "Identity":
        return inputs
    shown: list[Value] = [x.rows if isinstance(x, Numbered) else x for x in inputs]
    if node.op in _INDEXING:
        source, picks, *others = inputs
        if not isinstance(source, Rows) or any(isinstance(x, Numbered) for x in others):
            return None
        assert isinstance(picks, Numbered)
        return _indexed(site_of(node, shown), source, picks.rows, _Indexes(values))
    if node.op in ELEMENTWISE:  # The gather will find out whether a size matters to its index.
        shown = [Shared(x.shape) if isinstance(x, Counted) else x for x in shown]
    try:
        (output,) = RULES[node.op](site_of(node, shown))
    except Mixes:
        return None
    verdict = next(x.verdict for x in inputs if isinstance(x, Numbered))
    return [Numbered(output, verdict) if isinstance(output, Rows) else output]


def _indexed(site: Site, source: Rows, picks: Rows, indexes: _Indexes) -> Sequence[Value] | None:
    """Describe the output of a gather or a scatter, if each row's indices stay within that row."""
    dims, tensor, depth = site.dims(0), site.node.inputs[1], picks.shape[-1]
    if site.node.op == "GatherV2" and not site.attr("batch_dims"):
        (first,) = site.axes(2, len(dims))
        by_axis = {first: indexes.of(tensor)}
    elif site.node.op != "GatherV2" and isinstance(depth, int):
        by_axis, first = {axis: indexes.of(tensor, axis) for axis in range(depth)}, 0
    else:
        return None
    if source.axis not in by_axis:
        return None
    for axis, index in by_axis.items():
        if index is None or index.stride != (source.inner if axis == source.axis else 0):
            return None
        if axis == source.axis and not index.is_within_stride:
            return None
        if is_padded(dims[axis]) and index.may_count_from_end:
            raise Mixes(FROM_END)
    rows = dataclasses.replace(picks, axis=first + picks.axis)
    if site.node.op in SCATTERS:
        rows, updates = source, site.inputs[2]
        if not (isinstance(updates, Rows) and updates.axis == picks.axis):
            return None
        if not updates.is_laid_out_like(picks):
            return None
    return [placed(dataclasses.replace(rows, interchangeable=False), site.outputs[0].shape)]


class _Index(NamedTuple):
    """A description of indices that are `stride` times the number of their row, plus an offset.

    The offset is the index that the row would get in a batch of its own. It lies between `least`
    and `most`, if those are known.
    """

    stride: Dim = 0
    least: Dim = None
    most: Dim = None

    @property
    def is_within_stride(self) -> bool:
        return d.never_negative(self.least) and _is_less(self.most, self.stride)

    @property
    def may_count_from_end(self) -> bool:
        return is_padded(self.least) or _is_less(self.least, 0)

    @property
    def only_value(self) -> Dim:
        """The value that all the indices have, or None unless they are known to be equal."""
        return self.least if self.stride == 0 and self.least == self.most else None


_ZERO = _Index(0, 0, 0)


def _is_less(a: Dim, b: Dim) -> bool:
    return d.never_negative(d.subtract(d.subtract(b, a), 1))


class _Indexes:
    """The `_Index` of each tensor, worked out from the nodes that made it. A bool is 0 or 1."""

    def __init__(self, values: Mapping[Tensor, Value]) -> None:
        self._values = values
        self._found: dict[tuple[Tensor, int | None], _Index | None] = {}

    def of(self, x: Tensor, column: int | None = None, depth: int = 0) -> _Index | None:
        """Describe all of `x`, or `x[..., column]`. None means that it may depend on the batch."""
        if (x, column) not in self._found:
            value = self._values[x]
            if isinstance(value, Shared | Counted) and value.value is not None:
                index = _of_elements(x, value, column)
            else:
                is_traced = x.node._def.module is None and depth < _DEEPEST
                index = self._of_node(x, column, depth + 1) if is_traced else None
                if index is None and isinstance(value, Shared | Rows):
                    index = _Index()
            self._found[x, column] = index
        return self._found[x, column]

    def _of_node(self, x: Tensor, column: int | None, depth: int) -> _Index | None:
        node, value = x.node, self._values[x]
        if not isinstance(value, Shared | Rows | Numbered) or not value.shape:
            return None
        if node.op in _MOVES:
            keeps_columns = node.op == "Identity"
            return self.of(node.inputs[0], column if keeps_columns else None, depth)
        if node.op in _JOINS:
            return None if column is None else self._of_part(node, column, len(value.shape), depth)
        if node.op == "Range":
            if isinstance(value, Numbered):
                return _Index(1, 0, 0)
            start, limit, step = (self.of(y, None, depth) or _Index() for y in node.inputs)
            is_rising = _is_less(0, step.least)
            return _Index(0, start.least, d.subtract(limit.most, 1)) if is_rising else None
        if node.op in ("ArgMax", "ArgMin"):
            axis = (self.of(node.inputs[1], None, depth) or _Index()).only_value
            shape = self._values[node.inputs[0]].shape
            is_known = isinstance(axis, int) and shape and x.dtype.name in _INDEX_TYPES
            return _Index(0, 0, d.subtract(shape[axis], 1)) if is_known else None  # type: ignore[index]
        if node.op not in ELEMENTWISE:
            return None
        operands = []
        for y in node.inputs:
            shape = self._values[y].shape
            has_columns = column is not None and shape.rank and shape[-1] == value.shape[-1]
            operands.append(self.of(y, column if has_columns else None, depth))
        return _elementwise(x, operands)

    def _of_part(self, node: Node, column: int, rank: int, depth: int) -> _Index | None:
        """Describe a column by the input that it comes from, in a join along the last axis."""
        if node.op == "Pack":
            is_last = normalize_axis(node._attrs["axis"], rank) == rank - 1
            return self.of(node.inputs[column], None, depth) if is_last else None
        *parts, axis = node.inputs
        if (self.of(axis, None, depth) or _Index()).only_value not in (-1, rank - 1):
            return None
        for part in parts:
            if not isinstance(width := self._values[part].shape[-1], int):
                break
            if column < width:
                return self.of(part, column, depth)
            column -= width
        return None


def _of_elements(x: Tensor, value: Shared | Counted, column: int | None) -> _Index | None:
    """Describe a tensor, or one column of it, whose elements are known."""
    assert value.value is not None
    elements = value.value if column is None else value.value[..., column]
    if elements.dtype.hasobject and any(map(is_counted, elements.flat)):
        return None
    if x.dtype.kind not in "bi" or not elements.size:
        return _Index()
    if not elements.dtype.hasobject:
        return _Index(0, int(elements.min()), int(elements.max()))
    first, *others = elements.flat
    return _Index(0, first, first) if all(y == first for y in others) else _Index()


def _elementwise(x: Tensor, operands: list[_Index | None]) -> _Index | None:
    """Describe `x`, which an elementwise op computes from `operands`."""
    op = x.node.op
    # These cases ignore an operand, so broadcasts and the wrapping of negative indices drop out.
    if op == "ZerosLike":
        return _ZERO
    if op == "SelectV2" and operands[0] == _ZERO:
        return operands[2]
    if op == "LogicalAnd" and _ZERO in operands:
        return _ZERO
    known = [index for index in operands if index is not None]
    if len(known) < len(operands):
        return None
    is_exact = all(y.dtype.name in _INDEX_TYPES for y in x.node.inputs[op == "SelectV2" :])
    if is_exact and (index := _arithmetic(op, x.dtype.name, known)) is not None:
        return index
    return _Index() if all(index.stride == 0 for index in known) else None


def _arithmetic(op: str, dtype: str, operands: list[_Index]) -> _Index | None:
    match op, operands:
        case "Cast", [a] if dtype in _INDEX_TYPES:
            return a
        case "Add" | "AddV2", [a, b]:
            return _Index(*map(d.add, a, b))
        case "Mul", [a, b]:
            for index, factor in (a, b.only_value), (b, a.only_value):
                if d.never_negative(factor):
                    return _Index(*(d.multiply(part, factor) for part in index))
        case "Less", [a, b] if b == _ZERO and d.never_negative(a.least):
            return _ZERO
        case "SelectV2", [condition, a, b] if condition.stride == a.stride == b.stride == 0:
            return _Index(0, d.minimum(a.least, b.least), d.maximum(a.most, b.most))
    return None
