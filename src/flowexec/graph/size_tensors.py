"""A size such as `x.shape[0]` as an operand: the nodes that compute it in each step."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from flowexec.core.dims import Symbolic, named
from flowexec.core.dims.polynomials import Compound, Floor, Known, terms_of
from flowexec.core.dtypes import DType
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.registry import REGISTRY
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph


def size_tensor(graph: Graph, size: Symbolic, dtype: DType, operands: Iterable[Any]) -> Tensor:
    """Return a scalar that holds `size`, read from the shapes of tensors that have it.

    It prefers `operands` and the tensors that they are computed from, which the step needs anyway.
    """
    if dtype.kind in "bO" or (dtype.kind in "iu" and dtype.itemsize < 4):
        raise InvalidArgumentError(f"{dtype} may not hold the size {size}; cast to a wider dtype")
    result = _Reader(graph, operands).read(size)
    return result if result.dtype == dtype else _add(graph, "Cast", result, DstT=dtype)


class _Reader:
    def __init__(self, graph: Graph, operands: Iterable[Any]) -> None:
        self._graph = graph
        self._nearby = [x for x in operands if isinstance(x, Tensor)]

    def read(self, size: Symbolic) -> Tensor:
        if (found := self._find(size, self._nearby)) is not None:
            return found
        if size.name is None and all(self._source(named(x), self._all()) for x in size.names):
            return self._compute(size)  # type: ignore[no-any-return]
        if (found := self._find(size, self._all())) is None:
            raise InvalidArgumentError(f"no tensor of this graph has the size {size}")
        return found

    def _all(self) -> Iterator[Tensor]:
        """Yield the tensors in reach, the nearest first."""
        pending, seen = deque(self._nearby), set(self._nearby)
        while pending:
            yield (tensor := pending.popleft())
            pending += [x for x in dict.fromkeys(tensor.node.inputs) if x not in seen]
            seen.update(tensor.node.inputs)
        graph: Graph | None = self._graph
        while graph is not None:
            yield from itertools.chain.from_iterable(node.outputs for node in graph._nodes)
            graph = graph._outer

    def _source(self, size: Symbolic, tensors: Iterable[Tensor]) -> tuple[Tensor, int] | None:
        for tensor in tensors:
            if size in (dims := tensor.shape.dims or ()):
                return tensor, dims.index(size)
        return None

    def _find(self, size: Symbolic, tensors: Iterable[Tensor]) -> Tensor | None:
        if (source := self._source(size, tensors)) is None:
            return None
        return _add(self._graph, "Shape", source[0], out_type="int64")[source[1]]

    def _compute(self, size: Known) -> Any:
        """Return an int or a tensor, by the arithmetic of the expression."""
        terms = []
        for atoms, factor in terms_of(size):
            factors = [*map(self._atom, atoms), *[factor] * (factor != 1 or not atoms)]
            terms.append(functools.reduce(lambda a, b: a * b, factors))
        return functools.reduce(lambda a, b: a + b, terms)

    def _atom(self, atom: str) -> Any:
        if not isinstance(atom, Compound):
            return self.read(named(atom))
        first, *rest = map(self._compute, atom.operands)
        return (
            first // rest[0] if isinstance(atom, Floor) else _add(self._graph, "Maximum", first, 0)
        )


def _add(graph: Graph, op: str, *operands: object, **attrs: object) -> Tensor:
    return graph._add(REGISTRY.op(op), [[x] for x in operands], attrs).outputs[0]
