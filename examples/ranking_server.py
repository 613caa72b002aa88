"""Rank the items of a category for a user, as a web service.

    category -> candidates (SQLite) ---------------+
                                                   +-> model -> top k
    user ----> taste (SQLite; optional, cached) ---+   (batched across requests)

    python examples/ranking_server.py
    curl 'localhost:8000/rank?user=7&category=books&k=3'

The model's weights are random: the example is about what surrounds a model.
"""

import asyncio
import contextlib
import logging
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

import aiosqlite
import numpy as np
import uvicorn
from fastapi import FastAPI, Query, Request
from fastapi.responses import JSONResponse

import flowexec as fx
from ranking_store import WIDTH, as_vectors, create_store

TASTE_BUDGET_SECONDS = 0.25
CLIENT_CLOSED_REQUEST = 499  # nginx's name for it; only the access log ever sees it
STATUSES = {
    fx.Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    fx.Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    fx.Code.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    fx.Code.CANCELLED: CLIENT_CLOSED_REQUEST,
    fx.Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    fx.Code.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}

_rng = np.random.default_rng(1)
HIDDEN = _rng.normal(size=(2 * WIDTH, 64)).astype(np.float32)
OUTPUT = _rng.normal(size=(64, 1)).astype(np.float32)


async def query(store: str, sql: str, *parameters: object) -> list[Any]:
    try:
        return list(await fx.current_context().resources[store].execute_fetchall(sql, parameters))
    except sqlite3.OperationalError as error:
        raise fx.UnavailableError(f"the {store} cannot be read: {error}") from error


@fx.op(
    inputs=["category: string[]"],
    outputs=["ids: int64[n]", f"features: float32[n, {WIDTH}]"],
    limit=8,
    retries=2,
    retry_on=fx.UnavailableError,
)
async def candidates(category: str) -> tuple[list[int], np.ndarray]:
    rows = await query("items", "SELECT id, features FROM items WHERE category = ?", category)
    if not rows:
        raise fx.NotFoundError(f"there is no category {category!r}")
    ids, features = zip(*rows, strict=True)
    return list(ids), as_vectors(list(features))


@fx.op(
    inputs=["user: int64[]"],
    outputs=[f"taste: float32[{WIDTH}]", "is_personal: bool[]"],
    cache=fx.Cache(1024, ttl=30),
    budget=TASTE_BUDGET_SECONDS,
    fallback=lambda user: (np.zeros(WIDTH), False),
    fallback_on=(fx.NotFoundError, fx.UnavailableError),
)
async def taste(user: int) -> tuple[np.ndarray, bool]:
    """A ranking that is not personal is better than a late one, or none."""
    rows = await query("tastes", "SELECT taste FROM tastes WHERE user = ?", user)
    if not rows:
        raise fx.NotFoundError(f"user {user} has no taste yet")
    return as_vectors(list(rows[0]))[0], True


def model(rows: fx.Tensor) -> fx.Tensor:
    return (fx.relu(rows @ HIDDEN) @ OUTPUT)[:, 0]


def build_graph() -> tuple[fx.Graph, dict[str, fx.Tensor]]:
    with fx.Graph() as graph:
        ids, features = candidates(fx.placeholder("string", [], name="category"), name="candidates")
        liked, is_personal = taste(fx.placeholder("int64", [], name="user"), name="taste")
        rows = fx.concat([features, features * liked], axis=1)
        scores = fx.batched(model, [rows], max_size=1024, max_wait=0.002, name="model")
        best, places = fx.top_k(scores, fx.placeholder("int32", [], name="k"))
        return graph, {"items": fx.gather(ids, places), "scores": best, "personal": is_personal}


async def unless_client_leaves(request: Request, step: Coroutine[Any, Any, Any]) -> Any:
    """A server goes on with a request whose client has gone, unless it listens for that."""

    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    tasks = result, left = asyncio.create_task(step), asyncio.create_task(departure())
    try:
        await asyncio.wait([result, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if result.cancelled():
        raise fx.CancelledError("the client has left")
    return result.result()


def create_app(database: Path) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        graph, answer = build_graph()
        # A connection each, since one runs its queries one at a time.
        async with aiosqlite.connect(database) as items, aiosqlite.connect(database) as tastes:
            stores = {"items": items, "tastes": tastes}
            async with fx.Session(graph, resources=stores, max_steps=64, max_queued=256) as session:
                app.state.stores, app.state.session = stores, session
                app.state.rank = session.compile(answer, ["user", "category", "k"])
                yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/rank")
    async def rank(
        request: Request,
        user: int,
        category: str,
        k: Annotated[int, Query(ge=1)] = 10,
        timeout: Annotated[float, Query(gt=0, le=60)] = 1.0,
    ) -> dict[str, Any]:
        step = app.state.rank.run_async(user, category, k, timeout=timeout)
        answer = await unless_client_leaves(request, step)
        return {name: array.tolist() for name, array in answer.items()}

    @app.get("/stats")
    async def stats() -> dict[str, Any]:
        return dict(app.state.session.stats())

    @app.exception_handler(fx.OpError)
    async def refuse(request: Request, error: fx.OpError) -> JSONResponse:
        # The error's text quotes the source, so it goes to the log and not to the client.
        status = STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
        logging.getLogger("ranking").log(logging.ERROR if status >= 500 else logging.INFO, error)
        body = {"code": error.code.name, "node": error.node_name, "step": error.step_id}
        return JSONResponse(body, status)

    return app


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        create_store(path := Path(directory, "store.db"))
        uvicorn.run(create_app(path))
