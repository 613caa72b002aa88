"""A GraphDef keeps attrs in a protobuf map, whose order varies between runs. Hover text may not."""

import flowexec as fx
from support.drawings import items
from support.graph_defs import FLOAT, node, placeholder, text_graph

CONV = node(
    "conv",
    "Conv2D",
    "x",
    "filters",
    use_cudnn_on_gpu="b: true",
    strides="list { i: [1, 2, 2, 1] }",
    padding='s: "SAME"',
    explicit_paddings="list {}",
    dilations="list { i: [1, 1, 1, 1] }",
    data_format='s: "NHWC"',
    T=FLOAT,
)
GRAPH = text_graph(
    placeholder("x", FLOAT, 1, 4, 4, 1), placeholder("filters", FLOAT, 1, 1, 1, 1), CONV
)
LINES = [
    "data_format = 'NHWC'",
    "dilations = [1, 1, 1, 1]",
    "explicit_paddings = []",
    "padding = 'SAME'",
    "strides = [1, 2, 2, 1]",
    "use_cudnn_on_gpu = True",
]


def attr_lines(graph):
    (conv,) = [box for box in items(graph, "node") if box.hover[0] == "conv"]
    return [line for line in conv.hover if " = " in line]


def test_a_tensorflow_nodes_attrs_are_listed_by_name():
    assert attr_lines(fx.import_graph_def(GRAPH)) == LINES


def test_so_are_those_of_a_saved_graphs_node(tmp_path):
    with fx.Graph() as graph:
        x, filters = (fx.placeholder("float32", [1, n, n, 1]) for n in (4, 1))
        fx.conv2d(x, filters, strides=2, padding="SAME", name="conv")
    graph.save(tmp_path / "conv.pb")
    assert attr_lines(fx.load(tmp_path / "conv.pb")) == LINES
