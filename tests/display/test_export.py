import networkx as nx

import flowexec as fx
from support.drawings import ranker


def test_networkx_gets_every_node_and_edge(tmp_path):
    exported = (g := ranker()).to_networkx()
    assert list(exported) == [node.name for node in g.nodes]
    assert exported.number_of_edges() == sum(len(x.inputs + x.control_inputs) for x in g.nodes)
    assert exported.nodes["rows"]["is_async"]
    assert exported.nodes["model/hidden"] == {
        "op": "Tanh",
        "device": "GPU",
        "is_async": False,
        "outputs": "float32[batch, 32]",
    }
    assert exported["context"]["features"][0] == {
        "control": False,
        "output": 0,
        "input": 1,
        "dtype": "float32",
        "shape": "[batch, ?]",
    }
    assert exported["gate"]["scores"][0] == {"control": True}
    nx.write_graphml(exported, tmp_path / "g.xml")
    read = nx.read_graphml(tmp_path / "g.xml").nodes(data=True)
    # Older versions of networkx read an empty string as no attribute.
    assert {name: {"outputs": "", **attrs} for name, attrs in read} == dict(exported.nodes)


def test_a_tensor_that_is_used_twice_is_two_edges(graph):
    x = fx.placeholder("float32", [], name="x")
    fx.multiply(x, x, name="y")
    assert graph.to_networkx().number_of_edges("x", "y") == 2


def test_dot_keeps_names_as_text(graph):
    x = fx.placeholder("int32", ["n"], name='a"] b\\N&amp;')
    with graph.control_dependencies([x]):
        fx.negative(x, name="y")
    assert graph.to_dot().splitlines() == [
        "digraph {",
        "  node [shape=box]",
        r'  n0 [label="a\"] b\\N&amp;amp;\nPlaceholder"]',
        r'  n1 [label="y\nNeg"]',
        '  n0 -> n1 [label="int32[n]"]',
        "  n0 -> n1 [style=dotted]",
        "}",
    ]
