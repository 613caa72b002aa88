import pytest

import flowexec as fx


def test_a_function_finds_its_own_nodes_without_knowing_their_path(graph, session):
    rows = fx.placeholder("int32", ["n"], name="row")

    def outer(row):
        twice = fx.add(row, row, name="twice")
        assert graph.node("twice") is graph.node("MapRows/body/twice") is twice.node
        assert graph.tensor("row") is rows  # Not the parameter, whose name nobody chose.
        return fx.cond(row > 1, lambda: graph.tensor("twice:0") + 1, lambda: row)

    assert session.run(fx.map_fn(outer, rows), {rows: [1, 2]}).tolist() == [1, 5]


def test_a_name_both_outside_and_inside_a_function_warns(graph):
    outside = fx.constant([1], name="k")

    def body(row):
        inside = fx.negative(row, name="k")
        assert inside.graph.tensor("k") is inside
        with pytest.warns(match="'k' means the node outside .* is 'each/body/k'"):
            assert graph.tensor("k") is outside
        return inside

    fx.map_fn(body, outside, name="each")


@pytest.mark.parametrize("name", ["each/body/If/then/minus", "minus", "minus:0"])
def test_a_name_inside_a_finished_subgraph_says_what_holds_it(graph, session, name):
    def body(row):
        return fx.cond(row > 0, lambda: fx.negative(row, name="minus"), lambda: row)

    fx.map_fn(body, [1, 2], name="each")
    why = r"'each/body/If/then/minus' is inside 'each' \(op MapRows\)"
    with pytest.raises(fx.NotFoundError, match=why):
        session.run(name)
    with pytest.raises(fx.NotFoundError, match=why):
        session.run("each", {name: 1})


def test_a_tensor_is_not_a_name(graph):
    with pytest.raises(fx.NotFoundError, match="is a string, not <Tensor"):
        graph.tensor(fx.constant(1))
