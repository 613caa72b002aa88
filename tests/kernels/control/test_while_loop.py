import asyncio
import gc
import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from support.gates import STYLES, Gate


@pytest.fixture
def n(graph):
    return fx.placeholder("int32", [], name="n")


async def test_variables_and_captures(session, n, through):
    x = fx.placeholder("float32", ["batch", 2])
    i, total = fx.while_loop(
        lambda i, total: through(i) < n, lambda i, total: (i + 1, through(total) + x), (0, x)
    )
    assert str(total.shape) == "[batch, 2]"
    f = session.compile([i, total], [n, x])
    for count in (0, 1, 5):
        expected = [count, [[count + 1, 2 * count + 2]]]
        assert [y.tolist() for y in f(count, [[1, 2]])] == expected
        assert [y.tolist() for y in await f.run_async(count, [[1, 2]])] == expected
        assert session.run(total, {n: count, x: [[1, 2]]}).tolist() == expected[1]


def test_results_come_in_the_form_of_the_variables(session):
    assert session.run(fx.while_loop(lambda i: i < 3, lambda i: i + 1, 0)) == 3
    assert session.run(fx.while_loop(lambda i: i < 3, lambda i: i + 1, [0])) == [3]
    swapped = fx.while_loop(lambda a, b: a < b, lambda a, b: [b, 0], (np.int64(1), np.int64(2)))
    assert session.run(swapped) == (2, 0)


@pytest.mark.parametrize("optimize", [True, False])
def test_loops_and_branches_nest(graph, n, through, optimize):
    def collatz_steps(start):
        def step(k, count):
            return fx.cond(k % 2 == 0, lambda: through(k) // 2, lambda: 3 * k + 1), count + 1

        return fx.while_loop(lambda k, count: k > 1, step, [start, 0])[1]

    _, total = fx.while_loop(
        lambda k, total: k <= n, lambda k, total: (k + 1, total + collatz_steps(k)), [1, 0]
    )
    with fx.Session(graph, optimize=optimize) as session:
        assert session.run(total, {n: 7}) == 0 + 1 + 7 + 2 + 5 + 8 + 16


def test_a_body_of_built_in_ops_is_a_plain_loop(session, n):
    plain = session.compile(fx.while_loop(lambda i: i < n, lambda i: i**2 + 1, 0), [n])
    assert "body of 'While', in a plain Python loop" in plain.explain()
    waiting = fx.while_loop(lambda i: i < n, lambda i: fx.async_identity(i) + 1, 0)
    assert "body of 'While_1', scheduled" in session.compile(waiting, [n]).explain()


@pytest.mark.parametrize(("invariant", "shown"), [([None, 2], "?"), (["rows", 2], "rows")])
def test_an_invariant_lets_a_variable_grow(session, n, through, invariant, shown):
    def body(i, rows):
        return i + 1, fx.concat([through(rows), fx.stack([i, -i])[None]], 0)

    empty = np.zeros((0, 2), np.int32)
    _, rows = fx.while_loop(lambda i, _: i < n, body, [0, empty], [[], invariant])
    assert str(rows.shape) == f"[{shown}, 2]"
    assert session.run(through(rows), {n: 3}).tolist() == [[0, 0], [1, -1], [2, -2]]


def test_a_name_made_in_the_body_holds_for_one_iteration(session, through):
    def drop_largest(x):
        return through(fx.ensure_shape(x[x < fx.max(x)], ["left"]))

    x = fx.while_loop(lambda x: fx.size(x) > 1, drop_largest, np.int32([3, 1, 4, 2]), [None])
    assert session.run(x).tolist() == [1]


@pytest.mark.parametrize(
    ("body", "invariant", "why"),
    [
        (lambda x: fx.cast(x, "int32"), None, r"float32\[n\], but comes back .* int32\[n\]"),
        (
            lambda x: fx.concat([x, [1.0]], 0),
            None,
            r"\[n\], but .* float32\[n\+1\].*shape_invariants",
        ),
        (lambda x: fx.concat([x, x], 0), None, r"\[n\], but .* float32\[2\*n\]"),
        (lambda x: x[None], [[None]], r"\[\?\], but .* float32\[1, \?\]"),
        (lambda x: x, [[None, None]], r"\[\?, \?\], but starts as float32\[n\]"),
        (lambda x: (x, x), None, "must return the 1 loop variables"),
        (lambda x: None, None, "must return the 1 loop variables, but gives None"),
        (lambda x: x, [[None], []], "a shape for each of the 1 loop variables"),
    ],
)
def test_a_body_that_does_not_fit_is_refused_and_adds_nothing(graph, body, invariant, why):
    x = fx.placeholder("float32", ["n"])
    with pytest.raises(fx.InvalidArgumentError, match=f"node 'loop' .*{why}"):
        fx.while_loop(lambda x: True, body, [x], invariant, name="loop")
    assert len(graph.nodes) == 1


def test_the_condition_must_be_one_bool(graph):
    with pytest.raises(
        fx.InvalidArgumentError, match=r"cond_fn must be one bool, but is bool\[2\]"
    ):
        fx.while_loop(lambda x: x < 3, lambda x: x + 1, np.zeros(2))


def test_what_the_build_could_not_prove_is_checked_in_the_step(session, n, through):
    source = fx.constant([1, 2, 3])
    _, y = fx.while_loop(
        lambda i, y: i < 2, lambda i, y: (i + 1, through(source[:n])), [0, [0, 0]], name="loop"
    )
    assert session.run(y, {n: 2}).tolist() == [1, 2]
    why = r"node 'loop' .*variable 1 broke its invariant: shape \[3\] does not fit \[2\]"
    with pytest.raises(fx.InvalidArgumentError, match=why):
        session.run(y, {n: 3})


def test_a_failure_names_the_node_in_the_body(session, through):
    def body(i):
        return i + fx.gather([1, 1], through(i), name="lookup")

    with pytest.raises(fx.InvalidArgumentError, match="node 'While/body/lookup'") as caught:
        session.run(fx.while_loop(lambda i: True, body, 0))
    assert caught.value.step_id > 0
    assert "fx.gather([1, 1]" in str(caught.value)


def test_the_body_shares_the_steps_id_deadline_and_kernel(session):
    seen = []
    record = fx.register_op("RecordInLoop", inputs=["i: int32[]"], outputs=["next: int32[]"])

    @fx.register_kernel("RecordInLoop")
    class Record(fx.OpKernel):
        def compute(self, ctx):
            seen.append((self, ctx.step_id, ctx.deadline))
            ctx.set_output(0, ctx.input(0) + 1)

    session.run(fx.while_loop(lambda i: i < 4, record, record(0)), timeout=60)
    assert (len(seen), len(set(seen)), len({entry[1:] for entry in seen})) == (4, 2, 1)


async def test_an_endless_loop_obeys_a_timeout_and_a_cancellation(session, through):
    endless = fx.while_loop(lambda i: True, lambda i: through(i), 0, name="endless")
    f = session.compile(fx.cond(True, lambda: endless + 1, lambda: 0))
    with pytest.raises(fx.DeadlineExceededError, match=r"still running: .*'endless'"):
        f(timeout=0.2)
    with pytest.raises(TimeoutError):
        await f.run_async(timeout=0.02)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(f.run_async(), 0.02)
    while session._runtime.scopes:  # The loop itself has stopped, not only the wait for it.
        await asyncio.sleep(0)


def test_an_endless_loop_ends_when_another_node_fails(session, through):
    @fx.op(outputs=["y: int32"])
    def broken():
        raise OSError("disk full")

    with pytest.raises(fx.UnknownError, match="disk full"):
        session.run([fx.while_loop(lambda i: True, lambda i: through(i), 0), broken()])


@pytest.mark.parametrize("style", STYLES)
async def test_a_wait_in_a_body_overlaps_with_the_rest_and_is_told_of_a_failure(session, style):
    inside, outside = Gate(style), Gate(style)
    loop = fx.while_loop(lambda x: x < 1, inside, 0.0)
    step = asyncio.create_task(session.run_async([loop, outside(0.0)]))
    await inside.started, await outside.started
    outside.fail(OSError("disk full"))
    await inside.told
    inside.finish()
    with pytest.raises(fx.UnknownError, match="disk full"):
        await step


def test_memory_stays_level(session, n, through):
    loop = fx.while_loop(
        lambda i, x: i < n, lambda i, x: (i + 1, through(x) + 1), [0, np.zeros(1000, np.float32)]
    )
    f = session.compile(loop, [n])

    def peak(count):
        gc.collect()
        tracemalloc.start()
        try:
            assert f(count)[1][0] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    f(1)
    assert peak(1500) < peak(150) + 30_000


def test_a_million_iterations(session):
    assert session.compile(fx.while_loop(lambda i: i < 10**6, lambda i: i + 1, 0))() == 10**6


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (lambda state: fx.while_loop(lambda s: s["n"] < 3, lambda s: s, state), "loop_vars"),
        (lambda state: fx.while_loop(lambda i, s: i < 3, lambda *xs: xs, (0, state)), "loop_vars"),
        (lambda state: fx.map_fn(lambda s: s, state), "xs"),
        (lambda state: fx.batched(lambda s: s, state), "inputs"),
    ],
)
def test_a_dict_of_tensors_is_not_taken_for_one_object(n, build, what):
    with pytest.raises(fx.InvalidArgumentError, match=f"{what} cannot hold a dict"):
        build({"n": n})


def test_a_loop_keeps_the_sizes_that_it_does_not_change(graph, n):
    x = fx.placeholder("float32", ["rows", None, 2])
    tail = x[1:]

    def body(i, kept, grown):
        inner = fx.while_loop(lambda y: fx.sum(y) < 0, lambda y: y * tail, kept)
        kept = fx.cond(i > 1, lambda: inner + tail, lambda: fx.map_fn(fx.tanh, kept))
        return i + 1, kept, fx.concat([grown, tail], axis=0)

    _, kept, grown = fx.while_loop(lambda i, *_: i < n, body, (0, tail, tail))
    assert (kept.shape, grown.shape) == (["max(rows-1, 0)", None, 2], [None, None, 2])
    real = fx.Session(graph).run([kept, grown], {x: np.ones((3, 1, 2)), n: 3})
    assert [y.shape for y in real] == [(2, 1, 2), (8, 1, 2)]


def test_an_open_invariant_loses_only_the_sizes_that_change(graph, n):
    x = fx.placeholder("float32", [None, 2, 3])
    _, a, b = fx.while_loop(
        lambda i, a, b: i < n,
        lambda i, a, b: (i + 1, b, fx.concat([b, x], axis=2)),
        (0, x, x),
        shape_invariants=([], None, [None] * 3),
    )
    assert a.shape == b.shape == [None, 2, None]
    assert fx.reshape(b[:, :, 0], [fx.shape(x)[0], -1]).shape == [None, 2]


def test_a_size_that_is_kept_whenever_it_is_not_zero_is_left_to_the_run(graph, session, n):
    x = fx.placeholder("int32", ["width"])
    _, window = fx.while_loop(
        lambda i, y: i < n, lambda i, y: (i + 1, fx.concat([y[1:], [i]], axis=0)), (0, x)
    )
    assert session.run(window, {x: [7, 8, 9], n: 2}).tolist() == [9, 0, 1]
    with pytest.raises(fx.InvalidArgumentError, match="broke its invariant"):
        session.run(window, {x: [], n: 2})
