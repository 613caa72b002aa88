"""Reach the policies of a session's nodes from outside a step, to invalidate or share them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError, NotFoundError, OpError, suggestion
from flowexec.core.ops.policies import Policies
from flowexec.core.types.arrays import convert
from flowexec.core.types.shapes import Shape
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import all_nodes
from flowexec.graph.user_ops import OpBuilder
from flowexec.kernels.control.guarding import policies_in
from flowexec.scheduler.policies.cache_entries import contents_of
from flowexec.session.setup import Setup


def with_policies(setup: Setup, nodes: Iterable[Node]) -> Iterator[tuple[Node, Policies]]:
    """Yield each of `nodes` that has policies, together with those policies."""
    for node in nodes:
        if node.op in ("Batched", "fx.Guarded"):
            yield node, policies_in(node._attrs)
        elif node._def.module is not None and node._def.obstacle is None:
            try:
                kernel = setup.overrides.kernel_for(node) or setup.placer.kernel_for(node)
            except OpError:
                continue  # A step that needs the node will report the error.
            if kernel.policies is not None:
                yield node, kernel.policies


def invalidate(setup: Setup, graph: Graph, target: object, values: Sequence[Any]) -> None:
    """Have the cache of an op or a named node forget its results for `values`, or all of them."""
    if isinstance(target, OpBuilder):
        op = target._definition()
        nodes, label = [x for x in all_nodes(graph) if x._def is op], f"op {op.name}"
    elif isinstance(target, str):
        nodes, label = [x for x in all_nodes(graph) if x.name == target], f"node {target!r}"
    else:
        raise InvalidArgumentError(
            f"invalidate takes an op or the name of a node, not {reprlib.repr(target)}"
        )
    cached = [(x, policies) for x, policies in with_policies(setup, nodes) if policies.cache]
    if not cached:
        names = [x.name for x, policies in with_policies(setup, all_nodes(graph)) if policies.cache]
        hint = suggestion(str(target), names) or f"; the nodes with a cache are {names}"
        raise NotFoundError(f"the graph has no {label} with a cache{hint}")
    # The nodes of a generic op may differ in dtype, and the values need to suit only some of them.
    errors = []
    for node, policies in cached:
        try:
            contents = _contents(node, policies, values) if values else None
        except InvalidArgumentError as error:
            errors.append(node_error(node, error, "feed"))
        else:
            setup.binder.policies.cache(node, policies).invalidate(contents)
    if len(errors) == len(cached):
        raise errors[0]


def _contents(node: Node, policies: Policies, values: Sequence[Any]) -> set[Any]:
    """Return the keys that a call of the node with these inputs would have."""
    captured = len(node._attrs["Tcaptured"]) if node._def.function_attrs else 0
    if len(tensors := node.inputs[: len(node.inputs) - captured]) != len(values):
        raise InvalidArgumentError(
            f"invalidate takes a value for each of its {len(tensors)} inputs, or none, but got"
            f" {len(values)}"
        )
    arrays = [
        convert(value, x.dtype, x.shape.dims) for value, x in zip(values, tensors, strict=True)
    ]
    assert policies.cache is not None
    for array, tensor in zip(arrays, tensors, strict=True):
        # A value of another shape would match no entry, and leave the stale one in its place.
        shape = tensor.shape
        has_rows = policies.cache.by_row and shape.rank
        (Shape([None, *shape[1:]]) if has_rows else shape).merge(array.shape)
    if not policies.cache.by_row:
        return set(contents_of(arrays, None) or ())
    if len(counts := {len(array) for array in arrays if array.ndim}) != 1:
        raise InvalidArgumentError("a cache by row takes inputs that have one number of rows")
    return set(contents_of(arrays, counts.pop()) or ())
