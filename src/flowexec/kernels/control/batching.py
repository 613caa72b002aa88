"""Define Batched, whose subgraph runs once on the joined rows of several steps."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.batch_axes import Declared, check_batchable, polynomials_among
from flowexec.core.ops.patterns import ShapePattern
from flowexec.core.ops.policies import Batch
from flowexec.core.types import dims as d
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.control.guarding import POLICIES, Guarded, policies_in
from flowexec.kernels.control.rows import RowsKernel, define_op

if TYPE_CHECKING:
    from flowexec.kernels.mixing.values import Mixed

# This caches whether each body mixes rows, since every plan that has its node makes a new kernel.
_RUNS_ALONE: weakref.WeakKeyDictionary[Subgraph, bool] = weakref.WeakKeyDictionary()


class Batched(Guarded):
    """The description of a Batched node, from which the scheduler joins calls and runs the body.

    If the body would mix rows, `runs_alone` is set and each call runs by itself. Only a saved graph
    can hold such a body, since the builder refuses it.
    """

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        self.batch, self.inputs, self.outputs = _declarations(attrs)
        self.policies = policies_in(attrs, self.batch)
        self.own_inputs = len(attrs["Trows"])
        if (body := attrs["body"]) not in _RUNS_ALONE:
            _RUNS_ALONE[body] = _mixing(body, len(attrs["Trows"]), attrs) is not None
        self.runs_alone = _RUNS_ALONE[body]

    passed_on = staticmethod(RowsKernel.passed_on)


def _mixing(body: Subgraph, joined: int, settings: Mapping[str, Any]) -> Mixed | None:
    """Return the node of a finished body that would mix rows, unless that is allowed."""
    from flowexec.kernels.mixing.analysis import find_mixing  # Few programs need the analysis.

    return None if settings["allow_mixing"] else find_mixing(body, joined, settings["pad_names"])


def _declarations(attrs: Mapping[str, Any]) -> tuple[Batch, list[Declared], list[Declared]]:
    """Return the node's `Batch`, and the dtypes and shapes of its joined inputs and its results."""

    def declared(role: str, tensors: Sequence[Tensor]) -> list[Declared]:
        return [
            Declared(f"{role} {i}", x.dtype, ShapePattern(tuple(x.shape)) if x.shape else None)
            for i, x in enumerate(tensors)
        ]

    body, names, fillers = attrs["body"], attrs["pad_names"], attrs["pad_values"]
    if len(names) != len(fillers) or any(filler.ndim for filler in fillers):
        raise InvalidArgumentError("pad_values must hold one scalar for each of pad_names")
    pad = {name: filler.item() for name, filler in zip(names, fillers, strict=True)}
    return (
        Batch(attrs["max_size"], attrs["max_wait"], pad),
        declared("input", body.inputs[: len(attrs["Trows"])]),
        declared("result", body.outputs),
    )


define_op(
    "Batched",
    Batched,
    "max_size: int >= 1",
    "max_wait: float",
    "pad_names: list(string) = []",
    "pad_values: list(tensor) = []",
    "allow_mixing: bool = false",
    POLICIES,
    one_at_a_time=False,
)


def add_batched(
    joined: Sequence[Tensor],
    whole: Sequence[Tensor],
    body: Subgraph,
    settings: Mapping[str, Any],
    name: str | None,
) -> Node:
    """Finish a body that takes `joined` and then `whole`, and add its node."""
    body.finish(captured := all_captures(body))
    attrs = {**settings, "body": body, "Tout": [x.dtype for x in body.outputs]}
    batch, inputs, outputs = _declarations({**attrs, "Trows": joined})
    rows = [x.shape[0] for x in joined if x.shape.rank and isinstance(x.shape[0], d.Symbolic)]
    check_batchable(batch, inputs, outputs, row_aliases=rows)
    changing = Shape(rows).names | set(batch.pad or ())
    for tensor in [*whole, *captured]:
        if names := sorted(polynomials_among(tensor.shape.dims or ()).names & changing):
            raise InvalidArgumentError(
                f"the function uses {tensor.name!r}, whose size {names[0]!r} changes when calls"
                " are joined; make it one of the inputs"
            )
    return subgraph_ops.add_subgraph_node("Batched", [joined, [*whole, *captured]], attrs, name)


def with_any_rows(tensor: Tensor, prefix: str) -> Facts:
    """Return the facts of the parameter for a joined input, which has any number of rows.

    `prefix` starts the names in the body, and so the name of that number.
    """
    shape, rows = tensor.shape, d.named(f"{prefix}rows")
    return Facts(tensor.dtype, Shape([rows, *shape[1:]]) if shape.rank else shape)


def add_unless_mixing(
    joined: Sequence[Tensor], body: Subgraph, settings: Mapping[str, Any], name: str | None
) -> Node:
    """Add the node of a body that a user has just built, unless that would mix rows."""
    try:
        node = add_batched(joined, [], body, settings, name)
    except InvalidArgumentError as error:
        # If a result has the wrong shape, the error is clearest at the node that caused it.
        has_rows = any(x.shape.rank != 0 for x in joined)
        if has_rows and error.node_name is None and (mixed := _mixing(body, len(joined), settings)):
            reason = f"this node cannot be in fx.batched: {mixed.reason}; {error}"
            raise node_error(mixed.node, InvalidArgumentError(reason), "build") from None
        raise
    refuse_mixing(node)
    return node


def refuse_mixing(node: Node) -> None:
    """Raise if the body of a Batched node would mix rows, unless that is allowed."""
    body = node._attrs["body"]
    if mixed := _mixing(body, len(node._attrs["Trows"]), node._attrs):
        reason = (
            f"this node cannot be in fx.batched: {mixed.reason}. Move it out of the function, or"
            " pass allow_mixing=True if a request's result may depend on those that share its batch"
        )
        raise node_error(mixed.node, InvalidArgumentError(reason), "build")
    _RUNS_ALONE[body] = False
