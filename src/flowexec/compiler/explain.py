"""A plan as text."""

from __future__ import annotations

import textwrap

from flowexec.compiler.nesting import Nested
from flowexec.compiler.plan import Plan, Unit
from flowexec.compiler.program import Instruction
from flowexec.compiler.statements import Group, Piece, instructions_of
from flowexec.graph.node import Node, node_names


def explain(plan: Plan) -> str:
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
                what = f"chain of native kernels{waits}: {node_names(unit.nodes)}"
            lines.append(f"#{unit.index} {how} {what}")
            lines += _subgraphs(unit.nodes[0], unit.nested)
            continue
        lines.append(f"#{unit.index} region{waits}: {node_names(unit.nodes)}")
        for name, segment in unit.region.routine.segments.items():
            lines.append(f"    {name} is one native call of:")
            lines += [f"        {_described(piece)}" for piece in segment.pieces]
        lines += [textwrap.indent(x.note, "    ") for x in unit.region.instructions if x.note]
        lines.append(textwrap.indent(unit.region.routine.source.rstrip(), "    "))
        for instruction in unit.region.instructions:
            lines += _subgraphs(instruction.node, instruction.nested)
    return "\n".join(lines)


def _described(piece: Piece) -> str:
    ops = " ".join(instruction.node.op for instruction in instructions_of(piece))
    if isinstance(piece, Instruction):
        return f"worked out from the shapes: {ops}"
    if isinstance(piece, Group):
        return f"a fused native loop: {ops}"
    kernel = piece.instructions[0].builtin
    return f"a view: {ops}" if kernel and kernel.is_view else f"a native kernel: {ops}"


def _subgraphs(node: Node, nested: Nested | None) -> list[str]:
    if nested is None:
        return []
    how = "plain Python loop" if nested.kernel.repeats else "plain call"
    return [
        f"    {attr} of {node.name!r}, {f'in a {how}' if nested.regions else 'scheduled'}:\n"
        + textwrap.indent(explain(plan), " " * 8)
        for attr, plan in nested.plans.items()
    ]
