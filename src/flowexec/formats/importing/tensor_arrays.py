"""Lower TensorArray ops to TensorList ops.

In TensorFlow, a TensorArray is a handle to state, and a *flow* tensor that orders its uses. In
flowexec the flow carries the list itself, and the handle is not needed. `flows` finds the reads for
which that makes a difference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.graph_def import tensors
from flowexec.formats.importing.outline import Entry
from flowexec.graph.tensor import Tensor

# The op that replaces a TensorArray op, with its operands and attrs.
Lowered = tuple[str, list[Any], dict[str, Any]]

WRITES = "TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"


def unused_inputs(op: str, inputs: list[Tensor]) -> list[Tensor]:
    """Return the inputs that `lower` drops. The node must still wait for whatever makes them."""
    if op not in LOWERINGS or op == "TensorArrayV3":
        return []
    dropped = inputs[:1] + (inputs[-1:] if op == "TensorArraySplitV3" else [])
    return [x for x in dropped if x.node.op != "TensorListReserve" or x.node.control_inputs]


def lower(entry: Entry, attrs: Mapping[str, Any], inputs: list[Tensor]) -> Lowered:
    """Return the TensorList op that replaces a TensorArray entry."""
    count, make = LOWERINGS[entry.op]
    if len(inputs) != count:
        raise InvalidArgumentError(f"the op takes {count} inputs, but has {len(inputs)}")
    op, operands, new_attrs = make(attrs, *inputs)
    if op == "TensorListSetItem":
        new_attrs["resize_if_index_out_of_bounds"] = entry.may_grow
    return op, operands, new_attrs


def _dtype(attrs: Mapping[str, Any]) -> dict[str, Any]:
    code = attrs["dtype"].type if "dtype" in attrs else 0
    return {"element_dtype": tensors.read_dtype(code)}


def _shape(attrs: Mapping[str, Any], attr: str = "element_shape", leading: int = 0) -> Any:
    """Return a shape attr as the operand of a TensorList op, after `leading` unknown sizes."""
    shape = tensors.read_shape(attrs[attr].shape) if attr in attrs else None
    sizes = [None] * leading + shape.as_list() if shape else None
    return np.int32(-1) if sizes is None else [-1 if size is None else size for size in sizes]


# By op: the number of its inputs, and the function of its attrs and those that lowers it.
LOWERINGS: dict[str, tuple[int, Callable[..., Lowered]]] = {
    "TensorArrayV3": (1, lambda a, size: ("TensorListReserve", [_shape(a), size], _dtype(a))),
    "TensorArraySizeV3": (2, lambda a, _, flow: ("TensorListLength", [flow], {})),
    "TensorArrayCloseV3": (1, lambda a, _: ("NoOp", [], {})),
    "TensorArrayReadV3": (
        3,
        lambda a, _, index, flow: ("TensorListGetItem", [flow, index, -1], _dtype(a)),
    ),
    "TensorArrayWriteV3": (
        4,
        lambda a, _, index, value, flow: ("TensorListSetItem", [flow, index, value], {}),
    ),
    "TensorArrayGatherV3": (
        3,
        lambda a, _, indices, flow: ("TensorListGather", [flow, indices, _shape(a)], _dtype(a)),
    ),
    "TensorArrayScatterV3": (
        4,
        lambda a, _, indices, value, flow: (
            "TensorListScatterIntoExistingList",
            [flow, value, indices],
            {},
        ),
    ),
    "TensorArrayConcatV3": (
        2,
        lambda a, _, flow: (
            "TensorListConcatV2",
            [flow, _shape(a, "element_shape_except0", leading=1), []],
            _dtype(a),
        ),
    ),
    "TensorArraySplitV3": (
        4,
        lambda a, _, value, lengths, flow: ("TensorListSplit", [value, -1, lengths], {}),
    ),
}
