"""Resolve fetches as users write them: tensors, nodes and names, in any nesting."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dtypes import Array
from flowexec.core.types.structure import flatten
from flowexec.functions.definition import repacker
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

# This puts the arrays of the fetched tensors, given in order, into the structure that was asked
# for.
Repack: TypeAlias = Callable[[list[Array]], Any]

_ONLY: Repack = operator.itemgetter(0)


def flatten_fetches(graph: Graph, fetches: Any) -> tuple[tuple[Tensor | Node, ...], Repack]:
    """Return the fetched tensors and nodes in order, and a function to repack their results."""
    if type(fetches) is Tensor and fetches.node.graph is graph:
        return (fetches,), _ONLY
    if type(fetches) is list and all(type(x) is Tensor and x.node.graph is graph for x in fetches):
        return tuple(fetches), list
    leaves: list[Any] = []
    rebuild = flatten(fetches, leaves)
    flat = tuple([_resolve(graph, leaf) for leaf in leaves])
    return flat, repacker(fetches, flat, rebuild)


def resolve_fetches(graph: Graph, fetches: Any) -> Any:
    """Return `fetches` with a tensor or a node in the place of each name."""
    leaves: list[Any] = []
    rebuild = flatten(fetches, leaves)
    return rebuild(_resolve(graph, leaf) for leaf in leaves)


def _resolve(graph: Graph, fetch: object) -> Tensor | Node:
    if isinstance(fetch, str):
        node = graph._by_name.get(fetch)
        return graph.node(fetch) if node is not None and not node.outputs else graph.tensor(fetch)
    if not isinstance(fetch, Tensor | Node):
        raise InvalidArgumentError(
            f"cannot fetch {reprlib.repr(fetch)}; fetch tensors, nodes or their names, alone or"
            " in lists, tuples and dicts"
        )
    if fetch.graph is not graph:
        raise InvalidArgumentError(f"cannot fetch {fetch!r}: it is not in this session's graph")
    return fetch
