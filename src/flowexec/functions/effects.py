"""Make a traced function's side effects run, and run in order, as they would in plain Python.

The *effects* are writes to variables, assertions, emits, and users' ops that have no outputs. No
result depends on them, so they would otherwise be pruned. Control inputs keep the uses of each
variable in the order that they were written in, and keep an effect from running before an earlier
assertion. The compiler orders the emits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import nodes_needed_by, subgraphs
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control.batching import refuse_mixing
from flowexec.kernels.control.subgraph_ops import EMIT, emits
from flowexec.kernels.state.variables import CELL
from flowexec.kernels.state.variables import OPS as VARIABLE_OPS


def keep_effects(graph: Graph, inputs: Iterable[Tensor], ends: Sequence[Node]) -> list[Node]:
    """Return the effects in `graph`, which must run as well as the result's nodes in `ends`.

    This adds control inputs to the graph, so call it before any step has been planned.
    """
    fed, effects = set(inputs), []
    blocked: set[Node] = set()
    for node in graph.nodes:
        is_unfed = node.op == "Placeholder" and node.outputs[0] not in fed
        sources = [*(x.node for x in node.inputs), *node.control_inputs]
        if is_unfed or node._def.obstacle or not blocked.isdisjoint(sources):
            blocked.add(node)
        # An imported graph may have assertions about a part that this function cannot run.
        is_unused = node in blocked and not (node._def.has_effects or emits(node))
        if not is_unused and (_holds_effects(node) or _is_effect(node)):
            effects.append(node)
    _order_after_assertions(effects)
    _order_variables(nodes_needed_by([], [*ends, *effects], fed))
    return effects


def _is_effect(node: Node) -> bool:
    op = node._def
    is_built_in = op.writes_a_variable or op.name in ("Assert", EMIT)
    return is_built_in or (op.has_effects and not node.outputs)


def _holds_effects(node: Node) -> bool:
    """Keep the effects of the node's subgraphs, and return whether there are any."""
    found = False
    for inner in subgraphs(node):
        ends = [*(x.node for x in inner.outputs), *inner.targets]
        needed = set(inner.needed_nodes())
        effects = keep_effects(inner, inner.inputs, ends)
        inner.targets += [x for x in effects if x not in needed]
        found = found or bool(effects)
    if found and node.op == "Batched":
        refuse_mixing(node)  # The check at build time saw only the nodes that the results need.
    return found


def _order_after_assertions(effects: Sequence[Node]) -> None:
    # Each assertion runs after the earlier ones, so waiting for the latest is enough.
    latest: list[Node] = []
    for node in effects:
        _add_control_inputs(node, latest)
        if _asserts(node):
            latest = [node]


def _asserts(node: Node) -> bool:
    held = (x for inner in subgraphs(node) for x in inner.needed_nodes())
    return node.op == "Assert" or any(map(_asserts, held))


def _add_control_inputs(node: Node, earlier: Sequence[Node]) -> None:
    node.control_inputs = tuple(dict.fromkeys([*node.control_inputs, *earlier]))


def _order_variables(nodes: Sequence[Node]) -> None:
    """Make each use of a variable wait for the last write, and each write for earlier reads."""
    last_write: dict[Tensor, Node] = {}
    reads_since: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for cell, writes in _cells_used(node).items():
            earlier = [last_write[cell]] if cell in last_write else []
            if writes:
                earlier += reads_since.pop(cell, [])
                last_write[cell] = node
            else:
                reads_since[cell].append(node)
            _add_control_inputs(node, earlier)


def _cells_used(node: Node) -> dict[Tensor, bool]:
    """Return the node's inputs that are variables' cells, and whether it writes to each."""
    if node.op in VARIABLE_OPS and node.op != CELL:
        return {node.inputs[0]: node._def.writes_a_variable}
    cells: dict[Tensor, bool] = {}
    for inner in subgraphs(node):
        outer = inner.arguments_in(node)
        for user in inner.needed_nodes():
            for cell, writes in _cells_used(user).items():
                if cell in outer:
                    cells[outer[cell]] = writes or cells.get(outer[cell], False)
    return cells
