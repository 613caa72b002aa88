"""Pickle a graph as a series of *chunks*, each with the nodes that no earlier chunk had.

Nodes are pickled in the order that they were added, so each finds its inputs already written, and
the stack stays shallow. An object in an earlier chunk is referred to by its place in that chunk's
memo. Weights therefore travel once, and a `Limit` that two ops share is still one object.
"""

from __future__ import annotations

import functools
import importlib.metadata
import io
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowexec.cluster.pickling import Pickler
from flowexec.core.errors import FailedPreconditionError, InvalidArgumentError, OpError
from flowexec.core.ops.kernel import KernelDef
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.policies import Batch, Cache, Limit
from flowexec.core.ops.recipes import RECIPES, Ingredient
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.source import SourceLine
from flowexec.core.types.ownership import frozen, frozen_owner, frozen_view
from flowexec.devices import device_kind
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, node_error
from flowexec.graph.subgraph import Subgraph, all_nodes
from flowexec.graph.tensor import Tensor
from flowexec.session.overrides import Overrides

# A place is a chunk's number, and an index in the memo of its pickle.
_Place: TypeAlias = tuple[int, int]
_THE_GRAPH: _Place = -1, -1
_SENT_ONCE = Node, Tensor, Subgraph, OpDef, KernelDef, Limit, Cache, Batch


class _Chunk(NamedTuple):
    nodes: list[Node]
    # These are the kernels that are not built in. The caller chooses them, since a worker has its
    # own registry.
    kernels: dict[Node, KernelDef]
    keywords: Mapping[str, Any]
    # Another release may load the pickle, and yet give it another meaning.
    release: str


class Packer:
    """The caller's side, which makes the chunks. The first chunk holds the session's keywords."""

    def __init__(self, graph: Graph, overrides: Overrides, keywords: Mapping[str, Any]) -> None:
        # Any thread may append a chunk under the lock. The list only grows, so the dispatcher reads
        # it without the lock.
        self.chunks: list[bytes] = []
        self._graph, self._overrides = graph, overrides
        self._lock = threading.Lock()
        self._without_kernel: list[Node] = []
        # This has the place of each object that was sent, by id. It keeps the object alive, so that
        # the id is not reused.
        self._sent: dict[int, tuple[_Place, object]] = {id(graph): (_THE_GRAPH, graph)}
        try:
            self._add(_Chunk([], {}, keywords, _release()))
        except Exception as error:
            raise InvalidArgumentError(
                f"the session's resources cannot be sent to the cluster ({error}); pass what"
                " describes a connection, and open it in a kernel's __init__"
            ) from error

    def pack(self, wanted: Iterable[Node]) -> int:
        """Add a chunk with any nodes that `wanted` still needs, and return the number of chunks."""
        with self._lock:
            # A kernel may be registered after a run has said that there is none.
            served = list(filter(self._kernel_of, self._without_kernel))
            if (nodes := self._unsent(wanted)) or served:
                try:
                    self._add(self._chunk(nodes, served))
                except Exception as error:
                    raise self._refusal(nodes, served, error) from error
                checked = [*self._without_kernel, *_with_inner_nodes(nodes)]
                self._without_kernel = [x for x in checked if self._lacks_kernel(x)]
            return len(self.chunks)

    def _unsent(self, wanted: Iterable[Node]) -> list[Node]:
        found, pending = set(), list(wanted)
        while pending:
            if (node := pending.pop()) not in found and id(node) not in self._sent:
                found.add(node)
                pending += [*(x.node for x in node.inputs), *node.control_inputs]
        return sorted(found, key=lambda node: node._index)

    def _chunk(self, nodes: list[Node], served: Sequence[Node] = ()) -> _Chunk:
        chosen = {node: self._kernel_of(node) for node in [*_with_inner_nodes(nodes), *served]}
        kernels = {node: x for node, x in chosen.items() if x and x.module is not None}
        return _Chunk(nodes, kernels, {}, _release())

    def _kernel_of(self, node: Node) -> KernelDef | None:
        try:
            return self._overrides.kernel_for(node) or REGISTRY.kernel(
                node._def, device_kind(node.device), node._attrs, node._generation
            )
        except OpError:
            return None  # The worker reports the error, if a step needs the node.

    def _lacks_kernel(self, node: Node) -> bool:
        return node.op != "Placeholder" and self._kernel_of(node) is None

    def _add(self, chunk: _Chunk) -> None:
        pickler = _GraphPickler(file := io.BytesIO(), self._sent)
        pickler.dump(chunk)
        for key, (index, value) in pickler.memo.copy().items():
            if isinstance(value, _SENT_ONCE) or _is_constant(value) or _recipe_of(value):
                self._sent[key] = (len(self.chunks), index), value
        self.chunks.append(file.getvalue())

    def _refusal(self, nodes: list[Node], served: list[Node], error: Exception) -> OpError:
        """Return an error for the node at fault, found by pickling the nodes one by one."""
        pickler = _GraphPickler(io.BytesIO(), self._sent)
        for node in [*nodes, *served]:
            try:
                pickler.dump(self._chunk([node]))
            except Exception:
                break
        advice = "" if isinstance(error, OpError) else "; make such things in a kernel's __init__"
        reason = InvalidArgumentError(f"it cannot be sent to the cluster: {error}{advice}")
        return node_error(node, reason, "construction")


class Unpacker:
    """A worker's side, which loads the chunks. A bad chunk fails only the steps that need it."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.kernels: dict[Node, KernelDef] = {}
        self.keywords: dict[str, Any] = {}
        self._nodes: dict[str, Node] = {}
        self._memos: list[Mapping[int, object] | Exception] = []

    @property
    def count(self) -> int:
        return len(self._memos)

    def unpack(self, content: bytes) -> None:
        unpickler = _GraphUnpickler(content, self._find)
        try:
            chunk: _Chunk = unpickler.load()
            if chunk.release != _release():
                raise ValueError(f"it has {_release()}, and the caller has {chunk.release}")
        except Exception as error:
            self._memos.append(error)
            return
        self._memos.append(unpickler.memo.copy())
        self._nodes.update((node.name, node) for node in chunk.nodes)
        self.kernels.update(chunk.kernels)
        self.keywords.update(chunk.keywords)

    def check(self, numbers: Sequence[int]) -> None:
        """Raise if any of the chunks with these numbers could not be loaded."""
        for number in numbers:
            if isinstance(error := self._memos[number], Exception):
                raise FailedPreconditionError(
                    f"a worker could not load the graph ({type(error).__name__}: {error}); it needs"
                    " the same Python, flowexec and modules as the caller"
                ) from error

    def node(self, name: str) -> Node:
        if name not in self._nodes:
            self.check(range(self.count)[::-1])
        return self._nodes[name]

    def _find(self, place: _Place) -> object:
        if place == _THE_GRAPH:
            return self.graph
        if isinstance(memo := self._memos[place[0]], Exception):
            raise memo
        return memo[place[1]]


class _GraphPickler(Pickler):
    """A pickler of nodes, which refers to the objects in `sent` instead of writing them again."""

    def __init__(self, file: io.BytesIO, sent: Mapping[int, tuple[_Place, object]]) -> None:
        super().__init__(file)
        self._sent = sent

    def persistent_id(self, value: object) -> _Place | None:
        return self._sent[id(value)][0] if id(value) in self._sent else None

    def reducer_override(self, value: Any) -> Any:
        if recipe := _recipe_of(value):
            return recipe()
        if type(value) is OpDef and value.module is None and REGISTRY.ops.get(value.name) is value:
            return _built_in_op, (value.name,)
        if type(value) is SourceLine:
            return _QuotedLine, tuple(value), {"text": str(value)}
        if type(value) is Node:  # A node's own `__reduce__` refuses to be pickled.
            return object.__reduce_ex__(value, pickle.HIGHEST_PROTOCOL)
        if type(value) is Subgraph:
            state = {name: x for name, x in vars(value).items() if name != "_lock"}
            return Subgraph, (None, value.prefix), state
        if _is_constant(value):
            is_frozen = frozen_owner(value) is not None
            # NumPy keeps the read-only flag only if it can pickle the array as a plain buffer.
            return _constant, (value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), is_frozen)
        return super().reducer_override(value)


class _GraphUnpickler(pickle.Unpickler):
    memo: Any

    def __init__(self, content: bytes, find: Callable[[_Place], object]) -> None:
        super().__init__(io.BytesIO(content))
        self._find = find

    def persistent_load(self, place: _Place) -> object:
        return self._find(place)


class _QuotedLine(SourceLine):
    """A source line that carries its text, since a worker lacks the user's file or cell."""

    text: str

    def __str__(self) -> str:
        return self.text


@functools.cache
def _release() -> str:
    """Return the versions of flowexec and Python, which the caller and the workers must share."""
    versions = [x.version for x in importlib.metadata.distributions(name="flowexec")]
    python = ".".join(map(str, sys.version_info[:2]))
    return f"flowexec {versions[0] if versions else '(not installed)'} on Python {python}"


def _with_inner_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for attr in node._def.function_attrs:
            yield from all_nodes(node._attrs[attr])


def _recipe_of(value: object) -> Callable[[], Any] | None:
    return RECIPES.get(value) if isinstance(value, OpDef | KernelDef | Ingredient) else None


def _is_constant(value: object) -> bool:
    return type(value) is np.ndarray and not value.flags.writeable


def _constant(reduced: tuple[Any, ...], is_frozen: bool) -> object:
    """Rebuild a read-only array, and freeze it if the caller's was frozen.

    A kernel may cache what it derives from a frozen array, such as the index of a table.
    """
    make, arguments, *state = reduced
    array = make(*arguments)
    if state:
        array.__setstate__(*state)
    array.setflags(write=False)
    if not is_frozen:
        return array
    if array.dtype.hasobject:
        return frozen(array)
    return frozen_view(array.reshape(-1).view(np.uint8), array.dtype).reshape(array.shape)


def _built_in_op(name: str) -> OpDef:
    return REGISTRY.op(name)
