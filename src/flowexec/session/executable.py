"""Make a plan with its kernels, and run steps of it.

`Executable.run` checks the feeds, and then takes the cheapest way that applies:

1. one call of the plan's only region, if there is nothing to schedule;
2. a `StraightStep`, if the step is awaited on asyncio and the plan is a sequence of waves;
3. a `PlanStep`, which can run any plan.

A step that is watched, or first needs another plan or a long conversion of its feeds, goes through
`_prepare_and_run`. Steps on any thread share an executable, and change only its caches.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from flowexec.compiler.backend import Backend
from flowexec.compiler.cost import WORTH_COMPILING, CostOfInputs
from flowexec.compiler.ir import Instruction, program_of
from flowexec.compiler.passes.pruning import prune
from flowexec.compiler.plan import Options, make_plan
from flowexec.compiler.region import Region
from flowexec.core.errors import CancelledError, InvalidArgumentError, OpError
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.options import invalid_option, is_real
from flowexec.core.system.collector import collector_paused
from flowexec.core.system.memo import Memo
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.frame import BoundPlan
from flowexec.scheduler.hosting.kernels import HostedPlugin
from flowexec.scheduler.loops import blocking_context
from flowexec.scheduler.offloading import Work, on_a_helper
from flowexec.scheduler.runtime import Runtime, cancelled_by_close
from flowexec.scheduler.scope import Origin
from flowexec.scheduler.stalls import avoid_blocked_loop
from flowexec.scheduler.step import PlanStep
from flowexec.scheduler.straight import StraightPlan, StraightStep, waves_of
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.wakers import AsyncioWaker, is_on_asyncio, new_waker
from flowexec.scheduler.watching.numerics import check_feeds
from flowexec.scheduler.watching.spans import Recorder
from flowexec.scheduler.watching.watches import StepWatch
from flowexec.session.feeds import FedElsewhere, FeedChecker, SlowToConvert
from flowexec.session.planning import Planning
from flowexec.session.reporting import assign_step_id
from flowexec.session.setup import Fusion, Setup

# Compiling takes time for each node, so a step must do `WORTH_COMPILING` more work for every this
# many nodes before it is compiled.
_NODES_PER_SHARE = 32


class Executable:
    """A plan with the session's kernels for it, which is all that a step needs but the feeds.

    With `Fusion.NEVER`, nothing is simplified or compiled, and each node runs its NumPy kernel.
    With `Fusion.WHEN_LARGE`, a step whose feeds show it to be large goes to a second, compiled
    executable.

    The plan expects its feeds on the devices `fed_on`, and a step with feeds elsewhere goes to a
    variant. If `may_call_ops` is false, no op of the user's is constant-folded, and
    `skipped_a_fold` says whether one would have been.
    """

    def __init__(
        self,
        setup: Setup,
        fetches: Sequence[Tensor | Node],
        feeds: Sequence[Tensor],
        fusion: Fusion,
        to_host: bool,
        fed_on: Sequence[str] = (),
        may_call_ops: bool = True,
    ) -> None:
        self._may_call_ops, self.skipped_a_fold = may_call_ops, False
        runtime, placer = setup.runtime, setup.placer
        self._runtime, self._binder = runtime, setup.binder
        self.checks_numerics = setup.checks_numerics
        self.feeds = FeedChecker(feeds, fed_on)
        self._variant = functools.partial(_LazyPlan, setup, fetches, feeds, fusion, to_host)
        self._variants: Memo[_LazyPlan] = Memo()
        devices = set(fed_on)

        def kernel_for(node: Node) -> KernelDef:
            kernel = setup.overrides.kernel_for(node) or placer.kernel_for(node)
            devices.add(kernel.device)
            return kernel

        tensors = [fetch for fetch in fetches if isinstance(fetch, Tensor)]
        targets = [fetch for fetch in fetches if isinstance(fetch, Node)]
        with collector_paused():  # Collections would double the time of planning.
            program = prune(tensors, targets, feeds, kernel_for)
        for value, device in zip(program.feeds, fed_on, strict=False):
            value.device = device
        backends: dict[str, Backend] = {}
        passes = None
        if gpus := devices - {CPU}:
            from flowexec.backends.cuda.backend import CudaBackend
            from flowexec.backends.cuda.offloading import offload

            for name in gpus:
                find_gpu(name)
            fuses = fusion is not Fusion.NEVER
            backends |= dict.fromkeys(gpus if fuses else (), CudaBackend(placer.uploads))
            passes = functools.partial(offload, uploads=placer.uploads, fuses=fuses)
        if fusion is Fusion.ALWAYS:
            from flowexec.backends.cpu.backend import CpuBackend

            backends[CPU] = CpuBackend()
        self._kernels = {x.node: setup.binder.kernel(x.node, x.kernel) for x in program.called()}
        launched = {node for node, kernel in self._kernels.items() if kernel.style != "inline"}
        plugin_styles = {
            node: x.style for node, x in self._kernels.items() if isinstance(x, HostedPlugin)
        }
        with collector_paused():
            evaluate = None if fusion is Fusion.NEVER else self._fold
            self.plan = make_plan(
                program, Options(launched, plugin_styles, evaluate, backends, passes), to_host
            )
        self._bound = self._binder.bind(self.plan, self._kernels)
        waves = None if self.checks_numerics else waves_of(self._bound)
        self.straight = StraightPlan(self._bound, waves, len(feeds)) if waves else None
        self._compiled: _LazyPlan | None = None
        if fusion is Fusion.WHEN_LARGE:
            work = WORTH_COMPILING * (1 + len(program.instructions) // _NODES_PER_SHARE)
            self._cost = CostOfInputs(
                program.feeds, program.instructions, work, assumes_the_worst=False
            )
            self._compiled = _LazyPlan(setup, fetches, feeds, Fusion.ALWAYS, to_host, fed_on)
        # With no deadline to keep and no loop to keep free, a step is one call of this region.
        is_plain = runtime.queue is None and not self.checks_numerics
        self.direct = self.plan.direct if is_plain else None

    async def run(
        self,
        values: Collection[Any],
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
        origin: Origin | None = None,
        is_converted: bool = False,
    ) -> list[Array]:
        """Run one step, and return the fetched arrays.

        Unless `is_awaited`, the coroutine blocks, and must be run with `waiting.complete`. `origin`
        stands for the caller of a step on a cluster's worker. `is_converted` says that the values
        have already been through the feed checker.
        """
        arrays = None
        if trace is None and not self.checks_numerics:
            must_be_quick = not is_converted and (is_awaited or deadline is not None)
            try:  # noqa: SIM105  A context manager would cost as much as the check.
                arrays, sizes = self.feeds.check(values, must_be_quick)
            except (FedElsewhere, SlowToConvert):
                pass
        if arrays is None:
            return await self._prepare_and_run(list(values), deadline, trace, is_awaited, origin)
        if self._compiled is not None and self._cost.is_reached(arrays):
            if (compiled := self._compiled.executable) is None:
                return await self._prepare_and_run(arrays, deadline, None, is_awaited, origin)
            return await compiled.run(arrays, deadline, None, is_awaited, origin, is_converted=True)
        region = self.direct if deadline is None and origin is None else None
        # Trio expects every await to be a checkpoint, which only a `Step` provides.
        if region and not (is_awaited and (region.is_expensive(arrays) or not is_on_asyncio())):
            results = self._call(region, arrays, sizes)
        elif is_awaited and origin is None and self.straight and is_on_asyncio():
            waker = AsyncioWaker(asyncio.get_running_loop())
            step = StraightStep(self._runtime, self.straight, arrays, sizes, deadline, waker)
            results = await step.run()
        else:
            results = await self._step(arrays, sizes, deadline, is_awaited, origin).run()
        return self._guarded(results) if self.plan.guards else results

    def _step(
        self,
        arrays: list[Array],
        sizes: Sizes,
        deadline: float | None,
        is_awaited: bool,
        origin: Origin | None,
        watch: StepWatch | None = None,
    ) -> PlanStep:
        runtime, bound = self._runtime, self._bound if watch is None else self._watched
        if is_awaited:
            context = contextvars.copy_context()
        elif bound.needs_a_loop:
            context = avoid_blocked_loop(runtime.loops, blocking_context(), deadline)
        else:
            context = blocking_context()
        waker = new_waker(is_awaited)
        return PlanStep(
            runtime, bound, arrays, sizes.copy(), deadline, context, waker, watch, origin
        )

    async def _prepare_and_run(
        self,
        values: list[Any],
        deadline: float | None,
        trace: Recorder | None,
        is_awaited: bool,
        origin: Origin | None,
    ) -> list[Array]:
        """Run a step that is watched, or that first needs another plan or a long conversion."""
        with self._runtime.admitted_call():
            try:
                chosen, arrays, sizes = await self._prepare(values, deadline, is_awaited)
            except OpError:
                with self._watching(trace):  # This gives the trace the failed step, with its error.
                    raise
            if sizes is None or (trace is None and not self.checks_numerics):
                is_converted = sizes is not None
                return await chosen.run(arrays, deadline, trace, is_awaited, origin, is_converted)
            with self._watching(trace) as watch:
                if self.checks_numerics:
                    check_feeds(self.feeds.tensors, arrays)
                step = chosen._step(arrays, sizes, deadline, is_awaited, origin, watch)
                return chosen._guarded(await step.run())

    async def _prepare(
        self, values: list[Any], deadline: float | None, is_awaited: bool
    ) -> tuple[Executable, list[Any], Sizes | None]:
        """Return the executable for these values, the checked feeds, and their symbolic sizes.

        Values on other devices are left for their own executable to check, so their sizes are None.
        """
        runtime = self._runtime
        if (fed_on := self.feeds.devices_of(values)) != self.feeds.devices:
            variant = self._variants.get(fed_on) or self._variants.keep(
                fed_on, self._variant(fed_on)
            )
            return await variant.planned(runtime, deadline, is_awaited), values, None
        checked = None
        with contextlib.suppress(SlowToConvert):
            checked = self.feeds.check(values, is_awaited or deadline is not None)
        if checked is None:
            convert = functools.partial(self.feeds.convert_on_the_host, values)
            work = Work(convert, "feed", "its feeds were being converted")
            checked = self.feeds.check(await on_a_helper(runtime, work, deadline, is_awaited))
        arrays, sizes = checked
        if self._compiled is not None and self._cost.is_reached(arrays):
            return await self._compiled.planned(runtime, deadline, is_awaited), arrays, sizes
        return self, arrays, sizes

    def copied(self, values: Collection[Any]) -> list[Array]:
        """Check the feeds, and return a copy of each in a buffer of its own."""
        return copied_feeds(self.feeds, values)

    @functools.cached_property
    def _watched(self) -> BoundPlan:
        return self._binder.bind(self.plan, self._kernels, is_watched=True)

    def _call(self, region: Region, arrays: list[Array], sizes: Sizes) -> list[Array]:
        """Run a step that has nothing to schedule, as one call of its region."""
        own_sizes = sizes.copy() if region.needs_sizes else sizes
        try:
            results = region.run(arrays, own_sizes, self._runtime.cancellation)
        # A subgraph or a segment in the region reports the cancellation by raising.
        except CancelledError:
            raise cancelled_by_close() from None
        if results is None:
            raise cancelled_by_close()
        return results

    @contextlib.contextmanager
    def _watching(self, trace: Recorder | None) -> Iterator[StepWatch]:
        """Yield a watch for one step, and close it with the step's outcome."""
        if not isinstance(trace, Recorder | None):
            raise InvalidArgumentError(f"trace is an fx.Trace() or None, not {trace!r}")
        watch = StepWatch(trace, self.checks_numerics)
        try:
            yield watch
        except BaseException as error:
            if isinstance(error, OpError):
                assign_step_id(error)
            watch.close(error)
            raise
        watch.close(None)

    def _guarded(self, results: list[Array]) -> list[Array]:
        """Copy or make read-only the results that may share memory with something else."""
        for index, guard in self.plan.guards:
            results[index] = guard(results[index])
        return results

    def _fold(self, instruction: Instruction, inputs: list[Array]) -> list[Array] | None:
        """Call a pure kernel on constants in a step of its own, or return None to skip that."""
        kernel = self._kernels[instruction.node]
        if kernel.style != "inline" or isinstance(kernel, HostedPlugin):
            return None
        if not self._may_call_ops:
            self.skipped_a_fold = True
            return None
        bound = self._binder.bind(make_plan(program_of(instruction), Options()), self._kernels)
        waker = new_waker(is_awaited=False)
        step = _FoldingStep(self._runtime, bound, inputs, Sizes(), None, blocking_context(), waker)
        return complete(step.run())  # type: ignore[no-any-return]


class _FoldingStep(PlanStep):
    """A step that folds a constant while planning, and so does not count towards `max_steps`."""

    needs_a_permit = False


class _LazyPlan:
    """An `Executable` that is planned only when a step needs it."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments, self._planning = arguments, Planning[Executable]()
        self.executable: Executable | None = None

    async def planned(
        self, runtime: Runtime, deadline: float | None, is_awaited: bool
    ) -> Executable:
        return self.executable or await self._planning.run(
            runtime, self._make, deadline, is_awaited
        )

    def _make(self) -> Executable:
        self.executable = self.executable or Executable(*self._arguments)
        return self.executable


def copied_feeds(feeds: FeedChecker, values: Collection[Any]) -> list[Array]:
    """Check the feeds on whichever devices they are, and return a copy of each."""
    if (devices := feeds.devices_of(values)) != feeds.devices:
        feeds = FeedChecker(feeds.tensors, devices)
    return [
        x.copy("K") if device == CPU else find_gpu(device).snapshot(x)
        for x, device in zip(feeds.check(values)[0], feeds.devices, strict=True)
    ]


def deadline_after(timeout: float) -> float | None:
    """Check a timeout, and return its deadline on `time.monotonic`'s clock, or None if infinite."""
    if type(timeout) in (int, float) and -math.inf < timeout < math.inf:
        return time.monotonic() + timeout
    if not is_real(timeout) or math.isnan(timeout):
        raise invalid_option("timeout", "a number of seconds or None", timeout)
    return None if timeout == math.inf else time.monotonic() + float(timeout)
