"""`inspect` and `run` on models that name their inputs and outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import parser

from support.graph_defs import FLOAT, node, placeholder
from support.saved_models import embedder, meta_graph, model_files, signature, write


@pytest.fixture(autouse=True)
def models(in_an_empty_folder):
    write(Path("embedder"), embedder())
    nodes = placeholder("a", FLOAT), placeholder("b", FLOAT), node("n", "Neg", "a")
    default = 'defaults { key: "x" value { dtype: DT_FLOAT float_val: 7 } }'
    meta = meta_graph(
        *nodes,
        node("odd", "Strange", "b"),
        signature({"x": "a:0", "z": "b:0"}, {"y": "n:0", "w": "odd:0"}, "both"),
        signature({"x": "a:0"}, {"y": "n:0"}, "negate", default),
    )
    write(Path("two"), model_files(meta))
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    Path("m.onnx").write_bytes(parser.parse_model(text).SerializeToString())
    np.save("words.npy", ["café", "?"])
    np.save("one.npy", np.float32(1))


def test_inspect_shows_a_signature(flowexec):
    report = json.loads(flowexec("inspect", "embedder", "--json", "--shape", "words=n").out)
    described = {"name": "words", "dtype": "object", "shape": ["n"], "has_default": False}
    assert report["inputs"] == [described]
    assert [(x["name"], x["shape"]) for x in report["outputs"]] == [
        ("ids", ["n"]),
        ("rows", ["n", 2]),
    ]
    assert report["ops"]["fx.Lookup"] == 1
    assert report["weight_bytes"] == 24 + len("teacafé".encode()) + 16 + 8 + 4
    text = flowexec("inspect", "two", "--signature", "both").out
    assert "Outputs:\n" in text
    assert "Unsupported ops that the outputs need:\n  Strange  odd" in text


def results(flowexec, *words):
    assert flowexec("run", *words, "-o", "out.json").err == ""
    return json.loads(Path("out.json").read_text("utf-8"))


def test_run_takes_the_names_of_a_signature(flowexec):
    feed = "--feed", "words=words.npy"
    assert results(flowexec, "embedder", *feed) == {"ids": [2, 0], "rows": [[3, 4], [0, 0]]}
    assert results(flowexec, "embedder", *feed, "--fetch", "layer/find") == {"layer/find": [2, 0]}
    assert results(flowexec, "two", "--signature", "negate") == {"y": -7}
    both = "two", "--signature", "both", "--feed", "x=one.npy", "--feed", "z=one.npy"
    assert results(flowexec, *both, "--fetch", "y") == {"y": -1}
    assert results(flowexec, *both, "--fetch", "n") == {"n": -1}


def test_every_format_takes_shapes(flowexec, graph_def):
    np.save("x.npy", np.float32([1, 2]))
    for model, name in ("m.onnx", "y"), (graph_def("x Placeholder", "y Neg x"), "y:0"):
        assert results(flowexec, model, "--feed", "x=x.npy", "--shape", "x=2") == {name: [-1, -2]}
        assert "float32[5, ?]" in flowexec("inspect", model, "--shape", "x=[5, ?]").out
        assert flowexec("run", model, "--feed", "x=x.npy", "--shape", "x=3").status == 1


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ("run embedder", 1, "give the input 'words'"),
        ("run embedder --feed word=words.npy", 1, "no input 'word'; it has ['words']"),
        ("run embedder --trace embedder/assets/words.txt", 1, "a file that this run reads"),
        ("inspect two", 1, "pick a signature from ['both', 'negate']"),
        ("inspect m.onnx --signature a", 1, "no signatures"),
        ("inspect embedder --shape words", 2, "expected NAME=SIZES"),
        ("inspect embedder --shape words=1 --shape words=2", 1, "given twice"),
    ],
)
def test_mistakes_are_explained(flowexec, words, status, complaint):
    outcome = flowexec(*words.split())
    assert outcome.status == status
    assert complaint in outcome.err
