"""Models on a GPU, beside PyTorch, JAX and CuPy. Inputs and results stay on the device."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from chains import chain
from gpu_peers import Flowexec, Library, Model, Weights, installed_peers
from rows import Row, Work, compare
from small_models import perceptron_layers
from timing import repeated

import flowexec as fx
from flowexec.devices import find_gpu

ROUNDS = 5
# The norm of a difference, over that of our result. TF32 would be off by some 3e-4.
TOLERANCES = {"float32": 2e-5, "float16": 1e-2}


class Contest(NamedTuple):
    model: Model
    weights: Weights
    inputs: Sequence[np.ndarray]


class EncoderSize(NamedTuple):
    """The defaults are MiniLM's."""

    layers: int = 6
    width: int = 384
    heads: int = 12
    inner: int = 1536
    vocabulary: int = 30522


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def chain_contest(size: int) -> Contest:
    model = chain(12)
    return Contest(lambda m, w, x: model(m, x), {}, [_normal(2, size)])


def layer_norm_contest(rows: int, width: int) -> Contest:
    weights = {"gain": _normal(1, width), "bias": _normal(2, width)}
    data = _normal(0, rows, width)
    return Contest(lambda m, w, x: m.layer_norm(x, w["gain"], w["bias"]), weights, [data])


def softmax_contest(rows: int, width: int) -> Contest:
    return Contest(lambda m, w, x: m.softmax(x), {}, [_normal(0, rows, width)])


def perceptron_contest(batch: int, width: int) -> Contest:
    layers, weights = perceptron_layers(width), {}
    for index, layer in enumerate(layers):
        weights[f"{index}.weight"], weights[f"{index}.bias"] = layer

    def model(m: Library, w: Any, x: Any) -> Any:
        for index in range(len(layers)):
            x = m.relu(m.dense(x, w[f"{index}.weight"], w[f"{index}.bias"]))
        return x

    return Contest(model, weights, [_normal(0, batch, width)])


def _encoder_weights(size: EncoderSize, length: int, dtype: str) -> Weights:
    rng, width = np.random.default_rng(0), size.width
    weights = {
        "words": rng.standard_normal((size.vocabulary, width)),
        "places": rng.standard_normal((length, width)),
    }
    shapes = {"input": (width,)}
    for index in range(size.layers):
        shapes |= {f"{index}.{x}": (width, width) for x in ("query", "key", "value", "mix")}
        shapes |= {f"{index}.up": (width, size.inner), f"{index}.down": (size.inner, width)}
        shapes |= {f"{index}.{x}": (width,) for x in ("attended", "output")}
    for name, shape in shapes.items():
        is_gain = len(shape) == 1
        weights[f"{name}.weight"] = rng.normal(is_gain, shape[0] ** -0.5, shape)
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[-1])
    return {name: x.astype(dtype) for name, x in weights.items()}


def encoder_contest(size: EncoderSize, batch: int, length: int, dtype: str) -> Contest:
    """A BERT encoder with random weights, on texts that need no padding."""

    def model(m: Library, w: Any, ids: Any) -> Any:
        def dense(x: Any, name: str) -> Any:
            return m.dense(x, w[f"{name}.weight"], w[f"{name}.bias"])

        def norm(x: Any, name: str) -> Any:
            return m.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])

        def by_head(x: Any, name: str) -> Any:
            return dense(x, name).reshape(batch, length, size.heads, -1).swapaxes(1, 2)

        x = norm((m.look_up(w["words"], ids) + w["places"]).reshape(-1, size.width), "input")
        for index in range(size.layers):
            mixed = m.attention(*[by_head(x, f"{index}.{y}") for y in ("query", "key", "value")])
            joined = mixed.swapaxes(1, 2).reshape(-1, size.width)
            x = norm(x + dense(joined, f"{index}.mix"), f"{index}.attended")
            x = norm(x + dense(m.gelu(dense(x, f"{index}.up")), f"{index}.down"), f"{index}.output")
        return x

    ids = np.random.default_rng(1).integers(0, size.vocabulary, (batch, length), np.int32)
    return Contest(model, _encoder_weights(size, length, dtype), [ids])


def checked_ways(contest: Contest, peers: Sequence[Library]) -> tuple[Work, dict[str, list[Work]]]:
    """Return our call and each peer's calls, once they are seen to give the same result."""
    [ours] = Flowexec().ways(*contest)
    expected = Flowexec().download(ours())
    theirs = {}
    for peer in peers:
        theirs[peer.name] = peer.ways(*contest)
        for way in theirs[peer.name]:
            way(), way()  # PyTorch replays a CUDA graph from the third call.
            got = peer.download(way())
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), peer.name
            wide = expected.astype(np.float64)
            error = np.linalg.norm(got - wide) / np.linalg.norm(wide)
            assert error < TOLERANCES[got.dtype.name], f"{peer.name} differs by {error:.2g}"
    return ours, theirs


def contests() -> Iterator[tuple[str, Contest, float]]:
    """Yield each work's name, its contest, and the least that a peer's time ÷ ours should be."""
    yield "12 ops on 4M floats", chain_contest(4 * 2**20), 1
    yield "layer norm, 32768×1024", layer_norm_contest(32768, 1024), 1
    yield "softmax, 32768×1024", softmax_contest(32768, 1024), 1
    yield "4-layer MLP, 64×512", perceptron_contest(64, 512), 1
    for batch, length, dtype, target in [
        (1, 16, "float32", 1),
        (8, 128, "float32", 1 / 1.5),
        (64, 128, "float16", 1 / 1.5),
    ]:
        contest = encoder_contest(EncoderSize(), batch, length, dtype)
        yield f"encoder, {batch}×{length} tokens, {dtype}", contest, target


def race(work: str, contest: Contest, target: float, peers: Sequence[Library]) -> Iterator[Row]:
    ours, theirs = checked_ways(contest, peers)
    timers = {name: list(map(repeated, ways)) for name, ways in theirs.items()}
    targets = dict.fromkeys(timers, target)
    return compare(f"GPU: {work}", repeated(ours), timers, targets, rounds=ROUNDS)


def gpu() -> Iterator[Row]:
    try:
        find_gpu("GPU")
    except fx.OpError:
        return
    peers = installed_peers()
    for work, contest, target in contests():
        yield from race(work, contest, target, peers)
