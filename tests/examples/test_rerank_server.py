"""The example service on a small random model, under uvicorn, over loopback."""

import asyncio
import contextlib
import os
import signal
import socket
import sqlite3
import sys
import weakref
from pathlib import Path

import aiohttp
import aiosqlite
import numpy as np
import onnx
import psutil
import pytest
import uvicorn

import flowexec as fx
from rerank_model import fetch_texts
from rerank_server import create_app
from rerank_store import create_store, made_up_passages
from support.gates import Signal
from support.tiny_encoder import embed_in_numpy, write_model

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["a", "tea", "pot", "on", "rail", "is", "late"]
PASSAGES = [" ".join(np.random.default_rng(i).choice(WORDS, 1 + i % 9)) for i in range(400)]


class Client:
    def __init__(self, http):
        self.http = http

    async def get(self, path):
        async with self.http.get(path) as response:
            return response.status, await response.text()

    async def rerank(self, ids=(0, 1, 2), query="tea", timeout=60):
        parameters = [("query", query), ("timeout", timeout), *(("id", key) for key in ids)]
        async with self.http.get("/rerank", params=parameters) as response:
            return response.status, await response.json()


def assert_right(reply, ids, query="tea"):
    status, answer = reply
    scores = {key: embed_in_numpy(PASSAGES[key]) @ embed_in_numpy(query) for key in ids}
    assert (status, sorted(answer["ids"])) == (200, sorted(ids))
    assert answer["scores"] == sorted(answer["scores"], reverse=True)
    np.testing.assert_allclose(answer["scores"], [scores[key] for key in answer["ids"]], atol=1e-5)


def write_blind_model(folder):
    """A model that gives every text the vector 0."""
    model = onnx.load(path := folder / "onnx" / "model.onnx")
    (gain,) = (x for x in model.graph.initializer if x.name == "gain")
    gain.CopyFrom(onnx.numpy_helper.from_array(np.zeros(12, "float32"), "gain"))
    onnx.save(model, path)


@pytest.fixture
def folder(tmp_path):
    create_store(tmp_path / "store.db", PASSAGES)
    write_model(tmp_path)
    return tmp_path


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as db, db:
        db.execute(statement)


class InProcess(Client):
    def __init__(self, http, service):
        self.http, self.service = http, service

    def stats(self):
        return self.service.rerank.session.stats()

    async def stats_when(self, **wanted):
        while not wanted.items() <= (stats := self.stats()).items():
            await asyncio.sleep(0.001)
        return stats

    @contextlib.asynccontextmanager
    async def stalled(self):
        """Keep the server's connection busy with a query that waits for the test."""
        store, is_busy, may_end = self.service.store, Signal(), Signal()
        await store.create_function("stall", 0, lambda: is_busy.set() or may_end.result())
        stalling = asyncio.ensure_future(store.execute_fetchall("SELECT stall()"))
        await is_busy
        try:
            yield
        finally:
            may_end.set()
            await stalling


@pytest.fixture
async def client(folder):
    app = create_app(folder / "store.db", folder)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            assert (await Client(http).get("/ready"))[0] == 200
            yield InProcess(http, app.state.service)
        server.should_exit = True
        await serving


def test_the_made_up_passages_have_a_long_tail_of_lengths():
    lengths = [len(passage.split()) for passage in made_up_passages()]
    assert 4 * np.median(lengths) < np.percentile(lengths, 99) <= 254


async def test_concurrent_requests_get_their_own_rankings(client):
    asks = [(list(range(i, i + 5)), WORDS[i % 7]) for i in range(30)]
    for ask, reply in zip(
        asks, await asyncio.gather(*(client.rerank(*x) for x in asks)), strict=True
    ):
        assert_right(reply, *ask)
    stats = client.stats()
    assert sum(rows * count for rows, count in stats["batch_sizes"].items()) == 30 * 6
    assert stats["cache_hits"] == 30 * 5 - 34


async def test_the_first_request_finds_all_compiled(compilations, client):
    assert compilations
    compilations.clear()
    assert_right(await client.rerank(), [0, 1, 2])
    assert not compilations


async def test_error_codes_become_statuses_and_readiness_follows_the_store(client, folder):
    status, answer = await client.rerank([1, 12345])
    assert (status, answer["code"], answer["node"]) == (404, "NOT_FOUND", "fetch")
    assert (await client.rerank([2**70]))[0] == (await client.rerank(query="x" * 50))[0] == 400
    async with client.stalled():
        assert (await client.rerank([9], timeout=0.05))[0] == 504
    sql(folder, "DROP TABLE passages")
    assert (await client.rerank([8]))[0] == (await client.get("/ready"))[0] == 503
    assert client.stats()["retries"] == 2


async def test_a_client_that_leaves_cancels_its_step(client):
    async with client.stalled():
        request = asyncio.create_task(client.rerank())
        await client.stats_when(running=1)
        request.cancel()
        stats = await client.stats_when(running=0)
    assert stats["failures_by_code"] == {"CANCELLED": 1}


async def test_requests_beyond_the_queue_are_turned_away(client):
    async with client.stalled():
        admitted = [asyncio.create_task(client.rerank([0])) for _ in range(128 + 256)]
        await client.stats_when(running=128, queued=256)
        assert (await client.rerank())[0] == 429
    assert {status for status, _ in await asyncio.gather(*admitted)} == {200}


async def test_the_model_is_swapped_under_load(client, folder):
    service, replies = client.service, []
    old_graph = weakref.ref(service.rerank.graph)
    await client.rerank()
    sql(folder, "DELETE FROM passages WHERE id < 3")  # Only the cache has them now.

    async def ask_until_the_new_model_answers():
        while not replies or any(replies[-1][1]["scores"]):
            replies.append(await client.rerank())

    write_blind_model(folder)
    await asyncio.gather(
        service.load(folder), *(ask_until_the_new_model_answers() for _ in range(8))
    )
    for reply in replies:
        if any(reply[1]["scores"]):
            assert_right(reply, [0, 1, 2])
    assert old_graph() is None


async def test_the_limit_on_the_store_holds_across_a_swap(client, folder):
    service, asked = client.service, []
    store, old = service.store, service.rerank
    async with client.stalled():
        plain = store.execute_fetchall
        store.execute_fetchall = lambda *query: asked.append(query) or plain(*query)
        requests = [asyncio.create_task(client.rerank([key])) for key in range(8)]
        while len(asked) < 8:
            await asyncio.sleep(0.001)
        swap = asyncio.create_task(service.load(folder))
        while service.rerank is old:
            await asyncio.sleep(0.001)
        requests.append(asyncio.create_task(client.rerank([8])))
        await client.stats_when(running=1)
        await client.get("/metrics")  # The loop has had its turns.
        assert len(asked) == 8
    for key, reply in enumerate(await asyncio.gather(*requests)):
        assert_right(reply, [key])
    await swap


async def test_a_model_that_cannot_be_loaded_leaves_the_old_one_serving(client, folder):
    (folder / "onnx" / "model.onnx").write_bytes(b"half a file")
    with pytest.raises(fx.OpError):
        await client.service.load(folder)
    assert_right(await client.rerank(), [0, 1, 2])


async def test_the_op_that_reads_the_store_by_itself(folder):
    function = fx.function(lambda ids: fetch_texts(ids), inputs=["ids: int64[n]"])
    async with (
        aiosqlite.connect(folder / "store.db") as store,
        function.with_options(resources={"store": store}) as fetch,
    ):
        assert (await fetch.run_async([5, 3, 5])).tolist() == [PASSAGES[i] for i in (5, 3, 5)]
        with pytest.raises(fx.NotFoundError, match="no passage -1"):
            await fetch.run_async([3, -1])


class Process(Client):
    def __init__(self, http, process):
        self.http, self.process = http, process

    async def logs(self, text):
        lines = []
        while not lines or text not in lines[-1]:
            lines.append((await self.process.stderr.readline()).decode())
            assert lines[-1], "".join(lines)


@contextlib.asynccontextmanager
async def in_a_process(folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--no-access-log", *options),
            *("--factory", "rerank_server:from_environment", "--fd", str(listener.fileno())),
            env={
                **os.environ,
                "RERANK_STORE": str(folder / "store.db"),
                "RERANK_MODEL": str(folder),
            },
            pass_fds=[listener.fileno()],
            stderr=asyncio.subprocess.PIPE,
        )
    try:
        async with aiohttp.ClientSession(url) as http:
            yield Process(http, process)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def test_a_process_has_metrics_reloads_on_sighup_and_stops_gracefully(folder):
    async with in_a_process(folder) as client:
        await client.logs("startup complete")
        assert_right(await client.rerank(), [0, 1, 2])
        assert (await client.rerank([-1]))[0] == 404
        _, metrics = await client.get("/metrics")
        for name in "step_duration_seconds", "queue_duration_seconds", "batch_size":
            assert f"flowexec_{name}_bucket" in metrics
        assert 'flowexec_step_failures_total{flowexec_code="NOT_FOUND"' in metrics

        write_blind_model(folder)
        client.process.send_signal(signal.SIGHUP)
        await client.logs("now serving")
        assert (await client.rerank())[1]["scores"] == [0, 0, 0]

        async def lookups_begun():
            lines = (await client.get("/metrics"))[1].splitlines()
            return [x for x in lines if "queue_duration_seconds_count" in x and "fetch" in x]

        with contextlib.closing(sqlite3.connect(folder / "store.db")) as db:
            db.execute("BEGIN EXCLUSIVE")
            before, in_flight = await lookups_begun(), asyncio.create_task(client.rerank([7]))
            while await lookups_begun() == before:
                pass
            client.process.terminate()
            await client.logs("Waiting for connections to close")
        assert await in_flight == (200, {"ids": [7], "scores": [0]})
        await client.logs("Application shutdown complete")


async def test_several_workers_each_serve(folder):
    async with in_a_process(
        folder, "--workers", "2", "--timeout-worker-healthcheck", "60"
    ) as client:
        for _ in range(2):
            await client.logs("startup complete")
        children = psutil.Process(client.process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        assert len(workers) == 2
        for paused in workers:  # So the other one must answer.
            paused.suspend()
            try:
                async with aiohttp.ClientSession(client.http._base_url) as http:
                    assert_right(await Client(http).rerank(), [0, 1, 2])
            finally:
                paused.resume()
