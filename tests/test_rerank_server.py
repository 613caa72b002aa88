"""The example server, under uvicorn, over loopback."""

import asyncio
import contextlib
import socket
import sqlite3

import aiohttp
import numpy as np
import pytest
import uvicorn
from ranking_server import HIDDEN, OUTPUT, create_app
from ranking_store import WIDTH, as_vectors, create_store

from support.gates import Signal


class Service:
    def __init__(self, app, client, database):
        self.app, self.client, self.database = app, client, database

    async def rank(self, user=7, category="books", **more):
        parameters = {"user": user, "category": category, "timeout": 60, **more}
        async with self.client.get("/rank", params=parameters) as response:
            return response.status, await response.json()

    async def stats(self):
        async with self.client.get("/stats") as response:
            return await response.json()

    async def stats_when(self, **wanted):
        while not wanted.items() <= (stats := await self.stats()).items():
            pass
        return stats

    def sql(self, statement, *parameters):
        with contextlib.closing(sqlite3.connect(self.database)) as db:
            return db.execute(statement, parameters).fetchall()

    def best(self, user, category, k):
        """By NumPy alone. `user` is None for a ranking that is not personal."""
        rows = self.sql("SELECT id, features FROM items WHERE category = ?", category)
        ids, blobs = zip(*rows, strict=True)
        tastes = self.sql("SELECT taste FROM tastes WHERE user = ?", user)
        features, taste = as_vectors(blobs), as_vectors(tastes[0]) if tastes else np.zeros(WIDTH)
        scores = np.maximum(np.hstack([features, features * taste]) @ HIDDEN, 0) @ OUTPUT
        return [ids[place] for place in np.argsort(-scores[:, 0])[:k]]

    @contextlib.asynccontextmanager
    async def stalled(self, store):
        """Keep one of the server's connections busy with a query that waits for the test."""
        connection, is_busy, may_end = self.app.state.stores[store], Signal(), Signal()
        await connection.create_function("stall", 0, lambda: is_busy.set() or may_end.result())
        stalling = asyncio.ensure_future(connection.execute_fetchall("SELECT stall()"))
        await is_busy
        try:
            yield
        finally:
            may_end.set()
            await stalling


@pytest.fixture
async def service(tmp_path):
    create_store(database := tmp_path / "store.db")
    app = create_app(database)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as client:
            service = Service(app, client, database)
            await service.stats()
            yield service
        server.should_exit = True
        await serving


async def test_concurrent_requests_get_their_own_rankings(service):
    asks = [(user, category) for user in range(10) for category in ("books", "films", "games")]
    answers = await asyncio.gather(*(service.rank(*ask, k=5) for ask in asks))
    for (user, category), (status, answer) in zip(asks, answers, strict=True):
        assert status == 200
        assert answer["items"] == service.best(user if answer["personal"] else None, category, 5)
    sizes = (await service.stats())["batch_sizes"]
    assert sum(int(rows) * count for rows, count in sizes.items()) == 10 * (300 + 40 + 3)


async def test_a_known_user_gets_a_personal_ranking(service):
    while not (answer := (await service.rank())[1])["personal"]:
        pass  # On a busy machine, the lookup may miss its budget.
    assert answer["items"] == service.best(7, "books", 10) != service.best(None, "books", 10)


async def test_an_unknown_user_gets_a_ranking_that_is_not_personal(service):
    status, answer = await service.rank(user=12345)
    assert (status, answer["personal"]) == (200, False)
    assert answer["items"] == service.best(None, "books", 10)


async def test_a_slow_optional_lookup_is_left_behind(service):
    async with service.stalled("tastes"):
        status, answer = await service.rank()
    assert (status, answer["personal"], (await service.stats())["fallbacks"]) == (200, False, 1)


async def test_error_codes_become_statuses(service):
    status, answer = await service.rank(category="hats")
    assert (status, answer["code"], answer["node"]) == (404, "NOT_FOUND", "candidates")
    assert (await service.rank(user=2**70))[0] == 400
    async with service.stalled("items"):
        assert (await service.rank(timeout=0.05))[0] == 504
    service.sql("DROP TABLE items")
    assert (await service.rank())[0] == 503
    assert (await service.stats())["retries"] == 2


async def test_a_client_that_leaves_cancels_its_step(service):
    async with service.stalled("items"):
        request = asyncio.create_task(service.rank())
        await service.stats_when(running=1)
        request.cancel()
        stats = await service.stats_when(running=0)
    assert stats["failures_by_code"] == {"CANCELLED": 1}


async def test_requests_beyond_the_queue_are_turned_away(service):
    async with service.stalled("items"):
        admitted = [asyncio.create_task(service.rank(category="games")) for _ in range(64 + 256)]
        await service.stats_when(running=64, queued=256)
        assert (await service.rank())[0] == 429
    assert {status for status, _ in await asyncio.gather(*admitted)} == {200}
