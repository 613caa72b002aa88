"""What steps, attempts, shared calls and remote steps have in common.

A *scope* owns the calls that it starts. It gives them an id, a deadline and context variables,
keeps its first failure, and cancels them when it stops. Any thread may fail it or end a call in
it: those make only atomic changes to a list and a dict, and then wake the driver.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from flowexec.compiler.plan import Unit
from flowexec.core.errors import DeadlineExceededError, OpError, locate
from flowexec.core.ops.context import running_call
from flowexec.core.system.forks import ForkAware, Lineage
from flowexec.core.system.workers import Job, WorkerPool
from flowexec.core.types.dtypes import Array
from flowexec.graph.node import Node, node_error, node_names
from flowexec.scheduler.counters import Counters, NodeCounts
from flowexec.scheduler.loops import SessionLoops, forget_async_library, lowest_free_level
from flowexec.scheduler.wakers import Waker
from flowexec.scheduler.watchdog import Check, Watchdog

if TYPE_CHECKING:
    from flowexec.scheduler.telemetry import Telemetry

T = TypeVar("T")

next_step_id = itertools.count(1).__next__

_NAMES_IN_A_TIMEOUT = 100
_HELPERS = 8
_NO_INPUTS: Any = ()


class SessionState(ForkAware):
    """What a session lends to its scopes. `Runtime` adds its kernels, and its closing."""

    def __init__(self, threads: int, resources: Mapping[str, Any]) -> None:
        self.resources = resources
        self.counters = Counters()
        self.telemetry: Telemetry | None = None
        self.loops = SessionLoops()
        self.workers = WorkerPool("flowexec-worker", threads)
        # flowexec's own long work, such as converting a feed, must not wait for users' kernels.
        self.helpers = WorkerPool("flowexec-helper", _HELPERS)
        self.watchdog = Watchdog()
        self.lineage = Lineage()  # Each forked copy of a session draws other numbers from a seed.
        # How many steps have been found to be nested after they began.
        self.late_nestings = 0
        # Not empty once steps have been cancelled. A plan that runs with no `Step` watches it.
        self.cancellation: list[object] = []
        super().__init__()

    def _reset_threads(self) -> None:
        # A scope is alive until its caller has left and its last call has ended.
        self.scopes: set[Scope] = set()

    def release(self, scope: Scope) -> None:
        """Note that a scope's caller has left, or that a call has ended since then."""
        raise NotImplementedError

    def watch_for_stalls(self, check: Check) -> None:
        """Note that something has to wait, and have `check` called at intervals."""
        raise NotImplementedError

    def unfinished_steps(self) -> list[Scope]:
        """Return the steps whose callers are waiting for them."""
        return [x for x in list(self.scopes) if x.has_caller and not x.is_over]


class Origin(Protocol):
    """The caller of a step that has come from another process."""

    step_id: int

    def note_start(self, step: Scope) -> None:
        """Take the step, in order to stop it."""

    def random_stream(self, node_name: str, origins: Sequence[Any]) -> tuple[int, ...]:
        """Return the key of a draw that serves the steps of all of `origins`."""


class Child(Protocol):
    """A call or an inner scope, from when a scope starts it until it has really ended."""

    unit: Unit

    @property
    def job(self) -> Job | None:
        """Its place with the workers, if it has one."""

    @property
    def nodes(self) -> Sequence[Node]:
        """Those that a timeout should name."""

    def cancel(self) -> None:
        """Ask it to stop. Any thread may, and more than once."""

    def delays_caller(self) -> bool:
        """Return whether a step that has stopped should wait for it, within its grace."""

    def strand(self, is_left_behind: bool) -> None:
        """End it if it needs its event loop, which has closed."""


class NodeCall(Child, Protocol):
    """A child that gives a unit's outputs."""

    began: float
    ended: bool
    job: Job | None
    inputs: list[Array]
    outputs: list[Any]

    @property
    def counts(self) -> NodeCounts | None: ...


class Scope:
    __slots__ = (
        "__weakref__",
        "_loop",
        "cancellations",
        "context",
        "deadline",
        "ended",
        "failed_call",
        "failures",
        "id",
        "is_over",
        "running",
        "runtime",
        "waker",
    )

    # Whether a user's call waits for it. Otherwise it works for other scopes.
    has_caller = False
    # Whether its driver may call a sync kernel.
    calls_inline = False
    # The nodes whose kernels it may call, and which must stay open until it is over.
    kernel_nodes: Collection[Node] = ()
    origin: Origin | None = None
    # The worker that it occupies as a whole, if any.
    job: Job | None = None

    def __init__(
        self,
        runtime: SessionState,
        id: int,
        deadline: float | None,
        context: contextvars.Context,
        waker: Waker,
    ) -> None:
        self.runtime, self.id, self.deadline = runtime, id, deadline
        # Each call runs in a copy. It is replaced but never entered, as threads share it.
        self.context = context
        self.waker, self._loop = waker, waker.loop
        # It is not empty once the scope has stopped. The caller gets the first entry.
        self.failures: list[OpError] = []
        self.running: dict[Child, bool] = {}
        # Few calls are cancelled or ask to be told of it, so what that takes is kept here.
        self.cancellations: dict[Child, Any] = {}
        # The calls that have ended, if the driver takes them one by one. Otherwise it is woken
        # only when none is left running.
        self.ended: deque[Any] | None = None
        self.failed_call: Child | None = None  # The call at fault, until the caller has left.
        self.is_over = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of its coroutines. Raises if that needs a thread, and none can start."""
        if self._loop is None:
            self.context = forget_async_library(self.context)
            self._loop = self.runtime.loops.at_level(self.level)
        return self._loop

    @property
    def level(self) -> int:
        """The first session loop that it may use. Its callers are blocking the earlier ones."""
        return self.context.get(lowest_free_level, 0)

    @property
    def enclosing_call(self) -> Any:
        """The call of the kernel in which it was started, or None."""
        return self.context.get(running_call)

    def clients(self) -> Sequence[Scope]:
        """Return the scopes that it works for."""
        return ()

    def steps_served(self) -> Iterator[Scope]:
        """Yield the callers' steps that it works for in the end, which may be just itself."""
        if self.has_caller:
            yield self
        for client in self.clients():
            yield from client.steps_served()

    def has_stopped(self) -> bool:
        return bool(self.failures) or self.is_overdue()

    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def fail(self, error: OpError) -> None:
        """Stop the scope. Only its first failure is seen."""
        error.step_id = self.id
        self.failures.append(error)
        if self._loop is not None and self.waker.loop is None:
            # The driver may be held by an inline kernel, and the others should not go on meanwhile.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self.cancel_running)
        self.waker.wake()

    def fail_call(self, call: NodeCall, error: BaseException) -> None:
        """Stop the scope for an error of a call's, unless it has stopped already."""
        shapes = [array.shape for array in call.inputs]
        self.check_deadline()  # A kernel that gives up at the deadline is not the one at fault.
        if self.failures:
            return
        self.failed_call = call
        if call.counts is not None:
            call.counts.failures += 1
        self.fail(node_error((call.nodes or call.unit.nodes)[0], error, "compute", shapes))

    def check_deadline(self, just_ended: Child | None = None) -> None:
        if self.failures or not self.is_overdue():
            return
        nodes = [node for x in [just_ended, *list(self.running)] if x for node in x.nodes]
        self.fail(self._timeout([*dict.fromkeys(nodes)]))

    def _timeout(self, running: list[Node]) -> OpError:
        if not running:
            return locate(DeadlineExceededError("the step timed out between nodes"), "compute")
        reason = f"the step timed out; still running: {node_names(running, _NAMES_IN_A_TIMEOUT)}"
        return node_error(running[0], DeadlineExceededError(reason), "compute")

    def end_call(self, call: NodeCall) -> bool:
        """End a call of any kind, on any thread. Return False if that has been done already.

        A call that fails says so before it ends.
        """
        call.ended, call.inputs, call.job = True, _NO_INPUTS, None
        if not (running := self.running).pop(call, False):
            return False
        if (counts := call.counts) is not None:
            seconds = perf_counter() - call.began  # Read first, so that the addition has no call.
            counts.seconds += seconds
        if self.cancellations:
            self.cancellations.pop(call, None)
        if self.failures:
            call.outputs = []
        if self.ended is not None:
            self.ended.append(call)
        if self.is_over:
            self._drop_ended()
            self.runtime.release(self)
        elif not self.waker.is_woken and (self.ended is not None or not running or self.failures):
            self.waker.wake()
        return True

    def _drop_ended(self) -> None:
        """Let go of unused outputs. Whatever has kept a kernel's context refers to its call."""
        with contextlib.suppress(IndexError):
            while self.ended:
                self.ended.pop().outputs = []

    def forget(self, child: Child) -> None:
        self.running.pop(child, None)
        if self.is_over:
            self.runtime.release(self)
        elif self.failures:
            self.waker.wake()

    def cancel_running(self) -> None:
        for child in list(self.running):
            child.cancel()

    def stop_lingering(self) -> None:
        """Go on only while a caller waits for it, since the session is closing."""

    def strand(self, is_left_behind: bool) -> None:
        """End the calls that need its event loop, which has closed."""
        for child in list(self.running):
            child.strand(is_left_behind)

    def launch_soon(self, start: Callable[[], object]) -> None:
        """Have `start` called on its event loop, ahead of any inline work."""
        self.runtime.loops.by_loop[self.loop].start_soon(start)

    def work_soon(self, work: Callable[[], object]) -> None:
        """Have the driver call `work`. This is only for a scope that `calls_inline`."""
        raise NotImplementedError

    def new_job(
        self, run: Callable[[], object], refuse: Callable[[OpError], object], name: str
    ) -> Job:
        context = forget_async_library(self.context).copy()
        return Job(functools.partial(context.run, run), refuse, name, self)

    def submit(self, job: Job, pool: WorkerPool | None = None) -> None:
        """Have a worker, or a thread of another pool, run `job`; or have it refused."""
        # The kernel that started this scope may hold a worker, or a loop that the workers wait for.
        is_exempt = pool is None and self.enclosing_call is not None
        pool = pool or self.runtime.workers
        if pool.submit(job, is_exempt):
            try:
                self.runtime.watch_for_stalls(pool.check)
            except OpError as error:
                pool.refuse(job, error)


def is_in_kernel_of(state: SessionState, call: Any) -> bool:
    """Return whether `call`, or one that it is nested in, is a live call of a session's kernel."""
    while call is not None and not call.ended:
        if call.scope.runtime is state:
            return True
        call = call.scope.enclosing_call
    return False


def claim(owner: object, token: str) -> bool:
    """Return True to just one of all the threads that ask, by deleting an attribute of `owner`.

    Deleting is atomic, and needs neither a lock nor an object of its own.
    """
    try:
        delattr(owner, token)
    except AttributeError:
        return False
    return True


def take_once(cell: list[T]) -> T | None:
    """Return the item of a one-item list to the first caller, and None to every later one.

    `list.pop` is atomic, so any thread or finalizer may call this without a lock.
    """
    try:
        return cell.pop()
    except IndexError:
        return None
