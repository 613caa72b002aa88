"""One chain of elementwise ops: add, multiply, tanh, subtract, and round again."""

import functools
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
import peers
from peers import ORT, TENSORFLOW, XLA
from rows import Row, race

SMALL = np.random.default_rng(1).standard_normal(16, np.float32)


def chain(length: int) -> peers.Model:
    """No two constants are equal, so nothing can be merged."""
    constants = np.random.default_rng(0).uniform(0.5, 1.5, length).astype(np.float32).tolist()

    def model(m: Any, x: Any) -> Any:
        for index, c in enumerate(constants):
            op = index % 4
            x = x + c if op == 0 else x * c if op == 1 else m.tanh(x) if op == 2 else x - c
        return x

    return model


def small_chains() -> Iterator[Row]:
    for work, model, target, build in [
        ("1 op on 16 floats, compiled", chain(1), 4, peers.flowexec_compiled),
        ("20 ops on 16 floats, compiled", chain(20), 4, peers.flowexec_compiled),
        ("20 ops on 16 floats, `Session.run`", chain(20), 1, peers.flowexec_session),
    ]:
        yield from race(
            work, build(model, SMALL), {ORT: peers.onnx_runtime(model, SMALL)}, {ORT: target}
        )


def large_chain() -> Iterator[Row]:
    model, data = chain(12), np.random.default_rng(2).standard_normal(4 * 2**20, np.float32)
    ours = peers.flowexec_compiled(model, data)
    others = {ORT: peers.onnx_runtime(model, data), XLA: peers.tensorflow_function(model, data)}
    yield from race("12 ops on 4M floats", ours, others, {ORT: 2, XLA: 2})
    tracemalloc.start()
    output = ours()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    yield Row("12 ops on 4M floats: peak memory", peak, "its output", output.nbytes, 1 / 1.1, "B")


def build_and_run() -> Iterator[Row]:
    model = chain(10_000)
    yield from race(
        "build 10,000 nodes and run them once",
        lambda: peers.flowexec_session(model, SMALL)(),
        {TENSORFLOW: functools.partial(peers.tensorflow_from_scratch, model, SMALL)},
        {TENSORFLOW: 8},
        rounds=3,
    )
