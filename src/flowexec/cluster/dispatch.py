"""Send steps to the workers as Dask tasks, and bring their replies back.

Policy. Each step is a task of its own, unless the last steps of its plan were short. In that case,
awaited steps that arrive together share a task. A shared task that turns out to be slow is asked
for the replies that it has so far, so no result waits for a slow neighbour. Dask cannot interrupt a
task, so a step is stopped by a message.

State. Only the client's event loop changes a dispatcher. `send`, `stop` and `close` just post to
that loop, so any thread or finalizer may call them.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import pickle
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distributed import Client, KilledWorker
from distributed.protocol import to_serialize

from flowexec.cluster.messages import Failure, Job, PlanSpec, Reply, Report, StepRequest
from flowexec.cluster.scheduler_plugin import FlowexecSchedulerPlugin
from flowexec.cluster.worker_plugin import LOST_WITH_EFFECTS, TASK_PREFIX, run_job
from flowexec.core.errors import CancelledError, OpError, UnavailableError, describe_error, locate
from flowexec.scheduler.counters import Counters

T = TypeVar("T")

# This is about the overhead of a task. A shared task gets this much work, so sharing never makes a
# step much slower.
_TASK_SECONDS = 0.02
_MOST_STEPS, _MOST_BYTES = 256, 2**20
# A short step waits this long for others to share its task.
_LINGER_SECONDS = 0.001
_FIRST_PEEK_SECONDS, _LONGEST_PEEK_SECONDS = 0.1, 0.5
_WORKER_CHECK_SECONDS = 1.0
# The release of a finished task waits this long, in order to be sent with the next task.
_HOLD_SECONDS = 0.005


@dataclass(eq=False)
class RemotePlan:
    """The facts that all the steps of one plan share."""

    spec: PlanSpec
    chunks: int
    at_most_once: bool
    random_nodes: Sequence[str] = ()
    # The client's loop adjusts this after each task, from the time that its steps took.
    steps_per_task: int = 1


@dataclass(eq=False)
class PendingStep:
    """A step that waits for its answer. The client's loop sets `answer` once, and calls `wake`."""

    remote_plan: RemotePlan
    step_id: int
    feeds: bytes | None
    step_numbers: dict[str, int]
    deadline: float | None
    is_traced: bool
    may_share: bool
    wake: Callable[[], None]
    answer: Reply | OpError | None = None
    task: _Task | None = None

    def request(self) -> StepRequest:
        seconds = None if self.deadline is None else self.deadline - time.monotonic()
        return StepRequest(self.step_id, self.feeds, seconds, self.is_traced, self.step_numbers)


@dataclass(eq=False)
class _Task:
    """One Dask task, and those of its steps that have no answer yet."""

    unanswered: dict[int, PendingStep]
    key: str = field(default_factory=lambda: f"{TASK_PREFIX}{uuid.uuid4().hex}")
    is_answered: asyncio.Event = field(default_factory=asyncio.Event)


class Dispatcher:
    """The sender of one session's steps, which works on the event loop of the Dask client."""

    def __init__(self, client: Client, chunks: Sequence[bytes], counters: Counters) -> None:
        self.loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop
        # Steps have waited since this time in a cluster with no workers. Drivers read it.
        self.empty_since: float | None = None
        self._client, self._chunks, self._counters = client, chunks, counters
        self._session = uuid.uuid4().hex
        self._stored = 0
        self._storing = asyncio.Lock()
        self._unsent: dict[RemotePlan, list[PendingStep]] = {}
        # The value says whether the step timed out, as against being cancelled.
        self._stopping: dict[PendingStep, bool] = {}
        self._tasks: set[_Task] = set()
        self._background: set[asyncio.Task[Any]] = set()
        # These futures of finished tasks are yet to be released.
        self._unreleased: dict[Any, asyncio.TimerHandle] = {}
        self._is_checking_workers = False

    # Any thread may call these. They raise `RuntimeError` if the client's loop has closed.

    def send(self, step: PendingStep) -> None:
        self._post(self._queue, step)

    def stop(self, step: PendingStep, is_late: bool) -> None:
        self._post(self._queue_stop, step, is_late)

    def close(self) -> Future[list[Failure]]:
        """Have the workers close their kernels, and return a future of the failures to close."""
        closed: Future[list[Failure]] = Future()
        self._post(lambda: self._spawn(self._drop(closed)))
        return closed

    def _post(self, action: Callable[..., object], *arguments: object) -> None:
        # The caller's context is not used, as it may hold another client or Dask's annotations.
        self.loop.call_soon_threadsafe(action, *arguments, context=contextvars.Context())

    # On the client's loop

    def _spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._background.add(task := self.loop.create_task(coroutine))
        task.add_done_callback(self._background.discard)
        return task

    def _queue(self, step: PendingStep) -> None:
        remote_plan = step.remote_plan
        if not step.may_share or remote_plan.steps_per_task == 1:
            self._start([step])
        elif remote_plan in self._unsent:
            self._unsent[remote_plan].append(step)
        else:
            self._unsent[remote_plan] = [step]
            self.loop.call_later(_LINGER_SECONDS if self._tasks else 0, self._flush, remote_plan)

    def _flush(self, remote_plan: RemotePlan) -> None:
        """Group the queued steps of a plan into tasks, and start those."""
        group: list[PendingStep] = []
        size = 0
        for step in self._unsent.pop(remote_plan):
            group.append(step)
            size += len(step.feeds or b"")
            if len(group) >= remote_plan.steps_per_task or size >= _MOST_BYTES:
                self._start(group)
                group, size = [], 0
        self._start(group)

    def _start(self, steps: Sequence[PendingStep]) -> None:
        task = _Task({x.step_id: x for x in steps if x.answer is None})
        if task.unanswered:
            self._tasks.add(task)
            self._spawn(self._follow(task, steps[0].remote_plan))
        if not self._is_checking_workers:
            self._is_checking_workers = True
            self.loop.call_later(
                _WORKER_CHECK_SECONDS, lambda: self._spawn(self._check_for_workers())
            )

    async def _follow(self, task: _Task, remote_plan: RemotePlan) -> None:
        """Run a task to its end, and make sure that each of its steps gets an answer."""
        failure: BaseException = UnavailableError("the cluster's client has closed")
        try:
            await self._store(remote_plan.chunks)
            await self._submit(task, remote_plan)
        except Exception as error:
            failure = error
        finally:
            self._tasks.discard(task)
            for step in list(task.unanswered.values()):
                step.task = task
                _answer(step, _unavailable(failure, remote_plan))

    async def _store(self, count: int) -> None:
        """Make sure that the scheduler has the plugin, and the graph's first `count` chunks."""
        if self._stored >= count:
            return
        async with self._storing:
            if not self._stored:
                await self._client.register_plugin(FlowexecSchedulerPlugin())
            while self._stored < count:
                await self._client.scheduler.flowexec_store(
                    session=self._session,
                    client=self._client.id,
                    number=self._stored,
                    chunk=to_serialize(self._chunks[self._stored]),
                )
                self._stored += 1

    async def _submit(self, task: _Task, remote_plan: RemotePlan) -> None:
        """Submit a task, and wait until it reports or all its steps have answers."""
        task.unanswered = {key: x for key, x in task.unanswered.items() if x.answer is None}
        if not task.unanswered:
            return
        for step in task.unanswered.values():
            step.task = task
        requests = [step.request() for step in task.unanswered.values()]
        job = Job(
            task.key,
            self._session,
            remote_plan.chunks,
            remote_plan.spec,
            remote_plan.at_most_once,
            requests,
        )
        for finished in list(self._unreleased):
            self._release(finished)
        future = self._client.submit(run_job, job, key=task.key, retries=0)
        report = self._spawn(_report_of(future))
        helpers: list[asyncio.Future[Any]] = [asyncio.ensure_future(task.is_answered.wait())]
        if len(requests) > 1:
            helpers.append(asyncio.ensure_future(self._peek(task)))
        try:
            await asyncio.wait([report, *helpers], return_when=asyncio.FIRST_COMPLETED)
            if report.done():
                if isinstance(outcome := report.result(), Exception):
                    raise outcome
                self._take(task, remote_plan, outcome)
            for helper in filter(asyncio.Future.done, helpers):
                helper.result()
        finally:
            for helper in helpers:
                helper.cancel()
            if report.done():
                # After each message the client is silent for 10 ms, so a release that was sent by
                # itself would delay the caller's next step.
                self._unreleased[future] = self.loop.call_later(
                    _HOLD_SECONDS, self._release, future
                )
            elif future.status == "finished":
                # The client may merge its gathers, so cancelling `report` could cancel those of
                # other tasks.
                report.add_done_callback(lambda _: future.release())
            else:
                future.release()

    def _release(self, future: Any) -> None:
        self._unreleased.pop(future).cancel()
        future.release()

    def _take(self, task: _Task, remote_plan: RemotePlan, report: Report) -> None:
        """Answer a task's steps from its report, and adjust how many steps share the next task."""
        self._counters.merge(report.counts)
        if report.seconds is not None:
            fitting = int(_TASK_SECONDS * len(report.replies) / max(report.seconds, 1e-6))
            remote_plan.steps_per_task = max(
                1, min(fitting, 2 * remote_plan.steps_per_task, _MOST_STEPS)
            )
        _answer_all(task, report.replies)

    async def _peek(self, task: _Task) -> None:
        """Ask a shared task for its replies so far, at growing intervals, until cancelled."""
        pause = _FIRST_PEEK_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PEEK_SECONDS)
            message = {"session": self._session, "key": task.key, "wanted": [*task.unanswered]}
            for content in await self._client.scheduler.flowexec_peek(**message):
                _answer_all(task, pickle.loads(content))

    def _queue_stop(self, step: PendingStep, is_late: bool) -> None:
        if step.task is None:
            _answer(step, _never_began())
        elif step.answer is None:
            if not self._stopping:
                self._spawn(self._send_stops())
            self._stopping[step] = is_late

    async def _send_stops(self) -> None:
        steps, self._stopping = self._stopping, {}
        begun = set()
        with contextlib.suppress(Exception):  # With no scheduler, there is nothing to wait for.
            begun = set(
                await self._client.scheduler.flowexec_stop(
                    session=self._session,
                    late=[x.step_id for x, is_late in steps.items() if is_late],
                    cancelled=[x.step_id for x, is_late in steps.items() if not is_late],
                    keys=[(x.step_id, x.task.key) for x in steps if x.task],
                )
            )
        for step in steps:
            if step.step_id not in begun:
                _answer(step, _never_began())

    async def _check_for_workers(self) -> None:
        """Keep `empty_since` up to date, since Dask lets tasks wait for a worker for ever."""
        while self._tasks:
            # Each task finds out about a lost scheduler for itself.
            with contextlib.suppress(Exception):
                has_workers = bool(await self._client.scheduler.ncores())
                self.empty_since = None if has_workers else self.empty_since or time.monotonic()
            await asyncio.sleep(_WORKER_CHECK_SECONDS)
        self._is_checking_workers, self.empty_since = False, None

    async def _drop(self, closed: Future[list[Failure]]) -> None:
        failures = []
        try:
            with contextlib.suppress(Exception):  # The scheduler drops a lost client's sessions.
                async with self._storing:
                    if self._stored:
                        answers = await self._client.scheduler.flowexec_drop(session=self._session)
                        failures = [x for x in map(pickle.loads, answers) if x is not None]
        finally:
            closed.set_result(failures)


async def _report_of(future: Any) -> Report | Exception:
    """Return a task's report or its error. Nothing is raised, as nobody may be waiting by then."""
    try:
        await future.exception()  # This waits for the task, and fetches no result.
        # The client would merge this gather with others, and one frozen worker would then delay
        # them all.
        if future.status == "finished":
            found = await future.client.scheduler.gather(keys=[future.key])
            if found["status"] == "OK":
                return found["data"][future.key]  # type: ignore[no-any-return]
        report: Report = await future
    except asyncio.CancelledError:
        return UnavailableError("Dask cancelled the step's task")
    except Exception as error:
        return error
    return report


def _answer(step: PendingStep, answer: Reply | OpError) -> None:
    if task := step.task:
        task.unanswered.pop(step.step_id, None)
        if not task.unanswered:
            task.is_answered.set()
    if step.answer is None:
        step.answer, step.feeds = answer, None
        step.wake()


def _answer_all(task: _Task, replies: dict[int, Reply]) -> None:
    for step_id, reply in replies.items():
        if step := task.unanswered.get(step_id):
            _answer(step, reply)


def _never_began() -> OpError:
    return CancelledError("the step was stopped before it began")


def _unavailable(cause: BaseException, remote_plan: RemotePlan) -> OpError:
    """Return the error for a step whose task failed with `cause`."""
    if isinstance(cause, OpError):
        return locate(cause, "compute")
    if not isinstance(cause, KilledWorker):
        reason = f"the cluster could not run the step: {describe_error(cause)}"
    elif remote_plan.at_most_once:
        reason = LOST_WITH_EFFECTS
    else:
        reason = f"{cause.allowed_failures + 1} workers in turn died while they had this step"
    error = UnavailableError(reason)
    error.__cause__ = cause
    return locate(error, "compute")
