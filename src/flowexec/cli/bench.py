"""This module is `flowexec bench`. Its text is made from the same report that `--json` prints."""

from __future__ import annotations

import argparse
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flowexec.cli import array_files, feeding, models, terminal
from flowexec.core.errors import InvalidArgumentError, NotFoundError
from flowexec.core.system import progress
from flowexec.core.system.cores import thread_budget
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.display.trace import Trace
from flowexec.display.trace_summary import by_node, duration, op_label
from flowexec.display.wording import amount, clip, counted
from flowexec.graph.subgraph import nodes_needed_by
from flowexec.graph.tensor import Tensor
from flowexec.session.session import Session

_FEWEST_CALLS, _TRACED_CALLS, _NODES_SHOWN = 3, 3, 10
_WIDEST_CELL = 50


def run(parser: terminal.Parser, words: list[str]) -> None:
    models.add_arguments(parser)
    feeding.add_arguments(parser)
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=_size,
        metavar="NAME=N",
        help="a named size of the inputs that are made up, as in tokens=128; may be repeated",
    )
    parser.add_argument(
        "--seconds", type=terminal.seconds, default=2, help="how long to time it for (default: 2)"
    )
    parser.add_argument("--json", action="store_true", help="print it as JSON, for scripts")
    options = parser.parse_all(words)
    if math.isinf(options.seconds):
        parser.error("--seconds must be finite")
    models.load_libraries(options)
    report = _measure(options)
    terminal.show(json.dumps(report, indent=2).split("\n") if options.json else _lines(report))


def _size(word: str) -> tuple[str, int]:
    name, _, number = models.as_name(word).rpartition("=")
    if not (name and number.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected NAME=N, as in tokens=128, not {word!r}")
    return name, int(number)


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    """Load the model, time its calls, and return the report."""
    start = time.perf_counter()
    model = models.open_model(options)
    load = time.perf_counter() - start
    if not (outputs := list(model.outputs.values())):
        raise InvalidArgumentError("the graph has no likely outputs")
    feeds = _feeds(model, options)
    arrays = list(feeds.values())
    with Session(model.graph) as session:
        start = time.perf_counter()
        function = session.compile(outputs, list(feeds))
        function(*arrays)
        first_call = time.perf_counter() - start
        with progress.shown(f"Timing calls for {options.seconds:g} s"):
            seconds = _timed(lambda: function(*arrays), options.seconds)
        peak = _peak_bytes()  # This is read before tracing adds to it.
        traces = [Trace() for _ in range(_TRACED_CALLS)]
        for trace in traces:
            function(*arrays, trace=trace)
    names = {x: name for name, x in model.inputs.items()}
    return {
        "inputs": [
            {"name": names.get(x, x.name), "dtype": str(x.dtype), "shape": array.shape}
            for x, array in feeds.items()
        ],
        "threads": thread_budget(),
        "load_seconds": load,
        "first_call_seconds": first_call,
        "calls": len(seconds),
        "latency_seconds": {
            name: float(np.percentile(seconds, rank))
            for name, rank in [("min", 0), ("median", 50), ("p99", 99)]
        },
        "peak_bytes": peak,
        "nodes": _costs(min(traces, key=lambda x: x.steps[0].end - x.steps[0].start)),
    }


def _feeds(model: models.Model, options: argparse.Namespace) -> dict[Tensor, Array]:
    """Return the arrays of `--feed`, then the model's defaults, and made-up arrays for the rest."""
    files = feeding.feed_files(model, model.inputs, options.feed)
    feeds = {x: array_files.read_feed(path, x.dtype) for x, path in files.items()}
    needed = set(nodes_needed_by(list(model.outputs.values()), [], set(feeds)))
    rest = {
        name: x
        for name, x in model.inputs.items()
        if x.node in needed and x not in feeds and x.node.op != "PlaceholderWithDefault"
    }
    feeds |= {rest.pop(name): x for name, x in model.defaults.items() if name in rest}
    sizes, known = dict(options.size), {n for x in model.inputs.values() for n in x.shape.names}
    if unknown := sorted(sizes.keys() - known):
        raise NotFoundError(f"no input has a size {unknown[0]!r}; they have {sorted(known)}")
    for x, array in feeds.items():
        for dim, size in zip(x.shape.dims or (), array.shape, strict=False):
            if isinstance(dim, d.Symbolic) and dim.name:
                sizes.setdefault(dim.name, size)
    return feeds | {rest[name]: x for name, x in feeding.made_up(rest, sizes).items()}


def _timed(call: Callable[[], object], limit: float) -> list[float]:
    """Call `call` for `limit` seconds, and at least a few times. Return the time of each call."""
    ticks = [time.perf_counter()]
    while len(ticks) <= _FEWEST_CALLS or ticks[-1] - ticks[0] < limit:
        call()
        ticks.append(time.perf_counter())
    return list(np.diff(ticks))


def _peak_bytes() -> int | None:
    """Return the process's peak resident memory, or None where /proc does not give it.

    `getrusage` is not used, since it may give the peak of the process's parent.
    """
    status = Path("/proc/self/status")
    found = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def _costs(trace: Trace) -> list[dict[str, Any]]:
    """Return each node, or each group that is compiled as one, with the costliest first."""
    rows: list[dict[str, Any]] = [
        {
            "name": spans[0].name,
            "label": op_label(spans[0]),
            "names": spans[0].nodes,
            "ops": spans[0].ops,
            "runs": len(spans),
            "seconds": sum(span.running for span in spans),
            "output_shapes": spans[0].output_shapes,
        }
        for spans in by_node(trace.spans)
    ]
    return sorted(rows, key=lambda row: -row["seconds"])


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield "Inputs:"
    inputs = [(x["name"], f"{x['dtype']}{list(x['shape'])}") for x in report["inputs"]]
    yield from terminal.table(inputs, "  ")
    low, median, high = map(duration, report["latency_seconds"].values())
    runs = f"{counted(report['calls'], 'call')} on {counted(report['threads'], 'thread')}"
    peak = report["peak_bytes"]
    yield from terminal.table(
        [
            ("Load:", duration(report["load_seconds"])),
            ("First call:", duration(report["first_call_seconds"])),
            ("Latency:", f"{median} (fastest {low}, 99th percentile {high}; {runs})"),
            ("Peak memory:", "not known on this system" if peak is None else amount(peak)),
        ]
    )
    total, count = sum(x["seconds"] for x in report["nodes"]), len(report["nodes"])
    rows = [
        (
            f"{x['seconds'] / (total or 1):6.1%}",
            duration(x["seconds"]),
            clip(x["name"], _WIDEST_CELL),
            clip(x["label"], _WIDEST_CELL),
            " ".join(str(list(shape)) for shape in x["output_shapes"][:1]),
        )
        for x in report["nodes"][:_NODES_SHOWN]
    ]
    yield f"Costliest nodes ({len(rows)} of {count:,}; traced, all take {duration(total)}):"
    yield from terminal.table(rows, "  ")
