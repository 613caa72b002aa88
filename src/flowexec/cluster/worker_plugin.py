"""Run tasks on a Dask worker, whose plugin owns a replica for each session.

Tasks run on the worker's threads, and the plugin's handlers on its event loop. Both add or remove
replicas only by single atomic operations on a dict.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker, secede
from distributed.protocol import to_serialize

from flowexec.cluster.messages import Failure, Job, Reply, Report
from flowexec.cluster.pickling import dumps
from flowexec.cluster.replica import STEP_FAILURES, Replica, as_op_error
from flowexec.core.errors import OpError, UnavailableError, locate

TASK_PREFIX = "flowexec-"
LOST_WITH_EFFECTS = (
    "a worker was lost while it had this step, whose effects may or may not have happened. If"
    " repeating them is safe, declare its ops pure=True, or give the session rerun=True"
)


def run_job(job: Job) -> Report:
    """Run the steps of one task, and return their report. Dask calls this on a worker's thread."""
    worker = get_worker()
    replica = FlowexecWorkerPlugin.of(worker).replica(job.session, worker.address)
    try:
        replica.catch_up(job.chunks, lambda start: _fetch(worker, job, start))
        plan = replica.plan(job.plan)
    except STEP_FAILURES as error:
        return _refused(replica, job, as_op_error(error, "construction"))
    if job.at_most_once and not _ask_scheduler(worker, "flowexec_claim", key=job.key):
        return _refused(replica, job, locate(UnavailableError(LOST_WITH_EFFECTS), "compute"))
    # Work that only computes keeps its thread, so that Dask can tell which workers are busy.
    if plan.waits:
        secede()
    start = time.perf_counter()
    replies = replica.run(plan, job.requests)
    return Report(replies, time.perf_counter() - start, replica.take_counts())


def _refused(replica: Replica, job: Job, error: OpError) -> Report:
    """Return a report in which every step of the job has failed with `error`."""
    reply = Reply(Failure.of(error))
    return Report({request.step_id: reply for request in job.requests}, None, replica.take_counts())


def _fetch(worker: Worker, job: Job, start: int) -> tuple[Sequence[bytes], Sequence[int]]:
    message = {"session": job.session, "worker": worker.address}
    found = _ask_scheduler(worker, "flowexec_fetch", **message, start=start, end=job.chunks)
    if found is None:
        # After a first fetch, the scheduler knows of this replica, and closes it itself.
        if not start:
            FlowexecWorkerPlugin.of(worker).forget(job.session)
        raise UnavailableError("the cluster has dropped this session, as its client was cut off")
    return found["chunks"], found["stops"]


def _ask_scheduler(worker: Worker, op: str, /, **message: object) -> Any:
    """Call a handler of the scheduler from a task's thread, and block until it answers."""
    call = getattr(worker.scheduler, op)(**message)
    return asyncio.run_coroutine_threadsafe(call, worker.loop.asyncio_loop).result()


class FlowexecWorkerPlugin(WorkerPlugin):  # type: ignore[misc]
    """The worker plugin, which owns the replicas and handles the scheduler's messages."""

    name = "flowexec"

    def __init__(self) -> None:
        self._replicas: dict[str, Replica] = {}
        self._closings: set[asyncio.Task[bytes]] = set()

    @classmethod
    def of(cls, worker: Worker) -> FlowexecWorkerPlugin:
        """Return the worker's plugin, which the first task installs.

        Registering it through the client would wait for every worker, even a dead one.
        """
        if cls.name not in worker.plugins:
            install = cls()._install(worker)
            asyncio.run_coroutine_threadsafe(install, worker.loop.asyncio_loop).result()
        plugin: FlowexecWorkerPlugin = worker.plugins[cls.name]
        return plugin

    async def _install(self, worker: Worker) -> None:
        if self.name not in worker.plugins:
            self._worker = worker
            for handler in (self.stop, self.peek, self.close, self.is_busy):
                worker.handlers[f"flowexec_{handler.__name__}"] = handler
            # The scheduler's stream is for messages that need no answer.
            worker.stream_handlers["flowexec_stop"] = self.stop
            worker.stream_handlers["flowexec_close"] = self._close_soon
            await worker.plugin_add(plugin=self, name=self.name)

    def replica(self, session: str, address: str) -> Replica:
        return self._replicas.get(session) or self._replicas.setdefault(session, Replica(address))

    def forget(self, session: str) -> None:
        self._replicas.pop(session, None)

    # On the worker's event loop

    def stop(self, session: str, late: list[int], cancelled: list[int]) -> list[int]:
        replica = self._replicas.get(session)
        return replica.stop(late, cancelled) if replica else []

    def peek(self, session: str, wanted: list[int]) -> Any:
        replica = self._replicas.get(session)
        return to_serialize(dumps(replica.replies_so_far(wanted) if replica else {}))

    def is_busy(self) -> bool:
        """Return whether a task of steps is running here, or its report is yet to be collected."""
        keys = [*self._worker.active_keys, *self._worker.data]
        return any(isinstance(key, str) and key.startswith(TASK_PREFIX) for key in keys)

    def _close_soon(self, session: str) -> None:
        self._closings.add(closing := asyncio.create_task(self.close(session)))
        closing.add_done_callback(self._closings.discard)

    async def close(self, session: str) -> bytes:
        """Close a session's replica, and return its pickled failure to close, or a pickled None."""
        failure = None
        if replica := self._replicas.pop(session, None):
            try:
                await asyncio.to_thread(replica.close)
            except OpError as error:
                failure = Failure.of(error)
        return dumps(failure)

    async def teardown(self, worker: Worker) -> None:
        await asyncio.gather(*map(self.close, list(self._replicas)))
