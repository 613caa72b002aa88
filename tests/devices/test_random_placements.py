"""Wherever the nodes of a random graph are placed, its results are those of the CPU."""

import asyncio
import contextlib
import os
import re

import numpy as np
import pytest

import flowexec as fx
from support.random_graphs import RandomGraph

# For a longer search: FLOWEXEC_TEST_SEEDS=1000:3000
SEEDS = range(*map(int, os.environ.get("FLOWEXEC_TEST_SEEDS", "0:40").split(":")))
WEIGHTS = np.arange(9, dtype=np.float32).reshape(3, 3) / 16


@fx.op(inputs=["x: float32[n, m]"], outputs=["y: float32[n, m]"])
async def awaited(x):
    await asyncio.sleep(0)
    return x[::-1]


STEPS = [
    lambda a, b: a - b,
    lambda a, b: a @ WEIGHTS,
    lambda a, b: awaited(a),
    lambda a, b: fx.reshape(fx.transpose(a), fx.shape(b)),
    lambda a, b: a - fx.max(b, axis=1, keepdims=True),
    lambda a, b: fx.cond(b[0, 0] > 0, lambda: a, lambda: b @ WEIGHTS),
    lambda a, b: fx.cond(fx.size(b) > 1, lambda: awaited(a), lambda: b),
    lambda a, b: fx.while_loop(lambda i, *_: i < 3, lambda i, u, v: (i + 1, v, u - b), (0, a, b))[
        1
    ],
    lambda a, b: fx.map_fn(lambda row: row - b[0], a),
    lambda a, b: fx.batched(lambda rows: rows @ WEIGHTS, a, max_size=3, max_wait=0),
    lambda a, b: fx.guarded(lambda x: x * b, a, retries=1, timeout=60),
    lambda a, b: fx.guarded(lambda x: x + b, a, fallback=lambda x: x),
    lambda a, b: fx.guarded(lambda x: x - b, a, cache=4),
    lambda a, b: fx.Variable(np.zeros((4, 3), np.float32)).assign(a),
]


def build(seed, devices):
    choices, places = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    with fx.Graph() as graph:
        values = [fx.placeholder("float32", ["n", 3], name=name) for name in "ab"]
        for _ in range(10):
            operands = [values[i] for i in choices.integers(len(values), size=2)]
            device = devices[places.integers(len(devices))]
            with fx.device(device) if device else contextlib.nullcontext():
                values.append(STEPS[choices.integers(len(STEPS))](*operands))
    return graph, values[:2], values[1::2] + values[-1:]


@pytest.mark.parametrize("seed", SEEDS)
def test_placement_changes_no_result(cupy, seed):
    data = np.random.default_rng(seed).standard_normal((2, 4, 3), np.float32)
    graph, inputs, fetches = build(seed, ["CPU"])
    with fx.Session(graph, optimize=False) as session:
        expected = session.compile(fetches, inputs)(*data)
    last = f"GPU:{cupy.cuda.runtime.getDeviceCount() - 1}"
    graph, inputs, fetches = build(seed, [None, "CPU", "GPU", last])
    with fx.Session(graph, device="GPU", soft_placement=True, optimize=seed % 4 > 0) as session:
        function = session.compile(fetches, inputs)
        for feeds in (data, [cupy.asarray(data[0]), data[1]]):
            for trace in (None, fx.Trace()):
                np.testing.assert_allclose(function(*feeds, trace=trace), expected, 1e-4, 1e-4)
    outermost = re.findall(r"^    ('.* is copied .*)", function.explain(), re.MULTILINE)
    assert len(set(outermost)) == len(outermost)


def outcome(session, fetches, feeds):
    try:
        return session.run(fetches, feeds)
    except fx.InvalidArgumentError:
        return None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_at_several_sizes(cupy, seed):
    rng = np.random.default_rng(seed)
    made = RandomGraph(rng, length=rng.integers(4, 40))
    tensors = list(made.samples)
    fetches = [x for x in tensors + made.rounded if made.chance(0.2)] + tensors[-3:]
    reference, session = (
        fx.Session(made.graph, optimize=False),
        fx.Session(made.graph, device="GPU"),
    )
    for change in [{}, {rng.integers(4): made.pick([0, 1])}]:
        feeds = made.feeds([change.get(i, size) for i, size in enumerate(made.sizes)])
        got, want = outcome(session, fetches, feeds), outcome(reference, fetches, feeds)
        assert (got is None) == (want is None)
        for ours, theirs in zip(got or (), want or (), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
