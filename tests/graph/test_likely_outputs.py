"""The guess at a graph's outputs. `tests/cli/test_inspect.py` has what training leaves behind."""

import flowexec as fx
from flowexec.graph.endpoints import likely_outputs
from support.graph_defs import FLOAT, const, node, old_loop, placeholder, text_graph

X = placeholder("x", FLOAT, 2)


def guessed(graph):
    return [x.name for x in likely_outputs(graph)]


def imported(*nodes):
    return fx.import_graph_def(text_graph(X, *nodes))


def loop(*exits):
    """Return a loop that counts to 3, negates `x` and doubles it. `exits` name its results."""
    text = old_loop(
        "w",
        ["zero", "x", "x"],
        "w/less",
        ["w/step", "w/negated", "w/doubled"],
        node("w/less", "Less", "w/0", "w/const0"),
        const("w/one", 1, "^w/in0"),
        node("w/step", "AddV2", "w/in0", "w/one"),
        node("w/negated", "Neg", "w/in1"),
        node("w/doubled", "AddV2", "w/in2", "w/in2"),
        constants=["three"],
    )
    for index, name in enumerate(exits):
        text = text.replace(f"w/out{index}", name)
    return const("zero", 0) + const("three", 3) + text


LOWERED = text_graph(
    X,
    placeholder("unused_control_flow_input", "type: DT_VARIANT"),
    loop("w/exit/_7", "w/exit/_8", "w/exit/_9"),
    node("Identity", "Identity", "w/exit/_8"),
)


def test_a_frozen_loop_gives_only_what_its_function_returned():
    model = fx.load_model(LOWERED)
    assert list(model.inputs) == ["x"]
    assert {name: x.tolist() for name, x in model([1, 2]).items()} == {"Identity": [-1, -2]}


def test_unused_exits_are_outputs_only_if_the_loop_has_no_other_use():
    plain = loop("w/Exit", "w/Exit_1", "w/Exit_2")
    assert guessed(imported(plain, node("y", "Neg", "w/Exit_1"))) == ["y:0"]
    assert guessed(imported(plain)) == ["w/Exit:0", "w/Exit_1:0", "w/Exit_2:0"]
    # The counter is used, so the last exit may be one that freezing was asked to keep.
    assert set(
        guessed(imported(plain, node("y", "Fill", "s", "w/Exit"), node("s", "Shape", "w/Exit_1")))
    ) == {"y:0", "w/Exit_2:0"}


def test_a_conditional_gives_neither_its_test_nor_the_index_of_its_branch():
    graph = imported(
        placeholder("a", FLOAT),
        node("test", "Less", "a", "a"),
        node("c/pred_id", "Identity", "test"),
        node("c/Switch", "Switch", "x", "c/pred_id"),
        node("c/Neg", "Neg", "c/Switch:1"),
        node("c/Merge", "Merge", "c/Switch", "c/Neg"),
    )
    assert guessed(graph) == ["c/Merge:0"]


def test_a_function_may_return_a_constant_but_not_what_it_only_waits_for():
    graph = imported(
        const("three", 3),
        node("effect", "Neg", "x"),
        node("NoOp", "NoOp", "^effect"),
        node("y", "Neg", "x"),
        node("Identity", "Identity", "y", "^NoOp"),
        node("Identity_1", "Identity", "three", "^NoOp"),
    )
    assert set(guessed(graph)) == {"Identity:0", "Identity_1:0"}


def test_added_nodes_replace_only_the_outputs_that_they_read():
    for graph in fx.import_graph_def(LOWERED), fx.load_model(LOWERED).graph:
        with graph:
            fx.tanh(graph.tensor("x"), name="beside")
            assert guessed(graph) == ["Identity:0", "beside:0"]
            fx.tanh(graph.tensor("Identity"), name="after")
            assert guessed(graph) == ["beside:0", "after:0"]


def test_what_is_given_to_an_import_is_no_output(graph):
    x = fx.tanh(fx.placeholder("float32", [2]))
    fx.import_graph_def(LOWERED, input_map={"x": x}, prefix="m")
    assert guessed(graph) == ["m/Identity:0"]


def test_a_users_names_mean_nothing(graph, tmp_path):
    x = fx.placeholder("float32", [2], name="x")
    names = ["gradients/x", "save/y", "box/shape", "metric/update_op", "layer/_1", "Identity"]
    for name in names:
        fx.tanh(x, name=name)
    graph.save(tmp_path / "g.pb")
    assert list(fx.load_model(tmp_path / "g.pb").outputs) == names
