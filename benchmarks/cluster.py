"""Steps on a Dask cluster of two processes: what they gain, and what each one costs."""

import time
from collections.abc import Iterator

import numpy as np
from rows import Row, race

import flowexec as fx

WORKERS = 2
ITEMS = 16
KERNEL_SECONDS = 0.2


def cluster() -> Iterator[Row]:
    from distributed import Client, LocalCluster

    # Neither op is declared pure, so each step also pays for its token.
    @fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"], expensive=True)
    def hold_the_gil(x: int) -> int:
        end = time.thread_time() + KERNEL_SECONDS  # This clock stops while another thread runs.
        while time.thread_time() < end:
            sum(range(1000))
        return x + 1

    def increment(x: int) -> int:
        return x + 1

    with fx.Graph() as graph:
        x = fx.placeholder("int64", [])
        slow = hold_the_gil(x)
        quick = fx.op(inputs=["x: int64[]"], outputs=["y: int64[]"])(increment)(x)
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    no_pages = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, scheduler_kwargs=no_pages, **loopback
        ) as workers,
        Client(workers, set_as_default=False) as client,
        fx.Session(graph, cluster=client) as remote,
        fx.Session(graph) as local,
    ):
        there, here = remote.compile(slow, [x]), local.compile(slow, [x])
        peer = "one process"
        yield from race(
            f"`map` of {ITEMS} items that each hold the GIL for 200 ms, on {WORKERS} workers",
            lambda: np.array(list(there.map(range(ITEMS)))),
            {peer: lambda: np.array(list(here.map(range(ITEMS))))},
            {peer: 1.6},
            rounds=3,
        )
        step, peer = remote.compile(quick, [x]), "`client.submit`"
        yield from race(
            "a trivial step on a cluster",
            lambda: step(1),
            {peer: lambda: client.submit(increment, 1, pure=False).result()},
            {peer: 1 / 1.5},
        )
