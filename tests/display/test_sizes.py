"""`g.summary(batch=32)`, and the table of a trace."""

import numpy as np
import pytest

import flowexec as fx
from support.drawings import column, lookup
from support.ops import refused


def test_sizes_add_bytes_and_a_peak(graph):
    x = fx.placeholder("float32", ["batch", 100], name="x")
    wide = fx.matmul(x, fx.constant(np.ones((100, 200), "float32"), name="w"), name="wide")
    flat = fx.reshape(fx.tanh(wide, name="y"), fx.constant([-1], name="to"), name="flat")
    fx.negative(flat, name="z")
    # The feed, with `wide` and `y`; `wide` is then freed before `z` is made.
    assert repr(graph.summary(batch=10)).splitlines() == [
        "layer  kind         output            parameters          bytes  operations  holds",
        "x      Placeholder  float32[10, 100]                      4,000",
        "wide   MatMul       float32[10, 200]      20,000          8,000     400,000"
        "  weights [100, 200]",
        "y      Tanh         float32[10, 200]                      8,000       2,000",
        "flat   Reshape      float32[2000]                 view of 8,000",
        "z      Neg          float32[2000]                         8,000       2,000",
        "parameters: 20,000, in 78.1 KiB (80,000 bytes)",
        "operations: 404,000",
        "estimated peak: 19.5 KiB (20,000 bytes), at 'y'",
        "constants, held for the life of the graph: 78.1 KiB (80,004 bytes) more",
    ]
    assert str(x.shape) == "[batch, 100]"


def test_bound_shapes_and_bytes_are_those_of_a_run(graph, session):
    x = fx.placeholder("float32", ["batch", "seq", 4], name="x")
    tail = fx.ensure_shape(x[:, 1:], ["batch", "rest", 4])
    rows = fx.map_fn(fx.tanh, fx.reshape(tail, [fx.shape(x)[0], -1]))
    fx.cast(fx.concat([rows, rows[::2]], axis=0), "float64")
    table = graph.summary(batch=np.int64(5), seq=3)
    real = session.run({node.name: node.name for node in graph.nodes}, {x: np.ones((5, 3, 4))})
    types, sizes = column(table, "output"), column(table, "bytes")
    assert {"x", "EnsureShape", "Reshape", "MapRows", "ConcatV2", "Cast"} < types.keys()
    for name in types.keys() & real.keys():
        assert types[name] == f"{real[name].dtype}{list(real[name].shape)}"
        assert sizes[name].removeprefix("view of ") == f"{real[name].nbytes:,}"


def test_a_view_keeps_its_owner_alive(graph):
    x = fx.placeholder("uint8", ["n"])
    view = fx.identity(~x)
    fx.add(view, ~x, name="last")
    assert "estimated peak: 400 bytes, at 'last'" in repr(graph.summary(n=100))


def test_rows_that_wait_together_count_together(graph):
    fx.map_fn(lookup, fx.placeholder("int64", ["n", 1]), limit=3)
    keys, result, row = 10 * 8, 10 * 256, 256
    assert f"({keys + result + 3 * row:,} bytes)" in repr(graph.summary(n=10))


def test_what_has_no_size_is_left_out_and_said_to_be(graph):
    fx.placeholder("uint8", ["n"], name="a")
    fx.placeholder("uint8", ["n", "m"], name="b")
    assert repr(graph.summary(n=7)).splitlines()[-3:] == [
        "estimated peak: at least 7 bytes, at 'a'",
        "left out, 1 tensor of unknown size: b uint8[7, m]",
        "to count more, give a size to m",
    ]


def test_a_graph_with_no_names_to_bind_has_bytes_unasked(graph):
    fx.placeholder("float64", [3], name="x")
    assert column(graph.summary(), "bytes") == {"x": "24"}


def test_a_subgraphs_nodes_are_indented_under_their_holder(graph):
    fx.map_fn(fx.tanh, fx.placeholder("float32", ["n", 2], name="x"), name="map")
    assert column(graph.summary(), "kind") == {
        "x": "Placeholder",
        "map": "MapRows: Tanh",
        "  body": "Tanh",
        "    row": "parameter",
        "    Tanh": "Tanh",
        "  map": "MapRows",
    }


def images(*shape):
    return fx.placeholder("float32", ["n", *shape])


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: images(3) @ ones(3, 5), 2 * (2 * 5) * 3),
        (lambda: fx.matmul(images(3), ones(2, 5), transpose_a=True), 2 * (3 * 5) * 2),
        (lambda: images(4, 3) @ ones(3, 5), 2 * (2 * 4 * 5) * 3),
        (lambda: fx.einsum("...a,abc->...bc", images(4, 3), ones(3, 5, 7)), 2 * (2 * 4 * 35) * 3),
        (lambda: fx.conv2d(images(8, 8, 3), ones(3, 3, 3, 4), strides=2, padding="SAME"), 6912),
        (lambda: fx.max_pool(images(8, 8, 3), 2, 2, "VALID"), 2 * 8 * 8 * 3),
        (lambda: fx.sum(images(7)), 2 * 7),
        (lambda: fx.transpose(images(7)) + 1, 2 * 7),
        (lambda: fx.concat([images(7), images(7)], axis=1) + 1, 2 * 14),
        (lambda: fx.where((x := images(7)) > 0, x, x), 2 * 2 * 7),
        (lambda: fx.map_fn(fx.tanh, images(7)), 2 * 7),
    ],
)
def test_operations_count_a_multiply_add_as_two(graph, build, count):
    build()
    assert f"operations: {count:,}" in repr(graph.summary(n=2)).splitlines()


def test_a_count_that_leaves_out_turns_or_a_users_op_says_so(graph):
    x = lookup(fx.placeholder("int64", ["n"]), name="rows")
    fx.while_loop(lambda x: x[0, 0] < 9, lambda x: (x + 1,), (x,), name="loop")
    counts = column(graph.summary(n=2), "operations")
    assert (counts["rows"], counts["loop"]) == ("?", f"≥{2 * 64 + 1}")


def test_a_variable_counts_as_weights(graph):
    fx.placeholder("float32", ["n", 4]) @ fx.Variable(ones(4, 2), name="w").read()
    text = repr(graph.summary(n=3))
    assert "parameters: 8, in 32 bytes" in text
    assert "weights [4, 2]" in text
    assert "at least" not in text


def test_a_size_may_have_the_name_of_a_keyword(graph):
    fx.placeholder("uint8", ["trace", "expand"], name="x")
    assert column(graph.summary(trace=2, expand_=3), "bytes") == {"x": "6"}


def test_bad_sizes_are_named(graph):
    fx.reshape(fx.placeholder("float32", ["batch"]), [-1, 4], name="fours")
    with refused("no dimension named 'bacth'; did you mean 'batch'?", fx.NotFoundError):
        graph.summary(bacth=4)
    for size in -1, 2.5, "4", None:
        with refused(f"batch must be an int, 0 or more, not {size!r}"):
            graph.summary(batch=size)
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'fours'.*with batch=6"):
        graph.summary(batch=6)


def test_a_traces_summary_is_a_table_too(session):
    trace, rows = fx.Trace(), lookup([1], name="<rows>")
    for _ in range(2):
        session.run(rows, trace=trace)
    assert ">&lt;rows&gt;</td>" in trace.summary()._repr_html_()
    header, row, note = repr(trace.summary()).splitlines()
    assert row[header.index("runs") + 3] == "2"
    assert note.startswith("2 steps took ")
