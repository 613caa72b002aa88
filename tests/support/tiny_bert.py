"""A BERT model with small random weights, and what it computes, in plain NumPy."""

import json
import math
import string

import numpy as np
from safetensors.numpy import save_file

LETTERS = string.ascii_lowercase
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{x}" for x in LETTERS)]
CONFIG = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "hidden_size": 12,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "intermediate_size": 20,
    "max_position_embeddings": 40,
    "type_vocab_size": 2,
    "vocab_size": len(VOCABULARY),
    "layer_norm_eps": 1e-3,
}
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


def write_model(folder, dtype="float32", **settings):
    """Write the model's three files, and give its config and its weights."""
    config = CONFIG | settings
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes(config)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    save_file(weights, folder / "model.safetensors")
    return config, weights


def shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    yield "embeddings.word_embeddings.weight", (config["vocab_size"], width)
    yield "embeddings.position_embeddings.weight", (config["max_position_embeddings"], width)
    yield "embeddings.token_type_embeddings.weight", (config["type_vocab_size"], width)
    parts = {"embeddings.LayerNorm": (width,)}
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            parts[f"{layer}.attention.{part}"] = width, width
        parts[f"{layer}.attention.output.LayerNorm"] = parts[f"{layer}.output.LayerNorm"] = (width,)
        parts[f"{layer}.intermediate.dense"] = inner, width
        parts[f"{layer}.output.dense"] = width, inner
    for name, shape in parts.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]


def embed_in_numpy(text, config, weights):
    """One text of lowercase words, a head at a time, in float64, with no batch and no mask."""
    w = {name: array.astype(np.float64) for name, array in weights.items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        deviation = np.sqrt(x.var(1, keepdims=True) + config["layer_norm_eps"])
        scaled = (x - x.mean(1, keepdims=True)) / deviation
        return scaled * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    def head(query, key, value):
        shares = np.exp(query @ key.T / math.sqrt(key.shape[1]))
        return shares / shares.sum(1, keepdims=True) @ value

    pieces = ["##" * (i > 0) + letter for word in text.split() for i, letter in enumerate(word)]
    ids = [VOCABULARY.index(token) for token in ["[CLS]", *pieces, "[SEP]"]]
    x = w["embeddings.word_embeddings.weight"][ids]
    x += w["embeddings.position_embeddings.weight"][: len(ids)]
    x = norm(x + w["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        parts = [linear(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value")]
        heads = map(head, *(np.hsplit(part, config["num_attention_heads"]) for part in parts))
        x += linear(np.hstack(list(heads)), f"{layer}.attention.output.dense")
        x = norm(x, f"{layer}.attention.output")
        wide = linear(x, f"{layer}.intermediate.dense")
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(x + linear(wide, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))
