"""A gather on a GPU waits for nothing, and a bad index still fails its step."""

import functools

import numpy as np
import pytest

import flowexec as fx
from support import twins
from support.ops import raw

assert_agree = functools.partial(twins.assert_agree, device="GPU")
TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
GATHERS = {"gather": fx.gather, "gather_nd": lambda x, i, **k: fx.gather_nd(x, i[:, None], **k)}


@pytest.fixture
def ids(graph):
    return fx.placeholder("int64", [None])


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_any_axis_and_any_layout(cupy, fallbacks, dtype):
    def build(x, i):
        i = fx.minimum(i, 2)  # The helper also runs it on sevens.
        flipped = fx.transpose(x)[::-1]
        along = [fx.gather(y, i, axis) for y in (x, flipped) for axis in range(3)]
        return [
            *along,
            fx.gather(x, i, 1, batch_dims=1),
            fx.gather(x, i[0, 1]),
            fx.gather(x, 1) + 1,
        ]

    cube = np.arange(60, dtype="float16").reshape(3, 4, 5)
    assert_agree(build, cube, np.array([[2, 1], [0, 0], [1, 2]], dtype), known=False)


@pytest.mark.parametrize("index", [3, -1, 2**32])
@pytest.mark.parametrize("gather", GATHERS.values(), ids=GATHERS)
@pytest.mark.parametrize("how", ["plain", "compiled", "traced", "on the device", "unfetched"])
def test_an_index_out_of_range_is_refused(cupy, graph, ids, gather, index, how):
    y = fx.exp(gather(TABLE, ids, name="culprit"))
    options = {"trace": fx.Trace() if how == "traced" else None, "to_host": how != "on the device"}
    with fx.Session(graph, device="GPU", optimize=how != "plain") as session:
        run = functools.partial(session.run, y.node if how == "unfetched" else y, **options)
        with pytest.raises(fx.InvalidArgumentError, match=f"'culprit'.*index {index} is out of"):
            run({ids: [0, index]})
        run({ids: [0, 2]})


@pytest.mark.parametrize("gather", GATHERS.values(), ids=GATHERS)
def test_the_check_is_read_after_all_the_work_is_queued(machine, on_gpu, ids, gather):
    table = fx.placeholder("float32", [None, 4])
    y = fx.cumsum(gather(table, ids), 0)  # It is not compiled, so there are two calls.
    got = on_gpu.run(gather(y, ids) * 2, {table: TABLE, ids: [1, 0]})
    np.testing.assert_array_equal(got, TABLE[[1, 0]].cumsum(0)[[1, 0]] * 2)
    assert set(machine.history[machine.history.index("wait") :]) == {"wait", "download"}


def test_nothing_outside_the_built_in_ops_sees_what_a_bad_index_gave(on_gpu, ids):
    seen, total = [], fx.Variable(np.ones(4, np.float32))

    @fx.op(inputs=["x: float32[n, 4]"], outputs=["y: float32[n, 4]"])
    def noted(x):
        seen.append(x)
        return x

    rows = fx.gather(TABLE, ids)
    for fetch in noted(rows), total.assign(fx.sum(rows, 0)), fx.guarded(noted, rows, retries=1):
        with pytest.raises(fx.InvalidArgumentError, match="index 7"):
            on_gpu.run(fetch, {ids: [7]})
    emitted = on_gpu.compile(fx.emit(rows), [ids]).stream([7])
    with pytest.raises(fx.InvalidArgumentError, match="index 7"):
        seen.extend(emitted)
    assert not seen
    assert on_gpu.run(total.read()).tolist() == [1] * 4


def test_the_gather_is_blamed_for_what_its_zeros_break(on_gpu, ids):
    y = fx.check_numerics(1 / fx.gather(TABLE + 1, ids, name="culprit"), "later")
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'culprit'.*index 3"):
        on_gpu.run(y, {ids: [3]})


@pytest.mark.parametrize("bad_turn", [0, 40, 99])
def test_a_bad_index_in_any_turn_of_a_loop(on_gpu, ids, bad_turn):
    def turn(i, total):
        return i + 1, total + fx.sum(fx.gather(TABLE, ids[i : i + 1], name="culprit"), 0)

    _, y = fx.while_loop(lambda i, _: i < 100, turn, (0, np.zeros(4, np.float32)))
    picks = np.ones(100, np.int64)
    np.testing.assert_array_equal(on_gpu.run(y, {ids: picks}), TABLE[1] * 100)
    picks[bad_turn] = 5
    with pytest.raises(fx.InvalidArgumentError, match=r"culprit'.*index 5"):
        on_gpu.run(y, {ids: picks})


def test_a_fallback_answers_a_bad_index(on_gpu, ids):
    def zeros(picks):
        return np.zeros((len(picks), 4))

    y = fx.guarded(lambda i: fx.gather(TABLE, i) + 1, ids, fallback=zeros, fallback_on=Exception)
    assert on_gpu.run(y, {ids: [9]}).tolist() == [[0] * 4]


def test_bad_indices_may_be_ignored_and_are_checked_though_the_slices_are_empty(on_gpu, ids):
    lenient = raw("GatherNd", bad_indices_policy="IGNORE")(fx.constant(TABLE), ids[:, None]) + 1
    np.testing.assert_array_equal(on_gpu.run(lenient, {ids: [7, 1]}), [[1] * 4, TABLE[1] + 1])
    table = fx.placeholder("float32", [3, None])
    with pytest.raises(fx.InvalidArgumentError, match="index 7"):
        on_gpu.run(fx.gather_nd(table, ids[:, None]), {table: np.ones((3, 0)), ids: [7]})
