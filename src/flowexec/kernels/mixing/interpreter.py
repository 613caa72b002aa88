"""Describe each tensor of a batched body in turn, by the rule for its op."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import OpError
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim, Symbolic
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import UNKNOWN, Shape, unknown_shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.evaluating import evaluate
from flowexec.kernels.mixing import folding, lists, ragged  # noqa: F401  # They add rules.
from flowexec.kernels.mixing.axis_maps import RULES
from flowexec.kernels.mixing.own_rows import follow_numbers
from flowexec.kernels.mixing.site import Site, facts_of, placed
from flowexec.kernels.mixing.sizes import check_padding, count, is_small
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_COUNT,
    PADDED_NAME,
    Counted,
    Mixed,
    Mixes,
    Numbered,
    Ragged,
    Rows,
    Shared,
    Value,
    any_number,
    has_padded_elements,
    is_counted,
    is_padded,
    untraceable,
)

IDENTITIES = frozenset(
    {"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "Snapshot"}
    | {"StopGradient", "TestAsyncIdentity"}
)
# Each pair is a reduction over the rows and an op after it that together amount to an `All`:
# `max(x) < bound` holds for a batch only if it holds for each row.
_ALL_IN_OTHER_WORDS = frozenset(
    {("Any", "LogicalNot"), ("Max", "Less"), ("Max", "LessEqual")}
    | {("Min", "Greater"), ("Min", "GreaterEqual")}
    | {
        ("fx.AMax", "Less"),
        ("fx.AMax", "LessEqual"),
        ("fx.AMin", "Greater"),
        ("fx.AMin", "GreaterEqual"),
    }
)


class Refused(Exception):
    """The body cannot be batched, whatever its results are."""

    def __init__(self, verdict: Mixed) -> None:
        self.verdict = verdict


class AlwaysFails(Refused):
    """A node's shapes clash, so this path through the body gives no result, right or wrong."""


class NeverRuns(Exception):
    """The body needs an imported node that cannot run. The step's own error will explain it."""


@dataclasses.dataclass
class Interpreter:
    """One pass over a body, in which some tensors of unknown rank are taken to have `ranks`."""

    ranks: Mapping[Tensor, int]
    padded: Mapping[str, Dim]  # This maps each padded name to the size that stands for it.
    visits: Iterator[int]
    # These are the rules for ops that need more than a `Site`, or that must see mixed inputs.
    special: Mapping[str, Callable[[Interpreter, Node, list[Value]], Sequence[Value]]]

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        self.assumed: dict[Dim, Node] = {}
        # The keys are the cells of the variables that were given a value that depends on the batch.
        self.written: dict[Value, Mixed] = {}
        self.is_within_a_row = False

    def run(self, graph: Subgraph, inputs: Sequence[Value]) -> list[Value]:
        """Describe the outputs of the body, or of a subgraph within it, given its inputs."""
        values = dict(zip(graph.inputs, map(self._named, inputs, graph.inputs), strict=True))
        for node in graph.needed_nodes():
            if node.op == "Placeholder":
                continue
            if next(self.visits, None) is None:
                why = "there are too many nested loops or unknown ranks; give tensors shapes"
                raise Refused(Mixed(node, untraceable(why)))
            given = [values[x] for x in node.inputs]
            try:
                is_numbered = any(isinstance(x, Numbered) for x in given)
                followed = follow_numbers(node, values, self._site) if is_numbered else None
                outputs = followed or self._visit(node, list(map(_without_numbers, given)))
            except Mixes as reason:
                outputs = [Mixed(node, str(reason))] * len(node.outputs)
            except OpError as error:
                raise AlwaysFails(Mixed(node, untraceable(f"it always fails: {error}"))) from None
            # A size that inference has lost may have come from a padded one.
            dims = (size for x in given for size in x.shape.dims or ())
            prefix = PADDED_NAME if self.padded and any(map(is_padded, dims)) else ""
            for tensor, output in zip(node.outputs, outputs, strict=True):
                values[tensor] = self._named(output, tensor, prefix)
        return [_without_numbers(values[x]) for x in graph.outputs]

    def _new_size(self, prefix: str = "") -> Symbolic:
        return d.named(f"{prefix}#{next(self._numbers)}")

    def _named(self, value: Value, tensor: Tensor, prefix: str = "") -> Value:
        """Name each unknown size and small integer, so that arithmetic on shapes can cancel it."""
        if isinstance(value, Numbered):
            rows: Any = self._named(value.rows, tensor, prefix)
            return dataclasses.replace(value, rows=rows)
        if isinstance(value, Rows) and not value.shape:
            if (source := value.rank_of) is None:
                value = dataclasses.replace(value, rank_of=(source := tensor))
            if source in self.ranks:
                value = placed(value, unknown_shape(self.ranks[source]))
        if isinstance(value, Shared | Rows) and None in (value.shape.dims or ()):
            dims = [self._new_size(prefix) if size is None else size for size in value.shape]
            value = dataclasses.replace(value, shape=Shape(dims))
        if isinstance(value, Shared) and tensor.dtype.kind == "i" and is_small(value.shape):
            shape: Any = value.shape.dims
            known = np.empty(shape, object) if value.value is None else value.value
            if known.dtype.hasobject:
                elements = [
                    any_number(str(self._new_size())) if x is None else x for x in known.flat
                ]
                return Shared(value.shape, np.array(elements, object).reshape(shape))
        return value

    def _visit(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        """Describe the outputs of `node` by the rule that suits its op and its inputs."""
        op = node._def
        if op.obstacle is not None:
            raise NeverRuns
        if any(isinstance(x, Ragged) for x in inputs):
            return self._visit_ragged(node, inputs)
        if op.module is None and (special := self.special.get(node.op)):
            return special(self, node, inputs)
        if op.module is None and node.op in IDENTITIES:
            return inputs
        if mixed := next((x for x in inputs if isinstance(x, Mixed)), None):
            return _from_mixed(node, inputs, mixed)
        if op.module is not None:
            return follow_users_op(node, inputs)
        site = self._site(node, inputs)
        if self.padded:
            check_padding(site)
        if "TensorList" not in node.op and all(isinstance(x, Shared | Counted) for x in inputs):
            reads_sizes = any(isinstance(x, Counted) or has_padded_elements(x) for x in inputs)
            if reads_sizes and all(is_small(x.shape) for x in site.outputs):
                return count(site)
            if all(isinstance(x, Shared) for x in inputs):
                return _shared(site)
        if node.op not in RULES:
            raise Mixes(ACROSS_ROWS if any(isinstance(x, Rows) for x in inputs) else BY_COUNT)
        return RULES[node.op](site)

    def _visit_ragged(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node._def.module is None and node.op in IDENTITIES:
            return inputs
        is_known = node._def.module is None and node.op in ragged.PART_RULES
        is_mixed = any(isinstance(x, Mixed) for x in inputs)
        if is_known and not is_mixed and ragged.reads_layout(inputs):
            return ragged.PART_RULES[node.op](self._site(node, inputs))
        return ragged.follow_values(node, inputs, self._visit)

    def _site(self, node: Node, inputs: list[Value]) -> Site:
        outputs = node._def.infer(node.name, facts_of(node, inputs), node._attrs).outputs
        return Site(node, inputs, outputs, self._new_size, self.assumed)


def _without_numbers(value: Value) -> Value:
    """Return the `Mixed` that a `Numbered` value counts as outside indexing, or else `value`."""
    return value.verdict if isinstance(value, Numbered) else value


def _from_mixed(node: Node, inputs: list[Value], mixed: Mixed) -> list[Value]:
    """Describe the outputs of a node that has `mixed` among its inputs."""
    for tensor, value in zip(node.inputs, inputs, strict=True):
        # An effect could store the mixed rows. A scalar, such as a total to log, is no one's row.
        if node._def.has_effects and isinstance(value, Mixed) and tensor.shape.rank != 0:
            raise Refused(value)
    reductions = [x.reduction if isinstance(x, Mixed) else "All" for x in inputs]
    if node.op in ("All", "LogicalAnd"):
        holds_by_row = set(reductions) == {"All"}
    else:
        is_bound = all(isinstance(x, Shared) for x in inputs[1:])
        holds_by_row = is_bound and (reductions[0], node.op) in _ALL_IN_OTHER_WORDS
    output = dataclasses.replace(mixed, reduction="All" if holds_by_row else None)
    return [output] * len(node.outputs)


def _shared(site: Site) -> list[Value]:
    """Describe the outputs of a node that does not see the batch, and compute those that are small.

    Their values may be axes or conditions, which other rules need to know.
    """
    node, outputs = site.node, site.outputs
    arrays: list[Any] = [x.value for x in site.inputs if isinstance(x, Shared) and x.is_exact]
    is_wanted = all(is_small(x.shape) and x.value is None for x in outputs)
    if outputs and is_wanted and node._def.pure and len(arrays) == len(site.inputs):
        results = evaluate(node.op, node._attrs, arrays)
        outputs = outputs if results is None else list(map(Facts.of, results))
    return [Shared(x.shape, x.value) for x in outputs]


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
