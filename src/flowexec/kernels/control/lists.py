"""Define the TensorList ops, which imported loops use to take tensors apart and put them together.

A list is passed between nodes as a scalar of dtype object. It is immutable, so these ops are pure.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.inference import ShapeFn
from flowexec.core.ops.kernel import StaticShapes
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.ownership import read_only
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.kernels.control import list_shapes
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import require_rank, scalar_shape

# A write copies one chunk and the list of chunks, rather than every item.
_CHUNK = 64
_NOTHING: list[Array | None] = [None] * _CHUNK

CHAIN_THE_FLOWS = "give each use of the array the flow of its last write: ta = ta.write(...)"


@dataclasses.dataclass(eq=False, slots=True)
class _List:
    """An immutable list of arrays, stored in chunks that other lists share.

    An item that has not been set is None, and reads as zeros if its shape is known. In a strict
    list, reading such an item is an error.
    """

    element_shape: Shape
    length: int = 0
    chunks: list[list[Array | None]] = dataclasses.field(default_factory=list)
    is_strict: bool = False

    def __deepcopy__(self, memo: object) -> _List:
        return self

    def at(self, index: int) -> Array | None:
        chunk, offset = divmod(index, _CHUNK)
        item = self.chunks[chunk][offset] if 0 <= chunk < len(self.chunks) else None
        if item is None:
            if self.is_strict and index >= 0:
                raise UnimplementedError(
                    f"item {index} of its TensorArray may be set by a write that its flow does not"
                    f" carry; {CHAIN_THE_FLOWS}"
                )
            if not 0 <= index < self.length:
                raise InvalidArgumentError(f"there is no item {index} in a list of {self.length}")
        return item

    def with_items(self, items: Iterable[tuple[int, Array]]) -> _List:
        """Return a copy with each item at its index, grown as far as the indexes need.

        The items must be read-only, since later reads return them without copying.
        """
        chunks, length, copied = self.chunks.copy(), self.length, set()
        for index, item in items:
            if index < 0:
                raise InvalidArgumentError(f"a list has no item {index}")
            if (chunk := index // _CHUNK) not in copied:
                chunks += [_NOTHING] * (chunk + 1 - len(chunks))
                chunks[chunk] = chunks[chunk].copy()
                copied.add(chunk)
            chunks[chunk][index % _CHUNK] = item
            if index >= length:
                length = index + 1
        return _List(self.element_shape, length, chunks)

    def resized(self, length: int) -> _List:
        if length < 0:
            raise InvalidArgumentError(f"a list cannot have {length} items")
        whole, rest = divmod(length, _CHUNK)
        last = [chunk[:rest] + _NOTHING[rest:] for chunk in self.chunks[whole : whole + 1]]
        return _List(self.element_shape, length, self.chunks[:whole] + last)

    def items(self, indexes: Sequence[int], shape: Array, dtype: DType) -> list[Array]:
        """Return the items at `indexes`, with zeros for those that are not set."""
        found = [self.at(index) for index in indexes]
        if all(item is not None and item.dtype == dtype for item in found):
            return found  # type: ignore[return-value]
        if wrong := next((x.dtype for x in found if x is not None and x.dtype != dtype), None):
            raise InvalidArgumentError(f"the list holds {wrong}, not {dtype}")
        zeros = np.zeros(self.item_shape(shape), dtype)
        return [zeros if item is None else item for item in found]

    def item_shape(self, given: Array) -> list[int]:
        """Return the shape of an item that is not set, from the declared shapes or another item."""
        shape = self.element_shape.merge(_as_shape(given))
        others = (x for x in itertools.chain.from_iterable(self.chunks) if x is not None)
        if not shape.is_static and (other := next(others, None)) is not None:
            shape = shape.merge(other.shape)
        if not shape.is_static:
            raise InvalidArgumentError(
                f"an item is not set, and its shape is only known as {shape}"
            )
        return [size or 0 for size in shape.as_list()]

    def stacked(self, indexes: Sequence[int], shape: Array, dtype: DType, xp: ModuleType) -> Any:
        items = self.items(indexes, shape, dtype)
        if len({item.shape for item in items}) > 1:
            raise InvalidArgumentError("the items cannot be stacked: they differ in shape")
        if items and not dtype.hasobject:
            return xp.array(items, dtype)  # This takes a third of the time of `stack`.
        return xp.stack(items) if items else xp.empty([0, *self.item_shape(shape)], dtype)

    def handle(self) -> Array:
        return np.array(self, object)


def _unwrap(handle: Array) -> _List:
    """Return the list that the scalar `handle` holds."""
    if handle.ndim or not isinstance(items := handle[()], _List):
        raise InvalidArgumentError("the input is not a TensorList")
    return items


def _as_shape(sizes: Array) -> Shape:
    """Convert sizes to a `Shape`. A -1 is an unknown size, and a scalar is an unknown rank."""
    return Shape([None if size < 0 else size for size in sizes.tolist()]) if sizes.ndim else UNKNOWN


def _rows(tensor: Array) -> list[Array]:
    if not tensor.ndim:
        raise InvalidArgumentError("a scalar has no rows to make a list of")
    dense = read_only(np.ascontiguousarray(tensor))  # Otherwise each row is copied when used.
    return list(dense) if dense.ndim > 1 else [dense[row, ...] for row in range(len(dense))]


def _checked(result: Any, shape: Array, leading: int) -> Any:
    """Return `result`, having checked its axes after the `leading` ones against `shape`.

    Inference relies on this check when it gives the output that shape.
    """
    if shape.ndim and tuple(shape.tolist()) != result.shape[leading:]:
        _as_shape(shape).merge(result.shape[leading:])
    return result


_HANDLE, _SHAPE = "input_handle: object", "element_shape: shape_type"
_DTYPE, _SHAPE_TYPE = "element_dtype: type", "shape_type: {int32, int64} = DT_INT32"


def _list_op(
    name: str, shape_fn: ShapeFn, inputs: list[str], *attrs: str, output: str = "output_handle"
) -> Callable[[Any], Any]:
    """Register an op whose one output is a list."""
    return builtin(
        name, inputs=inputs, outputs=[f"{output}: object"], attrs=attrs, shape_fn=shape_fn
    )


@_list_op(
    "TensorListReserve",
    list_shapes.reserve,
    [_SHAPE, "num_elements: int32"],
    _DTYPE,
    _SHAPE_TYPE,
    output="handle",
)
def _reserve(shape: Array, length: Array) -> Array:
    return _List(_as_shape(shape)).resized(length.item()).handle()


@_list_op(
    "EmptyTensorList",
    list_shapes.empty,
    [_SHAPE, "max_num_elements: int32"],
    _DTYPE,
    _SHAPE_TYPE,
    output="handle",
)
def _empty(shape: Array, most: Array) -> Array:
    return _List(_as_shape(shape)).handle()


@_list_op(
    "TensorListFromTensor",
    list_shapes.from_tensor,
    ["tensor: element_dtype", _SHAPE],
    _DTYPE,
    _SHAPE_TYPE,
)
def _from_tensor(tensor: Array, shape: Array) -> Array:
    return _List(Shape(tensor.shape[1:])).with_items(enumerate(_rows(tensor))).handle()


@_list_op(
    "TensorListSetItem",
    list_shapes.set_item,
    [_HANDLE, "index: int32", "item: element_dtype"],
    _DTYPE,
    "resize_if_index_out_of_bounds: bool = false",
)
def _set_item(
    handle: Array, index: Array, item: Array, *, resize_if_index_out_of_bounds: bool
) -> Array:
    if not resize_if_index_out_of_bounds:
        _unwrap(handle).at(index.item())
    return _unwrap(handle).with_items([(index.item(), read_only(item))]).handle()


@_list_op("TensorListPushBack", list_shapes.push_back, [_HANDLE, "tensor: element_dtype"], _DTYPE)
def _push_back(handle: Array, item: Array) -> Array:
    return _unwrap(handle).with_items([(_unwrap(handle).length, read_only(item))]).handle()


@_list_op("TensorListResize", list_shapes.resize, [_HANDLE, "size: int32"])
def _resize(handle: Array, length: Array) -> Array:
    return _unwrap(handle).resized(length.item()).handle()


@_list_op("fx.TensorListStrict", list_shapes.strict, [_HANDLE])
def _strict(handle: Array) -> Array:
    """Return the list in strict mode, in which reading an item that is not set is an error.

    The importer adds this op before a read that, in TensorFlow, may see writes which this list
    lacks.
    """
    return dataclasses.replace(_unwrap(handle), is_strict=True).handle()


@_list_op(
    "TensorListScatterIntoExistingList",
    list_shapes.scatter,
    [_HANDLE, "tensor: element_dtype", "indices: int32"],
    _DTYPE,
)
def _scatter(handle: Array, tensor: Array, indices: Array) -> Array:
    if indices.shape != tensor.shape[:1]:
        raise InvalidArgumentError(f"{len(_rows(tensor))} rows cannot go to {indices.size} places")
    items = _unwrap(handle).with_items(zip(indices.tolist(), _rows(tensor), strict=True))
    shape = items.element_shape or Shape(tensor.shape[1:])
    return dataclasses.replace(items, element_shape=shape).handle()


@_list_op(
    "TensorListScatterV2",
    list_shapes.scatter_anew,
    ["tensor: element_dtype", "indices: int32", _SHAPE, "num_elements: int32"],
    _DTYPE,
    _SHAPE_TYPE,
)
def _scatter_anew(tensor: Array, indices: Array, shape: Array, length: Array) -> Any:
    return _scatter(_reserve(shape, np.maximum(length, 0)), tensor, indices)


@_list_op(
    "TensorListSplit",
    list_shapes.split,
    ["tensor: element_dtype", _SHAPE, "lengths: int64"],
    _DTYPE,
    _SHAPE_TYPE,
)
def _split(tensor: Array, shape: Array, lengths: Array) -> Array:
    require_rank(lengths.shape, "lengths", 1)
    if (lengths < 0).any() or (lengths.sum(),) != tensor.shape[:1]:
        raise InvalidArgumentError(f"shape {list(tensor.shape)} cannot be cut into {lengths}")
    parts = np.split(read_only(tensor), np.cumsum(lengths))[:-1]
    return _List(Shape([None, *tensor.shape[1:]])).with_items(enumerate(parts)).handle()


@builtin(
    "TensorListLength",
    inputs=[_HANDLE],
    outputs=["length: int32"],
    shape_fn=scalar_shape,
    value_fn=list_shapes.length,
)
def _length(handle: Array) -> Array:
    return np.array(_unwrap(handle).length, np.int32)


@builtin(
    "TensorListGetItem",
    inputs=[_HANDLE, "index: int32", "element_shape: Tshape"],
    outputs=["item: element_dtype"],
    attrs=[_DTYPE, "Tshape: {int32, int64} = DT_INT32"],
    shape_fn=list_shapes.get_item,
)
def _get_item(handle: Array, index: Array, shape: Array, *, element_dtype: DType) -> Any:
    item = _unwrap(handle).at(index.item())
    if item is None or item.dtype is not element_dtype:
        (item,) = _unwrap(handle).items([index.item()], shape, element_dtype)
    return _checked(item, shape, 0)


@builtin(
    "TensorListPopBack",
    inputs=[_HANDLE, "element_shape: int32"],
    outputs=["output_handle: object", "tensor: element_dtype"],
    attrs=[_DTYPE],
    shape_fn=list_shapes.pop_back,
)
def _pop_back(handle: Array, shape: Array, *, element_dtype: DType) -> tuple[Array, Array]:
    last = np.array(_unwrap(handle).length - 1)
    item = _get_item(handle, last, shape, element_dtype=element_dtype)
    return _resize(handle, last), item


@builtin(
    "TensorListStack",
    inputs=[_HANDLE, "element_shape: int32"],
    outputs=["tensor: element_dtype"],
    attrs=[_DTYPE, "num_elements: int = -1"],
    shape_fn=list_shapes.stack,
)
def _stack(
    handle: Array, shape: Array, *, element_dtype: DType, num_elements: int, xp: ModuleType
) -> Any:
    items = _unwrap(handle)
    if 0 <= num_elements != items.length:
        raise InvalidArgumentError(f"the list has {items.length} items, not {num_elements}")
    return _checked(items.stacked(range(items.length), shape, element_dtype, xp), shape, 1)


@builtin(
    "TensorListGather",
    inputs=[_HANDLE, "indices: int32", "element_shape: int32"],
    outputs=["values: element_dtype"],
    attrs=[_DTYPE],
    shape_fn=list_shapes.gather,
)
def _gather(
    handle: Array, indices: Array, shape: Array, *, element_dtype: DType, xp: ModuleType
) -> Any:
    require_rank(indices.shape, "indices", 1)
    return _checked(_unwrap(handle).stacked(indices.tolist(), shape, element_dtype, xp), shape, 1)


@builtin(
    "TensorListConcatV2",
    inputs=[_HANDLE, _SHAPE, "leading_dims: int64"],
    outputs=["tensor: element_dtype", "lengths: int64"],
    attrs=[_DTYPE, _SHAPE_TYPE],
    shape_fn=list_shapes.concat,
)
def _concat(
    handle: Array,
    shape: Array,
    leading: Array,
    *,
    element_dtype: DType,
    xp: ModuleType,
    inferred: StaticShapes,
) -> tuple[Any, Array]:
    items = _unwrap(handle)
    parts = items.items(range(items.length), shape, element_dtype)
    lengths = np.array([len(part) for part in parts], np.int64)
    if parts:
        return _checked(xp.concatenate(parts), shape[1:] if shape.ndim else shape, 1), lengths
    rest = items.element_shape[1:].merge(_as_shape(shape)[1:])
    rest = rest.merge(inferred.output[1:].as_list()) if inferred.output else rest
    return xp.empty([0, *(size or 0 for size in rest.dims or ())], element_dtype), lengths
