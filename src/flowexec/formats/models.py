"""This module implements `fx.load_model`, which opens a model of any format as a function."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flowexec.compiler.passes.pruning import obstacles_among, reasons_by_op
from flowexec.core.errors import InvalidArgumentError, OpError, UnimplementedError
from flowexec.core.system import progress
from flowexec.core.types.dtypes import Array
from flowexec.formats import model_cache, recognising
from flowexec.formats.readers import file_of, head_of, reader_of
from flowexec.formats.signatures import Request, Signature
from flowexec.formats.sources import Source, naming
from flowexec.functions.definition import Definition
from flowexec.graph.graph import Endpoints, Graph
from flowexec.graph.scopes import empty_scope
from flowexec.graph.subgraph import nodes_needed_by
from flowexec.session.compiled import CompiledFunction

_ONNX_ADVICE = "fx.onnx_op(path) runs the whole model on ONNX Runtime instead"


def load_model(
    path_or_bytes: Source,
    *,
    signature: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    outputs: Iterable[str] | None = None,
) -> CompiledFunction[dict[str, Array]]:
    """Open an ONNX file, a SavedModel, a GraphDef or a saved graph as a function.

    The function takes the model's inputs and returns a dict of its outputs. `shapes` replaces the
    shapes of inputs, as in `{"x": ["batch", 3]}`. `outputs` picks tensors by name, and `signature`
    picks one of a SavedModel's signatures.
    """
    request = _request(signature, shapes, outputs)
    definition = open_model(path_or_bytes, request)
    if not (reasons := _obstacles(definition)):
        return CompiledFunction(definition)
    del definition  # Free the weights before the model is loaded a second time.
    is_misfit = bool(shapes) and _runs_with_own_shapes(path_or_bytes, request)
    with naming(path_or_bytes, "load"):
        if is_misfit:
            raise InvalidArgumentError("\n".join(["the given shapes do not fit it:", *reasons]))
        reasons += [_ONNX_ADVICE] * recognising.is_onnx(head_of(path_or_bytes))
        raise UnimplementedError("\n".join(["it needs what flowexec cannot run yet:", *reasons]))


def _obstacles(definition: Definition) -> list[str]:
    """Return a line of text for each reason why a node that the outputs need cannot run."""
    needed = nodes_needed_by(definition.tensors, [], set(definition.inputs.values()))
    return list(reasons_by_op(list(obstacles_among(needed))))


def _runs_with_own_shapes(source: Source, request: Request) -> bool:
    """Return whether the model can run with the shapes in its file, instead of the requested
    ones.
    """
    if isinstance(source, str | os.PathLike) and Path(source).is_fifo():
        return False  # A pipe cannot be read twice.
    try:
        return not _obstacles(open_model(source, dataclasses.replace(request, shapes={})))
    except OpError:
        return False


def open_model(source: Source, request: Request) -> Definition:
    """Read a model into a graph of its own. A node that cannot run becomes a stand-in."""
    with naming(source, "load"), progress.shown("Loading a model"):
        graph, found = model_cache.load_or_convert(file_of(source), request, _convert)
    graph._endpoints = Endpoints(found.inputs, found.outputs, graph._nodes[-1])
    name = Path(source).stem if isinstance(source, str | os.PathLike) else ""
    return Definition(
        graph, found.inputs, dict(found.outputs), name=name or "model", defaults=found.defaults
    )


def _convert(file: Source, request: Request) -> tuple[Graph, Signature]:
    with empty_scope(), Graph() as graph:
        read_model, file = reader_of(file)
        return graph, read_model(file, request)


def _request(signature: Any, shapes: Any, outputs: Any) -> Request:
    """Check the arguments of `load_model`, and return them as a `Request`."""
    if not isinstance(signature, str | None):
        raise InvalidArgumentError(f"signature is a name, not {signature!r}")
    if not isinstance(shapes, Mapping | None):
        raise InvalidArgumentError(f"shapes is a dict of input names to shapes, not {shapes!r}")
    if outputs is not None:
        is_several = isinstance(outputs, Iterable) and not isinstance(outputs, str)
        outputs = list(outputs) if is_several else [outputs]
        if not outputs or not all(isinstance(name, str) for name in outputs):
            raise InvalidArgumentError(f"outputs is a list of one or more names, not {outputs!r}")
    return Request(signature, shapes or {}, outputs)
