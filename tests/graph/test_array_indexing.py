import random

import numpy as np
import pytest

import flowexec as fx
from support.ops import DTYPES, assert_same, compute, inferred, refused, run, sample

CUBE = np.arange(24).reshape(2, 3, 4)


def random_key(rng, shape):
    """A key with at least one array in it. Its arrays broadcast to `common`."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    common = [rng.choice([1, 2, 3]) for _ in range(rng.randint(1, 2))]

    def positions(size):
        sizes = [rng.choice([1, n, n]) for n in common[rng.randrange(len(common)) :]]
        dtype = rng.choice(["int8", "int32", "int64", "uint8"])
        return numbers.integers(-size * (dtype != "uint8"), size, sizes).astype(dtype)

    def mask(sizes):
        count = np.prod(sizes, dtype=int)
        return (numbers.permutation(count) < (common[-1] if count >= common[-1] else 1)).reshape(
            sizes
        )

    key, axis = [], 0
    while axis < len(shape):
        kind = rng.choice(["array", "array", "mask", "int", "slice", "slice", "new", "ellipsis"])
        used = 1
        if kind == "array":
            key.append(positions(shape[axis]))
        elif kind == "mask":
            used = rng.randint(0, 2)
            key.append(np.asarray(mask(shape[axis : axis + used])))
        elif kind == "int":
            key.append(rng.randrange(-shape[axis], shape[axis]))
        elif kind == "slice":
            key.append(rng.choice(np.s_[:, :, 1:, ::-2, :-1]))
        elif kind == "new" or any(item is ... for item in key):
            used = 0
            key.append(None)
        else:
            used = rng.randint(0, 2)
            key.append(...)
        axis += used
    if not any(item is ... for item in key):
        key = key[: rng.randint(1, len(key))]
    return key if any(isinstance(item, np.ndarray) for item in key) else random_key(rng, shape)


@pytest.mark.parametrize("seed", range(20))
def test_any_key_with_arrays_selects_what_numpy_selects(seed):
    rng = random.Random(seed)
    for _ in range(25):
        shape = rng.sample([1, 2, 3, 4, 5], rng.randint(1, 4))
        array, key, feeds = sample("float32", shape), random_key(rng, shape), {}

        def fed(value, feeds=feeds):
            value = np.asarray(value)
            tensor = fx.placeholder(
                value.dtype, [rng.choice([n, None, f"n{n}"]) for n in value.shape]
            )
            feeds[tensor] = value
            return tensor

        def spelt(item):
            if not isinstance(item, np.ndarray | int):
                return item
            return rng.choice([fed, fed, np.asarray, lambda x: np.asarray(x).tolist()])(item)

        with fx.Graph() as g:
            picked = fed(array)[tuple(map(spelt, key))]
        want = array[tuple(key)]
        with fx.Session(g, optimize=bool(seed % 2)) as session:
            assert_same(session.run(picked, feeds), want)
        claims = zip(picked.shape.as_list(), want.shape, strict=True)
        assert all(claim in (None, size) for claim, size in claims), key


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[]],
        np.s_[:, [], 1],
        np.s_[0, :, [1, 2, 3]],
        np.s_[:, [0], ..., [1]],
        np.s_[range(2), (2, 0)],
        np.s_[True],
        np.s_[:, False],
        np.s_[np.array([1], ">i2")],
        np.s_[CUBE > 99],
    ],
    ids=lambda key: str(key)[:30],
)
def test_plain_keys_give_a_static_shape_for_any_dtype(key):
    for dtype in DTYPES[-3:]:
        x = sample(dtype, CUBE.shape)
        with fx.Graph():
            picked = fx.constant(x)[key]
        assert picked.shape == x[key].shape
        assert_same(run(picked), x[key])


def test_a_list_may_hold_tensors():
    assert_same(compute(lambda x, i: x[:, [[i, 0], [1, -i]]], CUBE, 2), CUBE[:, [[2, 0], [1, -2]]])


@pytest.mark.parametrize(
    "select",
    [lambda x, i: x[i], lambda x, i: x[..., i, :], lambda x, i: x[i, i], lambda x, i: x[1:, i]],
)
@pytest.mark.parametrize("indices", [-1, [[1], [-2]]])
def test_ranks_may_be_unknown_where_no_axis_has_to_move(select, indices):
    with fx.Graph():
        x, i = fx.placeholder("int64"), fx.placeholder("int32")
        assert_same(run(select(x, i), {x: CUBE, i: indices}), select(CUBE, np.array(indices)))


def test_a_rank_that_is_needed_is_asked_for():
    for select in (lambda x: x[:, [0], [0]], lambda x: x[x > 0]):
        with refused("pin it with fx.ensure_shape"):
            inferred(select, None)


@pytest.mark.parametrize(
    ("select", "want"),
    [
        (lambda x, i: x[i], "[k, seq, 8]"),
        (lambda x, i: x[:, i, i], "[batch, k]"),
        (lambda x, i: x[i, :, 0], "[k, seq]"),
        (lambda x, i: x[:, i[:, None], [0, 1]], "[batch, k, 2]"),
        (lambda x, i: x[x[..., 0] > 0], "[Where.n, 8]"),
    ],
)
def test_names_survive(select, want):
    with fx.Graph():
        x, i = fx.placeholder("float32", ["batch", "seq", 8]), fx.placeholder("int32", ["k"])
        assert str(select(x, i).shape) == want


@pytest.mark.parametrize("index", [3, -4, -7, 2**62, -(2**63)])
@pytest.mark.parametrize("select", [lambda x, i: x[:, i], lambda x, i: x[[0], i]])
def test_an_index_out_of_range_is_quoted_as_it_was_given(select, index):
    saying = f"index {index} is out of range for a dimension of 3"
    with fx.Graph():
        with refused(saying):
            select(fx.constant(CUBE), [0, index])
        x, i = fx.placeholder("int64", [None] * 3), fx.placeholder("int64", [None])
        for indices in (i, [0, index]):
            with refused(saying):
                run(select(x, indices), {x: CUBE, i: [0, index]})


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    with refused("out of range"):
        compute(lambda x, i: x[i], CUBE, np.uint64([2**64 - 1]))


@pytest.mark.parametrize("length", [0, 1, 2, 4])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_mask_of_the_wrong_length_is_refused_at_build_or_in_the_run(length, optimize):
    mask, saying = np.arange(length) == 0, f"a mask of size {length} cannot index a dimension of 3"
    with fx.Graph() as g:
        with refused(saying):
            fx.constant(CUBE)[:, mask]
        x, fed = fx.placeholder("int64", [2, "n", 4]), fx.placeholder("bool", ["m"])
        picks = [x[:, mask], x[:, fed], fx.constant(CUBE)[:, fed], x[fx.stack([fed, fed])]]
    with fx.Session(g, optimize=optimize) as session:
        for picked in picks:
            with refused(saying):
                session.run(picked, {x: CUBE, fed: mask})


def test_a_mask_that_must_fit_costs_no_check():
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["n", 3])
        x[x > 0]
    assert "Assert" not in {node.op for node in g.nodes}


@pytest.mark.parametrize(
    ("key", "saying"),
    [
        (np.s_[[0, 1], [0, 1, 2]], "shapes [2] and [3] do not broadcast"),
        (np.s_[[0], 0, :, [0]], "4 indices are too many for shape [2, 3, 4]"),
        (np.s_[..., [0], ...], "only one ellipsis"),
        (np.s_[[[0], [1, 2]]], "is not an array"),
    ],
)
def test_a_bad_key_is_refused_and_adds_nothing(key, saying):
    with fx.Graph() as g:
        x = fx.constant(CUBE)
        with refused(saying):
            x[key]
    assert len(g.nodes) == 1
