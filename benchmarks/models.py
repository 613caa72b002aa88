"""ONNX files and SavedModels that the user supplies, each beside its peers.

A model is `NAME.onnx` or a folder `NAME`. Its inputs may be in `NAME.npz` beside it, as arrays
called `0/feed/INPUT`, with `1/feed/INPUT` and so on for more cases. That file may also hold a
`tolerance` for comparing the results. Without it, inputs are made up as `flowexec bench` does, with
`OPEN_SIZE` for each open size but the batch's.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from peers import FASTER, OPENVINO, ORT, TENSORFLOW
from rows import Row, Work, assert_agree, compare, geometric_mean
from timing import Timer, repeated

import flowexec as fx
from flowexec.cli.feeding import made_up

Feeds = dict[str, Any]
# Given some feeds, it returns a call on them, whose results are by name.
Runtime = Callable[[Feeds], Work]
Peers = Mapping[str, Runtime]
Model = Callable[..., Any]

OPEN_SIZE, TOLERANCE = 64, 2e-4


def models(places: Sequence[Path]) -> Iterator[Row]:
    """Each place is a model, or a folder of them."""
    paths = [x for place in places for x in ([place] if _is_model(place) else place.iterdir())]
    paths = sorted(filter(_is_model, paths))
    for is_saved, kind, peer, target in [
        (False, "ONNX files", FASTER, 1),
        (True, "SavedModels", TENSORFLOW, 2),
    ]:
        rows = []
        for path in [x for x in paths if x.is_dir() == is_saved]:
            for row in _cases(path):
                rows.append(row)
                yield row
        if rows:
            yield geometric_mean(f"geometric mean of the {kind}", rows, target)._replace(
                peer_name=peer
            )


def _is_model(path: Path) -> bool:
    return path.suffix == ".onnx" or any(path.glob("saved_model.pb*"))


def _cases(path: Path) -> Iterator[Row]:
    name = path.name.removesuffix(".onnx")
    cases, tolerance = _recorded(path.with_name(f"{name}.npz"))
    try:
        with fx.load_model(path) as model:
            peers = {TENSORFLOW: _tensorflow(path)} if path.is_dir() else onnx_peers(path)
            cases = cases or [_made_up(model.inputs)]
            # A model may have state, so all results are compared before it is called again.
            agreed = [_agreeing(name, model, peers, feeds, tolerance) for feeds in cases]
            for feeds, timers in zip(cases, agreed, strict=True):
                largest = max(feeds.values(), key=np.size, default=0)
                work = f"{name}, {'×'.join(map(str, np.shape(largest)))}" if cases[1:] else name
                yield _fastest(work, model, feeds, timers)
    except fx.OpError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)


def _recorded(path: Path) -> tuple[list[Feeds], float]:
    arrays = dict(np.load(path)) if path.exists() else {}
    cases: defaultdict[str, Feeds] = defaultdict(dict)
    for key, x in arrays.items():
        case, is_feed, name = key.partition("/feed/")
        if is_feed:
            cases[case][name] = x.astype(object) if x.dtype.kind in "SU" else x
    return list(cases.values()), float(arrays.get("tolerance", TOLERANCE))


def _made_up(inputs: Mapping[str, fx.Tensor]) -> Feeds:
    names = {name for x in inputs.values() for name in x.shape.names}
    batches = {name for x in inputs.values() if x.shape for name in x.shape[:1].names}
    return made_up(inputs, dict.fromkeys(names - batches, OPEN_SIZE))


def against_fastest(
    work: str, model: Model, peers: Peers, feeds: Feeds, target: float, tolerance: float = TOLERANCE
) -> Row:
    timers = _agreeing(work, model, peers, feeds, tolerance)
    return _fastest(work, model, feeds, timers)._replace(target=target)


def _fastest(work: str, model: Model, feeds: Feeds, timers: Mapping[str, list[Timer]]) -> Row:
    rows = compare(work, repeated(functools.partial(model, **feeds)), timers, {})
    return min(rows, key=lambda row: row.peer)


def _agreeing(
    work: str, model: Model, peers: Peers, feeds: Feeds, tolerance: float
) -> dict[str, list[Timer]]:
    """The results must agree with the first peer's. Another that fails or differs is left out."""
    results, timers = model(**feeds), {}
    for peer, runtime in peers.items():
        try:
            expected = (theirs := runtime(feeds))()
            for name in results if timers else expected:  # The first peer says what is due.
                assert_agree(results[name], expected[name], peer, tolerance)
            timers[peer] = [repeated(theirs)]
        except (AssertionError, KeyError, RuntimeError) as error:
            if not timers:
                raise
            print(f"{peer} is left out of {work}: {str(error).strip()[:200]}", file=sys.stderr)
    return timers


def onnx_peers(path: Path | str) -> dict[str, Runtime]:
    return {name: load(path) for name, load in ONNX_PEERS.items()}


def _onnx_runtime(path: Path | str) -> Runtime:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: lambda: dict(zip(names, session.run(names, feeds), strict=True))


def _openvino(path: Path | str) -> Runtime:
    import openvino

    @functools.cache
    def request() -> Any:
        # Left to itself, it computes in 16 bits on a CPU that has them.
        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return model.create_infer_request()

    return lambda feeds: functools.partial(request().infer, feeds)


ONNX_PEERS = {ORT: _onnx_runtime, OPENVINO: _openvino}


def _tensorflow(path: Path) -> Runtime:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))

    def runtime(feeds: Feeds) -> Work:
        tensors = {name: tf.constant(x) for name, x in feeds.items()}
        return lambda: loaded.signatures["serving_default"](**tensors)

    return runtime
