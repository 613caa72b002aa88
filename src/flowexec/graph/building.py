"""What builders are made of."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.dims import Symbolic
from flowexec.core.errors import FailedPreconditionError, InvalidArgumentError
from flowexec.core.op_def import OpDef
from flowexec.core.registry import REGISTRY
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.scopes import current_scope
from flowexec.graph.tensor import Tensor

# A shape, a permutation or some axes: a tensor, or ints and scalar tensors in any mix.
IntsLike: TypeAlias = "int | Tensor | Iterable[int | Tensor]"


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


@contextlib.contextmanager
def all_or_nothing(*operands: object) -> Iterator[None]:
    """For a builder that adds several nodes: they join one graph, and none stays if it fails."""
    with graph_for(operands) as graph, graph._transaction():
        yield


def build(op: OpDef, operands: Sequence[Any], attrs: dict[str, Any], name: str | None) -> Node:
    """Add a node, given one operand for each input argument: a list for a list argument."""
    groups = []
    for arg, operand in zip(op.inputs, operands, strict=True):
        if arg.length_attr is None:
            groups.append([operand])
        elif isinstance(operand, Iterable) and not isinstance(operand, Tensor | str):
            groups.append(list(operand))
        else:
            raise InvalidArgumentError(
                f"input {arg.name!r} of op {op.name} is a list of tensors, but got {operand!r}"
            )
    return graph_for(groups)._add(op, groups, attrs, name)


def add_node(op: str, *operands: object, name: str | None = None, **attrs: object) -> Tensor:
    """Add a node of an op with one output, and return that output."""
    return build(REGISTRY.op(op), operands, attrs, name).outputs[0]


def int_vector(items: IntsLike) -> Any:
    """An operand for a vector of ints. Call it under `all_or_nothing`, as it may add nodes."""
    if isinstance(items, Tensor):
        return add_node("Pack", [items]) if items.shape.rank == 0 else items
    entries: list[Any] = list(items) if isinstance(items, Iterable) else [items]
    for entry in entries:
        if entry is None or isinstance(entry, Symbolic):
            raise InvalidArgumentError(
                f"the size {entry} is not known before a run; take it from fx.shape(x)[axis]"
            )
    dtypes = {entry.dtype for entry in entries if isinstance(entry, Tensor)}
    if not dtypes:
        return entries
    if any(dtype.kind not in "iu" for dtype in dtypes):
        raise InvalidArgumentError(f"expected integers, got {entries}")
    if dtypes not in ({np.dtype("int32")}, {np.dtype("int64")}):
        entries = [as_int64(entry) for entry in entries]
    return add_node("Pack", entries)


def as_int64(x: Any) -> Any:
    return add_node("Cast", x, DstT="int64") if isinstance(x, Tensor) and x.dtype != "int64" else x
