import json
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.registry import REGISTRY
from support.drawings import layers


@pytest.fixture
def report(flowexec):
    def report(model):
        status, out, err = flowexec("inspect", model, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return report


def names(tensors):
    return [x["name"] for x in tensors]


def test_the_text_and_the_json_of_a_saved_graph(flowexec, report, graph):
    x = fx.placeholder("float32", ["batch", None, 3], name="x")
    scale = fx.placeholder_with_default(np.float32(2), [], name="scale")
    fx.multiply(x + np.ones(3, "float32"), scale, name="y")
    graph.save("m.pb")
    assert flowexec("inspect", "m.pb").out.splitlines()[:7] == [
        "Inputs:",
        "  x:0      float32[batch, ?, 3]",
        "  scale:0  float32[]             has a default",
        "Likely outputs:",
        "  y:0  float32[batch, ?, 3]",
        "Ops (6 nodes):",
        "  Const                   2",
    ]
    assert report("m.pb") == {
        "inputs": [
            {"name": "x:0", "dtype": "float32", "shape": ["batch", None, 3], "has_default": False},
            {"name": "scale:0", "dtype": "float32", "shape": [], "has_default": True},
        ],
        "outputs": [{"name": "y:0", "dtype": "float32", "shape": ["batch", None, 3]}],
        "nodes": 6,
        "ops": {"Const": 2, "AddV2": 1, "Mul": 1, "Placeholder": 1, "PlaceholderWithDefault": 1},
        "weight_bytes": 16,
        "unsupported": [],
        "feed_instead": [],
    }


@pytest.mark.parametrize(
    "clutter",
    [
        ["init NoOp ^y"],
        ["lone Const", "lone/read Identity lone", "unused Placeholder"],
        ["loss ScalarSummary y", "all MergeSummary loss"],
        ["train/gradients/y_grad Neg y", "update ApplyAdam train/gradients/y_grad"],
        ["save/Const Const", "save/SaveV2 SaveV2 save/Const x", "save/done Neg save/Const"],
        ["v VariableV2", "start Neg x", "v/Assign Assign v start", "v/read Identity v"],
        ["cond/pred_id Identity x"],
        ["more Neg y", "result _Retval y"],
        ["spare Neg x", "call/while/exit/_39 Identity spare"],
        ["loss/xentropy/Shape Shape x"],
        ["accuracy/update_op Neg x"],
    ],
    ids=lambda lines: lines[-1],
)
def test_what_is_not_a_likely_output(report, graph_def, clutter):
    found = report(graph_def("x Placeholder", "y Neg x", *clutter))
    assert (names(found["inputs"]), names(found["outputs"])) == (["x:0"], ["y:0"])


def test_what_the_outputs_do_not_need_raises_no_alarm_and_can_still_be_fed(
    flowexec, report, graph_def
):
    model = graph_def(
        "x Placeholder", "labels Placeholder", "y Neg x", "gradients/y Strange y labels"
    )
    found = report(model)
    assert names(found["inputs"]) == ["x:0"]
    assert [(x["op"], x["needed"]) for x in found["unsupported"]] == [("Strange", False)]
    text = flowexec("inspect", model).out
    assert text.endswith("bytes\nUnsupported ops: none that the likely outputs need\n")
    np.save("a.npy", np.float32([7]))
    ran = flowexec("run", model, "--feed", "labels=a.npy", "--fetch", "labels")
    assert ran.out.split() == ["labels", "float32[1]", "7.0"]


def test_a_saved_model_keeps_its_signature(report):
    with fx.Graph() as g:
        x = fx.placeholder("float32", [2], name="x")
        fx.tanh(fx.negative(x, name="hidden"), name="y")
    g.save("m.pb")
    fx.load_model("m.pb", outputs=["hidden", "y"]).graph.save("model.pb")
    assert names(report("model.pb")["outputs"]) == ["hidden:0", "y:0"]


def test_a_graph_of_constants_has_them_for_outputs(report, graph_def):
    found = report(graph_def("a Const", "b Const"))
    assert (names(found["outputs"]), found["weight_bytes"]) == (["a:0", "b:0"], 40)


def test_columns_line_up_under_wide_characters(flowexec, graph_def):
    lines = flowexec("inspect", graph_def("入力 Placeholder", "x Placeholder")).out.splitlines()
    assert lines[1:3] == ["  入力:0  float32[...]", "  x:0     float32[...]"]


def test_unsupported_ops_and_what_to_feed_instead(flowexec, report, graph_def):
    lines = "wav Placeholder", "a Decode wav", "b Features a", "y Neg b:1", "log MergeSummary y"
    found = report(model := graph_def(*lines))
    assert [(x["op"], x["nodes"], x["needed"]) for x in found["unsupported"]] == [
        ("Decode", ["a"], True),
        ("Features", ["b"], True),
        ("MergeSummary", ["log"], False),
    ]
    assert names(found["feed_instead"]) == ["b:1"]
    text = flowexec("inspect", model).out
    assert "outputs need:\n  Decode    a\n  Features  b\n    why: the op is not supported" in text
    assert "log" not in text
    assert text.endswith("Feed these instead:\n  b:1  float32[...]\n")


def test_a_known_op_that_cannot_be_built_gives_its_reason(report, graph_def):
    odd = 'node { name: "y" op: "Neg" input: "x" attr { key: "odd" value { i: 1 } } }'
    (found,) = report(graph_def("x Placeholder", more=odd))["unsupported"]
    assert (found["op"], found["reason"]) == ("Neg", "its attr 'odd' is not supported")


def test_an_unregistered_op_in_a_subgraph(report, graph, monkeypatch):
    mine = fx.register_op("InspectedOnly", inputs=["x: float32[n]"], outputs=["y: float32[n]"])
    x = fx.placeholder("float32", [2], name="x")
    chosen = fx.cond(x[0] > 0, lambda: mine(x), lambda: -x, name="choice")
    fx.tanh(chosen, name="y")
    graph.save("m.pb")
    monkeypatch.delitem(REGISTRY.ops, "InspectedOnly")
    found = report("m.pb")
    assert [(x["op"], x["needed"]) for x in found["unsupported"]] == [("InspectedOnly", True)]
    assert found["ops"]["InspectedOnly"] == found["ops"]["Neg"] == 1
    assert names(found["feed_instead"]) == [chosen.name]


def test_control_characters_never_reach_the_terminal(flowexec, report, graph_def):
    model = graph_def(r"a\033[2J\n Placeholder", r"b\302\233 Op\033 a\033[2J\n")
    shown, failed = flowexec("inspect", model).out, flowexec("run", model).err
    assert r"a\x1b[2J\n:0" in shown
    assert r"Op\x1b" in failed
    assert (shown + failed).replace("\n", "").isprintable()
    assert names(report(model)["inputs"]) == ["a\033[2J\n:0"]


@pytest.mark.parametrize(
    ("content", "said"), [(None, "No such file"), (b"", "it is empty"), (b"\xff\0", "damaged")]
)
def test_a_bad_file_gets_one_line(flowexec, content, said):
    if content is not None:
        Path("m.pb").write_bytes(content)
    status, out, err = flowexec("inspect", "m.pb")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: cannot read m.pb: ")
    assert said in err


def test_html_is_the_page_that_explore_saves(flowexec):
    layers(3, 200).save("<m>.pb")
    outcome = flowexec("inspect", "<m>.pb", "--html", "out.html", "--expand", "layer1")
    assert outcome == flowexec("inspect", "<m>.pb")
    page = Path("out.html").read_text("utf-8")
    assert "<title>&lt;m&gt;.pb</title>" in page
    for expand, is_same in ("layer1", True), ((), False):
        fx.load("<m>.pb").show(expand=expand).explore().save("own.html")
        own = Path("own.html").read_text("utf-8").replace("Dataflow graph", "&lt;m&gt;.pb")
        assert (own == page) == is_same


def test_html_says_why_a_model_cannot_run(flowexec, graph_def):
    flowexec("inspect", graph_def("x Placeholder", "y Mystery x"), "--html", "out.html")
    page = Path("out.html").read_text("utf-8")
    assert "Mystery (&#x27;y&#x27;): the op is not supported" in page
    assert ">Mystery (cannot run)</td>" in page


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--html", "m.pbtxt"], 1, "would replace a file"),
        (["--html", "missing/out.html"], 1, "there is no folder"),
        (["--html", "out.html", "--expand", "nothing"], 1, "no layer, scope or node 'nothing'"),
        (["--expand", "x"], 2, "--expand needs --html"),
    ],
)
def test_a_refused_page_changes_no_file(flowexec, graph_def, words, status, message):
    model = Path(graph_def("x Placeholder"))
    before = model.read_bytes()
    outcome = flowexec("inspect", str(model), *words)
    assert outcome.status == status
    assert message in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == {model: before}
