import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, define, inferred, refused


def asked(question, build_input):
    """What a shape function learns by `question` of the input that `build_input` makes."""
    answers = []
    probe = define(["x: T"], attrs=["T: type"], shape_fn=lambda c: answers.append(question(c)))
    with fx.Graph():
        probe(build_input())
    return answers[0]


def test_a_shape_function_computes_with_named_dimensions_and_attrs():
    def shape_fn(c):
        rows, columns = c.input(0).with_rank(2)
        c.set_output(0, [rows * c.get_attr("times") + 1, columns // 2])

    tile = define(["x: float"], ["y: float"], ["times: int = 3"], shape_fn=shape_fn)
    assert inferred(tile, ["n", "4*m"]) == "[3*n+1, 2*m]"


@pytest.mark.parametrize("shape_fn", [None, lambda c: None])
def test_an_output_left_unset_has_an_unknown_rank(shape_fn):
    assert inferred(define(["x: float"], ["y: float"], shape_fn=shape_fn), [2]) == "[...]"


def test_input_value_gives_a_constant_of_any_type_read_only():
    value = asked(lambda c: c.input_value(0), lambda: fx.constant([0.5, 2]))
    assert_same(value, np.float32([0.5, 2]))
    assert not value.flags.writeable


def test_input_value_follows_arithmetic_on_shapes():
    value = asked(lambda c: c.input_value(0), lambda: fx.shape(fx.placeholder("bool", [2, 5])) * 2)
    assert_same(value, np.int32([4, 10]))


def test_input_value_is_none_unless_all_is_known_and_input_dims_gives_the_rest():
    value, dims = asked(
        lambda c: (c.input_value(0), c.input_dims(0)),
        lambda: fx.shape(fx.placeholder("bool", ["n", None, 5])),
    )
    assert (value, fx.Shape(dims)) == (None, ["n", None, 5])


def test_a_value_that_would_wrap_around_is_not_followed():
    assert asked(lambda c: c.input_value(0), lambda: fx.constant(100, "int8") * 2) is None


@pytest.mark.parametrize(
    ("shape_fn", "error", "saying"),
    [
        (lambda c: c.input(1), fx.OutOfRangeError, "there is no input 1: the node has 1"),
        (lambda c: c.input_value(-1), fx.OutOfRangeError, "there is no input -1"),
        (lambda c: c.set_output(1, []), fx.OutOfRangeError, "there is no output 1"),
        (lambda c: c.set_output(0, [-1]), fx.InvalidArgumentError, "a dimension cannot be -1"),
        (lambda c: c.get_attr("sise"), fx.NotFoundError, "did you mean 'size'"),
        (lambda c: c.input(0), fx.InvalidArgumentError, "it calls c.set_output"),
        (lambda c: 1 // 0, fx.UnknownError, "ZeroDivisionError"),
    ],
)
def test_a_failing_shape_function_fails_the_build_of_its_node(shape_fn, error, saying):
    broken = define(["x: float"], ["y: float"], ["size: int = 1"], shape_fn=shape_fn)
    with fx.Graph() as g, refused(saying, error) as caught:
        broken(1.0, name="broken")
    assert (caught.value.phase, caught.value.node_name, g.nodes) == ("build", "broken", ())


def test_a_shape_function_must_be_callable():
    with refused("shape_fn must be a function"):
        define(shape_fn=[2, 3])
    with refused("shape_fn must be a function"):
        fx.op(shape_fn=[2, 3])(lambda: None)
