"""Search a folder of text files by meaning, with all-MiniLM-L6-v2's ONNX file in a flowexec graph.

    texts -> embed -> embeddings                     (to index: a step for each batch of passages)
                          |
    index ------------> scores -> top k -> fetch each hit's text       (to search: one step)

Run it with `make search QUERY="How do I feed a tensor?"`, or see `--help`.
"""

import argparse
import asyncio
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import flowexec as fx
from passages import Passage, split_folder
from sentence_model import DEFAULT_MODEL, Model, ModelError, embed, open_model

DOCS = Path(__file__).parent.parent / "docs"
BATCH_SIZE = 16
# A model may read more, but a short passage is about one thing, and makes a sharper hit.
PASSAGE_TOKENS = 128


class Hit(NamedTuple):
    score: float
    passage: Passage
    text: str


@fx.op(inputs=["position: int32[]"], outputs=["text: string[]"])
async def fetch_text(position: int, *, passages: Sequence[Passage]) -> str:
    """Read a passage from its file. A document store or an HTTP call would go here."""
    passage = passages[position]
    try:
        return await asyncio.to_thread(passage.read)
    except (OSError, ValueError) as error:
        raise fx.DataLossError(f"cannot fetch a hit from {passage.path}: {error}") from error


def build_graph(model: Model, passages: Sequence[Passage]) -> fx.Graph:
    with fx.Graph() as graph:
        texts = fx.placeholder("string", ["batch"], name="texts")
        embeddings = embed(texts, model)

        index = fx.placeholder("float32", [len(passages), embeddings.shape[1]], name="index")
        count = fx.placeholder("int64", [], name="count")
        _, positions = fx.top_k(index @ embeddings[0], count, name="best")
        fx.map_fn(lambda at: fetch_text(at, passages=passages), positions, limit=8, name="fetch")
    return graph


def build_index(session: fx.Session, texts: Sequence[str]) -> NDArray[np.float32]:
    """The embedding of each text. Texts of like length share a batch, so little is padding."""
    embed_batch = session.compile("embeddings", inputs=["texts"])
    by_length = np.argsort([len(text) for text in texts], kind="stable")
    index = np.empty(session.graph.tensor("index").shape.as_list(), np.float32)
    with tqdm(total=len(texts), desc="Indexing", unit=" passages") as progress:
        for start in range(0, len(texts), BATCH_SIZE):
            rows = by_length[start : start + BATCH_SIZE]
            index[rows] = embed_batch([texts[row] for row in rows])
            progress.update(len(rows))
    return index


def search(query: str, texts: dict[Passage, str], model: Model, count: int) -> list[Hit]:
    passages = list(texts)
    with fx.Session(build_graph(model, passages)) as session:
        index = build_index(session, list(texts.values()))
        feeds = {"texts": [query], "index": index, "count": count}
        scores, positions, fetched = session.run(["best:0", "best:1", "fetch"], feeds)
    return list(map(Hit, scores, [passages[position] for position in positions], fetched))


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Search a folder of text files by meaning.")
    parser.add_argument("query", help="what to look for, in your own words")
    parser.add_argument(
        "--folder", type=Path, default=DOCS, help="of UTF-8 text files (default: flowexec's docs)"
    )
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a folder or a hub name (default: %(default)s)"
    )
    parser.add_argument("--hits", type=int, default=3, help="how many (default: %(default)s)")
    options = parser.parse_args(words)
    if not options.query.strip():
        parser.error("the query is empty")
    if options.query != options.query.encode(errors="replace").decode():
        parser.error("the query is not valid text in this terminal's encoding")
    if options.hits < 1:
        parser.error("--hits must be at least 1")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    return options


def main(words: Sequence[str] | None = None) -> None:
    options = parse_arguments(words)
    try:
        model = open_model(options.model)
        if (length := model.count_tokens(options.query)) > model.max_tokens:
            sys.exit(f"error: the query has {length} tokens; the model reads {model.max_tokens}")
        limit = min(PASSAGE_TOKENS, model.max_tokens)
        if not (texts := split_folder(options.folder, model.count_tokens, limit)):
            sys.exit(f"error: {options.folder} holds no text to search")
        hits = search(options.query, texts, model, min(options.hits, len(texts)))
    except (ModelError, fx.OpError) as error:
        sys.exit(f"error: {error}")

    if len(hits) < options.hits:
        note = f"Showing {len(hits)} of the {options.hits} hits asked for"
        print(f"{note}: there are no more passages.", file=sys.stderr)
    for score, passage, text in hits:
        print(f"\n{score:.2f}  {passage.path}:{passage.line}\n{textwrap.indent(text, '      ')}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # For what the terminal cannot show.
    main()
