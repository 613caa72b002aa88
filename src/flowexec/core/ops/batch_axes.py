"""Check that declared shapes allow calls to be batched, and find the axes that are padded."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.patterns import ShapePattern
from flowexec.core.ops.policies import Batch
from flowexec.core.types.arrays import convert
from flowexec.core.types.dims import Dim, Symbolic, is_polynomial
from flowexec.core.types.dtypes import DType
from flowexec.core.types.shapes import Shape

_SCALAR = ShapePattern(())


class Declared(NamedTuple):
    """An input or an output, with its dtype and shape pattern where those are known."""

    label: str
    dtype: DType | None
    pattern: ShapePattern | None

    def padded_axes(self, names: Container[str]) -> dict[int, str]:
        """Map each axis whose size is one of `names` to that name."""
        return {
            axis: dim.name
            for axis, dim in self.dims().items()
            if isinstance(dim, Symbolic) and dim.name is not None and dim.name in names
        }

    def dims(self) -> dict[int, Dim]:
        """Map each axis to its declared size. The axes after an ellipsis have negative numbers."""
        if self.pattern is None:
            return {}
        head, tail = self.pattern.head, self.pattern.tail
        return dict(enumerate(head)) | dict(enumerate(tail, -len(tail)))

    def __str__(self) -> str:
        return self.label if self.pattern is None else f"{self.label} of shape {self.pattern}"


def check_batchable(
    batch: Batch,
    inputs: Sequence[Declared],
    outputs: Sequence[Declared],
    row_aliases: Collection[Dim] = (),
) -> None:
    """Raise an error unless the shapes let each caller get exactly its own rows back from a batch.

    `row_aliases` are further sizes that are known to stand for the number of rows.
    """
    joined = [x for x in inputs if x.pattern != _SCALAR]
    if not joined:
        raise InvalidArgumentError("batching needs an input that has rows to join")
    rows = next((x.dims()[0] for x in joined if x.dims().get(0) is not None), None)
    row_names = rows.names if isinstance(rows, Symbolic) else set()
    for x in [*joined, *outputs]:
        dims = x.dims()
        first = dims.pop(0, None)
        is_free = isinstance(first, Symbolic) and first.name and rows in (first, None)
        # A size such as `min(rows, 64)` may equal the number of rows, so each batch checks it.
        may_fit = is_free or first in row_aliases or not is_polynomial(first)
        if x.pattern == _SCALAR or not may_fit:
            raise InvalidArgumentError(
                f"batching joins calls along the first axis, so {x} must have"
                + (f" {rows} rows" if row_names and first != rows else " any number of rows")
            )
        if polynomials_among(dims.values()).names & row_names:
            raise InvalidArgumentError(f"{x} would change with the calls that share its batch")
    for name, value in (batch.pad or {}).items():
        _check_padding(name, value, joined, outputs)


def polynomials_among(dims: Iterable[Dim]) -> Shape:
    """Return those of `dims` that are polynomials.

    A polynomial is sure to change when its names do, whereas a size such as `min(n, 8)` may not.
    """
    return Shape([dim for dim in dims if is_polynomial(dim)])


def _check_padding(
    name: str, value: object, inputs: Sequence[Declared], outputs: Sequence[Declared]
) -> None:
    """Raise an error unless the inputs can be padded along `name` and the outputs trimmed."""
    padded = [x for x in inputs if x.padded_axes([name])]
    if not padded or any(0 in x.padded_axes([name]) for x in padded):
        raise InvalidArgumentError(
            f"cannot pad {name!r}: it must name an axis of an input, other than the first;"
            f" there are {', '.join(map(str, inputs))}"
        )
    for x in padded:
        try:
            if x.dtype is not None:
                convert(value, x.dtype, ())
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"cannot pad {x} with {value!r}: {error}") from None
    for x in [*inputs, *outputs]:
        dims = [dim for axis, dim in x.dims().items() if axis]
        dims = list(polynomials_among(dims)) if x in inputs else dims
        if any(isinstance(dim, Symbolic) and name in dim.names and not dim.name for dim in dims):
            raise InvalidArgumentError(f"cannot pad {name!r}: it is only part of an axis of {x}")
    for x in outputs:
        if x.pattern is None or any(dim is None for axis, dim in x.dims().items() if axis):
            raise InvalidArgumentError(
                f"cannot pad {name!r} without knowing where to trim {x}; name its dimensions"
            )
