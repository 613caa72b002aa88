"""TensorArray ops as TensorList ops.

A TensorArray is a handle to state, and a *flow* tensor that puts its uses in order. Here the flow
carries the list itself, and the handle is not needed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats import tensors
from flowexec.formats.outline import Entry
from flowexec.graph.tensor import Tensor

# The op that stands for an entry, with its operands and attrs.
Lowered = tuple[str, list[Any], dict[str, Any]]


def lower(entry: Entry, inputs: list[Tensor]) -> Lowered:
    count, make = LOWERINGS[entry.op]
    if len(inputs) != count:
        raise InvalidArgumentError(f"the op takes {count} inputs, but has {len(inputs)}")
    return make(entry, *inputs)


def _dtype(entry: Entry) -> dict[str, Any]:
    code = entry.attrs["dtype"].type if "dtype" in entry.attrs else 0
    return {"element_dtype": tensors.read_dtype(code)}


def _shape(entry: Entry, attr: str = "element_shape", leading: int = 0) -> Any:
    shape = tensors.read_shape(entry.attrs[attr].shape) if attr in entry.attrs else None
    sizes = [None] * leading + shape.as_list() if shape else None
    return np.int32(-1) if sizes is None else [-1 if size is None else size for size in sizes]


# By op: the number of its inputs, and the function of the entry and those that lowers it.
LOWERINGS: dict[str, tuple[int, Callable[..., Lowered]]] = {
    "TensorArrayV3": (1, lambda e, size: ("TensorListReserve", [_shape(e), size], _dtype(e))),
    "TensorArraySizeV3": (2, lambda e, _, flow: ("TensorListLength", [flow], {})),
    "TensorArrayCloseV3": (1, lambda e, _: ("NoOp", [], {})),
    "TensorArrayReadV3": (
        3,
        lambda e, _, index, flow: ("TensorListGetItem", [flow, index, -1], _dtype(e)),
    ),
    "TensorArrayWriteV3": (
        4,
        lambda e, _, index, value, flow: (
            "TensorListSetItem",
            [flow, index, value],
            {"resize_if_index_out_of_bounds": True},
        ),
    ),
    "TensorArrayGatherV3": (
        3,
        lambda e, _, indices, flow: ("TensorListGather", [flow, indices, _shape(e)], _dtype(e)),
    ),
    "TensorArrayScatterV3": (
        4,
        lambda e, _, indices, value, flow: (
            "TensorListScatterIntoExistingList",
            [flow, value, indices],
            {},
        ),
    ),
    "TensorArrayConcatV3": (
        2,
        lambda e, _, flow: (
            "TensorListConcatV2",
            [flow, _shape(e, "element_shape_except0", leading=1), []],
            _dtype(e),
        ),
    ),
    "TensorArraySplitV3": (
        4,
        lambda e, _, value, lengths, flow: ("TensorListSplit", [value, -1, lengths], {}),
    ),
}
