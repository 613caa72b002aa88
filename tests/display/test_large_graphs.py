"""What is drawn closed, and how to see into it."""

import ast
import re

import pytest

import flowexec as fx
from support.drawings import boxes, items, layers, tangle
from support.ops import refused


def fan(size):
    with fx.Graph() as g:
        x = fx.placeholder("float32", [2], name="x")
        fx.stack([fx.tanh(x) for _ in range(size)])
    return g


def nodes_shown(drawing):
    counts = [re.match(r"([\d,]+) nodes", "".join(x.texts[1:2])) for x in items(drawing, "node")]
    return sum(int(count[1].replace(",", "")) if count else 1 for count in counts)


def test_a_small_graph_shows_its_scopes_open():
    assert [scope.texts for scope in items(layers(2, 3), "scope")] == [["layer0"], ["layer1"]]


def test_a_large_graph_collapses_by_scope():
    drawn = boxes(layers(3, 20))
    assert list(drawn) == ["x", "layer0/", "layer1/", "layer2/"]
    assert drawn["layer1/"].texts[1] == "20 nodes, all Tanh"


@pytest.mark.parametrize("expand", [["layer1"], "layer1", ("layer1/",), {"layer1/Tanh_3"}])
def test_expand_opens_a_scope(expand):
    inner = ["Tanh", *(f"Tanh_{index}" for index in range(1, 20))]
    assert list(boxes(layers(3, 20).show(expand=expand))) == ["x", "layer0/", *inner, "layer2/"]


def test_layers_with_one_stem_share_a_box_unless_that_would_make_a_cycle(graph):
    x = fx.placeholder("float32", [2], name="x")
    blocks = [f"block_{index}_{part}" for index in range(20) for part in ("in", "mid", "out")]
    for name in ["conv1_pad", "norm", "conv1_relu", *blocks, *(f"tail_1_{i}" for i in range(60))]:
        x = fx.tanh(x, name=name)
    stems = [f"block_{index}_*" for index in range(20)]
    assert list(boxes(graph)) == ["x", "conv1_pad", "norm", "conv1_relu", *stems, "tail_1_*"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: layers(100, 100),
        lambda: layers(1, 10_000),
        lambda: layers(5000, 2),
        lambda: fan(10_000),
        lambda: tangle(10_000, [f"s{index}/" for index in range(40)]),
    ],
    ids=["scopes", "chain", "tiny scopes", "fan", "tangle"],
)
def test_ten_thousand_nodes_are_all_counted_in_a_few_boxes(build):
    drawing = (g := build()).show()
    assert len(drawing._repr_html_().encode()) < 1_000_000
    assert 3 <= len(items(drawing, "node")) <= 120
    assert nodes_shown(drawing) == len(g.nodes)


@pytest.mark.parametrize(
    "build",
    [lambda: layers(1, 3000), lambda: fan(3000), lambda: tangle(1500, [""])],
    ids=["chain", "fan", "tangle"],
)
def test_following_the_hints_leads_to_single_nodes(build):
    new = items(g := build(), "node")
    seen = {box.hover[0] for box in new}
    for _ in range(6):
        if not (hints := [x.hover[-1] for x in new if x.hover[-1].startswith("open it with")]):
            break
        drawing = g.show(expand=ast.literal_eval(hints[0].partition("=")[2]))
        assert nodes_shown(drawing) == len(g.nodes)
        new = [box for box in items(drawing, "node") if box.hover[0] not in seen]
        seen.update(box.hover[0] for box in new)
    assert new
    assert not hints


def test_a_drawing_says_when_it_has_no_room_to_open_more():
    drawing = layers(30, 20).show(expand=[f"layer{index}" for index in range(30)])
    closed = [box for box in items(drawing, "node") if box.texts[0].endswith("/")]
    assert 380 < len(items(drawing, "node")) <= 400
    assert f"{len(closed)} groups stayed closed" in repr(drawing)


@pytest.mark.parametrize("centre", ["layer1/Tanh", "layer1/Tanh:0", "tensor", "node"])
def test_around_keeps_what_is_within_depth(centre):
    g = layers(50, 4)
    centre = {"tensor": g.tensor("layer1/Tanh"), "node": g.node("layer1/Tanh")}.get(centre, centre)
    drawn = items(g.show(around=centre, depth=2), "node")
    assert [box.hover[0] for box in drawn] == [
        *["layer0/Tanh_2", "layer0/Tanh_3"],
        *["layer1/Tanh", "layer1/Tanh_1", "layer1/Tanh_2"],
    ]
    assert drawn[0].texts[-1] == "+ 1 input not shown"
    assert drawn[-1].texts[-1] == "+ 1 consumer not shown"


def test_around_reaches_a_constant_and_a_node_in_a_subgraph(graph):
    limit = fx.constant(5, name="limit")
    fx.while_loop(lambda n: n < limit, lambda n: (fx.add(n, 1, name="next"),), (0,))
    assert list(boxes(graph.show(around=limit, depth=0))) == ["limit"]
    assert list(boxes(graph.show(around="While/body/next", depth=1))) == ["input", "next"]


def test_bad_arguments_are_named():
    g = layers(2, 2)
    with refused("no scope or node 'leyer1' to expand; did you mean 'layer1'", fx.NotFoundError):
        g.show(expand=["leyer1"])
    with refused("no tensor or node 'y'", fx.NotFoundError):
        g.show(around="y")
    with refused("belongs to another graph"):
        g.show(around=layers(1, 1).tensor("x"))
    with refused("around must be a tensor, a node or a name, not 3"):
        g.show(around=3)
    with refused("depth must be an int, 0 or more, not -1"):
        g.show(around="x", depth=-1)
    with refused("expand must list names of scopes or nodes, not [1]"):
        g.show(expand=[1])
