"""The reranking service beside its twin by hand, each under uvicorn in a process of its own."""

import asyncio
import contextlib
import gc
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import aiosqlite
import numpy as np
from rows import Row
from timing import empty_cache, in_new_process

from rerank_server import Service
from rerank_store import PASSAGES, TOPICS, create_store, made_up_passages
from sentence_model import DEFAULT_MODEL, download

OURS = "rerank_server:from_environment"
TWINS = ["rerank_by_hand:one_call_at_once", "rerank_by_hand:a_call_for_each_core"]
CLIENTS, CANDIDATES, ROUNDS = 32, 5, 3
REQUESTS = {1: 100, CLIENTS: 400}  # in a round, by the number of clients
DEADLINE_SECONDS, OVERLOAD_SECONDS = 1.0, 20


def serving() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        create_store(store := Path(folder, "store.db"), made_up_passages())
        settings = {"RERANK_STORE": str(store), "RERANK_MODEL": str(download(DEFAULT_MODEL))}
        yield from asyncio.run(_race(settings))
        stall = in_new_process(longest_stall, store, settings["RERANK_MODEL"])
        yield Row("the loop's longest stall as the model is swapped", stall, "the bound", 0.05, 1)


async def _race(settings: dict[str, str]) -> list[Row]:
    async with contextlib.AsyncExitStack() as stack:
        ours, *twins = servers = [
            await stack.enter_async_context(server(app, settings)) for app in [OURS, *TWINS]
        ]
        for request in itertools.islice(requests(seed=0), 10):
            want, *others = [await ask(each, request) for each in servers]
            for got in others:
                np.testing.assert_allclose(got["scores"], want["scores"], atol=1e-4)
        alone, crowded = [await _take_turns(servers, clients) for clients in (1, CLIENTS)]
        rows = []
        for work, figures, index, target in [
            (f"reranking for {CLIENTS} clients, for each request", crowded, 0, 1.2),
            (f"reranking for {CLIENTS} clients, the 99th percentile", crowded, 1, 1),
            ("reranking for one client, for each request", alone, 0, 1),
        ]:
            best = min(figures[twin][index] for twin in twins)
            rows.append(Row(work, figures[ours][index], "by hand", best, target))
        in_time = await overloaded(ours, rate=2 / crowded[ours][0])
        work = "reranking at twice its capacity, for each answer in time"
        return [*rows, Row(work, 1 / in_time, "its capacity", crowded[ours][0], 0.8)]


async def _take_turns(
    servers: list[aiohttp.ClientSession], clients: int
) -> dict[aiohttp.ClientSession, list[float]]:
    """Return each server's median figures over the rounds. In a round all get the same requests."""
    figures: dict[Any, list[tuple[float, float]]] = {each: [] for each in servers}
    for seed, each in itertools.product(range(1, ROUNDS + 1), servers):
        await asyncio.sleep(0.5)  # The threads of the last stop spinning.
        figures[each].append(await closed_loop(each, clients, seed))
    return {each: list(map(statistics.median, zip(*x, strict=True))) for each, x in figures.items()}


@contextlib.asynccontextmanager
async def server(app: str, settings: dict[str, str]) -> AsyncIterator[aiohttp.ClientSession]:
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent / "examples")])
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "--factory", app, "--port", str(port)]
    options = ["--log-level", "error", "--timeout-keep-alive", "600"]
    environment = {**os.environ, **settings, "PYTHONPATH": paths}
    connector = aiohttp.TCPConnector(limit=0)
    with subprocess.Popen([*command, *options], env=environment) as process:
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as it:
                while not await _is_ready(it):
                    if process.poll() is not None:
                        raise RuntimeError(f"{app} did not start")
                    await asyncio.sleep(0.1)
                yield it
        finally:
            process.terminate()


async def _is_ready(client: aiohttp.ClientSession) -> bool:
    with contextlib.suppress(aiohttp.ClientConnectionError):
        async with client.get("/ready") as response:
            return response.ok
    return False


def requests(seed: int) -> Iterator[list[tuple[str, Any]]]:
    rng, words = np.random.default_rng(seed), " ".join(TOPICS).split()
    while True:
        query = " ".join(rng.choice(words, rng.integers(3, 12)))
        ids = rng.choice(PASSAGES, CANDIDATES, replace=False).tolist()
        yield [("query", query), *(("id", key) for key in ids)]


async def ask(client: aiohttp.ClientSession, request: list[Any], timeout: float = 60) -> Any:
    """Return the answer, or None if the server says that it would be late."""
    async with client.get("/rerank", params=[*request, ("timeout", timeout)]) as response:
        if response.status == 504:
            return None
        response.raise_for_status()
        return await response.json()


async def closed_loop(
    client: aiohttp.ClientSession, clients: int, seed: int
) -> tuple[float, float]:
    """Return the seconds for each request, and the 99th percentile of their latencies."""
    pending, latencies = itertools.islice(requests(seed), REQUESTS[clients]), []

    async def one_client() -> None:
        for request in pending:
            began = time.perf_counter()
            assert await ask(client, request) is not None
            latencies.append(time.perf_counter() - began)

    start = time.perf_counter()
    await asyncio.gather(*(one_client() for _ in range(clients)))
    return (time.perf_counter() - start) / len(latencies), float(np.percentile(latencies, 99))


async def overloaded(client: aiohttp.ClientSession, rate: float) -> float:
    """Send requests at random times, whatever comes back. Return the answers in time a second."""

    async def is_in_time(delay: float, request: list[Any]) -> bool:
        await asyncio.sleep(delay)
        began = time.perf_counter()
        answer = await ask(client, request, DEADLINE_SECONDS)
        return answer is not None and time.perf_counter() - began <= DEADLINE_SECONDS

    delays = np.random.default_rng(0).uniform(0, OVERLOAD_SECONDS, int(rate * OVERLOAD_SECONDS))
    start = time.perf_counter()
    answers = await asyncio.gather(*map(is_in_time, delays, requests(seed=ROUNDS + 1)))
    return sum(answers) / (time.perf_counter() - start)


def longest_stall(store: Path, model: str) -> float:
    """Swap in a model that has never been converted, while four clients keep the service busy."""

    async def one_client(service: Service, seed: int) -> None:
        for (_, query), *ids in requests(seed):
            await service.rerank.run_async(query, [key for _, key in ids], timeout=60)

    async def swap_under_load() -> float:
        async with aiosqlite.connect(store) as db, contextlib.aclosing(Service(db)) as service:
            await service.load(model)
            clients = [asyncio.create_task(one_client(service, seed)) for seed in range(4)]
            await asyncio.sleep(1)
            with empty_cache():
                swap, longest = asyncio.create_task(service.load(model)), 0.0
                while not swap.done():
                    began = time.perf_counter()
                    await asyncio.sleep(0.001)
                    longest = max(longest, time.perf_counter() - began)
            await swap
            assert not any(client.done() for client in clients), "a request has failed"
            for client in clients:
                client.cancel()
            return longest

    gc.freeze()  # As the server does.
    return asyncio.run(swap_under_load())
