"""Following a size back through a graph and its subgraphs, to where it starts or is lost."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from flowexec.display import traits
from flowexec.display.shapes.probing import Probe, Step
from flowexec.display.shapes.slots import Slot, element_slots, shape_slots
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs


@dataclass
class Derivation:
    """A known size is copied along `path`. At its end it starts, or is computed from `starts`."""

    path: list[Slot]
    starts: list[Slot] = field(default_factory=list)


class Loss(NamedTuple):
    """`slot` is unknown, because of the `value` that it is read from if that is given.

    A loss `is_repeat` if the size is unknown on its way in too, and a name would not get through.
    """

    slot: Slot
    value: Slot | None = None
    is_repeat: bool = False


class Lineage:
    def __init__(self) -> None:
        # The walk goes to and fro, but keeps to a few nodes at a time.
        self.probe = functools.lru_cache(maxsize=4096)(Probe)
        self._holders: dict[Graph, Node] = {}

    def origin(self, slot: Slot) -> Derivation:
        origin = Derivation([slot])
        while (step := self._step(origin.path[-1])).how == "copied" and step.sources:
            origin.path.append(step.sources[0])
        pending, seen = deque(step.sources), set(step.sources)
        while pending:
            sources = self._step(slot := pending.popleft()).sources
            if not sources:
                origin.starts.append(slot)
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return origin

    def losses(self, slot: Slot) -> list[Loss]:
        """The first losses, then the repeats in the order in which the size would meet them."""
        firsts: dict[Slot, Loss] = {}
        repeats: list[Loss] = []
        # Each with the slot of a shape that it is on the way to, since a value has no size to pin.
        pending, seen = deque([(slot, slot)]), {slot}
        while pending:
            slot, shape_slot = pending.popleft()
            shape_slot = shape_slot if slot.kind == "element" else slot
            how, sources = self._step(slot)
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
            for source in self._step(reader := pending.popleft()).sources:
                if source not in readers:
                    readers[source] = reader
                    pending.append(source)
        path = [lost]
        while path[-1] != slot:
            path.append(readers[path[-1]])
        return path[::-1]

    def holder_of(self, graph: Graph) -> Node | None:
        """The node that holds a subgraph, if the walk came in through it."""
        return self._holders.get(graph)

    def _step(self, slot: Slot) -> Step:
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
        return Step("copied", [source for source in sources if _agrees(source, slot)])

    def _put_in_list(self, slot: Slot) -> Slot | None:
        """Return the nearest slot of that size among what made the list that a node reads."""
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
    """An imported loop's variable may start with another rank than it is declared with."""
    is_there = source.kind != "axis" or source.index < len(source.tensor.shape)
    return is_there and source.size == slot.size
