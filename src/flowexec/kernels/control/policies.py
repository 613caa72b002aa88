"""Define the builders `fx.guarded` and `fx.batched`, which put policies on a function's nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.ops.policies import Batch, Cache, ErrorTypes, Limit, parse_policies
from flowexec.core.types import dims as d
from flowexec.core.types.shapes import Shape
from flowexec.core.types.structure import flatten
from flowexec.graph.building import all_or_nothing
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, subgraphs
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.identity import ensure_shape
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.control.batching import add_unless_mixing, with_any_rows
from flowexec.kernels.control.guarding import StructuredFallback, add_guarded
from flowexec.kernels.control.rows import OfSeveral, build_body
from flowexec.kernels.control.subgraph_ops import Results
from flowexec.kernels.state.sampling import RANDOM_OPS
from flowexec.kernels.state.variables import OPS as VARIABLE_OPS

# A cache by row needs a body that takes any number of rows, so it uses a batch that never waits.
_ANY_ROWS = Batch(max_size=2**31 - 1, max_wait=0)


class PolicyKeywords(TypedDict, total=False):
    """The policies other than `batch`. `fx.op` says what they do."""

    limit: int | Limit | None
    timeout: float | None
    retries: int | None
    retry_on: ErrorTypes | None
    budget: float | None
    reserve: float | None
    fallback: Callable[..., Any] | None
    fallback_on: ErrorTypes | None
    cache: int | Cache | None


@overload
def guarded(
    fn: Callable[[Tensor], Results],
    inputs: TensorLike,
    *,
    batch: Batch | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
    **policies: Unpack[PolicyKeywords],
) -> Results: ...


@overload
def guarded(
    fn: OfSeveral[Results] | Callable[[], Results],
    inputs: Sequence[TensorLike],
    *,
    batch: Batch | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
    **policies: Unpack[PolicyKeywords],
) -> Results: ...


def guarded(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    batch: Batch | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
    **policies: Unpack[PolicyKeywords],
) -> Any:
    """Build `fn(*inputs)` as one node that has the policies of `fx.op`, and return its results.

    `fn` is called once, now. It returns tensors, alone or in lists, tuples and dicts. A `fallback`
    takes an array for each of `inputs`, and returns values in the structure of those results. With
    `batch`, or a cache by row, `fn` must keep its rows apart as in `fx.batched`.
    """
    is_by_row = isinstance(cache := policies.get("cache"), Cache) and cache.by_row
    batch = _ANY_ROWS if batch is None and is_by_row else batch
    with all_or_nothing("fx.Guarded" if batch is None else "Batched", name, inputs):
        return _build(fn, inputs, batch, allow_mixing, name, policies)


@overload
def batched(
    fn: Callable[[Tensor], Results],
    inputs: TensorLike,
    max_size: int = ...,
    max_wait: float = ...,
    *,
    pad: Mapping[Any, Any] | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
    **policies: Unpack[PolicyKeywords],
) -> Results: ...


@overload
def batched(
    fn: OfSeveral[Results],
    inputs: Sequence[TensorLike],
    max_size: int = ...,
    max_wait: float = ...,
    *,
    pad: Mapping[Any, Any] | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
    **policies: Unpack[PolicyKeywords],
) -> Results: ...


def batched(
    fn: Callable[..., Any],
    inputs: Any,
    max_size: int = Batch.max_size,
    max_wait: float = Batch.max_wait,
    *,
    pad: Mapping[Any, Any] | None = None,
    allow_mixing: bool = False,
    name: str | None = None,
    **policies: Unpack[PolicyKeywords],
) -> Any:
    """Build `fn(*inputs)` as one node that runs once for the rows of several concurrent steps.

    `fn` is called once, now. It returns tensors that have a row for each row of the inputs, alone
    or in lists, tuples and dicts. It is refused if a row could depend on the other rows, their
    order or their number, unless `allow_mixing` is set. See `fx.Batch` and `fx.guarded` for the
    other arguments.
    """
    with all_or_nothing("Batched", name, inputs):
        return _build(fn, inputs, Batch(max_size, max_wait, pad), allow_mixing, name, policies)


def _build(
    fn: Callable[..., Any],
    inputs: Any,
    batch: Batch | None,
    allow_mixing: bool,
    name: str | None,
    keywords: Mapping[str, Any],
) -> Any:
    subgraph_ops.require_callable(fn=fn)
    given = _checked_policies(keywords, batch)
    own = subgraph_ops.arguments(inputs, isinstance(inputs, list | tuple), "inputs")
    (body,) = subgraph_ops.new_subgraphs("Guarded" if batch is None else "Batched", name, "body")
    fillers = dict(batch.pad or {}) if batch else {}
    # Only named sizes can be padded, so an expression such as `seq+2` gets a name inside the node.
    expressions = [size for size in fillers if not isinstance(size, str)]
    names = {size: d.named(f"{body.prefix}padded{i}") for i, size in enumerate(expressions)}
    own = [_with_sizes(x, names) for x in own]

    def call(*parameters: Tensor) -> Any:
        results = subgraph_ops.call("fn", fn, *parameters)
        if "fallback" in given:
            given["fallback"] = StructuredFallback(given["fallback"], len(own), results)
        return results

    with body.building():
        facts = [x._facts if batch is None else with_any_rows(x, body.prefix) for x in own]
        results = build_body(body, call, list(map(body.parameter, facts)))
    if not isinstance(given.get("cache"), dict | None):
        _check_purity(body)
    if batch is None:
        return results(add_guarded(own, [], body, given or None, name))
    settings = {
        "max_size": batch.max_size,
        "max_wait": batch.max_wait,
        "pad_names": [str(names.get(size, size)) for size in fillers],
        "pad_values": list(map(np.asarray, fillers.values())),
        "allow_mixing": allow_mixing,
        "policies": given or None,
    }
    leaves: list[Any] = []
    rebuild = flatten(results(add_unless_mixing(own, body, settings, name)), leaves)
    sizes = {new: old for old, new in names.items()}
    return rebuild(_with_sizes(x, sizes) if isinstance(x, Tensor) else x for x in leaves)


def _checked_policies(keywords: Mapping[str, Any], batch: Batch | None) -> dict[str, Any]:
    """Return the policies that were given, in the form that a node keeps."""
    known = list(PolicyKeywords.__annotations__)
    if unknown := [key for key in keywords if key not in known]:
        hint = suggestion(unknown[0], known) or f"; the policies are {known}"
        raise InvalidArgumentError(f"there is no policy {unknown[0]!r}{hint}")
    parsed = parse_policies(**keywords, batch=batch)
    given = {key: value for key, value in keywords.items() if value is not None}
    given |= {key: getattr(parsed, key) for key in ("retry_on", "fallback_on") if key in given}
    if isinstance(cache := given.get("cache"), Cache):
        given["cache"] = dataclasses.asdict(cache)
    return given


def _with_sizes(x: Tensor, new: Mapping[Any, d.Dim]) -> Tensor:
    """Return `x` with each size that is a key of `new` replaced by its equal in `new`."""
    dims = x.shape.dims or ()
    if not any(size in new for size in dims):
        return x
    return ensure_shape(x, Shape([new.get(size, size) for size in dims]))


def _check_purity(body: Subgraph) -> None:
    """Refuse a body that has effects, random ops or variables, since a cache would skip them."""
    for node in _needed_nodes(body):
        if node._def.has_effects or node.op in RANDOM_OPS or node.op in VARIABLE_OPS:
            raise InvalidArgumentError(
                f"a cache skips calls, but node {node.name!r} is not pure; if results may be reused"
                " for a while, say for how long with cache=fx.Cache(size, ttl=seconds)"
            )


def _needed_nodes(body: Subgraph) -> Iterator[Node]:
    for node in body.needed_nodes():
        yield node
        for inner in subgraphs(node):
            yield from _needed_nodes(inner)
