"""Keras's preprocessing layers and TensorFlow's functions on text, sparse tensors and signals."""

import asyncio

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import flowexec as fx
from support.policies import LONG

TEXTS = np.array([x.encode() for x in ["The cat, sat!", "", "Très  bien", "a b c d e f g"]], object)
IDS = np.array([[1, 0, 3], [0, 0, 0], [2, 2, 1], [3, 0, 0]])
WAVES = np.random.default_rng(0).normal(size=(4, 256)).astype("float32")
TABLE = np.arange(16, dtype="float32").reshape(8, 2)
strings, signal = tf.strings, tf.signal


def tokens(x):
    words = strings.split(strings.regex_replace(strings.lower(x), "[[:punct:]]", ""))
    return strings.to_hash_bucket_fast(words, 8)


def bigrams(x):
    return strings.to_hash_bucket_fast(strings.ngrams(strings.split(x), [1, 2]), 8)


def counted(ragged):
    return tf.math.bincount(ragged, minlength=8, maxlength=8, axis=-1, dtype=tf.int64)


def mfccs(x):
    spectrum = tf.abs(signal.stft(x, 64, 32))
    mel = spectrum @ signal.linear_to_mel_weight_matrix(6, 33)
    return signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3))


# These treat each row by itself, and give each the same width.
BY_ROW = {
    "padded tokens": (lambda x: tokens(x).to_tensor(shape=[None, 5]), TEXTS),
    "bag of words": (lambda x: counted(tokens(x)), TEXTS),
    "bag of bigrams": (lambda x: counted(bigrams(x)), TEXTS),
    "code points": (
        lambda x: strings.unicode_decode(x, "UTF-8").to_tensor(0, shape=[None, 6]),
        TEXTS,
    ),
    "hashing": (layers.Hashing(5, mask_value=""), TEXTS),
    "salted hashing": (layers.Hashing(5, salt=[3, 4]), IDS),
    "hashing to one hot": (layers.Hashing(5, output_mode="one_hot"), TEXTS[:, None]),
    "multi hot": (layers.CategoryEncoding(4, "multi_hot"), IDS),
    "counts": (layers.CategoryEncoding(4, "count"), IDS),
    "crossing": (lambda x: layers.HashedCrossing(7)((x, strings.upper(x))), TEXTS[:, None]),
    "joined": (lambda x: strings.reduce_join(strings.as_string(x), 1, separator="-") + "!", IDS),
    "mfccs": (mfccs, WAVES),
    "2-D transforms": (lambda x: signal.irfft2d(signal.rfft2d(tf.reshape(x, [-1, 16, 16]))), WAVES),
}
OTHERS = {
    "longest row": (lambda x: tokens(x).to_tensor(), TEXTS),
    "characters": (lambda x: strings.unicode_split(x, "UTF-8").to_tensor(), TEXTS),
    "bytes": (lambda x: tf.sparse.to_dense(strings.bytes_split(x).to_sparse()), TEXTS),
    "rejoined": (lambda x: strings.reduce_join(strings.split(x)[:, :2], -1, separator="_"), TEXTS),
    "ragged concat": (lambda x: tf.concat([tokens(x), bigrams(x)], 1).to_tensor(-1), TEXTS),
    "ragged mean": (lambda x: tf.reduce_sum(tf.gather(TABLE, tokens(x)), 1), TEXTS),
    "embedding column": (
        lambda x: tf.nn.safe_embedding_lookup_sparse(TABLE, tf.sparse.from_dense(x)),
        IDS,
    ),
    "indicator column": (lambda x: tf.sparse.to_indicator(tokens(x).to_sparse(), 8), TEXTS),
    "inverse stft": (lambda x: signal.inverse_stft(signal.stft(x, 64, 16), 64, 16), WAVES),
    "frames": (lambda x: signal.overlap_and_add(signal.frame(x, 7, 3, True), 3), WAVES),
    "dct": (lambda x: signal.idct(signal.dct(signal.dct(x, 1), 4), norm="ortho") / 1e3, WAVES),
    "mdct": (lambda x: signal.mdct(x, 16, signal.kaiser_bessel_derived_window), WAVES),
}


def imported(fn, example):
    spec = tf.TensorSpec([None, *example.shape[1:]], tf.as_dtype(example.dtype))
    concrete = tf.function(lambda x: fn(x), autograph=False).get_concrete_function(spec)
    graph_def, name = concrete.graph.as_graph_def().SerializeToString(), concrete.outputs[0].name

    def build(x):
        return fx.import_graph_def(graph_def, input_map={"x": x}, prefix="f").tensor(f"f/{name}")

    return build, concrete(tf.constant(example)).numpy()


def assert_agrees(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)
    else:
        assert got.tolist() == want.tolist()


@pytest.mark.parametrize("name", BY_ROW | OTHERS)
def test_a_function_agrees_with_tensorflow(session, name):
    fn, example = (BY_ROW | OTHERS)[name]
    build, want = imported(fn, example)
    y = build(x := fx.placeholder(example.dtype, ["batch", *example.shape[1:]]))
    assert_agrees(session.run(y, {x: example}), want)
    if name == "crossing":  # The cross of no rows has no columns either.
        assert str(y.shape) == "[batch, min(batch, 1)]"
    elif name in BY_ROW:
        assert y.shape == ["batch", *want.shape[1:]]


@pytest.mark.parametrize("name", BY_ROW)
async def test_a_function_of_each_row_can_be_batched(session, name):
    fn, example = BY_ROW[name]
    build, want = imported(fn, example)
    x = fx.placeholder(example.dtype, ["batch", *example.shape[1:]])
    y = fx.batched(build, [x], len(example), LONG)
    parts = await asyncio.gather(
        *(session.run_async(y, {x: part}) for part in np.split(example, 4))
    )
    assert_agrees(np.concatenate(parts), want)
