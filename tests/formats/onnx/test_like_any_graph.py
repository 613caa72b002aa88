"""A loaded ONNX model can be inlined, awaited, traced, drawn, sent to a cluster and saved."""

import asyncio
import json
from xml.etree import ElementTree

import numpy as np
import pytest

import flowexec as fx
from flowexec.graph.subgraph import all_nodes
from support.clusters import local_cluster
from support.onnx_models import floats, integers, loaded, on_onnx_runtime, parsed
from support.policies import LONG

# One output feeds the other, one input is unused, and the names are as exporters write them.
TAGGER = """g (int64[batch, seq] "ids:0", int64[batch] unused) => ("scores:0", label) {
    ["/embed/Gather"] rows = Gather(table, "ids:0")
    ["/layers.0/Transpose:1"] timed = Transpose<perm=[1,0,2]>(rows)
    ["/layers.0/rnn/GRU"] all, h = GRU<hidden_size=3>(timed, w, r)
    ["/head//<Squeeze>"] "scores:0" = Squeeze(h, first)
    ["ArgMax"] label = ArgMax<axis=1, keepdims=0>("scores:0")
}"""
TABLE = floats(50, 4)
MODEL = parsed(TAGGER, table=TABLE, w=floats(1, 9, 4), r=floats(1, 9, 3), first=np.int64([0]))
IDS, UNUSED = integers(50, 3, 5), np.zeros(3, "int64")
INPUTS = ["ids: int64[n, length]", "unused: int64[n]"]


@pytest.fixture(params=["converted", "cached"])
def model(request, cache_folder):
    if request.param == "cached":
        loaded(MODEL).close()
        assert len(list(cache_folder.glob("entries/" + "?" * 64))) == 1
    with loaded(MODEL) as model:
        yield model


def check(results, ids=IDS):
    scores, label = on_onnx_runtime(MODEL, {"ids:0": ids, "unused": UNUSED[: len(ids)]})
    assert list(results) == ["scores:0", "label"]
    np.testing.assert_allclose(results["scores:0"], scores, atol=1e-5, strict=True)
    np.testing.assert_array_equal(results["label"], label, strict=True)


def signature(function):
    sides = function.inputs, function.outputs
    return [[(name, x.dtype, x.shape) for name, x in side.items()] for side in sides]


def test_it_is_inlined_anywhere_with_one_copy_of_its_weights(model):
    @fx.function(inputs=INPUTS)
    def everywhere(ids, unused):
        def step(i, *_):
            return i + 1, *model(ids, unused).values()

        plain = model(ids, unused)
        chosen = fx.cond(ids[0, 0] >= 0, lambda: model(ids, unused), lambda: plain)
        zeros = map(fx.zeros_like, plain.values())
        _, *looped = fx.while_loop(lambda i, *_: i < 2, step, (0, *zeros))
        mapped = fx.map_fn(lambda row: model(row[None], [0]), ids)
        mapped = {name: x[:, 0] for name, x in mapped.items()}
        return plain, model(ids, unused), chosen, dict(zip(plain, looped, strict=True)), mapped

    with everywhere:
        for results in everywhere(IDS, UNUSED):
            check(results)
    assert str(everywhere.outputs["0/scores:0"].shape) == "[n, 3]"
    constants = [x for x in all_nodes(everywhere.graph) if x.op == "Const"]
    assert sum(x.outputs[0].shape == TABLE.shape for x in constants) == 1


async def test_it_is_warmed_up_awaited_and_batched(model):
    model.warm_up(batch=3, seq=5)
    check(await model.run_async(IDS, UNUSED))

    @fx.function(inputs=INPUTS)
    def served(ids, unused):
        return fx.batched(model, [ids, unused], len(IDS), LONG)

    async with served:
        parts = IDS[:1], IDS[1:]
        results = await asyncio.gather(*(served.run_async(x, UNUSED[: len(x)]) for x in parts))
        assert served.session.stats()["batch_sizes"] == {len(IDS): 1}
    for result, part in zip(results, parts, strict=True):
        check(result, part)


def test_its_trace_has_the_names_of_its_nodes(model, tmp_path):
    check(model(IDS, UNUSED, trace=(trace := fx.Trace())))
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"/embed/Gather", "/layers.0/Transpose:1"} <= {event["name"] for event in events}


def test_it_is_drawn_and_explained(model, tmp_path):
    page = model._repr_html_()
    assert "<svg" in page
    assert "<Squeeze>" not in page
    model.graph.show(expand="*").save(tmp_path / "model.svg")
    text = " ".join(ElementTree.parse(tmp_path / "model.svg").getroot().itertext())
    assert all(name in text for name in ("embed", "layers.0", "Transpose:1", "<Squeeze>"))
    assert "Transpose:1" in str(model.graph.summary(expand="/layers.0/Transpose:1"))
    assert "ids:0" in str(fx.explain_shape(model.outputs["label"]))


def test_it_runs_on_a_cluster(model):
    with local_cluster(1) as client, model.with_options(cluster=client) as remote:
        check(remote(IDS, UNUSED))


def test_its_saved_graph_has_the_same_nodes_and_shapes(model, tmp_path):
    model.graph.save(tmp_path / "model.pb")
    graph = fx.load(tmp_path / "model.pb")
    old, new = (
        {x.name: (x.op, [y.shape for y in x.outputs]) for x in all_nodes(each)}
        for each in (model.graph, graph)
    )
    assert new == old
    with fx.Session(graph) as session:
        fetches = {name: x.name for name, x in model.outputs.items()}
        check(session.run(fetches, {model.inputs["ids:0"].name: IDS}))


def test_its_saved_graph_loads_as_the_same_model(model, tmp_path):
    model.graph.save(tmp_path / "first.pb")
    fx.load(tmp_path / "first.pb").save(tmp_path / "second.pb")
    fx.load_model(tmp_path / "second.pb").graph.save(tmp_path / "third.pb")
    for name in "first.pb", "second.pb", "third.pb":
        with fx.load_model(tmp_path / name) as again:
            assert signature(again) == signature(model)
            check(again(IDS, UNUSED))
    asked = {"outputs": ["scores:0", "/embed/Gather"], "shapes": {"ids:0": [2, "n"]}}
    part = fx.load_model(tmp_path / "first.pb", **asked)
    assert list(part.inputs) == ["ids:0"]
    assert [str(x.shape) for x in part.outputs.values()] == ["[2, 3]", "[2, n, 4]"]


def test_a_node_that_was_added_to_its_graph_is_an_output_once_saved(model, tmp_path):
    with model.graph:
        fx.softmax(model.outputs["scores:0"], name="shares")
    model.graph.save(tmp_path / "model.pb")
    assert "shares" in fx.load_model(tmp_path / "model.pb").outputs
