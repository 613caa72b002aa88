"""A sentence encoder in ONNX form with small random weights, and what it computes, in NumPy."""

import json
import string

import numpy as np
import onnx

from support.onnx_models import floats, parsed

LETTERS = string.ascii_lowercase
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{x}" for x in LETTERS)]
CONFIG = {"max_position_embeddings": 40}
TOKENIZER = {
    "version": "1.0",
    # As in the real model's file, these would cut texts well short of what the model reads.
    "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [],
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {token: index for index, token in enumerate(VOCABULARY)},
    },
}


WEIGHTS = {
    "words": floats(len(VOCABULARY), 12),
    "places": floats(40, 12),
    "kinds": floats(2, 12),
    "key": floats(12, 12) / 8,
    "gain": floats(12),
}
ENCODER = """encoder (int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids)
    => (float[b, s, 12] last_hidden_state) {
    length = Shape<start = 1>(input_ids) own_places = Slice(places, first, length)
    own_words = Gather(words, input_ids) own_kinds = Gather(kinds, token_type_ids)
    x = Sum(own_words, own_kinds, own_places)
    keys = MatMul(x, key) columns = Transpose<perm = [0, 2, 1]>(keys) scores = MatMul(x, columns)
    mask = Unsqueeze(attention_mask, second) is_real = Cast<to = 9>(mask)
    masked = Where(is_real, scores, lowest) shares = Softmax(masked)
    mixed = MatMul(shares, x) total = Add(x, mixed)
    last_hidden_state = LayerNormalization(total, gain)
}"""


def encoder():
    return parsed(ENCODER, first=[0], second=[1], lowest=np.finfo("float32").min, **WEIGHTS)


def write_model(folder):
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    onnx.save(encoder(), folder / "onnx" / "model.onnx")


def embed_in_numpy(text):
    """One text of lowercase words, in float64, with no batch and no mask."""
    w = {name: array.astype(np.float64) for name, array in WEIGHTS.items()}
    pieces = ["##" * (i > 0) + letter for word in text.split() for i, letter in enumerate(word)]
    ids = [VOCABULARY.index(token) for token in ["[CLS]", *pieces, "[SEP]"]]
    x = w["words"][ids] + w["kinds"][0] + w["places"][: len(ids)]
    shares = np.exp(x @ (x @ w["key"]).T)
    x += shares / shares.sum(1, keepdims=True) @ x
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w["gain"]
    return x.mean(0) / np.linalg.norm(x.mean(0))
