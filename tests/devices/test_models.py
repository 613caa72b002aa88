"""Whole models, with every node on the GPU, and the benchmarks' code."""

import importlib
import itertools
import math
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
import token_model
from support import simulated_cupy, tiny_decoder, tiny_encoder
from support.onnx_models import loaded
from support.twins import pieces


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


def phases(machine):
    """Return what the device has been doing, with each run of the same thing as one."""
    kinds = {"kernel": "work", "product": "work", "wait": "download"}
    found = [kind for kind, _ in itertools.groupby(kinds.get(x, x) for x in machine.history)]
    machine.history.clear()
    return found


IDS = np.random.default_rng(0).integers(0, 50, (3, 7))
MASK = (np.arange(7) < [[7], [2], [5]]).astype(np.int64)


def test_a_loaded_encoder(cupy):
    model = loaded(tiny_encoder.encoder())
    assert_same_on_both(lambda ids, mask: model(ids, mask, 0 * ids)["last_hidden_state"], IDS, MASK)


def test_an_encoder_is_one_call_that_waits_only_for_its_result(machine, fallbacks):
    on_cpu = loaded(tiny_encoder.encoder())
    on_gpu = on_cpu.with_options(device="GPU")
    assert pieces(on_gpu) == pieces(on_cpu)
    assert on_gpu.explain().count("compiled call") == 1
    on_gpu.warm_up()
    machine.history.clear()
    for rows, length in (3, 7), (1, 2):
        on_gpu(IDS[:rows, :length], MASK[:rows, :length], 0 * IDS[:rows, :length])
        assert phases(machine) == ["upload", "work", "download"]
    assert not fallbacks


@pytest.fixture
def decoder():
    return token_model.Decoder(tiny_decoder.CONFIG, tiny_decoder.random_weights())


def likeliest_tokens(decoder, ids):
    return tiny_decoder.logits_in_numpy(decoder.weights, decoder.config, ids).argmax(1).tolist()


def test_a_decoders_cache_stays_on_the_device_as_results_and_feeds(machine, decoder):
    @fx.function(inputs=["ids: int64[n]", *[f"{x}: float32[3, past, 8]" for x in "abcd"]])
    def step(ids, a, b, c, d):
        return decoder.next_token(ids, (a, b, c, d))

    f = step.with_options(to_host=False).with_options(device="GPU")
    cache, ids = [simulated_cupy.zeros((3, 0, 8), "float32")] * 4, [5, 80, 200, 7]
    f.warm_up()
    machine.uploads.clear()
    for index, expected in enumerate(likeliest_tokens(decoder, ids)):
        token, cache = f(ids[index : index + 1], *cache)
        assert token.item() == expected
    assert cache[0].shape == (3, 4, 8)
    assert all(math.prod(shape) == 1 for shape in machine.uploads + machine.downloads)


def test_a_decoders_cache_stays_on_the_device_in_variables(machine, decoder):
    @fx.function(inputs=["ids: int64[n]"])
    def step(ids):
        cache = [fx.Variable(np.zeros((3, 0, 8), "float32"), shape=[3, None, 8]) for _ in range(4)]
        token, grown = decoder.next_token(ids, [x.read() for x in cache])
        for variable, value in zip(cache, grown, strict=True):
            variable.assign(value)
        return token

    f, ids = step.with_options(device="GPU"), [5, 80, 200, 7]
    tokens = [f(ids[:2]).item()]
    machine.uploads.clear()
    tokens += [f([x]).item() for x in ids[2:]]
    assert tokens == likeliest_tokens(decoder, ids)[1:]
    assert all(math.prod(shape) == 1 for shape in machine.uploads + machine.downloads)


def test_a_decoder_that_streams_its_tokens(cupy, decoder):
    generate = token_model.generator(decoder)
    tokens = [
        [int(x) for x in f.stream([5, 80], 6)]
        for f in (generate, generate.with_options(device="GPU"))
    ]
    assert len(tokens[0]) == 6
    assert tokens[0] == tokens[1]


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
