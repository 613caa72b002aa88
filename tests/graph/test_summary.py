from xml.etree import ElementTree

import flowexec as fx
from support.ops import define


def html_rows(graph):
    page = ElementTree.fromstring(f"<div>{graph.summary()._repr_html_()}</div>")
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


def test_text_lists_each_node_in_aligned_columns():
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["batch", None], name="x")
        with g.control_dependencies([fx.no_op(name="gate")]):
            fx.multiply(x, 2, name="y")
    assert str(g.summary()).splitlines() == [
        "node   op           dtype    shape       inputs",
        "x      Placeholder  float32  [batch, ?]",
        "gate   NoOp",
        "Const  Const        float32  []",
        "y      Mul          float32  [batch, ?]  x, Const, ^gate",
    ]


def test_html_has_a_row_for_each_output():
    with fx.Graph() as g:
        _, second = define(outputs=["a: bool[2]", "b: int8"])(name="pair")
        fx.negative(second, name="y")
    rows = [[node, *rest] for node, _op, *rest in html_rows(g)]
    assert rows == [
        ["node", "dtype", "shape", "inputs"],
        ["pair", "bool", "[2]", ""],
        ["pair:1", "int8", "[...]", ""],
        ["y", "int8", "[...]", "pair:1"],
    ]


def test_markup_in_a_name_stays_text_in_every_column():
    name = '<script>alert("&")</script>'
    with fx.Graph() as g:
        fx.identity(fx.register_op(name, outputs=["y: float[k]"])(), name="y")
    assert html_rows(g)[1:] == [
        [name, name, "float32", f"[{name}.k]", ""],
        ["y", "Identity", "float32", f"[{name}.k]", name],
    ]


def test_a_control_character_in_a_name_does_not_break_the_table():
    with fx.Graph() as g:
        fx.identity(define(outputs=["y: float[k]"])(name="a\nb\x1b"))
    assert [line.isprintable() for line in str(g.summary()).splitlines()] == [True] * 3


def test_a_large_graph_and_a_long_list_of_inputs_are_capped():
    with fx.Graph() as g:
        fx.stack([fx.constant(1, name="c")] * 100)
        for _ in range(505):
            fx.no_op()
    assert len(html_rows(g)) == 501
    assert html_rows(g)[2][-1] == "c, " * 8 + "and 92 more"
    assert str(g.summary()).splitlines()[501] == "... and 7 more nodes"
    assert "and 7 more nodes" in g.summary()._repr_html_()


def test_an_empty_graph_shows_its_header():
    assert str(fx.Graph().summary()) == "node  op  dtype  shape  inputs"
