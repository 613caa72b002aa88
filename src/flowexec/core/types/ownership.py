"""Make arrays read-only or copy them, so that one owner's writes cannot reach another's data.

A *read-only* array may still change through another view of its memory. A *frozen* array cannot,
because no writable view of its memory exists.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowexec.core.types.dtypes import Array, DType

IMMUTABLE_TYPES = frozenset({str, bytes, int, float, complex, bool, type(None)})


def read_only(array: Array) -> Array:
    """Return a read-only view of `array`. The flags of `array` itself are not changed."""
    view = array.view()
    view.setflags(False)  # type: ignore[call-arg]  # A keyword doubles the cost.
    return view


class _Frozen(np.ndarray[Any, Any]):
    """An array that owns frozen memory. Its type is the proof that no writable view exists.

    The flags of a user's array cannot prove that, since a writable view may have been made before
    they were set. Nor can a base of type `bytes`, since an unpickled array writes to such a base.
    """


def frozen_owner(array: Array) -> Array | None:
    """Return the owner of an array's memory if nothing can write to it, and otherwise None."""
    owner: object = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    return owner if type(owner) is _Frozen else None


def frozen(array: Array) -> Array:
    """Return a frozen, contiguous array with the same elements. It copies only if necessary."""
    if frozen_owner(array) is not None and array.flags.c_contiguous and array.flags.aligned:
        return array.view()
    own = _Frozen(array.shape, array.dtype)
    own[...] = array
    own.setflags(write=False)
    # NumPy lets the owner of a buffer be made writable again, but not a view of it.
    return own.view(np.ndarray)


@contextlib.contextmanager
def filled_then_frozen(shape: Sequence[int], dtype: DType) -> Iterator[tuple[Array, Array]]:
    """Yield a writable array and a frozen view of it, so that the view is filled without a copy.

    The caller must keep no writable view after the block.
    """
    own = _Frozen(shape, dtype)
    writable = own.view(np.ndarray)
    own.setflags(write=False)
    yield writable, own.view(np.ndarray)
    writable.setflags(write=False)


def frozen_view(content: bytes | Array, dtype: DType) -> Array:
    """Return a frozen vector over `content` without a copy. Only flowexec may hold `content`."""
    return _Frozen(len(content) // dtype.itemsize, dtype, content).view(np.ndarray)


def _references_to_base(array: Array) -> int:
    return sys.getrefcount(array.base)


_ONLY_THE_VIEW = _references_to_base(np.empty(1).view())


def copy_retained_outputs(outputs: list[Array], inputs: Sequence[Array]) -> None:
    """Copy each of a kernel's read-only `outputs` whose memory the kernel could still write to.

    The copies replace the originals in the list. Reference counts show whether the kernel has kept
    an array, so the caller must first drop its own references to the arrays that the kernel
    returned.
    """
    for index, array in enumerate(outputs):
        if type(array) is not np.ndarray:
            continue
        is_alone = _references_to_base(array) == _ONLY_THE_VIEW
        owner: Any = array.base
        if is_alone and type(owner) is np.ndarray and owner.base is None:
            continue
        if _is_writable(owner) and not any(array is x for x in inputs):
            outputs[index] = read_only(array.copy("K"))
        del owner  # The next output may have the same base, and this reference would be counted.


def _is_writable(owner: Any) -> bool:
    """Return whether the base of an array, or anything that the base is a view of, is writable."""
    while owner is not None:
        if isinstance(owner, np.ndarray):
            if owner.flags.writeable:
                return True
        elif isinstance(owner, bytearray) or (isinstance(owner, memoryview) and not owner.readonly):
            return True
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return False


def holds_only_immutables(array: Array) -> bool:
    """Return whether all the elements are numbers, text or None, which are immutable."""
    return not array.dtype.hasobject or IMMUTABLE_TYPES.issuperset(map(type, array.flat))


def deep_copy(array: Array, data_only: bool = False) -> Array:
    """Return an array with deep copies of the objects, sharing any that cannot be copied.

    With `data_only`, only arrays and Python's own containers are copied. If there is nothing to
    copy, the result is `array` itself.
    """
    if holds_only_immutables(array):
        return array
    items = array.ravel().tolist()
    # The leaves are copied first. A leaf that cannot be copied, such as a connection, is then
    # shared, and does not keep its container from being copied.
    memo: dict[int, Any] = {}
    for leaf in _leaves(items, data_only):
        is_shared = data_only and not isinstance(leaf, np.ndarray | bytearray)
        memo[id(leaf)] = leaf if is_shared else _copy_or_share(leaf, memo)
    copies = [_copy_or_share(item, memo) for item in items]
    if all(a is b for a, b in zip(items, copies, strict=True)):
        return array
    return read_only(np.fromiter(copies, object, len(copies)).reshape(array.shape))


def _leaves(items: list[Any], data_only: bool) -> Iterator[Any]:
    """Yield the objects among `items`, and in their containers, that are not containers."""
    pending, seen = items.copy(), set()
    while pending:
        if type(item := pending.pop()) in IMMUTABLE_TYPES or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += item
        elif type(item) is np.ndarray and item.dtype == object:
            pending += item.flat
        elif data_only or hasattr(type(item), "__deepcopy__") or _is_resource(item):
            yield item
        elif dataclasses.is_dataclass(type(item)):
            pending += [getattr(item, field.name, None) for field in dataclasses.fields(item)]
        elif isinstance(item, types.SimpleNamespace):
            pending += vars(item).values()
        else:
            yield item


def _is_resource(item: object) -> bool:
    """Return whether `item` must be shared rather than copied.

    A bare `object()` has nothing but its identity, and the copy of an object with a finalizer would
    free the same resource twice.
    """
    return type(item) is object or hasattr(type(item), "__del__")


def _copy_or_share(item: Any, memo: dict[int, Any]) -> Any:
    if id(item) in memo or _is_resource(item):
        return memo.get(id(item), item)
    if hasattr(type(item), "iloc"):  # The deep copies of pandas share the objects in their cells.
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(item))
    size = len(memo)
    try:
        return copy.deepcopy(item, memo)
    except Exception:
        while len(memo) > size:  # These copies may be unfinished.
            memo.popitem()
        return item
