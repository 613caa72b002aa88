"""Write a plan out as straight-line code, for awaited steps that have nothing to decide.

Policy. Many plans are a sequence of *waves*. A wave is either one region or some async kernels that
start together, and it needs every unit of the wave before it. The order is then known beforehand,
so a step needs no frame to count what is ready. It has the same lifecycle and the same calls as any
other step, and only the choice of what runs next is generated:

    def waves(step, feeds):
        [v0] = feeds
        ...
        calls = [Call0(step, bindings, unit0, kernel0, [v0], now)]
        ...
        [v1] = calls[0].outputs
        ...
        return [v2]

The function is a generator, because a bare `yield` is the cheapest way to give the loop a turn. No
text of the user's reaches the source: units, kernels and constants are numbered globals.

State. A step's values are the generator's local variables, so only the driver touches them.
"""

from __future__ import annotations

import contextvars
import time
import types
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from flowexec.compiler.plan import Plan, Unit
from flowexec.core.errors import OpError
from flowexec.core.system.collector import collector_paused
from flowexec.core.types.dtypes import Array
from flowexec.core.types.sizes import Sizes
from flowexec.scheduler.calls.call import MANY_CALLS, RegionCall, start_calls
from flowexec.scheduler.calls.coroutine import CoroutineCall
from flowexec.scheduler.frame import Bindings, BoundPlan
from flowexec.scheduler.lifecycle import Step
from flowexec.scheduler.runtime import Runtime
from flowexec.scheduler.scope import Scope, next_step_id
from flowexec.scheduler.wakers import Waker

# Python compiles a long function slowly.
_MOST_UNITS = 400
_POLLS, _WAITS_BETWEEN_TRIALS = (1, 2), 64

_STOP = """if failures or (deadline is not None and monotonic() >= deadline):
    return step.check_deadline()"""

_WAVE = """
now = perf_counter()
{inputs}{release}
{start}
for _ in polling{number}.turns:
    yield
    if not running:
        break
else:
    yield from step.sleep(polling{number})
{stop}
{outputs}
calls.clear()"""

# The driver's context is the step's, so a task needs no context to be entered for it.
_MAKE_TASK = "calls[{}].make_task(loop)"
_START_CALLS = "start_calls(calls, loop)"

_REGION = """
if outputs := quick{number}({inputs}):
    pass{release}
else:
    inputs = [{inputs}]{release}
    if (outputs := step.run_here(unit{number}, inputs)) is None and not failures:
        outputs = yield from step.run_on_a_worker(unit{number}, inputs)
{stop}
[{outputs}] = outputs
del outputs"""


class Polling:
    """The choice, for one wave, between polling after each turn of the loop and sleeping.

    A sleeping driver is woken a turn after its last call ends, and a busy loop's turns are long, so
    polling is quicker for the shortest waits. After a longer wait, the next `_WAITS_BETWEEN_TRIALS`
    steps sleep at once, and then polling is tried again.
    """

    __slots__ = ("_sleeps", "turns")

    def __init__(self) -> None:
        # The drivers of all the plan's steps change these without a lock. A race only affects
        # speed.
        self.turns: tuple[int, ...] = _POLLS
        self._sleeps = 0

    def note_sleep(self) -> None:
        self._sleeps = 0 if self.turns else self._sleeps + 1
        self.turns = _POLLS if self._sleeps >= _WAITS_BETWEEN_TRIALS else ()


class StraightPlan:
    """The generated code of a plan, for the waves that `waves_of` has found in it."""

    def __init__(self, bound: BoundPlan, waves: Sequence[Sequence[Unit]], feeds: int) -> None:
        plan = bound.plan
        self.kernel_nodes = bound.kernel_nodes
        kernels = [kernel for _, kernel in bound.calls if kernel is not None]
        binds_sizes = any(x.region and x.region.needs_sizes for x in plan.units) or not all(
            x.contract.fixed is not None and all(y.exact is not None for y in x.contract.fixed)
            for x in kernels
        )
        # If no step binds a symbolic size, all the steps can share one empty `Bindings`.
        self.bindings = None if binds_sizes else Bindings(Sizes(), None)
        namespace: dict[str, Any] = {
            "collector_paused": collector_paused,
            "monotonic": time.monotonic,
            "perf_counter": time.perf_counter,
            "start_calls": start_calls,
        }
        self.source = _Writer(bound, feeds, namespace).source(waves)
        exec(compile(self.source, "<flowexec waves>", "exec"), namespace)
        self.waves: Callable[..., Coroutine[Any, Any, Any]] = types.coroutine(
            namespace.pop("waves")
        )


class StraightStep(Step):
    """A step that runs a `StraightPlan`, and returns the list of its fetches.

    Its driver must be a task on asyncio.
    """

    __slots__ = ("_feeds", "_waves", "bindings", "calls", "kernel_nodes")

    def __init__(
        self,
        runtime: Runtime,
        plan: StraightPlan,
        feeds: Sequence[Array],
        sizes: Sizes,
        deadline: float | None,
        waker: Waker,
    ) -> None:
        Scope.__init__(self, runtime, next_step_id(), deadline, contextvars.copy_context(), waker)
        self.kernel_nodes, self._waves, self._feeds = plan.kernel_nodes, plan.waves, feeds
        self.bindings = plan.bindings or Bindings(sizes.copy(), None)

    def work(self) -> Coroutine[Any, Any, Any]:
        feeds, self._feeds = self._feeds, ()
        return self._waves(self, feeds)

    def stop(self) -> None:
        for call in getattr(self, "calls", ()):  # These are the calls of the latest wave.
            if call not in self.running:
                call.outputs = []
        self.calls: list[Any] = []
        self.cancel_running()

    async def sleep(self, polling: Polling | None = None) -> None:
        """Wait until no call is running, or the step has stopped."""
        if polling is not None:
            polling.note_sleep()
            for call in list(self.running):
                if type(call) is CoroutineCall:
                    call.guard()
        waker, deadline = self.waker, self.deadline
        while True:
            waker.is_woken = False
            if deadline is not None:
                self.check_deadline()
            if not self.running or self.failures:
                return
            await waker.wait(deadline)

    def run_here(self, unit: Unit, inputs: list[Array]) -> list[Array] | None:
        """Run a region inline, and return its outputs, or None if it failed or needs a worker."""
        assert unit.region is not None
        try:
            if not unit.region.is_expensive(inputs):
                return unit.region.run(inputs, self.bindings.sizes, self.failures)
        except OpError as error:
            self.fail(error)
        return None

    async def run_on_a_worker(self, unit: Unit, inputs: list[Array]) -> list[Array]:
        (call := RegionCall(self, self.bindings, unit, inputs)).offload()
        await self.sleep()
        return call.outputs


def waves_of(bound: BoundPlan) -> list[list[Unit]] | None:
    """Return a plan's units as waves, or None if the plan does not suit straight-line code.

    It does not if it is very long, has no async kernel, or has a unit that waves would delay.
    """
    plan = bound.plan
    if len(plan.units) > _MOST_UNITS or not bound.needs_a_loop:
        return None
    waves, waits = [], plan.waits.copy()
    wave = [unit for unit in plan.units if not waits[unit.index]]
    while wave:
        if not _is_a_wave(wave, bound):
            return None
        waves.append(wave)
        for unit in wave:
            for successor in unit.successors:
                waits[successor.index] -= 1
        ready = [{x for x in unit.successors if not waits[x.index]} for unit in wave]
        if any(x != ready[0] for x in ready):
            return None
        wave = sorted(ready[0], key=lambda unit: unit.index)
    return waves


def _is_a_wave(units: Sequence[Unit], bound: BoundPlan) -> bool:
    if units[0].region is not None:
        return len(units) == 1
    for unit in units:
        kind, kernel = bound.calls[unit.index]
        if kind is None or not kind.runs_on_loop:
            return False
        # An output that nothing reads would be kept until the slowest call has ended.
        if len(units) > 1 and len(unit.writes) < len(kernel.output_dtypes):
            return False
    return True


class _Writer:
    """The generator of the source of `waves`. It puts the source's globals in `namespace`."""

    def __init__(self, bound: BoundPlan, feeds: int, namespace: dict[str, Any]) -> None:
        self._bound, self._feeds, self._namespace = bound, feeds, namespace
        self._plan: Plan = bound.plan
        self._readers = self._plan.readers.copy()
        self._names: list[Any] = [f"v{slot}" for slot in range(len(self._plan.values))]
        for slot, constant in list(enumerate(self._plan.values))[feeds:]:
            if constant is not None:
                self._names[slot] = f"constant{slot}"
                namespace[f"constant{slot}"] = constant

    def source(self, waves: Sequence[Sequence[Unit]]) -> str:
        lines = [
            "running, failures, deadline = step.running, step.failures, step.deadline",
            "bindings, loop = step.bindings, step.waker.loop",
            "step.waker.is_woken = True  # No one need wake it until it sleeps.",
            *_STOP.splitlines(),
            f"[{', '.join(self._names[: self._feeds])}] = feeds",
            *(
                f"v{slot} = v{slot}.view(); v{slot}.setflags(False)"
                for slot in self._plan.sealed_feeds
            ),
        ]
        for wave in waves:
            text = self._calls(wave) if wave[0].region is None else self._region(wave[0])
            lines += text.strip().splitlines()
        lines.append(f"return [{self._listed(self._plan.read_fetches)}]")
        return "\n    ".join(["def waves(step, feeds):", *lines]) + "\n"

    def _calls(self, wave: Sequence[Unit]) -> str:
        """Return the source that starts a wave of async kernels, waits, and takes their outputs."""
        calls, outputs = [], []
        # Calls with the same inputs share one list, which leaves the collector less to do.
        reads = dict.fromkeys(self._listed(unit.read) for unit in wave)
        shared = {read: f"inputs{index}" for index, read in enumerate(reads)}
        for place, unit in enumerate(wave):
            number, (kind, kernel) = unit.index, self._bound.calls[unit.index]
            self._namespace |= {f"Call{number}": kind, f"unit{number}": unit}
            self._namespace[f"kernel{number}"] = kernel
            arguments = f"unit{number}, kernel{number}, {shared[self._listed(unit.read)]}"
            calls.append(f"Call{number}(step, bindings, {arguments}, now)")
            # A call must not keep its outputs, because a kernel that keeps its context keeps the
            # call alive.
            if len(kernel.output_dtypes) == len(unit.writes) == 1:
                outputs.append(f"v{unit.writes[0][1]} = calls[{place}].outputs.pop()")
            else:
                outputs += [f"v{slot} = calls[{place}].outputs[{i}]" for i, slot in unit.writes]
                outputs.append(f"calls[{place}].outputs.clear()")
        self._namespace[f"polling{wave[0].index}"] = Polling()
        kinds = {self._bound.calls[unit.index][0] for unit in wave}
        are_tasks = kinds == {CoroutineCall}
        start = [f"calls = step.calls = [{', '.join(calls)}]; del {', '.join(shared.values())}"]
        start += map(_MAKE_TASK.format, range(len(wave))) if are_tasks else [_START_CALLS]
        # The collector is paused for the same reason as in `start_calls`.
        if len(wave) >= MANY_CALLS:
            start = ["with collector_paused():", *(f"    {line}" for line in start)]
        return _WAVE.format(
            stop=_STOP,
            number=wave[0].index,
            inputs="; ".join(f"{name} = [{read}]" for read, name in shared.items()),
            release=self._release(wave),
            start="\n".join(start),
            outputs="\n".join(outputs),
        )

    def _region(self, unit: Unit) -> str:
        assert unit.region is not None
        self._namespace |= {f"unit{unit.index}": unit, f"quick{unit.index}": unit.region.quick}
        return _REGION.format(
            stop=_STOP,
            number=unit.index,
            inputs=self._listed(unit.read),
            release=self._release([unit]),
            outputs=", ".join(f"v{slot}" for _, slot in unit.writes),
        )

    def _listed(self, read: Callable[[list[Any]], list[Any]]) -> str:
        """Return the names of the values that `read` selects, separated by commas."""
        return ", ".join(read(self._names))

    def _release(self, units: Sequence[Unit]) -> str:
        """Return the statement that drops the values which these units are the last to read."""
        dead = []
        for slot in (slot for unit in units for slot in unit.releases):
            self._readers[slot] -= 1
            if not self._readers[slot] and self._plan.values[slot] is None:
                dead.append(f"v{slot}")
        return f"; del {', '.join(dead)}" if dead else ""
