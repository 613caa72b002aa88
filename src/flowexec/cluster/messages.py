"""Define the messages between the caller and the workers.

Users' data travels as bytes that only its own step unpickles. A value that cannot be pickled or
unpickled therefore fails that step alone, and the scheduler never needs the user's modules.
"""

from __future__ import annotations

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any, TypeAlias

from flowexec.cluster.pickling import dumps
from flowexec.core.errors import OpError, describe_error, error_class, reason_of
from flowexec.scheduler.counters import Counts
from flowexec.scheduler.watching.spans import TracedStep
from flowexec.session.setup import Fusion

# An endpoint is a node's name with the index of an output, or with None for the node itself.
Endpoint: TypeAlias = tuple[str, int | None]


@dataclass(frozen=True)
class PlanSpec:
    """The description from which a worker makes a plan."""

    fetches: tuple[Endpoint, ...]
    feeds: tuple[Endpoint, ...]
    fusion: Fusion


@dataclass(frozen=True)
class StepRequest:
    """A request for one step. With no `feeds`, it only makes the plan, and gets its explanation."""

    step_id: int
    feeds: bytes | None
    seconds: float | None  # Clocks differ between machines, so a deadline is sent as the time left.
    is_traced: bool
    # This has the step's number at each random node, as `randomness` explains.
    step_numbers: dict[str, int]


@dataclass(frozen=True)
class Job:
    """The steps of one Dask task."""

    key: str
    session: str
    chunks: int  # The worker needs this many chunks of the graph.
    plan: PlanSpec
    at_most_once: bool
    requests: list[StepRequest]


@dataclass(frozen=True)
class Failure:
    """An `OpError` in a form that can always be sent.

    Its class or its cause may be a user's, which may not survive pickling. The plain fields are
    then used instead.
    """

    code: int
    reason: str
    fields: dict[str, Any]
    whole: bytes | None
    cause: bytes | None
    cause_text: str | None
    remote_traceback: str

    @classmethod
    def of(cls, error: OpError) -> Failure:
        names = "phase", "node_name", "_op", "_details"
        cause = error.__cause__
        return cls(
            code=error.code,
            reason=reason_of(error),
            fields={name: getattr(error, name) for name in names},
            whole=_pickled((type(error), error.args, vars(error))),
            cause=None if cause is None else _pickled(cause),
            cause_text=None if cause is None else describe_error(cause),
            remote_traceback="".join(traceback.format_tb(cause.__traceback__)) if cause else "",
        )

    def error(self) -> OpError:
        """Rebuild the error, with its own class and cause if those can be unpickled."""
        plain = error_class(self.code), (self.reason,), self.fields
        kind, args, fields = _unpickled(self.whole) or plain
        error: OpError = kind._from_args(args)
        vars(error).update(fields)
        if self.cause_text is not None:
            cause = _unpickled(self.cause)
            error.__cause__ = RuntimeError(self.cause_text) if cause is None else cause
            if self.remote_traceback:
                error.__cause__.add_note(f"On the worker:\n{self.remote_traceback.rstrip()}")
        return error


@dataclass(frozen=True)
class Reply:
    """The answer to one step: its pickled results or its failure, and its trace if it has one."""

    outcome: bytes | Failure
    trace: TracedStep | None = None


@dataclass(frozen=True)
class Report:
    """The result of a task. `counts` has what the worker has counted since its last report."""

    replies: dict[int, Reply]  # The keys are step ids.
    seconds: float | None  # This is None if the steps never ran.
    counts: Counts


def _pickled(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return dumps(value)
    return None


def _unpickled(content: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return None if content is None else pickle.loads(content)
    return None
