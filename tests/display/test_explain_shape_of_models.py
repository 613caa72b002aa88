"""`fx.explain_shape` on nodes that came from a file. Each test follows the advice that it gets."""

import ast
import re

import pytest

import flowexec as fx
from support.graph_defs import FLOAT, INT, const, node, old_loop, placeholder, tensor, text_graph

TWO_INPUTS = text_graph(
    placeholder("a", FLOAT, -1, 2), placeholder("b", FLOAT, -1, 2), node("y", "AddV2", "a", "b")
)
COUNTED = text_graph(
    placeholder("n", INT),
    const("zero", 0),
    const("one", 1),
    node("range", "Range", "zero", "n", "one"),
    node("negated", "Neg", "range"),
    node("y", "AddV2", "range", "negated"),
)
# Like a recurrent layer, it stacks a value from each iteration.
STACKED = text_graph(
    placeholder("x", FLOAT, -1, 2),
    const("zero", 0),
    const("three", 3),
    tensor("item", "INT32", "int_val: [-1, 2]", 2),
    node("list", "TensorListReserve", "item", "three", element_dtype=FLOAT),
    old_loop(
        "w",
        ["zero", "list"],
        "w/less",
        ["w/step", "w/set"],
        node("w/less", "Less", "w/0", "w/const0"),
        const("w/one", 1, "^w/in0"),
        node("w/step", "AddV2", "w/in0", "w/one"),
        node("w/set", "TensorListSetItem", "w/in1", "w/in0", "w/const1"),
        constants=["three", "x"],
    ),
    node("y", "TensorListStack", "w/out1", "item", element_dtype=FLOAT),
)


def advised(pattern, tensor):
    text = fx.explain_shape(tensor)
    assert "created at" not in text
    assert "lost again" not in text
    return re.search(pattern, text)[1]


def test_a_loaded_model_is_given_shapes():
    unnamed = fx.load_model(STACKED, shapes={"x": [None, 2]}, outputs=["y"])
    shapes = ast.literal_eval(advised("fx.load_model shapes=(.*)", unnamed.outputs["y"]))
    again = fx.load_model(STACKED, shapes=shapes, outputs=["y"])
    assert str(again.outputs["y"].shape) == "[3, size, 2]"


def test_inputs_that_must_match_are_given_one_name():
    y = fx.load_model(TWO_INPUTS).outputs["y"]
    shapes = ast.literal_eval(advised("if the sizes are equal, .* shapes=(.*)", y))
    assert str(fx.load_model(TWO_INPUTS, shapes=shapes).outputs["y"].shape) == "[a_0, 2]"


def test_a_size_that_only_a_number_settles_asks_for_one():
    model = text_graph(
        placeholder("x", FLOAT, -1, -1),
        node("t", "Transpose", "x", "order"),
        tensor("order", "INT32", "int_val: [1, 0]", 2),
        node("y", "AddV2", "x", "t"),
    )
    shapes = advised("shapes=(.*)", fx.load_model(model).outputs["y"])
    again = fx.load_model(model, shapes=ast.literal_eval(shapes.replace("<a number>", "5")))
    assert again.outputs["y"].shape[0] == 5


def test_every_input_of_no_rank_is_named():
    inputs = [node(name, "Placeholder", dtype=FLOAT) for name in "ab"]
    y = fx.load_model(text_graph(*inputs, node("y", "Mul", "a", "b"))).outputs["y"]
    assert re.findall(r"'(\w)': \[<", advised("shapes=(.*)", y)) == ["a", "b"]


def test_an_import_is_given_an_input_map_and_its_list_is_not_blamed():
    y = fx.import_graph_def(STACKED).tensor("y")
    assert advised("lost at (.*):", y) == "'x' (op Placeholder)"
    with fx.Graph() as g:
        fx.import_graph_def(STACKED, input_map=eval(advised("input_map=(.*)", y)))
    assert str(g.tensor("y").shape) == "[3, size, 2]"


def test_the_caller_of_a_model_declares_its_own_inputs():
    model = fx.load_model(TWO_INPUTS)

    def call(p, q):
        with fx.Graph():
            inputs = fx.placeholder("float32", p, name="p"), fx.placeholder("float32", q, name="q")
            return model(*inputs)["y"]

    for p, q in ([None, 2], [None, 2]), (["n", 2], ["m", 2]):
        shapes = re.findall(r"with the shape (\[.*?\])", fx.explain_shape(call(p, q)))
        assert call(*map(ast.literal_eval, shapes)).shape[0] is not None


def test_a_size_that_the_data_decides_is_pinned_on_the_result():
    model = fx.load_model(COUNTED)
    advice = r"no shape of an input settles it; .*ensure_shape\(t, (.*)"
    assert advised(advice, model.outputs["y"]) == "['size']) in place of t, the model's result 'y'"
    assert "results that have this size" in fx.explain_shape(model.graph.tensor("negated"))
    with fx.Graph() as g:
        y = model(fx.placeholder("int32", []))["y"]
        assert g.tensor(advised("the tensor '(.*)'", -y)) is y


@pytest.mark.parametrize("shape", [[None], None])
def test_a_saved_graph_that_is_loaded_is_a_file_too(graph, tmp_path, shape):
    fx.tanh(fx.placeholder("float32", shape, name="x"), name="y")
    graph.save(tmp_path / "g.pb")
    y = fx.load_model(tmp_path / "g.pb", shapes={"x": shape}).outputs["y"]
    assert advised("fx.load_model shapes=(.*)", y).startswith("{'x': [")
