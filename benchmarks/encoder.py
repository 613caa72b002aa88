"""The MiniLM encoder of the examples, beside ONNX Runtime on the published ONNX form."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from peers import ORT
from rows import Row, race
from timing import in_new_process, seconds_to

import flowexec as fx
from sentence_encoder import encode
from sentence_model import load_model


def _flowexec() -> Any:
    """Gives a function that compiles the encoder."""
    with fx.Graph() as graph:
        inputs = [fx.placeholder("int64", ["batch", "seq"]) for _ in range(2)]
        states = encode(*inputs, load_model())
    return lambda: fx.Session(graph).compile(states, inputs)


def _onnx_runtime() -> Any:
    import onnxruntime
    from encoder_accuracy import ONNX_MODEL
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")

    def load() -> Any:
        session = onnxruntime.InferenceSession(path)
        return lambda ids, mask: session.run(
            ["last_hidden_state"],
            {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)},
        )[0]

    return load


def _tokens(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).integers(1000, 30_000, shape), np.ones(shape, np.int64)


def _seconds_to_first_result(library: Any) -> float:
    prepare = library()
    return seconds_to(lambda: prepare()(*_tokens(1, 16)))


def encoder() -> Iterator[Row]:
    libraries = _flowexec, _onnx_runtime
    functions = [library()() for library in libraries]
    for batch, length in [(1, 16), (8, 128)]:
        ours, theirs = (functools.partial(x, *_tokens(batch, length)) for x in functions)
        yield from race(f"MiniLM, {batch}×{length} tokens", ours, {ORT: theirs}, {ORT: 1 / 1.15})
    ours, theirs = (in_new_process(_seconds_to_first_result, x) for x in libraries)
    yield Row("MiniLM: compile and first call", ours, ORT, theirs, None)
    yield Row("MiniLM: compile and first call", ours, "the limit", 3, 1)
