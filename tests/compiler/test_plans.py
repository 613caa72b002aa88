"""What the compiler makes of a graph, as `explain` tells it."""

import re
import traceback

import numpy as np
import pytest

import flowexec as fx


def units(function):
    return re.findall(r"^#\d+ .*", function.explain(), re.MULTILINE)


def test_constants_fold_and_equal_nodes_merge(session):
    x = fx.placeholder("float32", [2], name="x")
    scale = fx.exp(fx.constant(0.0), name="scale")
    y = fx.multiply(x, scale, name="a") + fx.multiply(fx.identity(x, name="same"), 1, name="b")
    function = session.compile(y, [x])
    assert function.explain().splitlines()[:4] == [
        "folded: 'scale'",
        "forwarded: 'same'",
        "merged: 'b'",
        "#0 region: 'a', 'AddV2'",
    ]
    assert function([1, 2]).tolist() == [2, 4]


def test_constants_that_only_compare_equal_do_not_merge(session):
    x = fx.placeholder("float32")
    assert session.run([1 / (x * 0.0), 1 / (x * -0.0)], {x: 1}) == [np.inf, -np.inf]


def test_a_large_result_is_not_folded(session):
    def outer(size):
        ones = fx.constant(np.ones((size, 1), np.float32))
        return session.compile(fx.sum(ones * fx.transpose(ones), [0, 1]))

    assert units(outer(100)) == ["#0 region: no nodes"]
    assert units(large := outer(2000)) == ["#0 region: 'Mul_1', 'Sum_1'"]
    assert large() == 4_000_000


def test_a_fed_constant_is_not_folded_or_merged(session):
    a, b = fx.constant(1.0), fx.constant(1.0)
    assert session.run([a * 2, b * 2], {a: 5}) == [10, 2]


def test_a_constant_that_cannot_fold_fails_in_the_step(session):
    sizes = fx.cast(fx.constant([2.0, 2.0]), "int32")  # Inference does not follow floats.
    function = session.compile(fx.reshape([1, 2, 3], sizes, name="bad"))
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'bad'.*cannot reshape 3") as caught:
        function()
    assert caught.value.phase == "compute"


def test_a_region_ends_where_a_launch_can_happen(session):
    x = fx.placeholder("float32", name="x")
    other = fx.exp(x, name="other")
    waited = fx.async_identity(fx.negative(x, name="request"), name="wait")
    function = session.compile(fx.tanh(fx.add(waited, other, name="join"), name="out"), [x])
    assert units(function) == [
        "#0 region: 'request'",
        "#1 launched kernel, after #0: 'wait' (op TestAsyncIdentity)",
        "#2 region: 'other'",
        "#3 region, after #1 #2: 'join', 'out'",
    ]


def test_a_small_operand_is_not_recomputed_for_every_row(session):
    x, bias = fx.placeholder("float32", ["n", 8]), fx.placeholder("float32", [8])
    text = session.compile(fx.relu(x + fx.exp(bias)), [x, bias]).explain()
    assert re.findall("fused loop: (.*)", text) == ["Exp", "AddV2 Relu"]


def test_a_value_needed_on_both_sides_of_another_op_ends_its_loop(session):
    x = fx.placeholder("float64", [2, 2])
    shifted = x * 2 + 1
    function = session.compile(fx.relu(shifted - fx.mean(shifted, 0)[None]), [x])
    assert re.findall("fused loop: (.*)", function.explain()) == ["Mul AddV2", "Sub Relu"]
    assert function([[0, 1], [2, 5]]).tolist() == [[0, 0], [2, 4]]


def test_generated_source_appears_in_tracebacks(session):
    x = fx.placeholder("object", name="x")
    with pytest.raises(fx.UnknownError, match="node 'same'") as caught:
        session.run(fx.equal(x, x, name="same"), {x: np.array([np.ones(2), None], object)})
    assert "same_1 = asarray(Equal(x_0, x_0))" in "".join(traceback.format_exception(caught.value))


def test_overflow_and_nan_make_no_numpy_warning_on_any_thread(session):
    x = fx.placeholder("complex64")  # It is not compiled, so NumPy meets the overflow.
    y, data = fx.exp(x) * 0, np.full(2**20, 100, np.complex64)
    with np.errstate(all="raise"):
        assert np.isnan(session.run(y, {x: data})).all()
        assert np.isnan(session.run(y, {x: data}, timeout=60)).all()
        assert np.geterr()["over"] == "raise"


def test_a_chain_of_100_000_nodes_builds_and_runs(session):
    y = x = fx.placeholder("int64", [])
    for _ in range(50_000):
        y = y * 1 + x
    assert session.run(y, {x: 7}) == 7 * 50_001


def test_a_long_chain_compiles_in_pieces_that_share_their_code(session, compilations):
    y = x = fx.placeholder("int64", [2])
    for step in range(3000):
        y = y + step
    assert session.compile(y, [x])([0, 1]).tolist() == [4_498_500, 4_498_501]
    assert len(compilations) <= 2


async def test_a_long_chain_of_async_nodes_does_not_recurse(session):
    @fx.op(inputs=["x: int32"], outputs=["y: int32"])
    async def relay(x):
        return x

    y = fx.constant(0)
    for _ in range(1500):
        y = relay(fx.async_identity(y)) + 1
    assert session.run(y) == await session.run_async(y) == 1500


def test_a_launch_does_not_wait_for_work_that_only_another_needs(session):
    key = fx.negative(fx.placeholder("float32", name="x"), name="key")
    first = fx.async_identity(fx.exp(key, name="heavy"), name="first")
    function = session.compile([first, fx.async_identity(key, name="second")], ["x"])
    assert "#0 region: 'key'" in units(function)
    assert "#3 launched kernel, after #0: 'second' (op TestAsyncIdentity)" in units(function)


def test_a_broadcast_of_the_highest_rank_is_fused(session, fallbacks):
    x = fx.placeholder("int32", [None] * 64)
    assert session.compile(x + [1, 2], [x])(np.ones([1] * 64, int)).ravel().tolist() == [2, 3]  # noqa: RUF005
    assert not fallbacks


def test_past_its_budget_a_plan_runs_new_loops_unfused(session, monkeypatch):
    monkeypatch.setattr("flowexec.compiler.fusion.fuser._COMPILING_BUDGET", 1)
    x = fx.placeholder("float32")
    function = session.compile([x + 1, x * 2, x + 3], [x])
    assert re.findall("fused loop: (.*)", function.explain()) == ["AddV2", "AddV2"]
    assert function(5) == [6, 10, 8]
