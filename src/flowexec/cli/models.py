"""This module declares the arguments that name a model, and opens that model."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.system import progress
from flowexec.core.types.dtypes import Array
from flowexec.formats.importing import interfaces
from flowexec.formats.importing.outlining import Outline
from flowexec.formats.readers import file_of, head_of, reader_of
from flowexec.formats.recognising import is_onnx
from flowexec.formats.signatures import Request
from flowexec.formats.sources import naming
from flowexec.graph import endpoints
from flowexec.graph.graph import Graph
from flowexec.graph.tensor import Tensor


@dataclass(frozen=True)
class Model:
    """A graph, with its inputs and its outputs under the names that the commands show.

    Only a GraphDef or a saved graph has an `outline`. Such a model keeps all its nodes, so that any
    tensor can be fed and fetched, and its outputs are a guess.
    """

    graph: Graph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    defaults: Mapping[str, Array] = field(default_factory=dict)
    outline: Outline | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="an ONNX file, a SavedModel's folder, a GraphDef, or a file from Graph.save",
    )
    parser.add_argument(
        "--signature",
        metavar="NAME",
        type=as_name,
        help="a SavedModel's signature (default: serving_default, or the only one)",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=SIZES",
        help="an input's shape, as in x=batch,224,224,3; may be repeated",
    )
    parser.add_argument(
        "--library",
        action="append",
        default=[],
        help="a library of C or C++ ops, or its source, to load first; may be repeated",
    )


def as_name(word: str) -> str:
    """Decode a name as UTF-8, since an ASCII locale leaves the command's arguments undecoded."""
    return word.encode(errors="surrogateescape").decode(errors="replace")


def _shape(word: str) -> tuple[str, list[int | str | None]]:
    """Parse the value of `--shape`."""
    name, _, text = as_name(word).rpartition("=")
    text = text.strip().removeprefix("[").removesuffix("]")
    sizes = [size.strip() for size in text.split(",")] if text else []
    if not name or not all(sizes):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZES, as in x=batch,3, not {word!r}")
    return name, [
        None if x in ("?", "-1", "None") else int(x) if x.isdecimal() else x for x in sizes
    ]


def load_libraries(options: argparse.Namespace) -> None:
    for library in options.library:
        # This import is late because it loads the scheduler.
        from flowexec.plugins.loading import load_op_library

        load_op_library(library)


def open_model(options: argparse.Namespace, outputs: Sequence[str] | None = None) -> Model:
    """Open the model that `options` name, with the given `outputs` or else its own.

    A node whose op is not registered becomes a stand-in, even in a saved graph.
    """
    if len(shapes := dict(options.shape)) < len(options.shape):
        raise InvalidArgumentError("--shape is given twice for one input")
    request = Request(options.signature, shapes, outputs)
    with naming(options.model, "read"):
        source = file_of(options.model)
        # An ONNX model that is in the cache needs no reader, and its reader is slow to import.
        if not is_onnx(head_of(source)) and reader_of(source)[0] is interfaces.read_model:
            graph = Graph()
            with progress.shown("Loading a model"):
                outline = interfaces.add_every_node(graph, source, request, is_model=False)
            inputs, guesses = endpoints.inputs_of(graph), endpoints.likely_outputs(graph)
            return Model(graph, _by_name(inputs), _by_name(guesses), outline=outline)
    from flowexec.formats import models  # This import is late because it loads the compiler.

    found = models.open_model(source if isinstance(source, bytes) else options.model, request)
    return Model(found.graph, found.inputs, found.outputs(), found.defaults)


def _by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {x.name: x for x in tensors}


def files_read(options: argparse.Namespace) -> list[str]:
    """Return the files that may be part of the model or of a library, and must not be replaced."""
    path = Path(options.model)
    folder = path if path.is_dir() else path.parent
    patterns = "saved_model.pb*", "variables/*", "assets/**/*", "*.onnx?data"
    return [options.model, *options.library, *(str(x) for p in patterns for x in folder.glob(p))]
