"""Follow the sizes that depend on the batch: the number of rows, and the padded lengths.

`count` follows them through arithmetic on shapes, element by element. `check_padding` finds the
nodes whose result depends on a padded length, which the longest request in a batch sets. Whether
the padding's *values* matter cannot be seen here, since that depends on the filler and on masks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowexec.core.types import dims as d
from flowexec.core.types.facts import MAX_FOLLOWED, Facts
from flowexec.core.types.shapes import Shape
from flowexec.kernels.mixing.axis_maps import ELEMENTWISE, rule
from flowexec.kernels.mixing.site import Site
from flowexec.kernels.mixing.values import (
    COUNT_NAME,
    PADDED_NAME,
    Counted,
    Rows,
    Shared,
    Value,
    any_number,
    is_counted,
    is_padded,
)

# The value functions of these ops move elements without looking at them, so they serve any dtype.
_MOVES = frozenset(
    {"Concat", "ConcatV2", "ExpandDims", "Gather", "GatherV2", "Pack", "Reshape", "Slice"}
    | {"Split", "SplitV", "Squeeze", "StridedSlice", "Unpack"}
)


def is_small(shape: Shape) -> bool:
    """Return whether a tensor of `shape` is small enough for its elements to be followed."""
    return shape.is_static and isinstance(shape.size, int) and shape.size <= MAX_FOLLOWED


@rule("Rank Shape ShapeN Size")
def _measure(site: Site) -> Sequence[Value]:
    for index in range(len(site.inputs)):
        site.rank(index)
    return count(site)


def count(site: Site) -> list[Value]:
    """Describe the small outputs of a node that reads sizes, and no row's contents."""
    node, moved = site.node, None
    if node.op in _MOVES and node._def.value_fn is not None:
        moved = node._def.value_fn(site.context())
    if moved is None or not node._def.gives_several:
        moved = [moved] * len(site.outputs)
    return [_described(site, *pair) for pair in zip(site.outputs, moved, strict=True)]


def _described(site: Site, output: Facts, moved: Any) -> Value:
    """Describe one output, whose elements are `moved` if the op only moves elements.

    An unknown element gets a new name, whose prefix says whether it may depend on the number of
    rows or on a padded length.
    """
    known = output.value if moved is None else moved
    shape: Any = output.shape.dims
    items = np.empty(shape, object) if known is None else np.array(known, object).reshape(shape)
    reached = {
        prefix: np.broadcast_to(_reached(site, test) if moved is None else False, shape)
        for prefix, test in [(COUNT_NAME, is_counted), (PADDED_NAME, is_padded)]
    }
    for index, item in np.ndenumerate(items):
        if not isinstance(item, int | d.Symbolic):
            prefix = next((prefix for prefix, marks in reached.items() if marks[index]), "")
            items[index] = any_number(f"{prefix}{site.new_size()}")
    if any(map(is_counted, items.flat)):
        return Counted(output.shape, items)
    if output.dtype.kind in "bi" and all(isinstance(item, int) for item in items.flat):
        return Shared(output.shape, items.astype(output.dtype))
    is_followed = output.dtype.kind == "i" or any(map(is_padded, items.flat))
    return Shared(output.shape, items if is_followed else None)


def _reached(site: Site, test: Callable[[object], bool]) -> Any:
    """Return a mask of the output's elements that may depend on an element that passes `test`."""
    known = [
        x.value for x in site.inputs if isinstance(x, Shared | Counted) and x.value is not None
    ]
    marks = [np.reshape(list(map(test, x.flat)), x.shape) for x in known if x.dtype.hasobject]
    if site.node.op == "BroadcastArgs":  # It pairs the sizes of two shapes, from the end.
        rank: Any = site.outputs[0].shape[0]
        marks = [np.pad(x, (rank - len(x), 0)) for x in marks]
    if site.node.op in ELEMENTWISE or site.node.op == "BroadcastArgs":
        return np.logical_or.reduce(np.broadcast_arrays(False, *marks))
    sizes = [size for x in site.inputs if isinstance(x, Rows) for size in x.shape]
    return any(x.any() for x in marks) or any(map(test, sizes))
