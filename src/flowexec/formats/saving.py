"""This module implements `Graph.save`, which writes a GraphDef with a function for each
subgraph.
"""

from __future__ import annotations

import os
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowexec.core.errors import InvalidArgumentError, ResourceExhaustedError
from flowexec.core.ops.op_def import OpDef, arg_length
from flowexec.core.ops.policies import Limit
from flowexec.core.system.files import write_atomically
from flowexec.devices import Unplaced
from flowexec.formats.graph_def import envelope, limits, tensors, wire
from flowexec.formats.graph_def.attr_values import encode_attr
from flowexec.formats.graph_def.notes import encode_notes, to_json
from flowexec.formats.graph_def.schema import encoded, encoded_attrs, encoded_field, message
from flowexec.formats.sources import naming
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

# This is the GraphDef version of TensorFlow 2.11. Some attrs mean something else in older versions.
_PRODUCER = 1286
_TOO_LARGE = "it is over 2 GB, which a GraphDef cannot hold; feed the largest constants instead"


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"a graph is saved to a path, not to {path!r}")
    with naming(path, "save"):
        payload = _Writer().encode_graph(graph)
        if envelope.SIZE + wire.size(payload) > limits.FILE_BYTES:
            raise ResourceExhaustedError(_TOO_LARGE)
    write_atomically(Path(path), envelope.header(*payload), *payload)


def _stored_name(name: str) -> str:
    """Return a node's name as the file stores it, percent-encoded if necessary.

    A colon or a leading caret would be misread in a node's list of inputs. The encoding is one to
    one.
    """
    is_plain = name.isprintable() and not name.startswith("^") and not {":", "%"} & set(name)
    return name if is_plain else urllib.parse.quote(name, errors="surrogatepass")


def _check_policies(keywords: Mapping[str, Any]) -> None:
    """Refuse the policies that hold Python objects, since a file cannot store them."""
    for key, value in keywords.items():
        if key in ("fallback", "fallback_on", "retry_on") or isinstance(value, Limit):
            raise InvalidArgumentError(
                f"its {key} is a Python object, which a file cannot hold; save the graph without"
                " that policy, and put fx.guarded around it once it is loaded"
            )


class _Writer:
    """A serialiser whose chunks refer to a graph's weights without copying them."""

    def __init__(self) -> None:
        self._functions: list[wire.Chunks] = []
        self._ops: dict[str, OpDef] = {}
        self._depth = 0

    def encode_graph(self, graph: Graph) -> wire.Chunks:
        chunks: wire.Chunks = []
        nodes = graph.nodes
        for node in nodes:
            notes = _signature_note(graph, node) if node is nodes[-1] else {}
            chunks += encoded_field("Graph", "node", self._encode_node(node, None, **notes))
        if library := [x for f in self._functions for x in encoded_field("Library", "function", f)]:
            chunks += encoded_field("Graph", "library", library)
        return chunks + encoded("Graph", versions={"producer": _PRODUCER})

    def _encode_node(
        self, node: Node, parameters: Mapping[Node, str] | None, **notes: Any
    ) -> wire.Chunks:
        """Serialise a node. `parameters` names the enclosing function's parameters, or is None."""
        name, device = _stored_name(node.name), ""
        inputs = [_input(tensor, parameters) for tensor in node.inputs]
        inputs += [f"^{_node_name(other, parameters)}" for other in node.control_inputs]
        if not isinstance(node.device, Unplaced):
            device = f"/device:{node.device}{':0' * (':' not in node.device)}"
        notes |= {} if name == node.name else {"name": node.name}
        notes |= {} if node._origin is None else {"origin": node._origin}
        try:
            if node._def.obstacle is None:
                attrs = self._encode_attrs(node, notes)
            else:
                attrs = {key: [content] for key, content in node._attrs["original"].items()}
                outputs = to_json([node._attrs["Tout"], node._attrs["shapes"]])
                notes.update(obstacle=node._def.obstacle, outputs=outputs)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"node {node.name!r}: {error}") from None
        head = encoded("Node", name=name, op=node.op, input=inputs, device=device)
        return head + encoded_attrs("Node", attrs | encode_notes(notes))

    def _encode_attrs(self, node: Node, notes: dict[str, Any]) -> dict[str, wire.Chunks]:
        """Serialise a node's attrs, and add to `notes` whatever their protobuf form loses."""
        if node._def.module and self._ops.setdefault(node.op, node._def) is not node._def:
            raise InvalidArgumentError(
                f"the graph has two different ops named {node.op}, and ops are stored by name;"
                " give each its own name=, or build the graph anew"
            )
        if node.op in ("Batched", "fx.Guarded"):
            _check_policies(node._attrs["policies"] or {})
        attrs = {}
        for key, value in sorted(node._attrs.items()):
            if isinstance(value, Subgraph):
                attrs[key] = encoded("Attr", func={"name": self._add_function(value)})
                continue
            attrs[key], note = encode_attr(node._def.attrs[key], value)
            if note:
                notes.setdefault("attrs", {})[key] = note
        if node.op in ("If", "While"):
            shapes = [tensors.shape_proto(output.shape) for output in node.outputs]
            attrs["output_shapes"] = encoded("Attr", list=message("List", shape=shapes))
        if node.op == "While":
            # A parameter with a known value needs no shape invariant, since it never changes.
            variables = [x._facts for x in node._attrs["body"].inputs]
            notes["invariants"] = to_json([x.shape if x.value is None else None for x in variables])
        return attrs

    def _add_function(self, subgraph: Subgraph) -> str:
        """Add `subgraph` to the library, and return its name there."""
        self._functions.append(chunks := [])
        name = f"flowexec_subgraph_{len(self._functions)}"
        function = message("Function", signature={"name": name, "is_stateful": True})
        signature = function.signature
        # The nodes of an imported subgraph have no prefix, so may have any name.
        stem = "input_"
        while any(taken.startswith(stem) for taken in subgraph._by_name):
            stem += "_"
        parameters = {x.node: f"{stem}{index}" for index, x in enumerate(subgraph.inputs)}
        for tensor in subgraph.inputs:
            signature.input_arg.add(
                name=parameters[tensor.node], type=tensors.dtype_code(tensor.dtype)
            )
        for index, tensor in enumerate(subgraph.outputs):
            signature.output_arg.add(name=f"output_{index}", type=tensors.dtype_code(tensor.dtype))
            function.ret[f"output_{index}"] = _input(tensor, parameters)
        for index, node in enumerate(subgraph.targets):
            signature.control_output.append(f"effect_{index}")
            function.control_ret[f"effect_{index}"] = _node_name(node, parameters)
        chunks.append(function.SerializeToString(deterministic=True))
        self._depth += 1
        limits.check_nesting(self._depth, "loops and branches")
        for node in subgraph.nodes:
            if node not in parameters:
                chunks += encoded_field("Function", "node_def", self._encode_node(node, parameters))
        self._depth -= 1
        names = [x.node.name.removeprefix(subgraph.prefix) for x in subgraph.inputs]
        notes = {"prefix": subgraph.prefix, "parameters": names}
        chunks += encoded_attrs("Function", encode_notes(notes))
        return name


def _signature_note(graph: Graph, last: Node) -> dict[str, Any]:
    """Return the note that lists a model's inputs and outputs.

    The note is empty if the graph is not a model's, or if nodes were added to it after loading.
    """
    if (ends := graph._endpoints) is None or ends.last is not last:
        return {}
    sides = ends.inputs, ends.outputs
    return {"signature": [{key: [x.node.name, x.index] for key, x in y.items()} for y in sides]}


def _node_name(node: Node, parameters: Mapping[Node, str] | None) -> str:
    return (parameters or {}).get(node) or _stored_name(node.name)


def _input(tensor: Tensor, parameters: Mapping[Node, str] | None) -> str:
    """Return the text that names `tensor` in a list of inputs, which has another form in a
    function.
    """
    node, name, index = tensor.node, _node_name(tensor.node, parameters), tensor.index
    if parameters is None or node in parameters or node._def.obstacle:
        return f"{name}:{index}" if index else name
    for argument in node._def.outputs:
        if index < (length := arg_length(argument, node._attrs) or 0):
            break
        index -= length
    return f"{name}:{argument.name}:{index}"
