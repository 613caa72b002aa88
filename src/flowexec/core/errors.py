"""This module defines `OpError`, its subclass for each status code, and helpers for errors."""

from __future__ import annotations

import copyreg
import enum
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from flowexec.core.system.source import users_lines

Phase = Literal["build", "feed", "construction", "compute"]


class Code(enum.IntEnum):
    """The status codes of errors, numbered as TensorFlow numbers them."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class OpError(Exception):
    """A failure to build or run a graph.

    Raise a subclass with the reason as its message. flowexec adds the node, its inputs and the line
    that created it.

    `phase` is "build", "feed", "construction" or "compute". `node_name` and `step_id` are None when
    the failure belongs to no node or no step. `item_index` is the position of the item that failed
    in a stream, and is None outside a stream.
    """

    code: Code = Code.UNKNOWN
    phase: Phase = "build"
    node_name: str | None = None
    step_id: int | None = None
    item_index: int | None = None
    _op: str | None = None
    _details: tuple[str, ...] = ()

    def __str__(self) -> str:
        reason = reason_of(self)
        if self.node_name is not None:
            reason = f"node {self.node_name!r} (op {self._op}): {reason}"
        step = [] if self.step_id is None else [f"in step {self.step_id}"]
        item = [] if self.item_index is None else [f"for item {self.item_index}"]
        return "\n  ".join([reason, *self._details, *step, *item])

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows in place of a traceback: the user's lines and the message."""
        shown: list[str] = []
        for error in [self] if self.__cause__ is None else [self.__cause__, self]:
            text = describe_error(error)
            lines = [f"at {line}" for line in users_lines(error.__traceback__)]
            shown += [*(line for line in lines if line not in text), text]
        return shown

    def __reduce__(self) -> tuple[Any, ...]:
        state = dict(self.__dict__)
        if self.__cause__ is not None and _survives_pickling(self.__cause__):
            state["__cause__"] = self.__cause__
        return type(self)._from_args, (self.args,), state

    @classmethod
    def _from_args(cls, args: tuple[object, ...]) -> Self:
        # This skips `__init__`, because a user's subclass is free to change its parameters.
        error = cls.__new__(cls)
        error.args = args
        return error


class CancelledError(OpError):
    """The work was cancelled."""

    code = Code.CANCELLED


class UnknownError(OpError):
    """A kernel raised something other than an `OpError`; see `__cause__`."""

    code = Code.UNKNOWN


class InvalidArgumentError(OpError):
    """A value, dtype, shape or attr is not acceptable."""

    code = Code.INVALID_ARGUMENT


class DeadlineExceededError(OpError, TimeoutError):
    """The step did not finish before its timeout."""

    code = Code.DEADLINE_EXCEEDED


class NotFoundError(OpError):
    """No op, kernel, attr, node or record has the requested name."""

    code = Code.NOT_FOUND


class AlreadyExistsError(OpError):
    """The name is already used by a different definition."""

    code = Code.ALREADY_EXISTS


class PermissionDeniedError(OpError):
    """The caller does not have permission for the operation."""

    code = Code.PERMISSION_DENIED


class ResourceExhaustedError(OpError):
    """Memory, a quota or a queue has run out."""

    code = Code.RESOURCE_EXHAUSTED


class FailedPreconditionError(OpError):
    """The current state does not allow the operation, as when a session is closed."""

    code = Code.FAILED_PRECONDITION


class AbortedError(OpError):
    """The work was aborted because it conflicted with a concurrent change."""

    code = Code.ABORTED


class OutOfRangeError(OpError):
    """An index is outside the valid range."""

    code = Code.OUT_OF_RANGE


class UnimplementedError(OpError):
    """The request makes sense but is not supported."""

    code = Code.UNIMPLEMENTED


class InternalError(OpError):
    """A kernel broke its contract."""

    code = Code.INTERNAL


class UnavailableError(OpError):
    """A service is temporarily unreachable."""

    code = Code.UNAVAILABLE


class DataLossError(OpError):
    """Data is lost or corrupt."""

    code = Code.DATA_LOSS


class UnauthenticatedError(OpError):
    """The caller's credentials are missing or invalid."""

    code = Code.UNAUTHENTICATED


def error_class(code: int) -> type[OpError]:
    """Return the subclass of `OpError` for a status code other than OK."""
    return next(cls for cls in OpError.__subclasses__() if cls.code == code)


def copy_error(error: OpError) -> OpError:
    """Return a shallow copy of `error` that has the same traceback and cause."""
    copy = error._from_args(error.args).with_traceback(error.__traceback__)
    copy.__dict__.update(error.__dict__)
    copy.__cause__ = error.__cause__
    return copy


def code_of(error: BaseException) -> Code:
    """Return the status code of any exception.

    An exception that does not derive from `Exception`, such as `KeyboardInterrupt`, counts as a
    cancellation.
    """
    if isinstance(error, OpError):
        return error.code
    return Code.UNKNOWN if isinstance(error, Exception) else Code.CANCELLED


def reason_of(error: BaseException) -> str:
    """Return the message that `error` was raised with, without the location that `str` adds.

    Use it to quote an `OpError` inside another error, which will state a location of its own.
    """
    return BaseException.__str__(error)


def describe_error(error: BaseException) -> str:
    """Return the type and the message of `error`, as in `ValueError: bad size`."""
    try:
        text = str(error)
    except Exception:  # If reporting a failure raised, the failed step would never end.
        text = ""
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def locate(
    error: BaseException,
    phase: Phase,
    node_name: str | None = None,
    op: str | None = None,
    details: Sequence[str] = (),
) -> OpError:
    """Return a new `OpError` that says where `error` happened.

    `details` are lines to print under the message. The original is not changed, since a kernel may
    raise the same instance in many steps.
    """
    located: OpError
    if isinstance(error, OpError):
        located = copy_error(error)
        located.step_id = located.item_index = None
        # An error from a nested run names a node already, so its whole text becomes the reason.
        if error.node_name is not None or error.step_id is not None:
            located.args, located.__cause__ = (str(error),), error
    else:
        located = UnknownError(describe_error(error))
        located.__cause__ = error
    located.phase, located.node_name = phase, node_name
    located._op, located._details = op, tuple(details)
    # Importing Dask registers tblib's pickler for every exception class. That pickler fails on a
    # cause that cannot be pickled, so it is removed in favour of `OpError.__reduce__`.
    copyreg.dispatch_table.pop(type(located), None)
    return located


def missing_extra(extra: str, what: str, error: ImportError) -> FailedPreconditionError:
    """Return the error for an optional package that cannot be imported."""
    return FailedPreconditionError(
        f"{what} is needed ({error}); install it with `pip install 'flowexec[{extra}]'`"
    )


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a "; did you mean" suffix for a misspelt name, or "" if no choice is close."""
    import difflib  # Only errors need it, so `import flowexec` need not wait for it.

    close = difflib.get_close_matches(name, list(choices), n=3)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


def _survives_pickling(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
