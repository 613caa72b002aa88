"""Models that use an op from a loaded library."""

import numpy as np
import pytest

import flowexec as fx
from support import saved_models
from support.graph_defs import FLOAT, function, node, placeholder, text_graph
from support.onnx_models import Fed, loaded, one_node, parsed
from support.plugins import constant_op

X = np.float32([[1, 2], [3, 4]])


def test_a_graph_def(helpers):
    text = text_graph(
        placeholder("x", FLOAT, 2),
        node("longer", "Longer", "x", by="i: 1", fills="b: true"),
        node("y", "Pack>Tail", "longer", T=FLOAT),
    )
    assert fx.load_model(text)([5, 6])["y"].tolist() == [6, 1]


def test_a_function_in_a_saved_model(helpers, tmp_path):
    meta = saved_models.meta_graph(
        placeholder("x", FLOAT, 2),
        saved_models.call("call", "f", "x"),
        function("f", ["a"], {"out": "long:y:0"}, node("long", "Longer", "a")),
        saved_models.signature({"x": "x:0"}, {"y": "call:0"}),
    )
    saved_models.write(tmp_path, saved_models.model_files(meta))
    assert fx.load_model(tmp_path)([5, 6])["y"].tolist() == [5, 6, 0, 0]


def test_a_saved_graph_with_an_op_in_a_namespace(helpers, graph, tmp_path):
    helpers.pack_tail(fx.placeholder("float32", [2, 2], name="x"))
    graph.save(tmp_path / "graph.pb")
    (y,) = fx.load_model(tmp_path / "graph.pb")(X).values()
    assert y.tolist() == [3, 4]


def test_an_onnx_node_takes_its_attributes_as_attrs(helpers):
    model = loaded(
        parsed("""m (float[2] x) => (float[3] y) {
            longer = local.Longer<by = 1, fills = 1, T = 11>(x)
            y = Neg(longer)
        }""")
    )
    assert model([5, 6])["y"].tolist() == [-5, -6, -1]
    assert model.outputs["y"].shape == (3,)
    assert [x.attrs["T"] for x in model.graph.nodes if x.op == "Longer"] == [np.float64]


def test_an_onnx_node_gives_text(helpers):
    model, feeds = one_node("local.Shout", Fed(np.array(["tea", "é"], object)))
    assert loaded(model)(**feeds)["y0"].tolist() == ["TEA!", "é!"]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "error", "why"),
    [
        ("Longer", [Fed(X[0])], {"bye": 1}, fx.UnimplementedError, "'bye' is no attr of op Longer"),
        ("Longer", [Fed(X[0])], {"fills": 2}, fx.InvalidArgumentError, "expected bool"),
        ("Longer", [None], {}, fx.InvalidArgumentError, "no optional inputs"),
        ("Longer", [Fed(X[0]), X], {}, fx.InvalidArgumentError, r"takes inputs \(x\), but got 2"),
        ("Square", [Fed(X)], {}, fx.UnimplementedError, "the op is not supported"),
    ],
)
def test_an_onnx_node_that_does_not_fit_is_refused(helpers, op, inputs, attrs, error, why):
    with pytest.raises(error, match=why):
        loaded(one_node(f"local.{op}", *inputs, **attrs)[0])


def test_a_model_follows_its_library_and_not_the_cache(tmp_path, op_name, cache_folder):
    (path := tmp_path / "m.onnx").write_bytes(one_node(f"local.{op_name}")[0].SerializeToString())
    with pytest.raises(fx.UnimplementedError, match=op_name):
        fx.load_model(path)
    for value in (1, 2):
        (source := tmp_path / "op.c").write_text(constant_op(op_name, value))
        fx.load_op_library(source)
        assert fx.load_model(path)() == {"y0": value}
