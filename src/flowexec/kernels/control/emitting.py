"""Define Emit, which sends values to the consumer of a stream and passes them on.

The kernel here only passes them on, so a call that is not streamed pays nothing for it. A streamed
step has a plan of its own, in which `session/emissions.py` supplies a kernel that waits.
"""

from __future__ import annotations

import collections
import json
import reprlib
from collections.abc import Mapping
from typing import Any, overload

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.lowering import Lowering
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.dtypes import Array, as_dtype
from flowexec.core.types.shapes import Shape
from flowexec.core.types.structure import Rebuild, flatten
from flowexec.graph.building import all_or_nothing, build, current_graph
from flowexec.graph.size_tensors import size_tensor
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.identity import same_shapes
from flowexec.kernels.control.subgraph_ops import EMIT, Results, Value, in_current_graph
from flowexec.kernels.define import builtin

# This holds the classes of the named tuples that have been emitted, by full name and fields.
_NAMED_TUPLES: dict[tuple[str, ...], Any] = {}


# `structure` is JSON, so that a saved graph keeps it. If it is empty, the values are a tuple.
@builtin(
    EMIT,
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["T: list(type) >= 1", "structure: string = ''"],
    shape_fn=same_shapes,
    lowering=Lowering(lambda site, *xs: xs),
    is_view=True,
    viewed_input=lambda output: output,
    pure=False,
)
def _emit(*inputs: Array) -> tuple[Array, ...]:
    return inputs


@overload
def emit(value: Value, *, name: str | None = None) -> Tensor: ...
@overload
def emit(value: Results, *, name: str | None = None) -> Results: ...
@overload
def emit(value: object, *, name: str | None = None) -> Any: ...
def emit(value: Any, *, name: str | None = None) -> Any:
    """Send `value` to the code that iterates over the function's `stream`, and return `value`.

    `value` is a tensor, or lists, tuples and dicts of tensors, and arrives as arrays in the same
    structure. In an `fx.function`, or in a branch or a loop that runs, the emit runs even if its
    result is unused. A call that is not streamed drops the value.
    """
    leaves: list[Any] = []
    rebuild = flatten(value, leaves)
    with all_or_nothing(EMIT, name, *leaves):
        tensors = [_as_tensor(leaf) for leaf in leaves if leaf is not None]
        if not tensors:
            raise InvalidArgumentError(f"there is no tensor to emit in {reprlib.repr(value)}")
        attrs = {"structure": json.dumps(_describe(value))}
        outputs = iter(build(REGISTRY.op(EMIT), [tensors], attrs, name).outputs)
    return rebuild(None if leaf is None else next(outputs) for leaf in leaves)


def _as_tensor(leaf: Any) -> Tensor:
    """Convert a leaf to a tensor. A size or a shape becomes int32, as in a function's result."""
    if isinstance(leaf, Symbolic | Shape):
        return size_tensor(graph := current_graph(), leaf, as_dtype("int32"), graph._operands)
    return in_current_graph(leaf)


def _describe(value: Any) -> Any:
    """Return the structure of `value`, as plain data for JSON."""
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int | float | None):
                raise InvalidArgumentError(
                    f"the keys of an emitted dict must be text or numbers, but one is {key!r}"
                )
        return {"dict": [[key, _describe(item)] for key, item in value.items()]}
    if not isinstance(value, list | tuple):
        return None if value is None else "tensor"
    items = list(map(_describe, value))
    if not hasattr(value, "_fields"):
        return {"list" if isinstance(value, list) else "tuple": items}
    kind: Any = type(value)
    names = f"{kind.__module__}.{kind.__qualname__}", *kind._fields
    _NAMED_TUPLES[names] = kind
    return {"tuple": items, "names": names}


def _template(description: Any) -> Any:
    """Return a value of the described structure, with True in the place of each tensor."""
    match description:
        case None | "tensor":
            return description and True
        case {"dict": entries}:
            return {key: _template(item) for key, item in entries}
        case {"list": items}:
            return list(map(_template, items))
        case {"tuple": items, "names": [name, *fields]}:
            # A graph that another process saved may name a class that this one has never seen.
            kind: Any = _NAMED_TUPLES.get((name, *fields)) or collections.namedtuple(
                name.rpartition(".")[2], fields, rename=True
            )
            return kind._make(map(_template, items))
        case {"tuple": items}:
            return tuple(map(_template, items))
    raise ValueError(f"{reprlib.repr(description)} describes nothing")


def rebuilder(structure: str | bytes, count: int) -> Rebuild:
    """Return a function that puts the `count` arrays of an Emit node into their `structure`."""
    leaves: list[Any] = []
    try:
        rebuild = flatten(
            _template(json.loads(structure)) if structure else (True,) * count, leaves
        )
        if (places := leaves.count(True)) != count:
            raise ValueError(f"it has {places} tensors, but the node has {count}")
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"attr 'structure' is not valid: {error}") from None
    return lambda arrays: rebuild(leaf and next(arrays) for leaf in leaves)
