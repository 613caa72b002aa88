"""Plan the subgraphs of a control-flow node, and run them inline where that is possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.compiler.ir import Instruction, Program
from flowexec.core.errors import CancelledError
from flowexec.core.ops.control import Body, ControlKernel
from flowexec.core.ops.kernel import ArrayKernel
from flowexec.core.ops.watching import Watch
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes

if TYPE_CHECKING:
    from flowexec.compiler.plan import Plan
    from flowexec.compiler.region import Region


def control_kernel(instruction: Instruction) -> type[ControlKernel]:
    """Return the kernel of an instruction that has subprograms."""
    kind = instruction.kernel.implementation
    assert isinstance(kind, type)
    assert issubclass(kind, ControlKernel)
    return kind


class Nested:
    """The control-flow kernel of a node, and a plan for each of its subgraphs.

    If no subgraph needs the scheduler, `regions` has the single region of each, and the node can be
    a line of its parent's region. Otherwise `regions` is empty.
    """

    def __init__(self, instruction: Instruction, plan: Callable[[Program], Plan]) -> None:
        node, kind = instruction.node, control_kernel(instruction)
        self.passed_on = kind.passed_on(node._attrs)
        self.plans = {attr: plan(program) for attr, program in instruction.subprograms.items()}
        direct = {attr: x.direct for attr, x in self.plans.items() if x.direct is not None}
        is_plain = len(direct) == len(self.plans) and not kind.has_policies
        self.regions: Mapping[str, Region] = direct if is_plain else {}
        self._needs_sizes = not self.regions or any(x.needs_sizes for x in direct.values())
        self.kernel = kind(node._attrs, [x.shape for x in node.inputs], self._needs_sizes)
        # These are the devices of the node's inputs, followed by those of its outputs.
        self.devices = *instruction.input_devices(), *[x.device for x in instruction.outputs]

    def as_builtin(self) -> ArrayKernel | None:
        """Return a kernel that runs the node as a line of a region, or None if it cannot be one."""
        if not self.regions:
            return None
        needs_sizes = self._needs_sizes or self.kernel.needs_sizes
        return ArrayKernel(lambda *_: self._run, gives_several=True, needs_sizes=needs_sizes)

    def _run(
        self,
        *inputs: Array,
        sizes: Sizes,
        failures: Sequence[object],
        watched: tuple[Watch, Any] | None = None,
    ) -> list[Array]:
        bodies: dict[str, Body] = {
            attr: functools.partial(_call, self._routine(attr, watched), failures)
            for attr in self.regions
        }
        outputs = self.kernel.run(bodies, list(inputs), sizes)
        # Equal nodes may have been merged, and writing to one result must not change another. A
        # result on a GPU needs no copy here, since fetching it makes one.
        seen = set(map(id, inputs))
        for index, output in enumerate(outputs):
            is_repeat = id(output) not in seen and any(output is x for x in outputs[:index])
            if is_repeat and isinstance(output, np.ndarray):
                outputs[index] = np.copy(output)
        return outputs

    def _routine(self, attr: str, watched: tuple[Watch, Any] | None) -> Callable[..., Any]:
        """Return the generated function of a subgraph, in its watched form if there is a watch."""
        region, plan = self.regions[attr], self.plans[attr]
        if watched is None:
            return region.routine.fn
        watch, begun = watched
        return lambda *arguments: region.watched_routine.fn(*arguments, watch.inside(begun, plan))


def _call(
    routine: Callable[..., Any], failures: Sequence[object], arguments: list[Array], sizes: Sizes
) -> list[Array]:
    results: list[Array] = routine(arguments, sizes, failures)
    if failures:
        raise CancelledError("the step has stopped")
    return results
