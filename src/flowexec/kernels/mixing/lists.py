"""This module has the rules for TensorLists, which hold a recurrent model's time steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from flowexec.core.ops.op_def import flat_args
from flowexec.core.types.dims import Dim
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.kernels.mixing.axis_maps import rule
from flowexec.kernels.mixing.site import Site
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_COUNT,
    Counted,
    Items,
    Mixes,
    Ragged,
    Rows,
    Shared,
    Value,
    is_counted,
    join,
)

_CONTENTS = "input_handle", "item", "tensor"


def _inputs(site: Site) -> dict[str, Value]:
    """Return the inputs by name. No index or length may depend on the batch."""
    args = flat_args(site.node._def.inputs, site.node._attrs)
    inputs = {arg.name: value for arg, value in zip(args, site.inputs, strict=True)}
    for name, value in inputs.items():
        if name in _CONTENTS or isinstance(value, Shared):
            continue
        if not (isinstance(value, Counted) and name == "element_shape"):
            raise Mixes(BY_COUNT if isinstance(value, Counted) else ACROSS_ROWS)
    return inputs


def _list(site: Site) -> Items:
    """Describe the list that the node takes, or an empty list if it takes none."""
    handle = _inputs(site).get("input_handle", Items(None))
    if isinstance(handle, Shared):  # It was made outside the batch.
        return Items(Shared(UNKNOWN))
    if not isinstance(handle, Items):
        raise Mixes(ACROSS_ROWS)
    return handle


def _item(site: Site) -> Value:
    """Describe an item that the node reads from its list."""
    if (item := _list(site).item) is None and isinstance(_inputs(site)["element_shape"], Counted):
        raise Mixes(BY_COUNT)
    return item or Shared(UNKNOWN)


def with_first_axes(value: Value, first: Sequence[Dim], skipped: int) -> Value:
    """Put the axes `first` in the place of the first `skipped` axes of `value`."""
    if isinstance(value, Counted | Items):
        raise Mixes(BY_COUNT)
    if isinstance(value, Ragged):
        raise Mixes(ACROSS_ROWS)
    shape = value.shape and Shape([*first, *value.shape[skipped:]])
    if not isinstance(value, Rows):
        return Shared(shape) if isinstance(value, Shared) else value
    if not shape or value.axis < skipped:
        raise Mixes(ACROSS_ROWS)
    return dataclasses.replace(value, shape=shape, axis=value.axis - skipped + len(first))


@rule("EmptyTensorList TensorListReserve TensorListResize fx.TensorListStrict")
def _keep(site: Site) -> Sequence[Value]:
    return [_list(site)]


@rule("TensorListLength")
def _length(site: Site) -> Sequence[Value]:
    _list(site)
    return [Shared(site.outputs[0].shape)]


@rule("TensorListPushBack TensorListSetItem")
def _put(site: Site) -> Sequence[Value]:
    if isinstance(item := site.inputs[-1], Rows):
        site.rank(-1)
    return [join(_list(site), Items(item), site.node)]


@rule("TensorListFromTensor TensorListScatterIntoExistingList TensorListScatterV2 TensorListSplit")
def _put_slices(site: Site) -> Sequence[Value]:
    if isinstance(tensor := _inputs(site)["tensor"], Rows):
        site.rank(list(site.inputs).index(tensor))
    item = with_first_axes(tensor, [None] * (site.node.op == "TensorListSplit"), 1)
    return [join(_list(site), Items(item), site.node)]


@rule("TensorListGetItem")
def _get(site: Site) -> Sequence[Value]:
    return [_refined(site, _item(site), 0)]


@rule("TensorListPopBack")
def _pop(site: Site) -> Sequence[Value]:
    return _list(site), _refined(site, _item(site), 1)


@rule("TensorListGather TensorListStack")
def _stack(site: Site) -> Sequence[Value]:
    return [_refined(site, with_first_axes(_item(site), [None], 0), 0)]


@rule("TensorListConcatV2")
def _concat(site: Site) -> Sequence[Value]:
    return with_first_axes(_item(site), [None], 1), Shared(site.outputs[1].shape)


def _refined(site: Site, value: Value, index: int) -> Value:
    """Add the fixed sizes that the node declares for its output, and checks in the run."""
    declared = site.outputs[index].shape
    if not declared or not isinstance(value, Shared | Rows):
        return value
    dims = [
        size if isinstance(size, int) and not is_counted(own) else own
        for size, own in zip(declared, value.shape.with_rank(len(declared)), strict=True)
    ]
    return dataclasses.replace(value, shape=Shape(dims))
