"""Putting one instruction, which launches one kernel, in the place of each elementwise group."""

from __future__ import annotations

import dataclasses
import textwrap

from flowexec.compiler.codegen import MemberFailure
from flowexec.compiler.fusion.loops import find_groups
from flowexec.compiler.gpu.cuda import kernel_source
from flowexec.compiler.inserted import inserted, inserted_op
from flowexec.compiler.program import Instruction, Program
from flowexec.compiler.statements import Group
from flowexec.core.dtypes import Array
from flowexec.core.errors import OpError
from flowexec.core.facts import Facts
from flowexec.core.memo import Memo
from flowexec.core.shapes import Shape
from flowexec.devices import CPU, find_gpu
from flowexec.devices.elementwise import ElementwiseKernel, KernelSource
from flowexec.graph.node import node_error

_FUSED = inserted_op("FusedKernel")


def fuse_on_gpus(program: Program) -> None:
    for device in sorted({x.kernel.device for x in program.instructions} - {CPU}):
        instructions = program.instructions
        candidates = {
            x for x in instructions if x.kernel.device == device and x.builtin and x.builtin.fusion
        }
        # As the caller reads the fetches, each ends a group, and no group has two outputs.
        caller = dataclasses.replace(instructions[-1], inputs=program.fetches, after=[], outputs=[])
        groups = [x for x in find_groups([*instructions, caller], candidates, ()) if x.inputs]
        launches = {x.instructions[-1]: _as_instruction(x, device) for x in groups}
        fused = {x for group in groups for x in group.instructions}
        program.instructions = [
            launches.get(x, x) for x in instructions if x in launches or x not in fused
        ]
        for instruction in program.instructions:
            instruction.after = [launches.get(x, x) for x in instruction.after]


def _as_instruction(group: Group, device: str) -> Instruction:
    [result], source = group.outputs, kernel_source(group.spec)
    name, ops = result.tensor.node.name, " ".join(x.node.op for x in group.instructions)
    note = (
        f"{name!r} is one fused kernel on {device}: {ops}\n{textwrap.indent(source.body, '    ')}"
    )
    launch = _Launch(group, source, device)
    instruction = inserted(_FUSED, name, device, launch, group.inputs, result, note)
    instruction.after = [other for x in group.instructions for other in x.after]
    instruction.outputs, result.producer = [result], instruction
    return instruction


class _Launch:
    """Scalar constants travel as the kernel's arguments, so are never uploaded."""

    def __init__(self, group: Group, source: KernelSource, device: str) -> None:
        self._group = group
        self._kernel = ElementwiseKernel(find_gpu(device), source)
        self._scalars = [x.constant[()] for x in group.scalars if x.constant is not None]
        self._accepted: Memo[bool] = Memo()

    def __call__(self, *inputs: Array) -> Array:
        shapes = tuple([array.shape for array in inputs])
        if not self._accepted.get(shapes):
            self._check(shapes)
            self._accepted.keep(shapes, True)
        return self._kernel(inputs, self._scalars)

    def _check(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        """The kernel broadcasts all that it can, which is more than some ops allow."""
        known = dict(zip(self._group.inputs, shapes, strict=True))
        for instruction in self._group.instructions:
            node, real = instruction.node, [known.get(x, ()) for x in instruction.inputs]
            facts = [Facts(x.dtype, Shape(s)) for x, s in zip(node.inputs, real, strict=True)]
            try:
                [output] = node._def.infer(node.name, facts, node._attrs).outputs
            except OpError as error:
                raise MemberFailure(node_error(node, error, "compute", real)) from None
            known[instruction.outputs[0]] = tuple(size or 0 for size in output.shape.as_list())
