"""How an item of `map` gives a function its inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from flowexec.core.types.dtypes import is_float
from flowexec.functions.definition import Definition
from flowexec.graph.tensor import Tensor

_BOOLS = {"true": True, "false": False, "1": True, "0": False}


def bind_item(definition: Definition, item: Any) -> list[Any]:
    """Return a value for each input. To a function from `Session.compile`, a dict is one value."""
    if definition.name is not None and isinstance(item, Mapping):
        return list(map(_parsed, definition.bind((), item), definition.inputs.values()))
    return definition.bind(item if _holds_several(definition, item) else [item], {})


def _holds_several(definition: Definition, item: object) -> bool:
    if len(definition.inputs) == 1 or not isinstance(item, tuple | list):
        return False
    if isinstance(item, tuple) or not definition.inputs:
        return True
    # A list is the first input's own value if it could be, and the others have defaults.
    (_, first), *others = definition.inputs.items()
    return first.shape.rank == 0 or any(name not in definition.defaults for name, _ in others)


def _parsed(value: Any, tensor: Tensor) -> Any:
    """Read a cell of a CSV file, which is text, as the scalar that its input takes.

    Text that is no such scalar stays as it is, and is refused as a feed.
    """
    if isinstance(value, str) and tensor.shape.rank == 0:
        with contextlib.suppress(ValueError):
            if tensor.dtype.kind in "iu":
                return int(value)
            if is_float(tensor.dtype):
                return float(value)
            if tensor.dtype.kind == "b":
                return _BOOLS.get(value.strip().lower(), value)
    return value
