"""Compare the example's all-MiniLM-L6-v2 with ONNX Runtime's, and fail if they differ.

Run it with `make accuracy`, which puts `examples/` on the path. It downloads the model.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import flowexec as fx
from passages import split_folder
from sentence_model import DEFAULT_MODEL, ENCODER, embed, open_model

TOLERANCE = 1e-4
BATCH_SIZE = 8
DOCS = Path(__file__).parent.parent / "docs"
ODD_TEXTS = ["", "?", "Crème brûlée, naïve Zoë", "東京の天気 🌧", "x" * 200, "word " * 254]


class Peer:
    """The same file on ONNX Runtime, with the model card's pooling in NumPy."""

    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_pretrained(DEFAULT_MODEL).compile()
        self._session = onnxruntime.InferenceSession(hf_hub_download(DEFAULT_MODEL, ENCODER))

    def __call__(self, texts: list[str]) -> np.ndarray:
        encodings = self._tokenizer.encode_batch(texts, padding=Padding(), truncation=None)
        ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self._session.run(["last_hidden_state"], feeds)
        means = states.mean(axis=1, where=mask[:, :, None] == 1)
        return means / np.linalg.norm(means, axis=1, keepdims=True)


def main() -> None:
    model, peer = open_model(), Peer()
    texts = [*ODD_TEXTS, *split_folder(DOCS, model.count_tokens, model.max_tokens).values()]
    batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    batches += [[text] for text in ODD_TEXTS]
    expected = np.concatenate([peer(batch) for batch in batches])

    with fx.Graph() as graph:
        embeddings = embed(fx.placeholder("string", ["batch"], name="texts"), model)
    differences = []
    for optimize in (True, False):
        with fx.Session(graph, optimize=optimize) as session:
            function = session.compile(embeddings, inputs=["texts"])
            found = np.concatenate([function(batch) for batch in batches])
        differences.append(np.abs(found - expected).max())
        print(f"{optimize=}: the largest difference on {len(texts)} texts is {differences[-1]:.1e}")
    if not np.max(differences) <= TOLERANCE:  # NaN fails too.
        sys.exit(f"error: the embeddings differ from ONNX Runtime's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
