"""Push many steps through one session, with random failures, timeouts and cancellations.

It fails unless every step ends, with its own value or its own error, the session's counts agree
with the callers', and memory, threads and tasks stay level. `make soak` runs it.
"""

import argparse
import asyncio
import gc
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import anyio
import numpy as np
import psutil

import flowexec as fx

ROUNDS = 10
WARM_UP_ROUNDS = 3
BLOCKING_CALLERS = 4
WORKERS = 8
STALL_SECONDS = 60
SESSION_THREADS = "flowexec-loop", "flowexec-worker", "flowexec-helper", "flowexec-watchdog"
FAULT_RATE = 0.02
FAULTS = ["coroutine", "callback", "thread", "batch", "hang"]
# Less than if only the steps that fail leaked one object each.
BLOCKS_PER_STEP = 0.01
SLACK_BLOCKS, SLACK_BYTES = 3000, 32 * 2**20

SHARED_LIMIT = fx.Limit(4)
REQUEST = {"inputs": ["x: int64[n]", "fault: int64[n]"], "outputs": ["y: int64[n]"]}


def fail_if_asked(kind: str, x: np.ndarray, fault: np.ndarray) -> None:
    if (at_fault := fault == FAULTS.index(kind)).any():
        raise fx.AbortedError(f"{kind} refused <{x[at_fault][0]}>")


@fx.op(**REQUEST)
async def lookup(x, fault):
    if fault[0] == FAULTS.index("hang"):
        await asyncio.Event().wait()
    await asyncio.sleep(random.choice([0, 0, 0.001]))
    fail_if_asked("coroutine", x, fault)
    return x


notify = fx.register_op("SoakNotify", **REQUEST)


@fx.register_kernel("SoakNotify")
class Notify(fx.AsyncOpKernel):
    def compute_async(self, ctx, done):
        def finish():
            try:
                fail_if_asked("callback", ctx.input(0), ctx.input(1))
                ctx.set_output(0, ctx.input(0))
            except fx.OpError as error:
                ctx.fail(error)
            done()

        asyncio.get_running_loop().call_soon(finish)


@fx.op(**REQUEST, expensive=True)
def crunch(x, fault):
    fail_if_asked("thread", x, fault)
    return x


@fx.op(**REQUEST, pure=True, batch=fx.Batch(max_size=32, max_wait=0.002))
def model(x, fault):
    fail_if_asked("batch", x, fault)
    return 3 * x


@fx.op(inputs=["x: int64[n]"], outputs=["y: int64[n]"], limit=64, retries=1, fallback=lambda x: x)
async def flaky(x):
    if random.random() < 0.05:
        raise ConnectionError
    return x


@fx.op(inputs=["key: int64[n]"], outputs=["y: int64[n]"], pure=True, cache=64)
async def cached(key):
    return key


@fx.op(
    inputs=["key: int64[n]"],
    outputs=["y: int64[n]"],
    pure=True,
    cache=fx.Cache(16, by_row=True, finish_within=0.05),
    batch=fx.Batch(max_size=8),
    limit=SHARED_LIMIT,
    retries=1,
    timeout=STALL_SECONDS,
)
async def layered(key):
    return key


@fx.op(inputs=["x: int64[n]"], outputs=["y: int64[n]"], pure=True, limit=SHARED_LIMIT)
def nesting(x):
    """Make a nested run, which needs a slot of the limit that this call has one of."""
    return fx.current_context().resources["nested"][0](x)


@fx.op(inputs=["x: int64[n]"], outputs=["y: int64[n]"], pure=True, limit=SHARED_LIMIT)
def innermost(x):
    return x


def expected(number: int, is_simple: bool) -> int:
    return 2 * number if is_simple else 7 * number + number % 67 + number % 31


class Sample(NamedTuple):
    rss: int
    blocks: int
    threads: int
    tasks: int


class Soak:
    def __init__(self, in_flight: int, seed: int) -> None:
        self.in_flight, self.random = in_flight, random.Random(seed)
        self.outcomes: Counter[str] = Counter()
        self._lock = threading.Lock()
        with fx.Graph() as graph:
            x, fault = fx.placeholder("int64", ["n"]), fx.placeholder("int64", ["n"])
            self.served = fx.Variable(0, "int64")
            y = model(lookup(x, fault), fault) + notify(x, fault) + crunch(x, fault)
            y = y + fx.guarded(flaky, [x], limit=32, timeout=STALL_SECONDS)
            y = y + cached(x % 67) + layered(x % 31)
            y = y + fx.batched(lambda x: nesting(flaky(x)), [x])
            simple = lookup(x, fault) + notify(x, fault)  # Its plan is written out straight.
            with graph.control_dependencies([y]):
                count = self.served.assign_add(1)
        # A few short of the callers, so that some steps queue.
        nested: list[fx.CompiledFunction] = []
        options = {"max_steps": in_flight, "threads": WORKERS, "resources": {"nested": nested}}
        self.session = fx.Session(graph, **options)
        self.function = self.session.compile([y, count], [x, fault])
        self.simple = self.session.compile([simple], [x, fault])
        with graph:
            nested.append(self.session.compile(innermost(x), [x]))

    def plan(self) -> tuple[str | None, float | None]:
        """A step's fault, and the time after which its caller gives up."""
        fault = self.random.choice(FAULTS) if self.random.random() < FAULT_RATE else None
        is_impatient = fault == "hang" or self.random.random() < FAULT_RATE
        return fault, self.random.expovariate(10) if is_impatient else None

    def judge(self, number: int, fault: str | None, patience: float | None, outcome) -> None:
        if isinstance(outcome, list):
            is_simple = len(outcome) == 1
            kind = "OK, simple" if is_simple else "OK"
            is_right = not fault and outcome[0].tolist() == [expected(number, is_simple)]
        elif isinstance(outcome, asyncio.CancelledError):
            kind, is_right = "CANCELLED", patience is not None
        elif isinstance(outcome, fx.DeadlineExceededError):
            kind, is_right = outcome.code.name, patience is not None
        else:
            kind, is_right = outcome.code.name, f"{fault} refused <{number}>" in str(outcome)
        require(is_right, f"step {number}, with the fault {fault}, gave {outcome!r}")
        with self._lock:
            self.outcomes[kind] += 1

    def call_blocking(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            fault, patience = self.plan()
            try:
                outcome = self.function(*feeds(number, fault), timeout=patience)
            except fx.OpError as error:
                outcome = error
            self.judge(number, fault, patience, outcome)

    async def call_awaited(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            fault, patience = self.plan()
            timeout, cancel_after = (patience, None) if number % 2 else (None, patience)
            is_simple = number % 5 == 0 and fault not in ("thread", "batch")
            function = self.simple if is_simple else self.function
            outcome = asyncio.CancelledError()
            try:
                with anyio.move_on_after(cancel_after):
                    outcome = await function.run_async(*feeds(number, fault), timeout=timeout)
            except fx.OpError as error:
                outcome = error
            self.judge(number, fault, patience, outcome)

    async def call_streamed(self, numbers: Iterator[int]) -> None:
        taken: list[int] = []

        def items():
            for number in numbers:
                taken.append(number)
                yield feeds(number, None)

        async for outcome in self.function.map_async(items(), return_exceptions=True):
            self.judge(taken.pop(0), None, None, outcome)

    async def watch(self) -> None:
        while True:
            before = self.outcomes.total()
            await anyio.sleep(STALL_SECONDS)
            require(self.outcomes.total() > before, f"steps hang: {self.session.stats()}")

    async def run_round(self, numbers: Iterator[int]) -> Sample:
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(self.watch)
            async with anyio.create_task_group() as callers:
                for _ in range(BLOCKING_CALLERS):
                    callers.start_soon(anyio.to_thread.run_sync, self.call_blocking, numbers)
                callers.start_soon(self.call_streamed, numbers)
                for _ in range(self.in_flight):
                    callers.start_soon(self.call_awaited, numbers)
            watchers.cancel_scope.cancel()
        await anyio.sleep(0.2)  # For the calls that their steps left behind.
        gc.collect()
        rss, blocks = psutil.Process().memory_info().rss, sys.getallocatedblocks()
        tasks = sum(isinstance(x, asyncio.Task) and not x.done() for x in gc.get_objects())
        return Sample(rss, blocks, threading.active_count(), tasks)

    def check_counts(self, steps: int) -> None:
        stats, failures = self.session.stats(), self.outcomes.copy()
        succeeded, _ = failures.pop("OK"), failures.pop("OK, simple")
        nested = stats["nodes"]["innermost"]["calls"]
        print(f"{dict(self.outcomes)}\n{ {**stats, 'batch_sizes': len(stats['batch_sizes'])} }")
        require(self.outcomes.total() == stats["steps"] - nested == steps, "a step was lost")
        require(stats["running"] == stats["queued"] == 0, "a step is still in the session")
        require(failures == stats["failures_by_code"], "the counts of failures differ")
        # A step may pass its deadline, or be cancelled, after it has been counted.
        late = failures["DEADLINE_EXCEEDED"] + failures["CANCELLED"]
        served = self.session.run(self.served.read())
        require(succeeded <= served <= succeeded + late, f"the variable counted {served} steps")


def feeds(number: int, fault: str | None) -> tuple[np.ndarray, np.ndarray]:
    return np.array([number], np.int64), np.array([FAULTS.index(fault) if fault else -1], np.int64)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        print(f"FAILED: {complaint}", flush=True)
        os._exit(1)  # Callers that hang would hold up any other way out.


def check_level(warm: Sample, last: Sample, steps: int) -> None:
    blocks = SLACK_BLOCKS + BLOCKS_PER_STEP * steps
    require(last.blocks - warm.blocks < blocks, "objects pile up")
    require(last.rss - warm.rss < SLACK_BYTES, "memory grows")
    require(last.threads <= warm.threads + WORKERS, "threads pile up")
    require(last.tasks <= 1, "tasks pile up")


async def main(steps: int, in_flight: int, seed: int) -> None:
    random.seed(seed)
    soak, samples, started = Soak(in_flight, seed), [], time.monotonic()
    print(f"{'steps':>9} {'seconds':>8} {'MiB':>6} {'blocks':>8} {'threads':>8} {'tasks':>6}")
    for index in range(ROUNDS):
        end = steps * (index + 1) // ROUNDS
        samples.append(x := await soak.run_round(iter(range(steps * index // ROUNDS, end))))
        print(
            f"{end:9} {time.monotonic() - started:8.0f} {x.rss / 2**20:6.0f} {x.blocks:8}"
            f" {x.threads:8} {x.tasks:6}",
            flush=True,
        )
    check_level(samples[WARM_UP_ROUNDS - 1], samples[-1], steps)
    soak.check_counts(steps)
    await soak.session.aclose()
    left = [x.name for x in threading.enumerate() if x.name in SESSION_THREADS]
    require(not left, f"threads outlive the session: {left}")
    print("passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--in-flight", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--library", choices=["asyncio", "uvloop", "trio"], default="asyncio")
    given = parser.parse_args()
    anyio.run(
        main,
        *(given.steps, given.in_flight, given.seed),
        backend="trio" if given.library == "trio" else "asyncio",
        backend_options={"use_uvloop": True} if given.library == "uvloop" else {},
    )
