"""Convert dtypes, shapes and arrays to and from their protobuf forms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowexec.core.errors import DataLossError, UnimplementedError
from flowexec.core.types.arrays import QUIET
from flowexec.core.types.dtypes import TF_CODES, Array, DType, as_dtype, name_of
from flowexec.core.types.ownership import frozen_view
from flowexec.core.types.shapes import MAX_RANK, Shape
from flowexec.formats.graph_def import wire
from flowexec.formats.graph_def.schema import DATA_TYPES, REFERENCE, encoded, encoded_field, message

_NAMES = {code: name for name, code in TF_CODES.items()}
# A string counts as this many bytes, since it takes several pointers to read and is slow to copy.
_STRING_BYTES = 64
# The field that lists the elements of each dtype, and the dtype that it lists them in.
_LISTS = {
    "bool": ("bool_val", "bool"),
    "bfloat16": ("half_val", "int32"),
    "float16": ("half_val", "int32"),
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "object": ("string_val", "object"),
    **dict.fromkeys(["int8", "int16", "int32", "uint8", "uint16"], ("int_val", "int32")),
}


def read_dtype(code: int) -> DType:
    code -= REFERENCE * (code > REFERENCE)
    if code not in _NAMES:
        name = DATA_TYPES[code].lower() if 0 <= code < len(DATA_TYPES) else f"number {code}"
        raise UnimplementedError(f"dtype {name} is not supported")
    return as_dtype(_NAMES[code])


def dtype_code(dtype: DType) -> int:
    return TF_CODES[name_of(dtype)]


def read_shape(proto: Any) -> Shape:
    """Return a shape without its dimensions' names, which TensorFlow does not require to be equal
    sizes.
    """
    if proto.unknown_rank:
        return Shape(None)
    return Shape([None if dim.size < 0 else dim.size for dim in proto.dim])


def has_vague_scalars(producer: int) -> bool:
    """Return whether this version of TensorFlow wrote an unknown shape as that of a scalar."""
    return producer <= 21


def shape_proto(shape: Shape) -> Any:
    if shape.dims is None:
        return message("Shape", unknown_rank=True)
    dims = [
        {"size": dim} if isinstance(dim, int) else {"size": -1, "name": str(dim or "")}
        for dim in shape
    ]
    return message("Shape", dim=dims)


def repeated_bytes(proto: Any) -> int:
    """Return the bytes that reading a tensor takes for the elements that its file does not list."""
    if proto.dtype not in _NAMES and proto.dtype - REFERENCE not in _NAMES:
        return 0
    count, dtype = math.prod(read_sizes(proto.tensor_shape)), read_dtype(proto.dtype)
    listed = len(getattr(proto, _LISTS[name_of(dtype)][0]))
    if count <= listed or proto.tensor_content:
        return 0
    return (count - listed) * (_STRING_BYTES if dtype.hasobject else dtype.itemsize)


def read_array(proto: Any, content: bytes = b"") -> Array:
    """Return the array in a Tensor message. `content`, if given, replaces its `tensor_content`.

    As in TensorFlow, a list of elements that is too short repeats its last element, and an empty
    list stands for zeros.
    """
    dtype, sizes = read_dtype(proto.dtype), read_sizes(proto.tensor_shape)
    count, content = math.prod(sizes), content or proto.tensor_content
    if content and dtype.hasobject:
        raise UnimplementedError("strings that are packed into tensor_content are not supported")
    if content and len(content) != count * dtype.itemsize:
        raise DataLossError(f"a {dtype}{sizes} constant cannot have {len(content)} bytes")
    if content:
        flat = frozen_view(content, dtype)
        return (flat.view(np.uint8) != 0 if dtype.kind == "b" else flat).reshape(sizes)
    listed = _listed(proto, dtype)
    if len(listed) > count > 0:
        raise DataLossError(f"a {dtype}{sizes} constant cannot have {len(listed)} elements")
    if dtype.hasobject:
        items = [*listed, *[listed[-1] if len(listed) else b""] * (count - len(listed))]
        return np.array(items[:count], object).reshape(sizes)
    given, last = listed[:count].tobytes(), listed[-1:].tobytes()
    if not given.strip(b"\0"):
        content = bytes(count * dtype.itemsize)  # Zeros take no memory until they are used.
    elif len(listed) == 1:
        content = last * count
    else:
        content = given + last * (count - len(listed))
    return frozen_view(content, dtype).reshape(sizes)


def read_sizes(shape: Any) -> list[int]:
    """Return the sizes of an array's Shape message, all of which must be known."""
    sizes = [dim.size for dim in shape.dim]
    if len(sizes) > MAX_RANK:
        raise DataLossError(f"a constant has rank {len(sizes)}, and the limit is {MAX_RANK}")
    # NumPy refuses huge sizes even when another size is 0.
    if min(sizes, default=0) < 0 or (0 in sizes and math.prod(filter(None, sizes)) >> 58):
        raise DataLossError(f"a constant cannot have shape {sizes}")
    return sizes


def _listed(proto: Any, dtype: DType) -> Array:
    """Return the elements that a Tensor message lists in the typed field for `dtype`."""
    field, stored_as = _LISTS[name_of(dtype)]
    values = getattr(proto, field)
    listed: Array = QUIET.copy().run(np.fromiter, values, stored_as, len(values))
    if field == "half_val":
        return listed.astype(np.uint16).view(dtype)
    if dtype.kind == "c":
        if len(listed) % 2:
            raise DataLossError("a complex constant has half an element")
        return listed.view(dtype)
    return listed.astype(dtype, copy=False)


def encode_array(array: Array) -> wire.Chunks:
    """Serialise a Tensor. Elements of dtype object must be text or bytes."""
    shape = shape_proto(Shape(array.shape))
    chunks = encoded("Tensor", dtype=dtype_code(array.dtype), tensor_shape=shape)
    if array.dtype.hasobject:
        chunks.append(short_strings := bytearray())
        for item in map(as_bytes, array.flat):
            framed = encoded_field("Tensor", "string_val", [item])
            if len(item) < wire.SMALL_BYTES:
                short_strings += framed[0]
            else:
                chunks += [*framed, short_strings := bytearray()]
    elif array.size:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        chunks += encoded_field("Tensor", "tensor_content", [content])
    return chunks


def as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogatepass") if isinstance(text, str) else bytes(text)
