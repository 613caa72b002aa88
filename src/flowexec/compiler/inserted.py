"""Build the instructions that a pass inserts, such as copies.

Each gets a node of its own that no graph lists. Errors, traces and `explain` can then report it
like any other instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowexec.compiler.ir import Instruction, Value
from flowexec.core.ops.kernel import ArrayKernel, KernelDef
from flowexec.core.ops.op_def import Inferred, OpDef
from flowexec.core.ops.specs import parse_attr
from flowexec.graph.node import Node

_ATTRS = [parse_attr("T: list(type)"), parse_attr("dtype: type")]


def inserted_op(name: str) -> OpDef:
    """Return an unregistered op that takes any inputs and has one output."""
    return OpDef.parse(name, ["input: T"], ["output: dtype"], _ATTRS)


def inserted(
    op: OpDef,
    name: str,
    device: str,
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    like: Value,
    note: str,
) -> Instruction:
    """Return an instruction that calls `fn` on `device`.

    Its one output has the dtype and shape of `like`. `note` is the line that `explain` prints.
    """
    tensors, origin = tuple(x.tensor for x in inputs), like.tensor.node
    attrs = {"T": [x.dtype for x in tensors], "dtype": like.tensor.dtype}
    inferred = Inferred([like.tensor._facts], (), ())
    node = Node(origin.graph, name, op, tensors, attrs, inferred, (), device, origin.source)
    kernel = KernelDef(op.name, ArrayKernel(lambda *_: fn), device)
    instruction = Instruction(node, kernel, list(inputs), [])
    instruction.note = note
    instruction.outputs = [Value(node.outputs[0], instruction, device=device)]
    return instruction
