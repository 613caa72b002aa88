"""This module estimates the peak memory of a step that runs its nodes in order."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from flowexec.core.types.shapes import Shape
from flowexec.display import traits
from flowexec.display.values import held_array
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_nodes, subgraphs
from flowexec.graph.tensor import Tensor


class Peak(NamedTuple):
    size: int
    node: Node | None


class Memory:
    """An estimate of a step's memory.

    `peak` counts the feeds and everything computed. It excludes `constants`, which is their total
    size, and the tensors in `left_out`, whose sizes are unknown.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[Tensor, Shape],
        needed: Collection[Node],
        outputs: Collection[Tensor],
    ) -> None:
        self._shapes, self._needed, self._outputs = shapes, needed, outputs
        self.constants = 0
        self.left_out: list[Tensor] = []
        # This maps each view to the tensor whose memory it shares.
        self.owners: dict[Tensor, Tensor] = {}
        self._transposed: set[Tensor] = set()
        self.peak = self._peak(graph)

    def bytes_of(self, tensor: Tensor) -> int | None:
        """Return a tensor's size in bytes, or None if it is unknown.

        An array of objects holds only references, so its size counts as unknown.
        """
        if tensor.node.op == "VariableCell":
            return held_array(tensor.node).nbytes
        size = self._shapes[tensor].size
        if not isinstance(size, int) or tensor.dtype.hasobject:
            return None
        return size * tensor.dtype.itemsize

    def _peak(self, graph: Graph) -> Peak:
        nodes = graph.nodes
        last_use = self._last_uses(graph)
        changes = [0] * (len(nodes) + 2)
        for tensor, last in last_use.items():
            if (size := self.bytes_of(tensor)) is None:
                self.left_out.append(tensor)
            elif tensor.node.op in ("Const", "VariableCell"):
                self.constants += size
            else:
                changes[0 if tensor.node.op == "Placeholder" else tensor.node._index] += size
                changes[last + 1] -= size
        peak = Peak(0, None)
        for node, held in zip(nodes, itertools.accumulate(changes), strict=False):
            if node in self._needed and (total := held + self._inner_peak(node)) > peak.size:
                peak = Peak(total, node)
        return peak

    def _last_uses(self, graph: Graph) -> dict[Tensor, int]:
        """Map each tensor that owns memory to the index of the last node that needs it or its
        views.
        """
        end, last_use = len(graph.nodes), {}
        parameters = set(graph.inputs) if isinstance(graph, Subgraph) else set()
        nodes = [node for node in graph.nodes if node in self._needed]
        for node in nodes:
            for x in node.outputs:
                if not self._note_view(x) and x not in parameters:
                    last_use[x] = node._index
            for x in node.inputs:
                if (owner := self.owners.get(x, x)) in last_use:
                    last_use[owner] = node._index
        for x in graph.outputs if isinstance(graph, Subgraph) else self._kept_to_the_end(nodes):
            if (owner := self.owners.get(x, x)) in last_use:
                last_use[owner] = end
        return last_use

    def _note_view(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is a view, and if so record the tensor that owns its memory."""
        source, op = traits.viewed_input(tensor), tensor.node.op
        if source is None or (op == "Reshape" and source in self._transposed):
            return False  # Elements that are out of order must be copied to be reshaped.
        if op == "Transpose" or source in self._transposed:
            self._transposed.add(tensor)
        self.owners[tensor] = self.owners.get(source, source)
        return True

    def _inner_peak(self, node: Node) -> int:
        """Return the peak inside a node's subgraphs, counting the rows that run concurrently."""
        inner = subgraphs(node)
        size = max((self._peak(subgraph).size for subgraph in inner), default=0)
        if node.op == "MapRows" and any(map(traits.is_async, all_nodes(inner[0]))):
            rows, limit = self._shapes[node.inputs[0]][0], node._attrs["limit"]
            size *= min(rows, limit) if isinstance(rows, int) else limit
        return size

    def _kept_to_the_end(self, nodes: list[Node]) -> list[Tensor]:
        """Return the results, and the feeds, which the caller holds."""
        used = {x.node for node in nodes for x in node.inputs}
        ends = [node for node in nodes if node not in used or node.op == "Placeholder"]
        return [*self._outputs, *(x for node in ends for x in node.outputs)]
