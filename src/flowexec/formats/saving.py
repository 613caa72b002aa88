"""`Graph.save`: a graph as a GraphDef, with each subgraph as a function."""

from __future__ import annotations

import os
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from flowexec.core.errors import InvalidArgumentError, ResourceExhaustedError
from flowexec.core.files import write_atomically
from flowexec.core.op_def import OpDef, arg_length
from flowexec.devices import Unplaced
from flowexec.formats.graph_def import envelope, limits, tensors
from flowexec.formats.graph_def.attr_values import write_attr
from flowexec.formats.graph_def.notes import to_json, write_notes
from flowexec.formats.graph_def.schema import message
from flowexec.formats.sources import naming
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

# Of the GraphDef's semantics: that of TensorFlow 2.11. Older ones read some attrs differently.
_PRODUCER = 1286
_TOO_LARGE = "it is over 2 GB, which a GraphDef cannot hold; feed the largest constants instead"


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"a graph is saved to a path, not to {path!r}")
    with naming(path, "save"):
        nodes = graph.nodes
        if sum(_constant_bytes(nodes, 0)) > limits.FILE_BYTES:
            raise ResourceExhaustedError(_TOO_LARGE)
        writer = _Writer()
        for node in nodes:
            writer.write_node(node, writer.graph_def.node.add(), None)
        try:
            payload = writer.graph_def.SerializeToString(deterministic=True)
        except (ValueError, EncodeError):
            raise ResourceExhaustedError(_TOO_LARGE) from None
        if envelope.SIZE + len(payload) > limits.FILE_BYTES:
            raise ResourceExhaustedError(_TOO_LARGE)
    write_atomically(Path(path), envelope.header(payload), payload)


def _constant_bytes(nodes: tuple[Node, ...], depth: int) -> Iterator[int]:
    limits.check_nesting(depth, "loops and branches")
    for node in nodes:
        for value in node._attrs.values():
            if isinstance(value, Subgraph):
                yield from _constant_bytes(value.nodes, depth + 1)
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                yield value.nbytes


def _stored_name(name: str) -> str:
    """A colon or a leading caret would be misread in an input. Quoting is one to one."""
    is_plain = name.isprintable() and not name.startswith("^") and not {":", "%"} & set(name)
    return name if is_plain else urllib.parse.quote(name, errors="surrogatepass")


class _Writer:
    def __init__(self) -> None:
        self.graph_def = message("Graph", versions={"producer": _PRODUCER})
        self._ops: dict[str, OpDef] = {}

    def write_node(self, node: Node, proto: Any, parameters: Mapping[Node, str] | None) -> None:
        """`parameters` names those of the function that the node is in, if it is in one."""
        proto.name, proto.op = _stored_name(node.name), node.op
        proto.input.extend(_input(tensor, parameters) for tensor in node.inputs)
        proto.input.extend(f"^{_node_name(other, parameters)}" for other in node.control_inputs)
        if not isinstance(node.device, Unplaced):
            proto.device = f"/device:{node.device}{':0' * (':' not in node.device)}"
        notes: dict[str, Any] = {} if proto.name == node.name else {"name": node.name}
        try:
            if node._def.obstacle is None:
                self._write_attrs(node, proto, notes)
            else:
                for key, content in node._attrs["original"].items():
                    proto.attr[key].ParseFromString(content)
                outputs = to_json([node._attrs["Tout"], node._attrs["shapes"]])
                notes.update(obstacle=node._def.obstacle, outputs=outputs)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"node {node.name!r}: {error}") from None
        write_notes(proto.attr, notes)

    def _write_attrs(self, node: Node, proto: Any, notes: dict[str, Any]) -> None:
        if node._def.module and self._ops.setdefault(node.op, node._def) is not node._def:
            raise InvalidArgumentError(
                f"the graph has two different ops named {node.op}, and ops are stored by name;"
                " give each its own name=, or build the graph anew"
            )
        for key, value in sorted(node._attrs.items()):
            if isinstance(value, Subgraph):
                proto.attr[key].func.name = self._write_function(value)
            elif note := write_attr(node._def.attrs[key], value, proto.attr[key]):
                notes.setdefault("attrs", {})[key] = note
        if node.op in ("If", "While"):
            shapes = [tensors.shape_proto(output.shape) for output in node.outputs]
            proto.attr["output_shapes"].list.CopyFrom(message("List", shape=shapes))
        if node.op == "While":
            # A parameter with a known value has no invariant: it is its input all along.
            variables = [x._facts for x in node._attrs["body"].inputs]
            notes["invariants"] = to_json([x.shape if x.value is None else None for x in variables])

    def _write_function(self, subgraph: Subgraph) -> str:
        function = self.graph_def.library.function.add()
        signature = function.signature
        signature.name = f"flowexec_subgraph_{len(self.graph_def.library.function)}"
        signature.is_stateful = True
        # The nodes of an imported subgraph have no prefix, so may have any name.
        stem = "input_"
        while any(name.startswith(stem) for name in subgraph._by_name):
            stem += "_"
        parameters = {x.node: f"{stem}{index}" for index, x in enumerate(subgraph.inputs)}
        for tensor in subgraph.inputs:
            signature.input_arg.add(
                name=parameters[tensor.node], type=tensors.dtype_code(tensor.dtype)
            )
        for node in subgraph.nodes:
            if node not in parameters:
                self.write_node(node, function.node_def.add(), parameters)
        for index, tensor in enumerate(subgraph.outputs):
            signature.output_arg.add(name=f"output_{index}", type=tensors.dtype_code(tensor.dtype))
            function.ret[f"output_{index}"] = _input(tensor, parameters)
        for index, node in enumerate(subgraph.targets):
            signature.control_output.append(f"effect_{index}")
            function.control_ret[f"effect_{index}"] = _node_name(node, parameters)
        names = [x.node.name.removeprefix(subgraph.prefix) for x in subgraph.inputs]
        write_notes(function.attr, {"prefix": subgraph.prefix, "parameters": names})
        return str(signature.name)


def _node_name(node: Node, parameters: Mapping[Node, str] | None) -> str:
    return (parameters or {}).get(node) or _stored_name(node.name)


def _input(tensor: Tensor, parameters: Mapping[Node, str] | None) -> str:
    node, name, index = tensor.node, _node_name(tensor.node, parameters), tensor.index
    if parameters is None or node in parameters or node._def.obstacle:
        return f"{name}:{index}" if index else name
    for argument in node._def.outputs:
        if index < (length := arg_length(argument, node._attrs) or 0):
            break
        index -= length
    return f"{name}:{argument.name}:{index}"
