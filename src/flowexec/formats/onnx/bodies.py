"""Represent a model's graphs and functions as plain data, and order their nodes for building."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from flowexec.core.errors import DataLossError
from flowexec.formats.graph_def import limits
from flowexec.formats.onnx.reading import DAMAGED, ModelFiles
from flowexec.formats.onnx.weights import Weight

_Kind = onnx.AttributeProto


@dataclass(eq=False)
class Attribute:
    """An attribute of a node. `value` is None if it refers to an attribute of the enclosing
    function.
    """

    proto: onnx.AttributeProto
    value: Any


@dataclass(eq=False)
class Entry:
    """One node of the file. An optional input or output that is left out has an empty name."""

    name: str
    domain: str
    op: str
    overload: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Attribute]
    # The PyTorch modules that contain the node, outermost first, and their classes.
    modules: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The op's name, after its domain unless that is the standard one."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def bodies(self) -> list[Body]:
        return [x.value for x in self.attrs.values() if isinstance(x.value, Body)]

    def reads(self) -> list[str]:
        """Return the names of the node's inputs, and of the outer tensors that its subgraphs
        capture.
        """
        return [*filter(None, self.inputs), *(x for body in self.bodies for x in body.captures)]


class Body:
    """A graph, a subgraph or a function. `captures` names the tensors that it takes from
    outside.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        weights: Mapping[str, Weight],
        entries: Sequence[Entry],
        vector_inputs: Collection[str] = (),
    ) -> None:
        # The inputs that the file declares with one axis.
        self.vector_inputs = vector_inputs
        self.inputs, self.outputs = _texts(inputs), _texts(outputs)
        self.weights, self.entries = weights, entries
        self.producers: dict[str, Entry] = {}
        own = {*self.inputs, *weights}
        for entry in entries:
            for name in filter(None, entry.outputs):
                if name in own:
                    raise DataLossError(f"it is damaged: two tensors are named {name!r}")
                own.add(name)
                self.producers[name] = entry
        used = dict.fromkeys([*(x for entry in entries for x in entry.reads()), *self.outputs])
        self.captures = [name for name in used if name not in own]

    def needed_for(self, names: Iterable[str]) -> list[Entry]:
        """Return the nodes that the tensors `names` need, in the file's order as far as that is
        valid.

        A node that depends only on shapes and weights is delayed until its first use, since more is
        known about the sizes by then.
        """
        needed = list(self._after_their_inputs(self._producers_of(names)))
        on_sizes: set[Entry] = set()
        for entry in needed:
            sources = [x for x in entry.reads() if x not in self.weights]
            producers = [self.producers.get(x) for x in sources]
            if all(x in on_sizes or (x is not None and x.op == "Shape") for x in producers):
                on_sizes.add(entry)
        others = set(needed) - on_sizes
        return list(self._after_their_inputs([*(x for x in self.entries if x in others), *needed]))

    def _producers_of(self, names: Iterable[str]) -> Iterator[Entry]:
        return (self.producers[name] for name in names if name in self.producers)

    def _after_their_inputs(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield `entries` and the nodes that they need, depth first. A cycle is refused."""
        is_done: dict[Entry, bool] = {}
        path: list[Entry] = []
        pending = [iter(entries)]
        while pending:
            if (entry := next(pending[-1], None)) is None:
                pending.pop()
                if path:
                    is_done[path[-1]] = True
                    yield path.pop()
            elif entry not in is_done:
                is_done[entry] = False
                path.append(entry)
                pending.append(self._producers_of(entry.reads()))
            elif not is_done[entry]:
                raise DataLossError(f"it is damaged: node {entry.name!r} depends on itself")


@dataclass(eq=False)
class Function:
    """A function of the model or of ONNX, with its opsets and the defaults of its attributes."""

    body: Body
    opsets: Mapping[str, int]
    defaults: Mapping[str, Attribute]


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in imports}


def read_graph(proto: onnx.GraphProto, files: ModelFiles, depth: int = 0) -> Body:
    limits.check_nesting(depth, "loops and branches")
    stored = [(x.name, x) for x in proto.initializer]
    sparse = [(x.values.name, x) for x in proto.sparse_initializer]
    weights = {name: Weight(x, files, _texts([name])[0]) for name, x in [*stored, *sparse]}
    entries = [_read_node(node, files, depth) for node in proto.node]
    inputs, outputs = [x.name for x in proto.input], [x.name for x in proto.output]
    vectors = {x.name for x in proto.input if len(x.type.tensor_type.shape.dim) == 1}
    return Body(inputs, outputs, weights, entries, vectors)


def read_function(proto: onnx.FunctionProto, files: ModelFiles) -> Function:
    body = Body(proto.input, proto.output, {}, [_read_node(x, files, 0) for x in proto.node])
    defaults = {x.name: read_attribute(x, files, x.name) for x in proto.attribute_proto}
    return Function(body, read_opsets(proto.opset_import), defaults)


def _read_node(proto: onnx.NodeProto, files: ModelFiles, depth: int) -> Entry:
    name, domain, op, overload = _texts([proto.name, proto.domain, proto.op_type, proto.overload])
    outputs = _texts(proto.output)
    name = name or next(filter(None, outputs), op)
    keys = _texts([x.name for x in proto.attribute])
    values = [read_attribute(x, files, name, depth) for x in proto.attribute]
    attrs = dict(zip(keys, values, strict=True))
    inputs = _texts(proto.input)
    return Entry(name, _domain(domain), op, overload, inputs, outputs, attrs, *_modules(proto))


def _modules(proto: onnx.NodeProto) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the modules, and their classes, that PyTorch's newer exporter lists for a node.

    Each of the exporter's lists starts with the whole model and ends with the call itself, and both
    are dropped. So is the parent's name at the start of each module's name.
    """
    notes = {x.key: x.value for x in proto.metadata_props if isinstance(x.value, str)}
    paths, classes = (
        re.findall(r"'([^']*)'", notes.get(f"pkg.torch.onnx.{key}", ""))[1:-1]
        for key in ("name_scopes", "class_hierarchy")
    )
    names = [path.removeprefix(f"{outer}.") for outer, path in itertools.pairwise(["", *paths])]
    kinds = [x.rpartition(".")[2] for x in classes] if len(classes) == len(names) else []
    return tuple(names), tuple(kinds)


def read_attribute(
    proto: onnx.AttributeProto, files: ModelFiles, name: str, depth: int = 0
) -> Attribute:
    value: Any
    try:
        if proto.ref_attr_name:
            value = None
        elif proto.type == _Kind.GRAPH:
            value = read_graph(proto.g, files, depth + 1)
        elif proto.type in (_Kind.TENSOR, _Kind.SPARSE_TENSOR):
            value = Weight(helper.get_attribute_value(proto), files, name)
        elif proto.type == _Kind.STRING:
            value = proto.s.decode()
        elif proto.type == _Kind.STRINGS:
            value = [item.decode() for item in proto.strings]
        else:
            value = helper.get_attribute_value(proto)
    except ValueError as error:
        raise DataLossError(f"it is damaged: node {name!r}, {proto.name!r}: {error}") from None
    return Attribute(proto, value)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _texts(names: Iterable[str | bytes]) -> list[str]:
    """Return `names`, or raise if any is bytes, as protobuf gives for a name that is not UTF-8."""
    given = list(names)
    if len(texts := [name for name in given if isinstance(name, str)]) < len(given):
        raise DataLossError(DAMAGED)
    return texts
