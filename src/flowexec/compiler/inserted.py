"""The copies that the compiler adds. Each has a node of its own, in no graph's list.

So errors, traces and `explain` tell of them as of any other.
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
    """A call of `fn` on `device`, with one output of the dtype and shape of `like`."""
    tensors, origin = tuple(x.tensor for x in inputs), like.tensor.node
    attrs = {"T": [x.dtype for x in tensors], "dtype": like.tensor.dtype}
    inferred = Inferred([like.tensor._facts], (), ())
    node = Node(origin.graph, name, op, tensors, attrs, inferred, (), device, origin.source)
    kernel = KernelDef(op.name, ArrayKernel(lambda *_: fn), device)
    instruction = Instruction(node, kernel, list(inputs), [])
    instruction.note = note
    instruction.outputs = [Value(node.outputs[0], instruction, device=device)]
    return instruction
