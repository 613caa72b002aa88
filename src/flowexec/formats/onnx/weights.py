"""Read each of a model's constants when a rule first needs it, in the layout that the rule
needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from flowexec.core.errors import DataLossError, InvalidArgumentError, UnimplementedError
from flowexec.core.types.dtypes import Array, DType, as_dtype
from flowexec.core.types.facts import MAX_FOLLOWED
from flowexec.core.types.ownership import frozen_view
from flowexec.core.types.shapes import Shape
from flowexec.formats.onnx.reading import ModelFiles
from flowexec.formats.recording import note_rearranged
from flowexec.graph.building import add_node
from flowexec.graph.node import Origin
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor


def read_dtype(code: int) -> DType:
    """Return the dtype that has this number in ONNX, or refuse one that flowexec lacks."""
    if code not in helper.get_all_tensor_dtypes():
        raise UnimplementedError(f"there is no dtype with the number {code}")
    try:
        return as_dtype(stored := helper.tensor_dtype_to_np_dtype(code))
    except InvalidArgumentError:
        raise UnimplementedError(f"the dtype {stored} is not supported") from None


class Weight:
    """An initializer or a tensor attribute, whose data has not been read yet."""

    def __init__(self, proto: Any, files: ModelFiles, name: str) -> None:
        self.name = name
        self._path = files.name_weight(name or "Const")
        self._proto = proto
        self._files = files
        self._tensors: dict[Hashable, Tensor] = {}
        if min(proto.dims, default=0) < 0:
            raise DataLossError(f"it is damaged: tensor {name!r} has a negative size")
        self.shape = Shape(list(proto.dims))

    @property
    def dtype(self) -> DType:
        """The dtype that the weight is stored in, which flowexec may not support."""
        is_sparse = isinstance(self._proto, onnx.SparseTensorProto)
        code = (self._proto.values if is_sparse else self._proto).data_type
        return helper.tensor_dtype_to_np_dtype(code)

    def tensor(self) -> Tensor:
        """Return the weight as a constant, in its stored layout."""
        return self.arranged(None, self._supported)

    def checked_array(self) -> Array:
        """Read the weight, and refuse a dtype that flowexec does not support."""
        return self._supported(self.array())

    @staticmethod
    def _supported(array: Array) -> Array:
        read_dtype(helper.np_dtype_to_tensor_dtype(array.dtype))
        return array

    def arranged(self, layout: Hashable, arrange: Callable[[Array], Array]) -> Tensor:
        """Return a constant that holds `arrange(array)`. All uses with an equal `layout` share it.

        A large constant goes into the outermost graph, since the body of a loop may be built
        several times.
        """
        is_small = math.prod(self._proto.dims) <= MAX_FOLLOWED
        graphs = current_scope.get().graphs
        if not is_small:
            graphs = graphs[:1]
        graph, known = graphs[-1], self._tensors.get(layout)
        if known is None or graph._by_name.get(known.node.name) is not known.node:
            array = arrange(self.array())
            prefix = graph.prefix if isinstance(graph, Subgraph) else ""
            with scope_with(graphs=graphs, prefix="", control_inputs=()):
                name = graph._names.free(prefix + (self.name or "Const"))
                known = self._tensors[layout] = add_node(
                    "Const", value=array, dtype=array.dtype, name=name
                )
            if array.size == math.prod(self._proto.dims):
                known.node._origin = Origin(self._path, shape=tuple(self._proto.dims))
            note_rearranged(array, known.node._attrs["value"])
        return known

    def array(self) -> Array:
        """Read the weight, without caching it. Its dtype may be one that flowexec does not
        support.
        """
        try:
            if isinstance(self._proto, onnx.SparseTensorProto):
                return self._from_sparse(self._proto)
            return self._from_dense(self._proto)
        except (ValueError, TypeError, LookupError) as error:
            raise DataLossError(f"it is damaged: tensor {self.name!r}: {error}") from None

    def _from_dense(self, proto: onnx.TensorProto) -> Array:
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(proto)
        place = {setting.key: setting.value for setting in proto.external_data}
        dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        length = int(place.get("length") or 0) or math.prod(proto.dims) * dtype.itemsize
        if length < 0 or dtype.hasobject:
            raise ValueError("its external data has no valid length")
        content = self._files.read(place["location"], int(place.get("offset") or 0), length)
        if dtype.itemsize > 1 or dtype.kind in "iu":
            return frozen_view(content, dtype).reshape(proto.dims)
        if dtype.kind == "b":
            return np.frombuffer(content, np.uint8).reshape(proto.dims) != 0  # type: ignore[no-any-return]
        packed = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=content)
        return numpy_helper.to_array(packed)

    def _from_sparse(self, proto: onnx.SparseTensorProto) -> Array:
        values, places = self._from_dense(proto.values), self._from_dense(proto.indices)
        self._files.spend(math.prod(proto.dims) * values.itemsize)
        dense = np.full(proto.dims, "" if values.dtype.hasobject else 0, values.dtype)
        if places.ndim == 1:
            dense.reshape(-1)[places] = values
        else:
            dense[tuple(places.T)] = values
        return dense


def tensor_of(x: Tensor | Weight) -> Tensor:
    return x.tensor() if isinstance(x, Weight) else x
