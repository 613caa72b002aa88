import ast
import re

import numpy as np
import pytest

import flowexec as fx
from support.ops import define, refused


def told(tensor):
    """Without the lines of source."""
    lines = fx.explain_shape(tensor).splitlines()
    return [line.strip() for line in lines if "created at" not in line]


def test_a_size_is_followed_past_an_equal_one_to_its_own_source(graph):
    x = fx.placeholder("float32", ["batch", 4], name="x")
    product = fx.matmul(x, fx.constant(np.ones((4, 4), "float32"), name="w"), name="product")
    assert told(fx.transpose(product, name="y")) == [
        "'y:0' is float32[4, batch]",
        "axis 0 is 4",
        "from axis 1 of the constant 'w', float32[4, 4]",
        "by way of 'product'",
        "axis 1 is batch",
        "from axis 0 of the placeholder 'x'",
        "by way of 'product'",
    ]


def test_a_computed_size_lists_its_terms(graph):
    x = fx.placeholder("float32", ["batch", "seq", 8], name="x")
    assert told(fx.reshape(x, [-1, 8], name="rows"))[1:5] == [
        "axis 0 is batch*seq",
        "computed at 'rows' (op Reshape) from",
        "batch: axis 0 of the placeholder 'x'",
        "seq: axis 1 of the placeholder 'x'",
    ]


def test_a_size_is_followed_through_the_value_of_a_shape(graph):
    x = fx.placeholder("float32", [2, "n"], name="x")
    y = fx.broadcast_to(1.0, [fx.shape(x)[1]])
    assert told(y)[2] == "from axis 1 of the placeholder 'x'"


def test_a_size_that_depends_on_data_says_so(graph):
    found = fx.argwhere(fx.placeholder("bool", [5]), name="found")
    assert told(found)[2] == "from axis 0 of 'found' (op Where), where each run decides it"


def test_an_unknown_size_names_the_node_that_lost_it_and_its_line(graph):
    a, b = fx.placeholder("float32", ["n", 3]), fx.placeholder("float32", ["m", 3])
    total = fx.add(a, b, name="total")
    text = fx.explain_shape(fx.tanh(fx.transpose(total)))
    assert "axis 1 is unknown\n  lost at 'total' (op AddV2)" in text
    assert re.search(r"created at test_explain_shape.py:\d+: total = fx.add\(", text)


@pytest.mark.parametrize(
    ("lose", "reason"),
    [
        (lambda x: x + fx.placeholder("float32", ["m", 3]), "known only once n is a number"),
        (lambda x: x[: fx.placeholder("int32", [])], "which inference does not know"),
        (lambda x: fx.broadcast_to(1.0, [fx.placeholder("int32", []), 3]), "read from the value"),
        (
            lambda x: fx.cond(x[0, 0] > 0, lambda: x, lambda: fx.tile(x, [2, 1])),
            "its branches give [n, 3] and [2*n, 3]",
        ),
    ],
)
def test_the_advice_pins_the_size(graph, lose, reason):
    lost = lose(fx.placeholder("float32", ["n", 3]))
    text = fx.explain_shape(lost @ np.ones((3, 2)))
    assert reason in text
    shape, name = re.search(
        r"ensure_shape\(t, (.*)\) in place of t, the tensor '(.*)'", text
    ).groups()
    assert graph.tensor(name) is lost
    assert (
        str((fx.ensure_shape(lost, ast.literal_eval(shape)) @ np.ones((3, 2))).shape) == "[size, 2]"
    )


def test_a_placeholder_is_to_be_declared_with_a_name_that_is_free(graph):
    assert told(-fx.placeholder("float32", [None, "size"], name="x"))[2:4] == [
        "lost at 'x' (op Placeholder): it is declared as [?, size]",
        "to pin it, declare the placeholder with the shape ['size1', 'size']",
    ]


def test_an_op_without_shapes_loses_the_rank(graph):
    y = fx.tanh(define(["x: float"], ["y: float"])(np.ones(3, "float32"), name="mine"))
    _, what, where, cure = told(y)
    assert what == "the rank is unknown"
    assert re.fullmatch(r"lost at 'mine' .*: the op declares no shape for it, .*", where)
    assert cure.endswith("or declare the shape in the op's outputs")


def test_sizes_are_followed_through_control_flow(graph):
    x = fx.placeholder("float32", ["batch", "width"], name="x")
    rows = fx.map_fn(fx.tanh, x)
    (looped,) = fx.while_loop(lambda y: y[0, 0] < 9, lambda y: (y + 1,), (rows,))
    assert [line for line in told(looped) if line.startswith("from")] == [
        "from axis 0 of the placeholder 'x'",
        "from axis 1 of the placeholder 'x'",
    ]


def test_a_loops_invariant_can_lose_a_size(graph):
    (grown,) = fx.while_loop(
        lambda y: fx.size(y) < 9,
        lambda y: (fx.concat([y, y], axis=0),),
        (np.ones(1),),
        shape_invariants=([None],),
    )
    assert told(grown)[2:] == [
        "lost at 'While' (op While): the loop's shape invariant leaves it open",
        "to pin it, give that variable the shape ['size'] in shape_invariants",
    ]


def test_a_long_chain_gives_a_short_answer(graph):
    x = fx.placeholder("float32", ["n"], name="x")
    for _ in range(2000):
        x = fx.tanh(x)
    assert told(x)[-1] == "by way of 'Tanh', 'Tanh_1', 1,996 more nodes, 'Tanh_1998'"


def test_it_shows_without_quotes_and_adds_no_node(graph):
    text = fx.explain_shape(fx.constant(1.0, name="c"))
    assert repr(text) == "'c:0' is float32[], a scalar"
    assert len(graph.nodes) == 1


def test_it_takes_only_a_tensor():
    with refused("explain_shape takes a tensor, not 'x'"):
        fx.explain_shape("x")


def test_an_expression_leads_to_the_node_that_made_it(graph):
    x = fx.placeholder("float32", ["n"], name="x")
    assert told(fx.tanh(x[1:]))[1:4] == [
        "axis 0 is max(n-1, 0)",
        "computed at 'StridedSlice' (op StridedSlice) from",
        "n: axis 0 of the placeholder 'x'",
    ]


def test_a_name_that_settles_a_residual_raises_no_second_alarm(graph):
    x = fx.placeholder("float32", [None, 3], name="x")
    assert told(fx.tanh(x) + x)[2:5] == [
        "lost at 'x' (op Placeholder): it is declared as [?, 3]",
        "to pin it, declare the placeholder with the shape ['size', 3]",
        "axis 1 is 3",
    ]


def test_a_size_that_is_really_lost_again_says_where(graph):
    x = fx.placeholder("float32", ["n"], name="x")
    part = x[: fx.placeholder("int32", [])]
    lines = told(fx.add(fx.tanh(part) + part, x, name="total"))
    assert [line.partition(" (op")[0] for line in lines if " at " in line] == [
        "lost at 'StridedSlice'",
        "a name alone is lost again at 'total'",
    ]


def test_sizes_share_a_name_only_if_they_must(graph):
    a, b = (fx.placeholder("float32", [None, None], name=name) for name in "ab")
    apart = re.findall(r"shape (\[.*?\])", fx.explain_shape(fx.concat([a, b], axis=0)))
    assert apart[:2] == ["['size', None]", "['size1', None]"]
    assert told(a + b)[4] == (
        "to pin it if the sizes are equal, declare the placeholder 'a' with the shape"
        " ['size', None], and declare the placeholder 'b' with the shape ['size', None]"
    )
