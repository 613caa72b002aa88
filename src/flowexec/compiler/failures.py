"""Turn an exception in a region's generated code into the error of the node that caused it.

A region has no `try` around each node, so the node is found from the traceback's line number.
"""

from __future__ import annotations

import traceback
from collections.abc import Sequence

from flowexec.compiler.ir import Instruction
from flowexec.core.errors import OpError, ResourceExhaustedError, UnknownError
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.graph.node import node_error

# This global of a generated function maps each line number to the line's instruction and the
# variable names of its inputs. The names are None on a segment's line.
LINES = "__lines__"


class MemberFailure(Exception):
    """Raised by a line that computes several nodes, to carry the error of the node at fault."""

    def __init__(self, error: OpError) -> None:
        self.error = error


def locate_failure(error: Exception) -> OpError:
    """Return the failure of the node on whose line `error` was raised."""
    located = _located(error)
    assert located is not None
    return located


def failure_of(
    instruction: Instruction, inputs: Sequence[Array] | None, error: Exception
) -> OpError:
    """Return the node error for an exception that `instruction` raised.

    If the exception came from one of the instruction's subgraphs, the error names the inner node.
    """
    if located := _located(error):
        return located
    return _node_failure(instruction, inputs, error)


def _located(error: Exception) -> OpError | None:
    """Return the error of the innermost generated line in the traceback, or None if it has none."""
    if isinstance(error, MemberFailure):
        return error.error
    frames = [x for x in traceback.walk_tb(error.__traceback__) if LINES in x[0].f_globals]
    if not frames:
        return None
    frame, line = frames[-1]
    instruction, names = frame.f_globals[LINES][line]
    variables = {**frame.f_globals, **frame.f_locals}
    return _node_failure(instruction, names and [variables[name] for name in names], error)


def _node_failure(
    instruction: Instruction, inputs: Sequence[Array] | None, error: Exception
) -> OpError:
    shapes = None if inputs is None else [array.shape for array in inputs]
    return node_error(instruction.node, _reason(instruction, inputs, error), "compute", shapes)


def _reason(instruction: Instruction, inputs: Sequence[Array] | None, error: Exception) -> OpError:
    """Return the cause to report.

    The shape function's error is preferred if it rejects the inputs, since NumPy's names no axis.
    """
    try:
        if inputs is not None:
            instruction.infer(list(map(Facts.of, inputs)))
    except OpError as objection:
        return objection.with_traceback(None)
    if isinstance(error, OpError):
        return error.with_traceback(None)
    kind = ResourceExhaustedError if isinstance(error, MemoryError) else UnknownError
    reason = kind(f"{type(error).__name__}: {error}")
    reason.__cause__ = error
    return reason
