"""This module defines `fx.explain_shape`, which says where a tensor's dimensions come from."""

from __future__ import annotations

from collections.abc import Iterator

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types import dims as d
from flowexec.core.types.facts import is_generated_name
from flowexec.display import wording as w
from flowexec.display.shapes.advice import Adviser, named
from flowexec.display.shapes.lineage import Derivation, Lineage
from flowexec.display.shapes.slots import Slot, shape_slots
from flowexec.graph.subgraph import is_parameter
from flowexec.graph.tensor import Tensor, type_of

_MOST_STARTS = 6


class _Text(str):
    """A string that a notebook's cell shows without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


def explain_shape(tensor: Tensor) -> str:
    """Return text that says where each dimension of `tensor` comes from.

    For an unknown dimension, the text says where the size was lost and how to pin it.
    """
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(
            f"explain_shape takes a tensor, not {tensor!r}; g.tensor(name) finds one by name"
        )
    lineage = Lineage()
    adviser = Adviser(tensor, lineage)
    scalar = ", a scalar" * (tensor.shape.rank == 0)
    lines = [f"{tensor.name!r} is {type_of(tensor)}{scalar}"]
    for slot in shape_slots(tensor):
        what = "the rank" if slot.kind == "rank" else f"axis {slot.index}"
        if slot.size is None:
            lines.append(f"{what} is unknown")
            details = adviser.lines(slot)
        else:
            lines.append(f"{what} is {slot.size}")
            details = _origin_lines(lineage.origin(slot))
        lines += [f"  {line}" for line in details]
    return _Text("\n".join(map(w.printable, lines)))


def _origin_lines(origin: Derivation) -> Iterator[str]:
    """Yield lines that say where a known size starts, and which nodes it passes through."""
    end = origin.path[-1]
    if origin.starts:
        yield f"computed at {named(end.tensor.node)} from"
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
    """Describe a slot in which a size starts."""
    node = slot.tensor.node
    place = f"{slot.kind} {slot.index} of "
    if slot.kind == "element" and slot.tensor.shape.rank == 0:
        place = "the value of "
    if node.op == "Const":
        return f"{place}the constant {node.name!r}, {w.constant_text(slot.tensor)}"
    if node.op == "Placeholder":
        return f"{place}the {'parameter' if is_parameter(node) else 'placeholder'} {node.name!r}"
    is_new = isinstance(slot.size, d.Symbolic) and slot.size.names.isdisjoint(
        name for x in node.inputs for name in x.shape.names
    )
    if is_new and node._def.module is None and is_generated_name(slot.size, node.name):
        return f"{place}{named(node)}, where it got a name, as its expression grew too large"
    if is_new and node.op != "EnsureShape":
        return f"{place}{named(node)}, where each run decides it"
    return f"{place}{named(node)}, which sets it"
