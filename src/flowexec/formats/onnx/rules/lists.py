"""Represent ONNX's sequences of tensors.

A sequence whose length is known before the run is just a tuple of tensors, each with its own shape.
Any other sequence is a TensorList.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.types.dtypes import DType
from flowexec.formats.onnx.rules.operands import Size, cast
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where
from flowexec.kernels.control.subgraph_ops import in_current_graph

ANY_SHAPE = np.int32(-1)


@dataclass(frozen=True)
class TensorSequence:
    """A sequence. `items` is either a tuple of its tensors or the handle of a TensorList."""

    dtype: DType
    items: tuple[Tensor, ...] | Tensor

    def handle(self) -> Tensor:
        """Return the sequence as a TensorList."""
        if isinstance(self.items, Tensor):
            return self.items
        handle = add_node("EmptyTensorList", ANY_SHAPE, -1, element_dtype=self.dtype)
        for item in self.items:
            handle = add_node("TensorListPushBack", handle, item)
        return handle

    def length(self) -> Size:
        if isinstance(self.items, Tensor):
            return cast(add_node("TensorListLength", self.items), "int64")
        return len(self.items)

    def at(self, position: Size) -> Tensor:
        """Return an item. A negative position counts from the end."""
        if isinstance(position, int) and not isinstance(self.items, Tensor):
            if not -len(self.items) <= position < len(self.items):
                raise InvalidArgumentError(
                    f"there is no item {position} in a sequence of {len(self.items)}"
                )
            return self.items[position]
        index = cast(self.from_front(position), "int32")
        return add_node(
            "TensorListGetItem", self.handle(), index, ANY_SHAPE, element_dtype=self.dtype
        )

    def from_front(self, position: Size) -> Size:
        """Return `position`, counted from the start if it is negative."""
        if isinstance(position, int):
            return position if position >= 0 else position + self.length()
        return where(position < 0, position + self.length(), position)


def as_tensor(value: Any) -> Tensor:
    """Return the tensor that carries a tensor or a sequence into or out of a subgraph."""
    if not isinstance(value, Tensor | TensorSequence):
        raise UnimplementedError("an empty optional cannot pass through a loop or a branch")
    return in_current_graph(value.handle() if isinstance(value, TensorSequence) else value)


def like(original: Any, tensor: Tensor) -> Any:
    """Undo `as_tensor`: return `tensor` as a sequence if `original` is one."""
    return (
        TensorSequence(original.dtype, tensor) if isinstance(original, TensorSequence) else tensor
    )
