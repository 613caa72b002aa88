"""This module says in words where an unknown size was lost, and how to pin it.

Users cannot edit the nodes of a model's file, so advice for those is about the model's inputs or
results.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator

from flowexec.core.types import dims as d
from flowexec.core.types.shapes import Shape
from flowexec.display import traits
from flowexec.display import wording as w
from flowexec.display.shapes.declaring import InputSearch
from flowexec.display.shapes.lineage import Lineage, Loss
from flowexec.display.shapes.slots import Slot
from flowexec.graph.endpoints import INPUT_OPS
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_nodes, is_parameter, subgraphs
from flowexec.graph.tensor import Tensor, short_name

_MOST_LOSSES = 3
_ANY_SHAPE = "[<a size or name for each axis>]"
# A call of a function passes its results through nodes of this name.
_RESULT_NAME = re.compile(r".*/result(_\d+)?")


class Adviser:
    """The source of explanations for the unknown sizes of one tensor."""

    def __init__(self, tensor: Tensor, lineage: Lineage) -> None:
        self._graph, self._lineage = tensor.graph, lineage
        self._search = InputSearch(tensor, self._name_for)
        self._names: dict[Slot, str] = {}
        ends = self._graph._endpoints
        self._model_inputs = {x: name for name, x in ends.inputs.items()} if ends else {}
        self._model_outputs = {x: name for name, x in ends.outputs.items()} if ends else {}
        # A saved graph that is loaded as a model has nodes with no origin.
        later = set(self._graph.nodes[ends.last._index + 1 :]) if ends else set()
        nodes = all_nodes(self._graph) if ends else ()
        self._loaded = set(itertools.takewhile(lambda node: node not in later, nodes))

    def lines(self, target: Slot) -> Iterator[str]:
        """Yield each place where the size was lost, with what to do about it."""
        losses = self._lineage.losses(target)
        firsts = [loss for loss in losses if not loss.is_repeat]
        is_in_model = any(self._is_in_file(loss.slot.tensor.node) for loss in losses)
        if found := self._search.find(target, {x.slot for x in firsts}, may_rename=is_in_model):
            # If naming the inputs' sizes is enough, the size was never known, so the inputs are
            # reported as the loss.
            inputs = {slot.tensor: Loss(slot) for slot in found.unknown}
            yield from self._listed([*inputs.values()] or firsts)
            shapes = {x: _written(shape, x.shape) for x, shape in found.shapes.items()}
            condition = " if the sizes are equal" * (found.needs == "equal")
            yield f"  to pin it{condition}, {self._give(shapes)}"
            return
        own = [loss for loss in firsts if self._can_be_pinned(loss.slot.tensor.node)]
        theirs = [loss for loss in firsts if loss not in own]
        repeats = [] if theirs else self._real_repeats(target, own, losses)
        blocked = [loss for loss in repeats if self._is_in_file(loss.slot.tensor.node)]
        yield from self._listed(own + [x for x in repeats if x not in blocked], with_fixes=True)
        if theirs or blocked:
            yield from self._listed(theirs or blocked)
            yield f"  {self._pin_result(target, (theirs or blocked)[0])}"

    def _real_repeats(self, target: Slot, firsts: list[Loss], losses: list[Loss]) -> list[Loss]:
        """Return the places where the size would be lost again after the earlier losses are
        pinned.
        """
        pins: dict[Tensor, Shape] = {}
        found: list[Loss] = []
        latest = firsts
        while len(found) < _MOST_LOSSES and all(x.slot.kind == "axis" for x in latest):
            for slot, *_ in latest:
                sizes = list(pins.get(slot.tensor, slot.tensor.shape))
                sizes[slot.index] = d.named(self._name_for(slot))
                pins[slot.tensor] = Shape(sizes)
            trial = self._search.trial(dict(pins))
            latest = [x for x in losses if x.is_repeat and not trial.knows(x.slot)][:1]
            if not (trial.fits and latest) or trial.knows(target):
                break
            found += latest
        return found

    def _listed(self, losses: list[Loss], with_fixes: bool = False) -> Iterator[str]:
        """Yield lines for the first few losses: where each is, why, and optionally how to fix
        it.
        """
        for loss in losses[:_MOST_LOSSES]:
            node = loss.slot.tensor.node
            if is_parameter(node):
                node = self._lineage.holder_of(node.graph) or node
            if loss.is_repeat:
                yield f"a name alone is lost again at {named(node)}, which has {_inputs(node)}"
            else:
                yield f"lost at {named(node)}: {self._reason(loss)}"
            if not self._is_in_file(node):
                yield f"  created at {node.source}"
            if with_fixes:
                yield f"  to pin it, {self._fix(loss.slot)}"
        if len(losses) > _MOST_LOSSES:
            yield f"and at {w.counted(len(losses) - _MOST_LOSSES, 'more place')}"

    def _reason(self, loss: Loss) -> str:
        """Say why the size is unknown at `loss`."""
        slot, node = loss.slot, loss.slot.tensor.node
        if loss.value is not None:
            source = loss.value.tensor.node
            return f"it is read from the value of {named(source)}, which inference does not know"
        if is_parameter(node):
            if not self._lineage.holder_of(node.graph):
                return "it is a parameter of a subgraph, which has it from the node that holds it"
            if self._is_in_file(node):
                return "the loop may change it from one iteration to the next"
            return "the loop's shape invariant leaves it open"
        if node.op in INPUT_OPS:
            return f"it is declared as {node.outputs[0].shape}"
        if node._def.obstacle is not None:
            return f"it stands in for an imported node, as {node._def.obstacle}"
        if node.op == "MapRows":
            row = node._attrs["body"].outputs[slot.tensor.index]
            return f"each row gives {row.shape}, its own size"
        if branches := subgraphs(node):
            shapes = [str(branch.outputs[slot.tensor.index].shape) for branch in branches]
            return f"its branches give {' and '.join(shapes)}"
        if _declares_nothing(node):
            return "the op declares no shape for it, and has no shape function"
        if symbolic := self._lineage.probe(node).needs_numbers(slot):
            sizes = list(dict.fromkeys(str(x.size) for x in symbolic))
            verb = "is a number" if len(sizes) == 1 else "are numbers"
            return f"with {_inputs(node)}, it is known only once {_listing(sizes)} {verb}"
        asked = [node.inputs[index] for index in dict.fromkeys(node._asked_for_shapes)]
        if unknown := [x for x in asked if x._facts.known_value is None]:
            names = _listing([repr(short_name(x)) for x in unknown])
            return f"it depends on the value of {names}, which inference does not know"
        return f"the op does not tell it from {_inputs(node)}"

    def _fix(self, slot: Slot) -> str:
        """Say how to pin a slot whose node the user can change."""
        tensor, node, shape = slot.tensor, slot.tensor.node, self._pinned(slot)
        if is_parameter(node) and self._lineage.holder_of(node.graph):
            return f"give that variable the shape {shape} in shape_invariants"
        if _is_input(node) or node._def.obstacle is not None:
            return self._give({tensor: shape})
        fix = f"use fx.ensure_shape(t, {shape}) in place of t, the tensor {tensor.name!r}"
        return fix + "; or declare the shape in the op's outputs" * _declares_nothing(node)

    def _give(self, shapes: dict[Tensor, str]) -> str:
        """Say how to give tensors these shapes, which depends on how each came into the graph."""
        loaded = {x: shape for x, shape in shapes.items() if x in self._model_inputs}
        rest = {x: shape for x, shape in shapes.items() if x not in loaded}
        imported = {x: shape for x, shape in rest.items() if self._is_in_file(x.node)}
        ways = []
        if loaded:
            items = [f"{self._model_inputs[x]!r}: {shape}" for x, shape in loaded.items()]
            ways.append(f"give fx.load_model shapes={{{', '.join(items)}}}")
        if imported:
            items = [
                f"{short_name(x)!r}: fx.placeholder({str(x.dtype)!r}, {shape})"
                for x, shape in imported.items()
            ]
            way = f"give fx.import_graph_def input_map={{{', '.join(items)}}}"
            ways.append(way + ", less any prefix" * self._may_have_prefix)
        for x, shape in rest.items():
            if x not in imported:
                which = f" {x.node.name!r}" * (
                    len(shapes) > 1 or not traits.is_partly_unknown(x.shape)
                )
                ways.append(f"declare the placeholder{which} with the shape {shape}")
        return ", and ".join(ways)

    def _pin_result(self, target: Slot, loss: Loss) -> str:
        """Say how to pin a size that is lost inside a model, by an `ensure_shape` on its result."""
        if isinstance(self._graph, Subgraph):
            return "it lies inside a model; explain a result of the node that holds this subgraph"
        start = "no shape of an input settles it; to pin it, use fx.ensure_shape"
        path = self._lineage.path(target, loss.slot)
        result = next((x for x in path if self._is_result(x.tensor.node)), target)
        if result.kind == "element" or result.tensor.graph is not self._graph:
            result = target
        # The caller of a model has names of its own for the model's sizes.
        shape = self._pinned(result, keeps_names=result.tensor not in self._model_outputs)
        if (name := self._model_outputs.get(result.tensor)) is not None:
            return f"{start}(t, {shape}) in place of t, the model's result {name!r}"
        if result is target and target.tensor.node in self._loaded:
            return f"{start} on those of the model's results that have this size"
        return f"{start}(t, {shape}) in place of t, the tensor {result.tensor.name!r}"

    def _is_in_file(self, node: Node) -> bool:
        return node._origin is not None or node in self._loaded

    def _is_result(self, node: Node) -> bool:
        """Return whether a node is in a model's file, or passes on the result of a call to one."""
        is_returned = node.op == "Identity" and _RESULT_NAME.fullmatch(node.name)
        return self._is_in_file(node.inputs[0].node if is_returned else node)

    def _can_be_pinned(self, node: Node) -> bool:
        """Return whether the user wrote the node, or can replace it as the file is read."""
        is_replaceable = node._def.obstacle is not None and not isinstance(node.graph, Subgraph)
        return not self._is_in_file(node) or _is_input(node) or is_replaceable

    @functools.cached_property
    def _may_have_prefix(self) -> bool:
        """Whether the imported nodes may have a name prefix that they lack in their file."""
        return all("/" in x.name for x in self._graph.nodes if x._origin is not None)

    @functools.cached_property
    def _new_names(self) -> Iterator[str]:
        """Size names that the graph does not use. Reusing a name would declare two sizes equal."""
        taken = {x for node in self._graph.nodes for y in node.outputs for x in y.shape.names}
        return (x for i in itertools.count() if (x := f"size{i or ''}") not in taken)

    def _name_for(self, slot: Slot) -> str:
        if slot not in self._names:
            self._names[slot] = next(self._new_names)
        return self._names[slot]

    def _pinned(self, slot: Slot, keeps_names: bool = True) -> str:
        """Return the shape of a slot's tensor as a user would write it, with a new name in the
        slot.
        """
        if (shape := slot.tensor.shape).dims is None:
            return _ANY_SHAPE
        sizes = [x if keeps_names or isinstance(x, int) else None for x in shape]
        sizes[slot.index] = d.named(self._name_for(slot))
        return _written(Shape(sizes), shape)


def _written(shape: Shape, before: Shape) -> str:
    """Return a shape as Python source, with a blank for each rank or number that was only a
    trial.
    """
    if before.dims is None:
        return _ANY_SHAPE

    def text(size: d.Dim, old: d.Dim) -> str:
        if isinstance(size, int):
            return str(size) if size == old else "<a number>"
        is_writable = size is not None and all(map(str.isidentifier, size.names))
        return repr(str(size) if is_writable else None)

    return f"[{', '.join(map(text, shape, before))}]"


def _is_input(node: Node) -> bool:
    return node.op in INPUT_OPS and not isinstance(node.graph, Subgraph)


def _declares_nothing(node: Node) -> bool:
    return node._def.shape_fn is None and not all(arg.pattern for arg in node._def.outputs)


def named(node: Node) -> str:
    return f"{node.name!r} (op {node.op})"


def _inputs(node: Node) -> str:
    shapes = [str(x.shape) for x in node.inputs]
    return f"the input{'s' * (len(shapes) > 1)} {_listing(shapes)}" if shapes else "no inputs"


def _listing(items: list[str]) -> str:
    if len(items) > 4:
        items = [*items[:4], f"{len(items) - 4:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
