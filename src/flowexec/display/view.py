"""This module gathers what a drawing or a summary needs: a graph's tree, shapes and times."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.system.collector import collector_paused
from flowexec.core.types.dtypes import DType
from flowexec.core.types.shapes import Shape
from flowexec.display.shapes.binding import bound_shapes
from flowexec.display.structure.lookup import Names
from flowexec.display.structure.tree import Tree
from flowexec.display.times import Times
from flowexec.graph.endpoints import Ends, ends_of
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

# `show` and `summary` have these keywords themselves, so a size of such a name is passed with a
# trailing underscore.
_RESERVED = "around_", "depth_", "expand_", "trace_"


class View:
    """A graph's tree of parts, with its shapes for the given `sizes` and its times from `trace`.

    `ends` are the inputs and outputs of a function, or None for a graph by itself. The nodes in
    `kept` are never folded into others.
    """

    def __init__(
        self,
        graph: Graph,
        ends: Ends | None,
        sizes: Mapping[str, Any],
        trace: object,
        kept: Collection[Node] = (),
    ) -> None:
        with collector_paused():
            self.tree = Tree(graph, ends or ends_of(graph), kept)
        self.names = Names(self.tree)
        self.sizes = {
            name[:-1] if name in _RESERVED and not self._has_size(name) else name: size
            for name, size in sizes.items()
        }
        self.shapes = bound_shapes(graph, self.sizes, self.tree.needed)
        self.times = None if trace is None else Times(self.tree, trace)

    def type_of(self, tensor: Tensor) -> str:
        """Return a tensor's dtype and shape as text, with the sizes that were given."""
        return _type_text(tensor.dtype, self.shapes.get(tensor, tensor.shape))

    def _has_size(self, name: str) -> bool:
        return any(name in x.shape.names for node in self.tree.needed for x in node.outputs)


@functools.lru_cache(maxsize=1024)
def _type_text(dtype: DType, shape: Shape) -> str:
    return f"{dtype}{shape}"


def names_to_expand(expand: object) -> list[str]:
    """Convert an `expand` argument, which is a name, node or tensor or several, to a list of
    names.
    """
    is_one = isinstance(expand, str | Tensor) or not isinstance(expand, Iterable | None)
    items: Any = [expand] if is_one else () if expand is None else expand
    names = [
        x.node.name if isinstance(x, Tensor) else x.name if isinstance(x, Node) else x
        for x in items
    ]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"expand must list names of scopes or nodes, not {expand!r}")
    return names
