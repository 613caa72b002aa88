"""This module follows a size back through a graph and its subgraphs to where it starts or is
lost.
"""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from flowexec.display import traits
from flowexec.display.shapes.probing import Dependence, Probe
from flowexec.display.shapes.slots import Slot, element_slots, shape_slots
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs


@dataclass
class Derivation:
    """Where a known size comes from.

    The size is copied along `path`. It originates in the last slot, or is computed there from
    `starts`.
    """

    path: list[Slot]
    starts: list[Slot] = field(default_factory=list)


class Loss(NamedTuple):
    """A place where a size becomes unknown.

    If the size is read from a tensor's unknown value, `value` is that element. `is_repeat` means
    that the size was already unknown in the node's inputs, and that naming it there would not help.
    """

    slot: Slot
    value: Slot | None = None
    is_repeat: bool = False


class Lineage:
    """A walker that follows sizes backward, and caches what it learns about each node."""

    def __init__(self) -> None:
        # The walk revisits nodes, but works on only a few at a time.
        self.probe = functools.lru_cache(maxsize=4096)(Probe)
        self._holders: dict[Graph, Node] = {}

    def origin(self, slot: Slot) -> Derivation:
        """Return where the known size in `slot` comes from."""
        origin = Derivation([slot])
        while (
            dependence := self._dependence(origin.path[-1])
        ).how == "copied" and dependence.sources:
            origin.path.append(dependence.sources[0])
        pending, seen = deque(dependence.sources), set(dependence.sources)
        while pending:
            sources = self._dependence(slot := pending.popleft()).sources
            if not sources:
                origin.starts.append(slot)
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return origin

    def losses(self, slot: Slot) -> list[Loss]:
        """Return where an unknown size is first lost, and then its repeated losses in flow
        order.
        """
        firsts: dict[Slot, Loss] = {}
        repeats: list[Loss] = []
        # Each slot is paired with the shape slot that it feeds, since an element has no size to
        # pin.
        pending, seen = deque([(slot, slot)]), {slot}
        while pending:
            slot, shape_slot = pending.popleft()
            shape_slot = shape_slot if slot.kind == "element" else slot
            how, sources = self._dependence(slot)
            if not sources:
                value = slot if slot.kind == "element" else None
                firsts.setdefault(shape_slot, Loss(shape_slot, value))
            elif how == "blocked" and slot.kind != "element":
                repeats.append(Loss(slot, is_repeat=True))
            pending += [(source, shape_slot) for source in sources if source not in seen]
            seen.update(sources)
        return [*firsts.values(), *(loss for loss in repeats[::-1] if loss.slot not in firsts)]

    def path(self, slot: Slot, lost: Slot) -> list[Slot]:
        """Return the slots by which an unknown size leads back from `slot` to `lost`."""
        pending, readers = deque([slot]), {slot: slot}
        while lost not in readers:
            for source in self._dependence(reader := pending.popleft()).sources:
                if source not in readers:
                    readers[source] = reader
                    pending.append(source)
        path = [lost]
        while path[-1] != slot:
            path.append(readers[path[-1]])
        return path[::-1]

    def holder_of(self, graph: Graph) -> Node | None:
        """Return the node that holds a subgraph, or None unless the walk entered it through that
        node.
        """
        return self._holders.get(graph)

    def _dependence(self, slot: Slot) -> Dependence:
        """Return the slots that `slot` directly depends on, crossing into and out of subgraphs."""
        node = slot.tensor.node
        if node._def.function_attrs:
            self._holders.update(dict.fromkeys(subgraphs(node), node))
            sources = _into_subgraphs(slot)
        elif node.op == "Placeholder":
            sources = self._out_of_subgraph(slot)
        elif node.op == "EnsureShape" and slot.moved(node.inputs[0]).size == slot.size:
            sources = [slot.moved(node.inputs[0])]
        elif slot.size is None:
            return self.probe(node).unknown(slot)
        elif node.op.startswith("TensorList") and (source := self._put_in_list(slot)):
            sources = [source]
        else:
            return self.probe(node).known(slot)
        return Dependence("copied", [source for source in sources if _agrees(source, slot)])

    def _put_in_list(self, slot: Slot) -> Slot | None:
        """Return the nearest slot of the same size among the tensors that built a node's
        TensorList.
        """
        pending, seen = deque([slot.tensor]), {slot.tensor}
        while pending:
            node = (tensor := pending.popleft()).node
            sources = list(node.inputs)
            if node._def.function_attrs:
                self._holders.update(dict.fromkeys(held := subgraphs(node), node))
                ends = [node._attrs["body"]] if node.op == "While" else held
                sources = [graph.outputs[tensor.index] for graph in ends]
            elif node.op == "Placeholder":
                sources = [x.tensor for x in self._out_of_subgraph(Slot(tensor, "rank"))]
            elif node.op == "IdentityN":
                sources = [node.inputs[tensor.index]]
            for x in sources:
                if x._facts.items is None:
                    slots = shape_slots(x) + element_slots(x)
                    if found := [y for y in slots if y.kind != "rank" and y.size == slot.size]:
                        return found[0]
                elif x not in seen:
                    seen.add(x)
                    pending.append(x)
        return None

    def _out_of_subgraph(self, slot: Slot) -> list[Slot]:
        """Return the slot outside a subgraph that a parameter's slot gets its size from, in a
        list.
        """
        parameter, graph = slot.tensor, slot.tensor.graph
        if not isinstance(graph, Subgraph):
            return []
        if (holder := self._holders.get(graph)) is None:
            return [slot.moved(outer) for outer, x in graph.captures.items() if x is parameter]
        index = next(index for index, x in enumerate(graph.inputs) if x is parameter)
        argument, is_whole = (
            traits.arguments(holder, graph)[index],
            index in traits.passed_on(holder),
        )
        if slot.kind == "element" and not is_whole:
            return []
        return [slot.moved(argument, axes=int(holder.op == "MapRows" and not is_whole))]


def _into_subgraphs(slot: Slot) -> list[Slot]:
    """Return the slots that a slot of a holder's output gets its size from."""
    node, index = slot.tensor.node, slot.tensor.index
    if slot.kind == "element":
        return []
    if node.op == "While":
        return [slot.moved(node._attrs["body"].inputs[index])]
    if node.op != "MapRows":
        return [slot.moved(branch.outputs[index]) for branch in subgraphs(node)]
    if slot.kind == "axis" and slot.index == 0:
        return [slot.moved(rows) for rows in node.inputs[: len(node._attrs["Trows"])]]
    return [slot.moved(node._attrs["body"].outputs[index], axes=-1)]


def _agrees(source: Slot, slot: Slot) -> bool:
    """Return whether `source` exists and has the size of `slot`.

    An imported loop's variable may start with another rank than it is declared with.
    """
    is_there = source.kind != "axis" or source.index < len(source.tensor.shape)
    return is_there and source.size == slot.size
