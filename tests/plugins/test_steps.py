"""What a step promises, with plugin kernels in it."""

import asyncio
import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowexec as fx
from support.gates import Gate, Signal
from support.plugins import SOURCES, plugin_output
from support.processes import run_python


def test_python_runs_while_a_kernel_computes(cpp, session, new_gate):
    gate = new_gate()
    with ThreadPoolExecutor() as pool:
        step = pool.submit(session.run, cpp.cc_cheap([1], gate=gate.descriptor))
        gate.arrival()
        assert not step.done()
        gate.open()
        step.result()


@pytest.mark.parametrize("op", ["CcAct", "CcCostly", "CcLater"])
async def test_independent_waits_overlap_and_leave_the_loop_free(cpp, session, new_gate, op):
    gates = [new_gate() for _ in range(20)]
    waits = [getattr(cpp, op)([1], gate=gate.descriptor) for gate in gates]
    step = asyncio.create_task(session.run_async(waits))
    await asyncio.to_thread(lambda: [gate.arrival() for gate in gates])
    for gate in gates:
        gate.open()
    assert len(set(map(int, await step))) == len(gates)


async def test_is_expensive_decides_the_thread(cpp, session):
    cheap, costly = cpp.cc_cheap([1]), cpp.cc_costly([1])
    for _ in range(3):
        assert await session.run_async(cheap) == threading.get_ident()
        assert await session.run_async(costly) != threading.get_ident()
    assert session.run(costly) == threading.get_ident()  # There is nothing to overlap with.


async def test_a_kernel_that_has_not_said_is_judged_by_its_time(acts, session, monkeypatch):
    x = fx.placeholder("int32")
    thread = session.compile(acts.c_where(x)[1], [x])

    async def runs_inline(size):
        return await thread.run_async([0] * size) == threading.get_ident()

    monkeypatch.setattr("flowexec.scheduler.calls.chain._QUICK_SECONDS", float("inf"))
    assert [await runs_inline(size) for size in (1, 1, 2, 2)] == [False, True, False, True]
    monkeypatch.setattr("flowexec.scheduler.calls.chain._QUICK_SECONDS", 0)
    assert [await runs_inline(1) for _ in range(2)] == [True, False]


async def test_a_cheap_kernel_that_holds_the_loop_is_named(cpp, session, monkeypatch):
    monkeypatch.setattr("flowexec.scheduler.calls.call._BLOCKING_SECONDS", 0)
    with pytest.warns(RuntimeWarning, match="'slow' .* held the event loop .* IsExpensive"):
        await session.run_async(cpp.cc_cheap([1], name="slow"))


@pytest.mark.parametrize("op", ["CAct", "CActLater"])
async def test_a_cancelled_call_keeps_its_kernel_and_inputs_until_it_ends(
    acts, graph, new_gate, op
):
    gate, x, feed = new_gate(), fx.placeholder("int32", [2]), plugin_output(acts, np.int32([1, 2]))
    waiting = getattr(acts, op)(x, gate=gate.descriptor, act="increment")
    kernels, freed = acts.c_observe()[0], threading.Event()
    weakref.finalize(feed.base, freed.set)
    with fx.Session(graph) as observer:
        gc.collect()
        before = observer.run(kernels)
        async with fx.Session(graph) as session:
            step = asyncio.create_task(session.run_async(waiting, {x: feed}))
            await asyncio.to_thread(gate.arrival)
            step.cancel()
            await asyncio.wait([step])
        del step, feed
        gc.collect()
        assert (observer.run(kernels), freed.is_set()) == (before + 1, False)
        gate.open()
        while observer.run(kernels) != before:
            await asyncio.sleep(0)
        gc.collect()
        assert await asyncio.to_thread(freed.wait, 60)


@pytest.mark.parametrize("op", ["CAct", "CActLater"])
def test_a_timeout_names_the_kernel_that_never_ends(acts, session, new_gate, op):
    stuck = getattr(acts, op)([1], gate=new_gate().descriptor, name="stuck")
    after = acts.c_act(stuck)
    session.compile(after)
    with pytest.raises(fx.DeadlineExceededError, match=r"still running: 'stuck'\n"):
        session.run(after, timeout=0.2)


def test_a_context_is_dead_after_done(acts, session, new_gate):
    gate = new_gate()
    gate.open()
    assert session.run(acts.c_act_later([4], gate=gate.descriptor)) == [4]
    assert gate.arrival() + gate.arrival() == b"ad"
    other = new_gate()
    with ThreadPoolExecutor() as pool:  # This call takes the place of the dead one.
        step = pool.submit(session.run, acts.c_act([5], gate=other.descriptor))
        other.arrival()
        gate.open()
        assert gate.arrival() == bytes([fx.Code.FAILED_PRECONDITION])
        other.open()
        assert step.result() == [5]
    gate.open()


def test_a_second_done_is_reported_and_changes_nothing(acts, session, capfd):
    assert session.run(acts.c_act_twice([1], act="increment")) == [2]
    assert "called done twice" in capfd.readouterr().err


def test_many_threads_share_a_session(acts, session):
    x = fx.placeholder("int32", [1])
    y = acts.c_act(acts.c_act_later(acts.c_act(x, act="increment")), act="increment")
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: session.run(y, {x: [n]})[0], range(400))
    assert list(results) == list(range(2, 402))


def test_plugin_ops_are_neither_folded_nor_merged(acts, session):
    f = session.compile([acts.c_act([1], name="a"), acts.c_act([1], name="b")])
    assert f.explain().count("chain of native C or C++ kernels") == 2


def chain(acts, x, length, **attrs):
    links = [x]
    for _ in range(length):
        links.append(acts.c_act(links[-1], act="increment", **attrs))
    return links[1:]


def test_a_chain_is_one_unit_and_can_be_fetched_anywhere(acts, session):
    x = fx.placeholder("int32", ["n"])
    links = chain(acts, x, 10)
    f = session.compile([links[-1], links[3]], [x])
    assert f.explain().count("#") == 1
    assert [y.tolist() for y in f([0, 5])] == [[10, 15], [4, 9]]
    assert session.run(chain(acts, x, 1000)[-1], {x: [0]}) == [1000]


def test_a_chain_frees_each_value_after_its_last_use(acts, session):
    buffers = acts.c_observe()[1]
    gc.collect()
    before = session.run(buffers)
    with session.graph.control_dependencies([chain(acts, [0], 10)[-1]]):
        assert session.run(acts.c_observe()[1]) == before


def test_a_failure_in_a_chain_names_its_link_and_stops_the_rest(acts, session, new_gate):
    broken = acts.c_act(chain(acts, [0, 0], 3)[-1], act="fail twice", name="broken")
    never = acts.c_act(broken, gate=new_gate().descriptor)
    with pytest.raises(fx.DataLossError, match=r"node 'broken' .*\n  x: int32\[2\] from 'CAct_2'"):
        session.run(never)


def test_a_quick_chain_becomes_one_call_for_each_shape(session, scripts):
    moody, links = fx.load_op_library(SOURCES / "moody.c").moody, [fx.placeholder("int32", ["n"])]
    for _ in range(6):
        links.append(moody(links[-1]))
    f = session.compile([links[6], links[2]], links[0])
    for size in (2, 2, 3, 3, 2):
        feed = np.full(2 * size, 10 * size, np.int32)[::2]
        assert [x.tolist() for x in f(feed)] == [[10 * size - 6] * size, [10 * size - 2] * size]
    assert len(scripts) == 3
    f([9, 9], timeout=60), f([9, 9], trace=fx.Trace())
    assert len(scripts) == 3


@pytest.mark.parametrize(
    ("first", "why"),
    [
        (0, "as asked"),
        (-10, r"shape \[3\] does not fit \[2\]"),
        (-20, "it must be int32, but is float"),
        (-30, "but is unset"),
        (-40, "this context's call has ended"),
    ],
)
def test_a_link_that_goes_wrong_in_a_script_is_named(session, scripts, first, why):
    moody, x = fx.load_op_library(SOURCES / "moody.c").moody, fx.placeholder("int32", ["n"])
    f = session.compile(moody(moody(moody(x), name="second")), [x])
    f([9, 9])
    with pytest.raises(fx.OpError, match=rf"node 'second' .*{why}.*\n  x: int32\[2\]"):
        f([first, 0])
    assert (f([9, 9]).tolist(), len(scripts)) == ([6, 6], 2)


def test_a_script_starts_no_link_once_its_step_has_failed(acts, session, scripts, new_gate):
    contexts, first, second = queue.SimpleQueue(), new_gate(), new_gate()

    @fx.op(outputs=["y: int32[]"])
    async def elsewhere():
        contexts.put((fx.current_context(), ended := Signal()))
        await ended
        return 0

    y = acts.c_act(acts.c_act([1], gate=first.descriptor), gate=second.descriptor)
    f = session.compile([y, elsewhere()])
    with ThreadPoolExecutor() as pool:
        step = pool.submit(f)
        first.arrival(), first.open(), second.arrival(), second.open(), contexts.get()[1].set()
        step.result()
        step = pool.submit(f)
        first.arrival(), contexts.get()[0].fail(OSError("no")), first.open()
        assert "OSError: no" in str(step.exception(timeout=60))  # It would wait at the second gate.
    assert len(scripts) == 1


async def test_a_chain_delays_no_other_node(acts, session, new_gate):
    """
    first -> held      waits at a gate
          -> python    must start all the same
    slow  -> joined <- second    `second` must not wait for `slow`
    """
    held, second, python, slow = new_gate(), new_gate(), Gate("coroutine"), Gate("coroutine")
    first = acts.c_act([1])
    fetches = [acts.c_act(first, gate=held.descriptor), python(fx.cast(first, "float32"))]
    early = acts.c_act([1], gate=second.descriptor)
    with session.graph.control_dependencies([slow(1.0)]):
        fetches.append(acts.c_act(early))
    step = asyncio.create_task(session.run_async(fetches))
    await python.started
    await asyncio.to_thread(second.arrival)
    held.open(), second.open(), python.finish(), slow.finish()
    assert await step == [[1], [2], [1]]


def test_memory_stays_level(acts):
    program = f"""
        import ctypes
        acts = fx.load_op_library({str(SOURCES / "acts.c")!r})
        class Heap(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]
        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = Heap
        with fx.Graph() as g:
            x = fx.placeholder("int32", [None])
            good = acts.c_act_later(acts.c_act(x, act="increment"))
            bad = acts.c_act(good, act="fail twice")
        def used_after(steps):
            for _ in range(steps):
                s.run(good, {{x: [1, 2]}})
                try:
                    s.run(bad, {{x: [1, 2]}})
                except fx.DataLossError:
                    pass
            return libc.mallinfo2().used
        with fx.Session(g) as s:
            print(-used_after(200) + used_after(1000))
    """
    assert int(run_python(program)) < 16 * 1000


def test_a_forked_child_runs_async_kernels_and_a_stuck_one_does_not_block_exit(acts):
    program = f"""
        import os, socket
        acts = fx.load_op_library({str(SOURCES / "acts.c")!r})
        ours, theirs = socket.socketpair()
        with fx.Graph() as g:
            y = acts.c_act_later([1], act="increment")
            stuck = acts.c_act_later([1], gate=theirs.fileno())
        s = fx.Session(g)
        s.run(y)
        if os.fork() == 0:
            os._exit(int(s.run(y)[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]), s.run(y))
        try:
            s.run(stuck, timeout=0.05)
        except TimeoutError:
            print("left")
    """
    assert run_python(program).split() == ["2", "[2]", "left"]
