"""Build a program from the nodes of a graph that the fetches need, each with its kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.core.errors import InvalidArgumentError, OpError, UnimplementedError
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.devices import CPU, Unplaced
from flowexec.graph.node import Node, node_error, node_names
from flowexec.graph.subgraph import Subgraph, nodes_needed_by
from flowexec.graph.tensor import Tensor


def _cpu_kernel(node: Node) -> KernelDef:
    return REGISTRY.kernel(node._def, CPU, node._attrs, node._generation)


def prune(
    fetches: Sequence[Tensor],
    targets: Sequence[Node],
    feeds: Sequence[Tensor],
    kernel_for: Callable[[Node], KernelDef] = _cpu_kernel,
) -> Program:
    """Return the program that computes `fetches` and runs `targets`, cut at `feeds`."""
    values = {tensor: Value(tensor) for tensor in feeds}
    instructions: dict[Node, Instruction] = {}
    kernels: dict[Hashable, KernelDef] = {}
    needed = nodes_needed_by(fetches, targets, set(feeds))
    if blocked := list(obstacles_among(needed)):
        raise _refusal(blocked)
    for node in needed:
        if node.op == "Placeholder":
            if node.outputs[0] not in values:
                output = node.outputs[0]
                reason = f"this placeholder needs a feed of {output.dtype}{output.shape}"
                raise node_error(node, InvalidArgumentError(reason), "feed")
            continue
        # The key holds all that the choice of a kernel depends on.
        types = [
            tuple(x) if type(x) is list else x for x in map(node._attrs.get, node._def.type_attrs)
        ]
        key = node._def, node.device, type(node.device) is Unplaced, node._generation, *types
        kernel = kernels.get(key) or kernels.setdefault(key, kernel_for(node))
        after = [instructions[other] for other in node.control_inputs if other in instructions]
        if node.op == "Const" and kernel.module is None and not after:
            values.setdefault(node.outputs[0], Value(node.outputs[0], None, node._attrs["value"]))
            continue
        instruction = Instruction(node, kernel, [values[x] for x in node.inputs], after)
        for attr in node._def.function_attrs if kernel.module is None else ():
            inner: Subgraph = node._attrs[attr]
            instruction.subprograms[attr] = prune(
                inner.outputs, inner.targets, inner.inputs, kernel_for
            )
        for tensor in node.outputs:
            instruction.outputs.append(Value(tensor, instruction))
            values.setdefault(tensor, instruction.outputs[-1])
        instructions[node] = instruction
    return Program(
        [values[x] for x in feeds], [*instructions.values()], [values[x] for x in fetches]
    )


def obstacles_among(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yield the stand-ins for imported nodes that cannot run, among `nodes` and their subgraphs."""
    for node in nodes:
        if node._def.obstacle is not None:
            yield node
        for attr in node._def.function_attrs:
            yield from obstacles_among(node._attrs[attr].needed_nodes())


def _refusal(blocked: Sequence[Node]) -> OpError:
    lines = ["the fetches need imported nodes that cannot run:", *reasons_by_op(blocked)]
    return node_error(blocked[0], UnimplementedError("\n".join(lines)), "construction")


def reasons_by_op(blocked: Sequence[Node]) -> Iterator[str]:
    """Yield a line for each reason that stand-ins give, with their ops and some of their names."""
    reasons: defaultdict[str | None, defaultdict[str, list[Node]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for node in blocked:
        reasons[node._def.obstacle][node.op].append(node)
    for why, ops in reasons.items():
        listed = [f"{op} ({node_names(nodes, 3)})" for op, nodes in ops.items()]
        yield f"    {', '.join(listed)}: {why}"
