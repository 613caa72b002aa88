"""Awaited steps, beside the same work written with asyncio by hand."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
from chains import SMALL
from rows import Row, assert_agree, compare

import flowexec as fx

Awaited = Callable[[], Awaitable[Any]]

TIMEOUT = 5


@fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
async def yield_once(x: np.ndarray) -> np.ndarray:
    await asyncio.sleep(0)
    return x


@fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
async def yield_five_times(x: np.ndarray) -> np.ndarray:
    for _ in range(5):
        await asyncio.sleep(0)
    return x


next_turn = fx.register_op("NextTurn", inputs=["x: float32[n]"], outputs=["y: float32[n]"])


@fx.register_kernel("NextTurn")
class NextTurn(fx.AsyncOpKernel):
    def compute_async(self, ctx: fx.ComputeContext, done: Callable[[], None]) -> None:
        ctx.set_output(0, ctx.input(0))
        asyncio.get_running_loop().call_soon(done)


def _race(
    work: str,
    model: Callable[[fx.Tensor], Any],
    peer: str,
    theirs: Awaited,
    target: float | None,
    callers: int = 1,
    timeout: float | None = None,
) -> Iterator[Row]:
    """Time one step, while that many callers each make one after another."""
    with fx.Graph() as graph:
        x = fx.placeholder("float32", SMALL.shape)
        function = fx.Session(graph).compile(model(x), [x])

    def ours() -> Awaitable[Any]:
        return function.run_async(SMALL, timeout=timeout)

    async def call(work: Awaited, count: int) -> None:
        for _ in range(count):
            await work()

    async def time_calls(work: Awaited, count: int) -> float:
        each, start = math.ceil(count / callers), time.perf_counter()
        await asyncio.gather(*[call(work, each) for _ in range(callers)])
        return (time.perf_counter() - start) * count / (each * callers)

    async def check() -> None:
        assert_agree(await ours(), await theirs(), peer)

    with asyncio.Runner() as runner:
        runner.run(check())
        our_timer, their_timer = (
            lambda n, x=x: runner.run(time_calls(x, n)) for x in (ours, theirs)
        )
        yield from compare(work, our_timer, {peer: [their_timer]}, {peer: target}, rounds=25)


def side_by_side() -> Iterator[Row]:
    def gather() -> Awaitable[Any]:
        return asyncio.gather(*[yield_once.fn(SMALL) for _ in range(200)])

    for work, op, target in [
        ("200 `async def` nodes that yield once", yield_once, 1),
        ("200 done-callback nodes that wait one turn", next_turn, 1 / 0.6),
        ("200 done-callback nodes that end at once", fx.async_identity, 1 / 0.6),
    ]:
        yield from _race(
            work, lambda x, op=op: [op(x) for _ in range(200)], "`asyncio.gather`", gather, target
        )


def awaited_step() -> Iterator[Row]:
    def five_ops(m: Any, x: Any) -> Any:
        return m.tanh((x + 0.5) * 1.5 - 0.25) * 2

    async def by_hand() -> np.ndarray:
        return five_ops(np, await asyncio.create_task(yield_once.fn(SMALL)))

    work = "an awaited step: a coroutine, then 5 small ops"
    return _race(work, lambda x: five_ops(fx, yield_once(x)), "`create_task` by hand", by_hand, 1)


def small_service() -> Iterator[Row]:
    generator = np.random.default_rng(0)
    first, second = (generator.standard_normal(x, np.float32) for x in [(48, 32), (32, 4)])

    def network(features: list[Any]) -> Any:
        return np.maximum(np.concatenate(features) @ first, 0) @ second

    async def by_hand(op: Any) -> np.ndarray:
        async with asyncio.timeout(TIMEOUT):
            return network(await asyncio.gather(*[op.fn(SMALL) for _ in range(3)]))

    # A step sleeps through the longer waits, and has to set a timer, as it would for a real lookup.
    for work, op, target in [
        ("50 callers: three coroutines, a small network and a timeout", yield_once, 1.25),
        ("the same, with waits of five turns", yield_five_times, None),
    ]:
        yield from _race(
            work,
            lambda x, op=op: network([op(x) for _ in range(3)]),
            "`gather` and `timeout` by hand",
            functools.partial(by_hand, op),
            target,
            callers=50,
            timeout=TIMEOUT,
        )
