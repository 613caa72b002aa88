"""The table by layer."""

from xml.etree import ElementTree

import numpy as np

import flowexec as fx
from support.drawings import column, layers
from support.exported import residual_net, torch_encoder
from support.ops import define


def html_rows(graph):
    page = ElementTree.fromstring(graph.summary()._repr_html_())
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


def folds(summary):
    """Each element that folds, by the first word of its line."""
    page = ElementTree.fromstring(summary._repr_html_())
    return {x[0].text.split()[0]: x for x in page.iter("details")}


def test_text_has_a_row_for_each_layer_and_none_for_a_weight():
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["batch", 3], name="x")
        with g.control_dependencies([fx.no_op(name="gate")]):
            fx.matmul(x, fx.constant(np.ones((3, 2), "float32"), name="w"), name="y")
    assert str(g.summary()).splitlines() == [
        "layer  kind         output             parameters  holds",
        "x      Placeholder  float32[batch, 3]",
        "gate   NoOp",
        "y      MatMul       float32[batch, 2]           6  weights [3, 2]",
        "parameters: 6, in 24 bytes",
        "for bytes and operations, give sizes, as in summary(batch=1)",
    ]


def test_a_models_rows_add_up_to_its_totals():
    summary = fx.load_model(residual_net()).summary(image_0=2)
    stem, conv, head = 3 * 3 * 3 * 4 + 4, 3 * 3 * 4 * 4 + 4, 64 * 10
    assert {k: v for k, v in column(summary, "parameters").items() if k[0] != " "} == {
        "image": "",
        "stem": f"{stem}",
        "block1..block4 ×4": f"{8 * conv:,}",
        "head": f"{head}",
        "Identity": "",
    }
    assert column(summary, "parameters")["    block1_2_conv"] == f"{conv}"
    assert f"parameters: {stem + 8 * conv + head:,}, in " in str(summary)
    counts = [v for k, v in column(summary, "operations").items() if k[0] != " " and v]
    assert f"operations: {sum(int(x.replace(',', '')) for x in counts):,}\n" in str(summary)


def test_a_weight_that_layers_share_counts_once(graph):
    weights, x = fx.constant(np.ones((4, 4), "float32")), fx.placeholder("float32", ["n", 4])
    fx.matmul(fx.matmul(x, weights, name="a"), weights, name="b")
    assert [column(graph.summary(), "parameters")[name] for name in "ab"] == ["16", "16"]
    assert "parameters: 16, in 64 bytes" in str(graph.summary())


def test_many_weights_at_the_start_do_not_crowd_out_the_layers(graph):
    weights = [fx.constant(np.ones((2, 2), "float32")) for _ in range(700)]
    x = fx.placeholder("float32", ["n", 2], name="x")
    for each in weights:
        x = x @ each
    fx.softmax(x, name="scores")
    rows = column(graph.summary(), "parameters")
    assert [(name, count) for name, count in rows.items() if name[0] != " "] == [
        ("x", ""),
        ("MatMul..MatMul_699 ×700", "2,800"),
        ("scores", ""),
    ]


def test_text_marks_what_is_closed_and_expand_opens_it():
    model = torch_encoder()
    assert "    layer.1 +  " in str(model.summary())
    assert "open one with expand=['layer.0']" in str(model.summary())
    assert "layer.1 +" not in str(model.summary(expand="layer.1"))
    assert str(layers(30, 30).summary(expand="*")).count("float32[batch, 8]") > 900


def test_html_folds_and_has_the_closed_rows_and_the_weights_inside():
    found = folds(torch_encoder().summary())
    assert [found[name].get("open") for name in ("layer.0..layer.2", "layer.2")] == ["", None]
    inside = "".join(found["layer.2"].itertext())
    assert "weight: up2  float32[4, 6]" in inside
    assert "from -" in inside


def test_html_says_how_to_open_what_it_has_no_room_for():
    g = layers(40, 100)
    page = g.summary()._repr_html_()
    assert len(page) < 600_000
    name = page.rpartition("open it with expand=[&#x27;")[2].partition("&#x27;")[0]
    assert f"expand=[&#x27;{name}&#x27;]" not in g.summary(expand=name)._repr_html_()


def test_a_graph_with_no_groups_is_a_plain_table_with_every_output():
    with fx.Graph() as g:
        _, second = define(outputs=["a: bool[2]", "b: int8"])(name="pair")
        fx.negative(second, name="y")
    assert [[row[0], row[2]] for row in html_rows(g)] == [
        ["layer", "output"],
        ["pair", "bool[2], int8[...]"],
        ["y", "int8[...]"],
    ]


def test_markup_in_a_name_stays_text():
    name = '<img src="&">'
    with fx.Graph() as g:
        fx.identity(fx.register_op(name, outputs=["y: float[k]"])(), name="y")
    assert html_rows(g)[1][:3] == [name, name, f"float32[{name}.k]"]
    with g, fx.name_scope(name):
        fx.negative(g.tensor("y") * fx.constant([1.0], name=name))
    page = ElementTree.fromstring(g.summary()._repr_html_())
    assert {x.tag for x in page.iter()} == {"div", "details", "summary"}


def test_a_control_character_in_a_name_does_not_break_the_table():
    with fx.Graph() as g:
        fx.identity(define(outputs=["y: float[k]"])(name="a\nb\x1b"))
    assert [line.isprintable() for line in str(g.summary()).splitlines()] == [True] * 3


def test_an_empty_graph_shows_its_header():
    assert str(fx.Graph().summary(expand="*")) == "layer  kind  output  parameters  holds"
