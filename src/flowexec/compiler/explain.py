"""A plan as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from flowexec.compiler.plan import Plan, Unit
from flowexec.graph.node import Node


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
                what = f"kernel{waits}: {unit.nodes[0].name!r} (op {unit.nodes[0].op})"
            else:
                what = f"chain of native kernels{waits}: {node_names(unit.nodes)}"
            lines.append(f"#{unit.index} {how} {what}")
            continue
        lines.append(f"#{unit.index} region{waits}: {node_names(unit.nodes)}")
        for name, group, _ in unit.region.routine.loops:
            ops = " ".join(instruction.node.op for instruction in group.instructions)
            lines.append(f"    {name} is a fused native loop: {ops}")
        lines.append(textwrap.indent(unit.region.routine.source.rstrip(), "    "))
    return "\n".join(lines)


def node_names(nodes: Sequence[Node], most: int = 12) -> str:
    names = ", ".join(repr(node.name) for node in nodes[:most]) or "no nodes"
    return names if len(nodes) <= most else f"{names} and {len(nodes) - most} more"
