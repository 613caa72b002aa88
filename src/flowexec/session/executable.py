"""A plan together with the session's kernels for it: all that a run needs but the feeds."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from flowexec.compiler.backend import Backend
from flowexec.compiler.cost import WORTH_COMPILING, CostOfInputs
from flowexec.compiler.ir import Instruction, Program, alone
from flowexec.compiler.passes.pruning import prune
from flowexec.compiler.plan import Options, Plan, make_plan
from flowexec.compiler.region import Region
from flowexec.core.collector import collector_paused
from flowexec.core.dtypes import Array
from flowexec.core.errors import CancelledError, Code, InvalidArgumentError, OpError
from flowexec.core.kernel import KernelDef
from flowexec.core.memo import Memo
from flowexec.core.options import is_real, refusal
from flowexec.core.sizes import Sizes
from flowexec.devices import CPU, find_gpu
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.counters import Counters
from flowexec.scheduler.drivers import run_awaited, run_blocking
from flowexec.scheduler.hosting.kernels import HostedKernel, HostedNative
from flowexec.scheduler.runtime import Runtime, cancelled_by_close
from flowexec.scheduler.step import next_step_id
from flowexec.scheduler.watching.kernel import WatchedKernel
from flowexec.scheduler.watching.numerics import check_feeds
from flowexec.scheduler.watching.spans import Recorder
from flowexec.scheduler.watching.watches import StepWatch
from flowexec.session.feeds import FedElsewhere, FeedChecker
from flowexec.session.planning import Planning, early_call
from flowexec.session.setup import Fusion, Setup

# Compiling takes time for each node, so `WORTH_COMPILING` is asked for again for each so many.
_NODES_PER_SHARE = 32


class Executable:
    """With `Fusion.NEVER`, nothing is simplified either: each node runs its plain kernel.

    With `Fusion.WHEN_LARGE`, a step whose feeds show it to be large goes to a compiled twin.
    It is planned for feeds on `fed_on`, and hands a step with feeds elsewhere to a variant.
    Unless it `may_call_ops`, it folds no op of the user's, and notes if it `skipped_a_fold`.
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
        self._runtime, self._queue = runtime, setup.queue
        self.checks_numerics = setup.checks_numerics
        self.feeds = FeedChecker(feeds, fed_on)
        self._plan_variant = functools.partial(Executable, setup, fetches, feeds, fusion, to_host)
        self._variants: Memo[Executable] = Memo()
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
            backends |= dict.fromkeys(gpus if fuses else (), CudaBackend())
            passes = functools.partial(offload, uploads=placer.uploads, fuses=fuses)
        if fusion is Fusion.ALWAYS:
            from flowexec.backends.cpu.backend import CpuBackend

            backends[CPU] = CpuBackend()
        self._kernels = {x.node: runtime.kernel(x.node, x.kernel) for x in program.called()}
        launched = {node for node, kernel in self._kernels.items() if kernel.style != "inline"}
        native = {node: x.style for node, x in self._kernels.items() if isinstance(x, HostedNative)}
        with collector_paused():
            evaluate = None if fusion is Fusion.NEVER else self._fold
            self.plan = make_plan(
                program, Options(launched, native, evaluate, backends, passes), to_host
            )
        self._twin: _Twin | None = None
        if fusion is Fusion.WHEN_LARGE:
            plan = functools.partial(
                Executable, setup, fetches, feeds, Fusion.ALWAYS, to_host, fed_on
            )
            self._twin = _Twin(program, plan)
        # If a step with no deadline, and no loop to keep free, is no more than a call of it.
        self.direct = self.plan.direct if setup.queue is None and not self.checks_numerics else None

    def run(
        self, values: Collection[Any], deadline: float | None, trace: Recorder | None
    ) -> list[Array]:
        if trace is not None or self.checks_numerics:
            if (variant := self._variant_for(values)) is not self:
                return variant.run(values, deadline, trace)
            if (twin := self._twin) is not None and self._is_large(twin, values):
                return twin.planned(self._runtime, deadline).run(values, deadline, trace)
            with self._watching(trace) as watch:
                step = self._watched(values)
                return self._guarded(run_blocking(*step, deadline, watch, self._queue))
        plan, runtime = self.plan, self._runtime
        try:
            arrays, sizes = self.feeds.check(values)
        except FedElsewhere:
            arrays = None
        if arrays is None:
            return self._variant_for(values).run(values, deadline, None)
        if (twin := self._twin) is not None and twin.cost.is_reached(arrays):
            return twin.planned(runtime, deadline).run(arrays, deadline, None)
        if (region := self.direct) is not None and deadline is None:
            results = self._call(region, arrays, sizes)
        else:
            results = run_blocking(
                runtime, plan, self._kernels, arrays, sizes.copy(), deadline, None, self._queue
            )
        return self._guarded(results) if plan.guards else results

    async def run_async(
        self, values: Collection[Any], deadline: float | None, trace: Recorder | None
    ) -> list[Array]:
        if trace is not None or self.checks_numerics:
            if (variant := self._variant_for(values)) is not self:
                return await variant.run_async(values, deadline, trace)
            if (twin := self._twin) is not None and self._is_large(twin, values):
                compiled = await twin.planned_off_the_loop(self._runtime, deadline)
                return await compiled.run_async(values, deadline, trace)
            with self._watching(trace) as watch:
                step = self._watched(values)
                return self._guarded(await run_awaited(*step, deadline, watch, self._queue))
        try:
            arrays, sizes = self.feeds.check(values)
        except FedElsewhere:
            arrays = None
        if arrays is None:
            return await self._variant_for(values).run_async(values, deadline, None)
        if (twin := self._twin) is not None and twin.cost.is_reached(arrays):
            compiled = await twin.planned_off_the_loop(self._runtime, deadline)
            return await compiled.run_async(arrays, deadline, None)
        plan, runtime, region = self.plan, self._runtime, self.direct
        # Trio expects every await to be a point of cancellation, which takes a `Step`.
        is_plain = deadline is None and asyncio._get_running_loop() is not None
        if region is not None and is_plain and not region.is_expensive(arrays):
            results = self._call(region, arrays, sizes)
        else:
            results = await run_awaited(
                runtime, plan, self._kernels, arrays, sizes.copy(), deadline, None, self._queue
            )
        return self._guarded(results) if plan.guards else results

    def copied(self, values: Collection[Any]) -> list[Array]:
        """The feeds, checked, each in a buffer of its own."""
        return copied_feeds(self._variant_for(values).feeds, values)

    def _variant_for(self, values: Collection[Any]) -> Executable:
        if (fed_on := self.feeds.devices_of(values)) == self.feeds.devices:
            return self
        return self._variants.get(fed_on) or self._variants.keep(fed_on, self._plan_variant(fed_on))

    def _is_large(self, twin: _Twin, values: Collection[Any]) -> bool:
        try:
            return twin.cost.is_reached(self.feeds.check(values)[0])
        except OpError:
            return False  # They are refused again, where the trace sees it.

    def _call(self, region: Region, arrays: list[Array], sizes: Sizes) -> list[Array]:
        """A step that has nothing to schedule."""
        own_sizes = sizes.copy() if region.needs_sizes else sizes
        try:
            results = region.run(arrays, own_sizes, self._runtime.cancellation)
        except CancelledError:  # As a loop tells it.
            raise cancelled_by_close() from None
        if results is None:
            raise cancelled_by_close()
        return results

    @contextlib.contextmanager
    def _watching(self, trace: Recorder | None) -> Iterator[StepWatch]:
        if not isinstance(trace, Recorder | None):
            raise InvalidArgumentError(f"trace is an fx.Trace() or None, not {trace!r}")
        watch = StepWatch(trace, self.checks_numerics)
        try:
            yield watch
        except BaseException as error:
            if isinstance(error, OpError):
                claim_for_step(error)
            watch.close(error)
            raise
        watch.close(None)

    def _watched(
        self, values: Collection[Any]
    ) -> tuple[Runtime, Plan, dict[Node, HostedKernel], list[Array], Sizes]:
        arrays, sizes = self.feeds.check(values)
        if self.checks_numerics:
            check_feeds(self.feeds.tensors, arrays)
        kernels: dict[Node, HostedKernel] = {n: WatchedKernel(k) for n, k in self._kernels.items()}
        return self._runtime, self.plan, kernels, arrays, sizes.copy()

    def _guarded(self, results: list[Array]) -> list[Array]:
        for index, guard in self.plan.guards:
            results[index] = guard(results[index])
        return results

    def _fold(self, instruction: Instruction, inputs: list[Array]) -> list[Array] | None:
        """Call a pure kernel on constants, in a step of its own."""
        kernel = self._kernels[instruction.node]
        if kernel.style != "inline" or isinstance(kernel, HostedNative):
            return None
        if not self._may_call_ops:
            self.skipped_a_fold = True
            return None
        plan = make_plan(alone(instruction), Options())
        return run_blocking(self._runtime, plan, self._kernels, inputs, Sizes(), None)


class _Twin:
    """The compiled form of a plain plan, which is made before the first step that repays it."""

    def __init__(self, program: Program, plan: Callable[[], Executable]) -> None:
        work = WORTH_COMPILING * (1 + len(program.instructions) // _NODES_PER_SHARE)
        self.cost = CostOfInputs(program.feeds, program.instructions, work, fears_the_unknown=False)
        self._plan, self._planning = plan, Planning()
        self._executable: Executable | None = None

    def planned(self, runtime: Runtime, deadline: float | None) -> Executable:
        while self._executable is None:
            with early_call(runtime):
                self._planning.run_blocking(runtime, self._make, deadline)
        return self._executable

    async def planned_off_the_loop(self, runtime: Runtime, deadline: float | None) -> Executable:
        while self._executable is None:
            with early_call(runtime):
                await self._planning.run_awaited(runtime, self._make, deadline)
        return self._executable

    def _make(self) -> None:
        self._executable = self._executable or self._plan()


def copied_feeds(feeds: FeedChecker, values: Collection[Any]) -> list[Array]:
    return [
        x.copy("K") if device == CPU else find_gpu(device).snapshot(x)
        for x, device in zip(feeds.check(values)[0], feeds.devices, strict=True)
    ]


def deadline_after(timeout: float) -> float | None:
    if not is_real(timeout) or math.isnan(timeout):
        raise refusal("timeout", "a number of seconds or None", timeout)
    return None if timeout == math.inf else time.monotonic() + float(timeout)


def refuse_step(runtime: Runtime) -> None:
    """Of a closed session. It is never in flight, or callers that retry would hold up the drain."""
    try:
        runtime.check_open()
    except OpError as error:
        runtime.counters.add("refusals")
        note_failure(runtime.counters, error)
        raise


def note_failure(counters: Counters, error: BaseException) -> None:
    """For the error that a step's caller is about to get."""
    if isinstance(error, OpError):
        claim_for_step(error)
        counters.add_failure(error.code)
    else:
        counters.add_failure(Code.UNKNOWN if isinstance(error, Exception) else Code.CANCELLED)


def claim_for_step(error: OpError) -> None:
    """Number the step of an error that came before there was a `Step`, or without one."""
    if error.step_id is None:
        error.step_id = next_step_id()
        if error.phase == "build":
            error.phase = "feed"
