"""Caches and fallbacks for lookups: stuck keys, rows, invalidation, and late answers."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import flowexec as fx
from flowexec.scheduler.policies.caching import ResultCache
from support.gates import Signal, until
from support.policies import LONG, Held, begun, cancel, op_from

BY_ROW = fx.Cache(100, by_row=True)


def recording(place, x, **policies):
    """A node that adds one, and the rows of each of its calls. It fails on a 13."""
    asked = []

    def look_up(x):
        asked.append(x.tolist())
        if 13 in x:
            raise KeyError(13)
        return x + 1

    if place == "op":
        return op_from("coroutine", look_up, pure=True, **policies)(x, name="lookup"), asked
    op = op_from("coroutine", look_up, pure=True)
    return fx.guarded(op, [x], name="lookup", **policies), asked


@pytest.fixture(params=["op", "subgraph"])
def place(request):
    return request.param


@pytest.mark.parametrize("way", ["timeout", "budget", "cancel"])
async def test_newcomers_do_not_join_a_call_whose_first_caller_has_given_up(session, x, way):
    policies = {"fallback": lambda x: -x, "reserve": LONG - 0.2} if way == "budget" else {}
    held = Held("coroutine", cache=fx.Cache(4), **policies)
    y = held(x)
    session.compile(y, [x])
    seconds = {"timeout": 0.2, "budget": LONG, "cancel": None}[way]
    first = await begun(session, y, {x: [1]}, timeout=seconds)
    second = await begun(session, y, {x: [1]})
    stuck = await held.call(0)
    await (cancel(first) if way == "cancel" else asyncio.gather(first, return_exceptions=True))
    third = await begun(session, y, {x: [1]})
    (await held.call(1)).finish()
    assert await third == 2
    stuck.finish()
    assert await second == 2


async def test_a_cache_by_row_asks_only_for_the_rows_that_it_lacks(session, x, place):
    y, asked = recording(place, x, cache=BY_ROW)
    for rows in [1, 2, 3], [3, 2], [4, 2, 4, 5], [], [5]:
        assert (await session.run_async(y, {x: rows})).tolist() == [row + 1 for row in rows]
    assert asked == [[1, 2, 3], [4, 5], []]
    assert session.stats()["cache_hits"] == 4


async def test_a_batch_asks_once_for_each_missing_row(session, x, place):
    y, asked = recording(place, x, cache=BY_ROW, batch=fx.Batch(5, LONG))
    requests = [1, 2], [2, 3, 1], [3, 4, 4, 5]
    f = session.compile(y, [x])
    results = await asyncio.gather(*map(f.run_async, requests))
    assert [result.tolist() for result in results] == [[2, 3], [3, 4, 2], [4, 5, 5, 6]]
    assert asked == [[1, 2, 3, 4, 5]]


async def test_a_lookup_does_not_fail_for_a_row_that_only_another_asked_for(session, x, place):
    y, _ = recording(place, x, cache=BY_ROW)
    f = session.compile(y, [x])
    requests = [1, 13], [1, 2], [13], [13, 1, 2]
    outcomes = await asyncio.gather(*map(f.run_async, requests), return_exceptions=True)
    assert outcomes.pop(1).tolist() == [2, 3]
    assert all(isinstance(error.__cause__, KeyError) for error in outcomes)


async def test_an_outage_fails_all_who_wait_for_the_call(session, x):
    held = Held("coroutine", cache=BY_ROW)
    y = held(x)
    steps = [await begun(session, y, {x: rows}) for rows in ([1, 2], [2])]
    (await held.call(0)).fail(ConnectionError())
    for error in await asyncio.gather(*steps, return_exceptions=True):
        assert isinstance(error.__cause__, ConnectionError)
    assert len(held.calls) == 1


def test_rows_are_keyed_with_the_scalars_and_hold_text_and_objects(session):
    asked = []

    @fx.op(
        inputs=["ids: int64[n, 2]", "lang: string[]"],
        outputs=["names: string[n]", "extra: object[n]"],
        cache=BY_ROW,
    )
    def names(ids, lang):
        asked.append((ids.tolist(), lang))
        return [f"{lang}{a}{b}" for a, b in ids], [{"id": a} for a, _ in ids.tolist()]

    ids, lang = fx.placeholder("int64", ["n", 2]), fx.placeholder("string", [])
    f = session.compile(names(ids, lang), [ids, lang])
    f([[1, 2], [3, 4]], "en")[1][0]["id"] = "changed"
    text, extra = f(np.asfortranarray([[3, 4], [1, 2]]), "en")
    assert (text.tolist(), extra.tolist()) == (["en34", "en12"], [{"id": 3}, {"id": 1}])
    assert f([[1, 2]], "fr")[0] == "fr12"
    assert asked == [([[1, 2], [3, 4]], "en"), ([[1, 2]], "fr")]


def test_more_rows_than_the_cache_holds_are_all_answered(session, x):
    y, asked = recording("op", x, cache=BY_ROW)
    rows = np.arange(14, 3000)
    for _ in range(2):
        assert (session.run(y, {x: rows}) == rows + 1).all()
    assert list(map(len, asked)) == [len(rows), len(rows) - 100]


def test_a_cache_by_row_needs_a_row_out_for_each_row_in(session, x):
    with pytest.raises(fx.InvalidArgumentError, match="a cache by row needs"):
        fx.op(inputs=["x: int32[n]"], outputs=["y: int32[]"], cache=BY_ROW)(lambda x: 0)
    with pytest.raises(fx.InvalidArgumentError, match="Softmax"):
        fx.guarded(fx.softmax, [x], cache=BY_ROW)
    short = fx.op(inputs=["x: float32[n]"], outputs=["y: float32"], cache=BY_ROW)(lambda x: x[1:])
    with pytest.raises(fx.InternalError, match="a row for each of the 2"):
        session.run(short(x), {x: [1, 2]})


@pytest.mark.parametrize("cache", [fx.Cache(8), BY_ROW])
def test_entries_can_be_invalidated(session, x, place, cache):
    y, asked = recording(place, x, cache=cache)
    session.invalidate("lookup", [1])  # Nothing has been planned yet.

    def missed():
        asked.clear()
        for row in 1, 2:
            session.run(y, {x: [row]})
        return asked

    assert missed() == [[1], [2]]
    session.invalidate("lookup", [2])
    assert missed() == [[2]]
    session.invalidate("lookup")
    assert missed() == [[1], [2]]


def test_an_op_is_invalidated_wherever_its_nodes_are():
    store = {1: 10, 2: 20}

    @fx.op(inputs=["key: int64[]"], outputs=["value: int64[]"], cache=fx.Cache(8))
    def value(key):
        return store[key]

    @fx.function(inputs=["keys: int64[n]"])
    def values(keys):
        return fx.map_fn(value, keys)

    with values:
        values([1, 2])
        store |= {1: 11, 2: 21}
        values.session.invalidate(value, 2)
        assert values([1, 2]).tolist() == [10, 21]


@pytest.mark.parametrize("cache", [fx.Cache(8), BY_ROW])
async def test_a_call_from_before_an_invalidation_is_neither_joined_nor_kept(session, x, cache):
    held = Held("coroutine", cache=cache)
    y = held(x, name="lookup")
    before = await begun(session, y, {x: [1]})
    await held.call(0)
    session.invalidate("lookup", [1])
    after = await begun(session, y, {x: [1]})
    fresh = await held.call(1)
    held.calls[0].finish()
    assert await before == 2
    later = await begun(session, y, {x: [1]})
    assert not later.done()
    fresh.finish()
    assert await asyncio.gather(after, later) == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "saying"),
    [
        (["lokup"], fx.NotFoundError, "lookup"),
        (["x"], fx.NotFoundError, "no node 'x' with a cache"),
        ([3], fx.InvalidArgumentError, "an op or the name of a node"),
        (["lookup", [1], [2]], fx.InvalidArgumentError, "each of its 1 inputs"),
        (["lookup", 1], fx.InvalidArgumentError, "lookup"),
        (["lookup", ["a"]], fx.InvalidArgumentError, "lookup"),
    ],
)
def test_an_invalidation_that_could_match_nothing_is_refused(session, x, arguments, error, saying):
    recording("op", x, cache=BY_ROW)
    with pytest.raises(error, match=saying):
        session.invalidate(*arguments)


async def test_a_lookup_that_misses_its_budget_can_be_left_to_fill_the_cache(session, x):
    cache = fx.Cache(4, finish_within=LONG)
    held = Held("coroutine", cache=cache, budget=0.01, fallback=lambda x: -x)
    y = held(x)
    assert [await session.run_async(y, {x: [1]}) for _ in range(2)] == [-1, -1]
    (await held.call(0)).finish()
    await until(lambda: not session._runtime.scopes)
    assert (await session.run_async(y, {x: [1]}), len(held.calls)) == (2, 1)


async def test_it_is_cancelled_when_its_time_is_up_or_the_session_closes(graph, x):
    for seconds in 0.2, LONG:
        held = Held("coroutine", cache=fx.Cache(4, finish_within=seconds))
        y = held(x)
        async with fx.Session(graph) as session:
            step = await begun(session, y, {x: [1]})
            call = await held.call(0)
            await cancel(step)
            if seconds < LONG:
                await call.ended
        await held.closed
        assert call.told.done()


async def test_a_reserve_gives_a_late_request_its_fallback_in_time(session, x, waiting_style):
    held = Held(waiting_style, reserve=LONG, fallback=lambda x: -x, fallback_on=KeyError)
    y = held(x)
    assert await session.run_async(y, {x: [1]}, timeout=LONG + 0.01) == -1
    assert await session.run_async(y, {x: [2]}, timeout=LONG / 2) == -2
    assert all(call.x == 1 for call in held.calls)  # With no time left, no call is made.
    for call in held.calls:
        call.finish()


def test_a_reserve_does_nothing_to_a_step_with_no_deadline_or_to_a_hit(session, x):
    @fx.op(
        inputs=["x: float32[n]"],
        outputs=["y: float32[n]"],
        pure=True,
        reserve=LONG,
        fallback=lambda x: -x,
        cache=8,
    )
    async def stuck_on_two(x):
        if 2 in x:
            await asyncio.Event().wait()
        return x + 1

    y = stuck_on_two(x)
    assert session.run(y, {x: [1]}) == 2
    assert [session.run(y, {x: [row]}, timeout=LONG / 2) for row in (1, 2)] == [2, -2]


def test_a_spent_reserve_does_not_overtake_a_hit(session, x, monkeypatch):
    serve = ResultCache.serve

    def serve_after_due_timers(cache, site, request):
        # The loop fires timers in order, so any that is due already goes before this one.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), request.scope.loop).result()
        serve(cache, site, request)

    y, _ = recording("op", x, reserve=LONG, fallback=lambda x: -x, cache=8)
    monkeypatch.setattr(ResultCache, "serve", serve_after_due_timers)
    assert session.run(y, {x: [1]}) == 2
    assert session.run(y, {x: [1]}, timeout=LONG / 2) == 2


def test_a_reserve_needs_a_fallback():
    with pytest.raises(fx.InvalidArgumentError, match="reserve does nothing without a fallback"):
        fx.op(reserve=1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_fallback_can_ask_for_its_error(session, x, place, is_async):
    def fallback(x, *, error):
        return x * 0 + error.args[0]

    async def async_fallback(x, *, error):
        return fallback(x, error=error)

    y, _ = recording(place, x, fallback=async_fallback if is_async else fallback)
    assert session.run(y, {x: [1, 13]}).tolist() == [13, 13]


def test_an_attr_called_error_is_given_as_before(session):
    @fx.op(outputs=["y: int32[]"], fallback=lambda *, error: error)
    def failing(*, error: int):
        raise KeyError

    assert session.run(failing(error=5)) == 5


async def test_a_new_session_can_share_the_limits_and_caches_of_the_old():
    held = Held("coroutine", limit=1)
    asked = []

    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"], cache=BY_ROW)
    async def cached(x):
        asked.append(x.tolist())
        return x

    def service(weights):
        @fx.function(inputs=["x: float32[n]"])
        def serve(x):
            return fx.guarded(lambda x: x * weights, [held(cached(x))], cache=8)

        return serve

    old = service(2.0).with_options()
    new = service(3.0).with_options(policies_from=old.session)
    first = asyncio.ensure_future(old.run_async([1]))
    await held.call(0)
    second = asyncio.ensure_future(new.run_async([1]))
    await until(lambda: new.session.stats()["cache_hits"])
    for _ in range(10):
        await asyncio.sleep(0)
    assert len(held.calls) == 1
    for index in range(2):
        (await held.call(index)).finish()
    assert (await first, await second, asked) == (4, 6, [[1]])
    graph = weakref.ref(old.graph)
    await old.aclose()
    del old, first
    await until(lambda: gc.collect() is not None and graph() is None)
    await new.aclose()


def test_a_session_with_an_override_shares_no_results(graph, x):
    op = fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"], cache=BY_ROW)(lambda x: x)
    y = op(x)
    with fx.Session(graph) as old:
        assert old.run(y, {x: [1]}) == 1
        with fx.Session(graph, policies_from=old, overrides={op: lambda x: -x}) as new:
            assert new.run(y, {x: [1]}) == -1
        with pytest.raises(fx.InvalidArgumentError, match="policies_from is a session"):
            fx.Session(graph, policies_from=graph)


async def test_an_older_call_does_not_undo_an_invalidation_for_one_who_joins_it(session):
    store, may_end = {1: 10, 2: 20}, Signal()

    @fx.op(inputs=["ids: int64[n]"], outputs=["values: int64[n]"], cache=BY_ROW)
    async def values(ids):
        found = [store[key] for key in ids]
        if 1 in ids:
            read.set()
            await may_end
        return found

    ids, read = fx.placeholder("int64", ["n"]), Signal()
    y = values(ids)
    before = await begun(session, y, {ids: [1, 2]})
    await read
    store[2] = 21
    session.invalidate(values, [2])
    assert await session.run_async(y, {ids: [2]}) == 21
    after = await begun(session, y, {ids: [1, 2]})
    may_end.set()
    assert [(await step).tolist() for step in (before, after)] == [[10, 20], [10, 21]]


def test_text_out_of_a_numpy_array_is_the_same_key(session):
    asked = []
    op = fx.op(inputs=["x: string[n]"], outputs=["y: string[n]"], cache=BY_ROW)
    y = op(lambda x: asked.append(x) or x)(text := fx.placeholder("string", ["n"]), name="lookup")
    session.run(y, {text: ["a"]})
    session.invalidate("lookup", list(np.array(["a"])))
    for spelling in ["a"], list(np.array(["a"])):
        session.run(y, {text: spelling})
    assert len(asked) == 2


@pytest.mark.parametrize("batch", [None, fx.Batch(4, 0)])
def test_a_fallback_inside_a_cached_part_is_not_kept(session, x, batch):
    outages = [ConnectionError()]

    def look_up(x):
        if outages:
            raise outages.pop()
        return x + 10

    op = op_from("coroutine", look_up, pure=True, fallback=lambda x: x)
    y = fx.guarded(lambda x: fx.guarded(op, [x], cache=8), [x], cache=8, batch=batch)
    assert [session.run(y, {x: [1]}) for _ in range(3)] == [1, 11, 11]
    assert session.stats()["cache_hits"] == 1


@pytest.mark.parametrize("shared", [{"cache": fx.Cache(4)}, {"batch": fx.Batch(4, 0)}], ids=str)
def test_a_reserve_inside_a_shared_part_goes_by_its_callers_deadline(session, x, shared):
    held = Held("coroutine", reserve=LONG, fallback=lambda x: -x)
    assert session.run(fx.guarded(held, [x], **shared), {x: [1]}, timeout=LONG / 2) == -1
