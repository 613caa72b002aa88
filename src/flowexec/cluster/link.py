"""Connect one session to a Dask cluster."""

from __future__ import annotations

import contextlib
import copyreg
import os
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

import dask.config
from dask.utils import parse_timedelta
from distributed import Client

from flowexec.cluster.dispatch import Dispatcher
from flowexec.cluster.executable import NO_VARIABLES, RemoteExecutable
from flowexec.cluster.messages import Failure
from flowexec.cluster.packing import Packer
from flowexec.cluster.randomness import StepNumbers
from flowexec.cluster.remote_step import RemoteStep
from flowexec.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
)
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor
from flowexec.scheduler.loops import running_loop
from flowexec.scheduler.waiting import poll
from flowexec.session.session import Session
from flowexec.session.setup import Fusion

# `close` waits this long for the workers. They go on closing kernels after that.
_CLOSING_SECONDS = 10.0


def _keep_errors_picklable() -> None:
    """Remove the reducers that Dask has tblib register for flowexec's error classes.

    They fail on a cause that cannot be pickled. `locate` removes them one class at a time, but
    errors from workers do not pass through it.
    """
    for kind in list(copyreg.dispatch_table):
        if issubclass(kind, OpError):
            copyreg.dispatch_table.pop(kind, None)


class Link:
    """A session's connection to a cluster, which all of its remote plans share."""

    def __init__(
        self, session: Session, client: Any, may_rerun: bool, for_workers: dict[str, Any]
    ) -> None:
        if not isinstance(client, Client):
            raise InvalidArgumentError(f"cluster is a distributed.Client, not {client!r}")
        if client.status != "running":
            raise InvalidArgumentError(f"the cluster's client is {client.status}, not running")
        if not isinstance(may_rerun, bool):
            raise InvalidArgumentError(f"rerun is True or False, not {may_rerun!r}")
        _keep_errors_picklable()
        setup = session._setup
        self.runtime, self.placer = setup.runtime, setup.placer
        self.may_rerun = may_rerun
        self.step_numbers = StepNumbers()
        self.packer = Packer(session.graph, setup.overrides, for_workers)
        self.dispatcher = Dispatcher(client, self.packer.chunks, session._counters)
        self._client, self._pid = client, os.getpid()
        self._connect_timeout = parse_timedelta(
            dask.config.get("distributed.comm.timeouts.connect")
        )
        self._release = weakref.finalize(session, _release, self.dispatcher, self._pid)
        self._release.atexit = False

    def plan(
        self, fetches: Sequence[Tensor | Node], feeds: Sequence[Tensor], fusion: Fusion
    ) -> RemoteExecutable:
        executable = RemoteExecutable(self, fetches, feeds, fusion)
        if fusion is Fusion.ALWAYS and not self._is_on_clients_loop():
            # This makes `compile` raise the errors that it would raise without a cluster.
            executable.explain()
        return executable

    def refuse_variables(self) -> NoReturn:
        raise UnimplementedError(NO_VARIABLES)

    def check_may_block(self, instead: str) -> None:
        """Raise if a blocking call here would stall the client's loop, and suggest `instead`."""
        if self._is_on_clients_loop():
            raise FailedPreconditionError(
                f"this would block the event loop of the cluster's client; use {instead}"
            )

    def outage(self, deadline: float | None) -> str | None:
        """Return the reason why a step would wait for ever, or None if there is none."""
        if self._is_cut_off():
            is_forked = os.getpid() != self._pid
            return (
                f"the cluster's client {'is of the parent process' if is_forked else 'has closed'}"
            )
        since = self.dispatcher.empty_since
        if (
            deadline is None
            and since is not None
            and time.monotonic() - since > self._connect_timeout
        ):
            return f"the cluster has had no workers for {self._connect_timeout:g} seconds"
        return None

    async def close(self, is_awaited: bool) -> None:
        if (closed := self.release_if_unused()) and (is_awaited or not self._is_on_clients_loop()):
            await poll(lambda: closed.done() or self._is_cut_off(), _CLOSING_SECONDS, is_awaited)
            _raise_first_failure(closed)

    def release_if_unused(self) -> Future[list[Failure]] | None:
        """Have the workers close a closed session's replicas, unless a step still needs them.

        If `close` could not wait for its steps, the last of them calls this. Only the call that
        does the release returns a future.
        """
        steps = self.runtime.unfinished_steps()
        if self.runtime.is_draining or any(isinstance(step, RemoteStep) for step in steps):
            return None
        return self._release()

    def _is_on_clients_loop(self) -> bool:
        return running_loop() is self.dispatcher.loop

    def _is_cut_off(self) -> bool:
        has_closed = self._client.status in ("closing", "closed")
        return has_closed or not self.dispatcher.loop.is_running() or os.getpid() != self._pid


def _release(dispatcher: Dispatcher, pid: int) -> Future[list[Failure]] | None:
    if pid == os.getpid():  # A forked child leaves its parent's kernels alone.
        with contextlib.suppress(RuntimeError):  # The scheduler has seen the client go.
            return dispatcher.close()
    return None


def _raise_first_failure(closed: Future[list[Failure]]) -> None:
    if closed.done() and (failures := closed.result()):
        raise failures[0].error()
