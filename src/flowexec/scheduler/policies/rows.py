"""Join the inputs of several calls along the first axis, and cut the results apart again."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.batch_axes import Declared
from flowexec.core.ops.policies import Batch
from flowexec.core.system.memo import Memo
from flowexec.core.types.arrays import convert
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import IMMUTABLE_TYPES, deep_copy, frozen, holds_only_immutables
from flowexec.devices import device_of
from flowexec.devices.arrays import call_with_xp, concatenate, on_device, sealed
from flowexec.scheduler.hosting.contract import contract_violation
from flowexec.scheduler.policies.keys import is_compared_by_content


class Extent(NamedTuple):
    """The facts about one call's input shapes that batching needs."""

    rows: int
    lengths: dict[str, int]  # This has the length of each padded dimension, by name.
    kind: Hashable  # Calls can be joined only if their kinds are equal.
    whole: list[int]  # These inputs have no rows, so they must be equal in calls that are joined.
    # For each padded input, this has a row's number of elements along the other axes, and the names
    # of the padded dimensions.
    padded: list[tuple[int, list[str]]]

    def row_size(self, lengths: Mapping[str, int]) -> int:
        """Return the number of elements in a row padded to `lengths`, or 1 with no padding."""
        sizes = [math.prod([lengths[x] for x in names], start=rest) for rest, names in self.padded]
        return sum(sizes) or 1


class RowLayout:
    """A description of how a node's inputs and outputs divide into rows.

    The first inputs are those that `inputs` declares. Any later ones were captured by a subgraph,
    and are passed whole, as scalars are. Those whose indexes are not in `varying` are constants,
    such as a model's weights.
    """

    def __init__(
        self,
        batch: Batch,
        inputs: Sequence[Declared],
        outputs: Sequence[Declared],
        varying: Sequence[int] = (),
    ) -> None:
        self._fillers = batch.pad or {}
        self._given = [*range(len(inputs)), *varying]
        self._inputs, self.outputs = inputs, outputs
        self._padded = [x.padded_axes(self._fillers) for x in inputs]
        self._trimmed = [x.padded_axes(self._fillers) for x in outputs]
        self._extents: Memo[Extent] = Memo()

    def extent(self, inputs: Sequence[Array]) -> Extent:
        shapes = tuple([array.shape for array in inputs[: len(self._inputs)]])
        return self._extents.get(shapes) or self._extents.keep(shapes, self._measure(shapes))

    def _measure(self, shapes: Sequence[tuple[int, ...]]) -> Extent:
        counts = {shape[0] for shape in shapes if shape}
        if len(counts) != 1:
            raise InvalidArgumentError(
                "batching needs inputs with one number of rows, but they have shapes"
                f" {', '.join(str(list(shape)) for shape in shapes)}"
            )
        lengths, kind, padded = {}, [], []
        for shape, axes in zip(shapes, self._padded, strict=True):
            sizes: list[int | None] = [*shape]
            for axis, name in axes.items():
                if axis % len(shape) == 0:
                    raise InvalidArgumentError(f"cannot pad {name!r}, which is the first axis")
                lengths[name], sizes[axis] = shape[axis], None
            kind.append(tuple(sizes[1:]) if shape else None)
            if axes:
                padded.append((math.prod(x for x in sizes[1:] if x is not None), [*axes.values()]))
        whole = [index for index, shape in enumerate(shapes) if not shape]
        return Extent(counts.pop(), lengths, tuple(kind), whole, padded)

    def part(self, inputs: Sequence[Array], start: int, stop: int) -> list[Array]:
        """Return the inputs of a call for just the rows from `start` to `stop`."""
        count = len(self._inputs)
        return [*(x[start:stop] if x.ndim else x for x in inputs[:count]), *inputs[count:]]

    def with_rows(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Return the declared inputs, which are the only ones that may have rows."""
        return inputs[: len(self._inputs)]

    def join(self, calls: Sequence[list[Array]]) -> list[Array]:
        """Return the inputs of one call that serves all of `calls`.

        They are copies, since the joined call may outlive any of its callers.
        """
        joined = calls[0].copy()
        for index in self._given:
            first = joined[index]
            if index < len(self._padded) and first.ndim:
                column, axes = [inputs[index] for inputs in calls], self._padded[index]
                array = (
                    call_with_xp(first, self._pad_and_join, column, axes)
                    if axes
                    else concatenate(column)
                )
            elif is_compared_by_content(first):
                array = frozen(first)
            else:  # Each caller gave this very array, so it stays as it is while any of them waits.
                continue
            joined[index] = sealed(deep_copy(array, data_only=True) if len(calls) > 1 else array)
        return joined

    def _pad_and_join(self, xp: ModuleType, column: list[Array], axes: dict[int, str]) -> Array:
        shape = [max(sizes) for sizes in zip(*(x.shape for x in column), strict=True)]
        joined: Array = xp.empty([sum(map(len, column)), *shape[1:]], column[0].dtype)
        fillers = [convert(self._fillers[name], joined.dtype, ()) for name in axes.values()]
        fillers = [on_device(device_of(joined), filler) for filler in fillers]
        joined[...], start = fillers[0], 0
        for array in column:
            rows = joined[start : (start := start + len(array))]
            for axis, filler in zip(list(axes)[1:], fillers[1:], strict=True):
                xp.moveaxis(rows, axis, 0)[array.shape[axis] :] = filler
            rows[tuple(map(slice, array.shape))] = array
        return joined

    def cut(self, outputs: Sequence[Array], extents: Sequence[Extent]) -> list[list[Array]]:
        """Return each joined call's outputs, as read-only views without the padding."""
        total = sum([extent.rows for extent in extents])
        results: list[list[Array]] = [[] for _ in extents]
        for output, declared, axes in zip(outputs, self.outputs, self._trimmed, strict=True):
            check_row_count(output, declared, total)
            output, start, given = sealed(output), 0, set[int]()
            for result, extent in zip(results, extents, strict=True):
                rows = output[start : (start := start + extent.rows)]
                if len(extents) > 1 and not holds_only_immutables(rows):
                    rows = _unshared(rows, given)
                result.append(_trim(rows, axes, extent) if axes else rows)
        return results


def check_row_count(output: Array, declared: Declared, rows: int) -> None:
    if output.shape[:1] != (rows,):
        raise contract_violation(
            f"the call must give a row for each of the {rows} that it is given, but"
            f" {declared.label} has shape {list(output.shape)}"
        )


def _unshared(rows: Array, given: set[int]) -> Array:
    """Return a caller's rows, copied if they hold an object that another caller has been given.

    `given` has the ids of the objects that were handed out so far, and is updated.
    """
    own = {id(item) for item in rows.flat if type(item) not in IMMUTABLE_TYPES}
    is_shared = not given.isdisjoint(own)
    given |= own
    return deep_copy(rows) if is_shared else rows


def _trim(rows: Array, axes: dict[int, str], extent: Extent) -> Array:
    window = [slice(None)] * rows.ndim
    for axis, name in axes.items():
        window[axis] = slice(extent.lengths[name])
    return rows[tuple(window)]


def rejoin(parts: Sequence[list[Array]]) -> list[Array]:
    """Return the outputs of a request whose rows were computed by several calls."""
    columns = list(zip(*parts, strict=True))
    for column in columns:
        if len(shapes := {array.shape[1:] for array in column}) > 1:
            raise contract_violation(
                f"the calls for one request gave rows of the shapes {sorted(shapes)}"
            )
    return [sealed(concatenate(column)) for column in columns]
