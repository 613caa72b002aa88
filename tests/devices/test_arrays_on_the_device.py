"""Feeds and results that stay on the GPU, and who waits for it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from support import simulated_cupy
from support.gates import Signal

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n", 3], name="x")


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        is_simulated = isinstance(self._array, simulated_cupy.ndarray)
        return self._array if is_simulated else self._array.__dlpack__(**options)


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign])
def test_views_copy_nothing_from_feed_to_result(cupy, on_gpu, x, wrap):
    y = fx.bitcast(fx.squeeze(fx.expand_dims(x, 0), 0), "int32")
    fed = cupy.asarray(DATA)
    result = on_gpu.run(y, {x: wrap(fed)}, to_host=False)
    assert result.data.ptr == fed.data.ptr
    np.testing.assert_array_equal(cupy.asnumpy(result), DATA.view(np.int32))


@pytest.mark.parametrize("device", ["CPU", "GPU"])
@pytest.mark.parametrize("trace", [lambda: None, fx.Trace])
async def test_one_function_takes_feeds_from_either_side(cupy, graph, x, device, trace):
    with fx.Session(graph, device=device) as session:
        f = session.compile([x + 1, x], [x])
        for fed in (DATA, cupy.asarray(DATA), DATA.tolist(), cupy.asarray(DATA)):
            for got in (f(fed, trace=trace()), await f.run_async(fed, trace=trace())):
                np.testing.assert_array_equal(got, [DATA + 1, DATA])


def test_a_stream_may_refill_one_buffer_on_the_device(cupy, on_gpu, x):
    def items():
        buffer = cupy.zeros((1, 3), "float32")
        for number in range(20):
            buffer[...] = number
            yield buffer

    assert list(on_gpu.compile(fx.max(x), [x]).map(items())) == list(range(20))


def test_an_items_copy_is_finished_before_the_source_goes_on(machine, on_gpu, x):
    waits = []

    def items():
        for _ in range(3):
            waits.append(machine.waiting_threads.count(threading.current_thread()))
            yield simulated_cupy.asarray(DATA)

    assert list(on_gpu.compile(fx.max(x), [x]).map(items())) == [5, 5, 5]
    assert waits == [0, 1, 2]


def test_a_feed_on_the_device_is_checked(cupy, on_gpu, x):
    with pytest.raises(fx.InvalidArgumentError, match=r"it is float64 on GPU.*cast it to float32"):
        on_gpu.run(-x, {x: cupy.zeros((2, 3))})
    with pytest.raises(fx.InvalidArgumentError, match=r"cannot feed 'x:0'.*\[2, 4\]"):
        on_gpu.run(-x, {x: cupy.zeros((2, 4), "float32")})


def test_a_feed_is_read_only_after_its_own_stream_has_made_it(machine, on_gpu, x):
    with simulated_cupy.Stream(non_blocking=True) as stream:
        on_gpu.run(-x, {x: simulated_cupy.asarray(DATA)})
    assert machine.events == [stream]


def test_a_result_left_on_the_device_is_finished_and_never_copied(machine, on_gpu, x):
    y, size = on_gpu.compile([-x, fx.size(x)], [x], to_host=False)(DATA)
    assert (type(y), type(size)) == (simulated_cupy.ndarray, np.ndarray)
    assert (len(machine.waiting_threads), machine.downloads) == (1, [])


def test_writing_to_a_result_changes_no_constant_and_no_other_result(cupy, on_gpu, x):
    fetches = [fx.constant(DATA)[: fx.shape(x)[0]], -x, -x]
    part, first, second = on_gpu.run(fetches, {x: DATA}, to_host=False)
    part[...] = first[...] = 7
    np.testing.assert_array_equal(cupy.asnumpy(second), -DATA)
    np.testing.assert_array_equal(on_gpu.run(fetches[0], {x: DATA}), DATA)


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize("nested", [True, False])
async def test_the_event_loop_runs_while_a_step_waits(machine, on_gpu, x, to_host, nested):
    waiting, finished = Signal(), threading.Event()

    def hold():
        assert threading.current_thread() is not threading.main_thread()
        waiting.set_result(None)
        finished.wait()

    machine.on_wait = hold
    y = fx.cond(fx.size(x) > 0, lambda: -x, lambda: x) if nested else -x
    step = asyncio.ensure_future(on_gpu.run_async(y, {x: DATA}, to_host=to_host))
    await asyncio.wait([step, asyncio.wrap_future(waiting)], return_when="FIRST_COMPLETED")
    assert not step.done()
    finished.set()
    assert (await step).shape == DATA.shape


def test_a_timeout_does_not_wait_for_the_device(machine, on_gpu, x):
    finished = threading.Event()
    machine.on_wait = finished.wait
    with pytest.raises(fx.DeadlineExceededError):
        on_gpu.run(-x, {x: DATA}, timeout=0.05)
    finished.set()
    np.testing.assert_array_equal(on_gpu.run(-x, {x: DATA}), -DATA)


def test_concurrent_steps_each_get_their_own_result(cupy, on_gpu, x):
    f = on_gpu.compile(fx.sum(x @ np.ones((3, 256), np.float32) + 1), [x])

    def step(number):
        with cupy.cuda.Stream(non_blocking=True):  # The caller's stream is not the step's.
            return f(np.full((64, 3), number))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(step, range(40))) == [(3 * n + 1) * 64 * 256 for n in range(40)]
