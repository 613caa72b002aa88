"""Running the subgraph of an `fx.batched` node on the rows that were joined."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from flowexec.compiler.nesting import Nested
from flowexec.compiler.plan import Plan
from flowexec.core.errors import CancelledError, OpError
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control.batching import Batched
from flowexec.scheduler.frame import Frame
from flowexec.scheduler.policies.batching import Batcher, Site
from flowexec.scheduler.policies.keys import sameness_key
from flowexec.scheduler.policies.request import Outcome, Request
from flowexec.scheduler.policies.rows import RowLayout
from flowexec.scheduler.policies.sharing import SharedStep
from flowexec.scheduler.watching.kernel import WatchedKernel
from flowexec.scheduler.watching.watches import StepWatch


class BatchedBody:
    """The first stage of one such node in one plan. Its other plans have the same batcher."""

    def __init__(self, batcher: Batcher, node: Node, nested: Nested) -> None:
        kernel, plan = nested.kernel, nested.plans["body"]
        assert isinstance(kernel, Batched)
        self._batcher = batcher
        layout = RowLayout(kernel.batch, kernel.inputs, kernel.outputs)
        run = functools.partial(_run, plan, node._attrs["body"].inputs)
        site = Site(layout, functools.partial(run, False), _may_repeat(plan), kernel.runs_alone)
        self._site, self._checking_site = site, site._replace(inner=functools.partial(run, True))
        # Calls are joined only if the tensors that the body captures are the same for them all.
        constants = {index: plan.values[index] for index in nested.passed_on}
        self._varying = [index for index, value in constants.items() if value is None]
        self._constants = frozenset(  # A frozenset remembers its hash.
            (index, sameness_key(value)) for index, value in constants.items() if value is not None
        )

    def __call__(self, request: Request) -> None:
        varying = [(index, sameness_key(request.inputs[index])) for index in self._varying]
        key = self._constants.union(varying) if varying else self._constants
        checks_numerics = request.watch is not None and request.watch.checks_numerics
        self._batcher.serve(key, self._checking_site if checks_numerics else self._site, request)


def _may_repeat(plan: Plan) -> bool:
    """Whether each op in a plan has no effects, or has retries, which say that it may repeat."""
    for instruction in plan.instructions:
        policies, nested = instruction.kernel.policies, instruction.nested
        if instruction.node._def.has_effects and not (policies and policies.retries):
            return False
        if nested and not all(map(_may_repeat, nested.plans.values())):
            return False
    return True


def _run(plan: Plan, parameters: Sequence[Tensor], checks_numerics: bool, request: Request) -> None:
    step, sizes = request.step, Sizes()
    assert isinstance(step, SharedStep)
    request.get_ready()
    if request.is_over:
        return
    if plan.direct is None or plan.direct.needs_sizes:
        try:
            for array, parameter in zip(request.inputs, parameters, strict=True):
                sizes.check(array.shape, parameter.shape)
        except OpError as error:
            request.settle(error)
            return
    if plan.direct is not None and not checks_numerics:
        step.submit(functools.partial(_run_region, plan, sizes, request))
        return
    # A caller's trace must not record what is done for the others.
    kernels = {node: kernel.unwatched() for node, kernel in step.kernels.items()}
    watch = None
    if checks_numerics:
        kernels = {node: WatchedKernel(kernel) for node, kernel in kernels.items()}
        watch = StepWatch(None, checks_numerics=True).of_frame(step.id, plan)
    step.drive(Frame(step.agenda, plan, request.inputs, sizes, watch), kernels, request)


def _run_region(plan: Plan, sizes: Sizes, request: Request) -> None:
    assert plan.direct is not None
    if request.is_over:
        return
    outcome: Outcome | None
    try:
        outcome = plan.direct.run(request.inputs.copy(), sizes, request.step.failures)
    except BaseException as error:
        outcome = error
    request.settle(CancelledError("the step has stopped") if outcome is None else outcome)
