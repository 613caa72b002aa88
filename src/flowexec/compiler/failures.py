"""Telling an exception in generated code as the failure of one node."""

from __future__ import annotations

import traceback
from collections.abc import Sequence

from flowexec.compiler.ir import Instruction
from flowexec.core.errors import OpError, ResourceExhaustedError, UnknownError
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.graph.node import node_error

# The global of a generated function that maps each line's number to its instruction, and to the
# names of its inputs or None.
LINES = "__lines__"


class MemberFailure(Exception):
    """Raised by a line that computes several nodes, with the error of the one at fault."""

    def __init__(self, error: OpError) -> None:
        self.error = error


def blame(error: Exception) -> OpError:
    """Return the failure of the node on whose line `error` was raised."""
    located = _located(error)
    assert located is not None
    return located


def failure_of(
    instruction: Instruction, inputs: Sequence[Array] | None, error: Exception
) -> OpError:
    """Return the failure of an instruction that raised `error`, or of a node in its subgraphs."""
    if located := _located(error):
        return located
    return _node_failure(instruction, inputs, error)


def _located(error: Exception) -> OpError | None:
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
    """Prefer the shape function's words if it objects to the inputs, since NumPy's name no axis."""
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
