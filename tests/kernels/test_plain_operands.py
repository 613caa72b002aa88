"""A builder that adds several nodes treats plain operands as one that adds a single node does."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import assert_same, compute, refused, run


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (lambda two: fx.einsum("i,i,->", [1, 2], [3, 4], two), 22),
        (lambda two: fx.clip([1, 5], 0, two), [1, 2]),
        (lambda two: fx.arange(np.int64(0), two), [0, 1]),
        (lambda two: fx.one_hot(0, 2, on_value=np.float32(1), off_value=two), [1, 2]),
        (lambda two: fx.pad([1], 1, constant_values=two), [2, 1, 2]),
    ],
)
def test_they_take_the_dtype_of_a_tensor_that_comes_after_them(build, want):
    assert_same(compute(build, np.float64(2)), np.float64(want))


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (lambda: fx.clip([1, 5], 0, 1.5), [1, 1.5]),
        (lambda: fx.einsum("i,i,i->", [1], [3], [0.5]), 1.5),
        (lambda: fx.conv2d_transpose([[[[3]]]], [[[[0.5]]]]), [[[[1.5]]]]),
        (lambda: fx.softmax([[1, 2], [1, 2]], axis=0), [[0.5, 0.5]] * 2),
    ],
)
def test_python_ints_become_floats_where_floats_are_needed(graph, build, want):
    assert_same(run(build()), np.float32(want))


@pytest.mark.parametrize(
    "build",
    [
        fx.sum,
        fx.transpose,
        fx.flip,
        fx.unique,
        fx.real,
        lambda x: fx.argmax(x, keepdims=True),
        lambda x: fx.cast(x, "int8"),
        lambda x: fx.clip(x, 1, 2),
        lambda x: fx.full([2, 2], x),
        lambda x: fx.pad(x, 1),
        lambda x: fx.softmax(x, 0),
        lambda x: fx.split(x, 2)[1],
        lambda x: fx.take(x, [1], 0),
        lambda x: fx.tile(x, 2),
        lambda x: fx.top_k(x, 1)[0],
        lambda x: fx.unstack(x)[1],
        lambda x: fx.where(x, 1, 2),
    ],
)
def test_a_list_with_tensors_in_it_is_stacked(graph, build):
    mixed = [[0, 3], [fx.constant(2.5), 1]]
    assert_same(run(build(mixed)), run(build(fx.constant([[0, 3], [2.5, 1]]))))


def test_text_is_no_condition(graph):
    with refused("the condition must hold bools or numbers, not objects"):
        fx.where(["yes", ""], 1, 2)
