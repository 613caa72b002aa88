"""Make a plan: the units that a step runs, and the numbered slots that carry their values.

`make_plan` drives the compiler. `_rewrite` lists the passes that change a program, and `_schedule`
cuts the result into units.
"""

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
from flowexec.core.system import progress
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
    # A launched unit is async or runs on a thread. It starts before any ready inline unit.
    launched: bool
    read: Reader
    constants: list[Array | None]  # by input
    releases: list[int]  # the slots it reads that can be emptied after their last read
    writes: list[tuple[int, int]]  # each output that is needed, with its slot
    successors: list[Unit] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    """The units of a program, and the state that each step starts from.

    A step copies the lists that are indexed by slot or by unit. The first slots hold the feeds.
    """

    units: list[Unit]
    first_launches: list[Unit]
    first_inline: list[int]
    waits: list[int]  # by unit: how many units it waits for
    values: list[Array | None]  # by slot
    readers: list[int]  # by slot: the reads to come; being fetched counts as one
    sealed_feeds: list[int]  # the feeds to make read-only, since a user's kernel reads them
    read_fetches: Reader
    guards: list[tuple[int, Callable[[Array], Array]]]
    # A plan with nothing to schedule is this one region, from all the feeds to all the fetches.
    direct: Region | None
    rewrites: dict[str, list[Node]]
    instructions: list[Instruction]

    @functools.cached_property
    def needs(self) -> dict[Node, list[Node]]:
        """The nodes that each node waits for, after some have been merged or folded away."""
        needs: dict[Node, list[Node]] = {}
        for x in self.instructions:  # A rewrite may have made several instructions of one node.
            others = [other.node for other in x.dependencies() if other.node is not x.node]
            needs.setdefault(x.node, []).extend(others)
        return needs

    def calls(self) -> Iterator[SegmentCall]:
        """Yield the compiled calls of all the regions, including those in subgraphs."""
        for unit in self.units:
            yield from unit.region.routine.calls.values() if unit.region else ()
        for instruction in self.instructions:
            for inner in instruction.nested.plans.values() if instruction.nested else ():
                yield from inner.calls()


@dataclass(frozen=True)
class Options:
    """The settings and services that a session gives the compiler."""

    # These nodes have kernels that are async or run on a thread.
    launched: Container[Node] = ()
    # This has a kind for each node with a sync plugin kernel. A chain holds nodes of one kind.
    chain_kinds: Mapping[Node, Hashable] = field(default_factory=dict)
    # This runs a user's kernel for constant folding. If it is None, `simplify` is skipped.
    evaluate: Evaluate | None = None
    # This has a back end by device name. Nodes on any other device are not compiled.
    backends: Mapping[str, Backend] = field(default_factory=dict)
    # If a node or a feed is on a GPU, this places values and adds copies. It also takes `to_host`.
    offload: Callable[[Program, bool], None] | None = None


def make_plan(program: Program, options: Options, to_host: bool = True) -> Plan:
    """Return the plan of `program`, which is modified and must not be planned again.

    Unless `to_host` is set, fetches that are computed on a GPU stay there.
    """
    with progress.shown("Compiling"):
        _rewrite(program, options, to_host)
        return _schedule(program, options)


def _rewrite(program: Program, options: Options, to_host: bool) -> None:
    """Run the passes that change a program, and then do the same for each subprogram.

    Each subprogram also gets a plan with no CPU back end, which compiled control flow falls back
    on.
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
    for parent in [x for x in program.instructions if x.subprograms]:
        for inner in parent.subprograms.values():
            for parameter, index in control_kernel(parent).passed_on(parent.attrs).items():
                inner.feeds[parameter].constant = parent.inputs[index].constant
            _rewrite(inner, options, to_host=True)
        _nest(parent, plain)


def _gpus_only(backends: Mapping[str, Backend]) -> Mapping[str, Backend]:
    """Return the back ends of the GPUs.

    Control flow is never compiled whole for a GPU, so even the fallback plans are fused there.
    """
    return {device: backend for device, backend in backends.items() if device != CPU}


def _nest(parent: Instruction, options: Options) -> None:
    """Plan the subprograms of `parent`, and make it a built-in instruction if they allow that."""
    parent.nested = Nested(parent, functools.partial(_schedule, options=options))
    parent.builtin = parent.nested.as_builtin()


def _schedule(program: Program, options: Options) -> Plan:
    """Cut a rewritten program into units, and give a slot to each value between them."""
    launched, chain_kinds = options.launched, options.chain_kinds
    launches = {
        x.node
        for x in program.instructions
        if x.builtin is None and (x.nested or x.node in launched)
    }
    parts = _parts(program, launches, options)
    for statement in itertools.chain.from_iterable(parts) if CPU in options.backends else ():
        if isinstance(statement, Instruction) and statement.nested is not None:
            # The node was not compiled whole, so its subprograms are planned again with fusion.
            _nest(statement, options)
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
    """Return whether the part has a kernel that the scheduler calls, and so is not a region."""
    return bool(part) and isinstance(part[0], Instruction) and part[0].builtin is None


def _parts(program: Program, launched: Container[Node], options: Options) -> list[_Part]:
    """Partition the program, fuse each region, and return the statements of each unit."""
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
    """Return the inputs and the outputs of a region. Constants are built in, so are not inputs."""
    made = dict.fromkeys(value for statement in part for value in statement.outputs)
    read = dict.fromkeys(value for statement in part for value in statement.inputs)
    inputs = [value for value in read if value not in made and value.constant is None]
    return inputs, [value for value in made if value in exported]


def _exported(program: Program, parts: Sequence[_Part]) -> set[Value]:
    """Return the values that are needed outside the part that makes them."""
    return set(program.fetches).union(*(_ends(part, ())[0] for part in parts))


def _link(units: list[Unit], parts: Sequence[_Part]) -> list[int]:
    """Give each unit its successors, and return how many predecessors each has."""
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
