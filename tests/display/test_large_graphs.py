"""What is drawn closed, and how to see into it."""

import re

import networkx as nx
import numpy as np
import pytest

import flowexec as fx
from support.drawings import boxes, items, layers, tangle
from support.random_control import RandomControl


def fan(size):
    with fx.Graph() as g:
        x = fx.placeholder("float32", [2], name="x")
        fx.stack([fx.tanh(x) for _ in range(size)])
    return g


def closed(box):
    """How many nodes a stacked box holds, or None."""
    count = re.match(r"([\d,]+) ops?: ", box.hover[1])
    return count and int(count[1].replace(",", ""))


def nodes_shown(drawing):
    return sum(closed(box) or 1 for box in items(drawing, "node"))


def has_a_cycle(drawing):
    edges = [(x.source, end) for x, _ in drawing._diagram.edges for end in x.targets]
    return not nx.is_directed_acyclic_graph(nx.DiGraph(edges))


def test_a_small_graph_shows_its_scopes_open():
    assert [scope.texts for scope in items(layers(2, 3), "scope")] == [["layer0"], ["layer1"]]


def test_a_large_graph_counts_its_repeated_scopes():
    assert [box.texts for box in items(layers(3, 20), "node")] == [
        ["x", "Placeholder"],
        ["layer0..layer2 ×3", "20 × (Tanh)"],
    ]


@pytest.mark.parametrize("expand", [["layer1"], "layer1", ("layer1/",)])
def test_expand_opens_a_scope(expand):
    drawn = boxes(layers(20, 3).show(expand=expand))
    assert list(drawn)[:6] == ["x", "layer0", "Tanh", "Tanh_1", "Tanh_2", "layer2"]


def test_expand_opens_the_way_to_a_node():
    inner = ["Tanh", *(f"Tanh_{index}" for index in range(1, 20))]
    drawn = boxes(layers(3, 20).show(expand={"layer1/Tanh_3"}))
    assert list(drawn) == ["x", "layer0", *inner, "layer2"]


def test_layers_with_one_stem_share_a_box_unless_that_would_make_a_cycle(graph):
    x = fx.placeholder("float32", [2], name="x")
    blocks = [f"block_{index}_{part}" for index in range(20) for part in ("in", "mid", "out")]
    for name in ["conv1_pad", "norm", "conv1_relu", *blocks]:
        x = fx.tanh(x, name=name)
    assert list(boxes(graph)) == ["x", "conv1_pad", "norm", "conv1_relu", "block_0..block_19 ×20"]


def test_a_scope_that_the_flow_leaves_and_comes_back_to_is_cut_in_two(graph):
    x = fx.placeholder("float32", [2], name="x")
    for name in "a/one", "a/two", "b/one", "b/two", "a/three", "a/four":
        x = fx.tanh(x, name=name)
    assert [scope.texts[0] for scope in items(graph, "scope")] == ["a", "b", "a (2)"]


@pytest.mark.parametrize("seed", range(12))
def test_no_choice_of_open_groups_makes_a_cycle_or_loses_a_node(seed):
    rng = np.random.default_rng(seed)
    g = tangle([30, 80, 200][seed % 3], ["", "a/", "a/b/", "c/", "d1_x/", "d1_y/"], seed)
    expand = []
    for _ in range(4):
        drawing = g.show(expand=expand)
        assert not has_a_cycle(drawing)
        assert nodes_shown(drawing) == len(g.nodes)
        expand += [x.hover[0] for x in items(drawing, "node") if closed(x) and rng.random() < 0.4]


@pytest.mark.parametrize("seed", range(12))
def test_loops_and_branches_make_no_cycle_open_or_closed(seed):
    case = RandomControl(np.random.default_rng(seed))
    with fx.Session(case.graph) as session:
        for shown in case.graph, session.compile(case.fetches, case.inputs):
            assert not has_a_cycle(shown.show())
            assert not has_a_cycle(shown.show(expand="*"))


def test_nodes_of_one_op_are_no_repeat_unless_they_are_wired_alike():
    titles = boxes(tangle(200, [""]))
    assert len(titles) > 8
    assert [title for title in titles if "×" in title] == []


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
def test_ten_thousand_nodes_are_all_counted_in_two_screens(build):
    drawing = (g := build()).show()
    assert len(page := drawing._repr_html_()) < 1_000_000
    assert int(re.search(r'<svg [^>]*height="(\d+)"', page)[1]) < 2200
    assert nodes_shown(drawing) == len(g.nodes)


@pytest.mark.parametrize(
    "build",
    [lambda: layers(1, 3000), lambda: fan(3000), lambda: tangle(1500, [""])],
    ids=["chain", "fan", "tangle"],
)
def test_opening_stacked_boxes_leads_to_single_nodes(build):
    new = items(g := build(), "node")
    seen = {box.hover[0] for box in new}
    for _ in range(6):
        if not (names := [box.hover[0] for box in new if closed(box)]):
            break
        drawing = g.show(expand=names[0])
        assert nodes_shown(drawing) == len(g.nodes)
        new = [box for box in items(drawing, "node") if box.hover[0] not in seen]
        seen.update(box.hover[0] for box in new)
    assert new
    assert not names


def test_a_drawing_says_when_it_has_no_room_to_open_more():
    drawing = layers(30, 20).show(expand="*")
    count = sum(map(bool, map(closed, items(drawing, "node"))))
    assert 380 < len(items(drawing, "node")) <= 400
    assert f"{count} groups stayed closed" in repr(drawing)


@fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
def remote(x, *, url: str):
    return x


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda x: (y := fx.tanh(x)) + x * y, lambda x: (y := fx.tanh(x)) + y * y),
        (lambda x: fx.exp(fx.tanh(-x)), lambda x: fx.tanh(fx.exp(-x))),
        (lambda x: fx.exp(fx.tanh(-x)), lambda x: fx.exp(fx.tanh(-fx.where(x > 0, x, 0)))),
        (lambda x: fx.exp(-x) * x, lambda x: fx.exp(-x.astype("int8").astype("float32")) * x),
        (lambda x: remote(fx.exp(-x), url="a"), lambda x: remote(fx.exp(-x), url="b")),
    ],
    ids=["wiring", "order", "selection", "casts", "attr"],
)
def test_blocks_with_the_same_shapes_are_counted_apart_if_they_do_other_things(graph, one, other):
    x = fx.placeholder("float32", [4], name="x")
    for index in range(20):
        with fx.name_scope(f"block{index}"):
            x = (one if index < 10 else other)(x)
    assert list(boxes(graph)) == ["x", "block0..block9 ×10", "block10..block19 ×10"]
