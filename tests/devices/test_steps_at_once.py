"""Many steps on one GPU, while it is busy or its memory is full."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx

WIDTH = 32
SHIFT = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1)


def item(number, rows=None):
    """Whole numbers, so that every order of adding gives the same result."""
    rng = np.random.default_rng(number)
    return rng.integers(-9, 9, (rows or 1 + number % 7 * 40, WIDTH)).astype(np.float32)


def expected(x):
    for _ in range(3):
        x = np.maximum(np.roll(x, 1, axis=1) * 2 - 1, -5)
        x = x - x.max(axis=1, keepdims=True) + 9
    return x


@pytest.fixture
def compiled(on_gpu):
    """A model of products, fused kernels and reductions, whose temporaries are soon reused."""
    y = x = fx.placeholder("float32", [None, WIDTH])
    for _ in range(3):
        y = fx.maximum(y @ SHIFT * 2 - 1, -5)
        y = y - fx.max(y, axis=1, keepdims=True) + 9

    def compiled(to_host=True):
        f = on_gpu.compile(y, [x], to_host=to_host)
        for number in range(7):  # Loading a kernel may wait for a GPU that a test keeps busy.
            f(item(number))
        return f

    return compiled


def test_threads_feed_and_read_on_streams_of_their_own(cupy, compiled):
    f = compiled(to_host=False)

    def step(number):
        with cupy.cuda.Stream(non_blocking=True):
            result = f(cupy.asarray(item(number) - 1) + 1)
            return cupy.asnumpy(result), result

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(step, range(200)))
    for number, (read_at_once, kept) in enumerate(results):
        np.testing.assert_array_equal(read_at_once, expected(item(number)))
        np.testing.assert_array_equal(cupy.asnumpy(kept), read_at_once)


@pytest.mark.parametrize("to_host", [True, False])
async def test_steps_that_time_out_or_are_cancelled_spoil_no_others(cupy, compiled, load, to_host):
    f = compiled(to_host)

    def start(numbers, timeout=None):
        return [asyncio.ensure_future(f.run_async(item(n), timeout=timeout)) for n in numbers]

    with load.busy(cupy.cuda.Stream.null):
        hasty, patient = start(range(0, 60, 3), 0.05), start(range(1, 60, 3))
        unwanted = start(range(2, 60, 3))
        late = await asyncio.gather(*hasty, return_exceptions=True)
        assert {type(x) for x in late} == {fx.DeadlineExceededError}
        for step in unwanted:
            step.cancel()
        await asyncio.wait(unwanted)
        assert not any(step.done() for step in patient)
    results = await asyncio.gather(*patient, *start(range(60, 100)))
    for number, result in zip([*range(1, 60, 3), *range(60, 100)], results, strict=True):
        got = result if to_host else cupy.asnumpy(result)
        np.testing.assert_array_equal(got, expected(item(number)))


def test_a_feed_is_not_read_before_its_stream_has_written_it(cupy, compiled, load):
    f, source = compiled(), cupy.asarray(item(3))
    fed = cupy.zeros(source.shape, "float32")
    fed[...] = fed + 0
    f(fed)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with load.busy(stream):
            fed[...] = source
            with pytest.raises(fx.DeadlineExceededError):
                f(fed, timeout=0.05)
        np.testing.assert_array_equal(f(fed), expected(item(3)))


def test_a_source_may_refill_its_buffer_on_a_stream_of_its_own(cupy, compiled, load):
    f, side = compiled(), cupy.cuda.Stream(non_blocking=True)
    first, second = cupy.asarray(item(1, 41)), cupy.asarray(item(2, 41))
    buffer = first.copy()
    second[...] = second.copy()
    list(f.map([buffer]))

    def items():
        yield buffer
        with side:
            buffer[...] = second
        side.synchronize()
        yield buffer

    # No event shows that the source is being held back, so the GPU is set free after a while.
    with load.busy(cupy.cuda.Stream.null) as release:
        timer = threading.Timer(0.1, release)
        timer.start()
        results = list(f.map(items()))
        timer.join()
    np.testing.assert_array_equal(results, [expected(item(1, 41)), expected(item(2, 41))])


async def test_steps_that_do_not_fit_spoil_no_others(compiled, load):
    f, large = compiled(), item(0, rows=2**18)
    with load.memory_left(large.nbytes - 1):
        steps = [f.run_async(large if n % 8 == 0 else item(n)) for n in range(64)]
        results = await asyncio.gather(*steps, return_exceptions=True)
    for number, result in enumerate(results):
        # A small step may find no room either, for the state that cuBLAS keeps for its thread.
        if number % 8 == 0 or isinstance(result, Exception):
            assert isinstance(result, fx.ResourceExhaustedError), result
        else:
            np.testing.assert_array_equal(result, expected(item(number)))
    assert any(isinstance(result, np.ndarray) for result in results)
    np.testing.assert_array_equal(await f.run_async(large), expected(large))


def test_memory_that_the_pool_only_keeps_is_given_up_for_new_kernels_and_threads(on_gpu, load):
    x = fx.placeholder("float32", [None, WIDTH])
    f = on_gpu.compile(fx.floor(x @ SHIFT * 3) - fx.abs(x), [x])
    with load.memory_kept_by_the_pool(), ThreadPoolExecutor(1) as new_thread:
        got = new_thread.submit(f, item(1)).result()
    np.testing.assert_array_equal(got, np.roll(item(1), 1, axis=1) * 3 - abs(item(1)))
