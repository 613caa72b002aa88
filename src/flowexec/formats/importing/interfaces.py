"""This module is the reader that `fx.load_model` uses for a GraphDef or a saved graph.

The saved graph of a model lists its inputs and outputs. In any other file, the inputs are the
placeholders that the outputs need, and the outputs are guessed unless the user names them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from flowexec.core.errors import InvalidArgumentError, NotFoundError, OpError
from flowexec.core.types.arrays import constant_array
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.formats.graph_def import reading
from flowexec.formats.importing.builder import BlockBuilder, Built, Job
from flowexec.formats.importing.graphs import add_nodes
from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.importing.op_nodes import as_bytes
from flowexec.formats.importing.outline import Entry
from flowexec.formats.importing.outlining import Outline
from flowexec.formats.signatures import Declared, Request, Signature, input_shapes
from flowexec.formats.sources import Source
from flowexec.graph import endpoints
from flowexec.graph.building import add_node, current_graph
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node
from flowexec.graph.subgraph import nodes_needed_by
from flowexec.graph.tensor import Tensor, short_name


def read_model(source: Source, request: Request) -> Signature:
    """Add the nodes that the outputs need to the graph in scope, and return the signature."""
    graph = current_graph()
    add_every_node(graph, source, request, is_model=True)
    saved = graph._endpoints
    listed = dict(saved.outputs) if saved else {}
    if request.outputs is not None:
        outputs = {x: listed[x] if x in listed else _output(graph, x) for x in request.outputs}
    elif not (outputs := listed or {short_name(x): x for x in endpoints.likely_outputs(graph)}):
        raise InvalidArgumentError("it has no likely outputs; name some with outputs=")
    needed = set(nodes_needed_by(list(outputs.values()), [], set()))
    inputs = {x.node.name: x for x in endpoints.inputs_of(graph) if x.node in needed}
    if saved and request.outputs is None:
        inputs = {name: x for name, x in saved.inputs.items() if x.node.op in endpoints.INPUT_OPS}
    inputs = {name: x for name, x in inputs.items() if x.node._def.obstacle is None}
    optional = {name: _default(x) for name, x in inputs.items() if x.node.inputs}
    defaults = {name: value for name, value in optional.items() if value is not None}
    required = {name: x for name, x in inputs.items() if name not in optional}
    keep_only(graph, [*inputs.values(), *outputs.values()])
    return Signature(required | {name: inputs[name] for name in defaults}, outputs, defaults)


def add_every_node(graph: Graph, source: Source, request: Request, is_model: bool) -> Outline:
    """Import a file into an empty graph, with the shapes that `request` gives its inputs.

    If `is_model` is set, the other unknown sizes of the inputs get names, and the string inputs of
    a TensorFlow graph accept text as well as bytes. Otherwise, a saved graph may use ops that are
    not registered.
    """
    if request.signature is not None:
        raise NotFoundError("only a SavedModel has signatures; pick a graph's tensors by name")
    parsed = reading.parse(source)
    accepts_text = is_model and not parsed.is_saved

    def prepare(job: Job) -> None:
        entries = [x for x in job.outline.main.entries if x.op in endpoints.INPUT_OPS]
        found = _inputs(BlockBuilder(job, job.outline.main, ""), entries)
        own = {name: attrs["shape"] for name, attrs in found.values()}
        shapes = _shapes(own, request.shapes, names_sizes=is_model)
        job.is_verbatim &= shapes == own

        def add_input(
            _: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str
        ) -> Node | Built:
            key, attrs = found[entry]
            if len(inputs) != (entry.op != "Placeholder"):
                raise InvalidArgumentError(f"the op cannot have {len(inputs)} inputs")
            x = add_node(entry.op, *inputs, name=name, **{**attrs, "shape": shapes[key]})
            return Built([as_bytes(x, x.node.name)], [x.node]) if accepts_text else x.node

        job.own_handlers = dict.fromkeys(found, add_input)

    return add_nodes(graph, parsed, {}, "", not is_model, prepare)


def _inputs(builder: BlockBuilder, entries: list[Entry]) -> dict[Entry, tuple[str, dict[str, Any]]]:
    """Return the name and the attrs of each placeholder whose attrs can be read."""
    found = {}
    for entry in entries:
        notes, op = builder.notes_of(entry), find_op(entry.op)
        assert op is not None
        with contextlib.suppress(OpError):  # The entry becomes a stand-in, which gives the reason.
            attrs = builder.job.ops.attrs(op, entry.attrs, notes.get("attrs", {}))
            attrs["shape"] = Shape(attrs.get("shape"))
            found[entry] = notes.get("name", entry.name), attrs
    return found


def _shapes(
    own: Mapping[str, Shape], asked: Mapping[str, Any], names_sizes: bool
) -> dict[str, Shape]:
    """Return each input's shape: the one in `asked`, or else its own.

    If `names_sizes` is set, unknown sizes get names. The symbolic sizes of a saved graph were
    checked when it was built, so they stay as they are.
    """

    def declared(shape: Shape) -> Declared:
        sizes = [x if isinstance(x, int | None) else str(x) for x in shape.dims or ()]
        return None if shape.dims is None else sizes

    def filled(shape: Shape, named: Shape) -> Shape:
        pairs = zip(shape.dims or (), named.dims or (), strict=True)
        is_open = names_sizes and shape.dims is not None
        return Shape([new if x is None else x for x, new in pairs]) if is_open else shape

    asked = {x if x in own else str(x).removesuffix(":0"): shape for x, shape in asked.items()}
    named = input_shapes({name: declared(x) for name, x in own.items()}, asked)
    return {
        name: named[name] if name in asked else filled(x, named[name]) for name, x in own.items()
    }


def _output(graph: Graph, name: str) -> Tensor:
    try:
        return graph.tensor(name)
    except NotFoundError as error:
        raise NotFoundError(f"outputs: {error}") from None


def _default(x: Tensor) -> Array | None:
    """Return the default value of a placeholder, or None if the default is not a constant."""
    node = x.node.inputs[0].node
    while node.op == "Identity":
        node = node.inputs[0].node
    return constant_array(node._attrs["value"]) if node.op == "Const" and node._def.pure else None


def keep_only(graph: Graph, tensors: Iterable[Tensor]) -> None:
    """Remove the nodes that `tensors` do not need. No session may have used the graph yet."""
    graph._keep_only(nodes_needed_by(list(tensors), [], set()))
