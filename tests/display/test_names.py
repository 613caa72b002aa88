"""What `expand=` and `around=` take."""

import pytest

import flowexec as fx
from support.drawings import boxes, items, layers
from support.exported import residual_net, torch_encoder
from support.onnx_models import floats, loaded, parsed
from support.ops import refused


@pytest.fixture
def encoder():
    return torch_encoder()


@pytest.mark.parametrize(
    "name",
    ["layer.1", "encoder/layer.1", "/encoder/layer.1/", "*.1", "/encoder/layer.1/up/MatMul", "1"],
    ids=["label", "path", "scope", "glob", "node", "end"],
)
def test_expand_takes_any_name_of_a_block(encoder, name):
    titles = [title.partition("_")[0] for title in boxes(encoder.show(expand=name))]
    assert titles[:4] == ["ids", "embed", "layer.0", "up"]
    assert titles[-3:] == ["Add", "layer.2", "hidden"]


def test_every_title_that_can_be_seen_works():
    model, opened = fx.load_model(residual_net()), []
    for _ in range(3):
        titles = [title.partition(" ×")[0] for title in boxes(model.show(expand=opened))]
        opened += titles
    assert "block3_2_conv" in titles
    for title in (x for x in opened if x.startswith(("block", "stem", "head"))):
        assert items(model.show(around=title), "node")


def test_a_title_that_is_shortened_works(graph):
    x = fx.placeholder("float32", [2])
    fx.map_fn(fx.tanh, x, name="a_very_long_name_" * 6)
    (title,) = [title for title in boxes(graph) if "…" in title]
    assert "Tanh" in boxes(graph.show(expand=title))


def test_a_glob_opens_all_that_it_matches(encoder):
    titles = [box.texts[0] for box in items(encoder.show(expand="layer.[02]"), "node")]
    assert (titles.count("Add"), "layer.1" in titles) == (2, True)


def test_a_label_that_several_have_means_those_in_view(encoder):
    assert "MatMul" not in boxes(encoder.show(expand="layer.1"))
    with refused("'Add' could be any of 'encoder/layer.0/Add', 'encoder/layer.1/Add', "):
        encoder.show(expand="Add")
    assert "layer.0" in boxes(encoder.show(expand=["Add", "layer.1"]))


def test_around_a_block_draws_it_alone_between_its_neighbours(encoder):
    inside = ["up", "node_Relu_6", "down", "Add"]
    assert list(boxes(encoder.show(around="layer.1", depth=0))) == inside
    assert list(boxes(encoder.show(around="layer.1"))) == ["layer.0", *inside, "layer.2"]


@pytest.mark.parametrize("centre", ["layer1/Tanh", "layer1/Tanh:0", "tensor", "node"])
def test_around_a_node_keeps_what_is_within_depth(centre):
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
    assert list(boxes(graph.show(around="While/body/next", depth=1))) == ["input", "next", "While"]


def test_around_reaches_a_node_that_is_folded():
    model = fx.load_model(residual_net())
    drawing = model.show(around="StatefulPartitionedCall/net/head/Tensordot/concat", depth=1)
    assert list(boxes(drawing)) == ["GatherV2", "concat", "Reshape"]


@pytest.mark.parametrize("keyword", ["expand", "around"])
def test_a_near_miss_is_suggested(encoder, keyword):
    with refused("no layer, scope or node 'embedd'; did you mean 'embed'", fx.NotFoundError):
        encoder.show(**{keyword: "embedd"})
    with refused("did you mean 'layer.1/down'", fx.NotFoundError):
        encoder.show(**{keyword: "layer.1/dwon"})


def test_bad_arguments_are_named():
    g = layers(2, 2)
    with refused("no layer, scope or node 'nothing*'", fx.NotFoundError):
        g.summary(expand="nothing*")
    with refused("belongs to another graph"):
        g.show(around=layers(1, 1).tensor("x"))
    with refused("around must be a tensor, a node or a name, not 3"):
        g.show(around=3)
    with refused("depth must be an int, 0 or more, not -1"):
        g.show(around="x", depth=-1)
    with refused("expand must list names of scopes or nodes, not [1]"):
        g.show(expand=[1])


def test_a_title_in_view_wins_over_a_weight_an_output_or_a_hidden_node_of_that_name():
    text = """g (float[n, 4] x) => (dense) {
        ["model/embed/MatMul"] a = MatMul(x, "embed/kernel") ["model/embed/Relu"] b = Relu(a)
        ["model/dense/MatMul"] c = MatMul(b, w) ["model/dense/Tanh"] dense = Tanh(c)
    }"""
    model = loaded(parsed(text, w=floats(4, 2), **{"embed/kernel": floats(4, 4)}))
    assert list(boxes(model.show(around="embed", depth=0))) == ["MatMul", "Relu"]
    assert "Tanh" in boxes(model.show(expand="dense"))
