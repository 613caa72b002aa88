"""The compiler's working copy of a graph, which its passes read and rewrite.

A program is a list of instructions, in an order that they can run in, and the values between them.
`str(program)` prints it, and `program.check()` tests what every pass may rely on.
"""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.core.ops.attrs import fingerprint
from flowexec.core.ops.kernel import ArrayKernel, KernelDef, StaticShapes
from flowexec.core.ops.op_def import Inferred, OpDef, flat_args
from flowexec.core.ops.specs import ArgDef
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import UNKNOWN, Shape, checked_shape
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.compiler.nesting import Nested


@dataclass(eq=False, slots=True)
class Value:
    """The output of `producer`, or a constant, or with neither, a feed.

    One that a rewrite has added stands for part of the work of `tensor`, and is named after it.
    """

    tensor: Tensor
    producer: Instruction | None = None
    constant: Array | None = None
    device: str = CPU

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype if self.constant is None else self.constant.dtype

    @property
    def shape(self) -> Shape:
        """Its inferred shape. Unknown sizes that are sure to be equal share a hidden name."""
        if self.constant is None:
            return self.tensor._facts.tracked_shape
        return checked_shape(self.constant.shape)


class Instruction:
    """An op that will run, once its inputs exist and the instructions in `after` have ended.

    Errors and traces tell of it as `node`. Unless a rewrite emitted it, it has that node's op.
    """

    __slots__ = (
        "after",
        "attrs",
        "builtin",
        "inputs",
        "kernel",
        "nested",
        "node",
        "note",
        "op",
        "outputs",
        "subprograms",
        "takes_on",
    )

    def __init__(
        self, node: Node, kernel: KernelDef, inputs: list[Value], after: list[Instruction]
    ) -> None:
        self.node, self.kernel, self.inputs, self.after = node, kernel, inputs, after
        self.op: OpDef = node._def
        self.attrs: Mapping[str, Any] = node._attrs
        self.outputs: list[Value] = []
        # The kernel, if it can be a line of generated code. Any other is called with a context.
        implementation = kernel.implementation
        self.builtin = implementation if isinstance(implementation, ArrayKernel) else None
        # Of a node that holds subgraphs: their programs by attr, and later their plans.
        self.subprograms: dict[str, Program] = {}
        self.nested: Nested | None = None
        self.takes_on: Sequence[str] = ()  # The devices of its inputs, if its kernel does not say.
        self.note = ""  # Of one that the compiler has added: what it does.

    @property
    def instructions(self) -> list[Instruction]:
        """Itself, as the pieces and the calls that hold several instructions list theirs."""
        return [self]

    @property
    def lowering_kind(self) -> str | None:
        return self.builtin.lowering.kind if self.builtin and self.builtin.lowering else None

    @property
    def gives_several(self) -> bool:
        """Whether the function that `bind` gives returns a sequence of arrays."""
        return self.builtin is not None and self.builtin.gives_several

    @property
    def keywords(self) -> tuple[str, ...]:
        """The keywords that the function from `bind` takes. "watched" may be left out."""
        if self.nested is not None:
            return "sizes", "failures", "watched"
        return ("sizes",) if self.builtin is not None and self.builtin.needs_sizes else ()

    def infer(self, inputs: Sequence[Facts]) -> Inferred:
        return self.op.infer(self.node.name, inputs, self.attrs)

    def steering_inputs(self) -> list[Value]:
        """Return the inputs that say how to compute, such as axes and shapes."""
        return [x for x, steers in zip(self.inputs, self.steers(), strict=True) if steers]

    def steers(self) -> list[bool]:
        """Return whether each input is one of the `steering_inputs`."""
        if not (names := self.kernel.host_memory):
            return [False] * len(self.inputs)
        return [arg.name in names for arg in flat_args(self.op.inputs, self.attrs)]

    def dependencies(self) -> Iterator[Instruction]:
        for value in self.inputs:
            if value.producer is not None:
                yield value.producer
        yield from self.after

    def variables(self) -> list[Value]:
        """The inputs that are not constants."""
        return [value for value in self.inputs if value.constant is None]

    def signature(self) -> tuple[Hashable, ...]:
        """Equal for two instructions only if they compute the same function of their inputs."""
        op, attrs = self.op, self.attrs
        return op, self.kernel, *[fingerprint(attrs[name]) for name in op.attrs]

    def input_devices(self) -> Sequence[str]:
        return self.takes_on or argument_devices(self.attrs, self.kernel, self.op.inputs)

    def output_devices(self) -> list[str]:
        return argument_devices(self.attrs, self.kernel, self.op.outputs)

    def reads_only_shapes(self) -> bool:
        return self.builtin is not None and self.builtin.reads_only_shapes

    def bind(self, on_host: bool = False) -> Callable[..., Any]:
        """The function that computes a built-in node: on its device, unless `on_host`."""
        assert self.builtin is not None
        ends = self.node.inputs, self.node.outputs
        shapes = StaticShapes(*[tensors[0].shape if tensors else UNKNOWN for tensors in ends])
        if on_host or self.kernel.device == CPU:
            return self.builtin.bind(np, self.attrs, shapes)
        gpu = find_gpu(self.kernel.device)
        return functools.partial(gpu.run_pure, self.builtin.bind(gpu.xp, self.attrs, shapes))


def argument_devices(
    attrs: Mapping[str, Any], kernel: KernelDef, args: Sequence[ArgDef]
) -> list[str]:
    """Where a kernel has each of its flat inputs, or outputs."""
    flat = flat_args(args, attrs)
    return [CPU if arg.name in kernel.host_memory else kernel.device for arg in flat]


@dataclass
class Program:
    """`instructions` are in an order they could run in."""

    feeds: list[Value]
    instructions: list[Instruction]
    fetches: list[Value]
    # The name of each rewrite rule -> the nodes it removed.
    rewrites: dict[str, list[Node]] = field(default_factory=dict)
    # Of a subgraph: where its node wants the fetches, if not all on the host.
    fetches_on: Sequence[str] = ()
    # Of a subgraph whose runs a policy counts and times. A run then waits for its results on a GPU.
    is_timed: bool = False
    # For each fetch, the value whose buffer it had before any rewrite.
    fetched_buffers: Sequence[Value] = ()

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def name(value: Value) -> str:
            if value.constant is not None:
                return f"constant {value.dtype}{value.shape}"
            return names.setdefault(value, f"%{len(names)}")

        def declared(values: Sequence[Value]) -> str:
            return ", ".join(f"{name(x)}: {x.dtype}{x.shape}" for x in values)

        lines = [f"program({declared(self.feeds)}):"]
        for x in self.instructions:
            call = f"{x.op.name}({', '.join(map(name, x.inputs))})"
            after = "".join(f", after {other.node.name!r}" for other in x.after)
            results = f"{declared(x.outputs)} = " if x.outputs else ""
            lines.append(f"    {results}{call}  # {x.node.name!r}{after}")
            lines += [textwrap.indent(f"{k} = {y}", " " * 8) for k, y in x.subprograms.items()]
        return "\n".join([*lines, f"    return {', '.join(map(name, self.fetches))}"])

    def check(self) -> None:
        """Raise an AssertionError unless all that an instruction needs comes before it."""
        values, done = set(self.feeds), set[Instruction]()
        for x in self.instructions:
            is_ready = values.issuperset(x.variables()) and done.issuperset(x.after)
            assert is_ready, f"{x.node.name!r} runs too early in\n{self}"
            is_own = all(value.producer is x and value not in values for value in x.outputs)
            assert is_own, f"{x.node.name!r} does not own its outputs in\n{self}"
            values.update(x.outputs)
            done.add(x)
        is_whole = all(x in values or x.constant is not None for x in self.fetches)
        assert is_whole, f"nothing computes a fetch of\n{self}"

    def called(self) -> Iterator[Instruction]:
        """Those whose kernels must be constructed, here and in all subgraphs."""
        for instruction in self.instructions:
            for program in instruction.subprograms.values():
                yield from program.called()
            if instruction.builtin is None and not instruction.subprograms:
                yield instruction


def alone(instruction: Instruction) -> Program:
    """A program of one instruction, with all its inputs fed."""
    copy = Instruction(
        instruction.node, instruction.kernel, [Value(x) for x in instruction.node.inputs], []
    )
    copy.outputs = [Value(tensor, copy) for tensor in instruction.node.outputs]
    return Program(copy.inputs, [copy], copy.outputs)
