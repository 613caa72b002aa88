"""The plugin on Dask's scheduler: it keeps shipments, gives out tokens, and passes messages on.

Workers fetch shipments, rather than being sent them, so one that joins late or restarts is no
special case. All of this runs on the scheduler's event loop.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler, SchedulerPlugin

_IDS_KEPT = 100_000
_CLAIMED = "flowexec-claimed"


class RecentIds(OrderedDict[int, None]):
    """A stop may come before its step or after, so both are remembered; but not for ever."""

    def add(self, step_ids: Iterable[int]) -> None:
        self.update(dict.fromkeys(step_ids))
        while len(self) > _IDS_KEPT:
            self.popitem(last=False)


@dataclass
class _Session:
    client: str
    shipments: dict[int, Any] = field(default_factory=dict)  # still serialised
    workers: set[str] = field(default_factory=set)  # those that have fetched any
    stops: RecentIds = field(default_factory=RecentIds)


class Depot(SchedulerPlugin):  # type: ignore[misc]
    name = "flowexec"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._sessions: dict[str, _Session] = {}
        self._closings: set[asyncio.Task[Any]] = set()
        for handler in (self.store, self.fetch, self.claim, self.stop, self.peek, self.drop):
            scheduler.handlers[f"flowexec_{handler.__name__}"] = handler

    # From Dask

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: object) -> None:
        for session in self._sessions.values():
            session.workers.discard(worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """A caller that has crashed leaves nothing behind."""
        for name in [name for name, x in self._sessions.items() if x.client == client]:
            self._closings.add(closing := asyncio.create_task(self.drop(name)))
            closing.add_done_callback(self._closings.discard)

    # From a worker

    def fetch(self, session: str, worker: str, start: int, end: int) -> dict[str, Any] | None:
        known = self._sessions.get(session)
        if known is None or any(number not in known.shipments for number in range(end)):
            return None
        known.workers.add(worker)
        shipments = [known.shipments[number] for number in range(start, end)]
        return {"shipments": shipments, "stops": [] if start else list(known.stops)}

    def claim(self, key: str) -> bool:
        """True once for each task. The mark is on the task, so it is forgotten with it."""
        task = self._scheduler.tasks.get(key)
        if task is None or _CLAIMED in (task.metadata or {}):
            return False
        task.metadata = {**(task.metadata or {}), _CLAIMED: True}
        return True

    # From a caller

    def store(self, session: str, client: str, number: int, shipment: Any) -> None:
        self._sessions.setdefault(session, _Session(client)).shipments[number] = shipment

    async def stop(self, session: str, late: list[int], cancelled: list[int]) -> list[int]:
        """Gives the steps that a worker had begun. The others never will begin."""
        if (known := self._sessions.get(session)) is None:
            return []
        known.stops.add([*late, *cancelled])
        message = {"session": session, "late": late, "cancelled": cancelled}
        answers = await self._ask(known.workers, "flowexec_stop", **message)
        return [step_id for begun in answers for step_id in begun]

    async def peek(self, session: str, key: str, wanted: list[int]) -> list[Any]:
        """The replies that a running task has so far."""
        task, known = self._scheduler.tasks.get(key), self._sessions.get(session)
        if not (known and task and task.processing_on):
            return []
        workers = known.workers & {task.processing_on.address}
        return await self._ask(workers, "flowexec_peek", session=session, wanted=wanted)

    async def drop(self, session: str) -> list[Any]:
        """Gives what each worker had to say about closing its kernels."""
        known = self._sessions.pop(session, None)
        return await self._ask(known.workers, "flowexec_close", session=session) if known else []

    async def _ask(self, workers: Iterable[str], op: str, **message: object) -> list[Any]:
        """The answers of those that are alive to give one."""
        calls = [getattr(self._scheduler.rpc(worker), op)(**message) for worker in workers]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]
