"""Extend Dask's scheduler to store graphs, to run tasks at most once, and to relay messages.

Policy. Workers fetch the chunks of a graph instead of being sent them, so a worker that joins late
or restarts is no special case. A worker must claim a task with effects before running it, and only
the first claim succeeds.

State. All of this runs on the scheduler's event loop.
"""

from __future__ import annotations

import asyncio
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Status
from distributed.metrics import time
from distributed.scheduler import heartbeat_interval

_IDS_KEPT = 100_000
_MISSED_HEARTBEATS = 3
_POLL_SECONDS = 0.05
_CLAIMED = "flowexec-claimed"


class RecentIds(OrderedDict[int, None]):
    """A set of the most recently added step ids.

    A stop may arrive before or after its step, so both are remembered, but not for ever.
    """

    def add(self, step_ids: Iterable[int]) -> None:
        self.update(dict.fromkeys(step_ids))
        while len(self) > _IDS_KEPT:
            self.popitem(last=False)


@dataclass
class _Session:
    """The scheduler's record of one session."""

    client: str
    chunks: dict[int, Any] = field(default_factory=dict)  # The chunks stay serialised.
    # These workers have fetched a chunk, and so have a replica.
    workers: set[str] = field(default_factory=set)
    stops: RecentIds = field(default_factory=RecentIds)


class FlowexecSchedulerPlugin(SchedulerPlugin):  # type: ignore[misc]
    """The scheduler plugin, whose public methods callers and workers reach as `flowexec_<name>`."""

    name = "flowexec"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._sessions: dict[str, _Session] = {}
        self._closings: set[asyncio.Task[Any]] = set()
        for handler in (self.store, self.fetch, self.claim, self.stop, self.peek, self.drop):
            scheduler.handlers[f"flowexec_{handler.__name__}"] = handler
        # Dask has no plugin hook that runs before it removes a retiring worker and gives up its
        # tasks, so the method is wrapped.
        scheduler.remove_worker = functools.partial(self._drain_and_remove, scheduler.remove_worker)

    # From Dask

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: object) -> None:
        for session in self._sessions.values():
            session.workers.discard(worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """Drop the sessions of a client that has gone, so that a crashed caller leaves nothing."""
        for name in [name for name, x in self._sessions.items() if x.client == client]:
            self._closings.add(closing := asyncio.create_task(self.drop(name)))
            closing.add_done_callback(self._closings.discard)

    # From a worker

    def fetch(self, session: str, worker: str, start: int, end: int) -> dict[str, Any] | None:
        """Return a range of a session's chunks, or None if the session or a chunk is unknown.

        A worker's first fetch also gets the ids of the steps that have been stopped.
        """
        known = self._sessions.get(session)
        if known is None or any(number not in known.chunks for number in range(end)):
            return None
        known.workers.add(worker)
        chunks = [known.chunks[number] for number in range(start, end)]
        return {"chunks": chunks, "stops": [] if start else list(known.stops)}

    def claim(self, key: str) -> bool:
        """Return True for the first claim of a task, and False for any later one.

        The mark is on the task itself, so Dask forgets it with the task.
        """
        task = self._scheduler.tasks.get(key)
        if task is None or _CLAIMED in (task.metadata or {}):
            return False
        task.metadata = {**(task.metadata or {}), _CLAIMED: True}
        return True

    # From a caller

    def store(self, session: str, client: str, number: int, chunk: Any) -> None:
        self._sessions.setdefault(session, _Session(client)).chunks[number] = chunk

    async def stop(
        self, session: str, late: list[int], cancelled: list[int], keys: list[tuple[int, str]]
    ) -> list[int]:
        """Stop steps that are late or cancelled, and return the ids of those that may have begun.

        `keys` pairs each step's id with the key of its task.
        """
        if (known := self._sessions.get(session)) is None:
            return []
        known.stops.add([*late, *cancelled])
        message = {"session": session, "late": late, "cancelled": cancelled}
        # Any worker may yet be given one of the tasks, and will read this message first. It need
        # not answer.
        for worker in known.workers & self._scheduler.workers.keys():
            self._scheduler.worker_send(worker, {"op": "flowexec_stop", **message})
        begun, by_worker = [], defaultdict(list)
        for step_id, key in keys:
            task = self._scheduler.tasks.get(key)
            if task and task.processing_on and task.processing_on.address in known.workers:
                by_worker[task.processing_on.address].append(step_id)
            elif task and task.who_has:
                begun.append(step_id)
        answers = await asyncio.gather(*(self._ask(x, "flowexec_stop", message) for x in by_worker))
        for step_ids, answer in zip(by_worker.values(), answers, strict=True):
            begun += step_ids if answer is None else answer
        return begun

    async def peek(self, session: str, key: str, wanted: list[int]) -> list[Any]:
        """Return the replies that a running task has so far, as a list of at most one pickle."""
        task, known = self._scheduler.tasks.get(key), self._sessions.get(session)
        worker = task and task.processing_on and task.processing_on.address
        if not (known and worker in known.workers):
            return []
        answer = await self._ask(worker, "flowexec_peek", {"session": session, "wanted": wanted})
        return [] if answer is None else [answer]

    async def drop(self, session: str) -> list[Any]:
        """Forget a session and close its replicas. Return each worker's pickled failure or None."""
        workers = list(known.workers) if (known := self._sessions.pop(session, None)) else []
        # A silent worker closes its kernels if it ever comes back.
        for worker in filter(self._is_silent, workers):
            self._scheduler.worker_send(worker, {"op": "flowexec_close", "session": session})
        answers = await asyncio.gather(
            *(self._ask(x, "flowexec_close", {"session": session}) for x in workers)
        )
        return [answer for answer in answers if answer is not None]

    async def _ask(self, worker: str, op: str, message: dict[str, Any]) -> Any:
        """Call a worker's handler, and return its answer, or None if it has died or fallen silent.

        Each call occupies one of the client's connections, which a frozen worker must not use up.
        """
        if self._is_silent(worker):
            return None
        question = asyncio.ensure_future(getattr(self._scheduler.rpc(worker), op)(**message))
        try:
            while not (question.done() or self._is_silent(worker)):
                await asyncio.wait([question], timeout=_POLL_SECONDS)
            is_answered = question.done() and not (question.cancelled() or question.exception())
            return question.result() if is_answered else None
        finally:
            question.cancel()

    def _is_silent(self, worker: str) -> bool:
        """Return whether a worker is gone, or has missed several heartbeats."""
        state = self._scheduler.workers.get(worker)
        limit = _MISSED_HEARTBEATS * heartbeat_interval(len(self._scheduler.workers))
        return state is None or time() - state.last_seen > limit

    async def _drain_and_remove(
        self, remove: Callable[..., Awaitable[str]], address: str, **details: Any
    ) -> str:
        """Stand in for `Scheduler.remove_worker`, and let a retiring worker's steps finish."""
        state = self._scheduler.workers.get(address)
        has_a_replica = state and any(address in x.workers for x in self._sessions.values())
        if has_a_replica and details.get("expected") and state.status == Status.closing_gracefully:
            while self._scheduler.workers.get(address) is state:
                # A silent worker is waited for until Dask declares it dead.
                if await self._ask(address, "flowexec_is_busy", {}) is False:
                    break
                await asyncio.sleep(_POLL_SECONDS)
        return await remove(address, **details)
