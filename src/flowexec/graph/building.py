"""What builders are made of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from flowexec.core.errors import FailedPreconditionError, InvalidArgumentError
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dims import as_int
from flowexec.core.types.dtypes import DTypeLike, as_dtype
from flowexec.core.types.shapes import Shape, is_several
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, builder_error
from flowexec.graph.operands import holds_tensors
from flowexec.graph.scopes import current_scope
from flowexec.graph.size_tensors import holds_sizes, size_tensor
from flowexec.graph.tensor import Tensor

# A shape, a permutation or some axes: a tensor, or ints, sizes and scalar tensors in any mix.
IntsLike: TypeAlias = SupportsIndex | Tensor | Shape | Iterable[SupportsIndex | Tensor | None]


def graph_for(operands: Iterable[object]) -> Graph:
    """The graph of the innermost `with`, or outside any, the graph of the operands."""
    if graphs := current_scope.get().graphs:
        return graphs[-1]
    for operand in operands:
        for item in operand if isinstance(operand, list | tuple) else [operand]:
            if isinstance(item, Tensor):
                return item.graph
    raise FailedPreconditionError(
        "there is no graph to add this node to; build it inside `with fx.Graph() as g:`"
    )


class all_or_nothing:
    """For a builder that checks its arguments or adds several nodes on its way to `op`.

    The nodes join one graph, none stays if the builder fails, and its refusals say where. It is a
    class because a frame of `contextlib` would pass for the user's line.
    """

    def __init__(self, op: str, name: str | None, *operands: object) -> None:
        self._graph = graph_for(operands)
        self._wanted = op, name, operands

    def __enter__(self) -> None:
        self._graph.__enter__()._lock.acquire()
        self._mark, self._outer_operands = len(self._graph._nodes), self._graph._operands
        self._graph._operands = (*self._wanted[2], *self._outer_operands)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self._graph._roll_back(self._mark)
        finally:
            self._graph._operands = self._outer_operands
            self._graph._lock.release()
            self._graph.__exit__()
        if isinstance(error, InvalidArgumentError) and error.node_name is None:
            raise builder_error(error, *self._wanted) from None


def is_list(operand: object) -> bool:
    return not isinstance(operand, Tensor) and is_several(operand)


def as_list(items: Any) -> list[Any]:
    """For an argument that takes one axis or size, or several."""
    return list(items) if is_list(items) else [items]


def build(op: OpDef, operands: Sequence[Any], attrs: dict[str, Any], name: str | None) -> Node:
    """Add a node, given one operand for each input argument: a list for a list argument."""
    groups = []
    for arg, operand in zip(op.inputs, operands, strict=True):
        if arg.length_attr is None:
            groups.append([operand])
        elif is_list(operand):
            groups.append(list(operand))
        else:
            reason = f"input {arg.name!r} is a list of tensors, but got {operand!r}"
            raise builder_error(InvalidArgumentError(reason), op.name, name)
    return graph_for(groups)._add(op, groups, attrs, name)


def add_node(op: str, *operands: object, name: str | None = None, **attrs: object) -> Tensor:
    """Add a node of an op with one output, and return that output."""
    return build(REGISTRY.op(op), operands, attrs, name).outputs[0]


def stacked(x: Any) -> Any:
    """A list with tensors in it as one tensor, and anything else as it is."""
    return add_node("Pack", x) if isinstance(x, list | tuple) and holds_tensors(x) else x


def int_vector(items: IntsLike) -> Any:
    """An operand for a vector of ints. Call it under `all_or_nothing`, as it may add nodes."""
    if isinstance(items, Tensor):
        return add_node("Pack", [items]) if items.shape.rank == 0 else items
    entries = list(map(size_as_tensor, as_list(items)))
    for entry in entries:
        if entry is None or isinstance(entry, str):
            raise InvalidArgumentError(
                f"the size {entry} is not known before a run; take it from fx.shape(x)[axis]"
            )
        if not (
            entry.dtype.kind in "iu" if isinstance(entry, Tensor) else as_int(entry) is not None
        ):
            raise InvalidArgumentError(f"expected integers, got {entry!r}")
    dtypes = {entry.dtype for entry in entries if isinstance(entry, Tensor)}
    if not dtypes:
        return entries
    if dtypes not in ({np.dtype("int32")}, {np.dtype("int64")}):
        entries = [as_int64(entry) for entry in entries]
    return add_node("Pack", entries)


def size_as_tensor(x: Any, dtype: DTypeLike = "int64") -> Any:
    """Return named sizes as a tensor, and anything else as it is. Use `all_or_nothing`."""
    if not holds_sizes(x):
        return x
    graph = graph_for([])
    return size_tensor(graph, x, as_dtype(dtype), graph._operands)


def as_int64(x: Any) -> Any:
    return add_node("Cast", x, DstT="int64") if isinstance(x, Tensor) and x.dtype != "int64" else x
