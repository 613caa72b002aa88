"""When batches start, who is in them, and what is shed."""

import asyncio
import math
import threading
import time

import numpy as np
import pytest

import flowexec as fx
from flowexec.scheduler.policies import batching
from flowexec.scheduler.policies.durations import Durations
from support.gates import in_thread, until
from support.policies import LONG, Held, begun, cancel, op_from


@pytest.fixture
def patient(monkeypatch):
    """No batch is taken to be stuck, however slow the machine."""
    monkeypatch.setattr(batching, "STUCK_SECONDS", LONG)


@pytest.fixture
def expects(monkeypatch):
    """Sets the seconds that each row is expected to take."""

    def set_rate(seconds):
        monkeypatch.setattr(Durations, "expected", lambda self, size: seconds * size)
        monkeypatch.setattr(Durations, "time_to_clear", lambda self, size: seconds * size)

    return set_rate


def held_in(place, style, x, batch, **policies):
    if place == "op":
        held = Held(style, batch=batch, **policies)
        return held, held(x)
    held = Held(style)
    return held, fx.guarded(held, [x], batch=batch, **policies)


@pytest.mark.parametrize("place", ["op", "subgraph"])
async def test_a_batch_fills_while_the_one_before_it_computes(session, x, place, patient):
    held, y = held_in(place, "thread", x, fx.Batch(8, max_wait=0))
    steps = [await begun(session, y, {x: [0]})]
    first = await held.call(0)
    steps += [await begun(session, y, {x: [i]}) for i in (1, 2, 3)]
    first.finish()
    second = await held.call(1)
    second.finish()
    assert second.x.tolist() == [1, 2, 3]
    assert await asyncio.gather(*steps) == [1, 2, 3, 4]


async def test_a_batch_of_built_in_ops_fills_while_the_one_before_it_computes(session, x, patient):
    go = fx.Variable(False)

    def spin(x):
        (turns,) = fx.while_loop(lambda i: ~go.read(), lambda i: [i + 1], [0])
        return x + fx.cast(turns * 0, "float32")

    y = fx.batched(spin, [x], max_size=8, max_wait=0)
    steps = [await begun(session, y, {x: [i]}) for i in range(4)]
    assert session.stats()["batch_sizes"] == {1: 1}
    session.run(go.assign(True))
    assert await asyncio.gather(*steps) == [0, 1, 2, 3]
    assert session.stats()["batch_sizes"] == {1: 1, 3: 1}


@pytest.mark.parametrize("place", ["op", "subgraph"])
@pytest.mark.parametrize(
    ("style", "rows", "policies"),
    [("coroutine", 1, {}), ("callback", 1, {}), ("thread", 8, {}), ("thread", 1, {"limit": 2})],
)
async def test_batches_overlap_if_async_or_full_or_allowed_by_a_limit(
    session, x, place, style, rows, policies, patient
):
    held, y = held_in(place, style, x, fx.Batch(8, max_wait=0), **policies)
    steps = [await begun(session, y, {x: [i] * rows}) for i in range(2)]
    for call in [await held.call(0), await held.call(1)]:
        call.finish()
    assert [result[0] for result in await asyncio.gather(*steps)] == [1, 2]


async def test_a_batch_that_is_stuck_does_not_hold_up_the_rest(session, x, monkeypatch):
    monkeypatch.setattr(batching, "STUCK_SECONDS", 0.01)
    held = Held("thread", batch=fx.Batch(8, max_wait=0))
    y = held(x)
    steps = [await begun(session, y, {x: [i]}) for i in range(2)]
    for call in [await held.call(0), await held.call(1)]:
        call.finish()
    assert await asyncio.gather(*steps) == [1, 2]


async def test_a_batch_whose_callers_have_left_holds_up_no_other(session, x, patient):
    held = Held("thread", batch=fx.Batch(8, max_wait=0))
    y = held(x)
    first = await begun(session, y, {x: [0]})
    await held.call(0)
    second = await begun(session, y, {x: [1]})
    await cancel(first)
    (await held.call(1)).finish()
    assert await second == 2
    held.calls[0].finish()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("worth_a_call", [math.inf, 10])
async def test_padding_is_bounded_and_the_oldest_goes_first(
    session, seed, worth_a_call, monkeypatch
):
    monkeypatch.setattr(Durations, "padding_worth_a_call", lambda self: worth_a_call)
    batches, all_queued = [], threading.Event()

    @fx.op(
        inputs=["ids: int64[n, seq]"],
        outputs=["total: int64[n]"],
        batch=fx.Batch(16, max_wait=0, pad={"seq": 0}),
        limit=1,
    )
    async def model(ids):
        batches.append(ids)
        await until(all_queued.is_set)
        return ids.sum(1)

    ids = fx.placeholder("int64", ["n", "seq"])
    y = model(ids)
    rng = np.random.default_rng(seed)
    shapes = list(
        zip(rng.integers(1, 4, 100), rng.lognormal(3, 1, 100).astype(int) + 1, strict=True)
    )
    steps = [await begun(session, y, {ids: np.full(x, i + 1)}) for i, x in enumerate(shapes)]
    all_queued.set()
    results = await asyncio.gather(*steps)
    for i, ((rows, length), result) in enumerate(zip(shapes, results, strict=True)):
        assert result.tolist() == [(i + 1) * length] * rows
    assert len(batches) < (50 if worth_a_call == math.inf else 100)
    waiting = set(range(1, 101))
    for batch in batches:
        useful = np.count_nonzero(batch)
        assert batch.size - useful <= min(useful, max(worth_a_call, useful / 32))
        assert min(waiting) in batch[:, 0]
        waiting -= set(batch[:, 0])


async def test_those_that_fill_a_batch_do_not_wait_though_their_lengths_part_them(session):
    ids = fx.placeholder("int64", ["n", "seq"])
    y = fx.batched(lambda x: x.sum(1), [ids], 3, LONG, pad={"seq": 0})
    steps = [session.run_async(y, {ids: [[1] * length]}) for length in (1, 1, 50)]
    assert await asyncio.gather(*steps) == [1, 1, 50]
    assert session.stats()["batch_sizes"] == {1: 1, 2: 1}


@pytest.mark.parametrize("spelling", ["name", "expression"])
async def test_pad_takes_a_dimension(spelling):
    @fx.function(inputs=["ids: int64[n, seq]"])
    def doubled(ids):
        if spelling == "expression":
            ids = fx.concat([ids, ids[:, :1] * 0 + 1, ids], axis=1)
        return fx.batched(lambda x: x * 2, [ids], 2, LONG, pad={ids.shape[1]: 0})

    @fx.function(inputs=["ids: int64[rows, length]"])
    def inlined(ids):
        return doubled(ids)

    for f in doubled, inlined:
        async with f:
            short, long = await asyncio.gather(f.run_async([[1, 2]]), f.run_async([[3, 4, 5]]))
            assert f.session.stats()["batch_sizes"] == {2: 1}
        wanted = [[2, 4], [6, 8, 10]]
        wanted = wanted if spelling == "name" else [[*row, 2, *row] for row in wanted]
        assert [short[0].tolist(), long[0].tolist()] == wanted
    assert doubled.outputs["0"].shape[1].names == {"seq"}


@pytest.mark.parametrize(("key", "saying"), [(None, "unknown dimension"), (3, "fixed size")])
def test_pad_refuses_a_dimension_that_it_cannot_follow(key, saying):
    with pytest.raises(fx.InvalidArgumentError, match=saying):
        fx.Batch(pad={key: 0})


async def test_one_row_takes_turns_with_the_parts_of_a_huge_request(session, x):
    held = Held("thread", batch=fx.Batch(2, max_wait=0), limit=1)
    y = held(x)
    huge, small = await begun(session, y, {x: [0] * 200}), await begun(session, y, {x: [7]})
    for index in range(3):
        (await held.call(index)).finish()
    assert await small == 8
    await cancel(huge)
    for call in held.calls:
        call.finish()


async def test_the_parts_of_a_huge_request_leave_a_worker_for_one_row(graph, x, patient):
    held = Held("thread", batch=fx.Batch(2, max_wait=0))
    y = held(x)
    async with fx.Session(graph, threads=2) as session:
        huge = await begun(session, y, {x: [0] * 6})
        await held.call(0)
        small = await begun(session, y, {x: [7]})
        (await held.call(1)).finish()
        assert await small == 8
        for index in 0, 2, 3:
            (await held.call(index)).finish()
        assert (await huge).tolist() == [1] * 6


def test_a_nested_run_does_not_wait_for_the_batch_that_it_is_in(session, x, patient):
    y = op_from("thread", lambda x: f(x - 1) + 1 if x[0] else x, batch=fx.Batch(8, 0))(x)
    f = session.compile(y, [x])
    assert f([4], timeout=60) == 4


async def test_a_queue_that_fits_in_one_batch_is_not_judged_by_the_rate_of_single_rows(session, x):
    held = Held("coroutine", batch=fx.Batch(2000, max_wait=0), limit=1)
    y = held(x)
    first = await begun(session, y, {x: [0]})
    call = await held.call(0)
    steps = [first, await begun(session, y, {x: [0]})]
    with pytest.raises(fx.DeadlineExceededError):  # So that one row has taken this long.
        await session.run_async(y, {x: [0]}, timeout=0.1)
    call.finish()
    await held.call(1)
    steps.append(await begun(session, y, {x: [0] * 1000}))
    with pytest.raises(fx.DeadlineExceededError):  # So that the node counts as overloaded.
        await session.run_async(y, {x: [0]}, timeout=0.001)
    steps.append(await begun(session, y, {x: [0]}, timeout=60))
    for index in 1, 2:
        (await held.call(index)).finish()
    assert [result[0] for result in await asyncio.gather(*steps)] == [1] * 4


@pytest.mark.parametrize("place", ["op", "subgraph"])
@pytest.mark.parametrize(
    "error", [ConnectionError(), TimeoutError(), fx.UnavailableError("down"), None], ids=repr
)
async def test_an_outage_is_not_run_again_in_halves(session, x, place, error):
    calls = []

    async def score(x):
        calls.append(len(x))
        if error is None:
            await asyncio.Event().wait()
        raise error

    policies = {"batch": fx.Batch(4, LONG), "timeout": None if error else 0.05}
    define = {"inputs": ["x: float32[n]"], "outputs": ["y: float32[n]"], "pure": True}
    if place == "op":
        y = fx.op(**define, **policies)(score)(x)
    else:
        y = fx.guarded(fx.op(**define)(score), [x], **policies)
    steps = [session.run_async(y, {x: [i]}) for i in range(4)]
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        assert isinstance(outcome, fx.OpError)
    assert len(calls) <= 1
    assert session.stats()["batch_sizes"] == {4: 1}


@pytest.mark.parametrize("place", ["op", "subgraph"])
async def test_no_batch_starts_for_a_caller_that_will_have_left(session, x, place, expects):
    expects(100)
    held, y = held_in(place, "thread", x, fx.Batch(8, max_wait=0), retries=3)
    first = await begun(session, y, {x: [0]}, timeout=50)  # It finds the node idle, so it runs.
    call = await held.call(0)
    doomed = await begun(session, y, {x: [1] * 8}, timeout=50)
    with pytest.raises(fx.DeadlineExceededError, match="overloaded"):
        await doomed
    unhurried = await begun(session, y, {x: [2] * 8}, timeout=5000)
    for each in call, await held.call(1):
        each.finish()
    assert (await first, (await unhurried)[0]) == (1, 3)
    assert (len(held.calls), session.stats()["retries"]) == (2, 0)


async def test_a_request_that_is_shed_gets_its_fallback_whatever_fallback_on_says(
    session, x, expects
):
    expects(100)
    fallback = {"fallback": lambda x: -x, "fallback_on": KeyError, "budget": 50}
    held = Held("thread", batch=fx.Batch(1), **fallback)
    y = held(x)
    first = await begun(session, y, {x: [1]})
    call = await held.call(0)
    assert await session.run_async(y, {x: [2]}) == -2
    call.finish()
    assert await first == 2


async def test_once_overloaded_a_node_refuses_on_arrival_those_that_it_cannot_serve(
    session, x, expects
):
    expects(100)
    held = Held("coroutine", batch=fx.Batch(1), limit=1)
    y = held(x)
    steps = [await begun(session, y, {x: [i]}) for i in range(3)]
    with pytest.raises(fx.DeadlineExceededError, match="timed out"):
        await session.run_async(y, {x: [3]}, timeout=0.01)
    with pytest.raises(fx.DeadlineExceededError, match="overloaded"):
        await session.run_async(y, {x: [4]}, timeout=200)
    steps.append(await begun(session, y, {x: [5]}, timeout=500))
    for index in range(4):
        (await held.call(index)).finish()
    assert await asyncio.gather(*steps) == [1, 2, 3, 6]


async def test_a_node_learns_how_long_its_batches_take(session, x):
    def slow(x):
        time.sleep(0.2)
        return x

    y = op_from("thread", slow, batch=fx.Batch(1))(x)
    await session.run_async(y, {x: [0]})
    running = await begun(session, y, {x: [1]})
    with pytest.raises(fx.DeadlineExceededError):
        await session.run_async(y, {x: [2]}, timeout=0.1)
    await running
    await until(lambda: not session._runtime.scopes)
    assert session.stats()["batch_sizes"] == {1: 2}


def test_durations_fit_an_overhead_and_a_slope():
    durations = Durations()
    assert (durations.expected(10), durations.padding_worth_a_call()) == (0, math.inf)
    for size in [10, 40, 20, 80] * 5:
        durations.note(size, 0.5 + size / 100)
    assert durations.expected(200) == pytest.approx(2.5)
    assert durations.padding_worth_a_call() == pytest.approx(50)


def test_durations_of_one_size_expect_too_little_of_others_and_forget_a_slow_spell():
    durations = Durations()
    for _ in range(20):
        durations.note(10, 4.0)
    assert [durations.expected(size) for size in (5, 10, 20)] == pytest.approx([2, 4, 4])
    assert durations.time_to_clear(30) == 0
    durations.note_throughput(10, 2.0)
    assert durations.time_to_clear(30) == pytest.approx(6)
    durations.note(10, 0.1)
    assert durations.expected(10) == pytest.approx(0.1)


async def test_a_cached_call_that_is_shed_fails_none_who_joined_it_with_more_time(
    session, x, expects, monkeypatch
):
    expects(100)
    held = Held("thread", batch=fx.Batch(1), cache=fx.Cache(4))
    f = session.compile(held(x), [x])
    running = asyncio.ensure_future(f.run_async([0]))
    await held.call(0)
    late, settle_all = [], batching.settle_all

    def join_first(outcomes):
        """Has another caller join between the choice to shed and its news."""
        if (outcomes := list(outcomes)) and not late:
            late.append(in_thread(f, [1]))
            while not session.stats()["cache_hits"]:
                time.sleep(0.001)
        settle_all(outcomes)

    monkeypatch.setattr(batching, "settle_all", join_first)
    with pytest.raises(fx.DeadlineExceededError, match="overloaded"):
        await f.run_async([1], timeout=50)
    for call in held.calls[0], await held.call(1):
        call.finish()
    assert (await running, await late[0]) == (1, 2)
