"""Batched: a subgraph that runs once on the rows of several steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from flowexec.core import dims as d
from flowexec.core.batch_axes import Declared, check_batchable, polynomials_among
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.facts import Facts
from flowexec.core.patterns import ShapePattern
from flowexec.core.policies import Batch
from flowexec.core.shapes import Shape
from flowexec.graph.building import all_or_nothing
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.control import holding
from flowexec.kernels.control.holding import Results
from flowexec.kernels.control.rows import OfSeveral, RowsKernel, build_body, define_op

if TYPE_CHECKING:
    from flowexec.kernels.mixing.values import Mixed

# The verdict on each body, since every plan that has its node makes a kernel of its own.
_RUNS_ALONE: weakref.WeakKeyDictionary[Subgraph, bool] = weakref.WeakKeyDictionary()


class Batched(RowsKernel):
    """It only describes the node. The session's scheduler joins the calls, and runs the body.

    Only a saved graph can hold a body that would mix rows. It `runs_alone`, once for each call.
    """

    repeats = False
    is_shared = True

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        self.batch, self.inputs, self.outputs = _declarations(attrs)
        if (body := attrs["body"]) not in _RUNS_ALONE:
            _RUNS_ALONE[body] = _mixing(body, len(attrs["Trows"]), attrs) is not None
        self.runs_alone = _RUNS_ALONE[body]


def _mixing(body: Subgraph, joined: int, settings: Mapping[str, Any]) -> Mixed | None:
    """Return the node of a finished body that would mix rows, unless that is allowed."""
    from flowexec.kernels.mixing.analysis import find_mixing  # Few programs need all its rules.

    return None if settings["allow_mixing"] else find_mixing(body, joined, settings["pad_names"])


def _declarations(attrs: Mapping[str, Any]) -> tuple[Batch, list[Declared], list[Declared]]:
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
    return holding.add_holder("Batched", [joined, [*whole, *captured]], attrs, name)


def with_any_rows(tensor: Tensor, prefix: str) -> Facts:
    """The parameter for a joined input, in a body whose names start with `prefix`."""
    shape, rows = tensor.shape, d.named(f"{prefix}rows")
    return Facts(tensor.dtype, Shape([rows, *shape[1:]]) if shape.rank else shape)


@overload
def batched(
    fn: Callable[[Tensor], Results],
    inputs: TensorLike,
    max_size: int = ...,
    max_wait: float = ...,
    *,
    pad: Mapping[str, Any] | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
) -> Results: ...


@overload
def batched(
    fn: OfSeveral[Results],
    inputs: Sequence[TensorLike],
    max_size: int = ...,
    max_wait: float = ...,
    *,
    pad: Mapping[str, Any] | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
) -> Results: ...


def batched(
    fn: Callable[..., Any],
    inputs: Any,
    max_size: int = Batch.max_size,
    max_wait: float = Batch.max_wait,
    *,
    pad: Mapping[str, Any] | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
) -> Any:
    """What `fn(*inputs)` builds, run once for the rows of several concurrent steps.

    `fn` is called once, now. It returns tensors with a row for each one given, alone or in lists,
    tuples and dicts. It is refused if a row could depend on the other rows, their order or their
    number, unless `allow_mixing` is set. See `fx.Batch` for the other arguments.
    """
    with all_or_nothing("Batched", name, inputs):
        holding.require_callable(fn=fn)
        fillers = Batch(max_size, max_wait, pad).pad or {}
        joined = holding.arguments(inputs, isinstance(inputs, list | tuple), "inputs")
        (body,) = holding.new_subgraphs("Batched", name, "body")
        with body.building():
            parameters = [body.parameter(with_any_rows(x, body.prefix)) for x in joined]
            results = build_body(body, fn, parameters)
        settings = {
            "max_size": max_size,
            "max_wait": max_wait,
            "pad_names": list(fillers),
            "pad_values": list(map(np.asarray, fillers.values())),
            "allow_mixing": allow_mixing,
        }
        return results(_add_unless_mixing(joined, body, settings, name))


def _add_unless_mixing(
    joined: Sequence[Tensor], body: Subgraph, settings: Mapping[str, Any], name: str | None
) -> Node:
    try:
        node = add_batched(joined, [], body, settings, name)
    except InvalidArgumentError as error:
        # A result of the wrong shape is best told of the node that made it so.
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
