"""The compiler's working copy of a graph, which its passes read and rewrite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.core.attrs import fingerprint
from flowexec.core.dtypes import Array
from flowexec.core.kernel import ArrayKernel, KernelDef, StaticShapes
from flowexec.core.lowering import BLIND
from flowexec.core.op_def import flat_args
from flowexec.core.shapes import UNKNOWN
from flowexec.core.specs import ArgDef
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.compiler.nesting import Nested


@dataclass(eq=False, slots=True)
class Value:
    """The output of `producer`, or a constant, or with neither, a feed."""

    tensor: Tensor
    producer: Instruction | None = None
    constant: Array | None = None
    device: str = CPU


@dataclass(eq=False, slots=True)
class Instruction:
    """A node that will run, once its inputs exist and the instructions in `after` have ended."""

    node: Node
    kernel: KernelDef
    inputs: list[Value]
    after: list[Instruction]
    outputs: list[Value] = field(default_factory=list)
    # The kernel, if it can be a line of generated code. Any other is called with a context.
    builtin: ArrayKernel | None = field(init=False)
    # Of a node that holds subgraphs: their programs by attr, and later their plans.
    subprograms: dict[str, Program] = field(default_factory=dict)
    nested: Nested | None = None
    takes_on: Sequence[str] = ()  # The devices of its inputs, if its kernel does not say.
    note: str = ""  # Of one that the compiler has added: what it does.

    def __post_init__(self) -> None:
        implementation = self.kernel.implementation
        self.builtin = implementation if isinstance(implementation, ArrayKernel) else None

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
        op, attrs = self.node._def, self.node._attrs
        return op, self.kernel, *[fingerprint(attrs[name]) for name in op.attrs]

    def input_devices(self) -> Sequence[str]:
        return self.takes_on or argument_devices(self.node, self.kernel, self.node._def.inputs)

    def output_devices(self) -> list[str]:
        return argument_devices(self.node, self.kernel, self.node._def.outputs)

    def reads_only_shapes(self) -> bool:
        kernel = self.builtin
        return kernel is not None and kernel.lowering is BLIND and not kernel.is_view

    def bind(self, on_host: bool = False) -> Callable[..., Any]:
        """The function that computes a built-in node: on its device, unless `on_host`."""
        assert self.builtin is not None
        ends = self.node.inputs, self.node.outputs
        shapes = StaticShapes(*[tensors[0].shape if tensors else UNKNOWN for tensors in ends])
        if on_host or self.kernel.device == CPU:
            return self.builtin.bind(np, self.node._attrs, shapes)
        gpu = find_gpu(self.kernel.device)
        return functools.partial(gpu.run_pure, self.builtin.bind(gpu.xp, self.node._attrs, shapes))


def argument_devices(node: Node, kernel: KernelDef, args: Sequence[ArgDef]) -> list[str]:
    """Where a kernel has each of its flat inputs, or outputs."""
    flat = flat_args(args, node._attrs)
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
