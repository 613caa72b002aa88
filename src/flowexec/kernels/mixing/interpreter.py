"""Describes each tensor of a batched body in turn, by the rule for its op."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core import dims as d
from flowexec.core.arrays import QUIET
from flowexec.core.dims import Dim, Symbolic
from flowexec.core.errors import OpError
from flowexec.core.inference import Facts
from flowexec.core.kernel import ArrayKernel
from flowexec.core.registry import REGISTRY
from flowexec.core.shapes import Shape, unknown_shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.mixing import folding, lists  # noqa: F401  # They add rules.
from flowexec.kernels.mixing.axis_maps import RULES
from flowexec.kernels.mixing.counting import count, is_small
from flowexec.kernels.mixing.site import Site, facts_of, placed
from flowexec.kernels.mixing.users_ops import follow_users_op
from flowexec.kernels.mixing.values import (
    ACROSS_ROWS,
    BY_COUNT,
    Counted,
    Mixed,
    Mixes,
    Rows,
    Shared,
    Value,
    untraceable,
)

IDENTITIES = frozenset(
    {"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "Snapshot"}
    | {"StopGradient", "TestAsyncIdentity"}
)


class Refused(Exception):
    """The body cannot be batched, whatever its results are."""

    def __init__(self, verdict: Mixed) -> None:
        self.verdict = verdict


class AlwaysFails(Refused):
    """A node's shapes clash, so this path through the body gives no result, right or wrong."""


class NeverRuns(Exception):
    """The body needs an imported node that cannot run. The step's own error says more of that."""


@dataclasses.dataclass
class Interpreter:
    """One pass over a body, in which some tensors of unknown rank are taken to have `ranks`."""

    ranks: Mapping[Tensor, int]
    padded: Collection[Dim]
    visits: Iterator[int]
    # The rules for ops that need more than a `Site`, or that see inputs that are mixed.
    special: Mapping[str, Callable[[Interpreter, Node, list[Value]], Sequence[Value]]]

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        self.assumed: dict[Dim, Node] = {}
        # The cells of the variables that have been given a value that depends on the batch.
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
            try:
                outputs = self._visit(node, [values[x] for x in node.inputs])
            except Mixes as reason:
                outputs = [Mixed(node, str(reason))] * len(node.outputs)
            except OpError as error:
                raise AlwaysFails(Mixed(node, untraceable(f"it always fails: {error}"))) from None
            values.update(zip(node.outputs, map(self._named, outputs, node.outputs), strict=True))
        return [values[x] for x in graph.outputs]

    def _new_size(self) -> Symbolic:
        return d.named(f"#{next(self._numbers)}")

    def _named(self, value: Value, tensor: Tensor) -> Value:
        """Name each unknown size and small integer, so that arithmetic on shapes can cancel it."""
        if isinstance(value, Rows) and not value.shape:
            if (source := value.rank_of) is None:
                value = dataclasses.replace(value, rank_of=(source := tensor))
            if source in self.ranks:
                value = placed(value, unknown_shape(self.ranks[source]))
        if isinstance(value, Shared | Rows) and None in (value.shape.dims or ()):
            dims = [self._new_size() if size is None else size for size in value.shape]
            value = dataclasses.replace(value, shape=Shape(dims))
        if isinstance(value, Shared) and tensor.dtype.kind == "i" and is_small(value.shape):
            shape: Any = value.shape.dims
            known = np.empty(shape, object) if value.value is None else value.value
            if known.dtype.hasobject:
                elements = [self._new_size() if x is None else x for x in known.flat]
                return Shared(value.shape, np.array(elements, object).reshape(shape))
        return value

    def _visit(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node._def
        if op.obstacle is not None:
            raise NeverRuns
        if op.module is None and (special := self.special.get(node.op)):
            return special(self, node, inputs)
        if op.module is None and node.op in IDENTITIES:
            return inputs
        if mixed := next((x for x in inputs if isinstance(x, Mixed)), None):
            holds = node.op in ("All", "LogicalAnd") and all(map(_holds_by_row, inputs))
            return [dataclasses.replace(mixed, conjunction=holds)] * len(node.outputs)
        if op.module is not None:
            return follow_users_op(node, inputs)
        outputs = op.infer(node.name, facts_of(node, inputs), node._attrs).outputs
        site = Site(node, inputs, outputs, self._new_size, self.padded, self.assumed)
        if "TensorList" not in node.op:
            if all(isinstance(x, Shared) for x in inputs):
                return _shared(site)
            is_arithmetic = all(isinstance(x, Shared | Counted) for x in inputs)
            if is_arithmetic and all(is_small(x.shape) for x in outputs):
                return count(site)
        if node.op not in RULES:
            raise Mixes(ACROSS_ROWS if any(isinstance(x, Rows) for x in inputs) else BY_COUNT)
        return RULES[node.op](site)


def _holds_by_row(value: Value) -> bool:
    return not isinstance(value, Mixed) or value.conjunction


def _shared(site: Site) -> list[Value]:
    """Describe the outputs of a node that does not see the batch, and compute those that are small.

    Their values may be axes or conditions, which other rules need to know.
    """
    node, outputs = site.node, site.outputs
    arrays = [x.value for x in site.inputs if isinstance(x, Shared) and x.is_exact]
    is_wanted = all(is_small(x.shape) and x.value is None for x in outputs)
    if outputs and is_wanted and node._def.pure and len(arrays) == len(site.inputs):
        kernel = REGISTRY.builtin_kernel(node.op).implementation
        assert isinstance(kernel, ArrayKernel)
        with contextlib.suppress(Exception):  # The step that needs the node will say what is wrong.
            result = QUIET.copy().run(kernel.bind(np, node._attrs, outputs[0].shape), *arrays)
            results = result if kernel.gives_several else [result]
            outputs = [Facts.of(np.asarray(x)) for x in results]
    return [Shared(x.shape, x.value) for x in outputs]
