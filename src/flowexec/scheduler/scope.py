"""Define the scope, which is the base of steps, attempts, shared calls and remote steps.

Policy. A *scope* owns the calls that it starts. It gives them an id, a deadline and context
variables, keeps its first failure, and cancels them when it stops. Every kind of call ends in
`Scope.end_call`.

State. Any thread may fail a scope or end one of its calls. Both make only atomic changes to lists
and dicts, and then wake the driver, so neither takes a lock.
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
from flowexec.core.system.forks import ForkAware, ForkIdentity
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
    """The part of a session that its scopes use. `Runtime` adds the kernels and their closing."""

    def __init__(self, threads: int, resources: Mapping[str, Any]) -> None:
        self.resources = resources
        self.counters = Counters()
        self.telemetry: Telemetry | None = None
        self.loops = SessionLoops()
        self.workers = WorkerPool("flowexec-worker", threads)
        # flowexec's own long work, such as converting a feed, must not wait for users' kernels.
        self.helpers = WorkerPool("flowexec-helper", _HELPERS)
        self.watchdog = Watchdog()
        # Each forked copy of a session draws different numbers from one seed.
        self.fork_identity = ForkIdentity()
        # This counts the steps that were found to be nested after they began. `stalls` adds to it,
        # and a limit looks at its waiters again when it changes.
        self.late_nestings = 0
        # The thread that closes the session makes this non-empty when it cancels the steps. A plan
        # that runs as one function call, with no `Step`, polls it.
        self.cancellation: list[object] = []
        super().__init__()

    def _reset_threads(self) -> None:
        # A scope is here until its caller has left and its last call has ended. It adds itself, and
        # the thread that sees the last of those events removes it.
        self.scopes: set[Scope] = set()

    def release(self, scope: Scope) -> None:
        """Release what a scope no longer needs, as its caller leaves or a call ends after that."""
        raise NotImplementedError

    def watch_for_stalls(self, check: Check) -> None:
        """Have the watchdog call `check` at intervals, because something has begun to wait."""
        raise NotImplementedError

    def unfinished_steps(self) -> list[Scope]:
        """Return the steps whose callers are waiting for them."""
        return [x for x in list(self.scopes) if x.has_caller and not x.is_over]


class Origin(Protocol):
    """The stand-in, on a cluster's worker, for the caller of a step."""

    step_id: int

    def note_start(self, step: Scope) -> None:
        """Remember the step that has just been made, so that the caller can stop it."""

    def random_stream(self, node_name: str, origins: Sequence[Any]) -> tuple[int, ...]:
        """Return the key of the random stream for a draw that serves all of `origins`."""


class Child(Protocol):
    """A call or an inner scope, from when a scope starts it until its code has stopped running."""

    unit: Unit

    @property
    def job(self) -> Job | None:
        """The child's job in the thread pool, if it has one."""

    @property
    def nodes(self) -> Sequence[Node]:
        """The nodes that a timeout should name as still running."""

    def cancel(self) -> None:
        """Ask the child to stop. Any thread may call this, any number of times."""

    def delays_caller(self) -> bool:
        """Return whether a stopped step should wait for this child, within the grace period."""

    def strand(self, is_left_behind: bool) -> None:
        """End the child if it cannot finish without its event loop, which has closed.

        `is_left_behind` says whether the step's caller had already left.
        """


class NodeCall(Child, Protocol):
    """A child that computes the outputs of a unit."""

    began: float
    ended: bool
    job: Job | None
    inputs: list[Array]
    outputs: list[Any]

    @property
    def counts(self) -> NodeCounts | None: ...


class Scope:
    """The owner of some running calls, which share an id, a deadline and a first failure."""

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

    # This says whether a user's call waits for the scope. If not, the scope works for other scopes,
    # which are its *clients*.
    has_caller = False
    # This says whether the driver may call a sync kernel itself.
    calls_inline = False
    # The scope may call the kernels of these nodes, so they must stay open until it is over.
    kernel_nodes: Collection[Node] = ()
    origin: Origin | None = None
    # This is the job in the thread pool that runs the whole scope, if there is one.
    job: Job | None = None

    def __init__(
        self,
        runtime: SessionState,
        id: int,
        deadline: float | None,
        context: contextvars.Context,
        waker: Waker,
    ) -> None:
        # These do not change once the scope runs, except that a cluster's worker sets the deadline
        # to the present when the caller has timed out.
        self.runtime, self.id, self.deadline = runtime, id, deadline
        # Each call runs in a copy of the context. Threads share it, so none enters it or changes it
        # in place. `loop` and `stalls` may replace it.
        self.context = context
        # If the driver has no asyncio loop, the first thread to read `loop` sets `_loop`.
        self.waker, self._loop = waker, waker.loop
        # The scope has stopped once this is not empty. Any thread may append, and the caller gets
        # the first entry.
        self.failures: list[OpError] = []
        # The thread that makes a child adds it, and the thread that ends it removes it.
        self.running: dict[Child, bool] = {}
        # Few calls are cancelled or have `on_cancel` callbacks, so that state is kept here instead
        # of on every call. Any thread may add or remove an entry.
        self.cancellations: dict[Child, Any] = {}
        # Any thread appends a call here as it ends, and the driver pops it. If this is None, the
        # driver is woken only by a failure or by the end of the last call.
        self.ended: deque[Any] | None = None
        # The thread that reports a call's failure sets this, and the caller clears it as it leaves.
        self.failed_call: Child | None = None
        # This is set once, when the caller leaves or a shared call's request ends.
        self.is_over = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop for the scope's coroutines.

        Reading it may start a session loop, and raises an `OpError` if no thread can be started.
        """
        if self._loop is None:
            self.context = forget_async_library(self.context)
            self._loop = self.runtime.loops.at_level(self.level)
        return self._loop

    @property
    def level(self) -> int:
        """The lowest level of session loop that the scope's callers are not blocking."""
        return self.context.get(lowest_free_level, 0)

    @property
    def enclosing_call(self) -> Any:
        """The kernel call that the scope is nested in, or None."""
        return self.context.get(running_call)

    def clients(self) -> Sequence[Scope]:
        """Return the scopes that this one works for directly."""
        return ()

    def steps_served(self) -> Iterator[Scope]:
        """Yield the users' steps that this scope works for, through any number of clients.

        A user's step yields itself.
        """
        if self.has_caller:
            yield self
        for client in self.clients():
            yield from client.steps_served()

    def has_stopped(self) -> bool:
        return bool(self.failures) or self.is_overdue()

    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def fail(self, error: OpError) -> None:
        """Stop the scope, from any thread. Only the first failure reaches the caller."""
        error.step_id = self.id
        self.failures.append(error)
        if self._loop is not None and self.waker.loop is None:
            # The driver may be busy in an inline kernel, and the other calls should not run on
            # meanwhile.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self.cancel_running)
        self.waker.wake()

    def fail_call(self, call: NodeCall, error: BaseException) -> None:
        """Stop the scope because a call has failed, unless the scope has stopped already."""
        shapes = [array.shape for array in call.inputs]
        self.check_deadline()  # A kernel that gives up at the deadline is not the one at fault.
        if self.failures:
            return
        self.failed_call = call
        if call.counts is not None:
            call.counts.failures += 1
        self.fail(node_error((call.nodes or call.unit.nodes)[0], error, "compute", shapes))

    def check_deadline(self, just_ended: Child | None = None) -> None:
        """Fail the scope if it is overdue, naming its running nodes and `just_ended`."""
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
        """End a call of any kind, on any thread. Return False if it had ended already.

        A call that fails must report that before it ends, or the driver would read its outputs.
        """
        call.ended, call.inputs, call.job = True, _NO_INPUTS, None
        if not (running := self.running).pop(call, False):
            return False
        if (counts := call.counts) is not None:
            # The clock is read first, so that no thread switch can fall inside the `+=`.
            seconds = perf_counter() - call.began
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
        """Drop the outputs that no one will read.

        A kernel that has kept its context would otherwise keep them alive, through its call.
        """
        with contextlib.suppress(IndexError):
            while self.ended:
                self.ended.pop().outputs = []

    def forget(self, child: Child) -> None:
        """Remove an inner scope that has ended, which has no outputs for the driver."""
        self.running.pop(child, None)
        if self.is_over:
            self.runtime.release(self)
        elif self.failures:
            self.waker.wake()

    def cancel_running(self) -> None:
        for child in list(self.running):
            child.cancel()

    def stop_lingering(self) -> None:
        """Stop unless a caller is waiting for the scope, because the session is closing."""

    def strand(self, is_left_behind: bool) -> None:
        """End the calls that need the scope's event loop, which has closed."""
        for child in list(self.running):
            child.strand(is_left_behind)

    def launch_soon(self, start: Callable[[], object]) -> None:
        """Have `start` called on the scope's event loop, ahead of any inline work."""
        self.runtime.loops.by_loop[self.loop].start_soon(start)

    def work_soon(self, work: Callable[[], object]) -> None:
        """Have the driver call `work`. Only a scope with `calls_inline` supports this."""
        raise NotImplementedError

    def new_job(
        self, run: Callable[[], object], refuse: Callable[[OpError], object], name: str
    ) -> Job:
        """Return a job for a thread pool, which calls `run` in a copy of the scope's context."""
        context = forget_async_library(self.context).copy()
        return Job(functools.partial(context.run, run), refuse, name, self)

    def submit(self, job: Job, pool: WorkerPool | None = None) -> None:
        """Give `job` to a thread pool, by default the workers, which runs or refuses it."""
        # A nested scope's job is exempt from the pool's limit, since the enclosing kernel may
        # occupy a worker, or a loop that the workers are waiting for.
        is_exempt = pool is None and self.enclosing_call is not None
        pool = pool or self.runtime.workers
        if pool.submit(job, is_exempt):
            try:
                self.runtime.watch_for_stalls(pool.check)
            except OpError as error:
                pool.refuse(job, error)


def is_in_kernel_of(state: SessionState, call: Any) -> bool:
    """Return whether `call`, or a call that it is nested in, is running a kernel of `state`."""
    while call is not None and not call.ended:
        if call.scope.runtime is state:
            return True
        call = call.scope.enclosing_call
    return False


def claim(owner: object, token: str) -> bool:
    """Return True to exactly one of the threads that call this for an attribute of `owner`.

    The winner deletes the attribute. That is atomic, and needs neither a lock nor another object.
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
