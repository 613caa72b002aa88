"""SavedModels that Keras and TensorFlow export, against their own results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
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


# Keras warns so of its own recurrent layers as it traces them.
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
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
def test_an_exported_model_agrees_with_keras(tmp_path, network, shape, dtype, inferred):
    keras.utils.set_random_seed(0)
    given = keras.Input(shape, dtype=dtype, name="x")
    original = keras.Model(given, network(given))
    original.export(str(tmp_path), verbose=False)
    with fx.load_model(tmp_path) as model, model.with_options(optimize=False) as plain:
        assert model.outputs["output_0"].shape == ("x_0", *inferred)
        for batch in (1, 3):
            x = np.random.default_rng(batch).uniform(0, 4, (batch, *shape)).astype(dtype)
            want = np.asarray(original(x))
            for got in (model(x), plain(x)):
                np.testing.assert_allclose(got["output_0"], want, rtol=1e-4, atol=1e-4, strict=True)


def assert_agrees(folder, **feeds):
    """Each runs twice, since a signature may keep state."""
    loaded = tf.saved_model.load(str(folder))
    with fx.load_model(folder) as model:
        for _ in range(2):
            wanted = loaded.signatures["serving_default"](
                **tf.nest.map_structure(tf.constant, feeds)
            )
            results = model(**feeds)
            assert results.keys() == wanted.keys()
            for name, want in wanted.items():
                if want.dtype.is_floating:
                    np.testing.assert_allclose(results[name], want, rtol=1e-4, atol=1e-4)
                else:
                    assert results[name].tolist() == np.asarray(want.numpy()).tolist()


def test_layers_that_are_random_in_inference_draw_the_same_numbers(tmp_path):
    x = given = keras.Input((6, 6, 3), name="x")
    for layer in layers.RandomFlip(), layers.RandomRotation(0.2), layers.GaussianNoise(0.1):
        x = layer(x, training=True)
    keras.Model(given, x).export(str(tmp_path), verbose=False)
    assert_agrees(tmp_path, x=np.random.default_rng(0).random((4, 6, 6, 3), "float32"))


def test_tables_strings_state_and_a_checkpoint_in_slices(tmp_path):
    (tmp_path / "words.txt").write_bytes(b"a\t5\r\nb\t7\r\n")
    lookup, module = tf.lookup, tf.Module()
    module.tables = [
        lookup.StaticHashTable(
            lookup.TextFileInitializer(
                str(tmp_path / "words.txt"), tf.string, 0, dtype, column, value_index_offset=3
            ),
            -1,
        )
        for dtype, column in [(tf.int64, 1), (tf.int64, -1), (tf.int32, 1)]
    ]
    module.mutable = lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 1.0])
    module.mutable.insert(["b"], [[2.0, 3.0]])
    module.weights = tf.Variable(np.random.default_rng(0).random((300, 70), "float32"))
    module.names, module.calls = tf.Variable(["", "é" * 99]), tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(words):
        found = [table.lookup(words) for table in [*module.tables, module.mutable]]
        return *found, module.weights + 0, tf.identity(module.names), module.calls.assign_add(1)

    policy = tf.train.experimental.MaxShardSizePolicy(20_000)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    tf.saved_model.save(module, str(tmp_path / "saved"), serve, options)
    assert_agrees(tmp_path / "saved", words=np.array([b"a", b"b", b"c"], object))


@pytest.mark.parametrize("as_text", [False, True])
def test_a_graph_that_was_trained_in_a_session(tmp_path, as_text):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", [None, 4])
        w = v1.get_variable(
            "w", [4, 4], partitioner=v1.fixed_size_partitioner(2), use_resource=False
        )
        b = v1.get_variable("b", [4], use_resource=True)

        def step(i, y):
            return i + 1, tf.cond(i > 0, lambda: tf.tanh(y + b) * y, lambda: y)

        _, y = tf.while_loop(lambda i, y: i < 3, step, [0, x @ w])
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.save(as_text)
        rows = np.random.default_rng(0).random((3, 4), "float32")
        want = session.run(y, {x: rows})
    np.testing.assert_allclose(fx.load_model(tmp_path / "saved")(rows)["y"], want, atol=1e-5)
