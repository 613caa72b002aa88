"""`flowexec bench`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from support.saved_models import embedder, write


@pytest.fixture(autouse=True)
def model(in_an_empty_folder):
    with fx.Graph() as graph:
        ids = fx.placeholder("int64", ["batch", "tokens"], name="ids")
        mask = fx.placeholder("float32", ["batch", "tokens+1"], name="mask")
        rows = fx.gather(np.ones((2, 8), "float32"), ids, name="rows")
        hidden = fx.relu(fx.matmul(rows, np.ones((8, 3), "float32"), name="dense"), name="relu")
        fx.concat([fx.sum(hidden, 1), mask], 1, name="y")
    graph.save("m.pb")


@pytest.fixture
def report(flowexec):
    def report(*words):
        outcome = flowexec("bench", *words, "--seconds", "1e-9", "--json")
        assert (outcome.status, outcome.err) == (0, "")
        return json.loads(outcome.out)

    return report


def shapes(report):
    return {x["name"]: x["shape"] for x in report["inputs"]}


def test_the_report(report):
    found = report("m.pb", "--size", "tokens=5")
    assert shapes(found) == {"ids:0": [1, 5], "mask:0": [1, 6]}
    assert found["calls"] == 3
    latency = found["latency_seconds"]
    assert 0 < latency["min"] <= latency["median"] <= latency["p99"]
    assert min(found["load_seconds"], found["first_call_seconds"]) > 0
    seconds = [x["seconds"] for x in found["nodes"]]
    assert seconds == sorted(seconds, reverse=True)
    [dense] = [x for x in found["nodes"] if "dense" in x["names"]]
    assert (dense["names"], dense["output_shapes"]) == (["dense", "relu"], [[1, 5, 3]])


def test_the_text(flowexec):
    lines = flowexec("bench", "m.pb", "--size", "tokens=5", "--seconds", "1e-9").out.splitlines()
    headings = [line.partition(":")[0] for line in lines if not line.startswith(" ")]
    assert headings[:5] == ["Inputs", "Load", "First call", "Latency", "Peak memory"]
    assert headings[5].startswith("Costliest nodes")
    assert any("dense" in line and line.endswith("[1, 5, 3]") for line in lines)


def test_a_feed_settles_the_sizes_of_what_is_made_up(report):
    np.save("ids.npy", np.zeros((4, 7), int))
    assert shapes(report("m.pb", "--feed", "ids=ids.npy")) == {"ids:0": [4, 7], "mask:0": [4, 8]}


def test_text_is_made_up_too(report):
    write(Path("embedder"), embedder())
    assert shapes(report("embedder", "--shape", "words=n", "--size", "n=3")) == {"words": [3]}


@pytest.mark.parametrize(
    ("words", "status", "saying"),
    [
        ([], 1, "give --size tokens=N, or --feed ids:0=FILE.npy"),
        (["--size", "token=3"], 1, "no input has a size 'token'; they have ['batch', 'tokens']"),
        (["--size", "tokens=-1"], 2, "expected NAME=N"),
        (["--seconds", "0"], 2, "seconds above 0"),
        (["--seconds", "inf"], 2, "--seconds must be finite"),
        (["--size", f"tokens={10**30}"], 1, "the input 'ids:0' is too large"),
        (["--shape", "ids=1,?", "--shape", "mask=1,4"], 1, "give --shape ids:0=SIZES"),
        (["--feed", "ids=bad.npy"], 1, "index 9 is out of range"),
    ],
)
def test_what_is_refused(flowexec, words, status, saying):
    np.save("bad.npy", [[9]])
    outcome = flowexec("bench", "m.pb", *words)
    assert (outcome.status, outcome.out) == (status, "")
    assert saying in outcome.err


def test_the_peak_memory_is_the_models_and_not_the_parents():
    def peak(tokens):
        command = [sys.executable, "-m", "flowexec", "bench", "m.pb", "--json", "--seconds", "1e-9"]
        output = subprocess.check_output([*command, "--size", f"tokens={tokens}"])
        return json.loads(output)["peak_bytes"]

    ballast = np.ones(2**29, np.uint8)
    small, large = peak(1), peak(2**22)
    assert small < ballast.nbytes
    assert large > small + 2**22 * 8 * 4
