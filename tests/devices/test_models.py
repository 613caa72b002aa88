"""Whole models, with every node on the GPU, and the benchmarks' code."""

import importlib
import math
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from support import simulated_cupy, tiny_encoder
from support.onnx_models import loaded


def assert_same_on_both(build, *arrays):
    results = []
    for device in ("CPU", "GPU"):
        with fx.Graph() as graph, fx.device(device), fx.Session(graph) as session:
            inputs = [fx.placeholder(x.dtype, ["batch", *x.shape[1:]]) for x in arrays]
            function = session.compile(build(*inputs), inputs)
            results.append(function(*arrays))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-5)
    assert function.explain().count("from GPU to CPU") == 1


async def test_a_function_can_be_moved_to_the_gpu_and_warmed_up(cupy):
    @fx.function(inputs=["x: float32[n]", "y: float32[n]"])
    def inner(x, y):
        return fx.while_loop(lambda v: v[0] < 4, lambda v: v + y, x * 2)

    f = fx.function(inputs=["x: float32[a]", "y: float32[b]"])(lambda x, y=(1, 2): inner(x, y))
    warm, cold = f.with_options(device="GPU"), f.with_options(device="GPU")
    warm.warm_up(a=2)
    assert warm([1, 1]).tolist() == (await cold.run_async([1, 1])).tolist() == [4, 6]
    on_device = cupy.asarray(np.ones(2, "float32"))
    assert [x.tolist() async for x in f.with_options().map_async([on_device])] == [[4, 6]]
    assert "from GPU to CPU" in warm.explain()


def test_a_loaded_encoder(cupy):
    model = loaded(tiny_encoder.encoder())
    ids = np.random.default_rng(0).integers(0, 50, (3, 7))
    mask = (np.arange(7) < [[7], [2], [5]]).astype(np.int64)
    assert_same_on_both(lambda ids, mask: model(ids, mask, 0 * ids)["last_hidden_state"], ids, mask)


def test_a_convolutional_network(cupy):
    rng = np.random.default_rng(0)
    shapes = (2, 9, 9, 3), (3, 3, 3, 8), (3, 3, 8, 1), (8, 5)
    images, first, second, last = (rng.standard_normal(x, np.float32) / 3 for x in shapes)

    def build(x):
        x = fx.max_pool(fx.relu(fx.conv2d(x, first) + 0.1), 2)
        x = fx.relu6(fx.depthwise_conv2d(x, second, padding="SAME"))
        return fx.softmax(fx.mean(x, axis=[1, 2]) @ last)

    assert_same_on_both(build, images)


@pytest.fixture
def benchmarks(cupy, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    if cupy is simulated_cupy:
        erf = simulated_cupy._lifted(lambda x: np.vectorize(math.erf, [x.dtype])(x))
        monkeypatch.setitem(sys.modules, "cupyx.scipy.special", types.SimpleNamespace(erf=erf))
    return importlib.import_module("gpu")


def test_the_benchmarks_do_the_same_work_as_their_peer(cupy, benchmarks):
    size, peer = benchmarks.EncoderSize(2, 12, 3, 20, 50), sys.modules["gpu_peers"].Cupy()
    for contest, tolerance in [
        (benchmarks.chain_contest(100), 1e-4),
        (benchmarks.layer_norm_contest(3, 8), 1e-4),
        (benchmarks.softmax_contest(3, 8), 1e-4),
        (benchmarks.perceptron_contest(3, 8), 1e-4),
        (benchmarks.encoder_contest(size, 2, 5, "float32"), 1e-4),
        (benchmarks.encoder_contest(size, 2, 5, "float16"), 2e-2),
    ]:
        ours, theirs = benchmarks.checked_ways(contest, [peer])
        got, expected = (cupy.asnumpy(work()) for work in [ours, *theirs[peer.name]])
        np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)


def test_there_are_no_benchmarks_without_a_gpu(machine, benchmarks):
    machine.count = 0
    assert list(benchmarks.gpu()) == []
