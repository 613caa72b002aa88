"""A trace's times in a drawing and a summary. The spans are real, and their times are set here."""

import numpy as np
import pytest

import flowexec as fx
from support.drawings import boxes, column, lookup
from support.exported import residual_net
from support.ops import refused


def timed(function, inputs, milliseconds, steps=1):
    """Trace it, and give each span the time that `milliseconds` has for it."""
    trace = fx.Trace()
    for _ in range(steps):
        function(inputs, trace=trace)
    for span in trace.spans:
        span.end = span.start + milliseconds(span) / 1000
    return trace


@pytest.mark.parametrize("optimize", [True, False])
def test_each_layer_and_each_op_has_its_share(optimize):
    def milliseconds(span):
        return 1 if "Conv2D" in span.ops else 11 if "MatMul" in span.ops else 0

    with fx.load_model(residual_net()).with_options(optimize=optimize) as model:
        trace = timed(model, np.ones((64, 8, 8, 3), "float32"), milliseconds, steps=2)
    drawn = boxes(drawing := model.show(trace=trace))
    assert [box.texts[-1] for box in drawn.values()][1:4] == [
        "5.0% of the time, 1 ms",
        "40.0% of the time, 8 ms",
        "55.0% of the time, 11 ms",
    ]
    shares = column(summary := model.summary(trace=trace), "share")
    # The activation may be fused into the convolution, whose time it then does not take.
    assert (shares["    block1_1_conv"], shares["    block1_1_act"]) == ("5.0%", "")
    for text in repr(drawing), repr(summary):
        assert "time in nodes: 20 ms, the mean of 2 steps" in text
        assert "slowest: net/head 55.0%, net/stem 5.0%, net/block1_1_conv 5.0%" in text
        assert "by op: MatMul 55.0%, Conv2D 45.0%" in text


def test_a_holders_time_does_not_count_its_bodys_again():
    @fx.function(inputs=["keys: int64[n, 1]"])
    def rows(keys):
        return fx.map_fn(lookup, keys, name="each")

    with rows:
        trace = timed(rows, [[1], [2], [3]], lambda span: 8 if span.op == "MapRows" else 2)
    assert "by op: lookup 75.0%, MapRows 25.0%" in repr(summary := rows.summary(trace=trace))
    assert column(summary, "time")["each"] == "8 ms"


def test_only_the_steps_of_that_graph_count():
    one = fx.function(inputs=["x: float32[]"])(lambda x: fx.exp(x, name="y"))
    other = fx.function(inputs=["x: float32[]"])(lambda x: fx.exp(x, name="y"))
    with one, other:
        trace = timed(one, 1.0, lambda span: 3)
        with refused("the trace has no step of this graph"):
            other.show(trace=trace)
        other(1.0, trace=trace)
    assert "time in nodes: 3 ms\n" in repr(one.summary(trace=trace))
    with refused("trace must be an fx.Trace, not 'trace.json'"):
        one.summary(trace="trace.json")
