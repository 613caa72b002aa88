"""`fx.load_model` on GraphDefs and saved graphs, which have no signature."""

import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from flowexec.formats.graph_def.schema import message
from support.graph_defs import FLOAT, binary, const, node, placeholder, tensor, text_graph

SCALING = text_graph(
    const("two", 2.0),
    node("scale", "PlaceholderWithDefault", "two", dtype=FLOAT, shape="shape { }"),
    placeholder("x", FLOAT, -1, 2),
    placeholder("labels", FLOAT, -1, 2),
    node("y", "Mul", "x", "scale"),
    node("gradients/y", "Strange", "y", "labels"),
)


@pytest.mark.parametrize("content", [SCALING, binary(SCALING)])
def test_a_graph_def_has_its_likely_outputs_and_the_inputs_that_they_need(tmp_path, content):
    (tmp_path / "saved_model.pb").write_bytes(content)  # Frozen graphs often have this name.
    for source in content, tmp_path / "saved_model.pb":
        model = fx.load_model(source)
        assert (list(model.inputs), str(model.outputs["y"].shape)) == (["x", "scale"], "[x_0, 2]")
        assert [x.name for x in model.graph.nodes] == ["two", "scale", "x", "y"]
        assert model([[1, 2]])["y"].tolist() == [[2, 4]]
        assert model(x=[[1, 2]], scale=3)["y"].tolist() == [[3, 6]]


def test_outputs_and_shapes_can_be_chosen():
    model = fx.load_model(SCALING, outputs=["y:0"], shapes={"x": ["rows", "columns"]})
    assert str(model.outputs["y:0"].shape) == "[rows, columns]"
    for options, error, complaint in [
        ({"outputs": ["z"]}, fx.NotFoundError, "outputs: the graph has no node 'z'"),
        ({"outputs": ["gradients/y"]}, fx.UnimplementedError, r"Strange \('gradients/y'\)"),
        ({"shapes": {"z": []}}, fx.NotFoundError, "no input 'z'"),
        ({"signature": "serve"}, fx.NotFoundError, "only a SavedModel has signatures"),
    ]:
        with pytest.raises(error, match=complaint):
            fx.load_model(SCALING, **options)


def test_the_strings_of_a_graph_def_may_be_fed_as_text():
    graph = text_graph(placeholder("x", "type: DT_STRING", -1), node("y", "Unique", "x"))
    assert fx.load_model(graph)(["é", "é".encode()])["y"].tolist() == ["é".encode()]


def test_a_graph_def_with_variables_is_refused_with_advice():
    graph = text_graph(node("w", "VariableV2", dtype=FLOAT), node("y", "Neg", "w"))
    with pytest.raises(fx.UnimplementedError, match="load its SavedModel, or freeze it"):
        fx.load_model(graph)


def test_a_saved_graph_keeps_its_names_of_sizes_its_text_and_its_variables(tmp_path):
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["n", "n", None], name="x é")
        fx.identity(fx.placeholder("object", [], name="note"), name="echo")
        fx.Variable(np.float32(1)).assign_add(fx.sum(x), name="total")
    g.save(tmp_path / "g.pb")
    model = fx.load_model(tmp_path / "g.pb")
    assert str(model.inputs["x é"].shape) == "[n, n, x__2]"
    results = [model(np.ones((2, 2, 1)), "text") for _ in range(2)]
    assert [(x["echo"].item(), x["total"].item()) for x in results] == [("text", 5), ("text", 9)]


def test_large_constants_are_read_once_and_survive_in_a_stand_in(tmp_path):
    weights = np.arange(2**21, dtype="float32")
    graph_def = message("Graph")
    graph_def.ParseFromString(binary(text_graph(tensor("w", "FLOAT", "", len(weights)))))
    graph_def.node[0].attr["value"].tensor.tensor_content = weights.tobytes()
    (tmp_path / "frozen.pb").write_bytes(graph_def.SerializeToString())
    fx.load_model(tmp_path / "frozen.pb").graph.save(tmp_path / "saved.pb")
    for name in "frozen.pb", "saved.pb":
        tracemalloc.start()
        try:
            model = fx.load_model(tmp_path / name)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 1.2 * weights.nbytes
        assert np.array_equal(model()["w"], weights)
    graph_def.node[0].op = "Strange"
    fx.import_graph_def(graph_def.SerializeToString()).save(tmp_path / "strange.pb")
    assert weights.tobytes() in (tmp_path / "strange.pb").read_bytes()
