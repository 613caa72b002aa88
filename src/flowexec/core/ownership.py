"""The copies that keep one owner's writes from reaching another's data."""

from __future__ import annotations

import copy
import dataclasses
import sys
import types
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flowexec.core.dtypes import Array, DType

_ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})


def read_only(array: Array) -> Array:
    """A view that cannot be written through. The flags of `array` itself are left alone."""
    view = array.view()
    view.setflags(False)  # type: ignore[call-arg]  # A keyword doubles the cost.
    return view


class _Frozen(np.ndarray[Any, Any]):
    """The owner of memory to which no writable view exists.

    Flags cannot prove that of a user's array, since a view may be older than they are. Nor can a
    base of `bytes`: an unpickled array writes to one.
    """


def frozen(array: Array) -> Array:
    """Return a dense array of the same elements that nothing can write to, copied unless it is."""
    owner: object = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    if type(owner) is _Frozen and array.flags.c_contiguous and array.flags.aligned:
        return array.view()
    own = _Frozen(array.shape, array.dtype)
    own[...] = array
    own.setflags(write=False)
    # NumPy lets the owner of a buffer be made writable again, but not a view of it.
    return own.view(np.ndarray)


def frozen_view(content: bytes, dtype: DType) -> Array:
    """Return a frozen vector over bytes that flowexec has read itself, and copy nothing."""
    return _Frozen(len(content) // dtype.itemsize, dtype, content).view(np.ndarray)


def _references_to_base(array: Array) -> int:
    return sys.getrefcount(array.base)


_ONLY_THE_VIEW = _references_to_base(np.empty(1).view())


def snapshot_kept(outputs: list[Array], inputs: Sequence[Array]) -> None:
    """Replace each of a kernel's read-only outputs that it could still write to with a copy.

    The caller must have dropped the arrays that the kernel gave, or they count as kept.
    """
    for index, array in enumerate(outputs):
        if type(array) is not np.ndarray or (inputs and array is inputs[0]):
            continue
        is_alone = _references_to_base(array) == _ONLY_THE_VIEW
        owner: Any = array.base
        if is_alone and type(owner) is np.ndarray and owner.base is None:
            continue
        while isinstance(owner, np.ndarray) and not owner.flags.writeable:
            owner = owner.base
        if isinstance(owner, np.ndarray) and not any(array is x for x in inputs):
            outputs[index] = read_only(array.copy("K"))
        del owner  # The next output may have the same one.


def holds_only_atoms(array: Array) -> bool:
    """Whether its elements are numbers, text or None, which no one can edit."""
    return not array.dtype.hasobject or _ATOMS.issuperset(map(type, array.flat))


def deep_copy(array: Array) -> Array:
    """Return an array whose objects are copies, apart from those that cannot be copied.

    If it has nothing that could be edited, it is `array` itself.
    """
    if holds_only_atoms(array):
        return array
    items = array.ravel().tolist()
    shared: dict[int, Any] = {}
    try:
        _find_shared(items, shared, set())
        copies = copy.deepcopy(items, shared)
    except Exception:  # A container cannot be copied for a reason of its own.
        copies = list(map(_copy_or_share, items))
    if all(a is b for a, b in zip(items, copies, strict=True)):
        return array
    return read_only(np.fromiter(copies, object, len(copies)).reshape(array.shape))


def _find_shared(items: Iterable[Any], memo: dict[int, Any], seen: set[int]) -> None:
    """Fill a memo for `copy.deepcopy`, so that a container is copied around a connection."""
    for item in items:
        if type(item) in _ATOMS or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            _find_shared([*item, *item.values()], memo, seen)
        elif isinstance(item, list | tuple | set | frozenset | deque):
            _find_shared(item, memo, seen)
        elif type(item) is np.ndarray and item.dtype == object:
            _find_shared(item.flat, memo, seen)
        elif _is_record(item):
            _find_shared(vars(item).values(), memo, seen)
        else:
            memo[id(item)] = _copy_or_share(item)


def _is_record(item: object) -> bool:
    is_plain = isinstance(item, types.SimpleNamespace) or dataclasses.is_dataclass(type(item))
    has_own_rule = hasattr(item, "__deepcopy__") or hasattr(item, "__del__")
    return is_plain and hasattr(item, "__dict__") and not has_own_rule


def _copy_or_share(item: Any) -> Any:
    # A bare object is only its identity, and one with a finalizer would free its resource twice.
    if type(item) is object or hasattr(type(item), "__del__"):
        return item
    try:
        return copy.deepcopy(item)
    except Exception:
        return item


def copy_plain_data(item: Any) -> Any:
    """Copy arrays, lists, tuples and dicts at any depth, and share all other objects."""
    kind = type(item)
    if kind is np.ndarray:
        if holds_only_atoms(item):
            return item.copy()
        return np.fromiter(map(copy_plain_data, item.flat), object, item.size).reshape(item.shape)
    if kind is dict:
        return {key: copy_plain_data(value) for key, value in item.items()}
    return kind(map(copy_plain_data, item)) if kind in (list, tuple) else item
