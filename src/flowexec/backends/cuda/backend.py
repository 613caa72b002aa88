"""The `Backend` of a GPU, which runs each elementwise loop as one CUDA kernel."""

from __future__ import annotations

from collections.abc import Sequence

from flowexec.backends.cuda.source import kernel_source
from flowexec.compiler.backend import Form
from flowexec.compiler.failures import MemberFailure
from flowexec.compiler.fusion.pieces import Group, Segment, main_node, piece_nodes
from flowexec.compiler.ir import Instruction
from flowexec.core.dtypes import Array, name_of
from flowexec.core.emitter import FUSABLE_DTYPES
from flowexec.core.errors import OpError
from flowexec.core.facts import Facts
from flowexec.core.memo import Memo
from flowexec.core.shapes import Shape
from flowexec.core.watching import Watch
from flowexec.devices import find_gpu
from flowexec.devices.elementwise import ElementwiseKernel
from flowexec.graph.node import node_error


class CudaBackend:
    joins_pieces = False

    def supports(self, instruction: Instruction, form: Form) -> bool:
        values = instruction.inputs + instruction.outputs
        has_dtypes = all(name_of(x.dtype) in FUSABLE_DTYPES for x in values)
        return form is Form.ELEMENTWISE and has_dtypes

    def compile(self, segment: Segment) -> CudaCall:
        [group] = segment.pieces
        assert isinstance(group, Group)
        return CudaCall(segment, group)


class CudaCall:
    """The `Code` of one loop. Its scalars travel as the kernel's arguments."""

    def __init__(self, segment: Segment, group: Group) -> None:
        self._group, source = group, kernel_source(group.spec)
        self.listing = source.body
        self._order = list(map(segment.inputs.index, group.inputs))
        self._gpu = find_gpu(group.instructions[0].kernel.device)
        self._kernel = ElementwiseKernel(self._gpu, source)
        self._scalars = [x[()] for x in group.scalars]
        self._accepted: Memo[bool] = Memo()

    def quick(self, *inputs: Array) -> list[Array]:
        arrays = [inputs[index] for index in self._order]
        shapes = tuple([array.shape for array in arrays])
        if not self._accepted.get(shapes):
            self._check(shapes)
            self._accepted.keep(shapes, True)
        return [self._gpu.run_pure(self._kernel, arrays, self._scalars)]

    def run(
        self, inputs: Sequence[Array], failures: Sequence[object], watch: Watch | None
    ) -> list[Array]:
        begun = watch and watch.begin(piece_nodes(self._group), inputs, main_node(self._group))
        outputs = self.quick(*inputs)
        if watch is not None:
            watch.end(begun, outputs)
        return outputs

    def nanoseconds(self, inputs: Sequence[Array]) -> None:
        """Any launch may wait for the device."""

    def warm_up(self) -> None:
        """The kernel is compiled for the layout of its inputs, when it first meets that."""

    def _check(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        """The kernel broadcasts all that it can, which is more than some ops allow."""
        known = dict(zip(self._group.inputs, shapes, strict=True))
        for instruction in self._group.instructions:
            real = [known.get(x, ()) for x in instruction.inputs]
            facts = [
                Facts(x.dtype, Shape(s)) for x, s in zip(instruction.inputs, real, strict=True)
            ]
            try:
                [output] = instruction.infer(facts).outputs
            except OpError as error:
                raise MemberFailure(node_error(instruction.node, error, "compute", real)) from None
            known[instruction.outputs[0]] = tuple(size or 0 for size in output.shape.as_list())
