"""MiniLM's published ONNX file, as flowexec loads it and on ONNX Runtime."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from peers import ORT
from rows import Row, race
from timing import in_new_process, seconds_to

import flowexec as fx
from sentence_model import DEFAULT_MODEL, ENCODER


def _feeds(ids: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _flowexec() -> Any:
    """Return a function that loads the encoder."""
    path = hf_hub_download(DEFAULT_MODEL, ENCODER)

    def load() -> Any:
        model = fx.load_model(path)
        return lambda *tokens: model(**_feeds(*tokens))["last_hidden_state"]

    return load


def _onnx_runtime() -> Any:
    import onnxruntime

    path = hf_hub_download(DEFAULT_MODEL, ENCODER)

    def load() -> Any:
        session = onnxruntime.InferenceSession(path)
        return lambda *tokens: session.run(["last_hidden_state"], _feeds(*tokens))[0]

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
    yield Row("MiniLM: load and first call", ours, ORT, theirs, None)
    yield Row("MiniLM: load and first call", ours, "the limit", 3, 1)
