import numpy as np
import pytest

from flowexec import Shape
from flowexec.core.types.shapes import broadcast
from support.ops import refused


def test_a_shape_reports_what_is_known_of_it():
    shape = Shape(["batch", None, 3])
    assert (str(shape), repr(shape)) == ("[batch, ?, 3]", "Shape([batch, ?, 3])")
    assert (shape.rank, shape.as_list(), shape.names) == (3, [None, None, 3], {"batch"})
    assert (shape[-1], shape[1:], shape.is_static) == (3, [None, 3], False)


def test_an_unknown_rank_is_not_a_scalar():
    unknown, scalar = Shape(None), Shape([])
    assert (unknown.rank, str(unknown), unknown[2], unknown.size) == (None, "[...]", None, None)
    assert (scalar.rank, str(scalar), scalar.as_list(), scalar.size) == (0, "[]", [], 1)
    with refused("the rank of this shape is unknown"):
        unknown.as_list()


def test_a_shape_equals_any_spelling_of_it():
    assert Shape(np.array([2, 3])) == (2, 3) == Shape(iter([2, 3]))
    assert Shape(["2*n"]) == ["n+n"]
    assert Shape([2]) != [2.5]
    assert len({Shape(["n"]), Shape(["n"]), Shape(["m"])}) == 2


@pytest.mark.parametrize(
    ("dims", "size"),
    [([2, 3], "6"), (["n", 2, "m"], "2*m*n"), ([None, 2], "None"), ([None, 0], "0")],
)
def test_size_is_the_product_of_the_dimensions(dims, size):
    assert str(Shape(dims).size) == size


@pytest.mark.parametrize("value", [3, "batch", np.array(3), {2, 3}, {"n": 2}])
def test_only_an_ordered_list_is_a_shape(value):
    with refused("a shape is a list of dimensions or None"):
        Shape(value)


def test_a_rank_that_numpy_cannot_hold_is_refused():
    with refused("at most 64 dimensions"):
        Shape([1] * 65)


def test_with_rank_fills_in_or_refuses():
    assert Shape(None).with_rank(2) == [None, None]
    with refused("expected rank 1, got shape [2, 3]"):
        Shape([2, 3]).with_rank(1)


def test_merging_keeps_the_more_precise_of_each_pair():
    assert Shape([None, "n", "n", 2]).merge(["m", 3, "k", None]) == ["m", 3, "n", 2]
    assert Shape(None).merge([2]) == Shape([2]).merge(None) == [2]


@pytest.mark.parametrize(("a", "b"), [([2], [3]), ([2], [2, 1]), (["2*n"], [3])])
def test_merging_refuses_a_proven_clash(a, b):
    with refused("do not match"):
        Shape(a).merge(b)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ([2, 1, 4], [3, 1], [2, 3, 4]),
        (["n"], ["n"], ["n"]),
        (["n"], ["m"], [None]),
        (["n"], [None], [None]),
        (["n", 1], [1, "m"], ["n", "m"]),
        (["n"], [3], [3]),
        (["n"], [0], [0]),
        (["2*n"], ["m"], ["2*n"]),
        (None, [3], None),
        ([], None, None),
    ],
)
def test_broadcasting_claims_only_what_every_run_bears_out(a, b, result):
    assert broadcast(Shape(a), Shape(b)) == broadcast(Shape(b), Shape(a)) == Shape(result)


@pytest.mark.parametrize(("a", "b"), [([2], [3]), ([0], [2]), (["2*n"], [3])])
def test_broadcasting_refuses_a_proven_clash(a, b):
    with refused("do not broadcast"):
        broadcast(Shape(a), Shape(b))
