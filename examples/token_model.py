"""A GPT-2 decoder, such as distilgpt2, that emits each token as soon as it has chosen it.

prompt -> [ embed -> blocks -> likeliest token -> emit ] -> count
[n]        a loop, which keeps each block's keys and values

The first turn reads the whole prompt, and each later one only the token before it.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import flowexec as fx

DEFAULT_MODEL = "distilbert/distilgpt2"
FILES = CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"

SIZES = "n_layer", "n_head", "n_embd", "n_positions", "eos_token_id"
# What `Decoder` computes. A model that asks for anything else would get wrong tokens.
SUPPORTED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

T = TypeVar("T")


class ModelError(Exception):
    """The model cannot be used. The message says why."""


@dataclass(frozen=True, eq=False)
class Model:
    generate: fx.CompiledFunction
    tokenizer: CompiledTokenizer
    context: int  # the most tokens that a prompt and its continuation have together


@dataclass(frozen=True, eq=False)
class Decoder:
    config: dict[str, Any]
    weights: dict[str, NDArray[np.float32]]

    def next_token(
        self, ids: fx.Tensor, cache: tuple[fx.Tensor, ...]
    ) -> tuple[fx.Tensor, list[fx.Tensor]]:
        """Return the likeliest token after `ids`, and the cache with their keys and values too.

        The cache has the keys and then the values of each block, as [heads, tokens, width].
        """
        words = fx.constant(self.weights["wte.weight"])
        past = fx.shape(cache[0])[1]
        everywhere = fx.arange(0, past + fx.shape(ids)[0])
        places = everywhere[past:]
        is_visible = everywhere <= places[:, None]
        x = fx.gather(words, ids) + fx.gather(self.weights["wpe.weight"], places)
        grown = []
        for index in range(self.config["n_layer"]):
            block, (keys, values) = f"h.{index}", cache[2 * index : 2 * index + 2]
            mixed, *pair = self.attend(
                self.norm(x, f"{block}.ln_1"), keys, values, is_visible, block
            )
            x = x + mixed
            hidden = gelu(self.linear(self.norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
            x = x + self.linear(hidden, f"{block}.mlp.c_proj")
            grown += pair
        logits = fx.matmul(self.norm(x[-1:], "ln_f"), words, transpose_b=True)
        return np.argmax(logits[0]), grown

    def attend(
        self, x: fx.Tensor, keys: fx.Tensor, values: fx.Tensor, is_visible: fx.Tensor, block: str
    ) -> tuple[fx.Tensor, fx.Tensor, fx.Tensor]:
        heads, width = self.config["n_head"], self.config["n_embd"] // self.config["n_head"]
        projected = self.linear(x, f"{block}.attn.c_attn").reshape(-1, 3, heads, width)
        queries, new_keys, new_values = projected.transpose(1, 2, 0, 3)
        keys = np.concatenate([keys, new_keys], axis=1)
        values = np.concatenate([values, new_values], axis=1)
        scores = np.where(is_visible, queries @ keys.mT / math.sqrt(width), -np.inf)
        mixed = (fx.softmax(scores) @ values).transpose(1, 0, 2).reshape(-1, heads * width)
        return self.linear(mixed, f"{block}.attn.c_proj"), keys, values

    def linear(self, x: fx.Tensor, name: str) -> fx.Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x: fx.Tensor, name: str) -> fx.Tensor:
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        scaled = centred / np.sqrt(variance + self.config.get("layer_norm_epsilon", 1e-5))
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def gelu(x: fx.Tensor) -> fx.Tensor:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def generator(decoder: Decoder) -> fx.CompiledFunction:
    config = decoder.config
    heads, width = config["n_head"], config["n_embd"] // config["n_head"]
    empty = [np.zeros((heads, 0, width), np.float32)] * (2 * config["n_layer"])

    @fx.function(inputs=["prompt: int64[n]", "max_tokens: int32[]"])
    def generate(prompt, max_tokens):
        """Emit the tokens that follow `prompt`, until the text ends or a limit is reached."""
        limit = np.minimum(max_tokens, config["n_positions"] - fx.shape(prompt)[0])

        def goes_on(count, has_ended, ids, *cache):
            return (count < limit) & ~has_ended

        def add_token(count, has_ended, ids, *cache):
            token, cache = decoder.next_token(ids, cache)
            has_ended = token == config["eos_token_id"]
            fx.cond(has_ended, lambda: token, lambda: fx.emit(token))
            return np.where(has_ended, count, count + 1), has_ended, token[None], *cache

        shapes = [[], [], ["new"], *[[heads, "past", width]] * len(empty)]
        count, has_ended, *_ = fx.while_loop(goes_on, add_token, (0, False, prompt, *empty), shapes)
        return {"tokens": count, "has_ended": has_ended}

    return generate


def open_model(source: str | Path = DEFAULT_MODEL) -> Model:
    """`source` is a folder, or else a name on the hub, whose files are downloaded once."""
    folder = Path(source) if Path(source).is_dir() else download(str(source))
    config = read(folder / CONFIG, as_config)
    decoder = Decoder(config, read(folder / WEIGHTS, as_weights))
    try:
        generate = generator(decoder)
    except KeyError as error:
        raise ModelError(f"{folder / WEIGHTS} lacks the weight {error}") from None
    except fx.InvalidArgumentError as error:
        raise ModelError(f"the weights in {folder} do not fit its {CONFIG}: {error}") from None
    return Model(generate, read(folder / TOKENIZER, as_tokenizer), config["n_positions"])


def download(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=list(FILES)))
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise ModelError(
            f"{name} is not a folder, and could not be downloaded from the Hugging Face hub. Check"
            f" the name and the network, or name a folder that holds the model.\n{error}"
        ) from error


def read(path: Path, parse: Callable[[Path], T]) -> T:
    try:
        return parse(path)
    except Exception as error:  # Each library has errors of its own, and few name the file.
        raise ModelError(f"cannot read {path}: {error}") from error


def as_config(path: Path) -> dict[str, Any]:
    config = dict(json.loads(path.read_bytes()))
    for key, value in SUPPORTED_SETTINGS.items():
        if config.get(key, value) != value:
            raise ValueError(f"it has {key} {config[key]!r}; only {value!r} is supported")
    if missing := [key for key in SIZES if type(config.get(key)) is not int]:
        raise ValueError(f"it must give {missing[0]} as an integer")
    return config


def as_weights(path: Path) -> dict[str, NDArray[np.float32]]:
    return {
        name.removeprefix("transformer."): array.astype(np.float32, copy=False)
        for name, array in load_file(path).items()
    }


def as_tokenizer(path: Path) -> CompiledTokenizer:
    tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    tokenizer.truncation = tokenizer.padding = None  # The file may ask to cut or pad a prompt.
    return tokenizer.compile()
