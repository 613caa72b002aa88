"""Models on a GPU, beside CuPy by hand. Both take their input there, and finish it there."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import peers
from chains import chain
from rows import Row, Work, assert_agree, compare
from small_models import perceptron, perceptron_layers
from timing import repeated

import flowexec as fx
from flowexec.devices import find_gpu
from sentence_encoder import encode
from sentence_model import Model, load_model

CUPY = "CuPy by hand"


class Contest(NamedTuple):
    ours: Work
    by_hand: Work


def _contest(model: Callable[..., Any], by_hand: Callable[..., Any], *data: np.ndarray) -> Contest:
    gpu = find_gpu("GPU")
    arrays = list(map(gpu.upload, data))
    with fx.Graph() as graph:
        inputs = [fx.placeholder(x.dtype, x.shape) for x in data]
        function = fx.Session(graph, device="GPU").compile(model(*inputs), inputs, to_host=False)

    def theirs() -> Any:
        result = by_hand(*arrays)
        gpu.wait()
        return result

    contest = Contest(functools.partial(function, *arrays), theirs)
    assert_agree(*(gpu.download(work()) for work in contest), CUPY)
    return contest


def chain_contest(size: int) -> Contest:
    model: peers.Model = chain(12)
    data = np.random.default_rng(2).standard_normal(size, np.float32)
    return _contest(
        functools.partial(model, fx), functools.partial(model, find_gpu("GPU").xp), data
    )


def perceptron_contest(batch: int, width: int) -> Contest:
    gpu = find_gpu("GPU")
    layers = [list(map(gpu.upload, layer)) for layer in perceptron_layers(width)]

    def by_hand(x: Any) -> Any:
        for weights, bias in layers:
            x = gpu.xp.maximum(x @ weights + bias, 0)
        return x

    data = np.random.default_rng(0).standard_normal((batch, width), np.float32)
    return _contest(functools.partial(perceptron(width), fx), by_hand, data)


def encoder_contest(model: Model, batch: int, length: int) -> Contest:
    ids = np.random.default_rng(0).integers(0, model.size("vocab_size"), (batch, length))
    ours = functools.partial(encode, model=model)
    return _contest(ours, _encoder_by_hand(model), ids, np.ones_like(ids))


def _encoder_by_hand(model: Model) -> Callable[..., Any]:
    gpu, heads = find_gpu("GPU"), model.size("num_attention_heads")
    cp, erf = gpu.xp, importlib.import_module("cupyx.scipy.special").erf
    w = {name: gpu.upload(x.astype(np.float32)) for name, x in model.weights.items()}

    def dense(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        x = x - x.mean(-1, keepdims=True)
        x /= cp.sqrt((x * x).mean(-1, keepdims=True) + model.config["layer_norm_eps"])
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    def attend(x: Any, penalty: Any, name: str) -> Any:
        query, key, value = (
            dense(x, f"{name}.{part}").reshape(*penalty.shape[::3], heads, -1).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(2, 3) / math.sqrt(key.shape[3]) + penalty
        shares = cp.exp(scores - scores.max(-1, keepdims=True))
        return (shares / shares.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(x.shape)

    def by_hand(ids: Any, mask: Any) -> Any:
        penalty = cp.where(mask[:, None, None], np.float32(0), np.finfo(np.float32).min)
        x = w["embeddings.word_embeddings.weight"][ids]
        x += w["embeddings.token_type_embeddings.weight"][0]
        x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x = norm(x.reshape(ids.size, -1), "embeddings")
        for index in range(model.size("num_hidden_layers")):
            layer = f"encoder.layer.{index}"
            mixed = attend(x, penalty, f"{layer}.attention.self")
            x = norm(
                x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output"
            )
            wide = dense(x, f"{layer}.intermediate.dense")
            wide *= 0.5 * (1 + erf(wide / math.sqrt(2)))
            x = norm(x + dense(wide, f"{layer}.output.dense"), f"{layer}.output")
        return x.reshape(*ids.shape, -1)

    return by_hand


def _row(work: str, contest: Contest, target: float) -> Iterator[Row]:
    peer = {CUPY: [repeated(contest.by_hand)]}
    return compare(f"GPU: {work}", repeated(contest.ours), peer, {CUPY: target})


def gpu() -> Iterator[Row]:
    try:
        find_gpu("GPU")
    except fx.OpError:
        return
    yield from _row("12 ops on 4M floats", chain_contest(4 * 2**20), 3)
    for batch, width in [(1, 256), (64, 512)]:
        work = f"4-layer MLP, batch {batch} × width {width}"
        yield from _row(work, perceptron_contest(batch, width), 1)
    model = load_model()
    for batch, length in [(1, 16), (8, 128)]:
        yield from _row(
            f"MiniLM, {batch}×{length} tokens", encoder_contest(model, batch, length), 1
        )
