"""Finds the rows in the outputs of users' ops and ONNX models, whose insides are unknown."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from flowexec.core.types import dims as d
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.graph.node import Node
from flowexec.kernels.mixing.site import facts_of, placed
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    Mixed,
    Mixes,
    Rows,
    Shared,
    Value,
    is_counted,
    untraceable,
)


def follow_users_op(node: Node, inputs: list[Value]) -> Sequence[Value]:
    """Describe the outputs of a user's op or an ONNX model, which is trusted to keep rows apart."""
    try:
        outputs = node._def.infer(node.name, facts_of(node, inputs), node._attrs).outputs
        shapes = [output.shape for output in outputs]
    except Exception:  # A user's shape function need not expect named sizes.
        shapes = [x.shape and Shape(x.shape.as_list()) for x in node.outputs]
    if all(isinstance(x, Shared) for x in inputs):
        return list(map(Shared, shapes))
    given = [x for x in inputs if isinstance(x, Rows)] or [Rows(UNKNOWN, 0)]
    rows = min(given, key=lambda x: x.interchangeable)
    if any(x.axis for x in given):
        raise Mixes(untraceable("it is trusted to keep rows apart only along the first axis"))
    if not all(x.is_laid_out_like(rows) for x in given):
        raise Mixes(ACROSS_ROWS)
    rows = dataclasses.replace(rows, interchangeable=False, rank_of=None)
    known = {name for x in inputs for name in x.shape.names}
    return [_rows_of_output(node, rows, shape, known) for shape in shapes]


def _rows_of_output(node: Node, rows: Rows, shape: Shape, known: Collection[str]) -> Value:
    """Find the rows in an output: where its shape says, or else on the first axis."""
    axes = [axis for axis, size in enumerate(shape.dims or ()) if is_counted(size)]
    if not shape:
        return dataclasses.replace(rows, shape=UNKNOWN)
    if not axes and shape.rank:
        size = shape[0]
        if size is None or (isinstance(size, Symbolic) and size.names.isdisjoint(known)):
            return placed(rows, shape)
    if len(axes) == 1 and (factor := d.quotient(shape[axes[0]], rows.length)) is not None:
        inner = d.multiply(rows.inner, factor)
        return placed(dataclasses.replace(rows, axis=axes[0], inner=inner), shape)
    return Mixed(node, untraceable("the shape of its output does not say where the rows are"))
