"""Awaited steps, beside the same work written with asyncio by hand."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
from chains import SMALL
from rows import Row, assert_agree, compare

import flowexec as fx

Awaited = Callable[[], Awaitable[Any]]


@fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
async def yield_once(x: np.ndarray) -> np.ndarray:
    await asyncio.sleep(0)
    return x


next_turn = fx.register_op("NextTurn", inputs=["x: float32[n]"], outputs=["y: float32[n]"])


@fx.register_kernel("NextTurn")
class NextTurn(fx.AsyncOpKernel):
    def compute_async(self, ctx: fx.ComputeContext, done: Callable[[], None]) -> None:
        ctx.set_output(0, ctx.input(0))
        asyncio.get_running_loop().call_soon(done)


def _race(
    work: str, model: Callable[[fx.Tensor], Any], peer: str, theirs: Awaited, target: float
) -> Iterator[Row]:
    with fx.Graph() as graph:
        x = fx.placeholder("float32", SMALL.shape)
        function = fx.Session(graph).compile(model(x), [x])

    def ours() -> Awaitable[Any]:
        return function.run_async(SMALL)

    async def time_calls(work: Awaited, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            await work()
        return time.perf_counter() - start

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
    return _race(
        work, lambda x: five_ops(fx, yield_once(x)), "`create_task` by hand", by_hand, 1 / 1.3
    )
