"""Lower TensorLists. A compiled list is one array, whose items all have the same shape.

The NumPy kernels treat a list as immutable, but a compiled list is written in place. That is safe
only while nothing uses a list after a newer version has been made, so such a use is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.backends.statements import Assign, Block, StatementTape, While
from flowexec.compiler.ir import Value
from flowexec.core.ops.lowering import AbstractArray, Int, Unsupported
from flowexec.core.ops.lowering.arrays import Buffer
from flowexec.core.ops.lowering.integers import (
    all_of,
    at_most,
    equal,
    is_fixed,
    less,
    maximum,
    variable,
)
from flowexec.core.types.dtypes import DType

if TYPE_CHECKING:
    from flowexec.backends.lowering import Scope

_Attrs = Mapping[str, Any]


@dataclass(eq=False)
class _Storage:
    """The memory that all the versions of a list share.

    The shape of `items` may be known only from the first write. Their allocation is then added to
    `start`, the block that runs where the list was made.
    """

    dtype: DType
    length: Int  # the initial length
    declared: Sequence[Int] | None  # the shape of an item, with -1 for an open size
    items: AbstractArray | None = None
    start: Block = field(default_factory=list)
    is_shared: bool = False  # The items belong to a tensor, so they are never written.
    grows: bool = False
    # If the items' shape was left open, this flag in memory says whether one has been written.
    has_item: AbstractArray | None = None
    version: object = None  # the only version that may still be used


@dataclass(frozen=True, eq=False)
class AbstractList:
    """One version of a lowered TensorList."""

    storage: _Storage
    length: Int
    version: object = None
    is_read_only: bool = False  # A subprogram may not write to a list that it does not carry.

    @property
    def grows(self) -> bool:
        return self.storage.grows

    def as_read_only(self) -> AbstractList:
        """Return a read-only list for a subprogram. It may be an old version if no item is read."""
        return replace(self, is_read_only=True)

    def receive(self, given: object) -> None:
        """Make this loop-carried list the successor of `given`, which may no longer be used."""
        if not isinstance(given, AbstractList) or given.storage is not self.storage:
            raise Unsupported
        given.written()
        self.storage.version = self.version

    def written(self) -> AbstractList:
        """Return the next version of the list, for a write. This version may no longer be used."""
        if self._checked().is_read_only:
            raise Unsupported
        self.storage.version = object()
        return replace(self, version=self.storage.version)

    def _checked(self) -> AbstractList:
        """Return this list, or raise `Unsupported` if a newer version exists."""
        if self.version != self.storage.version:
            raise Unsupported
        return self

    def items(self, tape: StatementTape, expected: Sequence[Int] | None) -> AbstractArray:
        """Return all the items as one array, and require that each has the `expected` shape."""
        storage = self._checked().storage
        if storage.items is None:
            raise Unsupported
        _require_fit(tape, shape := storage.items.shape[1:], expected)
        if storage.has_item is not None:
            # Until an item is written, the NumPy kernel knows only the declared shapes.
            _require_fit(tape, shape, storage.declared)
            is_known = _leave_no_size_open(storage.declared, expected)
            tape.require(maximum(is_known, tape.load(storage.has_item).item()))
        return storage.items.narrow(0, 0, self.length)


def _list(scope: Scope, value: Value) -> AbstractList:
    if not isinstance(found := scope.get(value), AbstractList):
        raise Unsupported
    return found


def _integer(scope: Scope, value: Value) -> Int:
    [number] = scope.integers(value).ravel().tolist()
    return number  # type: ignore[no-any-return]


def _declared(scope: Scope, shape: Value) -> list[Int] | None:
    """Return the sizes in an `element_shape` input, or None if it leaves the rank open."""
    sizes = scope.integers(shape)
    if sizes.ndim > 1:
        raise Unsupported
    return list(sizes.tolist()) if sizes.ndim else None


def _require_fit(tape: StatementTape, shape: Sequence[Int], declared: Sequence[Int] | None) -> None:
    """Require that `shape` matches `declared`, in which a negative size matches any."""
    for size, wanted in zip(shape, declared, strict=True) if declared is not None else ():
        tape.require(maximum(less(wanted, 0), equal(wanted, size)))


def _leave_no_size_open(*shapes: Sequence[Int] | None) -> Int:
    """Return the flag that says whether each axis has a size in one of the declared shapes."""
    if not (ranked := [shape for shape in shapes if shape is not None]):
        return 0
    return all_of(at_most(0, reduce(maximum, sizes)) for sizes in zip(*ranked, strict=True))


def _allocate(tape: StatementTape, storage: _Storage, shape: Sequence[Int]) -> AbstractArray:
    """Allocate the items of a list, as zeros, at the place where the list was made."""
    if not is_fixed(*shape):
        raise Unsupported
    with tape.writing(storage.start):
        if storage.grows:
            buffer = Buffer(variable(0, is_fixed=False), 0)
            storage.items = AbstractArray.dense(buffer, storage.dtype, [0, *shape])
            tape.reserve(buffer, 0)
        else:
            storage.items = tape.empty([storage.length, *shape], storage.dtype)
            tape.copy(storage.items, tape.constant(np.zeros((), storage.dtype)))
    return storage.items


def _new(scope: Scope, attrs: _Attrs, shape: Value, length: Int, grows: bool) -> AbstractList:
    tape, declared = scope.tape, _declared(scope, shape)
    tape.require_sizes([length])
    storage = _Storage(attrs["element_dtype"], length, declared, grows=grows)
    tape.add(storage.start)
    if declared is not None and all(at_most(0, size) == 1 for size in declared):
        _allocate(tape, storage, declared)
    else:
        storage.has_item = tape.copied(tape.constant(np.array(False)))
    return AbstractList(storage, length)


def _write(tape: StatementTape, items: AbstractList, index: Int, item: AbstractArray) -> None:
    storage = items.storage
    if storage.is_shared or item.dtype != storage.dtype:
        raise Unsupported
    _require_fit(tape, item.shape, storage.declared)
    whole = storage.items or _allocate(tape, storage, item.shape)
    tape.merge(whole.shape[1:], item.shape)
    tape.require(at_most(0, index), less(index, items.length))
    if storage.grows:
        tape.reserve(whole.buffer, items.length * item.size * item.itemsize)
    tape.copy(whole.pick(0, index), item)
    if storage.has_item is not None:
        tape.store(np.array(1), storage.has_item)


def _read(scope: Scope, attrs: _Attrs, handle: Value, shape: Value) -> AbstractArray:
    items = _list(scope, handle).items(scope.tape, _declared(scope, shape))
    if items.dtype != attrs["element_dtype"]:
        raise Unsupported
    return items


def _snapshot(scope: Scope, handle: Value, x: AbstractArray) -> AbstractArray:
    """Return `x`, a view of a list's items, in memory that no later write to the list can reach."""
    return x if _list(scope, handle).storage.is_shared else scope.tape.copied(x)


def _reserve(scope: Scope, attrs: _Attrs, shape: Value, length: Value) -> AbstractList:
    return _new(scope, attrs, shape, _integer(scope, length), grows=False)


def _empty(scope: Scope, attrs: _Attrs, shape: Value, most: Value) -> AbstractList:
    return _new(scope, attrs, shape, 0, grows=True)


def _from_tensor(scope: Scope, attrs: _Attrs, tensor: Value, shape: Value) -> AbstractList:
    x = scope.array(tensor)
    return AbstractList(_Storage(x.dtype, x.shape[0], None, x, is_shared=True), x.shape[0])


def _set_item(
    scope: Scope, attrs: _Attrs, handle: Value, index: Value, item: Value
) -> AbstractList:
    if attrs["resize_if_index_out_of_bounds"]:
        raise Unsupported
    items = _list(scope, handle).written()
    _write(scope.tape, items, _integer(scope, index), scope.array(item))
    return items


def _push_back(scope: Scope, attrs: _Attrs, handle: Value, item: Value) -> AbstractList:
    if not (before := _list(scope, handle)).grows:
        raise Unsupported
    items = replace(before.written(), length=before.length + 1)
    _write(scope.tape, items, before.length, scope.array(item))
    return items


def _scatter(
    scope: Scope, attrs: _Attrs, handle: Value, rows: Value, places: Value
) -> AbstractList:
    items = _list(scope, handle).written()
    _write_rows(scope.tape, items, scope.array(rows), scope.array(places))
    return items


def _scatter_anew(
    scope: Scope, attrs: _Attrs, rows: Value, places: Value, shape: Value, length: Value
) -> AbstractList:
    """Scatter rows into a new list.

    The NumPy kernel extends the list to the highest index. Here the length is chosen before the
    indices are read, so the call requires that both ways agree.
    """
    x, given = scope.array(rows), _integer(scope, length)
    items = _new(scope, attrs, shape, maximum(given, x.shape[0]), grows=False)
    end = _write_rows(scope.tape, items, x, scope.array(places))
    scope.tape.require(equal(maximum(given, end), items.length))
    return items


def _write_rows(
    tape: StatementTape, items: AbstractList, x: AbstractArray, indices: AbstractArray
) -> Int:
    """Write each row of `x` at its index, and return one more than the highest index."""
    [count] = tape.merge(indices.shape, x.shape[:1])
    row, end = variable(0, is_fixed=False), variable(0, is_fixed=False)
    tape.add(Assign([row, end], [0, 0]))
    with tape.writing([]) as iteration:
        _write(tape, items, index := tape.load(indices.pick(0, row)).item(), x.pick(0, row))
        tape.add(Assign([row, end], [row + 1, maximum(end, index + 1)]))
    tape.add(While([], less(row, count), iteration))
    assert items.storage.items is not None
    # The NumPy kernel takes the shape of the rows even if there are none.
    tape.merge(items.storage.items.shape[1:], x.shape[1:])
    return end


def _length(scope: Scope, attrs: _Attrs, handle: Value) -> Any:
    return np.array(_list(scope, handle).length, object)


def _get_item(scope: Scope, attrs: _Attrs, handle: Value, index: Value, shape: Value) -> Any:
    items, position = _read(scope, attrs, handle, shape), _integer(scope, index)
    scope.tape.require(at_most(0, position), less(position, items.shape[0]))
    return _snapshot(scope, handle, items.pick(0, position))


def _stack(scope: Scope, attrs: _Attrs, handle: Value, shape: Value) -> AbstractArray:
    items = _read(scope, attrs, handle, shape)
    if attrs["num_elements"] >= 0:
        scope.tape.require(equal(items.shape[0], attrs["num_elements"]))
    return _snapshot(scope, handle, items)


def _gather(scope: Scope, attrs: _Attrs, handle: Value, indices: Value, shape: Value) -> Any:
    if (places := scope.array(indices)).ndim != 1:
        raise Unsupported
    return scope.tape.gather(_read(scope, attrs, handle, shape), places, 0)


RULES: dict[str, Callable[..., Any]] = {
    "TensorListReserve": _reserve,
    "EmptyTensorList": _empty,
    "TensorListFromTensor": _from_tensor,
    "TensorListSetItem": _set_item,
    "TensorListPushBack": _push_back,
    "TensorListScatterIntoExistingList": _scatter,
    "TensorListScatterV2": _scatter_anew,
    "TensorListLength": _length,
    "TensorListGetItem": _get_item,
    "TensorListStack": _stack,
    "TensorListGather": _gather,
}
