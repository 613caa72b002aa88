"""Models that are written once, for all the peers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import peers
from peers import NUMPY, ORT, TENSORFLOW, XLA
from rows import Row, Work, race


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _against_all(
    work: str, model: peers.Model, data: np.ndarray, targets: Mapping[str, float], **more: Work
) -> Iterator[Row]:
    others = {
        ORT: peers.onnx_runtime(model, data),
        TENSORFLOW: peers.tensorflow(model, data),
        XLA: peers.tensorflow_function(model, data),
        NUMPY: peers.numpy_by_hand(model, data),
    }
    return race(work, peers.flowexec_compiled(model, data), others | more, targets)


def mixed_ops() -> Iterator[Row]:
    blocks = [
        (_normal(i, 16, 16) / 4, _normal(i + 99, 16), _normal(i + 999, 32, 16) / 8)
        for i in range(20)
    ]

    def model(m: Any, x: Any) -> Any:
        for first, bias, second in blocks:  # of ten ops each
            hidden = m.relu(x @ first + bias)
            shares = m.reshape(m.softmax(m.reshape(hidden, [16, 8])), [8, 16])
            mixed = m.concat([shares, x], axis=1) @ second
            x = mixed + m.sum(shares, axis=1, keepdims=True)
        return x

    data = _normal(0, 8, 16)
    more = {"Dask": peers.dask(model, data), "Hamilton": peers.hamilton(model, data)}
    return _against_all("200 small mixed ops", model, data, {ORT: 1}, **more)


def normalisations() -> Iterator[Row]:
    data, gain, bias = _normal(0, 4096, 1024), _normal(1, 1024), _normal(2, 1024)

    def layer_norm(m: Any, x: Any) -> Any:
        centred = x - m.mean(x, axis=-1, keepdims=True)
        variance = m.mean(centred * centred, axis=-1, keepdims=True)
        return centred / m.sqrt(variance + 1e-5) * gain + bias

    def softmax(m: Any, x: Any) -> Any:
        raised = m.exp(x - m.max(x, axis=-1, keepdims=True))
        return raised / m.sum(raised, axis=-1, keepdims=True)

    targets = dict.fromkeys([ORT, TENSORFLOW, XLA], 1)
    yield from _against_all("layer norm from primitives, 4096×1024", layer_norm, data, targets)
    yield from _against_all("softmax from primitives, 4096×1024", softmax, data, targets)


def perceptron_layers(width: int) -> list[tuple[np.ndarray, np.ndarray]]:
    scale = np.float32(2 / width) ** 0.5
    return [(_normal(i, width, width) * scale, _normal(i + 99, width)) for i in range(4)]


def perceptron(width: int) -> peers.Model:
    layers = perceptron_layers(width)

    def model(m: Any, x: Any) -> Any:
        for weights, bias in layers:
            x = m.relu(x @ weights + bias)
        return x

    return model


def perceptrons() -> Iterator[Row]:
    for batch, width in [(1, 256), (64, 512)]:
        work = f"4-layer MLP, batch {batch} × width {width}"
        yield from _against_all(work, perceptron(width), _normal(0, batch, width), {ORT: 1})
