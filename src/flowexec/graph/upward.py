"""This module lets the methods of graphs and tensors call the layers above them.

`Graph.show`, for example, needs `display`. Each import here waits until its function is
called, which avoids import cycles and keeps `import flowexec` quick.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.core.types.dims import as_int

if TYPE_CHECKING:
    import networkx as nx

    from flowexec.display.drawing import Drawing as Drawing
    from flowexec.display.summary import Summary as Summary
    from flowexec.graph.endpoints import Ends
    from flowexec.graph.graph import Graph
    from flowexec.graph.node import Node
    from flowexec.graph.tensor import Tensor
    from flowexec.scheduler.watching.spans import Recorder as Recorder


def summary(
    graph: Graph,
    expand: object,
    trace: object,
    sizes: Mapping[str, Any],
    ends: Ends | None = None,
) -> Summary:
    from flowexec.display.summary import Summary
    from flowexec.display.view import View

    # A size may be named `expand` or `trace`. A number can mean nothing else for those keywords.
    if as_int(expand) is not None:
        expand, sizes = (), {**sizes, "expand": expand}
    if as_int(trace) is not None:
        trace, sizes = None, {**sizes, "trace": trace}
    return Summary(View(graph, ends, sizes, trace), expand)


def show(
    graph: Graph,
    around: object,
    depth: object,
    expand: object,
    trace: object,
    sizes: Mapping[str, Any],
    ends: Ends | None = None,
    signature: str = "",
) -> Drawing:
    from flowexec.display.drawing import Drawing

    return Drawing(graph, around, depth, expand, trace, sizes, ends, signature)


def node_html(node: Node) -> str:
    from flowexec.display.tensor_line import node_html

    return node_html(node)


def tensor_html(tensor: Tensor) -> str:
    from flowexec.display.tensor_line import tensor_html

    return tensor_html(tensor)


def to_networkx(graph: Graph) -> nx.MultiDiGraph[str]:
    from flowexec.display import export

    return export.to_networkx(graph)


def to_dot(graph: Graph) -> str:
    from flowexec.display import export

    return export.to_dot(graph)


def numpy_function(x: Tensor, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    from flowexec.numpy_api import call_function

    return call_function(x, function, args, kwargs)


def numpy_ufunc(
    x: Tensor, ufunc: Any, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    from flowexec.numpy_api import call_ufunc

    return call_ufunc(x, ufunc, method, inputs, kwargs)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    from flowexec.formats import saving

    saving.save(graph, path)
