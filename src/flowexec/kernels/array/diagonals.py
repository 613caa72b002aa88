"""Define the ops that read or write the diagonals of matrices.

The V3 ops take a band of diagonals, `k`. The diagonals are packed as rows, the uppermost first.
`align` says at which end of its row a short diagonal lies: its first word is for the diagonals
above the main one, and its second for those below.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.define import builtin, output_cost
from flowexec.kernels.inputs import ints, known_ints, require_axes, require_rank, require_shape

_BAND_ATTRS = (
    "T: type",
    "align: {'LEFT_RIGHT', 'RIGHT_LEFT', 'LEFT_LEFT', 'RIGHT_RIGHT'} = 'RIGHT_LEFT'",
)


class _Band(NamedTuple):
    """The diagonals from `low` to `high`. The main one is 0, and those above it are positive."""

    low: int
    high: int

    @classmethod
    def of(cls, k: list[int]) -> _Band:
        if len(k) not in (1, 2) or k[0] > k[-1]:
            raise InvalidArgumentError(f"k must be a diagonal, or a lowest and a highest, not {k}")
        return cls(k[0], k[-1])

    @property
    def stack(self) -> list[int]:
        """The shape of the axis that stacks the diagonals, which is `[]` for a single one."""
        return [self.high - self.low + 1] if self.high > self.low else []

    def packed_shape(self, matrices: Shape) -> Shape:
        """Return the shape of the packed diagonals of matrices that have the shape `matrices`."""
        if not matrices:
            return matrices
        if len(matrices) < 2:
            raise InvalidArgumentError(f"input must hold matrices, but has shape {matrices}")
        *batch, rows, columns = matrices
        for size, reach in [(rows, -self.low), (columns, self.high)]:
            if isinstance(size, int) and reach >= max(size, 1):
                raise InvalidArgumentError(
                    f"diagonals {self.low} to {self.high} are not all in [{rows}, {columns}]"
                )
        down, across = d.add(rows, min(self.high, 0)), d.subtract(columns, max(self.low, 0))
        return Shape([*batch, *self.stack, d.minimum(d.as_size(down), d.as_size(across))])

    def cells(self, xp: ModuleType, plane: Sequence[int], align: str) -> tuple[Any, Any]:
        """Return the indices of the band's elements in the packed diagonals and in the matrices."""
        k = xp.arange(self.high, self.low - 1, -1)[:, None]
        top, left = xp.maximum(-k, 0), xp.maximum(k, 0)
        lengths = xp.minimum(plane[0] - top, plane[1] - left)
        above, below = (side == "RIGHT" for side in align.split("_"))
        along = xp.arange(lengths.max()) - xp.where(k > 0, above, below) * (lengths.max() - lengths)
        used = (along >= 0) & (along < lengths)
        packed = used if self.stack else used[0]
        return (..., packed), (..., (top + along)[used], (left + along)[used])


_MAIN = _Band(0, 0)


def _known_band(c: InferenceContext, index: int) -> _Band | None:
    k = known_ints(c, index, "k", 0, 1)
    return None if k is None else _Band.of(k)


def _matrices_shape(packed: Shape, band: _Band, rows: Dim = -1, columns: Dim = -1) -> Shape:
    """Return the shape of the matrices that the packed diagonals fill.

    A size of -1 stands for the least size that fits. If both are -1, the matrices are square.
    """
    require_axes(packed, "diagonal")
    if not packed:
        return packed
    if band.stack and (len(packed) < 2 or d.provably_differ(packed[-2], band.stack[0])):
        raise InvalidArgumentError(f"k names {band.stack[0]} diagonals, but they are in {packed}")
    batch, below, above = packed[: -1 - len(band.stack)], -min(band.high, 0), max(band.low, 0)
    if rows == columns == -1:
        return Shape([*batch, *[d.add(packed[-1], below + above)] * 2])
    least = [d.add(packed[-1], below), d.add(packed[-1], above)]
    plane = [least[0] if rows == -1 else rows, least[1] if columns == -1 else columns]
    spare = list(map(d.subtract, plane, least))
    if all(map(d.provably_differ, plane, least)) or any(type(n) is int and n < 0 for n in spare):
        raise InvalidArgumentError(
            f"a longest diagonal of {packed[-1]} does not suit matrices of shape {Shape(plane)}"
        )
    return Shape([*batch, *plane])


def _diag_shape(c: InferenceContext) -> None:
    for index, what in enumerate(["num_rows", "num_cols", "padding_value"], 2):
        require_rank(c.input(index), what, 0)
    if band := _known_band(c, 1):
        plane = [(c.input_dims(index) or [None])[0] for index in (2, 3)]
        # A size that is only known in the run may turn out to be -1.
        rows, columns = (n if type(n) is int or d.never_negative(n) else None for n in plane)
        shape = _matrices_shape(c.input(0), band, rows, columns)
        may_be_square = shape and {rows, columns} == {-1, None}
        c.set_output(0, [*shape[:-2], None, None] if may_be_square else shape)


@builtin(
    "MatrixDiagV3",
    inputs=["diagonal: T", "k: int32", "num_rows: int32", "num_cols: int32", "padding_value: T"],
    outputs=["output: T"],
    attrs=_BAND_ATTRS,
    shape_fn=_diag_shape,
    host_memory=["k", "num_rows", "num_cols"],
)
def _diag(
    packed: Array, k: Array, rows: Array, columns: Array, fill: Array, *, xp: ModuleType, align: str
) -> Any:
    require_rank(fill.shape, "padding_value", 0)
    band = _Band.of(ints(k, "k", 0, 1))
    plane = *ints(rows, "num_rows", 0), *ints(columns, "num_cols", 0)
    result = xp.full(tuple(_matrices_shape(Shape(packed.shape), band, *plane)), fill, packed.dtype)
    source, target = band.cells(xp, result.shape[-2:], align)
    result[target] = packed[source]
    return result


@builtin(
    "MatrixDiag",
    inputs=["diagonal: T"],
    outputs=["output: T"],
    attrs=["T: type"],
    shape_fn=lambda c: c.set_output(0, _matrices_shape(c.input(0), _MAIN)),
)
def _main_diag(packed: Array, *, xp: ModuleType) -> Any:
    steps = xp.arange(packed.shape[-1])
    result = xp.full((*packed.shape, len(steps)), scalar_of(0, packed.dtype), packed.dtype)
    result[..., steps, steps] = packed
    return result


def _part_shape(c: InferenceContext) -> None:
    require_rank(c.input(2), "padding_value", 0)
    if band := _known_band(c, 1):
        c.set_output(0, band.packed_shape(c.input(0)))


@builtin(
    "MatrixDiagPartV3",
    inputs=["input: T", "k: int32", "padding_value: T"],
    outputs=["diagonal: T"],
    attrs=_BAND_ATTRS,
    shape_fn=_part_shape,
    host_memory=["k"],
    cost=output_cost,
)
def _part(x: Array, k: Array, fill: Array, *, xp: ModuleType, align: str) -> Any:
    require_rank(fill.shape, "padding_value", 0)
    band = _Band.of(ints(k, "k", 0, 1))
    result = xp.full(tuple(band.packed_shape(Shape(x.shape))), fill, x.dtype)
    target, source = band.cells(xp, x.shape[-2:], align)
    result[target] = x[source]
    return result


@builtin(
    "MatrixDiagPart",
    inputs=["input: T"],
    outputs=["diagonal: T"],
    attrs=["T: type"],
    shape_fn=lambda c: c.set_output(0, _MAIN.packed_shape(c.input(0))),
    cost=output_cost,
)
def _main_part(x: Array) -> Array:
    return x.diagonal(0, -2, -1).copy()


def _replaced_shape(x: Shape, packed: Shape, band: _Band | None) -> Shape:
    if band:
        require_shape(packed, "diagonal", band.packed_shape(x))
    return x


@builtin(
    "MatrixSetDiag",
    inputs=["input: T", "diagonal: T"],
    outputs=["output: T"],
    attrs=["T: type"],
    shape_fn=lambda c: c.set_output(0, _replaced_shape(c.input(0), c.input(1), _MAIN)),
)
@builtin(
    "MatrixSetDiagV3",
    inputs=["input: T", "diagonal: T", "k: int32"],
    outputs=["output: T"],
    attrs=_BAND_ATTRS,
    shape_fn=lambda c: c.set_output(0, _replaced_shape(c.input(0), c.input(1), _known_band(c, 2))),
    host_memory=["k"],
)
def _replace(
    x: Array, packed: Array, k: Array | None = None, *, xp: ModuleType, align: str = "LEFT_LEFT"
) -> Array:
    band = _MAIN if k is None else _Band.of(ints(k, "k", 0, 1))
    _replaced_shape(Shape(x.shape), Shape(packed.shape), band)
    result, (source, target) = x.copy(), band.cells(xp, x.shape[-2:], align)
    result[target] = packed[source]
    return result
