"""This module implements `fx.import_graph_def` and `fx.load`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flowexec.core.errors import DataLossError, InvalidArgumentError, NotFoundError, suggestion
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system import progress
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape
from flowexec.formats.graph_def import reading, tensors
from flowexec.formats.importing.builder import BlockBuilder, Built, Job
from flowexec.formats.importing.functions import HANDLERS
from flowexec.formats.importing.outline import Entry, Ref
from flowexec.formats.importing.outlining import Outline, graph_ref
from flowexec.formats.sources import Source, naming
from flowexec.graph.graph import Endpoints, Graph
from flowexec.graph.node import Origin
from flowexec.graph.scopes import checked_name, current_scope, empty_scope
from flowexec.graph.subgraph import set_origin
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.control.subgraph_ops import in_current_graph


def import_graph_def(
    path_or_bytes: Source, *, input_map: Mapping[str, TensorLike] | None = None, prefix: str = ""
) -> Graph:
    """Read a TensorFlow GraphDef, binary or text, into the graph being built or else a new one.

    `input_map` gives tensors to use in place of some of the file's, by name. With a `prefix`, its
    nodes are named `prefix/name`. A node that cannot be run fails only the runs that need it.

    It returns the graph that it added to, whose `tensor(name)` finds what was imported.
    """
    graphs = current_scope.get().graphs
    with naming(path_or_bytes, "import"), progress.shown("Importing a graph"):
        if not isinstance(input_map, Mapping | None):
            raise InvalidArgumentError(
                f"input_map is a dict of names to tensors, not {input_map!r}"
            )
        owners = [x.graph for x in (input_map or {}).values() if isinstance(x, Tensor)]
        graph = graphs[-1] if graphs else owners[0] if owners else Graph()
        prefix = current_scope.get().prefix + (prefix and f"{checked_name(prefix).rstrip('/')}/")
        add_nodes(graph, reading.parse(path_or_bytes), input_map or {}, prefix)
    return graph


def load(path: Source) -> Graph:
    """Return a new graph from a file that `Graph.save` wrote.

    The ops that it uses must be registered first.
    """
    with naming(path, "load"), progress.shown("Loading a graph"), empty_scope():
        if not (parsed := reading.parse(path)).is_saved:
            raise InvalidArgumentError("flowexec did not save it; use fx.import_graph_def")
        add_nodes(graph := Graph(), parsed, {}, "")
    return graph


def add_nodes(
    graph: Graph,
    parsed: reading.Parsed,
    input_map: Mapping[str, Any],
    prefix: str,
    lenient: bool = False,
    prepare: Callable[[Job], None] = lambda job: None,
) -> Outline:
    """Add all of a file's nodes to `graph`, or none if there is an error.

    Unless `lenient` is set, every op of a saved graph must be registered. `prepare` may change the
    import's shared state before anything is built.
    """
    with graph, graph._lock, graph._undone_on_failure(), _reporting_bad_notes(parsed):
        is_verbatim = parsed.is_saved and not (input_map or prefix or graph._nodes)
        prepare(job := Job(Outline(*parsed), HANDLERS, is_verbatim))
        builder = BlockBuilder(job, job.outline.main, prefix)
        entries = {entry.name: entry for entry in job.outline.main.entries}
        builder.replaced = _replacements(parsed, entries, input_map)
        for ref, tensor in builder.replaced.items():
            if entries[ref.node].op == "Placeholder":
                builder.built[ref.node] = Built([tensor], ())
        mark = len(graph._nodes)
        builder.build()
        if not parsed.is_saved:
            set_origin(graph._nodes[mark:], Origin())
        for ref, tensor in builder.replaced.items():
            _check_replacement(ref, tensor, builder.built[ref.node])
        if parsed.is_saved and job.ops.missing and not lenient:
            names = [f"{op}{suggestion(op, REGISTRY.ops)}" for op in job.ops.missing]
            raise NotFoundError(
                f"it uses ops that are not registered: {', '.join(names)}. Import the modules, or"
                " load the libraries, that define them first; for an ONNX model, call fx.onnx_op;"
                " for the ops of a later flowexec, upgrade"
            )
        if is_verbatim:
            _restore_endpoints(graph, builder)
    return job.outline


def _restore_endpoints(graph: Graph, builder: BlockBuilder) -> None:
    """Give a saved model's graph the inputs and outputs that its file lists."""
    for entry in builder.job.outline.main.entries[-1:]:
        if signature := builder.notes_of(entry).get("signature"):
            inputs, outputs = (
                {key: graph._by_name[name].outputs[index] for key, (name, index) in side.items()}
                for side in signature
            )
            graph._endpoints = Endpoints(inputs, outputs, graph._nodes[-1])


@contextlib.contextmanager
def _reporting_bad_notes(parsed: reading.Parsed) -> Iterator[None]:
    """Report as damage the errors that malformed notes cause in the block.

    A checksum shows only that a file is intact, and not that it was written correctly.
    """
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        if not parsed.is_saved:
            raise
        raise DataLossError(f"it is damaged: its notes cannot be read ({error!r})") from None


def _replacements(
    parsed: reading.Parsed, entries: Mapping[str, Entry], input_map: Mapping[str, Any]
) -> dict[Ref, Tensor]:
    """Return `input_map` as tensors, keyed by the outputs that they replace."""
    replaced: dict[Ref, Tensor] = {}
    for key, value in input_map.items():
        if (ref := graph_ref(str(key))) in replaced:
            raise InvalidArgumentError(f"input_map: {ref.node}:{ref.slot} is given twice")
        if ref.node in entries:
            replaced[ref] = _replacement(entries[ref.node], ref, value)
        elif any(node.name == ref.node for node in parsed.message.node):
            raise NotFoundError(
                f"input_map: {ref.node!r} is inside a loop or a branch, where it cannot be replaced"
            )
        else:
            raise NotFoundError(
                f"input_map: there is no node {ref.node!r}{suggestion(ref.node, entries)}"
            )
    return replaced


def _replacement(entry: Entry, ref: Ref, value: Any) -> Tensor:
    is_declared = entry.op == "Placeholder" and "dtype" in entry.attrs
    dtype = tensors.read_dtype(entry.attrs["dtype"].type) if is_declared else None
    tensor = in_current_graph(value, dtype)
    if dtype is not None:
        # In older files, an empty shape means an unknown one.
        has_shape = "shape" in entry.attrs and entry.attrs["shape"].shape.dim
        shape = tensors.read_shape(entry.attrs["shape"].shape) if has_shape else Shape(None)
        _check_fit(ref, tensor, Facts(dtype, shape))
    return tensor


def _check_replacement(ref: Ref, tensor: Tensor, built: Built) -> None:
    if ref.slot >= len(built.outputs):
        raise NotFoundError(f"input_map: node {ref.node!r} has no output {ref.slot}")
    if (own := built.outputs[ref.slot]).node._def.obstacle is None:
        _check_fit(ref, tensor, own._facts)


def _check_fit(ref: Ref, tensor: Tensor, own: Facts) -> None:
    with contextlib.suppress(InvalidArgumentError):
        own.shape.merge(tensor.shape)
        if own.dtype == tensor.dtype:
            return
    raise InvalidArgumentError(
        f"input_map: {ref.node}:{ref.slot} is {own.dtype}{own.shape}, but was given {tensor!r}"
    )
