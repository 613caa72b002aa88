import asyncio
import threading

import numpy as np
import pytest

import flowexec as fx


async def test_rows_are_mapped_in_order(session, through):
    x, shift = fx.placeholder("float32", ["batch", "width"]), fx.placeholder("float32", [])
    y = fx.map_fn(lambda row: {"sum": fx.sum(through(row)), "moved": [row + shift]}, x, limit=2)
    assert (str(y["sum"].shape), str(y["moved"][0].shape)) == ("[batch]", "[batch, width]")
    feed = np.arange(15, dtype=np.float32).reshape(5, 3)
    for got in (
        session.run(y, {x: feed, shift: 1}),
        await session.run_async(y, {x: feed, shift: 1}),
    ):
        np.testing.assert_array_equal(got["sum"], feed.sum(1), strict=True)
        np.testing.assert_array_equal(got["moved"][0], feed + 1, strict=True)


@pytest.mark.parametrize("declared", [["n", "width"], [None, None], None])
def test_no_rows_give_no_results_of_the_right_shape(session, through, declared):
    x = fx.placeholder("int32", declared)
    y = fx.map_fn(lambda row: fx.cast(fx.concat([through(row), row], 0), "float64"), x)
    got = session.run(y, {x: np.zeros((0, 3), np.int32)})
    assert (got.shape, got.dtype) == ((0, 6), np.float64)


def test_no_rows_give_the_sizes_that_were_stated_through_a_branch(session, through):
    x = fx.placeholder("int32", ["n", "width"])
    y = fx.map_fn(
        lambda row: fx.cond(row[0] > 0, lambda: through(row)[1:], lambda: row[:-1]), x[:, ::2]
    )
    assert y.shape == ["n", "max((width-1)//2, 0)"]
    assert session.run(y, {x: np.zeros((0, 7), np.int32)}).shape == (0, 3)


def test_no_rows_keep_a_size_that_only_data_gives(session):
    x = fx.placeholder("int32", [None])
    rows = fx.zeros([0, fx.shape(fx.argwhere(x > 0, name="found"))[0] // 2])
    y = fx.map_fn(lambda row: fx.cond(row[0] > 0, lambda: row, lambda: -row), rows)
    assert str(y.shape) == "[0, found.n//2]"
    assert session.run(y, {x: [1] * 7}).shape == (0, 3)


def test_a_size_that_the_function_takes_from_outside_is_kept(session):
    x, short = fx.placeholder("int32", ["n", "width"]), fx.placeholder("int32", ["k"])
    count = fx.shape(short)[0]
    y = fx.map_fn(lambda row: row[:count], x)
    assert y.shape == ["n", "min(k, width)"]
    for rows in 0, 1:
        assert session.run(y, {x: np.zeros((rows, 5), np.int32), short: [1, 2]}).shape == (rows, 2)


def test_no_rows_need_not_be_wide_enough_for_a_window(session):
    x = fx.placeholder("float32", ["n", "h", "h", 1])
    y = fx.map_fn(lambda image: fx.max_pool(image[None], 3, 2)[0], x)
    assert y.shape == ["n", "max((h-1)//2, 0)", "max((h-1)//2, 0)", 1]
    assert session.run(y, {x: []}).shape == (0, 0, 0, 1)
    assert session.run(y, {x: np.zeros((0, 7, 7, 1))}).shape == (0, 3, 3, 1)


def test_no_rows_are_refused_if_no_row_could_have_the_stated_shape(session):
    x = fx.placeholder("int32", ["n", "width"])
    y = fx.map_fn(lambda row: fx.zeros([fx.shape(row)[0] - 2]), x)
    with pytest.raises(fx.InvalidArgumentError, match=r"no rows, and the size width-2 .* is -1"):
        session.run(y, {x: np.zeros((0, 1), np.int32)})


def test_several_tensors_are_mapped_together(session):
    x, words = fx.placeholder("int32", [None]), fx.constant(["a", "bc"])

    @fx.op(inputs=["count: int32[]", "word: string[]"], outputs=["text: string[]"])
    def repeat(count, word):
        return word * count

    y = fx.map_fn(repeat, (x, words))
    assert str(y.shape) == "[2]"
    assert session.run(y, {x: [3, 2]}).tolist() == ["aaa", "bcbc"]
    with pytest.raises(fx.InvalidArgumentError, match="one tensor has 1 rows, but another has 2"):
        session.run(y, {x: [3]})


def test_documents_stay_whole(session):
    @fx.op(inputs=["key: int32[]"], outputs=["document: object[]"])
    def fetch(key):
        return [key, key]

    assert list(session.run(fx.map_fn(fetch, [1, 2]))) == [[1, 1], [2, 2]]


async def test_limit_rows_wait_at_once_and_a_free_place_is_filled_at_once(session):
    waiting, arrived = {}, asyncio.Queue()

    @fx.op(inputs=["key: int32[]"], outputs=["value: int32[]"])
    async def fetch(key):
        waiting[key] = asyncio.Event()
        arrived.put_nowait(key)
        await waiting[key].wait()
        return 10 * key

    step = asyncio.create_task(session.run_async(fx.map_fn(fetch, np.arange(5, dtype="i"), 3)))
    assert [await arrived.get() for _ in range(3)] == [0, 1, 2]
    for finishing, starting in [(2, 3), (1, 4)]:
        assert len(waiting) == starting
        waiting[finishing].set()
        assert await arrived.get() == starting
    for event in waiting.values():
        event.set()
    assert (await step).tolist() == [0, 10, 20, 30, 40]


def test_expensive_rows_overlap_on_threads(session):
    all_here = threading.Barrier(4, timeout=60)

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"], expensive=True)
    def meet(x):
        all_here.wait()
        return x

    assert session.run(fx.map_fn(meet, list(range(8)), limit=4)).tolist() == list(range(8))


async def test_a_failed_row_cancels_the_others_and_starts_no_more(session):
    started, unwound = [], []

    @fx.op(inputs=["key: int32[]"], outputs=["value: int32[]"])
    async def fetch(key):
        started.append(key)
        if key == 2:
            raise KeyError(key)
        try:
            await asyncio.Event().wait()
        finally:
            unwound.append(key)

    with pytest.raises(fx.UnknownError, match="node 'MapRows/body/fetch'"):
        await session.run_async(fx.map_fn(fetch, list(range(9)), limit=3))
    assert (started, sorted(unwound)) == ([0, 1, 2], [0, 1])


def test_maps_nest_and_hold_loops(session, through):
    def factorial(k):
        return fx.while_loop(lambda k, f: k > 1, lambda k, f: (k - 1, through(f) * k), [k, 1])[1]

    y = fx.map_fn(lambda row: fx.map_fn(factorial, row), [[0, 3, 5], [4, 1, 2]])
    assert session.run(y).tolist() == [[1, 6, 120], [24, 1, 2]]


def test_results_that_cannot_be_stacked_are_refused(session, through):
    x = fx.placeholder("int32", ["n", 3])
    y = fx.map_fn(lambda row: through(row[row > 0]), x)
    assert str(y.shape) == "[n, ?]"
    assert session.run(y, {x: [[1, 0, 2], [0, 3, 4]]}).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(
        fx.InvalidArgumentError, match=r"row 0 gives shape \[2\], but row 1 gives \[1"
    ):
        session.run(y, {x: [[1, 0, 2], [0, 3, 0]]})


def test_rows_may_be_run_for_their_effects(session, calls):
    assert session.run(fx.map_fn(lambda x: calls.note(x).node, [4, 5])) is None
    assert calls == [4, 5]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ((fx.negative, 1.0), "a scalar has no rows"),
        ((fx.negative, [1.0], 0), "'limit': must be at least 1"),
        ((lambda x: None, [1.0]), "expected a tensor or a value, but got None"),
        (([1.0], fx.negative), "fn must be a function"),
    ],
)
def test_bad_arguments_are_refused_and_add_nothing(graph, arguments, why):
    with pytest.raises(fx.InvalidArgumentError, match=why):
        fx.map_fn(*arguments)
    assert not graph.nodes
