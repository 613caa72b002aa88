"""Pickle a model's graph for the cache, with its inferred shapes and without its weights.

The pickle leaves out whatever belongs to one process, and the process that loads it supplies its
own: the ops, the user's source line, the registry's generation and the hidden names of unknown
sizes. Nodes are pickled in the order in which they were added, so each node's inputs are already
written and pickling does not recurse through the graph.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.collector import collector_paused
from flowexec.core.system.source import SourceLine, user_line
from flowexec.core.types import dims
from flowexec.core.types.dims.polynomials import Compound, Floor, Ramp, Symbolic
from flowexec.core.types.dtypes import ALL, Array, DType, as_dtype, name_of
from flowexec.core.types.facts import Facts, ListFacts
from flowexec.core.types.ownership import frozen, frozen_owner, frozen_view
from flowexec.core.types.shapes import Shape
from flowexec.devices import Unplaced
from flowexec.formats.recording import Place, Recording
from flowexec.formats.signatures import Signature
from flowexec.graph.graph import Endpoints, Graph
from flowexec.graph.names import NameTable, ScopeTable
from flowexec.graph.node import Node, Origin
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

# A constant that cannot be reread from a file goes into the pickle, and so is briefly in memory
# twice. This limits the total size of such constants.
MAX_INLINE_BYTES = 4 << 20

# Only these types are pickled by the default protocol. An object of any other type may have an
# identity or a state that a copy would lose.
_PLAIN_TYPES = {Endpoints, Facts, ListFacts, NameTable, ScopeTable, Shape, Signature, SourceLine}
_PLAIN_TYPES |= {Floor, Origin, Ramp, Tensor, Unplaced, complex, type, type(frozen)}


class Weight(NamedTuple):
    """A constant that is read from the model's files."""

    place: Place
    dtype: str
    shape: tuple[int, ...]


class PickledGraph(NamedTuple):
    """A pickle, and the ops, weights and unknown sizes that its loader must supply."""

    content: bytes
    ops: list[str]
    weights: list[Weight]
    unknowns: list[str]


class _Supplied(NamedTuple):
    """A marker in a pickle for an object that the loading process supplies."""

    kind: str
    key: object = None


def pickle_graph(graph: Graph, signature: Signature, recording: Recording) -> PickledGraph | None:
    """Pickle a graph, or return None if it holds an object that cannot be cached, such as a
    stand-in.
    """
    pickler = _Pickler(file := io.BytesIO(), recording)
    try:
        with collector_paused():
            pickler.dump((graph, signature))
    except (pickle.PicklingError, RecursionError):
        return None
    return PickledGraph(
        file.getvalue(), list(pickler.ops), pickler.weights, sorted(pickler.unknowns)
    )


def unpickle_graph(pickled: PickledGraph, weights: list[Array]) -> tuple[Graph, Signature]:
    """Rebuild a graph and its signature, given an array for each of `pickled.weights`."""
    supplied: dict[tuple[str, object], object] = {("op", x): REGISTRY.op(x) for x in pickled.ops}
    supplied |= {("weight", index): array for index, array in enumerate(weights)}
    # The new names sort as the old ones did, so each expression stays in its canonical form.
    supplied |= {("unknown", name): dims.new_unknown().name for name in pickled.unknowns}
    supplied["line", None] = user_line()
    supplied["generation", None] = REGISTRY.generation  # Looking up an op may have advanced it.
    with collector_paused():
        graph, signature = _Unpickler(pickled.content, supplied).load()
    return graph, signature


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, recording: Recording) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._recording = recording
        self._line = user_line()
        self._inline_bytes = 0
        self.ops: dict[str, None] = {}
        self.unknowns: set[str] = set()
        self.weights: list[Weight] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is SourceLine and value == self._line:
            return _supplied, ("line", None)
        if kind in _PLAIN_TYPES:
            return NotImplemented
        if kind is _Supplied:
            return _supplied, tuple(value)
        if kind is Node:
            state = {name: getattr(value, name) for name in Node.__slots__}
            return _blank_node, (), (None, state | {"_generation": _GENERATION})
        if kind is Symbolic:
            terms = tuple((tuple(map(self._atom, atoms)), x) for atoms, x in value._terms)
            return Symbolic, (terms, value._is_size)
        if kind is np.ndarray:
            return self._reduce_array(value)
        if isinstance(value, np.dtype) and name_of(value) in ALL and value.isnative:
            return as_dtype, (name_of(value),)  # Fast paths compare dtypes by identity.
        if isinstance(value, np.number | np.bool_):
            return _scalar, (value.tobytes(), value.dtype)
        if kind is OpDef and _is_built_in(value):
            self.ops[value.name] = None
            return _supplied, ("op", value.name)
        if kind is Graph or kind is Subgraph:
            state = {name: x for name, x in vars(value).items() if name != "_lock"}
            return kind, () if kind is Graph else (None, value.prefix), state
        raise pickle.PicklingError(f"a {kind.__name__} is not kept")

    def _atom(self, atom: str) -> object:
        """Return one factor of a symbolic size, with a marker in place of a hidden name."""
        if isinstance(atom, Compound) or not dims.is_unknown(dims.named(atom)):
            return atom
        self.unknowns.add(atom)
        return _Supplied("unknown", atom)

    def _reduce_array(self, array: Array) -> Any:
        """Pickle an array as a reference to the model's files if possible, and otherwise by
        value.
        """
        is_frozen = frozen_owner(array) is not None
        if is_frozen and (place := self._recording.place_of(array)):
            self.weights.append(Weight(place, name_of(array.dtype), array.shape))
            return _supplied, ("weight", len(self.weights) - 1)
        self._inline_bytes += array.nbytes
        if array.dtype.hasobject:
            self._inline_bytes += sum(len(x) for x in array.flat if isinstance(x, str | bytes))
        if self._inline_bytes > MAX_INLINE_BYTES:
            raise pickle.PicklingError("too many of its constants are no range of a file")
        items = array.ravel().tolist() if array.dtype.hasobject else array.tobytes()
        return _array, (items, array.dtype, array.shape, is_frozen, array.flags.writeable)


_GENERATION = _Supplied("generation")


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, supplied: Mapping[tuple[str, object], object]) -> None:
        super().__init__(io.BytesIO(content))
        self._supplied = supplied

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        # A closure over `self` would keep the pickle alive in a reference cycle.
        supplied = self._supplied
        return (lambda *key: supplied[key]) if found is _supplied else found


def _supplied(kind: str, key: object) -> object:
    """Mark a supplied object in a pickle. `_Unpickler` replaces this function with a lookup."""
    raise pickle.UnpicklingError("only unpickle_graph can load this")


def _is_built_in(op: OpDef) -> bool:
    return op.module is None and REGISTRY.ops.get(op.name) is op


def _blank_node() -> Node:
    return object.__new__(Node)


def _scalar(content: bytes, dtype: DType) -> object:
    return np.frombuffer(content, dtype)[0]


def _array(
    items: bytes | list[object],
    dtype: DType,
    shape: tuple[int, ...],
    is_frozen: bool,
    is_writable: bool,
) -> Array:
    if isinstance(items, bytes):
        flat = frozen_view(items, dtype) if is_frozen else np.frombuffer(items, dtype).copy()
    else:
        flat = np.fromiter(items, object, len(items))
        flat = frozen(flat) if is_frozen else flat
    if not is_writable:
        flat.setflags(write=False)
    return flat.reshape(shape)
