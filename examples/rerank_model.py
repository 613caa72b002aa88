"""Put candidate passages in order of how well they answer a query, as one function.

ids -> fetch_texts --+-> for each text: tokenize -> model -> vectors -> scores -> order
       (cached by id)|                    (batched across requests, by length)
query ---------------+
"""

import functools
import json
import sqlite3

import numpy as np
from numpy.typing import NDArray

import flowexec as fx
from sentence_model import Model, encode


@fx.op(
    inputs=["ids: int64[n]"],
    outputs=["texts: string[n]"],
    cache=fx.Cache(1000, ttl=60, by_row=True),
    limit=8,
    retries=2,
    retry_on=fx.UnavailableError,
)
async def fetch_texts(ids: NDArray[np.int64]) -> list[str]:
    """Read passages from the session's store. It is asked only for those that are not cached."""
    store, wanted = fx.current_context().resources["store"], ids.tolist()
    sql = "SELECT id, text FROM passages WHERE id IN (SELECT value FROM json_each(?))"
    try:
        texts = dict(await store.execute_fetchall(sql, [json.dumps(wanted)]))
    except sqlite3.OperationalError as error:
        raise fx.UnavailableError(f"the store cannot be read: {error}") from error
    if missing := [key for key in wanted if key not in texts]:
        raise fx.NotFoundError(f"there is no passage {missing[0]}")
    return [texts[key] for key in wanted]


@fx.op(inputs=["text: string[]"], outputs=["ids: int64[1, seq]", "mask: int64[1, seq]"])
def tokenize(text: str, *, model: Model) -> tuple[NDArray[np.int64], ...]:
    """Return a text as one row of tokens. This is quicker than a trip to another thread."""
    ids = np.array([model.tokenizer.encode(text).ids], np.int64)
    model.check_length(ids.size)
    return ids, np.ones_like(ids)


def reranker(model: Model) -> fx.CompiledFunction:
    def embed(text: fx.Tensor) -> fx.Tensor:
        # Each text is a row of its own, so it can share a batch with others of its length.
        ids, mask = tokenize(text, model=model, name="tokenize")
        padding, run = {ids.shape[1]: 0}, functools.partial(encode, model=model)
        return fx.batched(run, [ids, mask], max_wait=0, pad=padding, name="model")[0]

    @fx.function(inputs=["query: string[]", "ids: int64[n]"])
    def rerank(query: fx.Tensor, ids: fx.Tensor) -> dict[str, fx.Tensor]:
        texts = np.concatenate([query[None], fetch_texts(ids, name="fetch")])
        vectors = fx.map_fn(embed, texts, limit=32, name="embed")
        scores = vectors[1:] @ vectors[0]
        order = np.argsort(-scores)
        return {"ids": ids[order], "scores": scores[order]}

    return rerank
