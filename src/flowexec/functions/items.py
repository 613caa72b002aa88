"""Turn an item of `map` into the values of a function's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from flowexec.core.types.dtypes import is_float
from flowexec.functions.definition import Definition
from flowexec.graph.tensor import Tensor

_BOOLS = {"true": True, "false": False, "1": True, "0": False}


def bind_item(definition: Definition, item: Any) -> list[Any]:
    """Return a value for each input, given one item.

    A dict gives the inputs by name, except to a function from `Session.compile`, which takes it as
    one value.
    """
    if definition.name is not None and isinstance(item, Mapping):
        return list(map(_parsed, definition.bind((), item), definition.inputs.values()))
    return definition.bind(item if _holds_several(definition, item) else [item], {})


def _holds_several(definition: Definition, item: object) -> bool:
    """Return whether `item` is a sequence of arguments, rather than the first input's value."""
    if len(definition.inputs) == 1 or not isinstance(item, tuple | list):
        return False
    if isinstance(item, tuple) or not definition.inputs:
        return True
    # A list is the first input's value if that input is no scalar and the others all have defaults.
    (_, first), *others = definition.inputs.items()
    return first.shape.rank == 0 or any(name not in definition.defaults for name, _ in others)


def _parsed(value: Any, tensor: Tensor) -> Any:
    """Parse text, such as a cell of a CSV file, as the scalar that `tensor` takes.

    Any other value is returned as it is. So is text that does not parse, which the step then
    rejects.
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
