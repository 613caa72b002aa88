import numpy as np
import pytest

import flowexec as fx
from support.graph_defs import (
    BOOL,
    DOUBLING,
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

calls = []


@fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"], name="NoteImported")
def note(x):
    calls.append(x)
    return x


def imported(*parts):
    calls.clear()
    return fx.Session(fx.import_graph_def(text_graph(*parts)))


def ops(graph):
    inner = [x for node in graph.nodes for x in node.attrs.values() if isinstance(x, fx.Graph)]
    return [node.op for node in graph.nodes] + [op for x in inner for op in ops(x)]


P_AND_X = placeholder("p", BOOL), placeholder("x", INT)


def test_merges_that_share_work_become_one_if():
    session = imported(
        *P_AND_X,
        node("pred", "Identity", "p"),
        node("pivot", "Switch", "p", "p"),
        node("is_false", "Identity", "pivot"),
        node("switch", "Switch", "x", "pred"),
        node("shared", "NoteImported", "switch:1"),
        node("negated", "Neg", "shared"),
        const("seven", 7, "^is_false"),
        node("a", "Merge", "shared", "seven"),
        node("b", "Merge", "switch", "negated"),
    )
    fetches = ["a", "a:1", "b", "b:1"]
    assert (session.run(fetches, {"p": False, "x": 3}), calls) == ([7, 1, 3, 0], [])
    assert (session.run(fetches, {"p": True, "x": 3}), calls) == ([3, 0, -3, 1], [3])
    assert ops(session.graph).count("If") == 1
    assert not {"Switch", "Merge"} & set(ops(session.graph))


@pytest.mark.parametrize("shares_work", [False, True])
def test_two_ifs_on_one_predicate_in_a_row(shares_work):
    session = imported(
        *P_AND_X,
        node("s1", "Switch", "x", "p"),
        node("square", "Mul", "s1:1", "s1:1"),
        node("m1", "Merge", "s1", "square"),
        node("s2", "Switch", "m1", "p"),
        node("sum", "AddV2", "s2:1", "square" if shares_work else "s2:1"),
        node("m2", "Merge", "s2", "sum"),
    )
    assert [session.run("m2", {"p": p, "x": 3}) for p in (False, True)] == [3, 18]


def test_branches_nest_and_hold_loops():
    session = imported(
        *P_AND_X,
        placeholder("q", BOOL),
        node("outer", "Switch", "x", "p"),
        node("inner_q", "Switch", "q", "p"),
        node("inner", "Switch", "outer:1", "inner_q:1"),
        old_loop(
            "w",
            ["inner:1"],
            "w/less",
            ["w/square"],
            const("w/limit", 100, "^w/0"),
            node("w/less", "Less", "w/0", "w/limit"),
            node("w/square", "Square", "w/in0"),
        ),
        node("negated", "Neg", "inner"),
        node("inner_merge", "Merge", "negated", "w/out0"),
        node("y", "Merge", "outer", "inner_merge"),
    )
    feeds = [{"p": p, "q": q, "x": 2} for p in (False, True) for q in (False, True)]
    assert [session.run("y", feed) for feed in feeds] == [2, 2, -2, 256]


def test_a_guarded_assert_runs_through_a_control_input():
    session = imported(
        *P_AND_X,
        node("s", "Switch", "p", "p"),
        node("t", "Identity", "s:1"),
        node("f", "Identity", "s"),
        node("assert", "Assert", "f", "f"),
        node("after", "Identity", "f", "^assert"),
        node("guard", "Merge", "after", "t"),
        node("y", "Identity", "x", "^guard"),
    )
    assert session.run("y", {"p": True, "x": 1}) == 1
    with pytest.raises(fx.InvalidArgumentError, match="node 'assert'"):
        session.run("y", {"p": False, "x": 1})


def test_a_many_way_switch():
    session = imported(
        placeholder("k", INT),
        const("x", 3),
        node("s", "_SwitchN", "x", "k", num_outs="i: 3"),
        node("t", "_SwitchN", "k", "k", num_outs="i: 3"),
        node("negated", "Neg", "s"),
        node("sum", "Add", "s:1", "t:1"),
        node("y", "Merge", "negated", "sum", "s:2"),
    )
    assert [session.run("y", {"k": k}) for k in (0, 1, 2, 9, -1)] == [-3, 4, 3, 3, 3]


def test_nested_loops_whose_variable_grows():
    inner = old_loop(
        "in",
        ["out/in1"],
        "in/less",
        ["in/longer"],
        node("in/size", "Size", "in/0"),
        node("in/less", "Less", "in/size", "in/const0"),
        const("in/axis", 0, "^in/in0"),
        node("in/longer", "ConcatV2", "in/in0", "in/in0", "in/axis"),
        constants=["out/in0"],
    )
    outer = old_loop(
        "out",
        ["x", "start"],
        "out/less",
        ["out/double", "in/out0"],
        node("out/less", "Less", "out/0", "out/const0"),
        node("out/double", "AddV2", "out/in0", "out/in0"),
        inner,
        constants=["limit"],
    )
    session = imported(placeholder("x", INT), const("start", [5]), const("limit", 7), outer)
    assert str(session.graph.tensor("out/out1").shape) == "[?]"
    assert [len(session.run("out/out1", {"x": x})) for x in (9, 1, 3)] == [1, 4, 8]


def test_tensor_arrays_in_a_loop_with_a_branch():
    session = fx.Session(fx.import_graph_def(RUNNING_SUMS))
    x = np.random.default_rng(0).integers(0, 9, (150, 2)).astype(np.float32)
    f = session.compile(["y", "flat", "flat:1", "count"], ["x", "flip"])
    y, flat, lengths, count = f(x, False)
    np.testing.assert_array_equal(y, x.cumsum(0), strict=True)
    assert (flat.tolist(), set(lengths), count) == (y.ravel().tolist(), {2}, 150)
    np.testing.assert_array_equal(f(x, True)[0], -y)
    assert f(x[:0], True)[0].shape == (0, 2)
    assert "in a plain Python loop" in f.explain()
    assert "Const" not in f.explain().split("body of")[1].split("def region")[1]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("y", "Merge", "x", "x")],
        [node("s", "Switch", "x", "p"), node("y", "Merge", "s:1", "x")],
        [node("e", "Enter", "x", frame_name='s: "f"'), node("y", "Exit", "e")],
    ],
)
def test_control_flow_of_no_known_form_blocks_only_its_users(nodes):
    session = imported(*P_AND_X, *nodes)
    assert session.run("x", {"x": 1}) == 1
    with pytest.raises(fx.UnimplementedError, match=r"cannot be rebuilt|does not have the form"):
        session.run("y", {"p": True, "x": 1})


def test_functions_as_branches_bodies_and_calls():
    graph = fx.import_graph_def(DOUBLING)
    assert str(graph.tensor("y").shape) == "[?]"
    f = fx.Session(graph).compile("y", ["n", "x"])
    assert [f(n, [1, 2]).tolist() for n in (0, 3)] == [[-1, -2], [8, 16]]


def test_a_function_as_an_op_with_attrs_outputs_by_name_and_effects():
    session = imported(
        const("x", [4, 4, 5]),
        node("y", "Outer", "x", Out=FLOAT),
        function(
            "Outer", "x", {"y": "call:b:0"}, node("call", "Inner", "x", To='placeholder: "Out"')
        ),
        function(
            "Inner",
            "x",
            {"a": "x", "b": "cast:y:0"},
            node("unique", "Unique", "x"),
            node("cast", "Cast", "unique:idx:0", DstT='placeholder: "To"'),
            node("size", "Size", "x"),
            node("effect", "NoteImported", "size:output:0"),
            node("unused", "NoSuchOp"),
            effects=["effect"],
        ),
    )
    y = session.run("y")
    assert (y.dtype, y.tolist(), calls) == (np.float32, [0, 0, 1], [3])


@pytest.mark.parametrize("count", [1, 2, 5])
def test_case_takes_the_last_branch_for_an_index_out_of_range(count):
    branches = [
        function(
            f"f{i}", "x", {"y": "sum:z:0"}, const("i", i), node("sum", "Add", "x", "i:output:0")
        )
        for i in range(count)
    ]
    listed = f"list {{ {' '.join(func(f'f{i}') for i in range(count))} }}"
    session = imported(
        placeholder("k", INT),
        const("x", 10),
        node("y", "Case", "k", "x", branches=listed),
        *branches,
    )
    picked = [session.run("y", {"k": k}) - 10 for k in range(-1, count + 1)]
    assert picked == [count - 1, *range(count), count - 1]


def test_one_error_lists_unknown_ops_inside_functions_too():
    session = imported(
        *P_AND_X,
        node("a", "Strange", "x", T=INT),
        node(
            "y",
            "If",
            "p",
            "a",
            then_branch=func("f"),
            else_branch=func("f"),
            Tin=f"list {{ {INT} }}",
        ),
        function("f", "x", {"y": "b:second:0"}, node("b", "Charmed", "x")),
    )
    with pytest.raises(fx.UnimplementedError, match=r"Strange \('a'\), Charmed \('y/then/b'"):
        session.run("y")


def test_input_map_says_that_a_node_is_inside_a_loop():
    with pytest.raises(fx.NotFoundError, match="'w/total' is inside a loop or a branch"):
        fx.import_graph_def(RUNNING_SUMS, input_map={"w/total": [0.0, 0.0]})


def test_input_map_refuses_two_spellings_of_one_tensor():
    with pytest.raises(fx.InvalidArgumentError, match="flip:0 is given twice"):
        fx.import_graph_def(RUNNING_SUMS, input_map={"flip": True, "flip:0": False})


def test_an_unknown_op_that_gives_a_functions_result_has_the_declared_dtype():
    step = function("step", "n", {"m": "odd:out:0"}, node("odd", "NotKnownHere", "n"))
    session = imported(
        const("n", 1),
        node("loop", "While", "n", cond=func("test"), body=func("step")),
        function("test", "n", {"go": "n"}),
        step.replace('name: "m"', 'name: "m" type: DT_INT32'),
    )
    with pytest.raises(fx.UnimplementedError, match=r"NotKnownHere \('loop/body/odd'\)"):
        session.run("loop")
