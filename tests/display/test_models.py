"""A model is drawn as its author built it, whatever its exporter added."""

import numpy as np
import pytest

import flowexec as fx
from support.drawings import boxes, column, items, lookup
from support.exported import FrozenKeras, residual_net, torch_encoder
from support.graph_defs import FLOAT, node, placeholder, text_graph
from support.onnx_models import Fed, floats, loaded, one_node, parsed

ENCODER = [
    ["ids", "input"],
    ["embed", "Gather", "weights [50, 4]"],
    ["layer.0..layer.2 ×3", "2 MatMul, Relu", "weights [4, 6], [6, 4]"],
    ["hidden", "output"],
]


def texts(drawing):
    return [box.texts for box in items(drawing, "node")]


@pytest.mark.parametrize("load", [fx.load_model, fx.import_graph_def])
def test_a_frozen_model_shows_its_layers_and_counts_its_blocks(load):
    assert texts(load(residual_net())) == [
        ["image", "input"],
        ["stem", "Conv2D", "weights [3, 3, 3, 4], strides 2×2, padding same"],
        ["block1..block4 ×4", "2 Conv2D, 2 Relu", "weights 2 × [3, 3, 4, 4]"],
        ["head", "MatMul", "weights [64, 10]"],
        ["Identity", "output"],
    ]


def test_the_edges_have_the_exact_shapes():
    drawing = fx.load_model(residual_net(), shapes={"image": ["n", 8, 8, 3]})
    assert [edge.texts[0] for edge in items(drawing, "edge")] == [
        "float32[n, 8, 8, 3]",
        *["float32[n, 4, 4, 4]"] * 2,
        "float32[n, 10]",
    ]


def test_blocks_that_differ_are_not_counted_as_one():
    model = fx.load_model(residual_net(activations=["Relu", "Relu", "Tanh", "Relu"]))
    titles = list(boxes(model))
    assert "block1..block2 ×2" in titles
    assert [title for title in titles if "×" in title] == ["block1..block2 ×2"]


def test_two_branches_that_are_alike_stay_side_by_side():
    net = FrozenKeras(8, 8, 3)
    left, right = (net.conv(f"conv_{index}", net.input, 3, 4) for index in (1, 2))
    model = fx.load_model(net.file(net.op("add/add", "AddV2", left, right, T=FLOAT)))
    assert list(boxes(model)) == ["image", "conv_1", "conv_2", "add", "Identity"]


def test_opened_all_the_way_it_has_no_plumbing_and_no_arithmetic_on_shapes():
    drawing = fx.load_model(residual_net()).show(expand="*")
    ops = {line for box in items(drawing, "node") for line in box.hover if line.startswith("op ")}
    assert {op.split()[1].rstrip(",") for op in ops} == {
        *["Placeholder", "Conv2D", "BiasAdd", "Relu", "AddV2", "Reshape", "MatMul"]
    }


def test_ops_with_no_scopes_are_joined_into_layers():
    text = """g (float[n, 4] x) => (y) {
        [fc1] a = MatMul(x, w1) b = Add(a, b1) c = Relu(b) [fc2] d = MatMul(c, w2) y = Softmax(d)
    }"""
    model = loaded(parsed(text, w1=floats(4, 6), b1=floats(6), w2=floats(6, 2)))
    assert texts(model)[1:3] == [
        ["fc1", "MatMul + Relu", "weights [4, 6]"],
        ["fc2", "MatMul", "weights [6, 2]"],
    ]


def test_an_op_that_lost_its_scope_joins_the_block_around_it():
    assert texts(torch_encoder()) == ENCODER


def test_the_newer_exporters_modules_and_classes_are_read():
    drawn = texts(torch_encoder(with_modules=True))
    assert [box[0] for box in drawn] == [box[0] for box in ENCODER]
    assert [box[1] for box in drawn[1:3]] == ["Embedding: Gather", "Block: 2 MatMul, Relu"]


@pytest.mark.parametrize("with_modules", [False, True])
def test_its_structure_survives_the_cache_and_saving(with_modules, tmp_path, cache_folder):
    first = texts(model := torch_encoder(with_modules=with_modules))
    assert len(list(cache_folder.glob("entries/" + "?" * 64))) == 1
    assert texts(torch_encoder(with_modules=with_modules)) == first
    model.graph.save(tmp_path / "saved.pb")
    assert texts(fx.load_model(tmp_path / "saved.pb")) == first


def test_a_model_in_a_function_keeps_its_structure_beside_the_users_own_ops():
    model = torch_encoder(with_modules=True)

    @fx.function(inputs=["keys: int64[n]"])
    def serve(keys):
        return model(fx.cast(lookup(keys), "int64"))["hidden"].mean(axis=1)

    titles = ["keys", "lookup", "Cast", "embed", "layer.0..layer.2 ×3", "Mean", "result"]
    assert list(boxes(serve)) == titles
    assert [scope.texts[0] for scope in items(serve, "scope")] == ["model", "encoder"]


def test_a_node_of_an_onnx_file_is_one_box_with_the_files_op_and_weights():
    image, filters = Fed(floats(1, 3, 9, 9)), floats(8, 3, 5, 5)
    conv, _ = one_node("Conv", image, filters, floats(8), strides=[2, 2], pads=[1] * 4)
    assert texts(loaded(conv))[1] == [
        "node",
        "Conv",
        "weights [8, 3, 5, 5], strides 2×2, padding 1",
    ]
    rnn, _ = one_node("GRU", Fed(floats(5, 2, 4)), floats(1, 9, 4), floats(1, 9, 3), hidden_size=3)
    assert [box[1] for box in texts(loaded(rnn).show(expand="*"))] == ["input", "GRU", "output"]
    assert column(loaded(rnn).summary(), "parameters")["node"] == str(9 * 4 + 9 * 3)


def test_an_embedding_of_positions_is_a_layer_though_it_takes_only_a_size():
    text = """g (float[n, 4] x) => (y) {
        shape = Shape(x) rows = Gather(shape, zero) at = Range(zero, rows, one)
        ["/positions/Gather"] found = Gather(table, at) ["/Add"] y = Add(x, found)
    }"""
    model = loaded(parsed(text, table=floats(20, 4), zero=np.int64(0), one=np.int64(1)))
    assert list(boxes(model)) == ["x", "positions", "Add", "y"]


def test_many_inputs_that_differ_by_a_number_share_a_box():
    names = [f"past_{index}" for index in range(8)]
    inputs = ", ".join(f"float[n] {name}" for name in ["x", *names])
    model = loaded(parsed(f"g ({inputs}) => (y) {{ [total] y = Sum(x, {', '.join(names)}) }}"))
    assert list(boxes(model)) == ["x", "past_0..past_7 ×8", "total", "y"]


def test_what_the_outputs_do_not_need_is_left_out():
    clutter = placeholder("unused", FLOAT), node("log", "ScalarSummary", "unused", "Identity")
    g = fx.import_graph_def(residual_net(*clutter))
    assert texts(g) == texts(fx.import_graph_def(residual_net()))
    assert "cannot run" not in f"{g}{g.summary()}{g._repr_html_()}"
    assert "cannot run" in boxes(g.show(around="log", depth=1))["log"].texts


def test_a_model_that_cannot_run_says_why_at_the_top():
    nodes = placeholder("x", FLOAT, 2), node("a", "Mystery", "x"), node("y", "Neg", "a", T=FLOAT)
    g = fx.import_graph_def(text_graph(*nodes))
    for text in str(g), str(g.summary()):
        first, second, *_ = text.splitlines()
        assert first == "It cannot run as it is:"
        assert second.startswith("  Mystery ('a'): the op is not supported")
    for page in g._repr_html_(), g.summary()._repr_html_():
        assert page.index("It cannot run") < page.index("float32")


def test_nodes_that_the_user_adds_to_an_import_are_shown():
    with fx.import_graph_def(residual_net()) as g:
        fx.argmax(g.tensor("Identity"), axis=1, name="label")
    assert list(boxes(g)) == ["image", "stem", "block1..block4 ×4", "head", "label"]


def test_a_weight_that_two_branches_share_counts_once():
    text = """g (float[n, 4] x, bool flag) => (y) {
        y = If(flag) <then_branch = a () => (p) { p = MatMul(x, w) },
                      else_branch = b () => (q) { r = MatMul(x, w) q = Relu(r) }>
    }"""
    assert "parameters: 16, in 64 bytes" in str(loaded(parsed(text, w=floats(4, 4))).summary())


def test_the_nodes_of_a_models_own_function_keep_their_ops():
    text = """g (float[n, 4] x) => (y) { [block] y = local.Block(x, w) }
        <domain: "local", opset_import: ["": 18]>
        Block (a, b) => (c) { [product] p = MatMul(a, b) [act] c = Relu(p) }"""
    assert texts(loaded(parsed(text, w=floats(4, 4))))[1][1:] == ["MatMul + Relu", "weights [4, 4]"]


def test_a_loop_of_an_onnx_file_opens_by_its_title():
    text = """g (float[n, 4] x, int64 turns) => (y) {
        [loop] y = Loop(turns, , x) <body = b (int64 i, bool go, float[n, 4] h) => (on, next) {
            on = Identity(go) [product] next = MatMul(h, w)
        }>
    }"""
    model = loaded(parsed(text, w=floats(4, 4)))
    assert boxes(model)["loop"].texts[1].count("Loop") == 1
    assert "product" in boxes(model.show(expand="loop"))


def test_a_batched_model_has_the_figures_of_its_own_rows():
    model = torch_encoder()

    @fx.function(inputs=["ids: int64[batch, seq]"])
    def serve(ids):
        return fx.batched(lambda rows: model(rows)["hidden"], [ids], max_size=8)

    alone, batched = (str(x.summary(batch=2, seq=5)).splitlines() for x in (model, serve))
    (total,) = [line for line in alone if line.startswith("operations: ")]
    assert total in batched
