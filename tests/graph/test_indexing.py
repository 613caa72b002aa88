import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import flowexec as fx
from support.ops import assert_same, compute, inferred, refused, run

CUBE = np.arange(24).reshape(2, 3, 4)


@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
def test_any_basic_index_selects_what_numpy_selects(data, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    assert_same(compute(lambda x: x[key], array), array[key])


@pytest.mark.parametrize(
    "key",
    [np.s_[-(10**30) : 10**30], np.s_[:: -(10**30)], np.s_[np.uint8(1), np.array(2)], np.s_[()]],
)
def test_huge_bounds_and_numpy_integers_index_as_in_numpy(key):
    assert_same(compute(lambda x: x[key], CUBE), CUBE[key])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_scalar_tensors_serve_as_positions_and_bounds(dtype):
    with fx.Graph():
        i = fx.placeholder(dtype, [])
        picked = fx.constant(CUBE)[i, i:, :: i + 1]
    assert picked.shape.rank == 2
    assert_same(run(picked, {i: 1}), CUBE[1, 1:, ::2])


def test_a_fed_position_counts_from_the_end_and_is_checked():
    with fx.Graph():
        i = fx.placeholder("int32", [])
        picked = fx.constant(CUBE)[i]
    assert_same(run(picked, {i: -1}), CUBE[-1])
    with refused("index 2 is out of range for a dimension of 2"):
        run(picked, {i: 2})


@pytest.mark.parametrize(
    ("key", "want"),
    [
        (np.s_[:, 0], "[n]"),
        (np.s_[::-1, None, 1:], "[n, 1, 3]"),
        (np.s_[..., ::3], "[n, 2]"),
        (np.s_[:2], "[min(n, 2), 4]"),
        (np.s_[7], "[4]"),
    ],
)
def test_a_slice_has_its_size_in_terms_of_the_names(key, want):
    assert inferred(lambda x: x[key], ["n", 4]) == want


@pytest.mark.parametrize(
    "key",
    [0.5, "a", [0.0], [None], np.array(0.0), np.array([]), 1j],
    ids=str,
)
def test_other_kinds_of_index_are_refused_with_what_works(key):
    with refused("use integers, masks, slices, ... or None"):
        inferred(lambda x: x[key], [3])


def test_a_bound_must_be_one_integer():
    for select in (lambda x: x[:1.0], lambda x: x[x:], lambda x: x[:: x[0] > 0]):
        with refused("use ints, scalar integer tensors or None"):
            inferred(select, [3], dtype="int32")
