"""This module is `flowexec run`, which runs a model once and shows or stores its results."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping

import numpy as np

from flowexec.cli import array_files, feeding, models, result_files, terminal
from flowexec.core.errors import InvalidArgumentError, OpError
from flowexec.core.system import progress
from flowexec.core.types.dtypes import Array, is_float
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape
from flowexec.display.trace import Trace
from flowexec.graph.graph import Graph
from flowexec.graph.subgraph import nodes_needed_by
from flowexec.graph.tensor import Tensor
from flowexec.session.fetches import flatten_fetches
from flowexec.session.session import Session

_VALUES_SHOWN = 6


def run(parser: terminal.Parser, words: list[str]) -> None:
    models.add_arguments(parser)
    feeding.add_arguments(parser)
    parser.add_argument(
        "--fetch",
        action="append",
        type=models.as_name,
        metavar="NAME",
        help="an output or any tensor to compute; may be repeated (default: the outputs)",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="where to store the results: .npz, .npy, .csv or .json",
    )
    parser.add_argument(
        "--timeout", type=terminal.seconds, metavar="SECONDS", help="a limit on the run"
    )
    parser.add_argument("--trace", metavar="FILE.json", help="where to write a trace, for Perfetto")
    options = parser.parse_all(words)

    models.load_libraries(options)
    model = models.open_model(options)
    inputs = model.inputs
    if model.outline is None and not {*(options.fetch or ())} <= model.outputs.keys():
        # The first load kept only the nodes that the model's own outputs need.
        model = models.open_model(options, options.fetch)
    files = feeding.feed_files(model, inputs, options.feed)
    fetches = {x: model.outputs.get(x, x) for x in options.fetch or model.outputs}
    if not fetches:
        raise InvalidArgumentError("the graph has no likely outputs; name one with --fetch")
    sources = [*models.files_read(options), *files.values()]
    targets = [path for path in (options.output, options.trace) if path is not None]
    for path in targets:
        array_files.check_writable(path, sources)
    if len(set(map(os.path.realpath, targets))) < len(targets):
        raise InvalidArgumentError("the results and the trace cannot go to one file")
    feeds = {x: array_files.read_feed(path, x.dtype) for x, path in files.items()}
    if model.outline is None:
        _add_defaults(model, [model.outputs[name] for name in fetches], feeds)
    if options.output is not None:
        result_files.check_format(options.output, _result_shapes(model.graph, fetches, feeds))
    trace = None if options.trace is None else Trace()
    try:
        with progress.shown("Running"), Session(model.graph) as session:
            results = session.run(fetches, feeds, timeout=options.timeout, trace=trace)
    finally:
        # The trace of a failed run is the most useful, so it is saved too.
        if trace is not None and trace.steps:
            trace.save(options.trace)
    if options.output is not None:
        arrays = {name: array for name, array in results.items() if array is not None}
        with progress.shown(f"Writing {options.output!r}"):
            result_files.write_results(options.output, arrays)
    terminal.show(terminal.table(_row(*result) for result in results.items()))


def _add_defaults(model: models.Model, outputs: list[Tensor], feeds: dict[Tensor, Array]) -> None:
    """Add the default of each needed input that is not fed, and raise if it has no default."""
    needed = set(nodes_needed_by(outputs, [], set(feeds)))
    for name, x in model.inputs.items():
        if x.node in needed and x not in feeds:
            if name not in model.defaults:
                raise InvalidArgumentError(f"give the input {name!r}, with --feed {name}=FILE.npy")
            feeds[x] = model.defaults[name]


def _result_shapes(
    graph: Graph, fetches: Mapping[str, Tensor | str], feeds: dict[Tensor, Array]
) -> dict[str, Shape]:
    """Infer the results' shapes again, now that the feeds' shapes are known."""
    fetched = zip(fetches, flatten_fetches(graph, list(fetches.values()))[0], strict=True)
    tensors = {name: x for name, x in fetched if isinstance(x, Tensor)}
    known = {x: Facts(x.dtype, Shape(array.shape)) for x, array in feeds.items()}
    for node in nodes_needed_by(list(tensors.values()), [], set(feeds)):
        inputs = [known[x] for x in node.inputs]
        try:
            outputs = node._def.infer(node.name, inputs, node._attrs).outputs
        except OpError:  # The run will report this error in full.
            outputs = [Facts(x.dtype, Shape(None)) for x in node.outputs]
        for tensor, facts in zip(node.outputs, outputs, strict=True):
            known.setdefault(tensor, facts)
    return {name: known[x].shape for name, x in tensors.items()}


def _row(name: str, array: Array | None) -> tuple[str, str, str]:
    if array is None:
        return name, "", "ran, and has no outputs"
    return name, f"{array.dtype}{list(array.shape)}", _contents(array)


def _contents(array: Array) -> str:
    """Summarise an array by its first values, or by statistics if it has many numbers."""
    if array.size <= _VALUES_SHOWN or array.dtype.kind in "Oc":
        spell = reprlib.repr if array.dtype.hasobject else str
        first = ", ".join(map(spell, array.flat[:_VALUES_SHOWN]))
        return first + ", ..." * (array.size > _VALUES_SHOWN)
    if array.dtype.kind == "b":
        return f"{np.count_nonzero(array):,} true"
    if not is_float(array.dtype):
        return f"min {array.min()}, max {array.max()}"
    with np.errstate(all="ignore"):
        finite = array[np.isfinite(array)].astype(np.float64)
        facts = [f"{x} {getattr(finite, x)():.6g}" for x in ("min", "mean", "max") if finite.size]
    if finite.size < array.size:
        facts.append(f"{array.size - finite.size:,} not finite")
    return ", ".join(facts)
