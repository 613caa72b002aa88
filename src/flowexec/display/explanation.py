"""`fx.explain_shape`: where each dimension of a tensor comes from, in words."""

from __future__ import annotations

from collections.abc import Iterator

from flowexec.core import dims as d
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.facts import is_stand_in
from flowexec.display import wording as w
from flowexec.display.shapes.lineage import Lineage, Loss, Origin
from flowexec.display.shapes.slots import Slot, shape_slots
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs
from flowexec.graph.tensor import Tensor, type_of

_MOST_STARTS, _MOST_LOSSES = 6, 3


class _Text(str):
    """As the value of a cell, it shows without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


def explain_shape(tensor: Tensor) -> str:
    """Where each dimension comes from; for an unknown one, where it was lost and how to pin it."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(
            f"explain_shape takes a tensor, not {tensor!r}; g.tensor(name) finds one by name"
        )
    lineage = Lineage()
    scalar = ", a scalar" * (tensor.shape.rank == 0)
    lines = [f"{tensor.name!r} is {type_of(tensor)}{scalar}"]
    for slot in shape_slots(tensor):
        what = "the rank" if slot.kind == "rank" else f"axis {slot.index}"
        if slot.size is None:
            lines.append(f"{what} is unknown")
            details = _tell_losses(lineage.losses(slot), lineage)
        else:
            lines.append(f"{what} is {slot.size}")
            details = _tell_origin(lineage.origin(slot))
        lines += [f"  {line}" for line in details]
    return _Text("\n".join(map(w.printable, lines)))


def _tell_origin(origin: Origin) -> Iterator[str]:
    end = origin.path[-1]
    if origin.starts:
        yield f"computed at {_named(end.tensor.node)} from"
        starts = sorted(origin.starts, key=lambda start: isinstance(start.size, int))
        yield from w.first_few([f"  {x.size}: {_start(x)}" for x in starts], _MOST_STARTS)
    else:
        yield f"from {_start(end)}"
    between = [slot.tensor.node for slot in origin.path[-2:0:-1]]
    if names := [repr(node.name) for node in dict.fromkeys(between)]:
        if len(names) > 4:
            names[2:-1] = [f"{len(names) - 3:,} more nodes"]
        yield f"by way of {', '.join(names)}"


def _start(slot: Slot) -> str:
    node = slot.tensor.node
    place = f"{slot.kind} {slot.index} of "
    if slot.kind == "element" and slot.tensor.shape.rank == 0:
        place = "the value of "
    if node.op == "Const":
        return f"{place}the constant {node.name!r}, {w.constant_text(slot.tensor)}"
    if node.op == "Placeholder":
        return f"{place}the {'parameter' if _is_parameter(node) else 'placeholder'} {node.name!r}"
    is_new = isinstance(slot.size, d.Symbolic) and slot.size.names.isdisjoint(
        name for x in node.inputs for name in x.shape.names
    )
    if is_new and node._def.module is None and is_stand_in(slot.size, node.name):
        return f"{place}{_named(node)}, where it got a name, as its expression grew too large"
    if is_new and node.op != "EnsureShape":
        return f"{place}{_named(node)}, where each run decides it"
    return f"{place}{_named(node)}, which sets it"


def _tell_losses(losses: list[Loss], lineage: Lineage) -> Iterator[str]:
    for loss in losses[:_MOST_LOSSES]:
        node = loss.slot.tensor.node
        if _is_parameter(node):
            node = lineage.holder_of(node.graph) or node
        if loss.is_repeat:
            yield f"a name alone may be lost again at {_named(node)}, which has {_inputs(node)}"
        else:
            yield f"lost at {_named(node)}: {_reason(loss, lineage)}"
        yield f"  created at {node.source}"
        yield f"  to pin it, {_cure(loss, lineage)}"
    if len(losses) > _MOST_LOSSES:
        yield f"and at {w.counted(len(losses) - _MOST_LOSSES, 'more place')}"


def _reason(loss: Loss, lineage: Lineage) -> str:
    slot, node = loss.slot, loss.slot.tensor.node
    if loss.value is not None:
        source = loss.value.tensor.node
        return f"it is read from the value of {_named(source)}, which inference does not know"
    if _is_parameter(node):
        if lineage.holder_of(node.graph):
            return "the loop's shape invariant leaves it open"
        return "it is a parameter of a subgraph, which has it from the node that holds it"
    if node.op in ("Placeholder", "PlaceholderWithDefault"):
        return f"it is declared as {node.outputs[0].shape}"
    if node._def.obstacle is not None:
        return f"it stands in for an imported node, as {node._def.obstacle}"
    if node.op == "MapRows":
        return (
            f"each row gives {node._attrs['body'].outputs[slot.tensor.index].shape}, its own size"
        )
    if branches := subgraphs(node):
        shapes = [str(branch.outputs[slot.tensor.index].shape) for branch in branches]
        return f"its branches give {' and '.join(shapes)}"
    if _declares_nothing(node):
        return "the op declares no shape for it, and has no shape function"
    if named := lineage.probe(node).needs_numbers(slot):
        sizes = list(dict.fromkeys(str(x.size) for x in named))
        verb = "is a number" if len(sizes) == 1 else "are numbers"
        return f"with {_inputs(node)}, it is known only once {_listing(sizes)} {verb}"
    asked = [node.inputs[index] for index in dict.fromkeys(node._asked_for_shapes)]
    if unknown := [x for x in asked if x._facts.known_value is None]:
        names = _listing([repr(w.short_name(x)) for x in unknown])
        return f"it depends on the value of {names}, which inference does not know"
    return f"the op does not tell it from {_inputs(node)}"


def _cure(loss: Loss, lineage: Lineage) -> str:
    tensor, node = loss.slot.tensor, loss.slot.tensor.node
    shape = _pinned(loss.slot)
    if _is_parameter(node) and lineage.holder_of(node.graph):
        return f"give that variable the shape {shape} in shape_invariants"
    if node.op == "Placeholder" and not _is_parameter(node):
        return f"declare the placeholder with the shape {shape}"
    cure = f"use fx.ensure_shape(t, {shape}) in place of t, the tensor {tensor.name!r}"
    return cure + "; or declare the shape in the op's outputs" * _declares_nothing(node)


def _pinned(slot: Slot) -> str:
    """Its tensor's shape as a user would write it, with a new name in its place."""
    shape = slot.tensor.shape
    if shape.dims is None:
        return "[<a size or name for each axis>]"
    # One name is one size in a step, so it must be new to the graph.
    taken = {x for node in slot.tensor.graph.nodes for y in node.outputs for x in y.shape.names}
    fresh = next(x for i in range(len(taken) + 1) if (x := f"size{i or ''}") not in taken)
    dims: list[int | str | None] = []
    for dim in shape.dims:
        is_writable = isinstance(dim, d.Symbolic) and all(map(str.isidentifier, dim.names))
        dims.append(dim if isinstance(dim, int) else str(dim) if is_writable else None)
    dims[slot.index] = fresh
    return repr(dims)


def _declares_nothing(node: Node) -> bool:
    return node._def.shape_fn is None and not all(arg.pattern for arg in node._def.outputs)


def _is_parameter(node: Node) -> bool:
    return node.op == "Placeholder" and isinstance(node.graph, Subgraph)


def _named(node: Node) -> str:
    return f"{node.name!r} (op {node.op})"


def _inputs(node: Node) -> str:
    shapes = [str(x.shape) for x in node.inputs]
    return f"the input{'s' * (len(shapes) > 1)} {_listing(shapes)}" if shapes else "no inputs"


def _listing(items: list[str]) -> str:
    if len(items) > 4:
        items = [*items[:4], f"{len(items) - 4:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
