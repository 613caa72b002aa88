"""A plan: the units that a step runs, and the numbered slots that carry values between them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from flowexec.compiler.aliasing import buffer_owners, result_guards
from flowexec.compiler.chains import Chain, join_chains
from flowexec.compiler.fusion import Fusion
from flowexec.compiler.fusion.fuser import Fuser
from flowexec.compiler.nesting import Nested
from flowexec.compiler.object_constants import copy_object_constants
from flowexec.compiler.partition import partition
from flowexec.compiler.program import Instruction, Program, Value
from flowexec.compiler.region import Region
from flowexec.compiler.simplify import Evaluate, simplify
from flowexec.compiler.slots import Reader, reader
from flowexec.compiler.statements import Statement, instructions_of
from flowexec.core.dtypes import Array
from flowexec.devices import CPU
from flowexec.graph.node import Node

# Python compiles a long function slowly, and with a great deal of memory.
_MAX_STATEMENTS = 400

_Part = Sequence[Statement]


@dataclass(eq=False, slots=True)
class Unit:
    """A region, a chain of native kernels, or one node that has subgraphs or takes a context."""

    index: int
    nodes: list[Node]
    region: Region | None
    chain: Chain | None
    nested: Nested | None
    # Async or on a thread: it starts ahead of any inline unit that is ready.
    launched: bool
    read: Reader
    releases: list[int]  # the slots it reads that can be emptied after their last read
    writes: list[tuple[int, int]]  # each output that is needed, with its slot
    successors: list[Unit] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    """The first slots are the feeds. Lists by slot or by unit are a step's state at its start."""

    units: list[Unit]
    first_launches: list[Unit]
    first_inline: list[int]
    waits: list[int]  # by unit: the units it waits for
    values: list[Array | None]  # by slot
    readers: list[int]  # by slot: the reads to come; being fetched counts as one
    sealed_feeds: list[int]  # those that a user's kernel reads, so must be read-only
    read_fetches: Reader
    guards: list[tuple[int, Callable[[Array], Array]]]
    # If there is nothing to schedule: the one region, from all the feeds to all the fetches.
    direct: Region | None
    rewrites: dict[str, list[Node]]
    instructions: list[Instruction]

    @functools.cached_property
    def needs(self) -> dict[Node, list[Node]]:
        """The nodes that each one waits for, now that some have been merged or folded away."""
        return {x.node: [other.node for other in x.dependencies()] for x in self.instructions}


def make_plan(
    program: Program,
    launched: Container[Node],
    chain_kinds: Mapping[Node, Hashable],
    fusion: Fusion,
    evaluate: Evaluate | None,
    offload: Callable[[Program, bool], None] | None = None,
    to_host: bool = True,
) -> Plan:
    """Plan `program`, which is used up. With no `evaluate`, it is not simplified.

    `chain_kinds` has each node with a sync kernel in C or C++; a chain holds nodes of one kind.
    `offload` is needed if a node or a feed is on a GPU.
    """
    owners_as_built = buffer_owners(program, program.fetches)
    if evaluate is not None:
        program = simplify(program, evaluate)
    copy_object_constants(program)
    on_gpus: set[Instruction] = set()
    if offload is not None:
        offload(program, to_host)
        on_gpus = {x for x in program.instructions if x.kernel.device != CPU}
    for instruction in program.instructions:
        if instruction.subprograms:
            instruction.nested = Nested(
                instruction,
                lambda inner: make_plan(inner, launched, chain_kinds, fusion, evaluate, offload),
            )
            instruction.builtin = instruction.nested.as_builtin()
    launches = {
        x.node
        for x in program.instructions
        if x.builtin is None and (x.nested or x.node in launched)
    }
    parts = _parts(program, launches, chain_kinds, fusion, on_gpus)
    exported = _exported(program, parts)
    sealed = {value for x in program.instructions if x.builtin is None for value in x.inputs}
    sealed = {value for value in sealed if value.device == CPU}
    is_direct = len(parts) == 1 and not _is_called(parts[0])

    slots = {value: slot for slot, value in enumerate(program.feeds)}

    def slot_of(value: Value) -> int:
        return slots.setdefault(value, len(slots))

    units, reads = [], Counter(program.fetches)
    for index, part in enumerate(parts):
        nodes = [x.node for statement in part for x in instructions_of(statement)]
        region = chain = nested = None
        if nodes and nodes[0] in chain_kinds:
            chain = Chain([x for x in part if isinstance(x, Instruction)], exported)
            inputs, outputs = chain.inputs, chain.outputs
        elif _is_called(part):
            assert isinstance(part[0], Instruction)
            inputs, outputs, nested = part[0].inputs, part[0].outputs, part[0].nested
        else:
            inputs, outputs = (
                (program.feeds, program.fetches) if is_direct else _ends(part, exported)
            )
            region = Region(inputs, part, outputs, sealed)
        reads.update(inputs)
        unit = Unit(
            index=index,
            nodes=nodes,
            region=region,
            chain=chain,
            nested=nested,
            launched=region is None and nodes[0] in launches,
            read=reader(list(map(slot_of, inputs))),
            releases=[slot_of(value) for value in inputs if value.producer is not None],
            writes=[(i, slot_of(value)) for i, value in enumerate(outputs) if value in exported],
        )
        units.append(unit)
    waits = _link(units, parts)
    roots = [unit for unit in units if not waits[unit.index]]
    read_fetches = reader(list(map(slot_of, program.fetches)))
    return Plan(
        units=units,
        first_launches=[unit for unit in roots if unit.launched],
        first_inline=[unit.index for unit in roots if not unit.launched],
        waits=waits,
        values=[value.constant for value in slots],
        readers=[reads[value] for value in slots],
        sealed_feeds=[slots[value] for value in program.feeds if value in sealed],
        read_fetches=read_fetches,
        guards=result_guards(program, owners_as_built),
        direct=units[0].region if is_direct else None,
        rewrites=program.rewrites,
        instructions=program.instructions,
    )


def _is_called(part: _Part) -> bool:
    return bool(part) and isinstance(part[0], Instruction) and part[0].builtin is None


def _parts(
    program: Program,
    launched: Container[Node],
    chain_kinds: Mapping[Node, Hashable],
    fusion: Fusion,
    on_gpus: Container[Instruction],
) -> list[_Part]:
    whole = partition(program.instructions, launched)
    if chain_kinds:
        whole = join_chains(program.instructions, whole, chain_kinds)
    fuser, exported = Fuser(fusion), _exported(program, whole)
    parts: list[_Part] = []
    for instructions in whole:
        statements = fuser.fuse(instructions, exported, unsuited=on_gpus)
        parts += [
            statements[i : i + _MAX_STATEMENTS] for i in range(0, len(statements), _MAX_STATEMENTS)
        ]
    return parts or [[]]


def _ends(part: _Part, exported: Container[Value]) -> tuple[list[Value], list[Value]]:
    """The inputs and the outputs of a region. Its constants are built into it."""
    made = dict.fromkeys(value for statement in part for value in statement.outputs)
    read = dict.fromkeys(value for statement in part for value in statement.inputs)
    inputs = [value for value in read if value not in made and value.constant is None]
    return inputs, [value for value in made if value in exported]


def _exported(program: Program, parts: Sequence[_Part]) -> set[Value]:
    """The values that are needed outside the part that makes them."""
    return set(program.fetches).union(*(_ends(part, ())[0] for part in parts))


def _link(units: list[Unit], parts: Sequence[_Part]) -> list[int]:
    """Give each unit its successors, and count its predecessors."""
    members = [[x for statement in part for x in instructions_of(statement)] for part in parts]
    unit_of = {
        x: unit for unit, instructions in zip(units, members, strict=True) for x in instructions
    }
    waits = []
    for unit, instructions in zip(units, members, strict=True):
        predecessors = {unit_of[other] for x in instructions for other in x.dependencies()} - {unit}
        for predecessor in predecessors:
            predecessor.successors.append(unit)
        waits.append(len(predecessors))
    return waits
