"""A fused piece goes by the name of the node that does its work."""

import json

import numpy as np
import pytest

import flowexec as fx
from flowexec.cli import main
from flowexec.display.trace_summary import op_label


def convolution(x):
    filters = np.ones((3, 3, 8, 8), "float32")
    return fx.relu(fx.conv2d(x, filters, strides=1, padding="SAME", name="work") + 1, name="last")


def product(x):
    return fx.tanh(fx.matmul(x, np.ones((8, 8), "float32"), name="work"), name="last")


def attention(x):
    return fx.matmul(fx.softmax(fx.matmul(x, x, name="work") * 0.5), x, name="last")


def rows(x):
    return fx.tanh(fx.softmax(x * 2, name="work"), name="last")


def elementwise(x):
    return fx.tanh(x * 2, name="last")


def traced(build):
    trace = fx.Trace()
    with fx.function(inputs=["x: float32[2, 8, 8, 8]"])(build) as f:
        f(np.ones((2, 8, 8, 8), "float32"), trace=trace)
    [span] = [span for span in trace.spans if "last" in span.nodes]
    return trace, span


@pytest.mark.parametrize(
    ("build", "name", "label"),
    [
        (convolution, "work", "Conv2D fused with AddV2 Relu"),
        (product, "work", "BatchMatMulV2 fused with Tanh"),
        (attention, "work", "BatchMatMulV2 fused with Mul Softmax BatchMatMulV2"),
        (rows, "work", "Softmax fused with Mul Tanh"),
        (elementwise, "last", "fused Mul Tanh"),
    ],
)
def test_a_piece_is_named_after_its_work(build, name, label):
    _, span = traced(build)
    assert (span.name, op_label(span), span.nodes[-1]) == (name, label, "last")


def test_the_summary_perfetto_and_bench_use_that_name(tmp_path, capsys):
    trace, _ = traced(convolution)
    row = ["work", "Conv2D", "fused", "with"]
    assert row in [line.split()[:4] for line in str(trace.summary()).splitlines()]
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["name"] for x in events if "last" in x["args"].get("nodes", ())] == ["work"]
    with fx.Graph() as g:
        rows(fx.placeholder("float32", [8, 8]))
    g.save(tmp_path / "g.pb")
    assert main(["bench", str(tmp_path / "g.pb"), "--seconds", "0.001"]) == 0
    assert "work  Softmax fused with Mul Tanh" in capsys.readouterr().out
