"""Describe a plan as text."""

from __future__ import annotations

import textwrap

from flowexec.compiler.fusion.pieces import (
    Attention,
    Control,
    FusedLoop,
    Piece,
    SizeArithmetic,
    piece_nodes,
)
from flowexec.compiler.nesting import Nested
from flowexec.compiler.plan import Plan, Unit
from flowexec.devices import CPU
from flowexec.graph.node import Node, node_names


def explain(plan: Plan) -> str:
    """Return the plan's rewrites and units, with the generated source of each region."""
    lines = [f"{rule}: {node_names(nodes)}" for rule, nodes in plan.rewrites.items()]
    after: dict[Unit, list[str]] = {unit: [] for unit in plan.units}
    for unit in plan.units:
        for successor in unit.successors:
            after[successor].append(f"#{unit.index}")
    for unit in plan.units:
        waits = f", after {' '.join(after[unit])}" if after[unit] else ""
        if unit.region is None:
            how = "launched" if unit.launched else "inline"
            if unit.chain is None:
                kind = "subgraphs" if unit.nested else "kernel"
                what = f"{kind}{waits}: {unit.nodes[0].name!r} (op {unit.nodes[0].op})"
            else:
                what = f"chain of native C or C++ kernels{waits}: {node_names(unit.nodes)}"
            lines.append(f"#{unit.index} {how} {what}")
            lines += _subgraphs(unit.nodes[0], unit.nested)
            continue
        lines.append(f"#{unit.index} region{waits}: {node_names(unit.nodes)}")
        for name, call in unit.region.routine.calls.items():
            lines.append(f"    {name} is one compiled call of:")
            lines += [textwrap.indent(_described(x), " " * 8) for x in call.segment.pieces]
            lines += [textwrap.indent(call.code.listing, " " * 12)] * bool(call.code.listing)
        lines += [textwrap.indent(x.note, "    ") for x in unit.region.instructions if x.note]
        lines.append(textwrap.indent(unit.region.routine.source.rstrip(), "    "))
        compiled = {x for call in unit.region.routine.calls.values() for x in call.instructions}
        for instruction in [x for x in unit.region.instructions if x not in compiled]:
            lines += _subgraphs(instruction.node, instruction.nested)
    return "\n".join(lines)


def _described(piece: Piece) -> str:
    ops = " ".join(x.op for x in piece_nodes(piece))
    first = piece.instructions[0]
    if isinstance(piece, SizeArithmetic):
        return f"worked out from the shapes: {ops}"
    if isinstance(piece, FusedLoop):
        where = "" if first.kernel.device == CPU else f" on {first.kernel.device}"
        return f"a fused loop{where}: {ops}"
    if isinstance(piece, Attention):
        return f"attention: {ops}"
    if isinstance(piece, Control):
        lines = [f"compiled control flow: {ops}"]
        for attr, body in piece.bodies.items():
            lines.append(f"    {attr} of {first.node.name!r}:")
            lines += [textwrap.indent(_described(x), " " * 8) for x in body]
        return "\n".join(lines)
    return f"a view: {ops}" if first.builtin and first.builtin.is_view else f"a kernel: {ops}"


def _subgraphs(node: Node, nested: Nested | None) -> list[str]:
    """Return a description of the plan of each of a node's subgraphs."""
    if nested is None:
        return []
    how = "plain Python loop" if nested.kernel.repeats else "plain call"
    return [
        f"    {attr} of {node.name!r}, {f'in a {how}' if nested.regions else 'scheduled'}:\n"
        + textwrap.indent(explain(plan), " " * 8)
        for attr, plan in nested.plans.items()
    ]
