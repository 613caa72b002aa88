"""This module attributes the time of traced steps to the parts of a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from flowexec.core.errors import InvalidArgumentError
from flowexec.display import wording as w
from flowexec.display.structure.describing import is_block
from flowexec.display.structure.ops import Importance, op_name_of
from flowexec.display.structure.parts import Part
from flowexec.display.structure.tree import Tree
from flowexec.display.trace_summary import duration
from flowexec.graph.node import Node
from flowexec.graph.subgraph import subgraphs
from flowexec.scheduler.watching.spans import Recorder, TracedStep

_LAYERS_SHOWN = 3


class Times:
    """The mean time per step of each leaf. The time of fused nodes counts for their main node."""

    def __init__(self, tree: Tree, trace: object) -> None:
        if not isinstance(trace, Recorder):
            raise InvalidArgumentError(f"trace must be an fx.Trace, not {trace!r}")
        nodes = {node.name: node for node in tree.leaf_of}
        graphs = {None, *(id(node.graph) for node in tree.leaf_of)}
        steps = [x for x in trace.steps if x._graph_id in graphs and _ran(x, nodes)]
        if not steps:
            raise InvalidArgumentError(
                "the trace has no step of this graph; pass it as trace= to a run of it first"
            )
        whole: dict[Node, float] = defaultdict(float)
        for span in (span for step in steps for span in step.spans if span.name in nodes):
            whole[nodes[span.name]] += (span.end - span.start) / len(steps)
        self._leaves: dict[Part, float] = defaultdict(float)
        self._ops: dict[str, float] = defaultdict(float)
        for node, seconds in whole.items():
            # A holder's span includes the spans of its subgraphs, which are counted separately.
            own = max(seconds - _time_inside(node, whole), 0)
            self._leaves[tree.leaf_of[node]] += own
            self._ops[op_name_of(node)] += own
        self._root, self._total = tree.root, sum(self._leaves.values())
        self._steps, self._dropped = len(steps), sum(step.dropped for step in steps)

    def seconds(self, part: Part) -> float:
        return sum(self._leaves.get(leaf, 0) for leaf in part.leaves)

    def share(self, part: Part) -> float:
        return self.seconds(part) / (self._total or 1)

    def notes(self, most_ops: int | None = None) -> list[str]:
        """Return lines that give the total, and the shares of the slowest layers and of each op."""
        shares = [(word, seconds / (self._total or 1)) for word, seconds in self._ops.items()]
        ranked = sorted(shares, key=lambda pair: -pair[1])
        if len(rest := ranked[most_ops:] if most_ops else []) > 1:
            ranked[most_ops:] = [(f"{len(rest)} others", sum(share for _, share in rest))]
        layers = sorted(
            filter(self.seconds, _layers_in(self._root)), key=self.seconds, reverse=True
        )
        mean = f", the mean of {self._steps:,} steps" * (self._steps > 1)
        named = [f"{w.clip(x.name, 60)} {percent(self.share(x))}" for x in layers[:_LAYERS_SHOWN]]
        return [
            f"time in nodes: {duration(self._total)}{mean}",
            f"slowest: {', '.join(named)}",
            f"by op: {', '.join(f'{word} {percent(share)}' for word, share in ranked)}",
            *[f"the trace was full, and left out {w.counted(self._dropped, 'span')}"]
            * bool(self._dropped),
        ]


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def _layers_in(group: Part) -> Iterator[Part]:
    """Yield the largest named parts that are each one layer."""
    for part in group.children:
        is_named = part.kind in ("scope", "layer") or (
            part.kind == "holder" and not part.is_user_made
        )
        is_layer = is_named and not is_block(part) and not _has_several_user_layers(part)
        yield from [part] if is_layer or not part.children else _layers_in(part)


def _has_several_user_layers(part: Part) -> bool:
    """Return whether a part has several of the user's own ops that are each a layer."""
    return (
        sum(leaf.is_user_made and leaf.importance >= Importance.PRODUCT for leaf in part.leaves) > 1
    )


def _ran(step: TracedStep, nodes: dict[str, Node]) -> bool:
    """Return whether a step ran these nodes, and not those of another function of its graph."""
    known = sum(
        name in nodes and nodes[name].op == op
        for span in step.spans
        for name, op in zip(span.nodes, span.ops, strict=True)
    )
    return 2 * known > sum(len(span.nodes) for span in step.spans)


def _time_inside(holder: Node, whole: dict[Node, float]) -> float:
    """Return the time that the nodes of a holder's subgraphs took."""
    inner = (node for subgraph in subgraphs(holder) for node in subgraph.nodes)
    return sum(whole[node] if node in whole else _time_inside(node, whole) for node in inner)
