"""A GPT-2 decoder with small random weights, and what such a model computes, in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

END = 256  # The tokens before it are the bytes.
CONFIG = {"n_layer": 2, "n_head": 3, "n_embd": 24, "n_positions": 48, "eos_token_id": END}


def byte_vocabulary():
    """A byte-level vocabulary spells each unprintable byte with a character from U+0100 on."""
    printable = [x for x in range(256) if x > 32 and chr(x).isprintable()]
    others = [x for x in range(256) if x not in printable]
    return {chr(x): x for x in printable} | {chr(256 + i): x for i, x in enumerate(others)}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": BYTE_LEVEL,
    "decoder": BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": byte_vocabulary() | {"<|endoftext|>": END}, "merges": []},
}


def random_weights(config=CONFIG):
    width = config["n_embd"]
    layers = {"ln_f": [width]}
    for index in range(config["n_layer"]):
        block = {
            "ln_1": [width],
            "attn.c_attn": [width, 3 * width],
            "attn.c_proj": [width, width],
            "ln_2": [width],
            "mlp.c_fc": [width, 4 * width],
            "mlp.c_proj": [4 * width, width],
        }
        layers |= {f"h.{index}.{name}": shape for name, shape in block.items()}
    shapes = {"wte.weight": [END + 1, width], "wpe.weight": [config["n_positions"], width]}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    # Large biases would choose the same few tokens after any text.
    weights = {
        name: rng.normal(0, 0.05 if "bias" in name else 1, shape).astype("float32")
        for name, shape in shapes.items()
    }
    weights["wte.weight"][END] = 0  # So that it is never the likeliest.
    return weights


def reciting_weights(script, config=CONFIG):
    """Return weights that choose `script[i]` after position i, whatever the tokens so far."""
    weights = {name: np.zeros_like(x) for name, x in random_weights(config).items()}
    words = np.random.default_rng(0).normal(size=weights["wte.weight"].shape).astype("float32")
    words -= words.mean(axis=1, keepdims=True)
    words /= np.linalg.norm(words, axis=1, keepdims=True)
    weights["wte.weight"], weights["ln_f.weight"][:] = words, 1
    weights["wpe.weight"][: len(script)] = 1000 * words[list(script)]
    return weights


def write_model(folder, weights, config=CONFIG):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    named = {f"transformer.{name}": array for name, array in weights.items()}
    save_file(named, folder / "model.safetensors")
    return folder


def logits_in_numpy(weights, config, ids):
    """Return the logits after each of `ids`, in float64, a head at a time and with no cache."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][ids].astype(np.float64) + weights["wpe.weight"][: len(ids)]
    for block in (f"h.{index}" for index in range(config["n_layer"])):
        thirds = np.hsplit(linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3)
        heads = []
        for q, k, v in zip(*(np.hsplit(third, config["n_head"]) for third in thirds), strict=True):
            scores = np.where(np.tri(len(ids)), q @ k.T / np.sqrt(q.shape[1]), -np.inf)
            shares = np.exp(scores - scores.max(1, keepdims=True))
            heads.append(shares / shares.sum(1, keepdims=True) @ v)
        x = x + linear(np.hstack(heads), f"{block}.attn.c_proj")
        h = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T
