import inspect
import threading

import numpy as np
import pytest

import flowexec as fx
from support.ops import define, refused, run


def names(graph):
    return [node.name for node in graph.nodes]


def test_builders_add_to_the_innermost_graph_and_a_graph_can_be_entered_again():
    with fx.Graph() as outer:
        with fx.Graph() as inner:
            fx.constant(1, name="a")
        fx.constant(1, name="b")
    with inner:
        fx.constant(1, name="c")
    assert (names(outer), names(inner)) == (["b"], ["a", "c"])


def test_outside_any_with_a_node_joins_the_graph_of_its_inputs():
    with fx.Graph() as g:
        x = fx.constant([1, 2])
    later = [x + 1, fx.add(1, x), fx.stack(iter([[3, 4], x])), fx.reshape([5], [x[0]]), x / 2]
    assert {y.graph for y in later} == {g}
    with refused("inside `with fx.Graph()", fx.FailedPreconditionError):
        fx.add(1, 2)


def test_tensors_of_two_graphs_do_not_mix():
    with fx.Graph():
        x = fx.constant(1)
    with fx.Graph():
        y = fx.constant(1)
        with refused("not from the graph being built"):
            x + 1
    with refused("belongs to another graph"):
        x + y


def test_each_thread_has_its_own_current_graph():
    both_inside, graphs = threading.Barrier(2), {}

    def build(name):
        with fx.Graph() as graphs[name], fx.name_scope(name):
            both_inside.wait()
            fx.no_op()
            both_inside.wait()

    thread = threading.Thread(target=build, args=["other"])
    thread.start()
    build("main")
    thread.join()
    assert (names(graphs["main"]), names(graphs["other"])) == (["main/NoOp"], ["other/NoOp"])


def test_a_session_sees_nodes_added_after_it():
    with fx.Graph() as g:
        x = fx.constant(2)
    with fx.Session(g) as session:
        assert [session.run(x), session.run(x * x)] == [2, 4]


def test_name_scopes_nest_and_end_even_on_an_error():
    with fx.Graph() as g:
        with pytest.raises(KeyError), fx.name_scope("a"), fx.name_scope("b/"):
            raise KeyError(fx.add(1, 2, name="sum"))
        fx.no_op()
    assert names(g) == ["a/b/Const", "a/b/Const_1", "a/b/sum", "NoOp"]


def test_a_device_scope_places_its_nodes():
    with fx.Graph():
        with fx.device("/device:gpu:1"):
            placed = fx.no_op()
        assert (placed.device, fx.no_op().device) == ("GPU:1", "CPU")


def test_a_repeated_name_gets_a_free_suffix_and_warns_on_lookup():
    with fx.Graph() as g:
        first, *_ = [fx.constant(1, name=name) for name in ("x", "x_1", "x")]
    assert names(g) == ["x", "x_1", "x_2"]
    with pytest.warns(RuntimeWarning, match="the latest is 'x_2'") as caught:
        assert g.tensor("x:0") is first
    assert caught[0].filename == __file__


def test_default_names_repeat_without_a_warning():
    with fx.Graph() as g:
        first, second = fx.no_op(), fx.no_op()
    assert (g.node("NoOp"), g.node("NoOp_1")) == (first, second)


@pytest.mark.parametrize("name", ["a b", "host:80", "żółć\n", "x'); import os #"])
def test_any_text_is_a_name(name):
    with fx.Graph() as g:
        y = fx.negative(1, name=name)
    assert g.tensor(name) is g.tensor(y.name) is y
    assert run(y) == -1


@pytest.mark.parametrize("name", ["", 5])
def test_a_name_is_a_non_empty_string(name):
    with fx.Graph(), refused("a name is a non-empty string"):
        fx.constant(1, name=name)


def test_a_failed_lookup_says_what_there_is():
    with fx.Graph() as g:
        _, second = define(outputs=["a: float", "b: float"])(name="scores")
    assert g.tensor("scores:1") is second
    with refused("did you mean 'scores'?", fx.NotFoundError):
        g.tensor("score:0")
    with refused("has 2 outputs", fx.NotFoundError):
        g.tensor("scores:2")


FAILING_BUILDS = {
    "operator": lambda x: x + np.ones(5),
    "second operand": lambda x: fx.add(1, "a"),
    "constant": lambda x: fx.constant(0.5, "int32"),
    "ragged constant": lambda x: fx.constant([[1], [2, 3]]),
    "tensor in a constant": lambda x: fx.constant([x], "object"),
    "division": lambda x: x / [1, 2, 3, 4],
    "division by text": lambda x: x / "a",
    "ragged division": lambda x: fx.divide([[1], [2, 3]], 2),
    "index": lambda x: x[0, 0.5],
    "reshape": lambda x: fx.reshape(x, [None, 2]),
    "axis": lambda x: fx.softmax(x, axis=2),
    "flattened argmax": lambda x: fx.argmax(x, dtype="float32"),
    "ragged sum": lambda x: fx.sum([[1], [2, 3]]),
    "tensor for a shape": lambda x: fx.placeholder("float32", x),
    "tensor for a list attr": lambda x: x.graph.create_node("Squeeze", [x], {"squeeze_dims": x}),
    "lone concat": lambda x: fx.concat([x], axis=2),
    "create_node": lambda x: x.graph.create_node("AddV2", [x]),
}


@pytest.mark.parametrize("build", FAILING_BUILDS.values(), ids=FAILING_BUILDS)
def test_a_builder_that_fails_adds_nothing_and_says_where(build):
    with fx.Graph() as g:
        x = fx.placeholder("int32", [2, 3], name="x")
        with pytest.raises(fx.InvalidArgumentError) as caught:
            build(x)
        assert names(g) == ["x"]
        assert fx.constant(1).name == "Const:0"
    assert str(caught.value).startswith(f"node {caught.value.node_name!r} (op ")
    assert f"created at test_graph.py:{build.__code__.co_firstlineno}: " in str(caught.value)


def test_the_name_of_a_failed_node_stays_free():
    with fx.Graph() as g:
        with refused("node 'y'"):
            fx.add([1, 2], [1, 2, 3], name="y")
        assert fx.constant(1, name="y") is g.tensor("y")


def test_every_node_records_the_users_line():
    with fx.Graph() as g:
        _, line = fx.softmax(np.ones((2, 3)), axis=0)[0] / 2, inspect.currentframe().f_lineno
    assert {tuple(node.source) for node in g.nodes} == {(__file__, line)}


def test_create_node_infers_attrs_from_flat_inputs():
    g = fx.Graph()
    node = g.create_node("ConcatV2", [np.int8([1]), [2, 3], 0], name="joined")
    assert dict(node.attrs) == {"N": 2, "T": np.dtype("int8"), "Tidx": np.dtype("int32")}
    assert (node.name, node.op, run(node.outputs[0]).tolist()) == ("joined", "ConcatV2", [1, 2, 3])


def test_create_node_reads_an_attr_only_once():
    node = fx.Graph().create_node("Placeholder", [], {"dtype": "bool", "shape": iter([2, 3])})
    assert node.outputs[0].shape == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (("Neg", [1, 2]), "the op takes inputs (x), but got 2"),
        (("Neg", 1), "the inputs must be a list"),
        (("Neg", [1], ["T"]), "the attrs must be a dict"),
        (("Neg", [1], {"axis": 0}), "the op has no attr 'axis'"),
        (("Pack", [1, 2], {"N": 3}), "the op takes inputs (values...), but got 2"),
    ],
)
def test_create_node_refuses_a_malformed_call(arguments, saying):
    with refused(saying):
        fx.Graph().create_node(*arguments)


def test_an_unknown_op_gets_a_suggestion():
    with refused("did you mean 'MatMul'", fx.NotFoundError):
        fx.Graph().create_node("Matmul")


def test_control_dependencies_nest_and_none_lifts_them():
    with fx.Graph() as g:
        a, b = fx.no_op(), fx.constant(1)
    with g.control_dependencies([a]), g.control_dependencies([b, a]):
        inside = fx.no_op()
        with g.control_dependencies(None):
            lifted = fx.no_op()
        with fx.Graph():
            elsewhere = fx.no_op()
    assert inside.control_inputs == (a, b.node)
    assert lifted.control_inputs == elsewhere.control_inputs == (b + 1).node.control_inputs == ()


def test_a_control_input_runs_first_though_nothing_reads_it():
    order = []
    note = fx.op()(lambda *, word: order.append(word))
    with fx.Graph() as g:
        note(word="never")
        with g.control_dependencies([note(word="first")]):
            last = note(word="second")
    run(last)
    assert order == ["first", "second"]


def test_a_control_input_must_be_of_this_graph():
    with fx.Graph():
        foreign = fx.no_op()
    for inputs in ([foreign], foreign, ["NoOp"], 5):
        with refused("not a node or tensor of this graph"), fx.Graph().control_dependencies(inputs):
            pass
