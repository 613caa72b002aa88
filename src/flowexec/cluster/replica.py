"""Keep a worker's copy of a session, and run steps on it.

Tasks use a replica from their threads, while the worker's event loop stops steps. A step adds
itself to `live` before it reads `stops`, and a stop does the reverse, so at least one of the two
sees the other.
"""

from __future__ import annotations

import functools
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flowexec.cluster.messages import Endpoint, Failure, PlanSpec, Reply, StepRequest
from flowexec.cluster.packing import Unpacker
from flowexec.cluster.pickling import dumps
from flowexec.cluster.randomness import Draws, random_stream
from flowexec.cluster.scheduler_plugin import RecentIds
from flowexec.compiler.explain import explain
from flowexec.core.errors import CancelledError, InvalidArgumentError, OpError, Phase, locate
from flowexec.core.ops.kernel import KernelDef
from flowexec.graph.node import Node
from flowexec.scheduler.background import BackgroundStep
from flowexec.scheduler.counters import Counters, Counts
from flowexec.scheduler.runtime import cancelled_by_close
from flowexec.scheduler.scope import Scope
from flowexec.scheduler.waiting import complete
from flowexec.scheduler.watching.spans import Recorder, TracedStep
from flowexec.session.executable import Executable
from flowexec.session.overrides import Overrides
from flowexec.session.session import Session

_MAX_PLANS = 256
# Without a cluster, a kernel's `sys.exit()` reaches the caller. Here it must not end the worker.
STEP_FAILURES = Exception, SystemExit, KeyboardInterrupt


def as_op_error(error: BaseException, phase: Phase) -> OpError:
    return error if isinstance(error, OpError) and error.phase != "build" else locate(error, phase)


class ReplicaPlan(NamedTuple):
    """A plan on a worker. `waits` says whether its steps need an event loop."""

    executable: Executable
    waits: bool


class Replica:
    """A worker's session for one caller's session, which is made from the first chunk."""

    def __init__(self, address: str) -> None:
        self.address = address
        # The worker's loop adds to this, and so does a task that fetches the first chunk.
        self.stops = RecentIds()
        # Each step changes its own entry in these three, on the thread that runs it.
        self.begun = RecentIds()
        self.live: dict[int, Scope] = {}
        # This has the replies of shared tasks that have not ended, which remove them as they end.
        self._replies: dict[int, Reply] = {}
        self._unpacker = Unpacker()
        self._session: Session | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # The lock guards fetching, unpacking and making the session.
        self.plan = functools.lru_cache(_MAX_PLANS)(self._plan)

    def catch_up(
        self, count: int, fetch: Callable[[int], tuple[Sequence[bytes], Sequence[int]]]
    ) -> None:
        """Fetch and load any of the first `count` chunks that are missing, and make the session."""
        if self._session is not None and self._unpacker.count >= count:
            return
        with self._lock:
            if self._unpacker.count < count:
                chunks, stops = fetch(self._unpacker.count)
                self.stops.add(stops)
                for chunk in chunks:
                    self._unpacker.unpack(chunk)
            if self._is_closed:
                raise cancelled_by_close()
            if self._session is None:
                self._unpacker.check([0])
                session = Session(self._unpacker.graph, **self._unpacker.keywords)
                session._setup.overrides = _ChosenKernels(self._unpacker)
                self._session = session

    def run(self, plan: ReplicaPlan, requests: Sequence[StepRequest]) -> dict[int, Reply]:
        """Run the steps of a task, and return their replies. If there are several, they overlap."""
        assert self._session is not None
        runs = [_Run(self, request) for request in requests]
        if len(runs) == 1:
            return {requests[0].step_id: complete(runs[0].reply(plan.executable, False))}

        async def keep_reply(run: _Run) -> Reply:
            self._replies[run.request.step_id] = reply = await run.reply(plan.executable, True)
            return reply

        runtime = self._session._runtime
        try:
            steps = [BackgroundStep(runtime, functools.partial(keep_reply, x), False) for x in runs]
            return {
                x.step_id: step.outcome.result() for x, step in zip(requests, steps, strict=True)
            }
        except OpError as error:  # The session has closed.
            return {request.step_id: Reply(Failure.of(error)) for request in requests}
        finally:
            for request in requests:
                self._replies.pop(request.step_id, None)

    def replies_so_far(self, wanted: Sequence[int]) -> dict[int, Reply]:
        return {x: reply for x in wanted if (reply := self._replies.get(x))}

    def stop(self, late: Sequence[int], cancelled: Sequence[int]) -> list[int]:
        """Stop steps that are late or cancelled, and return the ids of those that had begun."""
        self.stops.add([*late, *cancelled])
        for step in filter(None, map(self.live.get, late)):
            step.deadline = time.monotonic()
            step.check_deadline()
        for step in filter(None, map(self.live.get, cancelled)):
            step.fail(_caller_left())
        return [x for x in [*late, *cancelled] if x in self.begun]

    def take_counts(self) -> Counts:
        return (Counters() if self._session is None else self._session._counters).take()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self.plan.cache_clear()
        if self._session is not None:
            self._session.close(drain=0)

    def _plan(self, spec: PlanSpec) -> ReplicaPlan:
        assert self._session is not None
        fetches, feeds = list(map(self._find, spec.fetches)), list(map(self._find, spec.feeds))
        executable = self._session._plan(fetches, feeds, spec.fusion, to_host=True)
        assert isinstance(executable, Executable)
        return ReplicaPlan(executable, waits=executable._bound.needs_a_loop)

    def _find(self, endpoint: Endpoint) -> Any:
        node = self._unpacker.node(endpoint[0])
        return node if endpoint[1] is None else node.outputs[endpoint[1]]


class _ChosenKernels(Overrides):
    """The overrides of a replica, which are the kernels that the caller chose for its nodes."""

    def __init__(self, unpacker: Unpacker) -> None:
        super().__init__(unpacker.graph, None)
        self._chosen = unpacker.kernels

    def kernel_for(self, node: Node) -> KernelDef | None:
        return self._chosen.get(node)


class _Run:
    """The run of one request, from its bytes to its reply. It is the `Origin` of its step."""

    def __init__(self, replica: Replica, request: StepRequest) -> None:
        self.replica, self.request, self.step_id = replica, request, request.step_id
        self.draws = Draws(request.step_numbers)
        self._deadline = None if request.seconds is None else time.monotonic() + request.seconds
        self._recorder = Recorder() if request.is_traced else None

    async def reply(self, executable: Executable, is_awaited: bool) -> Reply:
        if self.request.feeds is None:
            return self._reply(explain(executable.plan))
        self.replica.begun.add([self.step_id])
        try:
            step = executable.run(self._feeds(), self._deadline, self._recorder, is_awaited, self)
            return self._reply(await step)
        except STEP_FAILURES as error:
            return self._reply(as_op_error(error, "compute"))
        finally:
            self.replica.live.pop(self.step_id, None)

    def note_start(self, step: Scope) -> None:
        self.replica.live[self.step_id] = step
        if self.step_id in self.replica.stops:
            step.fail(_caller_left())

    def random_stream(self, node_name: str, origins: Sequence[_Run]) -> tuple[int, ...]:
        return random_stream(node_name, [origin.draws for origin in origins])

    def _feeds(self) -> Any:
        try:
            return pickle.loads(self.request.feeds or b"")
        except Exception as error:
            reason = InvalidArgumentError(f"a worker could not load the feeds: {error}")
            raise locate(reason, "feed") from error

    def _reply(self, outcome: object) -> Reply:
        if not isinstance(outcome, OpError):
            try:
                return Reply(dumps(outcome), self._trace())
            except Exception as error:
                reason = InvalidArgumentError(f"a worker could not send the results: {error}")
                outcome = locate(reason, "compute")
        return Reply(Failure.of(outcome), self._trace())

    def _trace(self) -> TracedStep | None:
        if self._recorder is None or not self._recorder.steps:
            return None
        (traced,) = self._recorder.steps
        # The critical path is already marked, and pickling would recurse down these chains.
        for span in traced.spans:
            span._cause = span._last_inside = None
            span.thread = f"{self.replica.address} {span.thread}"
        return traced


def _caller_left() -> OpError:
    return locate(CancelledError("the caller left"), "compute")
