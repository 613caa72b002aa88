"""ONNX files and SavedModels that the user supplies, each beside its own runtime.

A model is `NAME.onnx` or a folder `NAME`. Its inputs are in `NAME.npz` beside it, as arrays called
`0/feed/INPUT`. That file may also hold a `tolerance` for comparing the results.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from peers import ORT, TENSORFLOW
from rows import Row, Work, assert_agree, compare
from timing import repeated

import flowexec as fx

FEED = "0/feed/"


def models(folders: Sequence[Path]) -> Iterator[Row]:
    for record in sorted(path for folder in folders for path in folder.glob("*.npz")):
        arrays = np.load(record)
        feeds = {key.removeprefix(FEED): arrays[key] for key in arrays if key.startswith(FEED)}
        feeds = {name: x.astype(object) if x.dtype.kind in "SU" else x for name, x in feeds.items()}
        if (path := record.with_suffix("")).is_dir():
            peer, theirs = TENSORFLOW, _on_tensorflow(path, feeds)
        else:
            peer, theirs = ORT, _on_onnx_runtime(path := record.with_suffix(".onnx"), feeds)
        with fx.load_model(path) as model:
            ours = functools.partial(model, **feeds)
            results, expected = ours(), theirs()
            for name, want in expected.items():
                assert_agree(results[name], want, peer, float(arrays.get("tolerance", 2e-4)))
            yield from compare(record.stem, repeated(ours), {peer: [repeated(theirs)]}, {})


def _on_onnx_runtime(path: Path, feeds: dict[str, Any]) -> Work:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, feeds), strict=True))


def _on_tensorflow(path: Path, feeds: dict[str, Any]) -> Work:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    tensors = {name: tf.constant(x) for name, x in feeds.items()}
    return lambda: loaded.signatures["serving_default"](**tensors)
