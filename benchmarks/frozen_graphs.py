"""Frozen GraphDefs that the user supplies, beside TensorFlow.

A graph is fed random numbers, with 1 for each unknown size, and its likely outputs are fetched.
To choose those, put an `index.json` beside it: `{"graphs": [{"file": "a.pb", "feeds": [names],
"fetches": [names], "data": "a.npz"}]}`, where the arrays are `run0_feed0`, `run0_feed1` and so on.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers
from peers import FASTER, TENSORFLOW, XLA
from rows import Row, Work, geometric_mean, race
from timing import in_new_process, seconds_to

import flowexec as fx
from flowexec.graph.endpoints import inputs_of, likely_outputs


class _Case(NamedTuple):
    path: Path
    feeds: list[str]
    arrays: list[np.ndarray]
    fetches: list[str]


def frozen_graphs(places: Sequence[Path]) -> Iterator[Row]:
    """`places` are files, or folders of them."""
    by_peer = defaultdict(list)
    for place in places:
        for path in (
            sorted([*place.glob("*.pb"), *place.glob("*.pbtxt")]) if place.is_dir() else [place]
        ):
            try:
                rows = list(_rows(_case(path)))
            except Exception as error:  # TensorFlow raises many kinds, and the rest can still run.
                print(f"{path} was not timed: {error}", file=sys.stderr)
                continue
            by_peer[TENSORFLOW].append(rows[0])
            by_peer["fastest"].append(
                min(rows[:-1], key=lambda row: row.peer)._replace(peer_name=FASTER)
            )
            yield from rows
    for rows in by_peer.values():
        yield geometric_mean(f"geometric mean of those {len(rows)} graphs", rows, 1)


def _case(path: Path) -> _Case:
    index = path.with_name("index.json")
    for entry in json.loads(index.read_bytes())["graphs"] if index.exists() else ():
        if entry["file"] == path.name:
            data = np.load(path.with_name(entry["data"]))
            arrays = [data[f"run0_feed{i}"] for i in range(len(entry["feeds"]))]
            return _Case(path, entry["feeds"], arrays, entry["fetches"])
    graph, rng = fx.import_graph_def(path), np.random.default_rng(0)
    inputs = [x for x in inputs_of(graph) if x.node.op == "Placeholder"]
    if unranked := [x.name for x in inputs if x.shape.rank is None]:
        raise ValueError(f"the shape of {unranked[0]} is unknown; give its data in an index.json")
    arrays = [rng.random([size or 1 for size in x.shape.as_list()]).astype(x.dtype) for x in inputs]
    return _Case(path, [x.name for x in inputs], arrays, [x.name for x in likely_outputs(graph)])


def _rows(case: _Case) -> Iterator[Row]:
    function = fx.Session(fx.import_graph_def(case.path)).compile(case.fetches, case.feeds)
    graph_def = _graph_def(case.path)
    others = {TENSORFLOW: _session(graph_def, case), XLA: _with_xla(graph_def, case)}
    yield from race(case.path.stem, lambda: function(*case.arrays), others, {})
    ours, theirs = (in_new_process(x, case) for x in (_our_first_call, _their_first_call))
    yield Row(f"{case.path.stem}: compile and first call", ours, TENSORFLOW, theirs, None)


def _our_first_call(case: _Case) -> float:
    session = fx.Session(fx.import_graph_def(case.path))
    return seconds_to(lambda: session.compile(case.fetches, case.feeds)(*case.arrays))


def _their_first_call(case: _Case) -> float:
    graph = _imported(_graph_def(case.path))
    return seconds_to(lambda: peers.session_callable(graph, case.feeds, case.fetches)(*case.arrays))


def _graph_def(path: Path) -> Any:
    import tensorflow as tf
    from google.protobuf import text_format

    if path.suffix == ".pbtxt":
        graph_def = text_format.Parse(path.read_text("utf-8-sig"), tf.compat.v1.GraphDef())
    else:
        graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    for node in graph_def.node:
        node.device = ""
    return graph_def


def _imported(graph_def: Any) -> Any:
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def _session(graph_def: Any, case: _Case) -> Work:
    function = peers.session_callable(_imported(graph_def), case.feeds, case.fetches)
    return lambda: function(*case.arrays)


def _with_xla(graph_def: Any, case: _Case) -> list[Work]:
    """Nothing, for a graph that XLA refuses."""
    import tensorflow as tf

    def model(*inputs: Any) -> Any:
        return tf.import_graph_def(
            graph_def, dict(zip(case.feeds, inputs, strict=True)), case.fetches
        )

    tensors = list(map(tf.constant, case.arrays))
    try:
        function = tf.function(model, jit_compile=True, autograph=False).get_concrete_function(
            *tensors
        )
        function(*tensors)
    except (tf.errors.OpError, ValueError):
        return []
    return [lambda: function(*tensors)]
