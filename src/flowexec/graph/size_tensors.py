"""Turn a symbolic size, such as `x.shape[0]`, into nodes that compute it in each step."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Symbolic, named
from flowexec.core.types.dims.polynomials import Compound, Floor, Known, terms_of
from flowexec.core.types.dtypes import DType
from flowexec.core.types.shapes import MAX_RANK, Shape
from flowexec.graph.tensor import Tensor

if TYPE_CHECKING:
    from flowexec.graph.graph import Graph

_NUMBERS = frozenset({int, float})


def holds_sizes(value: Any, depth: int = 2) -> bool:
    """Return whether `value` is a symbolic size, or a shape or a short list that has one in it.

    Lists are searched down to `depth`. The default is enough for pairs of padding widths.
    """
    if type(value) is list or type(value) is tuple:
        if not depth or len(value) > MAX_RANK or _NUMBERS.issuperset(map(type, value)):
            return False
        return any(holds_sizes(item, depth - 1) for item in value)
    if type(value) is np.ndarray:  # `np.array([w, h])` makes an array of objects.
        return value.dtype.hasobject and value.size <= MAX_RANK and holds_sizes(value.tolist())
    return type(value) is Symbolic or (type(value) is Shape and bool(value.names))


def size_tensor(graph: Graph, value: Any, dtype: DType, operands: Iterable[Any]) -> Tensor:
    """Return a tensor that holds a size, or nested lists of sizes, numbers and tensors.

    Each size is read from the shape of a tensor that has it. `operands` and the tensors that they
    are computed from are tried first, since the step needs those anyway.
    """
    reader = _Reader(graph, operands)

    def read(item: Any) -> Any:
        if isinstance(item, Symbolic):
            if dtype.kind in "bO" or may_not_fit(item, dtype):
                raise InvalidArgumentError(f"{dtype} may not hold the size {item}; use fx.cast")
            size = reader.read(item)
            return size if size.dtype == dtype else _add(graph, "Cast", size, DstT=dtype)
        if item is None or (isinstance(item, Shape) and not item):
            raise InvalidArgumentError(f"{value} is not known before a run; use fx.shape(x)")
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            return read(item.tolist())
        if isinstance(item, Shape | list | tuple) and len(item):
            return graph._add(REGISTRY.op("Pack"), [list(map(read, item))], {"T": dtype}).outputs[0]
        return list(item) if isinstance(item, Shape) else item

    result = read(value)
    return result if isinstance(result, Tensor) else _add(graph, "Identity", result, T=dtype)


def may_not_fit(size: object, dtype: DType) -> bool:
    """Return whether `size` is a symbolic size that may overflow the integer dtype `dtype`.

    Every size is assumed to fit int32.
    """
    if not isinstance(size, Symbolic) or dtype.kind not in "iu":
        return False
    return dtype.itemsize < 4 or (dtype.kind == "u" and not d.never_negative(size))


class _Reader:
    """A builder of the nodes that compute symbolic sizes from the shapes of a graph's tensors."""

    def __init__(self, graph: Graph, operands: Iterable[Any]) -> None:
        self._graph = graph
        self._nearby = [x for x in operands if isinstance(x, Tensor)]

    def read(self, size: Symbolic) -> Tensor:
        """Return an int64 scalar that has the value of `size` in each step."""
        if (found := self._find(size, self._nearby)) is not None:
            return found
        if size.name is None and all(map(self._linear_in, size.names)):
            return self._compute(size)  # type: ignore[no-any-return]
        if (found := self._find(size, self._all())) is not None:
            return found
        if size.name is None or (source := self._linear_in(size.name)) is None:
            raise InvalidArgumentError(f"no tensor of this graph has the size {size}")
        tensor, axis, factor, constant = source
        return (self._size(tensor, axis) - constant) // factor

    def _linear_in(self, name: str) -> tuple[Tensor, int, int, int] | None:
        """Return a tensor and an axis whose size is `a*name + b`, and then `a` and `b`."""
        for tensor in self._all():
            for axis, linear in enumerate(map(d.as_linear, tensor.shape.dims or ())):
                if linear and linear[0] == name:
                    return tensor, axis, linear[1], linear[2]
        return None

    def _all(self) -> Iterator[Tensor]:
        """Yield the operands, then their ancestors by distance, and then every visible tensor."""
        pending, seen = deque(self._nearby), set(self._nearby)
        while pending:
            yield (tensor := pending.popleft())
            pending += [x for x in dict.fromkeys(tensor.node.inputs) if x not in seen]
            seen.update(tensor.node.inputs)
        graph: Graph | None = self._graph
        while graph is not None:
            yield from itertools.chain.from_iterable(node.outputs for node in graph._nodes)
            graph = graph._outer

    def _find(self, size: Symbolic, tensors: Iterable[Tensor]) -> Tensor | None:
        for tensor in tensors:
            if size in (dims := tensor.shape.dims or ()):
                return self._size(tensor, dims.index(size))
        return None

    def _size(self, tensor: Tensor, axis: int) -> Tensor:
        return _add(self._graph, "Shape", tensor, out_type="int64")[axis]

    def _compute(self, size: Known) -> Any:
        """Return `size` as an int or a tensor, by adding nodes for its arithmetic."""
        terms = []
        for atoms, factor in terms_of(size):
            factors = [*map(self._atom, atoms), *[factor] * (factor != 1 or not atoms)]
            terms.append(functools.reduce(operator.mul, factors))
        return functools.reduce(operator.add, terms)

    def _atom(self, atom: str) -> Any:
        if not isinstance(atom, Compound):
            return self.read(named(atom))
        first, *rest = map(self._compute, atom.operands)
        if isinstance(atom, Floor):
            return first // rest[0]
        return _add(self._graph, "Maximum", first, 0)


def _add(graph: Graph, op: str, *operands: object, **attrs: object) -> Tensor:
    return graph._add(REGISTRY.op(op), [[x] for x in operands], attrs).outputs[0]
