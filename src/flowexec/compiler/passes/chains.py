"""Join sync plugin kernels into chains, since scheduling one can cost more than running it.

A node joins its predecessor's chain only if that delays nothing: no other node waits for the
predecessor, and the node waits for nothing that the chain does not already wait for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from flowexec.compiler.ir import Instruction, Value
from flowexec.compiler.slots import Reader, reader
from flowexec.core.system.memo import Memo
from flowexec.graph.node import Node


class Link(NamedTuple):
    """One node of a chain, with the slots that it reads."""

    node: Node
    read: Reader
    reads: list[int]
    dead: list[int]  # the slots that nothing needs after it


class Chain:
    """Plugin kernels that run one after another as one unit.

    A chain has slots of its own, which hold its inputs and then the outputs of each link in turn.
    """

    def __init__(self, instructions: Sequence[Instruction], exported: Container[Value]) -> None:
        made = dict.fromkeys(value for x in instructions for value in x.outputs)
        self.inputs = [*dict.fromkeys(v for x in instructions for v in x.inputs if v not in made)]
        self.outputs = [value for value in made if value in exported]
        slots = {value: slot for slot, value in enumerate([*self.inputs, *made])}
        self.output_slots = [slots[value] for value in self.outputs]
        self.read_outputs = reader(self.output_slots)
        reads = [[slots[value] for value in x.inputs] for x in instructions]
        self.links = [
            Link(x.node, reader(r), r, []) for x, r in zip(instructions, reads, strict=True)
        ]
        last_users = {
            value: link
            for link, x in zip(self.links, instructions, strict=True)
            for value in x.inputs + x.outputs
        }
        for value, link in last_users.items():
            if value.producer is not None and not (value in made and value in exported):
                link.dead.append(slots[value])
        # This records, by input shapes, whether the latest run was too quick to be worth a thread.
        self.was_quick: Memo[bool] = Memo()
        # The scheduler keeps the script that runs the whole chain here, also by input shapes.
        self.scripts: Memo[Any] = Memo()


def join_chains(
    instructions: Sequence[Instruction],
    parts: list[list[Instruction]],
    kinds: Mapping[Node, Hashable],
) -> list[list[Instruction]]:
    """Return `parts`, with each chain as one part in the place of its first node."""
    successors = Counter(other for x in instructions for other in set(x.dependencies()))
    chain_ending_in: dict[Instruction, list[Instruction]] = {}
    for instruction in instructions:
        if instruction.node not in kinds:
            continue
        chain, needs = [], set(instruction.dependencies())
        for other in needs:
            if (
                successors[other] == 1
                and kinds.get(other.node) == kinds[instruction.node]
                and needs <= {other, *chain_ending_in[other][0].dependencies()}
            ):
                chain = chain_ending_in.pop(other)
                break
        chain.append(instruction)
        chain_ending_in[instruction] = chain
    chains = {chain[0]: chain for chain in chain_ending_in.values()}
    joined = [chains.get(part[0], []) if part[0].node in kinds else part for part in parts]
    return [part for part in joined if part]
