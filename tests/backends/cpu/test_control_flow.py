"""Loops, branches and TensorLists that run as one compiled call."""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import threads
from support import tensor_lists as lists
from support.graph_defs import RUNNING_SUMS
from support.ops import raw, refused
from support.processes import run_python
from support.twins import whole_numbers

ROWS = whole_numbers(np.random.default_rng(0), (4, 3))


def repeat(count, step, *initial, shapes=None):
    """The values after `count` turns of `step(i, *values)`."""
    body = lambda i, *values: (i + 1, *step(i, *values))  # noqa: E731
    return fx.while_loop(lambda i, *_: i < count, body, (0, *initial), shapes and [[], *shapes])[1:]


def agreeing(fetches, inputs, *calls, compiled=1):
    """Compile `fetches`, and check each of the `calls` against the plain kernels."""
    fetches, graph = list(fetches), inputs[0].graph
    function = fx.Session(graph).compile(fetches, inputs)
    assert function.explain().count("compiled control flow") == compiled
    for arrays in calls:
        feeds = dict(zip(inputs, arrays, strict=True))
        plain = fx.Session(graph, optimize=False).run(fetches, feeds)
        for got, want in zip(function(*arrays), plain, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    return function


def assert_fails_alike(fetches, feeds):
    graph = next(iter(feeds)).graph
    function = fx.Session(graph).compile(fetches, list(feeds))
    with pytest.raises(fx.OpError) as plain:
        fx.Session(graph, optimize=False).run(fetches, feeds)
    with pytest.raises(plain.type) as compiled:
        function(*feeds.values())
    assert compiled.value.node_name == plain.value.node_name
    assert str(compiled.value).split("\n")[0] == str(plain.value).split("\n")[0]


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", [None, None], name="x")


@pytest.fixture
def n(graph):
    return fx.placeholder("int32", [], name="n")


@pytest.mark.parametrize(
    "step",
    [
        lambda i, a, b: (b, a),
        lambda i, a, b: (a + b, a),
        lambda i, a, b: (b, b),
        lambda i, a, b: (fx.flip(a), fx.transpose(b)),
        lambda i, a, b: (fx.concat([a, b]), a[1:]),
        lambda i, a, b: (fx.cond(i % 2 < 1, lambda: a[::2], lambda: b * 2, same_shapes=False), a),
        lambda i, a, b: repeat(i, lambda j, c, d: (d - 1, c[:, j:]), a, b, shapes=[[None] * 2] * 2),
    ],
    ids=["swap", "shift", "alias", "views", "grow", "branch", "nest"],
)
def test_loop_variables_may_swap_alias_and_change_shape(x, n, fallbacks, step):
    results = repeat(n, step, x, -x, shapes=[[None, None]] * 2)
    inner = sum(node.op in ("If", "While") for node in results[0].node._attrs["body"].nodes)
    calls = [(rows, turns) for rows in (ROWS, ROWS[:1], ROWS[:0]) for turns in (0, 1, 2, 5)]
    agreeing(results, [x, n], *calls, compiled=1 + inner)
    assert not fallbacks


def test_results_share_no_memory_with_feeds_constants_or_each_other(x, n):
    constant = fx.constant(ROWS)
    results = repeat(
        n, lambda i, a, b, c: (constant, a, a), x, x, constant, shapes=[[None] * 2] * 3
    )
    function, fed = agreeing(results, [x, n]), ROWS.copy()
    for turns in (0, 1, 2, 0):
        for result in function(fed, turns):
            np.testing.assert_array_equal(result, ROWS)
            result[...] = 9
    np.testing.assert_array_equal(fed, ROWS)


def test_a_branch_that_would_fail_matters_only_if_it_is_taken(x, n, fallbacks):
    y = fx.cond(n > 0, lambda: fx.reshape(x, [n, 5]) + 1, lambda: x * 2, same_shapes=False)
    agreeing([y], [x, n], (ROWS, 0), (ROWS, -7), (np.ones((1, 10)), 2))
    assert not fallbacks
    assert_fails_alike(y, {x: ROWS, n: 1})


def test_a_fault_in_a_late_turn_is_blamed_on_its_node(x, n):
    assert_fails_alike(repeat(n, lambda i, a: [a + x[i]], x), {x: ROWS, n: 5})


def test_an_index_is_checked_before_a_feed_is_read_at_it(n):
    v = fx.placeholder("int32", [None])
    assert_fails_alike(repeat(n, lambda i, k: [v[:i][2**30]], 0), {v: [1, 2, 3], n: 2})


def test_a_size_may_be_picked_by_a_counter(x, n, fallbacks):
    results = repeat(n, lambda i, k: [k * 10 + fx.shape(x)[i % 2]], 0)
    assert agreeing(results, [x, n])(ROWS, 3) == [434]
    assert not fallbacks


@pytest.mark.parametrize("step", [lambda v: v, lambda v: v + 1], ids=["passed on", "changed"])
def test_a_name_in_an_invariant_is_held_to_its_size_in_the_step(graph, step):
    named, v = fx.placeholder("float32", ["n"]), fx.placeholder("float32", [None])
    [y] = repeat(2, lambda i, v: [step(v)], v, shapes=[["n"]])
    assert_fails_alike(y * 2, {named: np.ones(3), v: np.ones(4)})


def test_checks_and_control_inputs_in_a_body_are_compiled(graph, x, n, fallbacks):
    def step(i, a, items):
        with graph.control_dependencies([fx.assert_that(i < 3, "too long", a), fx.no_op()]):
            a, items = a + fx.constant(np.ones(3, "float32")), fx.identity(items)
        return fx.ensure_shape(a, [4, None]), lists.push_back(items, a[0])

    a, items = repeat(n, step, x, lists.empty([3]), shapes=[[None, None], []])
    agreeing(fetches := [a, lists.stack(items)], [x, n], (ROWS, 3), (ROWS, 1))
    assert not fallbacks
    assert_fails_alike(fetches, {x: ROWS, n: 4})
    assert_fails_alike(fetches, {x: ROWS[:3], n: 1})


@pytest.mark.parametrize("shape", [(), (4,), (4, 3)])
def test_select_in_a_body_takes_a_flag_for_all_for_each_row_or_for_each_element(
    x, fallbacks, shape
):
    flags = fx.placeholder("bool", [None] * len(shape))
    results = repeat(2, lambda i, a: [raw("Select")(flags, a + 1, x * 2)], x)
    agreeing(results, [x, flags], (ROWS, whole_numbers(np.random.default_rng(1), shape) > 0))
    assert not fallbacks
    if shape:
        assert_fails_alike(results, {x: ROWS, flags: np.ones((1,) * len(shape), bool)})


def test_items_that_are_not_set_are_zeros_in_every_call(x, n, fallbacks):
    rows = lists.from_tensor(x)
    [items] = repeat(
        n, lambda i, y: [lists.set_item(y, 2 * i, lists.get_item(rows, i))], lists.reserve(7)
    )
    agreeing([lists.stack(items)], [x, n], (ROWS, 4), (ROWS, 1), (ROWS[:, :1], 2))
    assert not fallbacks
    assert_fails_alike(lists.stack(items), {x: ROWS, n: 0})
    assert_fails_alike(lists.stack(items), {x: np.ones((5, 3)), n: 5})


@pytest.mark.parametrize("declared", [-1, [-1], [3]])
@pytest.mark.parametrize("length", [0, 2])
def test_a_list_with_no_item_set_has_the_shape_that_its_reader_is_given(
    x, n, fallbacks, declared, length
):
    reserved = lists.reserve(n + length, declared)
    [items] = repeat(n, lambda i, y: [lists.set_item(y, i, x[0])], reserved)
    size = fx.placeholder("int32", [1])
    stacked = lists.stack(items, size)
    function = agreeing([stacked], [x, n, size], (ROWS, 0, [3]), (ROWS, 2, [3]), (ROWS, 2, [-1]))
    assert not fallbacks
    if declared != [3]:
        assert function(ROWS, 0, [5])[0].shape == (length, 5)
        assert_fails_alike(stacked, {x: ROWS, n: 0, size: [-1]})


def test_a_list_grows_for_as_long_as_the_loop_runs(x, n, fallbacks):
    [items] = repeat(n, lambda i, y: [lists.push_back(y, x[i % 4])], lists.empty(fx.shape(x)[1:]))
    agreeing([lists.stack(items), lists.length(items)], [x, n], *[(ROWS, k) for k in (300, 0, 1)])
    assert not fallbacks


def test_a_list_that_is_used_after_a_write_to_it_is_unchanged(x, n):
    first = lists.set_item(lists.reserve(4), 0, x[0] * 2)
    [later] = repeat(n, lambda i, y: [lists.set_item(y, i, lists.get_item(first, 0) + 1)], first)
    agreeing([lists.stack(later), lists.stack(first)], [x, n], (ROWS, 3), compiled=0)


@pytest.mark.parametrize(
    ("indices", "length"), [([3, 1, 0, 2], -1), ([0, 1, 5, 2], 7), ([0, 0, 1, 1], -1)]
)
def test_rows_are_scattered_to_a_new_list(x, n, fallbacks, indices, length):
    places = fx.placeholder("int32", [None])
    items = lists.scatter_anew(x, places, n)
    [total] = repeat(lists.length(items), lambda i, a: [a * 2 + lists.get_item(items, i)], x[0])
    agreeing([total], [x, places, n], (ROWS, indices, length))
    assert bool(fallbacks) == (len(set(indices)) < 4)


def test_a_list_stays_in_one_call_whatever_plain_nodes_are_around_it(x, n, fallbacks):
    items, start = lists.reserve(n), fx.cumsum(x * 2 + 1)
    a, items = repeat(n, lambda i, a, y: (a + 1, lists.set_item(y, i, a)), start, items)
    for _ in range(12):
        a = fx.cumsum(fx.minimum(a, 1))
    backwards = lists.gather(items, fx.arange(lists.length(items))[::-1])
    agreeing([a, backwards], [x, n], (ROWS, 3))
    assert not fallbacks


def test_tensor_arrays_of_an_old_loop_are_compiled(fallbacks):
    graph = fx.import_graph_def(RUNNING_SUMS)
    x, flip, y, count = map(graph.tensor, ["x", "flip", "y", "count"])
    calls = [(ROWS[:rows, :2], flag) for rows in (1, 4) for flag in (False, True)]
    function = agreeing([y, count], [x, flip], *calls, compiled=2)
    np.testing.assert_array_equal(function(ROWS[:, :2], True)[0], -ROWS[:, :2].cumsum(0))
    assert not fallbacks


ONNX_MODELS = {
    "Loop": """
        m (float[t, b, 3] x) => (float[b, 3] last, float[t, b, 3] all) {
            zero = Constant<value_int = 0>()
            sizes = Shape(x)
            count = Gather(sizes, zero)
            first = Gather(x, zero)
            last, all = Loop(count, "", first) <body = step (int64 i, bool go, float[b, 3] h)
                    => (bool on, float[b, 3] next, float[b, 3] kept) {
                on = Identity(go)
                row = Gather(x, i)
                next = Sub(row, h)
                kept = Neg(next)
            }>
        }""",
    "Scan": """
        m (float[t, b, 3] x) => (float[b, 3] last, float[t, b, 3] all) {
            zero = Constant<value_int = 0>()
            first = Gather(x, zero)
            last, all = Scan(first, x) <num_scan_inputs = 1, body = step (
                    float[b, 3] h, float[b, 3] row) => (float[b, 3] next, float[b, 3] kept) {
                next = Sub(row, h)
                kept = Neg(next)
            }>
        }""",
    "LSTM": """
        m (float[t, b, 3] x) => (float[t, 1, b, 2] all, float[1, b, 2] last) {
            all, last = LSTM<hidden_size = 2>(x, w, r)
        }""",
}


@pytest.mark.parametrize("op", ONNX_MODELS)
def test_the_loops_of_onnx_are_compiled(fallbacks, op):
    pytest.importorskip("onnxruntime", reason="it gives the expected results")
    from support.onnx_models import agrees, floats, parsed

    model = parsed(ONNX_MODELS[op], w=floats(1, 8, 3), r=floats(1, 8, 2))
    for shape in [(5, 2, 3), (1, 1, 3)]:
        function = agrees(model, {"x": floats(*shape)}, exact_shapes=False)
    assert "compiled control flow" in function.explain()
    assert not fallbacks


def test_a_trace_has_a_span_for_each_turn(x, n, fallbacks):
    results = repeat(n, lambda i, a: [fx.concat([a, a])], x, shapes=[[None, None]])
    function, trace = agreeing(results, [x, n]), fx.Trace()
    np.testing.assert_array_equal(function(ROWS, 3, trace=trace)[0], np.tile(ROWS, (8, 1)))
    shapes = [span.output_shapes for span in trace.spans if span.op == "ConcatV2"]
    assert shapes == [[(8, 3)], [(16, 3)], [(32, 3)]]
    assert [span.op for span in trace.spans].count("While") == 1
    assert not fallbacks


def test_a_loop_gives_the_same_bits_on_any_number_of_threads(x, n, monkeypatch):
    [y] = repeat(n, lambda i, h: [fx.softmax(fx.tanh(h @ x + 1))], x, shapes=[[None, None]])
    data, results = np.random.default_rng(0).standard_normal((200, 200)), set()
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "THREADS", count)
        results.add(agreeing([y], [x, n])(data, 3)[0].tobytes())
    assert len(results) == 1


@pytest.fixture(params=["counter", "array"])
def endless(request, x, n):
    """A function whose loop never ends if `n` is 1. The one kind has no kernel to launch."""
    if request.param == "counter":
        y = fx.while_loop(lambda k: k > 0, lambda k: k * n, n)
    else:
        y = fx.while_loop(lambda a: n > 0, lambda a: fx.tanh(a + 1), x)
    return agreeing([y], [x, n], (ROWS, 0))


@pytest.fixture
def looping(monkeypatch):
    """An event that is set once a compiled call has run for a whole stretch."""
    event, stretches = threading.Event(), []

    def note(helpers):
        stretches.append(helpers)
        if len(stretches) > 1:
            event.set()

    monkeypatch.setattr(threads._helpers, "wake", note)
    return event


def once(event, action):
    thread = threading.Thread(target=lambda: event.wait(60) and action())
    thread.start()
    return thread


def test_an_endless_loop_times_out(endless):
    with pytest.raises(fx.DeadlineExceededError):
        endless(ROWS, 1, timeout=0.05)
    endless(ROWS, 0)


async def test_an_endless_loop_times_out_when_awaited(endless):
    with pytest.raises(fx.DeadlineExceededError):
        await endless.run_async(ROWS, 1, timeout=0.05)


async def test_an_endless_loop_leaves_the_event_loop_free_and_is_cancelled(endless, looping):
    task = asyncio.ensure_future(endless.run_async(ROWS, 1))
    assert await asyncio.to_thread(looping.wait, 60)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_closing_the_session_ends_an_endless_loop(endless, looping):
    closer = once(looping, lambda: endless.session.close(drain=0))
    with refused("closed", fx.CancelledError):
        endless(ROWS, 1)
    closer.join()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs pthread_kill")
@pytest.mark.parametrize("is_awaited", [False, True])
def test_ctrl_c_ends_an_endless_loop(endless, looping, is_awaited):
    main = threading.get_ident()
    user = once(looping, lambda: signal.pthread_kill(main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(endless.run_async(ROWS, 1)) if is_awaited else endless(ROWS, 1)
    user.join()
    endless(ROWS, 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_and_exiting_while_a_loop_runs():
    output = run_python("""
        import os, threading, warnings
        from flowexec.backends.cpu import threads
        warnings.simplefilter("ignore", DeprecationWarning)
        threads.THREADS, started, wake = 3, threading.Event(), threads._helpers.wake
        threads._helpers.wake = lambda count: (wake(count), started.set())
        with fx.Graph() as g:
            x, n = fx.placeholder("float32", [200, 200]), fx.placeholder("int64", [])
            _, y = fx.while_loop(lambda i, h: i > 0, lambda i, h: (i - 1, h @ x), (n, x))
        f, eye = fx.Session(g).compile(y, [x, n]), np.eye(200, dtype="f4")
        threading.Thread(target=f, args=(eye, 2**60), daemon=True).start()
        started.wait()
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(0 if (f(eye, 3) == eye).all() else 1)
            print(os.waitpid(child, 0)[1])
    """)
    assert output.split() == ["0"] * 3
