"""Run the subgraph of an `fx.guarded` or `fx.batched` node as the kernel inside its policies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

from flowexec.core.errors import CancelledError
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.graph.node import Node
from flowexec.scheduler.calls.call import Call
from flowexec.scheduler.frame import BoundPlan
from flowexec.scheduler.hosting.kernels import HostedCall, HostedKernel
from flowexec.scheduler.policies.attempt import Attempt
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import Child, NodeCall, Scope, take_once
from flowexec.scheduler.step import PlanStep
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.wakers import AsyncioWaker, ThreadWaker, Waker
from flowexec.scheduler.watching.watches import StepWatch


class HostedBody(HostedKernel):
    """A kernel whose every call runs one step of a subgraph.

    `bind(is_watched)` returns the subgraph's bound plan. A worker thread drives a body that has
    nothing to wait for. A task drives any other body, so that calls overlap without a thread each.
    """

    def __init__(self, node: Node, bind: Callable[[bool], BoundPlan], checks_numerics: bool):
        super().__init__(node, "coroutine" if bind(False).has_launches else "expensive", False)
        self._parameters = node._attrs["body"].inputs
        self._bind, self._checks_numerics = bind, checks_numerics

    def begin(self, call: HostedCall, done: Callable[[], None] | None = None) -> Any:
        assert isinstance(call, Call)
        if self.style == "coroutine":
            return self._run(call, AsyncioWaker(asyncio.get_running_loop()))
        return complete(self._run(call, ThreadWaker()))

    def collect(self, call: HostedCall) -> list[Array]:
        outputs: list[Array] = call.result
        call.result = None
        return outputs

    async def _run(self, call: Call, waker: Waker) -> Any:
        # A shared call has no watch, since a caller's trace must not record what others asked for.
        outer = call.frame.watch
        bound, sizes = self._bind(outer is not None or self._checks_numerics), Sizes()
        if (direct := bound.plan.direct) is None or direct.needs_sizes:
            for array, parameter in zip(call.inputs, self._parameters, strict=True):
                sizes.check(array.shape, parameter.shape)
        step = _BodyStep(call, bound, sizes, waker)
        if outer is not None:
            step.root.watch = outer.inside(call.open_span, bound.plan)
        elif self._checks_numerics:
            step.root.watch = StepWatch(None, checks_numerics=True).of_frame(step.id, bound.plan)
        return await step.run()


class _BodyStep(PlanStep):
    """A step of a subgraph, which has the id, deadline and context variables of its attempt.

    It keeps the attempt's slot until the last of its own calls has stopped running.
    """

    has_caller = needs_a_permit = False

    def __init__(self, call: Call, bound: BoundPlan, sizes: Sizes, waker: Waker) -> None:
        self._attempt = attempt = cast(Attempt, call.scope)
        runtime = cast(Runtime, attempt.runtime)
        super().__init__(
            runtime, bound, call.inputs, sizes, attempt.deadline, attempt.context, waker
        )
        self.id, self.job = attempt.id, call.job
        # On an event loop, a sync kernel could not be left behind, and would block other steps.
        self.calls_inline = not waker.is_awaited
        # This holds the function that releases the slot, if there is one, for `take_once`.
        self._slot = list(filter(None, [attempt.take_slot()]))
        call.on_cancel(self._cancel)

    @property
    def enclosing_call(self) -> Any:
        return self._attempt.enclosing_call

    def clients(self) -> Sequence[Scope]:
        return [self._attempt]

    def end_call(self, call: NodeCall) -> bool:
        has_ended = super().end_call(call)
        self._release_slot_if_ended()
        return has_ended

    def forget(self, child: Child) -> None:
        super().forget(child)
        self._release_slot_if_ended()

    def leave(self) -> None:
        super().leave()
        self._release_slot_if_ended()

    def _release_slot_if_ended(self) -> None:
        if self.is_over and not self.running and (release := take_once(self._slot)):
            release()

    def _should_offload(self) -> bool:
        return self.waker.is_awaited  # A worker that waited for another could wait for ever.

    def _cancel(self) -> None:
        if not self.is_over:
            self.fail(CancelledError("no step waits for this call any more"))
            self.cancel_running()  # The driver may be busy in an inline kernel.
