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
from timing import PAUSE_SECONDS, empty_cache, in_new_process

from rerank_server import Service
from rerank_store import PASSAGES, TOPICS, create_store, made_up_passages
from sentence_model import DEFAULT_MODEL, download

OURS = "rerank_server:from_environment"
# Each twin is credited with the better of its ways to use the cores.
TWINS = {
    "batched by length by hand": ["tuned", "tuned_on_each_core"],
    "a call for each request by hand": ["plain", "plain_on_each_core"],
}
CLIENTS, CANDIDATES = 32, 5
# By the number of clients. The turns are short, since the machine's speed drifts.
ROUNDS, REQUESTS = {1: 15, CLIENTS: 5}, {1: 10, CLIENTS: 160}
DEADLINE_SECONDS, OVERLOAD_SECONDS, OVERLOAD_ROUNDS = 1.0, 10, 3

Server = aiohttp.ClientSession


def serving() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        create_store(store := Path(folder, "store.db"), made_up_passages())
        settings = {"RERANK_STORE": str(store), "RERANK_MODEL": str(download(DEFAULT_MODEL))}
        yield from asyncio.run(_race(settings))
        stall = in_new_process(longest_stall, store, settings["RERANK_MODEL"])
        yield Row("the loop's longest stall as the model is swapped", stall, "the bound", 0.05, 1)


async def _race(settings: dict[str, str]) -> list[Row]:
    apps = [OURS, *(f"rerank_by_hand:{app}" for ways in TWINS.values() for app in ways)]
    async with contextlib.AsyncExitStack() as stack:
        servers = {
            app.partition(":")[2]: await stack.enter_async_context(server(app, settings))
            for app in apps
        }
        for request in itertools.islice(requests(seed=0), 10):
            want, *others = [await ask(each, request) for each in servers.values()]
            for got in others:
                np.testing.assert_allclose(got["scores"], want["scores"], atol=1e-4)
        alone, crowded = [await _take_turns(servers, clients) for clients in (1, CLIENTS)]
        rows, ours = [], next(iter(servers))
        for work, figures, index, target in [
            (f"reranking for {CLIENTS} clients, for each request", crowded, 0, 1.2),
            (f"reranking for {CLIENTS} clients, the 99th percentile", crowded, 1, 1),
            ("reranking for one client, for each request", alone, 0, 1),
        ]:
            for name, ways in TWINS.items():
                best = min(figures[way][index] for way in ways)
                rows.append(Row(work, figures[ours][index], name, best, target))
        return [*rows, await _under_overload(servers[ours])]


async def _take_turns(servers: dict[str, Server], clients: int) -> dict[str, list[float]]:
    """Return each server's figures, as means over the rounds. In a round all get the same work."""
    figures: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
    for seed, name in itertools.product(range(1, ROUNDS[clients] + 1), servers):
        await asyncio.sleep(PAUSE_SECONDS)
        figures[name].append(await closed_loop(servers[name], clients, seed))
    return {name: np.mean(each, axis=0).tolist() for name, each in figures.items()}


async def _under_overload(client: Server) -> Row:
    capacities, answers = [], []
    for seed in range(OVERLOAD_ROUNDS):
        capacities.append((await closed_loop(client, CLIENTS, seed))[0])
        answers.append(1 / await overloaded(client, 2 / capacities[-1], seed))
    work = "reranking at twice its capacity, for each answer in time"
    return Row(work, statistics.mean(answers), "its capacity", statistics.mean(capacities), 0.8)


@contextlib.asynccontextmanager
async def server(app: str, settings: dict[str, str]) -> AsyncIterator[Server]:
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


async def _is_ready(client: Server) -> bool:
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


async def ask(client: Server, request: list[Any], timeout: float = 60) -> Any:
    """Return the answer, or None if the server says that it would be late."""
    async with client.get("/rerank", params=[*request, ("timeout", timeout)]) as response:
        if response.status == 504:
            return None
        response.raise_for_status()
        return await response.json()


async def closed_loop(client: Server, clients: int, seed: int) -> tuple[float, float]:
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


async def overloaded(client: Server, rate: float, seed: int) -> float:
    """Send requests at random times, whatever comes back. Return the answers in time a second."""

    async def is_in_time(delay: float, request: list[Any]) -> bool:
        await asyncio.sleep(delay)
        began = time.perf_counter()
        answer = await ask(client, request, DEADLINE_SECONDS)
        return answer is not None and time.perf_counter() - began <= DEADLINE_SECONDS

    delays = np.random.default_rng(seed).uniform(0, OVERLOAD_SECONDS, int(rate * OVERLOAD_SECONDS))
    start = time.perf_counter()
    answers = await asyncio.gather(*map(is_in_time, delays, requests(seed)))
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
