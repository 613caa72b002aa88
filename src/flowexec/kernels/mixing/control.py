"""This module has the rules for control flow, variables and checks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.kernels.control.subgraph_ops import truth
from flowexec.kernels.mixing import lists
from flowexec.kernels.mixing.interpreter import AlwaysFails, Interpreter, Refused, follow_users_op
from flowexec.kernels.mixing.site import NeedsRank, placed
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_COUNT,
    BY_POSITION,
    Counted,
    Mixed,
    Mixes,
    Rows,
    Shared,
    Value,
    join,
)


def _ensure_shape(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    (x,), wanted = inputs, node._attrs["shape"]
    if not wanted or not isinstance(x, Shared | Rows):
        return inputs
    # Only the fixed sizes count, since this analysis has names of its own for the others.
    shape = Shape(wanted.as_list()).merge(x.shape)
    return [placed(x, shape) if isinstance(x, Rows) else Shared(shape, x.value)]


def _assert(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    """Refuse an assertion that a batch could pass although one of its requests would fail it alone.

    The reverse is harmless, since a batch that fails is split and run again.
    """
    if isinstance(condition := inputs[0], Mixed) and condition.reduction != "All":
        raise Refused(condition)
    return []


def _read(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    return [interpreter.written.get(inputs[0]) or Shared(node._attrs["shape"])]


def _write(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    cell, value = inputs
    if interpreter.is_within_a_row or not isinstance(value, Shared):
        reason = "it puts what one request gave in a variable, from which others get a value"
        interpreter.written.setdefault(cell, Mixed(node, reason))
    return _read(interpreter, node, inputs)


def _if(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    condition, *arguments = inputs
    branches = [node._attrs["else_branch"], node._attrs["then_branch"]]
    if isinstance(condition, Shared) and condition.is_exact:
        branches = [branches[truth(condition.value)]]  # type: ignore[arg-type]
    results = []
    for branch in branches:
        try:
            results.append(interpreter.run(branch, arguments))
        except AlwaysFails:
            if not results and branch is branches[-1]:
                raise
    if not isinstance(condition, Shared):
        return [_chosen_by(condition, node)] * len(node.outputs)
    return [join(a, b, node) for a, b in zip(results[0], results[-1], strict=True)]


def _while(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    """Widen the descriptions of the variables until an iteration keeps them true."""
    variables = inputs
    with contextlib.suppress(AlwaysFails):  # Then only a loop of no iterations gives a result.
        while True:
            written = len(interpreter.written)
            results = interpreter.run(node._attrs["body"], variables)
            widened = [join(a, b, node) for a, b in zip(variables, results, strict=True)]
            if widened == variables and written == len(interpreter.written):
                break
            variables = widened
    (condition,) = interpreter.run(node._attrs["cond"], variables)
    if not isinstance(condition, Shared):
        return [_chosen_by(condition, node)] * len(node.outputs)
    return variables


def _map(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    count, body = len(node._attrs["Trows"]), node._attrs["body"]
    mapped, captured = inputs[:count], inputs[count:]
    if mixed := next((x for x in mapped if isinstance(x, Mixed)), None):
        return [mixed] * len(node.outputs)
    if any(isinstance(x, Rows) and x.axis == 0 for x in mapped):
        return _map_over_rows(interpreter, node, mapped, captured)
    if any(isinstance(x, Counted) for x in mapped):
        raise Mixes(BY_COUNT)
    slices = [lists.with_first_axes(x, [], 1) for x in mapped]
    results = interpreter.run(body, [*slices, *captured])
    for result in results:
        if isinstance(result, Rows) and result.rank_of is not None:
            raise NeedsRank(result.rank_of)
    return [lists.with_first_axes(x, [mapped[0].shape[0]], 0) for x in results]


def _map_over_rows(
    interpreter: Interpreter, node: Node, mapped: list[Value], captured: list[Value]
) -> Sequence[Value]:
    """Describe the outputs of a map over the rows of the batch.

    Each run of the body sees one row, so it may do anything except read the whole batch.
    """
    given = [x for x in mapped if isinstance(x, Rows) and x.axis == 0]
    rows = min(given, key=lambda x: x.interchangeable, default=None)
    if not rows or len(given) < len(mapped) or not all(map(rows.is_laid_out_like, given)):
        raise Mixes(f"it maps over the rows beside something else, so {BY_POSITION}")
    arguments = [*(Shared(x.shape[1:]) for x in mapped), *captured]
    was_within, interpreter.is_within_a_row = interpreter.is_within_a_row, True
    try:
        results = interpreter.run(node._attrs["body"], arguments)
    finally:
        interpreter.is_within_a_row = was_within
    rows = dataclasses.replace(rows, interchangeable=False, rank_of=None)
    return [
        dataclasses.replace(rows, shape=x.shape and Shape([rows.length, *x.shape]))
        if isinstance(x, Shared)
        else _chosen_by(x, node)
        for x in results
    ]


def _batched(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    if node._attrs["allow_mixing"] and not any(isinstance(x, Mixed) for x in inputs):
        return follow_users_op(node, inputs)
    return interpreter.run(node._attrs["body"], inputs)


def _guarded(interpreter: Interpreter, node: Node, inputs: list[Value]) -> Sequence[Value]:
    return interpreter.run(node._attrs["body"], inputs)


def _chosen_by(value: Value, node: Node) -> Mixed:
    """Describe an output of `node` that depends on `value`, which belongs to no single row."""
    if isinstance(value, Mixed):
        return dataclasses.replace(value, reduction=None)
    return Mixed(node, BY_COUNT if isinstance(value, Counted) else ACROSS_ROWS)


RULES = {
    "Assert": _assert,
    "Batched": _batched,
    "EnsureShape": _ensure_shape,
    "fx.Guarded": _guarded,
    "If": _if,
    "MapRows": _map,
    "VariableAdd": _write,
    "VariableAssign": _write,
    "VariableRead": _read,
    "While": _while,
}
