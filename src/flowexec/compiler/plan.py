"""A plan: the units that a step runs, and the numbered slots that carry values between them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from flowexec.compiler.backend import Backend
from flowexec.compiler.calls import SegmentCall, Statement
from flowexec.compiler.fusion.fuser import Fuser
from flowexec.compiler.ir import Instruction, Program, Value
from flowexec.compiler.nesting import Nested, control_kernel
from flowexec.compiler.passes.aliasing import buffer_owners, result_guards
from flowexec.compiler.passes.chains import Chain, join_chains
from flowexec.compiler.passes.emit_order import order_emits
from flowexec.compiler.passes.object_constants import copy_object_constants
from flowexec.compiler.passes.partition import partition
from flowexec.compiler.passes.simplify import Evaluate, simplify
from flowexec.compiler.region import Region
from flowexec.compiler.slots import Reader, reader
from flowexec.core.types.dtypes import Array
from flowexec.devices import CPU
from flowexec.graph.node import Node

# Python compiles a long function slowly, and with a great deal of memory.
_MAX_STATEMENTS = 400

_Part = Sequence[Statement]


@dataclass(eq=False, slots=True)
class Unit:
    """A region, a chain of plugin kernels, or one node that has subgraphs or takes a context."""

    index: int
    nodes: list[Node]
    region: Region | None
    chain: Chain | None
    nested: Nested | None
    # Async or on a thread: it starts ahead of any inline unit that is ready.
    launched: bool
    read: Reader
    constants: list[Array | None]  # by input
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
        needs: dict[Node, list[Node]] = {}
        for x in self.instructions:  # A rewrite may have made several instructions of one node.
            others = [other.node for other in x.dependencies() if other.node is not x.node]
            needs.setdefault(x.node, []).extend(others)
        return needs

    def calls(self) -> Iterator[SegmentCall]:
        """Yield the compiled calls of its regions, and of those of its subgraphs."""
        for unit in self.units:
            yield from unit.region.routine.calls.values() if unit.region else ()
        for instruction in self.instructions:
            for inner in instruction.nested.plans.values() if instruction.nested else ():
                yield from inner.calls()


@dataclass(frozen=True)
class Options:
    """What a session tells the compiler."""

    # The nodes whose kernels are async or run on a thread.
    launched: Container[Node] = ()
    # Each node with a sync kernel in C or C++. A chain holds nodes of one kind.
    chain_kinds: Mapping[Node, Hashable] = field(default_factory=dict)
    # With none, the program is not simplified.
    evaluate: Evaluate | None = None
    # By device. The nodes of a device that has none run their plain kernels.
    backends: Mapping[str, Backend] = field(default_factory=dict)
    # If a node or a feed is on a GPU: the passes that place values. They are given `to_host`.
    offload: Callable[[Program, bool], None] | None = None


def make_plan(program: Program, options: Options, to_host: bool = True) -> Plan:
    """Plan `program`, which is used up."""
    _rewrite(program, options, to_host)
    return _schedule(program, options)


def _rewrite(program: Program, options: Options, to_host: bool) -> None:
    """Run the passes that change a program, and give each subprogram a plan on plain kernels.

    Compiled control flow falls back on those plans.
    """
    program.fetched_buffers = buffer_owners(program, program.fetches)
    if options.evaluate is not None:
        simplify(program, options.evaluate, expands_on=options.backends)
    order_emits(program, options.launched)
    copy_object_constants(program)
    if options.offload is not None:
        options.offload(program, to_host)
    program.check()
    plain = dataclasses.replace(options, backends=_gpus_only(options.backends))
    for holder in [x for x in program.instructions if x.subprograms]:
        for inner in holder.subprograms.values():
            for parameter, index in control_kernel(holder).passed_on(holder.attrs).items():
                inner.feeds[parameter].constant = holder.inputs[index].constant
            _rewrite(inner, options, to_host=True)
        _nest(holder, plain)


def _gpus_only(backends: Mapping[str, Backend]) -> Mapping[str, Backend]:
    """Control flow is never compiled whole for a GPU, so even these plans are fused there."""
    return {device: backend for device, backend in backends.items() if device != CPU}


def _nest(holder: Instruction, options: Options) -> None:
    holder.nested = Nested(holder, functools.partial(_schedule, options=options))
    holder.builtin = holder.nested.as_builtin()


def _schedule(program: Program, options: Options) -> Plan:
    launched, chain_kinds = options.launched, options.chain_kinds
    launches = {
        x.node
        for x in program.instructions
        if x.builtin is None and (x.nested or x.node in launched)
    }
    parts = _parts(program, launches, options)
    for statement in itertools.chain.from_iterable(parts) if CPU in options.backends else ():
        if isinstance(statement, Instruction) and statement.nested is not None:
            _nest(statement, options)  # It is not compiled whole, so its subprograms are in part.
    exported = _exported(program, parts)
    sealed = {value for x in program.instructions if x.builtin is None for value in x.inputs}
    sealed = {value for value in sealed if value.device == CPU}
    is_direct = len(parts) == 1 and not _is_called(parts[0])

    slots = {value: slot for slot, value in enumerate(program.feeds)}

    def slot_of(value: Value) -> int:
        return slots.setdefault(value, len(slots))

    units, reads = [], Counter(program.fetches)
    for index, part in enumerate(parts):
        nodes = [x.node for statement in part for x in statement.instructions]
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
            constants=[value.constant for value in inputs],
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
        sealed_feeds=[
            slots[value] for value in program.feeds if value in sealed and value.constant is None
        ],
        read_fetches=read_fetches,
        guards=result_guards(program),
        direct=units[0].region if is_direct else None,
        rewrites=program.rewrites,
        instructions=program.instructions,
    )


def _is_called(part: _Part) -> bool:
    return bool(part) and isinstance(part[0], Instruction) and part[0].builtin is None


def _parts(program: Program, launched: Container[Node], options: Options) -> list[_Part]:
    whole = partition(program.instructions, launched)
    if options.chain_kinds:
        whole = join_chains(program.instructions, whole, options.chain_kinds)
    fuser, exported = Fuser(options.backends), _exported(program, whole)
    parts: list[_Part] = []
    for instructions in whole:
        statements = fuser.fuse(instructions, exported)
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
    members = [[x for statement in part for x in statement.instructions] for part in parts]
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
