"""What an imported graph orders by control edges or keeps in a handle is honoured, or refused."""

import pytest

import flowexec as fx
from flowexec.graph.subgraph import all_nodes
from support.graph_defs import (
    BOOL,
    FLOAT,
    INT,
    RUNNING_SUMS,
    const,
    func,
    function,
    node,
    old_loop,
    placeholder,
    text_graph,
)

CONSTANTS = [
    *(const(str(i), i) for i in range(3)),
    *(const(name, value) for name, value in [("five", 5.0), ("six", 6.0), ("both", [0, 1])]),
    placeholder("p", BOOL),
]


def array(name="a", dynamic=False):
    attrs = {"dtype": FLOAT, "element_shape": "shape {}", "dynamic_size": f"b: {dynamic}"}
    return node(name, "TensorArrayV3", "0" if dynamic else "2", **attrs)


def write(name, index, value, flow, *after, handle="a"):
    return node(name, "TensorArrayWriteV3", handle, index, value, flow, *after, T=FLOAT)


def read(name, index, flow, *after, handle="a"):
    return node(name, "TensorArrayReadV3", handle, index, flow, *after, dtype=FLOAT)


def gather(flow, *after):
    return node("y", "TensorArrayGatherV3", "a", "both", flow, *after, dtype=FLOAT)


def twice(initial, result, *body, constants=("a", "a:1", "five")):
    """A loop of two turns, with the counter `w/in0` and one more variable, `w/in1`."""
    return old_loop(
        "w",
        ["0", initial],
        "w/less",
        ["w/step", result],
        const("w/two", 2, "^w/0"),
        const("w/one", 1, "^w/in0"),
        node("w/less", "Less", "w/0", "w/two"),
        node("w/step", "AddV2", "w/in0", "w/one"),
        *body,
        constants=constants,
    )


def run(*parts, fetch="y", p=True):
    graph = fx.import_graph_def(text_graph(*CONSTANTS, *parts))
    return fx.Session(graph).run(fetch, {"p": p}).tolist()


FIRST, SECOND = write("first", "0", "five", "a:1"), write("second", "1", "six", "a:1")
LOST_WRITES = {
    "control edges": [FIRST, SECOND, gather("a:1", "^first", "^second")],
    "a fork": [FIRST, SECOND, gather("second", "^first")],
    "a sum of flows": [FIRST, SECOND, node("sum", "AddV2", "first", "second"), gather("sum")],
    "a constant flow": [FIRST, gather("five", "^first")],
    "a data edge": [FIRST, node("index", "Identity", "0", "^first"), read("y", "index", "a:1")],
    "a race": [read("y", "0", "a:1"), FIRST],
    "another array's flow": [array("b"), FIRST, read("y", "0", "b:1", "^first")],
    "a scatter": [
        node("rows", "Pack", "five", "six"),
        node("all", "TensorArrayScatterV3", "a", "both", "rows", "a:1"),
        gather("a:1", "^all"),
    ],
    "a branch": [
        node("s", "Switch", "five", "p"),
        write("first", "0", "s:1", "a:1"),
        node("then", "Identity", "s:1", "^first"),
        node("m", "Merge", "s", "then"),
        gather("a:1", "^m"),
    ],
    "a choice of handles": [
        array("b"),
        node("sa", "Switch", "a", "p"),
        node("sb", "Switch", "b", "p"),
        node("either", "Merge", "sb", "sa:1"),
        write("first", "0", "five", "b:1", handle="either"),
        gather("a:1", "^first"),
    ],
    "a loop that drops its flow": [
        twice(
            "five",
            "w/done",
            write("w/write", "w/in0", "w/const2", "w/const1", handle="w/const0"),
            node("w/done", "Identity", "w/in1", "^w/write"),
        ),
        gather("a:1", "^w/out1"),
    ],
    "a loop that restarts its flow": [
        twice(
            "a:1",
            "w/write",
            write("w/write", "w/in0", "w/const2", "w/const1", "^w/in1", handle="w/const0"),
        ),
        gather("w/out1"),
    ],
    "a loop that reads its first flow": [
        twice(
            "a:1",
            "w/write",
            node("w/previous", "Sub", "w/one", "w/in0"),
            read("w/read", "w/previous", "w/const1", "^w/in1", handle="w/const0"),
            write("w/write", "w/in0", "w/read", "w/in1", handle="w/const0"),
        ),
        gather("w/out1"),
    ],
    "a function's effect": [
        node("call", "PartitionedCall", "a", "0", "five", "a:1", f=func("put")),
        function("put", "hivf", {"r": "v"}, write("w", "i", "v", "f", handle="h"), effects=["w"]),
        gather("a:1", "^call"),
    ],
    "a function's unused write": [
        node("call", "put", "a", "0", "five", "a:1"),
        function("put", "hivf", {"r": "f"}, write("w", "i", "v", "f", handle="h")),
        gather("call"),
    ],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("how", LOST_WRITES)
def test_a_read_that_would_miss_a_write_is_refused(how, dynamic):
    with pytest.raises(fx.UnimplementedError, match="the flow of its last write"):
        run(array(dynamic=dynamic), *LOST_WRITES[how])


@pytest.mark.parametrize("op", ["TensorArraySizeV3", "TensorArrayConcatV3"])
def test_a_size_that_would_miss_a_write_is_refused(op):
    second = write("second", "1", "six", "first")
    with pytest.raises(fx.UnimplementedError, match="may be grown by a write"):
        run(array(dynamic=True), FIRST, second, node("y", op, "a", "first", "^second", dtype=FLOAT))


def test_a_stale_flow_gives_what_no_other_write_can_change():
    nodes = array(), FIRST, SECOND
    assert run(*nodes, read("y", "0", "first", "^second")) == 5
    assert run(*nodes, node("y", "TensorArraySizeV3", "a", "a:1", "^second")) == 2


def test_an_item_reads_as_zero_before_a_write_that_waits_for_the_read():
    nodes = read("zero", "0", "a:1"), node("more", "AddV2", "zero", "six")
    assert run(array(), *nodes, write("last", "1", "more", "a:1"), gather("last")) == [0, 6]


def test_a_loop_may_append_at_the_size_that_it_reads():
    size = node("w/size", "TensorArraySizeV3", "w/const0", "w/in1")
    append = write("w/write", "w/size", "w/const2", "w/in1", handle="w/const0")
    loop = twice("a:1", "w/write", size, append)
    assert run(array(dynamic=True), loop, gather("w/out1")) == [5, 5]


@pytest.mark.parametrize(("p", "expected"), [(True, [5, 0]), (False, [0, 0])])
def test_flows_may_pass_through_functions(p, expected):
    inputs = "p", "a", "0", "five", "a:1"
    nodes = [
        node("maybe", "If", *inputs, then_branch=func("put"), else_branch=func("skip")),
        function("put", "hivf", {"r": "w:flow_out:0"}, write("w", "i", "v", "f", handle="h")),
        function("skip", "hivf", {"r": "f"}),
    ]
    assert run(array(), *nodes, gather("maybe"), p=p) == expected


def test_an_ordinary_loop_is_not_checked_as_it_runs():
    assert "fx.TensorListStrict" not in {x.op for x in all_nodes(fx.import_graph_def(RUNNING_SUMS))}


def test_a_saved_graph_still_refuses(tmp_path):
    graph = fx.import_graph_def(text_graph(*CONSTANTS, array(), *LOST_WRITES["a fork"]))
    graph.save(tmp_path / "g.pb")
    with pytest.raises(fx.UnimplementedError, match="item 0 of its TensorArray"):
        fx.Session(fx.load(tmp_path / "g.pb")).run("y")


CHECK = node("check", "Assert", "p", "p")
IN_LOOP = twice("five", "w/in1", node("w/check", "Assert", "w/const0", "w/0"), constants=["p"])
CONTROL_EDGES = {
    "a handle": [
        array(),
        CHECK,
        node("handle", "Identity", "a", "^check"),
        read("y", "0", "a:1", handle="handle"),
    ],
    "a split's flow": [
        array(),
        CHECK,
        node("flow", "Identity", "a:1", "^check"),
        node("lengths", "Cast", "both", DstT="type: DT_INT64"),
        const("row", [7]),
        node("parts", "TensorArraySplitV3", "a", "row", "lengths", "flow"),
        node("y", "TensorArraySizeV3", "a", "parts"),
    ],
    "a many-way switch": [
        CHECK,
        node("s", "_SwitchN", "five", "0", "^check", num_outs="i: 2"),
        node("y", "Identity", "six", "^s"),
    ],
    "a loop's Merge": [
        IN_LOOP.replace('input: "w/next1"', 'input: "w/next1" input: "^w/check"'),
        node("y", "Identity", "w/out1"),
    ],
    "a loop's Exit": [
        IN_LOOP.replace('input: "w/switch1" ', 'input: "w/switch1" input: "^w/check" '),
        node("y", "Identity", "w/out1"),
    ],
}


@pytest.mark.parametrize("through", CONTROL_EDGES)
def test_a_control_edge_is_kept(through):
    run(*CONTROL_EDGES[through], p=True)
    with pytest.raises(fx.InvalidArgumentError, match="check'"):
        run(*CONTROL_EDGES[through], p=False)


def test_a_node_that_runs_only_as_a_loop_ends_is_refused():
    loop = twice("five", "w/in1", node("w/last", "Assert", "w/const0", "w/switch0"), constants="p")
    with pytest.raises(fx.UnimplementedError, match="only as the loop ends"):
        run(
            loop.replace('input: "w/switch1" ', 'input: "w/switch1" input: "^w/last" '),
            fetch="w/out1",
        )


@pytest.mark.parametrize("op", ["RandomUniform", "draw"])
def test_a_random_value_that_a_loops_test_and_body_share_is_not_drawn_twice(op):
    loop = old_loop(
        "w",
        ["five"],
        "w/less",
        ["w/next"],
        node("w/shape", "Shape", "w/0", out_type=INT),
        node("w/drawn", op, "w/shape", dtype=FLOAT),
        node("w/less", "Less", "w/drawn", "w/0"),
        node("w/next", "Identity", "w/drawn", "^w/in0"),
    )
    draw = function("draw", "s", {"r": "u:output:0"}, node("u", "RandomUniform", "s", dtype=FLOAT))
    with pytest.raises(fx.UnimplementedError, match="would run twice"):
        run(loop, draw, fetch="w/out0")


def test_an_array_of_a_fixed_size_gives_a_loops_results_their_shape(graph):
    fx.import_graph_def(RUNNING_SUMS, input_map={"x": fx.placeholder("float32", ["seq", 2])})
    assert (graph.tensor("y").shape, graph.tensor("flat").shape) == (["seq", 2], ["2*seq"])


def test_only_a_dynamic_array_grows():
    parts = write("far", "2", "five", "a:1"), node("y", "TensorArraySizeV3", "a", "far")
    assert run(array(dynamic=True), *parts) == 3
    with pytest.raises(fx.InvalidArgumentError, match="there is no item 2 in a list of 2"):
        run(array(), *parts)


def test_a_loop_that_cannot_be_imported_may_stand_in_a_loop_that_carries_an_array():
    broken = node("w/inner", "While", "w/in1", T="list { type: DT_FLOAT }")
    writing = write("w/write", "w/in0", "w/inner", "w/in1", handle="w/const0")
    content = text_graph(*CONSTANTS, array(), twice("a:1", "w/write", broken, writing))
    imported = fx.function(inputs=["p: bool[]"])(
        lambda p: fx.import_graph_def(content, input_map={"p": p}).tensor("w/out0")
    )
    with fx.Graph() as graph:
        inlined = imported(fx.constant(True))
    with pytest.raises(fx.UnimplementedError, match="w/inner"):
        fx.Session(graph).run(inlined)
