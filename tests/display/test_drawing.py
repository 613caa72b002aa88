import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import flowexec as fx
from support.drawings import SVG, boxes, items, lookup, ranker
from support.ops import define, refused, unique_op_name
from support.processes import run_python

ROOT = Path(__file__).parent.parent.parent
MARKUP = "</text><script>\"&'"


def test_a_tensor_shows_its_name_type_and_op(graph):
    y = fx.tanh(fx.placeholder("float32", ["batch", None]), name=MARKUP)
    shown = "".join(ElementTree.fromstring(y._repr_html_()).itertext())
    assert shown == f"Tensor {MARKUP}:0 float32[batch, ?] op Tanh"


def test_every_tensor_is_an_edge_labelled_with_its_type():
    g = ranker()
    labels = {edge.hover[0].split()[0]: edge.texts for edge in items(g, "edge")}
    tensors = [x for node in g.nodes for x in node.outputs if node.op != "Const"]
    assert labels.pop("a") == ["control"]
    assert labels == {x.name: [f"{x.dtype}{x.shape}"] for x in tensors}


def test_async_nodes_devices_and_unknown_shapes_are_marked():
    drawn = boxes(ranker())
    assert [name for name, box in drawn.items() if "async" in box.texts] == ["rows"]
    assert [name for name in drawn if "GPU" in drawn[name].texts] == ["MatMul", "AddV2", "hidden"]
    tinted = [x.texts for x in items(ranker(), "edge") if x.element.find(f"{SVG}rect") is not None]
    assert tinted == [["float32[batch, ?]"]] * 2


@pytest.mark.parametrize("style", ["sync", "coroutine", "callback"])
def test_a_kernel_class_is_marked_async_without_being_constructed(graph, style):
    async def coroutine(self, ctx): ...

    base, methods = {
        "sync": (fx.OpKernel, {"compute": print}),
        "coroutine": (fx.OpKernel, {"compute": coroutine}),
        "callback": (fx.AsyncOpKernel, {"compute_async": print}),
    }[style]
    build = fx.register_op(op := unique_op_name(), outputs=["y: float"])
    fx.register_kernel(op)(type("Kernel", (base,), {**methods, "__init__": pytest.fail}))
    build(name="y")
    assert ("async" in boxes(graph)["y"].texts) == (style != "sync")


def test_hover_tells_the_op_inputs_attrs_and_line():
    hover = boxes(ranker())["mean"].hover
    assert hover[:5] == [
        "mean",
        "op Mean, on CPU",
        "in: context  float32[batch, ?]",
        "in: Const  int32[1] = [1]",
        "out: mean  float32[batch, 1]",
    ]
    assert "keep_dims = True" in hover
    assert hover[-1].startswith("made by: rows, mean = lookup(")


def test_a_node_shows_its_attrs_and_a_constant_its_range_and_first_values(graph):
    filters = fx.constant(np.arange(-4, 32, dtype="float32").reshape(3, 3, 1, 4), name=MARKUP)
    x = fx.placeholder("float32", ["n", 8, 8, 1], name="x")
    node = fx.conv2d(x, filters, strides=2, padding="SAME", name="conv").node
    values = "from -4 to 31; starts -4, -3, -2, -1, 0, 1"

    def lines(value):
        return [x.strip() for x in ElementTree.fromstring(value._repr_html_()).itertext()]

    assert {"conv", "strides = [1, 2, 2, 1]", "padding = 'SAME'", values} <= {*lines(node)}
    assert {f"{MARKUP}:0", values} <= {*lines(filters)}
    assert f"  {values}" in boxes(graph)["conv"].hover
    assert boxes(graph)["conv"].texts[-1] == "strides 2×2, padding same"


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.zeros((0, 3)), "empty"),
        (np.float32([np.nan, *range(6)]), "from nan to nan; starts nan, 0, 1, 2, 3, 4"),
        (np.array(["a\n", "b"], object), "'a\\n', 'b'"),
        (np.ones(7, bool), "starts True, True, True, True, True, True"),
        (np.arange(8).astype(ml_dtypes.bfloat16), "from 0 to 7; starts 0, 1, 2, 3, 4, 5"),
    ],
)
def test_a_constant_of_any_kind_shows_its_values(graph, value, shown):
    assert ElementTree.fromstring(fx.constant(value)._repr_html_())[-1].text == shown


def test_sizes_put_numbers_on_the_edges(graph):
    fx.tanh(fx.placeholder("float32", ["batch", "depth"])[:, 1:])
    drawing = graph.show(batch=3, depth_=5)
    assert [edge.texts for edge in items(drawing, "edge")] == [
        ["float32[3, 5]"],
        ["float32[3, 4]"],
        ["float32[3, 4]"],
    ]
    with refused("no dimension named 'bacth'; did you mean 'batch'?", fx.NotFoundError):
        graph.show(bacth=3)


def test_arithmetic_on_shapes_is_folded_unless_it_is_a_result(graph):
    x = fx.placeholder("float32", [None, 2, 4], name="x")
    rows = fx.shape(x)[0]
    fx.reshape(x, [rows, -1], name="flat")
    assert list(boxes(graph)) == ["x", "flat"]
    fx.multiply(rows, 2, name="twice")
    assert {"Shape", "twice"} < boxes(graph).keys()


def test_a_function_shows_its_signature_its_ends_and_only_what_it_needs():
    inner = fx.function(inputs=["x: float32[n, 2]"])(lambda x: fx.tanh(x, name="inside"))

    @fx.function(inputs=["a: float32[...]", "unused: int32[]"])
    def outer(a, unused):
        fx.exp(a, name="spare")
        return {"best": inner(a)}

    assert repr(outer.show()).splitlines()[0] == repr(outer)[len("<CompiledFunction ") : -1]
    assert [box.texts for box in items(outer, "node")] == [
        ["a", "input"],
        ["unused", "input"],
        ["lambda/inside", "Tanh"],
        ["best", "output"],
    ]


def test_a_fed_inner_tensor_is_an_input_of_its_function(graph, session):
    hidden = fx.exp(fx.placeholder("float32", [2], name="x"), name="hidden")
    function = session.compile(fx.tanh(hidden, name="y"), [hidden])
    assert list(boxes(function)) == ["hidden", "y", "result"]


def test_constants_fold_into_their_consumers(graph):
    weights = fx.identity(fx.constant(np.ones((3, 2), "float32"), name="weights"))
    product = fx.placeholder("float32", ["n", 3], name="x") @ weights
    with graph.control_dependencies([weights]):
        fx.multiply(product, 0.5, name="half")
    fx.constant(1, name="unused")
    assert [box.texts for box in items(graph, "node")] == [
        ["x", "Placeholder"],
        ["MatMul", "weights: float32[3, 2]"],
        ["half", "Mul", "y: 0.5"],
        ["unused", "Const"],
    ]
    assert ["control"] not in [edge.texts for edge in items(graph, "edge")]


def test_control_flow_is_one_box_until_it_is_expanded(graph):
    keys = fx.placeholder("int64", ["batch", 3], name="keys")
    rows = fx.map_fn(lookup, keys, name="rows")
    assert boxes(graph)["rows"].texts == ["rows", "MapRows: lookup", "1 async"]
    opened = graph.show(expand=[rows])
    assert list(boxes(opened)) == ["keys", "row", "lookup", "rows"]
    assert [scope.texts for scope in items(opened, "scope")] == [["rows"], ["body"]]


def test_names_stay_text(graph):
    with fx.name_scope(MARKUP.replace("/", "")):
        x = define(outputs=["y: float[k]"], attrs=["note: string"])(note=MARKUP, name="a\x00\x1b")
        fx.tanh(x, name="<b>")
    tags = {x.tag.removeprefix(SVG) for x in ElementTree.fromstring(graph._repr_html_()).iter()}
    assert tags == {"div", "svg", "desc", "img", "g", "title", "rect", "text", "path"}
    assert list(boxes(graph)) == ["a\\x00\\x1b", "<b>"]
    assert f"note = {MARKUP!r}" in boxes(graph)["a\\x00\\x1b"].hover


def test_a_drawing_shares_nothing_with_its_page_and_fetches_nothing():
    page = ranker()._repr_html_()
    assert re.findall(r" id=|<style|<script|href|url\(", page) == []


def test_the_bytes_are_the_same_in_every_process(monkeypatch):
    program = """
        from support.drawings import ranker, tangle
        for g in ranker(), tangle(40, ["", "a/", "b/"]), tangle(300, ["a/", "a/b/", "c/"]):
            print(g._repr_html_())
    """
    pages = set()
    for seed in "1", "2":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        pages.add(run_python(program, cwd=ROOT / "tests"))
    assert [page.count("<svg") for page in pages] == [3]


def test_outside_a_notebook_it_is_text(graph):
    fx.softmax(lookup(fx.placeholder("int64", ["n"], name="ids")), name="y")
    assert repr(graph.show()).splitlines() == [
        "ids     Placeholder  int64[n] -> lookup",
        "lookup  async        float32[n, 64] -> y",
        "y       Softmax      float32[n, 64]",
    ]
    assert str(graph) == repr(graph.show())


def test_an_empty_graph_says_so():
    assert "An empty graph." in fx.Graph()._repr_html_()


def test_a_drawing_saves_as_svg(tmp_path):
    ranker().show().save(tmp_path / "g.svg")
    root = ElementTree.parse(tmp_path / "g.svg").getroot()
    assert root.tag == f"{SVG}svg"
    assert "scores" in [x.text for x in root.iter(f"{SVG}text")]
    with refused("cannot write", fx.NotFoundError):
        ranker().show().save(tmp_path / "missing" / "g.svg")


def test_the_readmes_drawing_is_current(tmp_path):
    script = ROOT / "scripts" / "readme_drawing.py"
    subprocess.run([sys.executable, script, tmp_path / "g.svg"], check=True)
    fresh, saved = tmp_path / "g.svg", ROOT / "docs" / "drawing.svg"
    assert fresh.read_text("utf-8") == saved.read_text("utf-8"), "run `make docs`"


def test_a_drawing_is_not_saved_under_another_formats_name(graph, tmp_path):
    with pytest.raises(fx.InvalidArgumentError, match="a drawing is SVG"):
        graph.show().save(tmp_path / "graph.png")
    assert not list(tmp_path.iterdir())
