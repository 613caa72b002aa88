"""`fx.batched` follows the rows through strings, and through the ragged tensors made of them."""

import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.ops import refused
from support.policies import LONG
from support.text import node

TEXTS = np.array(["The cat sat", "", "é b", "a b c d e"], object)
NONE = np.zeros(0, "int64")
BY_SPLITS = {"row_partition_types": ["ROW_SPLITS"]}


class Words:
    """A ragged tensor of words, with the nodes that TensorFlow makes for its parts."""

    def __init__(self, x):
        self.indices, self.values, self.shape = node("StringSplitV2", *node("StringLower", x), "")
        self.rows, self.row_ids = self.shape[0], self.indices[:, 0]
        (self.ids,) = node("StringToHashBucketFast", self.values, num_buckets=8)

    def splits(self, **how):
        ids, size = fx.reshape(fx.cast(self.row_ids, "int32"), [-1]), fx.cast(self.rows, "int32")
        (lengths,) = node("DenseBincount", ids, size, NONE, **how)
        return fx.concat([np.int64([0]), fx.cumsum(lengths, 0)], 0)

    def padded(self, values, width=3, default=0):
        kinds = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
        inputs = [-1, width], values, default, self.rows, self.row_ids
        return node("RaggedTensorToTensor", *inputs, row_partition_types=kinds)[0]

    def bag_of_bigrams(self, pad_width):
        how = {"separator": " ", "left_pad": "", "right_pad": "", "preserve_short_sequences": True}
        how |= {"ngram_widths": [2], "pad_width": pad_width}
        ngrams, splits = node("StringNGrams", self.values, self.splits(), **how)
        (ids,) = node("StringToHashBucketFast", ngrams, num_buckets=8)
        return node("RaggedBincount", splits, ids, 8, NONE)[0]


def on_words(fn):
    return lambda x: fn(Words(x))


def round_trip(x):
    splits, points = node("UnicodeDecode", x, input_encoding="UTF-8")
    return node("UnicodeEncode", points + 1, splits, output_encoding="UTF-8")[0]


def crossed(x):
    how = {"N": 0, "sparse_types": [], "dense_types": ["object"] * 2}
    indices, values, shape = node("SparseCrossV2", x[:, None], x[:, None], "|", **how)
    return node("SparseToDense", indices, shape, values, "")[0]


def parsed(x, shape):
    blank, keys = node("RegexReplace", x, ".", "")[0], np.empty(0, object)
    how = {"num_sparse": 0, "sparse_types": [], "ragged_value_types": [], "ragged_split_types": []}
    return node("ParseExampleV2", blank, keys, keys, ["k"], keys, [7], dense_shapes=[shape], **how)[
        0
    ]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: node("StringJoin", x, *node("AsString", *node("StringLength", x)))[0],
        on_words(lambda w: w.padded(fx.where(w.ids == 0, np.int64(9), w.ids))),
        on_words(lambda w: w.padded(fx.gather(np.arange(8) * 2, w.ids) + w.indices[:, 1])),
        on_words(
            lambda w: node("RaggedTensorToTensor", [-1, 2], w.ids, 0, w.splits(), **BY_SPLITS)[0]
        ),
        on_words(lambda w: w.bag_of_bigrams(0)),
        lambda x: node("SplitText", x)[1],
        lambda x: node("Tokenize", x, patterns=["[a-z]+"], are_separators=False)[1],
        round_trip,
        crossed,
        lambda x: parsed(x, [1]),
    ],
)
async def test_a_body_that_keeps_rows_apart_is_accepted(session, body):
    x, requests = fx.placeholder("string", ["n"]), [TEXTS[:1], TEXTS[1:2], TEXTS[2:]]
    y, alone = fx.batched(body, [x], len(TEXTS), LONG), body(x)
    joined = await asyncio.gather(*(session.run_async(y, {x: request}) for request in requests))
    for request, got in zip(requests, joined, strict=True):
        assert got.tolist() == session.run(alone, {x: request}).tolist()


def of_two_splits(x):
    words, others = Words(x), Words(*node("StringUpper", x))
    return words.padded(others.ids)


@pytest.mark.parametrize(
    ("body", "saying"),
    [
        (on_words(lambda w: w.padded(w.ids, -1)), "padded to the longest"),
        (on_words(lambda w: node("SparseToDense", w.indices, w.shape, w.ids, 0)[0]), "longest"),
        (lambda x: node("SplitText", x)[0], "padded to the longest"),
        (lambda x: node("Tokenize", x, patterns=[" "], are_separators=True)[0], "longest"),
        (lambda x: parsed(x, [None]), "padded to the longest"),
        (on_words(lambda w: w.padded(fx.cumsum(w.ids, 0))), "along the batch axis"),
        (on_words(lambda w: w.padded(w.ids - fx.max(w.ids))), "along the batch axis"),
        (on_words(lambda w: w.padded(w.ids[::-1])), "along the batch axis"),
        (on_words(lambda w: w.padded(w.row_ids)), "ragged or sparse"),
        (on_words(lambda w: w.padded(w.ids + w.row_ids)), "ragged or sparse"),
        (on_words(lambda w: w.padded(w.ids + w.shape[1])), "ragged or sparse"),
        (
            on_words(lambda w: w.padded(w.ids + fx.cast(fx.size(w.ids), "int64"))),
            "ragged or sparse",
        ),
        (on_words(lambda w: w.padded(w.ids, default=w.shape[1])), "along the batch axis"),
        (on_words(lambda w: fx.reshape(w.ids, fx.stack([w.rows, -1]))), "ragged or sparse"),
        (on_words(lambda w: w.splits()[1:]), "ragged or sparse"),
        (
            on_words(
                lambda w: node("RaggedBincount", w.splits(binary_output=True), w.ids, 8, NONE)[0]
            ),
            "ragged or sparse",
        ),
        (on_words(lambda w: w.bag_of_bigrams(1)), "only if another row has tokens"),
        (of_two_splits, "ragged or sparse"),
        (on_words(lambda w: w.ids), "its first axis is not the batch axis"),
    ],
)
def test_a_body_in_which_a_row_depends_on_others_is_refused(graph, body, saying):
    with refused(saying):
        fx.batched(body, [fx.placeholder("string", ["n"])], 4, LONG)
