"""Finds the nodes whose result depends on how far their input has been padded.

The longest request in a batch sets that length. Whether the padding's *values* matter cannot be
seen here, since that depends on the filler and on masks.
"""

from __future__ import annotations

from flowexec.kernels.mixing.axis_maps import ELEMENTWISE
from flowexec.kernels.mixing.folding import sliced_axes
from flowexec.kernels.mixing.site import Site
from flowexec.kernels.mixing.values import Mixes, Rows, has_padded_elements, is_padded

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
