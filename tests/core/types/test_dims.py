import itertools
import operator
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowexec.core.types import dims as d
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
        ("in + out", "in+out"),
        ("max(0, n - 1)", "max(n-1, 0)"),
        ("max(max(n-1, 0)-1, 0)", "max(n-2, 0)"),
        ("max(min(n, 5)-2, 0)", "min(max(n-2, 0), 3)"),
        ("min(3, max(n, 2)-2)", "min(max(n-2, 0), 3)"),
        ("min(n, 2) + max(n-2, 0)", "n"),
        ("n + m - max(n, m)", "min(m, n)"),
        ("max(n, 0)", "n"),
        ("(h-1)//2 + 1", "(h+1)//2"),
        ("h - h//2", "(h+1)//2"),
        ("((h+1)//2+1)//2", "(h+3)//4"),
        ("(4*n+2)//2", "2*n+1"),
        ("(n+1)//2 + n//2", "n"),
        ("(max(n-1, 0)+1)//2", "n//2"),
        ("2*(n//2) + n%2", "n"),
        ("n - 3*(n//3)", "n%3"),
        ("(2*n+1)%2", "1"),
        ("n*m//m", "n"),
        ("n%m", "n%m"),
        ("(n+m-1)//m", "(m+n-1)//m"),
        ("-(-n//m)", "(m+n-1)//m"),
        ("-(-1//n)", "1"),
        ("(w+1)//2 * 64 * ((h+1)//2)", "64*((h+1)//2)*((w+1)//2)"),
        ("min(w, 9)*min(h, 9)", "min(h, 9)*min(w, 9)"),
        ("-n+512", "512-n"),
    ],
)
def test_a_dimension_has_one_form_however_it_was_written(written, shown):
    assert d.show(d.as_dim(written)) == shown


@pytest.mark.parametrize("written", [1.0, True, np.array(1.5), np.array([1, 2]), [1], b"n"])
def test_only_ints_names_and_none_are_dimensions(written):
    with refused("a dimension is an int, a name or None"):
        d.as_dim(written)


@pytest.mark.parametrize(
    "written", ["", "n/2", "batch size", "2n", "n+", "n**2", "abs(n)", "max(n)", "n//0", "n.x+1"]
)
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


def test_operators_take_numpy_integers_and_leave_other_operands_to_them():
    results = n + np.int64(1), np.int32(2) * n, 7 // (n + 1), -n % 2
    assert list(map(str, results)) == ["n+1", "2*n", "7//(n+1)", "n%2"]
    assert n.__add__("1") is NotImplemented


def test_a_polynomial_that_keeps_growing_becomes_unknown():
    dim = n + m
    for _ in range(20):
        dim = d.multiply(dim, dim)
    assert dim is None


def test_a_size_of_a_tensor_is_known_not_to_be_negative_but_the_same_expression_elsewhere_is_not():
    assert d.maximum(d.as_size(n - 2), 0) == n - 2
    assert d.never_negative(d.as_size(n - 2) * m // 3)
    assert not d.never_negative((n - 2) * m // 3)
    assert str(d.maximum(n - 2, 0)) == "max(n-2, 0)"


def test_an_unknown_size_equals_only_itself_and_prints_as_unknown():
    one, other = d.new_unknown(), d.new_unknown()
    assert (2 * one) // one == 2
    assert one != other
    assert [str(one + n), d.is_unknown(one + n), d.most_precise(one, n)] == ["?", True, n]


OPERATIONS = {
    d.add: operator.add,
    d.subtract: operator.sub,
    d.multiply: operator.mul,
    d.minimum: min,
    d.maximum: max,
    d.floor_divide: operator.floordiv,
    d.remainder: operator.mod,
}
GRID = [{"n": a, "m": b} for a in (0, 1, 2, 3, 4, 5, 7, 12, 101) for b in (0, 1, 2, 5, 64)]


def random_size(rng, depth):
    """Return an expression, and its value at each point of the grid, or None if it has none."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice(["n", "n", "m", rng.randint(-3, 6)])
        if isinstance(leaf, int):
            return leaf, [leaf] * len(GRID)
        return d.named(leaf), [sizes[leaf] for sizes in GRID]
    operation, plain = rng.choice(list(OPERATIONS.items()))
    (a, xs), (b, ys) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    divides = operation in (d.floor_divide, d.remainder)
    if divides and rng.random() < 0.8:
        ys = [b := rng.choice([2, 2, 3, 4, 8, -2])] * len(GRID)
    values = [
        None if None in (x, y) or (divides and y == 0) else plain(x, y)
        for x, y in zip(xs, ys, strict=True)
    ]
    return operation(a, b), values


@pytest.mark.parametrize("seed", range(8))
def test_a_size_and_its_text_have_the_value_of_the_arithmetic_that_made_it(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(60):
        dim, values = random_size(rng, 4)
        points = [(sizes, x) for sizes, x in zip(GRID, values, strict=True) if x is not None]
        if dim is None or not points:
            continue
        checked += 1
        text = compile(str(dim), "<size>", "eval")
        for sizes, value in points:
            assert d.substitute(dim, sizes) == value == eval(text, dict(sizes)), (dim, sizes)
        assert not d.never_negative(dim) or min(x for _, x in points) >= 0, dim
        assert not any(d.provably_differ(dim, x) for _, x in points), dim
        assert pickle.loads(pickle.dumps(dim)) == dim
    assert checked > 40
