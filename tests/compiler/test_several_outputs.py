"""The compiler, on built-in ops with several outputs or with sizes that depend on data."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.compiler.cost import WORTH_A_THREAD, CostOfInputs
from flowexec.compiler.passes.pruning import prune
from support.ops import assert_same


def calls(f, op):
    return str(f.explain()).count(f"{op}(")


def test_all_outputs_fold_even_if_their_size_depends_on_data(session):
    values, inverse = fx.unique([7, 5, 7], return_inverse=True)
    f = session.compile([values * 2, inverse, *fx.unstack([1, 2])], inputs=[])
    assert [x.tolist() for x in f()] == [[14, 10], [0, 1, 0], 1, 2]
    assert calls(f, "Unique") == calls(f, "Unpack") == 0


def test_a_default_that_is_not_fed_folds(session):
    f = session.compile(fx.tile(fx.placeholder_with_default([1], [None]), 2), inputs=[])
    assert (f().tolist(), calls(f, "Tile")) == ([1, 1], 0)


def test_a_large_fill_is_not_kept_by_the_plan(session):
    f = session.compile(fx.broadcast_to(1.0, [2**21]), inputs=[])
    assert calls(f, "BroadcastTo") == 1


def test_equal_nodes_merge_and_their_results_stay_apart(session):
    x = fx.placeholder("int32", [3])
    first, second = (fx.top_k(x, 2) for _ in range(2))
    f = session.compile([*first, *second, fx.unstack(second[1])[0]], inputs=[x])
    results = f([4, 6, 5])
    assert calls(f, "TopKV2") == 1
    results[0][:] = results[1][:] = 0
    assert [x.tolist() for x in results[2:]] == [[6, 5], [1, 2], 1]


def test_each_view_is_guarded_by_what_it_views(graph, session):
    x, table = fx.placeholder("int32", [2]), fx.constant([1, 2])
    axis = fx.placeholder("int32", [])
    of_feed, of_table = graph.create_node("IdentityN", [x, table]).outputs
    _, half = graph.create_node("Split", [axis, table], {"num_split": 2}).outputs
    fed = np.int32([3, 4])
    results = session.run([of_feed, fx.split(x, 2)[1], of_table, half], {x: fed, axis: 0})
    assert [result.flags.writeable for result in results] == [True, True, False, False]
    assert [np.shares_memory(result, fed) for result in results] == [True, True, False, False]


def test_one_output_may_be_fed_while_another_is_computed(session):
    first, second = fx.unstack(fx.constant([1.0, 2.0]))
    assert session.run(first + second, {first: 10.0}) == 12


async def test_outputs_reach_different_regions(session):
    x = fx.placeholder("int32", [3])
    a, _, c = fx.unstack(x)
    assert_same(await session.run_async(fx.async_identity(a) - c, {x: [9, 0, 2]}), np.int32(7))


def test_a_node_with_an_empty_list_of_outputs_runs(graph, session):
    assert session.run(graph.create_node("Unpack", [np.ones((0, 2))], {"num": 0})) is None


def test_a_users_op_may_share_a_size_that_depends_on_data(session):
    @fx.op(inputs=["ids: int32[n]"], outputs=["rows: int32[n]"])
    def lookup(ids):
        return ids * 10

    x = fx.placeholder("int32", ["batch"])
    distinct, inverse = fx.unique(x, return_inverse=True)
    rows = lookup(distinct)[inverse]
    assert str(rows.shape) == "[batch]"
    for ids in ([3, 1, 3], [2, 2, 2], []):
        assert session.run(rows, {x: ids}).tolist() == [10 * i for i in ids]


def is_costly(build, *shape):
    with fx.Graph():
        x = fx.placeholder("float32", [None] * len(shape))
        program = prune([build(x)], [], [x])
    cost = CostOfInputs(program.feeds, program.instructions, WORTH_A_THREAD, assumes_the_worst=True)
    return cost.is_reached([np.broadcast_to(np.float32(0), shape)])


@pytest.mark.parametrize(
    ("build", "cheap", "costly"),
    [
        (lambda x: x[x[:, 0] > 0] * 2, (2000, 8), (200_000, 8)),
        (lambda x: fx.unique(x), (1000,), (100_000,)),
        (lambda x: fx.unique(x)[:, None] * x, (100,), (2000,)),
        (lambda x: fx.top_k(x, 5)[0] * 2, (64, 200), (64, 20_000)),
        (lambda x: fx.zeros(fx.shape(x) * 100), (10,), (100_000,)),
        (lambda x: x[[0, 1]], (10**7, 8), (2, 10**6)),
        (lambda x: fx.split(x, 2)[1] + 1, (10**6,), (10**7,)),
        (lambda x: fx.unique(x[: fx.argmax(x)])[:, None] * x, (100,), (2000,)),
        (lambda x: fx.check_numerics(x), (1000,), (10**7,)),
    ],
)
def test_the_cost_of_a_region_follows_the_work(build, cheap, costly):
    assert not is_costly(build, *cheap)
    assert is_costly(build, *costly)
