"""Running the subgraph of an `fx.batched` node on the rows that were joined."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from flowexec.compiler.cost import at_any_depth
from flowexec.compiler.nesting import Nested
from flowexec.compiler.plan import Plan
from flowexec.core.errors import CancelledError, OpError
from flowexec.core.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.kernels.control.batching import Batched
from flowexec.kernels.state.sampling import RANDOM_OPS
from flowexec.scheduler.frame import BoundPlan
from flowexec.scheduler.policies.batching import Batcher, Site
from flowexec.scheduler.policies.keys import sameness_key
from flowexec.scheduler.policies.request import Outcome, Request
from flowexec.scheduler.policies.rows import RowLayout
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import Scope
from flowexec.scheduler.step import PlanStep
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.wakers import AsyncioWaker, ThreadWaker, Waker
from flowexec.scheduler.watching.watches import StepWatch


class BatchedBody:
    """The first stage of one such node in one plan. Its other plans have the same batcher.

    `bind` gives the body with its kernels, which are watched if it is told so.
    """

    def __init__(
        self, batcher: Batcher, node: Node, nested: Nested, bind: Callable[[bool], BoundPlan]
    ) -> None:
        kernel, plan = nested.kernel, nested.plans["body"]
        assert isinstance(kernel, Batched)
        self._batcher = batcher
        layout = RowLayout(kernel.batch, kernel.inputs, kernel.outputs)
        runner = functools.partial(_Runner, node, functools.cache(bind))
        site = Site(layout, runner(False), _may_repeat(plan), kernel.runs_alone, _is_seeded(plan))
        self._site, self._checking_site = site, site._replace(inner=runner(True))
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
    return all(
        not x.node._def.has_effects or (x.kernel.policies and x.kernel.policies.retries)
        for x in at_any_depth(plan.instructions)
    )


def _is_seeded(plan: Plan) -> bool:
    """Whether a plan draws seeded random numbers, which repeat only if drawn in one order."""
    nodes = (x.node for x in at_any_depth(plan.instructions))
    return any(x.op in RANDOM_OPS and (x._attrs["seed"] or x._attrs["seed2"]) for x in nodes)


class _Runner:
    """The last stage of a body. It runs a step for each batch.

    A worker drives a body that has nothing to wait for. A task on the session's loop drives any
    other, so that batches overlap without holding a thread each.
    """

    def __init__(self, node: Node, bind: Callable[[bool], BoundPlan], checks: bool) -> None:
        self._parameters = node._attrs["body"].inputs
        self._bind, self._checks_numerics = bind, checks
        self._tasks: set[object] = set()  # A loop holds its tasks only weakly.

    def __call__(self, request: Request) -> None:
        request.when_ready(functools.partial(self._start, request))

    def _start(self, request: Request) -> None:
        if request.is_over:
            return
        if not self._bind(self._checks_numerics).has_launches:
            request.offload(lambda: complete(self._run(request, ThreadWaker())), calls_kernels=True)
            return
        try:
            loop = request.scope.loop
        except OpError as error:
            request.settle(error)
            return

        def start_task() -> None:
            self._tasks.add(task := loop.create_task(self._run(request, AsyncioWaker(loop))))
            task.add_done_callback(self._tasks.discard)

        loop.call_soon_threadsafe(start_task, context=request.scope.context.copy())

    async def _run(self, request: Request, waker: Waker) -> None:
        if request.is_over:
            return
        bound, sizes = self._bind(self._checks_numerics), Sizes()
        outcome: Outcome
        try:
            if (direct := bound.plan.direct) is None or direct.needs_sizes:
                for array, parameter in zip(request.inputs, self._parameters, strict=True):
                    sizes.check(array.shape, parameter.shape)
            # A caller's trace must not record what is done for the others.
            watch = StepWatch(None, checks_numerics=True) if self._checks_numerics else None
            outcome = await _BodyStep(request, bound, sizes, waker, watch).run()
        except BaseException as error:
            outcome = error
        request.settle(outcome)
        del outcome  # An error's traceback holds this frame.


class _BodyStep(PlanStep):
    """It works for the shared scope of its request, and stops when that request ends."""

    has_caller = takes_a_place = False

    def __init__(
        self,
        request: Request,
        bound: BoundPlan,
        sizes: Sizes,
        waker: Waker,
        watch: StepWatch | None,
    ) -> None:
        self._shared = shared = request.scope
        runtime = cast(Runtime, shared.runtime)
        super().__init__(runtime, bound, request.inputs, sizes, None, shared.context, waker, watch)
        # On the session's loop, a sync kernel would hold up the steps of everyone else.
        self.calls_inline, self.job = not waker.is_awaited, request.job
        runtime.scopes.add(self)  # Before the shared scope can go, and its kernels be closed.
        request.when_over(self._give_up)

    @property
    def enclosing_call(self) -> Any:
        return self._shared.enclosing_call

    def clients(self) -> Sequence[Scope]:
        return [self._shared]

    def _give_up(self) -> None:
        if not self.is_over:
            self.fail(CancelledError("no step waits for this call any more"))
            self.cancel_running()  # The driver may be held by an inline kernel.
