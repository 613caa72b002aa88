"""The service of `examples/rerank_server.py`, written by hand on ONNX Runtime and asyncio.

It has the same route, store, cache of passages and deadline. The plain version makes one call for
each request. The tuned one batches across requests: it takes the oldest texts, sorts them by
length, and cuts them wherever padding would grow.
"""

import asyncio
import contextlib
import functools
import json
import os
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import aiosqlite
import numpy as np
import onnxruntime
from fastapi import FastAPI, HTTPException, Query

from sentence_model import ENCODER, TOKENIZER, as_tokenizer

CACHED_PASSAGES = 1000
CORES = len(os.sched_getaffinity(0))
# The first two did best among the few that were tried on two cores.
POOL = 128  # the texts that are sorted together
MOST_PADDING = 32  # in tokens, for one call
MOST_TOKENS = 512  # for one call, unless it has one text


class Text(NamedTuple):
    tokens: list[int]
    vector: asyncio.Future[np.ndarray]


class Encoder:
    """It makes a call for each request, and so many `calls` at once, which share the cores."""

    def __init__(self, folder: Path, calls: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(CORES // calls, 1)
        self._session = onnxruntime.InferenceSession(folder / ENCODER, options)
        self._threads = ThreadPoolExecutor(calls)
        self._run([[101, 102]])

    async def embed(self, rows: list[list[int]]) -> np.ndarray:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, rows)

    def _run(self, rows: list[list[int]]) -> np.ndarray:
        ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self._session.run(["last_hidden_state"], feeds)
        total = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return total / np.linalg.norm(total, axis=1, keepdims=True)


class BatchingEncoder(Encoder):
    def __init__(self, folder: Path, calls: int) -> None:
        super().__init__(folder, calls)
        self._waiting: deque[Text] = deque()
        self._batches: deque[list[Text]] = deque()
        self._has_work = asyncio.Event()
        self._workers = [asyncio.create_task(self._work()) for _ in range(calls)]

    async def embed(self, rows: list[list[int]]) -> np.ndarray:
        texts = [Text(row, asyncio.get_running_loop().create_future()) for row in rows]
        self._waiting += texts
        self._has_work.set()
        return np.stack(await asyncio.gather(*(text.vector for text in texts)))

    async def _work(self) -> None:
        while await self._has_work.wait():
            self._batches += () if self._batches else self._cut()
            if not self._batches:
                self._has_work.clear()
            elif batch := [text for text in self._batches.popleft() if not text.vector.done()]:
                vectors = await super().embed([text.tokens for text in batch])
                for text, vector in zip(batch, vectors, strict=True):
                    if not text.vector.done():
                        text.vector.set_result(vector)

    def _cut(self) -> Iterator[list[Text]]:
        pool: list[Text] = []
        while self._waiting and len(pool) < POOL:
            if not (text := self._waiting.popleft()).vector.done():
                pool.append(text)
        batch: list[Text] = []
        for text in sorted(pool, key=lambda text: -len(text.tokens)):
            lengths = [len(each.tokens) for each in [*batch, text]]
            padded = lengths[0] * len(lengths)
            if batch and (padded > MOST_TOKENS or padded - sum(lengths) > MOST_PADDING):
                yield batch
                batch = []
            batch.append(text)
        if batch:
            yield batch


def create_app(encoder: type[Encoder], calls: int) -> FastAPI:
    folder, cache = Path(os.environ["RERANK_MODEL"]), OrderedDict[int, str]()
    tokenizer = as_tokenizer(folder / TOKENIZER)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aiosqlite.connect(os.environ["RERANK_STORE"]) as app.state.store:
            app.state.encoder = encoder(folder, calls)
            yield

    app = FastAPI(lifespan=lifespan)

    async def fetch_texts(ids: list[int]) -> list[str]:
        texts = {key: cache[key] for key in ids if key in cache}
        if missing := [key for key in ids if key not in texts]:
            sql = "SELECT id, text FROM passages WHERE id IN (SELECT value FROM json_each(?))"
            texts |= await app.state.store.execute_fetchall(sql, [json.dumps(missing)])
        for key, text in texts.items():
            cache[key] = text
            cache.move_to_end(key)
        while len(cache) > CACHED_PASSAGES:
            cache.popitem(last=False)
        return [texts[key] for key in ids]

    @app.get("/rerank")
    async def rerank(
        query: str, ids: Annotated[list[int], Query(alias="id")], timeout: float = 5.0
    ) -> dict[str, Any]:
        try:
            async with asyncio.timeout(timeout):
                rows = [tokenizer.encode(text).ids for text in [query, *await fetch_texts(ids)]]
                vectors = await app.state.encoder.embed(rows)
        except TimeoutError:
            raise HTTPException(504) from None
        order = np.argsort(-(scores := vectors[1:] @ vectors[0]))
        return {"ids": np.array(ids)[order].tolist(), "scores": scores[order].tolist()}

    @app.get("/ready")
    async def ready() -> None:
        pass

    return app


plain = functools.partial(create_app, Encoder, 1)
plain_on_each_core = functools.partial(create_app, Encoder, CORES)
tuned = functools.partial(create_app, BatchingEncoder, 1)
tuned_on_each_core = functools.partial(create_app, BatchingEncoder, CORES)
