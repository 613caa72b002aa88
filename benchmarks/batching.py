"""Many concurrent callers of one model, on one row each, with and without `fx.batched`."""

import asyncio
import functools
import time
from collections.abc import Iterator

import numpy as np
from rows import Row, compare
from small_models import perceptron, perceptron_layers
from timing import Timer

import flowexec as fx

CALLERS = 64
WIDTHS = 512, 2048
MAX_BATCH = 32


def batching() -> Iterator[Row]:
    """The unit of work is one request from every caller."""
    for width in WIDTHS:
        yield from _race(width)


def _race(width: int) -> Iterator[Row]:
    rows = np.random.default_rng(0).standard_normal((CALLERS, 1, width), np.float32)
    expected = rows.astype(np.float64)
    for weights, bias in perceptron_layers(width):
        expected = np.maximum(expected @ weights + bias, 0)
    model = functools.partial(perceptron(width), fx)
    with fx.Graph() as graph:
        x = fx.placeholder("float32", ["batch", width])
        outputs = {"batched": fx.batched(model, [x], max_size=MAX_BATCH), "unbatched": model(x)}
    functions = {name: fx.Session(graph).compile(y, [x]) for name, y in outputs.items()}
    for function in functions.values():
        _, results = asyncio.run(_serve(function, rows, 1))
        np.testing.assert_allclose(results, expected, atol=1e-3)
    batched, alone = (_timer(function, rows) for function in functions.values())
    work = f"{CALLERS} callers of an MLP of width {width} on one row each, batched"
    peer = "not batched"
    return compare(work, batched, {peer: [alone]}, {peer: 2})


def _timer(function: fx.CompiledFunction, rows: np.ndarray) -> Timer:
    return lambda count: asyncio.run(_serve(function, rows, count))[0]


async def _serve(
    function: fx.CompiledFunction, rows: np.ndarray, count: int
) -> tuple[float, list[np.ndarray]]:
    """Each caller makes `count` requests in turn. Gives the seconds, and the last results."""

    async def caller(row: np.ndarray) -> np.ndarray:
        for _ in range(count):
            result = await function.run_async(row)
        return result

    start = time.perf_counter()
    results = await asyncio.gather(*map(caller, rows))
    return time.perf_counter() - start, results
