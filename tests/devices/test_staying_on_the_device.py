"""Values stay on the GPU through `map_fn`, `fx.guarded`, `fx.batched` and variables."""

import asyncio
import threading

import numpy as np
import pytest

import flowexec as fx
from support import simulated_cupy

DATA = np.arange(12, dtype=np.float32).reshape(4, 3)
WEIGHTS = np.arange(9, dtype=np.float32).reshape(3, 3)

HOLDERS = {
    "map_fn": lambda fn, x: fx.map_fn(lambda row: fn(row[None])[0], x),
    "guarded": lambda fn, x: fx.guarded(fn, x, limit=2, retries=1, timeout=60),
    "batched": lambda fn, x: fx.batched(fn, x, max_wait=0),
    "batched in parts": lambda fn, x: fx.batched(fn, x, max_size=3, max_wait=0),
    "nested": lambda fn, x: fx.guarded(lambda y: fx.batched(fn, y, max_wait=0), x, limit=1),
}


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n", 3], name="x")


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("device", ["GPU", "GPU:1"])
def test_only_the_feed_and_the_result_are_copied(machine, graph, x, holder, device):
    y = holder(lambda rows: rows @ WEIGHTS + 1, x * 2) * 3
    with fx.Session(graph, device=device) as session:
        np.testing.assert_array_equal(session.run(y, {x: DATA}), (DATA * 2 @ WEIGHTS + 1) * 3)
    assert (sorted(machine.uploads), machine.downloads) == ([(3, 3), (4, 3)], [(4, 3)])


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("rows", [0, 4])
def test_a_result_may_be_left_there_and_shares_nothing(cupy, on_gpu, x, holder, rows):
    f, fed = on_gpu.compile(holder(lambda y: y, x), [x], to_host=False), cupy.asarray(DATA[:rows])
    result = f(fed)
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_array_equal(cupy.asnumpy(result), DATA[:rows], strict=True)
    result[...] = 0
    np.testing.assert_array_equal(cupy.asnumpy(fed), DATA[:rows])


def test_a_map_uploads_all_its_rows_at_once(machine, on_gpu, x):
    assert on_gpu.run(fx.map_fn(fx.sum, x), {x: DATA}).tolist() == DATA.sum(1).tolist()
    assert (machine.uploads, machine.downloads) == ([(4, 3)], [(4,)])


async def test_requests_from_the_host_are_copied_as_one_batch(machine, on_gpu, x):
    f = on_gpu.compile(fx.batched(lambda rows: rows * 2, x, max_size=4, max_wait=60), [x])
    results = await asyncio.gather(*[f.run_async(row[None]) for row in DATA])
    np.testing.assert_array_equal(np.concatenate(results), DATA * 2)
    assert machine.uploads == machine.downloads == [DATA.shape]


async def test_requests_on_the_device_are_padded_and_joined_there(cupy, on_gpu):
    x, scale = fx.placeholder("float32", ["n", "width"]), fx.Variable(np.float32([2]))
    factor = scale.read()
    options = {"max_size": 4, "max_wait": 60, "pad": {"width": -1}}
    y = fx.batched(
        lambda rows: rows * factor + fx.min(rows, 1, keepdims=True),
        -x,
        **options,
        allow_mixing=True,
    )
    f = on_gpu.compile(-y, [x])
    requests = [-DATA[i : i + 1, :width] for i, width in enumerate([3, 1, 2, 3])]
    results = await asyncio.gather(*map(f.run_async, requests))
    for request, result in zip(requests, results, strict=True):
        least = -1 if request.size < 3 else -request.max()
        np.testing.assert_array_equal(result, request * 2 - least)
    assert on_gpu.stats()["batch_sizes"] == {4: 1}


async def test_no_event_loop_joins_rows_on_the_device(machine, monkeypatch, on_gpu, x):
    threads, concatenate = [], simulated_cupy.concatenate
    monkeypatch.setattr(
        simulated_cupy,
        "concatenate",
        lambda xs: threads.append(threading.current_thread().name) or concatenate(xs),
    )
    await on_gpu.run_async(-fx.batched(fx.exp, -x, max_size=3, max_wait=0), {x: DATA})
    assert len(threads) == 3
    assert all("helper" in name for name in threads)


@pytest.mark.parametrize("rows", [0, 4])
async def test_no_event_loop_stacks_a_maps_rows(machine, on_gpu, x, rows):
    threads = set()

    class Noted(list):
        def append(self, event):
            threads.add(threading.current_thread())

    machine.history = Noted()
    y = fx.map_fn(lambda row: fx.guarded(fx.negative, row * 2, limit=2) + 1, x * 2) * 3
    got = await on_gpu.run_async(y, {x: DATA[:rows]})
    np.testing.assert_array_equal(got, 3 - DATA[:rows] * 12, strict=True)
    assert threads
    assert threading.current_thread() not in threads


def test_a_map_can_be_checked_for_nans_and_traced(cupy, graph, x):
    y, trace = fx.map_fn(lambda row: row - np.inf, x), fx.Trace()
    with fx.Session(graph, device="GPU", check_numerics=True) as session:
        assert np.isneginf(session.run(y, {x: DATA}, trace=trace)).all()
    assert [x.output_shapes for x in trace.steps[0].spans if "StackRows" in x.ops] == [[(4, 3)]]


async def test_requests_from_either_side_share_no_batch(cupy, on_gpu, x):
    y = fx.batched(lambda rows: rows * 2, x, max_size=2, max_wait=60)
    ways = [on_gpu.compile(y, [x], to_host=to_host) for to_host in (True, False)]
    feeds = DATA[:1], cupy.asarray(DATA[:1])
    steps = [f.run_async(feed) for _ in range(2) for f in ways for feed in feeds]
    for number, result in enumerate(await asyncio.gather(*steps)):
        assert isinstance(result, cupy.ndarray if number % 4 > 1 else np.ndarray)
        assert result.tolist() == (DATA[:1] * 2).tolist()


async def test_a_bad_index_in_a_batch_fails_only_its_own_request(on_gpu):
    ids = fx.placeholder("int32", ["n"])
    y = fx.batched(lambda rows: fx.gather(DATA, rows), ids + 1, max_size=3, max_wait=60)
    f = on_gpu.compile(y * 2, [ids])
    good, bad, last = await asyncio.gather(
        *map(f.run_async, [[0], [8], [2]]), return_exceptions=True
    )
    assert isinstance(bad, fx.InvalidArgumentError)
    np.testing.assert_array_equal([good[0], last[0]], DATA[[1, 3]] * 2)


def test_a_guards_timeout_covers_the_work_that_it_has_queued(cupy, on_gpu, load, x):
    f = on_gpu.compile(fx.guarded(fx.exp, -x, timeout=0.05, name="slow") * 2, [x], to_host=False)
    f.warm_up()
    fed = cupy.asarray(DATA)
    with load.busy(cupy.cuda.Stream.null), pytest.raises(fx.DeadlineExceededError, match="slow"):
        f(fed)


def test_a_cache_and_a_fallback_get_the_hosts_arrays(on_gpu, x):
    def instead(rows):
        assert type(rows) is np.ndarray
        return np.zeros_like(rows)

    def checked(rows):
        return fx.check_numerics(fx.log(rows), "no")

    y = fx.guarded(checked, x + 1, cache=4, fallback=instead, fallback_on=Exception) + 1
    for _ in range(2):
        np.testing.assert_allclose(on_gpu.run(y, {x: DATA}), np.log(DATA + 1) + 1, 1e-6)
        np.testing.assert_array_equal(on_gpu.run(y, {x: -DATA}), np.ones_like(DATA))
    assert on_gpu.stats()["cache_hits"] == 1


def test_a_variable_is_uploaded_once(machine, on_gpu, x):
    total = fx.Variable(np.zeros(3, np.float32))
    update, scaled = total.assign_add(fx.sum(x, 0)), total.assign(total.read() * 2)
    for fetch in update, update, scaled:
        on_gpu.run(fetch.node, {x: DATA})
    assert (machine.uploads.count((3,)), machine.downloads) == (1, [])
    np.testing.assert_array_equal(on_gpu.run(total.read()), DATA.sum(0) * 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32"])
def test_adding_to_a_variable_agrees_with_the_cpu(session, on_gpu, dtype):
    start = np.array([1e-39, 1, 3] if "float" in dtype else [0, 1, 2**31 - 1]).astype(dtype)
    total, amount = fx.Variable(start), fx.placeholder(dtype, None)
    update = total.assign_add(amount)
    for feed in start, start[1], start[:1]:
        got, want = (each.run(update, {amount: feed}) for each in (on_gpu, session))
        assert got.tobytes() == want.tobytes()
    with pytest.raises(fx.InvalidArgumentError, match=r"\[2, 3\] does not broadcast"):
        on_gpu.run(update, {amount: np.stack([start, start])})


def test_neither_a_feed_nor_a_result_can_change_a_variable(cupy, on_gpu, x):
    kept, fed = fx.Variable(DATA, shape=[None, 3]), cupy.asarray(-DATA[:2])
    for result in on_gpu.run(kept.assign(x), {x: fed}, to_host=False), fed:
        result[...] = 7
    on_gpu.run(kept.read()[:1], to_host=False)[...] = 7
    np.testing.assert_array_equal(on_gpu.run(kept.read()), -DATA[:2])


def test_a_variable_on_the_device_is_saved_and_loaded(cupy, graph, tmp_path):
    total = fx.Variable(DATA)
    doubled = total.assign(total.read() * 2)
    with fx.Session(graph, device="GPU") as session:
        session.run(doubled)
    session.save_variables(tmp_path / "saved")
    with fx.Session(graph, device="GPU") as session:
        session.run(total.read())
        session.load_variables(tmp_path / "saved")
        np.testing.assert_array_equal(session.run(doubled), DATA * 4)


@pytest.mark.parametrize(("home", "other"), [("CPU", "GPU"), ("GPU", "CPU")])
def test_a_variable_stays_where_it_was_made(machine, graph, home, other):
    with fx.device(home):
        total = fx.Variable(DATA)
    with fx.device(other):
        value = total.read()
    with fx.Session(graph, device=other) as session:
        assert isinstance(session.run(value, to_host=False), np.ndarray) == (home == "CPU")
