"""Whole segments: moves and views, shapes worked out ahead, buffers, threads and failures."""

import asyncio
import os
import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import arenas, assembler, call, threads
from flowexec.core.system.cores import thread_budget
from support.gates import in_thread
from support.ops import raw
from support.processes import run_python
from support.twins import assert_agree, pieces, whole_numbers


def random_move(rng, x, shape):
    """A node that moves or views `x`, whose real shape is `shape`, and the same in NumPy."""
    rank = len(shape)
    axis, order = int(rng.integers(rank)), rng.permutation(rank).tolist()
    widths, counts = rng.integers(0, 3, (rank, 2)).tolist(), rng.integers(1, 3, rank).tolist()
    cut = (slice(None),) * axis + (slice(shape[axis] // 2, None, int(rng.choice([1, 2, -1]))),)
    moves = [
        lambda m, x: m.transpose(x, order),
        lambda m, x: m.flip(x, axis),
        lambda m, x: x[cut],
        lambda m, x: m.pad(x, widths),
        lambda m, x: m.pad(x, widths, constant_values=1),
        lambda m, x: m.concat([x, x[cut], x], axis=axis - rank),
        lambda m, x: m.stack([x, m.flip(x, 0)], axis)[(slice(None),) * axis + (1,)],
        lambda m, x: m.reshape(x, [m.shape(x)[axis], -1]),
        lambda m, x: m.expand_dims(x, axis) if rank < 3 else m.reshape(x, [-1]),
        lambda m, x: m.split(m.concat([x, m.flip(x)], axis=axis), 2, axis)[1],
        lambda m, x: m.broadcast_to(x[(slice(None),) * axis + (slice(1),)], m.shape(x)),
        lambda m, x: m.tile(x, counts),
        lambda m, x: m.maximum(x, m.flip(x, axis)) if x.dtype != bool else m.logical_not(x),
    ]
    return moves[rng.integers(len(moves))]


@pytest.mark.parametrize("seed", range(120))
def test_random_moves_and_views(seed):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "int64", "bool"][seed % 3]
    data = rng.integers(0, 2 if dtype == "bool" else 99, rng.integers(1, 6, rng.integers(1, 4)))

    def build(x):
        results, real = [], data.astype(dtype)
        for _ in range(rng.integers(3, 8)):
            move = random_move(rng, x, real.shape)
            x, real = move(fx, x), move(np, real)
            x = x if x.shape.rank else fx.ensure_shape(x, [None] * real.ndim)
            results.append(x)
        return [fx.cast(x, "float64") * 2, *results[seed % 5 :: 3]]

    assert_agree(build, data.astype(dtype), known=seed % 2)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("op", ["DepthToSpace", "SpaceToDepth"])
def test_blocks(fallbacks, op, layout):
    move = raw(op, block_size=2, data_format=layout)
    assert_agree(lambda x: move(x * 2), np.arange(384.0).reshape(1, 8, 4, 12))
    assert not fallbacks


@pytest.mark.parametrize("rows", [288, 301])
@pytest.mark.parametrize("columns", [2, 3, 31])
def test_many_short_rows(fallbacks, rows, columns):
    rng = np.random.default_rng(0)
    x, mean, scale = (whole_numbers(rng, shape) for shape in [(rows, columns), columns, (1, 1)])
    assert_agree(lambda x, mean, scale: [y := x - mean, y * scale > x], x, mean, scale)
    assert not fallbacks
    assert_agree(lambda x, each: x * each + fx.abs(each), x, whole_numbers(rng, (rows, 1)))


@pytest.mark.parametrize("dtype", ["bool", "float32", "int64"])
@pytest.mark.parametrize(
    "move",
    [
        fx.transpose,
        lambda x: fx.reshape(x, [-1])[::2],
        lambda x: fx.concat([fx.reshape(x, [-1, 1])] * 2, 1),
        lambda x: fx.concat([x, x], 0),
        lambda x: fx.transpose(fx.reshape(x, [7, 43, 331]), [0, 2, 1]),
        lambda x: fx.pad(x, [[60, 1], [9, 30]], constant_values=np.ones((), x.dtype)),
    ],
)
def test_large_copies_in_blocks(fallbacks, monkeypatch, move, dtype):
    monkeypatch.setattr(threads, "THREADS", 3)
    data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 999, (301, 331))
    assert_agree(lambda x: fx.cast(move(x), "float64"), data.astype(dtype))
    assert not fallbacks


def test_a_small_model_is_one_call_for_every_batch(session, fallbacks):
    x = fx.placeholder("float32", ["n", 4, 2])
    flat = fx.reshape(fx.transpose(x, [0, 2, 1]), [fx.shape(x)[0], -1])
    left, right = fx.split(flat @ np.eye(8), 2, axis=1)
    function = session.compile(fx.concat([left * right, fx.zeros([fx.shape(x)[0], 1])], 1), [x])
    assert function.explain().count("one compiled call") == 1
    assert "worked out from the shapes: StridedSlice" in function.explain()
    for n in (1, 3, 1):
        data = np.arange(8.0 * n).reshape(n, 4, 2)
        np.testing.assert_array_equal(
            function(data), np.c_[data[..., 0] * data[..., 1], np.zeros(n)]
        )
    assert not fallbacks


def test_a_size_from_an_earlier_call_is_read_by_the_next(session):
    """The second call's arrays have the same shapes each time; only the size differs."""
    x = fx.placeholder("float32", [None])
    size, product = fx.shape(x)[0], fx.prod(x * 2)
    function = session.compile(fx.full([size], product) + 1, [x])
    for count in (2, 2, 3, 2):
        assert function(np.ones(count)).tolist() == [2**count + 1] * count


def test_a_long_range_is_computed_in_the_step(session):
    x = fx.placeholder("int32", [None])
    function = session.compile(x + fx.arange(fx.size(x)), [x])
    for count in (3, 5000, 0):
        assert function(np.ones(count, np.int32)).tolist() == list(range(1, count + 1))


def test_long_ranges_are_compiled(session, fallbacks):
    x = y = fx.placeholder("float32", [None])
    for start in range(6):
        y += fx.cast(fx.arange(start, fx.size(y) + start), "float32")
    np.testing.assert_array_equal(session.compile(y, [x])(np.zeros(5000)), np.arange(5000) * 6 + 15)
    assert not fallbacks


def test_a_long_range_from_an_earlier_call_is_not_kept(session):
    x = fx.placeholder("float32", [None])
    places = fx.arange(fx.size(x))
    y = fx.async_identity(x + fx.cast(places, "float32"))
    with session.graph.control_dependencies([y.node]):
        function = session.compile(y * fx.cast(places + 1, "float32"), [x])
    function(np.zeros(10**5))
    tracemalloc.start()
    for size in range(10**5 - 20, 10**5):
        assert function(np.zeros(size))[3] == 12
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 4 * 4 * 10**5


@pytest.mark.parametrize(("shape", "target"), [((0, 3), [0, -1]), ((0, 0, 2), [-1, 0])])
def test_an_empty_reshape_that_inference_leaves_open(shape, target):
    assert_agree(lambda x: fx.reshape(x + 1, target) * 2, np.ones(shape, "f4"), known=False)


def test_a_plain_node_that_need_not_come_between_does_not_split_a_call(session):
    x = fx.placeholder("float32", [4, 4])
    first = x @ x
    aside, early = fx.argmax(first), fx.cumsum(x, 0)
    function = session.compile([first @ early, aside], [x])
    assert function.explain().count("one compiled call") == 1
    assert function(np.eye(4))[0].tolist() == np.tri(4).tolist()


def test_results_are_new_arrays_and_views_stay_views(session):
    x = fx.placeholder("float32", [2, 2])
    y = x @ x
    function = session.compile([y, fx.reshape(y, [4]), fx.reshape(x, [4]), y + y[0]], [x])
    first, second = function(data := np.ones((2, 2), np.float32)), function(data * 2)
    assert np.shares_memory(first[0], first[1])
    assert np.shares_memory(first[2], data)
    assert (first[0].tolist(), second[0].tolist()) == ([[2, 2]] * 2, [[8, 8]] * 2)


def test_a_clash_deep_in_a_call_is_blamed_on_its_node(session):
    x, y = fx.placeholder("float32", [None, None]), fx.placeholder("float32", [None, None])
    function = session.compile(fx.softmax(fx.matmul(fx.relu(x), y, name="culprit") + 1), [x, y])
    with pytest.raises(fx.InvalidArgumentError, match="3 columns but b has 4 rows") as caught:
        function(np.ones((2, 3)), np.ones((4, 5)))
    assert caught.value.node_name == "culprit"


def test_a_deep_model_keeps_two_buffers_and_reuses_them(session):
    x = y = fx.placeholder("float32", [None, 64])
    for _ in range(20):
        y = y @ np.eye(64)
    function, data = session.compile(y, [x]), np.ones((4096, 64), np.float32)
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        function(data)
        peaks.append(tracemalloc.get_traced_memory()[1] / data.nbytes)
        tracemalloc.stop()
    assert peaks[0] < 3.5
    assert peaks[1] < 1.1


async def test_steps_in_flight_share_no_buffer(session, monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 3)
    x = y = fx.placeholder("float32", [None, 96])
    for _ in range(4):
        y = fx.abs(y @ np.eye(96)) + 1
    function = session.compile(y, [x])

    def work(seed):
        sizes = np.random.default_rng(seed).choice([1, 30, 400], 150)
        return all(
            (function(np.full((n, 96), seed + i)) == seed + i + 4).all()
            for i, n in enumerate(sizes)
        )

    assert all(await asyncio.gather(*(in_thread(work, seed) for seed in range(0, 600, 100))))


def test_a_long_call_stops_between_stretches_once_its_step_has_failed(session, monkeypatch):
    monkeypatch.setattr(assembler, "_TIME_SLICE", 0)
    x = y = fx.placeholder("float32", [200, 200])
    for _ in range(5):
        y = y @ x
    region, failures, stretches = session.compile(y, [x])._executable.plan.direct, [], []
    monkeypatch.setattr(
        threads._helpers, "wake", lambda _: (stretches.append(1), failures.extend(stretches[1:]))
    )
    with pytest.raises(fx.CancelledError):
        region.run([np.eye(200, dtype=np.float32)], None, failures)
    assert len(stretches) == 2


def test_each_piece_has_its_span_and_tracing_changes_no_bit(session):
    x, trace = fx.placeholder("float32", [None, 8]), fx.Trace()
    function = session.compile(fx.softmax(fx.relu(x @ np.ones((8, 3)) + 1)[:, 1:]), [x])
    data = np.random.default_rng(0).standard_normal((5, 8))
    assert function(data, trace=trace).tobytes() == function(data).tobytes()
    spans = [(x.op, x.input_shapes, x.output_shapes) for x in trace.spans]
    assert (
        [op for op, *_ in spans]
        == pieces(function)
        == ["MatMul AddV2 Relu", "StridedSlice", "Softmax"]
    )
    assert spans[0][1:] == ([(5, 8), (8, 3)], [(5, 3)])


def test_run_leaves_a_small_step_to_numpy_and_takes_a_large_one(session):
    x, rng = fx.placeholder("float32", [None, 256]), np.random.default_rng(0)
    y = fx.relu(x @ (weights := whole_numbers(rng, (256, 256))))
    for rows, ops in [(2, ["MatMul", "Relu"]), (1000, ["MatMul Relu"])]:
        data, trace = whole_numbers(rng, (rows, 256)), fx.Trace()
        got = session.run(y, {x: data}, trace=trace)
        np.testing.assert_array_equal(got, np.maximum(data @ weights, 0))
        assert [span.op for span in trace.spans] == ops


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_and_exiting_while_helpers_are_at_work():
    output = run_python("""
        import os, threading, warnings
        from flowexec.backends.cpu import threads
        warnings.simplefilter("ignore", DeprecationWarning)
        threads.THREADS = 3
        with fx.Graph() as g:
            x = fx.placeholder("float32", [300, 300])
            f, eye = fx.Session(g).compile(x @ x @ x, [x]), np.eye(300, dtype="f4")
        def work():
            while True:
                f(eye)
        threading.Thread(target=work, daemon=True).start()
        for _ in range(10):
            f(eye)
            if not (child := os.fork()):
                os._exit(0 if all((f(eye) == eye).all() for _ in range(3)) else 1)
            print(os.waitpid(child, 0)[1])
    """)
    assert output.split() == ["0"] * 10


@pytest.mark.parametrize(
    ("told", "count"), [("3", 3), (" 2, 4", 2), ("64", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_there_are_no_more_threads_than_openmp_is_told(monkeypatch, told, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", told)
    assert thread_budget() == count


def test_compiled_code_and_blas_keep_within_a_quota():
    """A test cannot set a quota. `loky`, which reads it, takes this variable as one more."""
    output = run_python("""
        import os, threadpoolctl
        os.environ["LOKY_MAX_CPU_COUNT"], os.cpu_count = "1", lambda: 4
        threadpoolctl.threadpool_limits(4)
        fx.function(inputs=["x: float32[n]"])(lambda x: x + 1)([1])
        from flowexec.backends.cpu import threads
        print(threads.THREADS, *[x["num_threads"] for x in threadpoolctl.threadpool_info()])
    """)
    assert output.split() == ["1", "1"]


@pytest.mark.parametrize("has_gil", [True, False])
def test_only_the_gil_lets_small_calls_share_an_arena(session, monkeypatch, has_gil):
    monkeypatch.setattr(call, "has_gil", lambda: has_gil)
    arenas.shared_arena().fill(0)
    x = fx.placeholder("float32", [2, 2])
    assert session.compile(x @ x @ x, [x])(np.ones((2, 2))).tolist() == [[4, 4]] * 2
    assert arenas.shared_arena().any() == has_gil


def test_a_function_that_is_one_compiled_call_checks_and_orders_its_feeds_every_time(session):
    a, b = (fx.placeholder("float32", ["n"], name=name) for name in "ab")
    f = session.compile([b - a, b * 2], [a, b])
    one, three = np.ones(1, "float32"), np.full(3, 3, "float32")
    for _ in range(3):
        results = f(three, three * 2)
        assert type(results) is list
        assert [x.tolist() for x in results] == [[3, 3, 3], [12, 12, 12]]
        assert f(three.astype(">f4"), [1, 1, 1])[0].tolist() == [-2, -2, -2]
        with pytest.raises(fx.InvalidArgumentError, match="n is 1 elsewhere"):
            f(one, three)


def test_a_feed_that_a_compiled_call_does_not_read_is_still_checked(session):
    used, unused = (fx.placeholder("float32", ["n"]) for _ in range(2))
    f, x = session.compile(used + 1, [used, unused]), np.ones(2, "float32")
    for _ in range(3):
        assert f(x, x).tolist() == [2, 2]
        with pytest.raises(fx.InvalidArgumentError, match="n is 2 elsewhere"):
            f(x, x[:1])


@pytest.mark.parametrize(("others", "woken"), [(0, 2), (1, 1), (2, 0)])
def test_helpers_take_only_the_cores_that_callers_leave(graph, monkeypatch, others, woken):
    monkeypatch.setattr(threads, "THREADS", 3)
    x, counts = fx.placeholder("float32", [300, 300]), []
    function = fx.Session(graph).compile(x @ np.eye(300), [x])
    monkeypatch.setattr(threads._helpers, "_callers", dict.fromkeys(range(others), 1))
    monkeypatch.setattr(threads.BUSY, "compiled", others)  # So that it is put back afterwards.
    monkeypatch.setattr(threads._helpers, "wake", counts.append)
    np.testing.assert_array_equal(function(np.ones((300, 300))), np.ones((300, 300)))
    assert counts == [woken]
    assert len(threads._helpers._callers) == others
