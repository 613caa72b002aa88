"""Compute the trip count of a loop whose condition only compares counters with limits.

Loops from TensorFlow are exported in that form. Once the count is known, so is the length of each
tensor that the loop collects.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from flowexec.formats.onnx.rules.operands import Size, cast, constant_list, larger
from flowexec.graph.building import add_node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.selecting import where

_MOST_TERMS = 8


def trip_count(
    body: Subgraph,
    starts: Mapping[Tensor, Size],
    first: Tensor | None,
    keep_going: Tensor | None,
    most: Size | None,
) -> Size | None:
    """Return the number of iterations, or None if it is not known before the loop starts.

    `starts` has the first value of each of the body's parameters. `first` says whether to run the
    first iteration, and `keep_going`, a tensor of the body, whether to run another. `most` is the
    node's own limit.
    """
    terms = [] if keep_going is None else _terms(keep_going)
    if terms is None:
        return None
    counts = [] if most is None else [most]
    for term in terms:
        if (count := _iterations_until_false(term, body, starts)) is None:
            return None
        counts.append(count)
    if not counts:
        return None
    least = functools.reduce(functools.partial(add_node, "Minimum"), counts)
    if first is None or constant_list(first) == [True]:
        return least
    return where(first, cast(least, "int64"), 0)


def _terms(condition: Tensor) -> list[Tensor] | None:
    """Split `condition` into the tests that it joins with And, or return None if there are too
    many.
    """
    terms, pending = [], [condition]
    for _ in range(_MOST_TERMS):
        term = _source(pending.pop())
        if term.node.op == "LogicalAnd":
            pending += term.node.inputs
        elif constant_list(term) != [True]:
            terms.append(term)
        if not pending:
            return terms
    return None


def _iterations_until_false(
    term: Tensor, body: Subgraph, starts: Mapping[Tensor, Size]
) -> Size | None:
    """Return how many iterations `counter + offset < limit` allows, or None for any other test.

    The counter must gain 1 in each iteration, and the limit must not change.
    """
    if term.node.op != "Less":
        return None
    nexts = dict(zip(body.inputs, map(_source, body.outputs), strict=False))
    counter, offset = _plus_constant(term.node.inputs[0])
    limit = _source(term.node.inputs[1])
    if counter not in starts or _plus_constant(nexts[counter]) != (counter, 1):
        return None
    fixed = {inner: outer for outer, inner in body.captures.items()}
    fixed |= {x: start for x, start in starts.items() if nexts[x] is x}
    end: Size = _whole_number(limit)
    if end is None and constant_list(limit) is None and _is_integer(limit):
        end = fixed.get(limit)
    if end is None or not _is_integer(counter):
        return None
    # The test comes after an iteration, so there is at least one.
    return larger(cast(end, "int64") - cast(starts[counter], "int64") - (offset - 1), 1)


def _whole_number(x: Tensor) -> int | None:
    """Return the value of a scalar constant that is an integer or a whole float32, or else None."""
    if x.shape.rank != 0 or not (values := constant_list(x)):
        return None
    is_exact = x.dtype == "float32" and abs(values[0]) <= 2**24 and values[0] % 1 == 0
    return int(values[0]) if is_exact or _is_integer(x) else None


def _is_integer(x: Tensor) -> bool:
    """Return whether `x` is an integer scalar that is safe to compute with.

    A constant near the largest int64 stands for no limit, and would overflow.
    """
    is_huge = any(abs(item) >= 2**62 for item in constant_list(x) or ())
    return x.dtype in ("int32", "int64") and x.shape.rank == 0 and not is_huge


def _source(x: Tensor) -> Tensor:
    """Return `x` without its copies and widening casts. Exporters cast counters to floats to
    compare them.
    """
    while x.node.op == "Identity" or (
        x.node.op == "Cast" and _is_integer(x.node.inputs[0]) and x.dtype.itemsize >= 4
    ):
        x = x.node.inputs[0]
    return x


def _plus_constant(x: Tensor) -> tuple[Tensor, int]:
    """Split `x` into a tensor and the constant that is added to it, which may be 0."""
    x = _source(x)
    if x.node.op == "AddV2" and _is_integer(x) and (step := constant_list(x.node.inputs[1])):
        return _source(x.node.inputs[0]), step[0]
    return x, 0
