"""The MODEL that `inspect` and `run` are given."""

from __future__ import annotations

import argparse

from flowexec.formats.graph_def import reading
from flowexec.formats.importing.graphs import add_nodes
from flowexec.formats.importing.outlining import Outline
from flowexec.formats.sources import naming
from flowexec.graph.graph import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a GraphDef, or a file from Graph.save")
    parser.add_argument(
        "--library",
        action="append",
        default=[],
        help="a native op library, or its source, to load first; may be repeated",
    )


def open_model(options: argparse.Namespace) -> tuple[Graph, Outline]:
    """A node of an op that is not registered becomes a stand-in, even in a saved graph."""
    for library in options.library:
        from flowexec.plugins.loading import load_op_library  # It brings in the scheduler.

        load_op_library(library)
    with naming(options.model, "read"):
        outline = add_nodes(graph := Graph(), reading.parse(options.model), {}, "", lenient=True)
    return graph, outline
