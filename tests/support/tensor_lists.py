"""Builders for the TensorList ops, which otherwise come only from imported graphs."""

import flowexec as fx
from support.ops import raw


def _int32(x):
    return x if isinstance(x, fx.Tensor) else fx.constant(x, "int32")


def _op(name, *inputs, **attrs):
    return raw(name, element_dtype="float32", **attrs)(*map(_int32, inputs))


def reserve(length, shape=-1):
    return _op("TensorListReserve", shape, length)


def empty(shape=-1):
    return _op("EmptyTensorList", shape, -1)


def from_tensor(x):
    return _op("TensorListFromTensor", x, -1)


def set_item(items, index, x):
    return _op("TensorListSetItem", items, index, x)


def push_back(items, x):
    return _op("TensorListPushBack", items, x)


def scatter(items, rows, indices):
    return _op("TensorListScatterIntoExistingList", items, rows, indices)


def scatter_anew(rows, indices, length=-1, shape=-1):
    return _op("TensorListScatterV2", rows, indices, shape, length)


def get_item(items, index, shape=-1):
    return _op("TensorListGetItem", items, index, shape)


def gather(items, indices):
    return _op("TensorListGather", items, indices, -1)


def stack(items, shape=-1):
    return _op("TensorListStack", items, shape)


def length(items):
    return raw("TensorListLength")(items)
