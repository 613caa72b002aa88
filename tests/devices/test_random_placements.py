"""Wherever the nodes of a random graph are placed, its results are those of the CPU."""

import asyncio
import contextlib
import re

import numpy as np
import pytest

import flowexec as fx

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


@pytest.mark.parametrize("seed", range(40))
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
