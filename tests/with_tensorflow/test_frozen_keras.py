"""Keras models, exported and then frozen as examples/freeze.py does it."""

import keras
import numpy as np
import pytest
from freeze import freeze
from keras import layers

import flowexec as fx


def convolutional(x):
    x = layers.Resizing(9, 9, antialias=True)(x)
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", dilation_rate=2)(x))
    x = layers.GroupNormalization(2)(layers.SeparableConv2D(4, 3, activation="gelu")(x))
    return layers.Conv2DTranspose(2, 3, 2)(layers.MaxPooling2D()(x))


def recurrent_with_a_mask(x):
    x = layers.Embedding(4, 3, mask_zero=True)(x)
    return layers.GRU(2)(layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x))


def attention(x):
    attended = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    return layers.Dense(3, "softmax")(layers.LayerNormalization()(x + attended))


def binned_features(x):
    return layers.CategoryEncoding(4, "count")(layers.Discretization([0.5, 1.0, 2.5])(x))


def spectrogram(x):
    return layers.MelSpectrogram(64, 32, num_mel_bins=8, power_to_db=False)(x)


@pytest.mark.parametrize(
    ("network", "shape", "dtype", "inferred"),
    [
        (convolutional, (12, 14, 3), "float32", [7, 7, 2]),
        (recurrent_with_a_mask, (6,), "int32", [2]),
        (attention, (5, 8), "float32", [5, 3]),
        (binned_features, (5,), "float32", [4]),
        (spectrogram, (256,), "float32", [8, 9]),
    ],
)
def test_a_frozen_model_agrees_with_keras(tmp_path, network, shape, dtype, inferred):
    keras.utils.set_random_seed(0)
    given = keras.Input(shape, dtype=dtype, name="x")
    model = keras.Model(given, network(given))
    model.export(str(tmp_path / "saved"), verbose=False)
    (name,) = freeze(tmp_path / "saved", tmp_path / "model.pb")
    graph = fx.import_graph_def(tmp_path / "model.pb")
    y = graph.tensor(name)
    assert y.shape.as_list() == [None, *inferred]
    with fx.Session(graph) as session, fx.Session(graph, optimize=False) as plain:
        compiled = session.compile(y, ["x"])
        for batch in (1, 3):
            x = np.random.default_rng(batch).uniform(0, 4, (batch, *shape)).astype(dtype)
            want = np.asarray(model(x))
            for got in (session.run(y, {"x": x}), compiled(x), plain.run(y, {"x": x})):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
