"""The files of a BERT sentence model, from the Hugging Face hub or a folder, read and checked."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which some weights are stored in.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Padding, Tokenizer

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
# sentence-transformers adds these. A folder may do without them.
MODULES, POOLING, INPUT = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"

# What the encoder computes. A model that asks for anything else would get wrong embeddings.
SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
SUPPORTED_SETTINGS = {
    CONFIG: {
        "model_type": "bert",
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
    },
    POOLING: {
        "pooling_mode": "mean",
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": False,
        "pooling_mode_max_tokens": False,
    },
    INPUT: {"do_lower_case": False},
}

T = TypeVar("T")


class ModelError(Exception):
    """The model cannot be used. The message says why."""


@dataclass(frozen=True, eq=False)
class Model:
    config: dict[str, Any]
    weights: dict[str, NDArray[Any]]
    tokenizer: CompiledTokenizer

    def size(self, name: str) -> int:
        if type(value := self.config.get(name)) is not int or value < 1:
            raise ModelError(f"{CONFIG} must give {name} as a positive integer, not {value!r}")
        return value

    def weight(self, name: str, *shape: int) -> NDArray[np.float32]:
        if name not in self.weights:
            raise ModelError(f"{WEIGHTS} lacks {name}, which a BertModel of this {CONFIG} has")
        if (found := self.weights[name].shape) != shape:
            raise ModelError(f"{name} has shape {found} in {WEIGHTS}, but {shape} by {CONFIG}")
        return self.weights[name].astype(np.float32, copy=False)

    @property
    def max_tokens(self) -> int:
        return min(self.size("max_seq_length"), self.size("max_position_embeddings"))

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text))


def load_model(source: str | Path = DEFAULT_MODEL) -> Model:
    """`source` is a folder, or else a name on the hub, whose files are downloaded once."""
    folder = Path(source) if Path(source).is_dir() else download(str(source))
    if missing := [name for name in (CONFIG, TOKENIZER, WEIGHTS) if not (folder / name).is_file()]:
        raise ModelError(f"the model in {folder} lacks {' and '.join(missing)}")

    config = read_config(folder)
    config.setdefault("max_seq_length", config.get("max_position_embeddings"))
    model = Model(config, read(folder / WEIGHTS, load_file), read(folder / TOKENIZER, as_tokenizer))
    if model.size("hidden_size") % model.size("num_attention_heads"):
        raise ModelError(f"in {CONFIG}, num_attention_heads does not divide hidden_size")
    if model.tokenizer.get_vocab_size() > model.size("vocab_size"):
        raise ModelError(f"{TOKENIZER} has more tokens than the vocab_size of {CONFIG}")
    return model


def download(name: str) -> Path:
    files = [CONFIG, TOKENIZER, WEIGHTS, MODULES, POOLING, INPUT]
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise ModelError(
            f"{name} is not a folder, and could not be downloaded from the Hugging Face hub. Check"
            f" the name and the network, or name a folder that holds the model.\n{error}"
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    """The settings of all the model's files, once they are known to describe what we compute."""
    config: dict[str, Any] = {}
    for name, supported in SUPPORTED_SETTINGS.items():
        if (path := folder / name).exists():
            config |= read(path, lambda path: dict(as_json(path)))
        for key, value in supported.items():
            if config.get(key, value) != value:
                raise ModelError(f"{path} has {key} {config[key]!r}; only {value!r} is supported")
    if (path := folder / MODULES).exists():
        kinds = read(path, lambda path: {part["type"].split(".")[-1] for part in as_json(path)})
        if others := sorted(kinds - SUPPORTED_MODULES):
            raise ModelError(f"{path} lists a {others[0]} module, which is not supported")
    return config


def read(path: Path, parse: Callable[[Path], T]) -> T:
    try:
        return parse(path)
    except Exception as error:  # Each library has errors of its own, and none names the file.
        raise ModelError(f"cannot read {path}: {error}") from error


def as_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def as_tokenizer(path: Path) -> CompiledTokenizer:
    tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    # The file may ask to cut or pad every text to one length. We pad to the longest of a batch.
    tokenizer.truncation, tokenizer.padding = None, Padding()
    return tokenizer.compile()
