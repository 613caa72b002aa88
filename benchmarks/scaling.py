"""How time and memory grow with the graph, and the time to import. Each runs in a new process."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from chains import SMALL, chain
from rows import Row, compare
from timing import in_new_process, seconds_to

import flowexec as fx

_ROUNDS = 3


def _build_plan_and_run(count: int) -> list[float]:
    """The seconds of each, and the bytes by which the process has grown."""

    def peak() -> int:
        with open("/proc/self/status", encoding="ascii") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

    def measure(count: int) -> list[float]:
        made, model = {}, chain(count)
        with fx.Graph() as graph:
            x = fx.placeholder("float32", SMALL.shape)
            built = seconds_to(lambda: made.update(y=model(fx, x)))
        planned = seconds_to(lambda: made.update(f=fx.Session(graph).compile(made["y"], [x])))
        return [
            built,
            planned,
            statistics.median(seconds_to(lambda: made["f"](SMALL)) for _ in range(25)),
        ]

    measure(200)  # What happens only once would flatter the larger graph.
    before = peak()
    return [*measure(count), peak() - before]


def growth() -> Iterator[Row]:
    rounds = [
        [in_new_process(_build_plan_and_run, n) for n in (10_000, 100_000)] for _ in range(_ROUNDS)
    ]
    for index, (what, unit) in enumerate(
        [("build", "s"), ("compile", "s"), ("run", "s"), ("memory", "B")]
    ):
        small, large = (statistics.median(each[size][index] for each in rounds) for size in (0, 1))
        yield Row(f"100,000 nodes: {what}", large, "12 × that of 10,000", 12 * small, 1, unit)


def import_time() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def timer(statement: str, count: int) -> float:
            code = f"from time import perf_counter as t; a = t()\n{statement}\nprint(t() - a)"
            command = [sys.executable, "-c", code]
            return sum(
                float(subprocess.check_output(command, env=environment)) for _ in range(count)
            )

        peer = "`import numpy`"
        peers = {peer: [functools.partial(timer, "import numpy")]}
        alone = functools.partial(timer, "import flowexec")
        yield from compare("`import flowexec`", alone, peers, {peer: 0.67})
        # The built-in ops load with the first node, so the import alone would flatter.
        used = functools.partial(timer, "import flowexec as fx\nwith fx.Graph(): fx.constant(1)")
        yield from compare("`import flowexec`, and a first node", used, peers, {})
