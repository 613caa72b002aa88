import pytest

import flowexec as fx
from support.graph_defs import FLOAT, RUNNING_SUMS, node, placeholder, text_graph

MODEL = text_graph(
    placeholder("x", FLOAT, -1),
    placeholder("labels", FLOAT, -1),
    node("y", "Neg", "x"),
    node("loss", "Sub", "y", "labels"),
)


def imported(output):
    return lambda x: fx.import_graph_def(MODEL, input_map={"x": x}).tensor(output)


def test_each_branch_finds_its_own_import(graph, session):
    x = fx.placeholder("float32", ["n", 2])
    flip = fx.placeholder("bool", [])

    def sums(is_flipped):
        fx.import_graph_def(RUNNING_SUMS, input_map={"x": x, "flip": is_flipped}, prefix="model")
        return graph.tensor("model/y:0")

    y = fx.cond(flip, lambda: sums(True), lambda: sums(False))
    assert session.run(y, {x: [[1, 2], [3, 4]], flip: False}).tolist() == [[1, 2], [4, 6]]
    assert session.run(y, {x: [[1, 2], [3, 4]], flip: True}).tolist() == [[-1, -2], [-4, -6]]


def test_a_placeholder_that_is_not_mapped_fails_only_the_runs_that_need_it(graph, tmp_path):
    x = fx.placeholder("float32", ["n"], name="x")
    fx.batched(imported("y"), x, max_wait=0, name="y")
    fx.batched(imported("loss"), x, max_wait=0, name="loss")
    graph.save(tmp_path / "both.pb")
    for each in (graph, fx.load(tmp_path / "both.pb")):
        with fx.Session(each) as session:
            assert session.run("y", {"x": [1, 2]}).tolist() == [-1, -2]
            with pytest.raises(fx.UnimplementedError, match=r"'loss/body/labels'.* input_map"):
                session.run("loss", {"x": [1, 2]})
