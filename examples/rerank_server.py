"""The reranker of `rerank_model.py`, as a web service. `docs/services.md` is its guide.

    make serve
    curl 'localhost:8000/rerank?query=how+to+brew+tea&id=0&id=1&id=2'

`RERANK_MODEL` is a folder or a name on the hub, and `RERANK_STORE` a SQLite file of passages.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sqlite3
import tempfile
import threading
from collections.abc import AsyncIterator, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

import aiosqlite
import prometheus_client
import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider

import flowexec as fx
from rerank_model import reranker
from rerank_store import create_store, made_up_passages
from sentence_model import DEFAULT_MODEL, open_model

LONGEST_TIMEOUT = 60
CLIENT_CLOSED_REQUEST = 499  # nginx's name for it; only the access log ever sees it
STATUSES = {
    fx.Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    fx.Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    fx.Code.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    fx.Code.CANCELLED: CLIENT_CLOSED_REQUEST,
    fx.Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    fx.Code.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}

log = logging.getLogger("rerank")


class Service:
    """It holds the function that serves new requests, and can replace that under load."""

    def __init__(self, store: aiosqlite.Connection) -> None:
        self.store = store
        self.rerank: fx.CompiledFunction | None = None
        self._loading = asyncio.Lock()

    async def load(self, source: str | Path) -> None:
        """Serve the model in `source` once it is warm. If that fails, the old one goes on."""
        async with self._loading:
            new = await asyncio.to_thread(self._prepare, source)
            await new.__aenter__()  # So the store is used on this loop, even by cached calls.
            old, self.rerank = self.rerank, new
            if old is not None:
                await old.aclose(drain=LONGEST_TIMEOUT)
                del old
                await asyncio.to_thread(gc.collect)  # A graph has cycles.

    async def aclose(self) -> None:
        async with self._loading:
            if self.rerank is not None:
                await self.rerank.aclose()

    def _prepare(self, source: str | Path) -> fx.CompiledFunction:
        function = reranker(open_model(source)).with_options(
            resources={"store": self.store},
            max_steps=128,
            max_queued=256,
            telemetry=True,
            policies_from=self.rerank and self.rerank.session,
        )
        function.warm_up()
        return function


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


def reload_on_sighup(service: Service, source: str | Path) -> None:
    async def reload() -> None:
        try:
            await service.load(source)
        except Exception:
            log.exception("could not load %s, so the model stays as it was", source)
        else:
            log.warning("now serving %s", source)

    def start() -> None:
        tasks.add(task := asyncio.create_task(reload()))  # A loop holds its tasks only weakly.
        task.add_done_callback(tasks.discard)

    tasks: set[asyncio.Task[None]] = set()
    if hasattr(signal, "SIGHUP") and threading.current_thread() is threading.main_thread():
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, start)


def create_app(database: Path, source: str | Path) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        uri = f"{database.absolute().as_uri()}?mode=ro"
        async with (
            aiosqlite.connect(uri, uri=True) as store,
            contextlib.aclosing(Service(store)) as service,
        ):
            await service.load(source)  # The server takes no request until this has ended.
            app.state.service = service
            reload_on_sighup(service, source)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/rerank")
    async def rerank(
        request: Request,
        query: Annotated[str, Query(max_length=2000)],
        ids: Annotated[list[int], Query(alias="id", max_length=100)],
        timeout: Annotated[float, Query(gt=0, le=LONGEST_TIMEOUT)] = 5.0,
    ) -> dict[str, Any]:
        async def step() -> Any:
            # It is looked up as the step begins, since one that has been replaced takes no more.
            return await app.state.service.rerank.run_async(query, ids, timeout=timeout)

        answer = await unless_client_leaves(request, step())
        return {name: array.tolist() for name, array in answer.items()}

    @app.get("/ready")
    async def ready() -> Response:
        try:
            await app.state.service.store.execute_fetchall("SELECT id FROM passages LIMIT 1")
        except sqlite3.Error:
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        return Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(fx.OpError)
    async def refuse(request: Request, error: fx.OpError) -> JSONResponse:
        # The error's text quotes the source, so it goes to the log and not to the client.
        status = STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
        log.log(logging.INFO if error.code in STATUSES else logging.ERROR, error)
        body = {"code": error.code.name, "node": error.node_name, "step": error.step_id}
        return JSONResponse(body, status)

    return app


def from_environment() -> FastAPI:
    """Make the app of one process, as `uvicorn --factory rerank_server:from_environment` asks."""
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    source = os.environ.get("RERANK_MODEL", DEFAULT_MODEL)
    app = create_app(Path(os.environ["RERANK_STORE"]), source)
    # A garbage collection holds the event loop, so it should not go through every library too.
    gc.freeze()
    return app


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        if "RERANK_STORE" not in os.environ:
            create_store(path := Path(directory, "store.db"), made_up_passages())
            os.environ["RERANK_STORE"] = str(path)
        uvicorn.run(from_environment, factory=True)
