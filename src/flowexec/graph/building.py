"""This module has the tools that builders are written with.

A builder that adds one node calls `add_node`. A builder that checks its arguments, or adds several
nodes, does so inside `all_or_nothing`.
"""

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

# This is a shape, a permutation or a list of axes. It is given as one tensor, or as any mix of
# ints, symbolic sizes and scalar tensors.
IntsLike: TypeAlias = SupportsIndex | Tensor | Shape | Iterable[SupportsIndex | Tensor | None]


def graph_for(operands: Iterable[object]) -> Graph:
    """Return the graph of the innermost `with` block, or outside any, that of the operands."""
    if graphs := current_scope.get().graphs:
        return graphs[-1]
    for operand in operands:
        for item in operand if isinstance(operand, list | tuple) else [operand]:
            if isinstance(item, Tensor):
                return item.graph
    raise FailedPreconditionError(
        "there is no graph to add this node to; build it inside `with fx.Graph() as g:`"
    )


def current_graph() -> Graph:
    """Return the graph of the innermost `with` block, or raise an error if there is none."""
    return graph_for(())


class all_or_nothing:
    """A context manager for a builder that checks its arguments or adds several nodes.

    All the nodes that the block adds join one graph, and they are removed if the block raises. An
    `InvalidArgumentError` that names no node is reported as a failure of the `op` node that the
    builder was about to add.

    This is a class because a frame of `contextlib` would be mistaken for the user's line.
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
    """Return whether `operand` is an ordered collection other than a tensor."""
    return not isinstance(operand, Tensor) and is_several(operand)


def as_list(items: Any) -> list[Any]:
    """Return an argument that may be one item or several, such as `axis`, as a list."""
    return list(items) if is_list(items) else [items]


def build(op: OpDef, operands: Sequence[Any], attrs: dict[str, Any], name: str | None) -> Node:
    """Add a node and return it. Pass one operand for each input, or a list for a list input."""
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
    """Stack `x` into one tensor if it is a list that holds tensors, or else return it as it is."""
    return add_node("Pack", x) if isinstance(x, list | tuple) and holds_tensors(x) else x


def int_vector(items: IntsLike) -> Any:
    """Return `items` as an operand for a vector of ints: a list if all are plain, or else a tensor.

    Call this inside `all_or_nothing`, since it may add nodes.
    """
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
    """Return `x` as a tensor if it holds symbolic sizes. Return any other `x` as it is.

    Call this inside `all_or_nothing`, since it may add nodes.
    """
    if not holds_sizes(x):
        return x
    graph = current_graph()
    return size_tensor(graph, x, as_dtype(dtype), graph._operands)


def as_int64(x: Any) -> Any:
    """Cast `x` to int64 if it is a tensor. Return any other `x` as it is."""
    return add_node("Cast", x, DstT="int64") if isinstance(x, Tensor) and x.dtype != "int64" else x
