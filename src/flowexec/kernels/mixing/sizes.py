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
from flowexec.kernels.mixing.folding import sliced_axes
from flowexec.kernels.mixing.site import Site
from flowexec.kernels.mixing.values import (
    COUNT_NAME,
    PADDED_NAME,
    Counted,
    Mixes,
    Rows,
    Shared,
    Value,
    any_number,
    has_padded_elements,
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
    return [_describe_output(site, *pair) for pair in zip(site.outputs, moved, strict=True)]


def _describe_output(site: Site, output: Facts, moved: Any) -> Value:
    """Describe one output, whose elements are `moved` if the op only moves elements.

    An unknown element gets a new name, whose prefix says whether it may depend on the number of
    rows or on a padded length.
    """
    known = output.value if moved is None else moved
    shape: Any = output.shape.dims
    items = np.empty(shape, object) if known is None else np.array(known, object).reshape(shape)
    reached = {
        prefix: np.broadcast_to(_dependent_elements(site, test) if moved is None else False, shape)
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


def _dependent_elements(site: Site, test: Callable[[object], bool]) -> Any:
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


_WHY = "a padded axis, whose length other requests set"
FROM_END = f"it counts from the end of {_WHY}"


def check_padding(site: Site) -> None:
    """Raise `Mixes` if the node's result depends on how far its input has been padded."""
    op, inputs = site.node.op, site.inputs
    if op in ELEMENTWISE and any(isinstance(x, Rows) for x in inputs):
        # An integer length is allowed, since it may only bound positions that are within it anyway.
        pairs = zip(site.node.inputs, inputs, strict=True)
        if any(tensor.dtype.kind not in "biu" and has_padded_elements(x) for tensor, x in pairs):
            raise Mixes(f"it computes with the length of {_WHY}")
    if not inputs or not any(map(is_padded, dims := inputs[0].shape.dims or ())):
        return
    if op in ("Mean", "ReverseV2") and any(is_padded(dims[x]) for x in site.axes(1, len(dims))):
        if op == "Mean":
            raise Mixes(f"it averages over {_WHY}; divide a sum by the sum of a mask instead")
        raise Mixes(f"it reverses {_WHY}")
    if op == "fx.ResizeAxis" and is_padded(dims[site.attr("axis")]):
        raise Mixes(f"it resizes {_WHY}")
    is_from_end = op in ("Gather", "GatherNd", "GatherV2", "Slice") and has_padded_elements(
        inputs[1]
    )
    if op == "StridedSlice":
        is_from_end = any(
            is_padded(dims[axis])
            and (is_padded(start) or _is_negative(start) or _is_negative(step))
            for axis, (start, _, step) in sliced_axes(site)[0].items()
        )
    if is_from_end:
        raise Mixes(FROM_END)


def _is_negative(number: object) -> bool:
    return isinstance(number, int) and number < 0
