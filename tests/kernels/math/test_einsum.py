import numpy as np
import pytest

import flowexec as fx
from support.ops import (
    COMPLEX,
    FLOATS,
    assert_close,
    assert_refused,
    assert_same,
    compute,
    inferred,
    raw,
    refused,
    sample,
    widened,
)

# A digit stands for an axis of that size under an ellipsis.
SIZES = {"i": 2, "j": 3, "k": 4, "b": 5, "B": 6, "z": 0, "1": 1, "2": 2, "3": 3}


def einsum(equation):
    return lambda *xs: fx.einsum(equation, *xs)


@pytest.mark.parametrize(
    ("equation", "axes"),
    [
        *[
            (equation, equation.partition("->")[0].replace(" ", ""))
            for equation in [
                *("ij->ji", "ijk->kj", "ij->", "->", "ii->i", "ii", "iji->j", "ji", "iB"),
                *("ij,jk->ik", "ij,kj->ki", "i,i->", "i,j->ji", "ij,ij->ij", ",i->i", "ij,j"),
                *("bij,bjk->kib", "bij,jk->bik", "ij,kb->ib", "iij,jkk->ik", "ijk,kjb->ib"),
                *("biBk,bjBk->bBij", "iz,zk->ik", "zij,zjk->zik", "z,i->i", "ij, jk -> ik"),
                *("ij,jk,kb->ib", "i,i,i->", "ij,k,j,kb", "ij,ij,jk->ji"),
            ]
        ],
        ("...ij,...jk->...ik", "31ij,2jk"),
        ("i...,...i->...", "i3,21i"),
        ("i...j->j...i", "i23j"),
        ("...ii->...i", "3ii"),
        ("...i,j", "3i,j"),
        ("i->...i", "i"),
        ("...i,ij,...j->...", "3i,ij,21j"),
    ],
)
def test_einsum_equals_numpys(equation, axes):
    xs = [
        sample("int32", [SIZES[label] for label in term], seed)
        for seed, term in enumerate(axes.split(","))
    ]
    assert_same(compute(einsum(equation), *xs), np.einsum(equation, *xs))


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_einsum_keeps_its_dtype(dtype):
    x, y = sample(dtype, (5, 2, 3)), sample(dtype, (4, 3), seed=1)
    want = np.einsum("bij,kj->ki", widened(x), widened(y))
    assert_close(compute(einsum("bij,kj->ki"), x, y), want, dtype)


def test_a_label_repeated_in_the_output_makes_a_diagonal():
    x = sample("int64", (2, 3))
    assert_same(compute(raw("Einsum", equation=b"ij->ii"), x), np.diag(x.sum(1)))


def test_einsum_keeps_names():
    heads = ["batch", "seq", 4, 8]
    assert inferred(einsum("bqhd,bkhd->bhqk"), heads, heads) == "[batch, 4, seq, seq]"
    assert inferred(einsum("...d,de->...e"), heads, None) == "[batch, seq, 4, ?]"
    assert inferred(einsum("ij,jk->ki"), None, [3, 4]) == "[4, ?]"
    assert inferred(einsum("...i,...i->..."), None, [3, 4]) == "[...]"


@pytest.mark.parametrize(
    ("equation", "shapes", "saying"),
    [
        ("ij,jk->ik", [(2, 1), (3, 4)], "the label 'j' is both 1 and 3"),
        ("ii->i", [(2, 3)], "the label 'i' is both 2 and 3"),
        ("ij->i", [(2, 3, 4)], "the labels 'ij' do not fit rank 3"),
        ("...ij->...", [(2,)], "the labels '...ij' do not fit rank 1"),
        ("...i->i", [(2, 3)], "... stands for [2], so the output needs one too"),
        ("...,...->...", [(2,), (3,)], "do not broadcast"),
    ],
)
def test_shapes_must_fit_the_equation(equation, shapes, saying):
    assert_refused(einsum(equation), *map(np.ones, shapes), saying=saying)


@pytest.mark.parametrize(
    ("build", "count", "saying"),
    [
        (einsum("ij->k"), 1, "the output label 'k' is in no input"),
        (einsum("i,i->i"), 1, "is for 2 inputs, but there are 1"),
        (einsum("i..->i"), 1, "must be one ellipsis"),
        (fx.einsum, 2, "the equation comes first"),
        (raw("Einsum", equation="ij"), 1, "must have one '->'"),
        (raw("Einsum", equation="i,i,i->i"), 3, "takes one or two inputs"),
    ],
)
def test_a_bad_equation_is_refused(build, count, saying):
    with refused(saying):
        inferred(build, *[None] * count)
