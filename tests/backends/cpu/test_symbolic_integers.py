"""Symbolic integers against Python's own: in their algebra, and on the register machine."""

import math
import operator
import random

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.lowering import integers as i
from flowexec.core.ops.lowering.integers import LARGEST, Expr, Unsupported, variable

OPERATORS = {
    "same": lambda a: a,
    "divide": lambda a, b: b and a // b,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "equal": lambda a, b: int(a == b),
    "select": lambda flag, a, b: a if flag else b,
}
# Each function on symbolic integers, with what it means on ints.
MEANINGS = [
    *[(op, op) for op in (operator.add, operator.sub, operator.mul) * 3],
    *[(op, op) for op in (operator.floordiv, operator.mod)],
    (i.minimum, min),
    (i.maximum, max),
    (i.less, operator.lt),
    (i.at_most, operator.le),
    (i.equal, operator.eq),
    (lambda a, b: i.select(i.less(a, 1), a, b), lambda a, b: a if a < 1 else b),
    (lambda a, b: i.ceiling(a, i.maximum(b, 1)), lambda a, b: -(-a // max(b, 1))),
    (lambda a, b: (a * b + 1) // b, lambda a, b: (a * b + 1) // b),
]
RANGES = [(0, LARGEST), (-LARGEST - 1, LARGEST), (1, 4), (-3, -1), (0, 1), (-(2**31), 2**31 - 1)]


def value_of(x, known):
    """`known` has the variables, and gains the other atoms."""
    if not isinstance(x, Expr):
        return x
    for atom in i.atoms_of(x):
        if atom not in known:
            known[atom] = OPERATORS[atom.operator](*[value_of(y, known) for y in atom.operands])
    return sum(factor * math.prod(map(known.get, atoms)) for atoms, factor in x.terms.items())


@pytest.mark.parametrize("seed", range(20))
def test_an_expression_has_the_value_that_ints_would_and_lies_within_its_bounds(seed):
    rng = random.Random(seed)
    for _ in range(30):
        pairs, known = [(n, n) for n in rng.sample([-3, -1, 0, 1, 2, 4, 6, 64], 3)], {}
        for low, high in rng.choices(RANGES, k=3):
            x = variable(low, high, is_fixed=True)
            [atom] = i.atoms_of(x)
            known[atom] = rng.randint(max(low, -9), min(high, 9))
            pairs.append((x, known[atom]))
        for _ in range(25):
            symbolic, plain = rng.choice(MEANINGS)
            (a, m), (b, n) = rng.choice(pairs[-4:]), rng.choice(pairs)
            try:
                want = int(plain(m, n))
            except ZeroDivisionError:
                continue
            if abs(want) < 2**20:
                low, high = i.bounds(x := symbolic(a, b))
                assert low <= value_of(x, known) == want <= high
                pairs.append((x, want))


def test_equal_expressions_have_one_form():
    a, b = variable(0, is_fixed=True), variable(0, is_fixed=True)
    assert (a + b) * (a - b) == a * a - b * b
    assert (a * b * 8) // (b * 2) == 4 * a
    assert (4 * a + 3) % 4 == 3
    assert i.minimum(a, b) - i.minimum(a, b) == 0
    assert i.at_most(0, a * b) == 1


def test_repeated_products_stay_small():
    x = sum(variable(0, is_fixed=True) for _ in range(4))
    for _ in range(30):
        x = x * x + 1
    assert len(x.terms) <= 16


@pytest.mark.parametrize("use", [bool, range, lambda x: x < 1, lambda x: [0, 1][x]])
def test_python_cannot_branch_on_one(use):
    with pytest.raises(Unsupported):
        use(variable(is_fixed=True))


def test_one_is_fixed_only_if_all_its_variables_are():
    early, late = variable(is_fixed=True), variable(is_fixed=False)
    assert i.is_fixed(i.maximum(early, 3) * early, 7)
    assert not i.is_fixed(i.maximum(early, late) + early)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * b - a,
        lambda a, b: a // b,
        lambda a, b: a % b,
        lambda a, b: a * 4 // 4,
        lambda a, b: (a + b) - b,
        lambda a, b: fx.where(a + 1 > a, a, b),
        lambda a, b: fx.maximum(fx.abs(a), -b),
        lambda a, b: fx.cast(fx.cast(a, "int32"), a.dtype) // 2,
    ],
)
def test_a_counter_divides_and_wraps_around_as_numpy_does(graph, session, formula, dtype):
    a, b = fx.placeholder(dtype, []), fx.placeholder(dtype, [])
    _, y = fx.while_loop(lambda n, _: n < 1, lambda n, x: (n + 1, formula(x, b)), (0, a))
    function, plain = session.compile(y, [a, b]), fx.Session(graph, optimize=False)
    assert "compiled control flow" in function.explain()
    assert "a fused loop" not in function.explain()
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = np.array([low, low + 1, -7, -1, 1, 2, 7, high // 2 + 2, high], dtype)
    for m in numbers:
        for n in numbers:
            assert function(m, n) == plain.run(y, {a: m, b: n}), (m, n)
