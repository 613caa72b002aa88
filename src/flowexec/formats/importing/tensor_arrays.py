"""Lower TensorArray ops to TensorList ops.

In TensorFlow, a TensorArray is a handle to state, and a *flow* tensor that orders its uses. In
flowexec the flow carries the list itself, and the handle is not needed. `flows` finds the reads for
which that makes a difference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.graph_def import tensors
from flowexec.formats.importing.outline import Entry
from flowexec.graph.tensor import Tensor

# The op that replaces a TensorArray op, with its operands and attrs.
Lowered = tuple[str, list[Any], dict[str, Any]]
_Attrs = Mapping[str, Any]

WRITES = "TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"


def unused_inputs(op: str, inputs: list[Tensor]) -> list[Tensor]:
    """Return the inputs that `lower` drops. The node must still wait for whatever makes them."""
    if op not in LOWERINGS or op == "TensorArrayV3":
        return []
    dropped = inputs[:1] + (inputs[-1:] if op == "TensorArraySplitV3" else [])
    return [x for x in dropped if x.node.op != "TensorListReserve" or x.node.control_inputs]


def lower(entry: Entry, attrs: _Attrs, inputs: list[Tensor]) -> Lowered:
    """Return the TensorList op that replaces a TensorArray entry."""
    count, rule = LOWERINGS[entry.op]
    if len(inputs) != count:
        raise InvalidArgumentError(f"the op takes {count} inputs, but has {len(inputs)}")
    op, operands, new_attrs = rule(attrs, *inputs)
    if op == "TensorListSetItem":
        new_attrs["resize_if_index_out_of_bounds"] = entry.may_grow
    return op, operands, new_attrs


def _dtype(attrs: _Attrs) -> dict[str, Any]:
    code = attrs["dtype"].type if "dtype" in attrs else 0
    return {"element_dtype": tensors.read_dtype(code)}


def _shape(attrs: _Attrs, attr: str = "element_shape", leading: int = 0) -> Any:
    """Return a shape attr as the operand of a TensorList op, after `leading` unknown sizes."""
    shape = tensors.read_shape(attrs[attr].shape) if attr in attrs else None
    sizes = [None] * leading + shape.as_list() if shape else None
    return np.int32(-1) if sizes is None else [-1 if size is None else size for size in sizes]


def _create(attrs: _Attrs, size: Tensor) -> Lowered:
    return "TensorListReserve", [_shape(attrs), size], _dtype(attrs)


def _size(attrs: _Attrs, handle: Tensor, flow: Tensor) -> Lowered:
    return "TensorListLength", [flow], {}


def _close(attrs: _Attrs, handle: Tensor) -> Lowered:
    return "NoOp", [], {}


def _read(attrs: _Attrs, handle: Tensor, index: Tensor, flow: Tensor) -> Lowered:
    return "TensorListGetItem", [flow, index, -1], _dtype(attrs)


def _write(attrs: _Attrs, handle: Tensor, index: Tensor, value: Tensor, flow: Tensor) -> Lowered:
    return "TensorListSetItem", [flow, index, value], {}


def _gather(attrs: _Attrs, handle: Tensor, indices: Tensor, flow: Tensor) -> Lowered:
    return "TensorListGather", [flow, indices, _shape(attrs)], _dtype(attrs)


def _scatter(
    attrs: _Attrs, handle: Tensor, indices: Tensor, value: Tensor, flow: Tensor
) -> Lowered:
    return "TensorListScatterIntoExistingList", [flow, value, indices], {}


def _concat(attrs: _Attrs, handle: Tensor, flow: Tensor) -> Lowered:
    shape = _shape(attrs, "element_shape_except0", leading=1)
    return "TensorListConcatV2", [flow, shape, []], _dtype(attrs)


def _split(attrs: _Attrs, handle: Tensor, value: Tensor, lengths: Tensor, flow: Tensor) -> Lowered:
    return "TensorListSplit", [value, -1, lengths], {}


class Lowering(NamedTuple):
    """How one op is lowered. `rule` takes the op's attrs, and then its inputs."""

    input_count: int
    rule: Callable[..., Lowered]


LOWERINGS = {
    "TensorArrayV3": Lowering(1, _create),
    "TensorArraySizeV3": Lowering(2, _size),
    "TensorArrayCloseV3": Lowering(1, _close),
    "TensorArrayReadV3": Lowering(3, _read),
    "TensorArrayWriteV3": Lowering(4, _write),
    "TensorArrayGatherV3": Lowering(3, _gather),
    "TensorArrayScatterV3": Lowering(4, _scatter),
    "TensorArrayConcatV3": Lowering(2, _concat),
    "TensorArraySplitV3": Lowering(4, _split),
}
