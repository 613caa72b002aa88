import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowexec.core import dims as d
from support.ops import refused

n, m = d.named("n"), d.named("m")
ASSIGNMENTS = [{"n": a, "m": b} for a, b in itertools.product(range(5), repeat=2)]
polynomials = st.builds(lambda a, b, c, e: a * n * m + b * n + c * m + e, *[st.integers(-3, 4)] * 4)


@given(polynomials, polynomials)
def test_a_quotient_undoes_a_product_and_is_never_inexact(a, b):
    assert d.quotient(d.multiply(a, b), b) == (None if b == 0 else a)
    assert (result := d.quotient(a, b)) is None or d.multiply(result, b) == a


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (np.uint8(3), "3"),
        (np.array(3), "3"),
        (None, "?"),
        ("?", "?"),
        (" n * 2 + 1 ", "2*n+1"),
        ("seq*batch", "batch*seq"),
        ("n+n", "2*n"),
        ("0*n+4", "4"),
    ],
)
def test_a_dimension_has_one_form_however_it_was_written(written, shown):
    assert d.show(d.as_dim(written)) == shown


@pytest.mark.parametrize("written", [1.0, True, np.array(1.5), np.array([1, 2]), [1], b"n"])
def test_only_ints_names_and_none_are_dimensions(written):
    with refused("a dimension is an int, a name or None"):
        d.as_dim(written)


@pytest.mark.parametrize("written", ["", "n-1", "batch size", "2n", "n+"])
def test_malformed_text_is_refused_with_an_example(written):
    with refused("such as 2*n+1"):
        d.as_dim(written)


def test_minus_one_is_refused_with_advice():
    with refused("write None for an unknown one"):
        d.as_dim(-1)


@given(polynomials, polynomials, st.sampled_from(ASSIGNMENTS))
def test_arithmetic_agrees_with_arithmetic_on_the_sizes(a, b, sizes):
    x, y = d.substitute(a, sizes), d.substitute(b, sizes)
    assert [d.substitute(z, sizes) for z in (a + b, a - b, a * b)] == [x + y, x - y, x * y]


@given(polynomials, polynomials)
def test_dimensions_that_some_sizes_make_equal_are_never_said_to_differ(a, b):
    meet = any(d.substitute(a, sizes) == d.substitute(b, sizes) for sizes in ASSIGNMENTS)
    assert not (meet and d.provably_differ(a, b))


@pytest.mark.parametrize(
    ("a", "b"), [(2, 3), (n + 1, 0), (n + 1, n), (2 * n, 3), (2 * n + 1, 4 * m)]
)
def test_a_clash_is_proven_by_sign_or_by_divisibility(a, b):
    assert d.provably_differ(a, b)


def test_unknown_spreads_except_through_a_product_with_zero():
    assert [d.add(None, 1), d.multiply(n, None), d.multiply(None, 0)] == [None, None, 0]


def test_division_is_exact_or_unknown():
    assert (4 * n + 2) // 2 == 2 * n + 1
    assert [n // 2, (2 * n + 1) // 2, n // m] == [None] * 3


def test_a_polynomial_that_keeps_growing_becomes_unknown():
    dim = n + m
    for _ in range(20):
        dim = d.multiply(dim, dim)
    assert dim is None
