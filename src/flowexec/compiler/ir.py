"""This module defines the compiler's IR, a working copy of a graph that the passes rewrite.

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
from flowexec.core.types.shapes import UNKNOWN, Shape, trusted_shape
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.compiler.nesting import Nested


@dataclass(eq=False, slots=True)
class Value:
    """An array in a program: the output of `producer`, a `constant`, or a feed if it has neither.

    `tensor` is the graph's tensor that the value stands for. An intermediate value that a rewrite
    adds has no tensor of its own, and uses the tensor that it helps to compute.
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
        """The inferred shape. Unknown sizes that are sure to be equal share a hidden name."""
        if self.constant is None:
            return self.tensor._facts.tracked_shape
        return trusted_shape(self.constant.shape)


class Instruction:
    """One application of an op, which runs once its inputs exist and all of `after` have ended.

    Errors and traces report the instruction as `node`. `op` and `attrs` are that node's, unless a
    rewrite emitted the instruction.
    """

    __slots__ = (
        "after",
        "assigned_input_devices",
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
    )

    def __init__(
        self, node: Node, kernel: KernelDef, inputs: list[Value], after: list[Instruction]
    ) -> None:
        self.node, self.kernel, self.inputs, self.after = node, kernel, inputs, after
        self.op: OpDef = node._def
        self.attrs: Mapping[str, Any] = node._attrs
        self.outputs: list[Value] = []
        # This is the kernel if it can be a line of a region. Any other kernel needs a context.
        implementation = kernel.implementation
        self.builtin = implementation if isinstance(implementation, ArrayKernel) else None
        # A node with subgraphs has a program for each, by attr name, and later their plans.
        self.subprograms: dict[str, Program] = {}
        self.nested: Nested | None = None
        self.assigned_input_devices: Sequence[
            str
        ] = ()  # A pass sets this where the kernel does not determine the devices of the inputs.
        self.note = ""  # Only an inserted instruction has a note, which says what it does.

    @property
    def instructions(self) -> list[Instruction]:
        """A list of just this instruction, so that it can be treated like a piece or a segment."""
        return [self]

    @property
    def lowering_kind(self) -> str | None:
        """The `kind` of the kernel's lowering rule, or None if it has no such rule."""
        return self.builtin.lowering.kind if self.builtin and self.builtin.lowering else None

    @property
    def gives_several(self) -> bool:
        """Whether the function from `bind` returns a sequence of arrays."""
        return self.builtin is not None and self.builtin.gives_several

    @property
    def keywords(self) -> tuple[str, ...]:
        """The keywords that the function from `bind` takes. "watched" may be left out."""
        if self.nested is not None:
            return "sizes", "failures", "watched"
        return ("sizes",) if self.builtin is not None and self.builtin.needs_sizes else ()

    def infer(self, inputs: Sequence[Facts]) -> Inferred:
        return self.op.infer(self.node.name, inputs, self.attrs)

    def host_inputs(self) -> list[Value]:
        """Return the inputs that the kernel declares in `host_memory`, such as axes and shapes."""
        return [
            x
            for x, is_host_input in zip(self.inputs, self.host_input_mask(), strict=True)
            if is_host_input
        ]

    def host_input_mask(self) -> list[bool]:
        """Return whether each input is one of the `host_inputs`."""
        if not (names := self.kernel.host_memory):
            return [False] * len(self.inputs)
        return [arg.name in names for arg in flat_args(self.op.inputs, self.attrs)]

    def dependencies(self) -> Iterator[Instruction]:
        """Yield the instructions that must end before this one starts, perhaps with repeats."""
        for value in self.inputs:
            if value.producer is not None:
                yield value.producer
        yield from self.after

    def variables(self) -> list[Value]:
        """Return the inputs that are not constants."""
        return [value for value in self.inputs if value.constant is None]

    def signature(self) -> tuple[Hashable, ...]:
        """Return a key that two instructions share only if they compute the same function."""
        op, attrs = self.op, self.attrs
        return op, self.kernel, *[fingerprint(attrs[name]) for name in op.attrs]

    def input_devices(self) -> Sequence[str]:
        return self.assigned_input_devices or argument_devices(
            self.attrs, self.kernel, self.op.inputs
        )

    def output_devices(self) -> list[str]:
        return argument_devices(self.attrs, self.kernel, self.op.outputs)

    def reads_only_shapes(self) -> bool:
        return self.builtin is not None and self.builtin.reads_only_shapes

    def bind(self, on_host: bool = False) -> Callable[..., Any]:
        """Return the function that computes a built-in node, on its device unless `on_host`."""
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
    """Return the device on which a kernel has each of `args`, with list arguments flattened."""
    flat = flat_args(args, attrs)
    return [CPU if arg.name in kernel.host_memory else kernel.device for arg in flat]


@dataclass
class Program:
    """The IR of a graph or a subgraph. Each instruction comes after all that it depends on."""

    feeds: list[Value]
    instructions: list[Instruction]
    fetches: list[Value]
    # This maps the name of each rewrite rule to the nodes that it replaced.
    rewrites: dict[str, list[Node]] = field(default_factory=dict)
    # For a subgraph, these are the devices of the fetches. It is empty if all go to the host.
    fetches_on: Sequence[str] = ()
    # This marks a subgraph whose runs a policy times, so a run must wait for its results on a GPU.
    is_timed: bool = False
    # For each fetch, this has the value whose buffer the fetch shared before any rewrite.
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
        """Raise an AssertionError unless every value is defined once, and before its uses."""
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
        """Yield the instructions, at any depth, whose kernels must be constructed."""
        for instruction in self.instructions:
            for program in instruction.subprograms.values():
                yield from program.called()
            if instruction.builtin is None and not instruction.subprograms:
                yield instruction


def program_of(instruction: Instruction) -> Program:
    """Return a program of just this instruction, with all its inputs fed."""
    copy = Instruction(
        instruction.node, instruction.kernel, [Value(x) for x in instruction.node.inputs], []
    )
    copy.outputs = [Value(tensor, copy) for tensor in instruction.node.outputs]
    return Program(copy.inputs, [copy], copy.outputs)
