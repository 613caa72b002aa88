"""A sentence encoder in ONNX form, such as all-MiniLM-L6-v2, with its tokenizer and its pooling.

texts   -> tokenize  -> ids, mask    -> encoder -> states              -> pool -> embeddings
[batch]    (our op)     [batch, seq]    (loaded)   [batch, seq, width]            [batch, width]
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from tokenizers import CompiledTokenizer, Padding, Tokenizer

import flowexec as fx

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

CONFIG, TOKENIZER, ENCODER = "config.json", "tokenizer.json", "onnx/model.onnx"
# sentence-transformers adds these. A folder may do without them.
MODULES, POOLING, INPUT = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"

# What `embed` computes. A model that asks for anything else would get wrong embeddings.
SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
SUPPORTED_SETTINGS = {
    "pooling_mode": "mean",
    "pooling_mode_mean_tokens": True,
    "pooling_mode_cls_token": False,
    "pooling_mode_max_tokens": False,
    "do_lower_case": False,
}

T = TypeVar("T")


class ModelError(Exception):
    """The model cannot be used. The message says why."""


@dataclass(frozen=True, eq=False)
class Model:
    encoder: fx.CompiledFunction
    tokenizer: CompiledTokenizer
    max_tokens: int

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def check_length(self, tokens: int) -> None:
        if tokens > self.max_tokens:
            raise fx.InvalidArgumentError(
                f"a text has {tokens} tokens, but the model reads at most {self.max_tokens}"
            )


def embed(texts: fx.Tensor, model: Model) -> fx.Tensor:
    """Return a vector of length 1 for each text. Close meanings have a large product."""
    return encode(*tokenize(texts, model=model, name="tokenize"), model)


def encode(ids: fx.Tensor, mask: fx.Tensor, model: Model) -> fx.Tensor:
    """Return the vector of each row of tokens. Those where `mask` is 0 count for nothing."""
    offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    inputs = {name: x for name, x in offered.items() if name in model.encoder.inputs}
    states = model.encoder(**inputs)["last_hidden_state"]
    total = (states * mask[:, :, None].astype("float32")).sum(axis=1)
    return fx.divide_no_nan(total, np.linalg.norm(total, axis=1, keepdims=True), name="embeddings")


@fx.op(
    inputs=["texts: string[n]"],
    outputs=["ids: int64[n, seq]", "mask: int64[n, seq]"],
    expensive=True,
)
def tokenize(texts: NDArray[np.object_], *, model: Model) -> tuple[list[list[int]], ...]:
    """Return each text's tokens, padded to the longest, and a mask that is 0 on the padding."""
    encodings = model.tokenizer.encode_batch(texts.tolist())
    model.check_length(max(map(len, encodings), default=0))
    return [each.ids for each in encodings], [each.attention_mask for each in encodings]


def open_model(source: str | Path = DEFAULT_MODEL) -> Model:
    """`source` is a folder, or else a name on the hub, whose files are downloaded once."""
    folder = Path(source) if Path(source).is_dir() else download(str(source))
    if missing := [name for name in (CONFIG, TOKENIZER, ENCODER) if not (folder / name).is_file()]:
        raise ModelError(f"the model in {folder} lacks {' and '.join(missing)}")
    config = read_config(folder)
    limits = [config.get(key) for key in ("max_position_embeddings", "max_seq_length")]
    if not (limits := [limit for limit in limits if type(limit) is int]):
        raise ModelError(f"{CONFIG} must give max_position_embeddings as an integer")
    encoder = fx.load_model(folder / ENCODER, outputs=["last_hidden_state"])
    return Model(encoder, read(folder / TOKENIZER, as_tokenizer), min(limits))


def download(name: str) -> Path:
    files = [CONFIG, TOKENIZER, ENCODER, f"{ENCODER}_data", MODULES, POOLING, INPUT]
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        raise ModelError(
            f"{name} is not a folder, and could not be downloaded from the Hugging Face hub. Check"
            f" the name and the network, or name a folder that holds the model.\n{error}"
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    """Return the settings of all the model's files, once they are known to suit `embed`."""
    config: dict[str, Any] = {}
    for path in (folder / name for name in (CONFIG, POOLING, INPUT)):
        if path.exists():
            config |= read(path, lambda path: dict(as_json(path)))
        for key, value in SUPPORTED_SETTINGS.items():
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
