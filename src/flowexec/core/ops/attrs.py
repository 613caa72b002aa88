"""This module defines the attrs of ops, and converts the values that callers give for them."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, NotFoundError, suggestion
from flowexec.core.types import dtypes
from flowexec.core.types.array_likes import as_array
from flowexec.core.types.arrays import constant_array
from flowexec.core.types.dims import as_int
from flowexec.core.types.shapes import Shape, as_shape

REQUIRED: Any = object()

# These are the kinds that a spec string can name. One more kind, "any", is given to an untyped
# parameter of an `@fx.op` function.
KINDS = frozenset({"string", "int", "float", "bool", "type", "shape", "tensor", "func"})


class Function:
    """The value of an attr of kind "func". Its only subclass is the graph layer's `Subgraph`."""


@dataclass(frozen=True)
class AttrDef:
    """The definition of one attr of an op.

    `allowed` limits a string or a dtype to a set of names. `minimum` is a lower bound on an int, or
    on the length of a list.
    """

    name: str
    kind: str
    is_list: bool = False
    allowed: frozenset[str] | None = None
    minimum: int | None = None
    default: Any = field(default=REQUIRED, compare=False)

    def accept(self, value: Any) -> Any:
        """Return `value` in the form that nodes store, or raise an error that names this attr."""
        try:
            return self._accept_list(value) if self.is_list else self._accept_single(value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"attr {self.name!r}: {error}") from None

    def _accept_list(self, value: Any) -> list[Any]:
        # A tensor has an `ndim` too, but it has no values, so `as_array` rejects it.
        is_array = hasattr(type(value), "ndim") and as_array(value).ndim > 0
        if not isinstance(value, list | tuple | range) and not is_array:
            raise InvalidArgumentError(f"expected a list({self.kind}), got {reprlib.repr(value)}")
        items = [self._accept_item(item) for item in value]
        if self.minimum is not None and len(items) < self.minimum:
            raise InvalidArgumentError(f"expected at least {self.minimum} items, got {len(items)}")
        return items

    def _accept_single(self, value: Any) -> Any:
        item = self._accept_item(value)
        if self.minimum is not None and item < self.minimum:
            raise InvalidArgumentError(f"must be at least {self.minimum}, not {item}")
        return item

    def _accept_item(self, value: Any) -> Any:
        item = _coerce(self.kind, value)
        if self.allowed is not None:
            if isinstance(item, bytes):
                item = item.decode(errors="replace")
            name = dtypes.name_of(item) if self.kind == "type" else item
            if name not in self.allowed:
                raise InvalidArgumentError(f"{name} is not one of {dtypes.listing(self.allowed)}")
        return item


def _coerce(kind: str, value: Any) -> Any:
    match kind:
        case "type":
            return dtypes.as_dtype(value)
        case "tensor":
            return constant_array(value)
        case "shape":
            return as_shape(value)
        case "int" if (whole := as_int(value)) is not None:
            return whole
        case "float" if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return float(value)
        case "bool" if isinstance(value, bool | np.bool_):
            return bool(value)
        case "string" if isinstance(value, str | bytes):
            return value
        case "func" if isinstance(value, Function):
            return value
        case "any":
            return value
    raise InvalidArgumentError(f"expected {kind}, got {reprlib.repr(value)}")


def get_attr(attrs: Mapping[str, Any], name: str) -> Any:
    """Return a node's attr. A list is copied, so that the caller cannot change the node's list."""
    if name not in attrs:
        raise NotFoundError(f"there is no attr {name!r}{suggestion(name, attrs)}")
    value = attrs[name]
    return value.copy() if type(value) is list else value


_COMPARED_BY_VALUE = np.dtype, Shape, str, bytes, int


def fingerprint(value: Any) -> object:
    """Return a hashable key that two attr values or constants share only if they are identical.

    Values of the common types are compared by their contents, and any other object by its identity.
    """
    if isinstance(value, _COMPARED_BY_VALUE):
        return type(value), value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):  # `==` would not tell 0.0 from -0.0.
        return type(value), value.hex()
    if isinstance(value, list | tuple):
        return type(value), *map(fingerprint, value)
    return id(value)
