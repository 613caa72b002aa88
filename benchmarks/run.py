"""Time flowexec beside its peers, and print a Markdown table. Arguments pick rows by number."""

import asyncio
import functools
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import chains
import native_ops
import numpy as np
from timing import Timer, median_seconds, repeated

import flowexec as fx

SMALL = np.random.default_rng(1).standard_normal(16, np.float32)


class Row(NamedTuple):
    """`target` is the least that the peer's figure divided by ours should be."""

    work: str
    ours: float
    peer_name: str
    peer: float
    target: float
    unit: str = "s"


def race(
    work: str,
    target: float,
    ours: Callable[[], Any],
    peers: dict[str, Callable[[], Any]],
    **options: int,
) -> Iterator[Row]:
    for peer in peers.values():
        np.testing.assert_allclose(ours(), np.asarray(peer()), rtol=1e-4, atol=1e-5)
    timers = {name: repeated(fn) for name, fn in {"ours": ours, **peers}.items()}
    yield from compare(work, target, timers, **options)


def compare(work: str, target: float, timers: dict[str, Timer], **options: int) -> Iterator[Row]:
    seconds = median_seconds(timers, **options)
    ours = seconds.pop("ours")
    return (Row(work, ours, name, theirs, target) for name, theirs in seconds.items())


def small_chains() -> Iterator[Row]:
    for work, length, target, build in [
        ("1 op on 16 floats, compiled", 1, 4, chains.flowexec_compiled),
        ("20 ops on 16 floats, compiled", 20, 4, chains.flowexec_compiled),
        ("20 ops on 16 floats, `Session.run`", 20, 1, chains.flowexec_session),
    ]:
        peers = {"ONNX Runtime": chains.onnx_runtime(length, SMALL)}
        yield from race(work, target, build(length, SMALL), peers)


def large_chain() -> Iterator[Row]:
    data = np.random.default_rng(2).standard_normal(4 * 2**20, np.float32)
    ours = chains.flowexec_compiled(12, data)
    peers = {
        "ONNX Runtime": chains.onnx_runtime(12, data),
        "TensorFlow with XLA": chains.tensorflow_xla(12, data),
    }
    yield from race("12 ops on 4M floats, compiled", 2, ours, peers)
    tracemalloc.start()
    output = ours()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield Row("the same, peak memory", peak, "its output", output.nbytes, 1 / 1.1, "B")


def coroutines() -> Iterator[Row]:
    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
    async def yield_once(x: np.ndarray) -> np.ndarray:
        await asyncio.sleep(0)
        return x

    with fx.Graph() as graph:
        x = fx.placeholder("float32", [SMALL.size])
        function = fx.Session(graph).compile([yield_once(x) for _ in range(200)], [x])

    async def ours() -> Any:
        return await function.run_async(SMALL)

    async def by_hand() -> Any:
        return await asyncio.gather(*[yield_once.fn(SMALL) for _ in range(200)])

    async def time_calls(work: Callable[[], Awaitable[Any]], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            await work()
        return time.perf_counter() - start

    with asyncio.Runner() as runner:
        np.testing.assert_array_equal(runner.run(ours()), runner.run(by_hand()))
        timers = {
            "ours": lambda count: runner.run(time_calls(ours, count)),
            "`asyncio.gather`": lambda count: runner.run(time_calls(by_hand, count)),
        }
        yield from compare("200 `async def` nodes that yield once", 1, timers)


def build_and_run() -> Iterator[Row]:
    peers = {"TensorFlow": functools.partial(chains.tensorflow_from_scratch, 10_000, SMALL)}
    work = "build 10,000 nodes and run them once"
    yield from race(work, 8, lambda: chains.flowexec_session(10_000, SMALL)(), peers, rounds=3)


def import_time() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def timer(module: str, count: int) -> float:
            code = f"from time import perf_counter as t; a = t(); import {module}; print(t() - a)"
            command = [sys.executable, "-c", code]
            return sum(
                float(subprocess.check_output(command, env=environment)) for _ in range(count)
            )

        timers = {
            "ours": functools.partial(timer, "flowexec"),
            "`import numpy`": functools.partial(timer, "numpy"),
        }
        yield from compare("`import flowexec`", 0.5, timers)


def native_chain() -> Iterator[Row]:
    data = np.arange(4, dtype=np.int32)
    peers = {"TensorFlow": native_ops.on_tensorflow(200, data)}
    work = "200 C++ MyAdd nodes on 4 ints, `Session.run`"
    yield from race(work, 1, native_ops.on_flowexec(200, data), peers)


def quantity(value: float, unit: str) -> str:
    scale, prefix = next(p for p in [(1e6, "M"), (1, ""), (1e-3, "m"), (0, "µ")] if value >= p[0])
    return f"{value / (scale or 1e-6):.3g} {prefix}{unit}"


BENCHMARKS = [small_chains, large_chain, coroutines, build_and_run, import_time, native_chain]


def main() -> None:
    print("| Work | flowexec | Peer | Its figure | Peer ÷ flowexec | Target |")
    print("|---|---|---|---|---|---|")
    for benchmark in [BENCHMARKS[int(number) - 1] for number in sys.argv[1:]] or BENCHMARKS:
        for row in benchmark():
            ratio = row.peer / row.ours
            verdict = f"≥ {row.target:.2g}" + ("" if ratio >= row.target else ", **missed**")
            ours, peer = quantity(row.ours, row.unit), quantity(row.peer, row.unit)
            print(
                f"| {row.work} | {ours} | {row.peer_name} | {peer} | {ratio:.2f} | {verdict} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
