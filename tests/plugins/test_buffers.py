"""Who owns the memory of a plugin kernel's inputs and outputs, and how it is aligned."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from flowexec.plugins import hosting
from support.plugins import SOURCES

SIZE = 16
SHARED_WAYS = ["add, then set", "set, then add", "slice", "bitcast"]
WAYS = [*SHARED_WAYS, "own memory", "allocated output", "first input"]
TOTALS = [(op, how) for op in ("KeptTotal", "KeptTotalLater") for how in WAYS]


@pytest.fixture(scope="session")
def keepers():
    return fx.load_op_library(SOURCES / "keepers.cc", flags=["-O0"])


def at_offset(offset, values):
    """`values` as int32, starting `offset` bytes past a multiple of 64."""
    block = np.zeros(4 * len(values) + 128, np.uint8)
    array = block[-block.ctypes.data % 64 + offset :][: 4 * len(values)].view(np.int32)
    array[:] = values
    return array


def rows(*values):
    return [[value] * SIZE for value in values]


@pytest.mark.parametrize(("op", "how"), [*TOTALS, ("KeptTotalInC", "")])
def test_an_output_that_the_kernel_keeps_is_a_snapshot(keepers, session, scripts, op, how):
    x, feed = fx.placeholder("int32", [SIZE]), at_offset(0, [1] * SIZE)
    f = session.compile(getattr(keepers, op)(x, how=how), [x])
    results = [f(feed) for _ in range(4)]
    assert np.stack(results).tolist() == rows(1, 2, 3, 4)
    assert [feed.tolist()] == rows(1)
    assert len(scripts) == (0 if op == "KeptTotalLater" else 3)


@pytest.mark.parametrize("how", WAYS)
def test_a_later_link_that_keeps_it_has_the_snapshot(keepers, session, scripts, how):
    x = fx.placeholder("int32", [SIZE])
    total = keepers.kept_total(x, how=how)
    f = session.compile([total, keepers.kept_total(total, how="add, then set")], [x])
    results = np.array([f([1] * SIZE) for _ in range(4)])
    assert results[:, :, 0].tolist() == [[1, 1], [2, 3], [3, 6], [4, 10]]
    assert len(scripts) == 3


@pytest.mark.parametrize("op", ["KeptTotal", "KeptTotalLater"])
def test_a_kernel_that_takes_an_input_as_its_state_changes_no_one_elses(keepers, acts, graph, op):
    ones = fx.constant([1] * SIZE)
    made = acts.c_act(ones - 1, act="increment")
    totals = [getattr(keepers, op)(x, how="first input") for x in (made, ones)]
    for _ in range(2):
        with fx.Session(graph) as session:
            results = np.array([session.run([made, *totals]) for _ in range(3)])
        assert results[:, :, 0].tolist() == [[1, 1, 1], [1, 2, 2], [1, 3, 3]]


def test_a_loop_a_variable_and_a_python_op_get_snapshots(keepers, acts, session):
    seen = []

    @fx.op(inputs=["x: int32[n]"], outputs=["y: int32[n]"])
    def remember(x):
        seen.append(x)
        return x

    ones = np.ones((3, SIZE), np.int32)
    each = fx.map_fn(lambda row: keepers.kept_total(row, how="slice"), ones)
    assert sorted(session.run(each).tolist()) == rows(1, 2, 3)  # The rows may overlap.
    total, saved = keepers.kept_total(ones[0], how="own memory"), fx.Variable(0 * ones[0])
    lagging = acts.c_act(remember(total), act="lag")
    session.run([saved.assign(total), lagging])
    assert [session.run(lagging)[0] for _ in range(2)] == [1, 2]
    assert session.run(saved.read())[0] == 1
    assert np.stack(seen).tolist() == rows(1, 2, 3)


@pytest.mark.parametrize("op", ["KeptTotal", "KeptTotalLater"])
@pytest.mark.parametrize("how", SHARED_WAYS)
def test_a_step_that_overtakes_another_does_not_change_its_output(
    keepers, session, new_gate, op, how
):
    x, gate = fx.placeholder("int32", [SIZE]), new_gate()
    f = session.compile(getattr(keepers, op)(x, how=how, gate=gate.descriptor), [x])
    with ThreadPoolExecutor() as pool:
        held = pool.submit(f, [-1] * SIZE)
        gate.arrival()
        overtaking = [f([10] * SIZE), f([10] * SIZE)]
        gate.open()
        assert np.stack([held.result(), *overtaking]).tolist() == rows(-1, 9, 19)


@pytest.mark.parametrize("op", ["KeptTotal", "KeptTotalLater"])
@pytest.mark.parametrize("how", SHARED_WAYS)
def test_concurrent_steps_each_get_their_own_total(keepers, session, op, how):
    x = fx.placeholder("int32", [SIZE])
    f = session.compile(getattr(keepers, op)(x, how=how), [x])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(f, [[1] * SIZE] * 300))
    assert sorted(np.stack(results).tolist()) == rows(*range(1, 301))


async def test_a_thread_may_fill_the_outputs_that_it_has_set_for_several_calls(keepers, session):
    x = fx.placeholder("int32", [])
    f = session.compile(keepers.in_pairs(x), [x])
    results = [await asyncio.gather(f.run_async(n), f.run_async(n + 1)) for n in (1, 3)]
    assert results == [[1, 2], [3, 4]]


@pytest.mark.parametrize("op", ["CAct", "CActLater"])
@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_kept_or_passed_input_outlives_the_reuse_of_its_feed(
    acts, session, scripts, op, is_read_only
):
    x, feed = fx.placeholder("int32", [2]), at_offset(0, [0, 0])
    view = feed[:]
    view.flags.writeable = not is_read_only
    lagging = session.compile(getattr(acts, op)(fx.reshape(x, [-1]), act="lag"), [x])
    passing = session.compile(getattr(acts, op)(x), [x])
    results = []
    for value in (1, 2, 3, 4):
        feed[:] = value
        results.append([lagging(view), passing(view)])
    feed[:] = 0
    assert np.array(results)[:, :, 0].tolist() == [[1, 1], [1, 2], [2, 3], [3, 4]]


@pytest.mark.parametrize("op", ["CAct", "CActLater"])
async def test_a_call_that_is_left_behind_does_not_see_its_feed_reused(acts, graph, new_gate, op):
    x, feed, gate = fx.placeholder("int32", [2]), at_offset(0, [1, 2]), new_gate()
    y = getattr(acts, op)(x, act="report", gate=gate.descriptor)
    async with fx.Session(graph) as session:
        step = asyncio.create_task(session.run_async(y, {x: feed}))
        await asyncio.to_thread(gate.arrival)
        step.cancel()
        await asyncio.wait([step])
        feed[:] = 9
        gate.open()
        assert await asyncio.to_thread(gate.arrival) == bytes([1])
        gate.close()


@pytest.mark.parametrize("op", ["KeptTotal", "KeptTotalLater"])
def test_a_feed_that_is_reused_before_it_is_copied_reaches_no_kernel(
    keepers, session, monkeypatch, op
):
    x, feed = fx.placeholder("int32", [SIZE]), np.ones(SIZE, np.int32)
    f = session.compile(getattr(keepers, op)(x, how="add, then set"), [x])
    freeze = hosting._Kernel.freeze
    entered, reused, ended = (threading.Event() for _ in range(3))

    def freeze_late(*arguments):
        entered.set()
        reused.wait(60)
        frozen = freeze(*arguments)
        weakref.finalize(frozen[0], ended.set)
        return frozen

    with monkeypatch.context() as patch:
        patch.setattr(hosting._Kernel, "freeze", freeze_late)
        patch.setattr("flowexec.scheduler.lifecycle.GRACE_SECONDS", 0)
        while not entered.is_set():
            with pytest.raises(fx.DeadlineExceededError):
                f(feed, timeout=0.1)
        feed[:] = 100
        reused.set()
        assert ended.wait(60)
    assert f([5] * SIZE)[0] == 5


def check_alignment(facts):
    """The input is aligned, its tail is not, and what TF_NewTensor gives is."""
    assert [[address % 64, says] for address, says in facts.tolist()] == [[0, 1], [4, 0], [0, 1]]


@pytest.mark.parametrize("op", ["Tail", "TailLater"])
@pytest.mark.parametrize("size", [5, 100_000])
def test_every_input_is_aligned(keepers, session, op, size):
    @fx.op(inputs=["x: int32[n]"], outputs=["y: int32[n]"])
    def in_python(x):
        return at_offset(8, x)

    x, values = fx.placeholder("int32", ["n"]), np.arange(size, dtype=np.int32)
    constant, variable = fx.constant(values), fx.Variable(values).read()
    sources = [x, x[1:], x[::-1], x + 1, in_python(x), constant[1:], variable]
    expected = [values, values[1:], values[::-1], values + 1, values, values[1:], values]
    f = session.compile([getattr(keepers, op)(source) for source in sources], [x])
    for offset in (0, 4, 16, 32):
        for (tail, facts), whole in zip(f(at_offset(offset, values)), expected, strict=True):
            check_alignment(facts)
            np.testing.assert_array_equal(tail, whole[1:])


def test_an_unaligned_output_is_aligned_for_the_next_link(keepers, session, scripts):
    x = fx.placeholder("int32", ["n"])
    f = session.compile(keepers.tail(keepers.tail(keepers.tail(x)[0])[0]), [x])
    for _ in range(2):
        tail, facts = f(range(6))
        check_alignment(facts)
        assert tail.tolist() == [3, 4, 5]
    assert len(scripts) == 1


def test_what_no_one_can_change_is_not_copied(keepers, acts, session):
    made = keepers.own_address()
    passed = acts.c_act(fx.bitcast(made, "int32"))
    f = session.compile([made, passed, acts.c_where(made)[0]])
    f()  # This shows that the kernels keep no input.
    address, same, seen = f()
    assert address == address.ctypes.data == same.ctypes.data == seen
    with pytest.raises(ValueError, match="WRITEABLE"):
        address.setflags(write=True)


@pytest.mark.parametrize("op", ["Tail", "TailLater"])
def test_a_constant_is_copied_once_and_the_copy_goes_with_it(keepers, scripts, op):
    def run_steps():
        with fx.Graph() as graph, fx.Session(graph) as session:
            weights, tail = fx.constant(np.arange(100, dtype=np.int32)), getattr(keepers, op)
            in_a_branch = fx.cond(x := fx.placeholder("bool", []), *[lambda: tail(weights)] * 2)
            # The tails keep each input alive, so a new copy would have a new address.
            results = [session.run(y, {x: True}) for y in [tail(weights), in_a_branch] * 3]
        # The first call of each kernel has a copy of its own.
        (address,) = {int(facts[0, 0]) for _, facts in results[2:]}
        (frozen,) = [
            x for x in list(hosting._frozen_constants.values()) if x.ctypes.data == address
        ]
        return weakref.ref(frozen)

    copy = run_steps()
    assert len(scripts) == (4 if op == "Tail" else 0)
    gc.collect()
    assert copy() is None
