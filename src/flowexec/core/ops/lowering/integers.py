"""This module defines symbolic integers, whose values are known only when compiled code is called.

They stand for sizes, strides, offsets, addresses and loop counters. An `Int` is a Python int or an
`Expr`, which is a polynomial over *atoms*. An atom is a variable, or an operation such as `min` on
other `Int`s. A *flag* is an `Int` that is 0 or 1.

These differ from the sizes of `core.types.dims`, which are shown to users and may become unknown.
An `Expr` is compiled, so it is always exact, and it is simplified without a search for proofs.
`a == b` is true only if both have the same form. To compare their values in the call, use `equal`.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeAlias

from flowexec.core.types.dtypes import DType

Operator: TypeAlias = Literal[
    "variable", "same", "divide", "min", "max", "less", "equal", "select", "sqrt"
]
# This maps each product of atoms, sorted in the order that they were made, to its coefficient.
Terms: TypeAlias = dict[tuple["Atom", ...], int]

LARGEST = 2**63 - 1
# A larger polynomial is wrapped in one "same" atom, so that repeated products stay bounded.
_MOST_TERMS, _HIGHEST_DEGREE = 16, 8

_numbers = itertools.count()
# The layers of a model ask for the same expressions again and again.
_cached = functools.lru_cache(maxsize=512, typed=True)


class Unsupported(Exception):
    """The node cannot be compiled, so it must run on its NumPy kernel."""


class Atom:
    """A variable or an operation, whose value lies between `low` and `high` inclusive.

    Its `number` is higher than that of any atom in its operands. `is_fixed` says that its value
    depends only on the call's inputs, so that it can be computed at the start of the call.
    """

    __slots__ = ("__weakref__", "high", "is_fixed", "low", "number", "operands", "operator")

    def __init__(
        self, operator: Operator, operands: tuple[Int, ...], low: int, high: int, is_fixed: bool
    ) -> None:
        self.operator, self.operands = operator, operands
        self.low, self.high, self.is_fixed = low, high, is_fixed
        self.number = next(_numbers)

    def __lt__(self, other: Atom) -> bool:
        return self.number < other.number


class Expr:
    """A polynomial that is not constant. `+`, `-`, `*`, `//` and `%` work as they do on ints.

    Using it where Python needs a number, as in `if x` or `x < y`, raises `Unsupported`.
    """

    __slots__ = ("_bounds", "_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None

    def __eq__(self, other: object) -> bool:
        return type(other) is Expr and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(factor), *(f"{x.operator}{x.number}" for x in atoms)])
            for atoms, factor in self.terms.items()
        )

    def _needs_a_number(self, *others: object) -> NoReturn:
        raise Unsupported("it needs a number that is known only in the call")

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_a_number

    def __add__(self, other: Int) -> Int:
        return self if other == 0 else _sum(self.terms.copy(), _terms(other).items())

    def __mul__(self, other: Int) -> Int:
        if not isinstance(other, Expr):
            if other in (0, 1):
                return self if other else 0
            return Expr({atoms: factor * other for atoms, factor in self.terms.items()})
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _sum({}, [(tuple(sorted(a + b)), x * y) for (a, x), (b, y) in pairs])

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return _divide(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return _divide(other, self)

    def __mod__(self, other: Int) -> Int:
        return self - _divide(self, other) * other

    def __rmod__(self, other: Int) -> Int:
        return other - _divide(other, self) * self

    __radd__, __rmul__ = __add__, __mul__


Int: TypeAlias = int | Expr

# Atoms are interned, so `==` on expressions can compare their atoms by identity.
_atoms: weakref.WeakValueDictionary[Any, Atom] = weakref.WeakValueDictionary()


def variable(low: int = -LARGEST - 1, high: int = LARGEST, *, is_fixed: bool) -> Expr:
    """Return a new integer, whose value a statement of the program will set."""
    return Expr({(Atom("variable", (), low, high, is_fixed),): 1})


def range_of(dtype: DType) -> tuple[int, int]:
    """Return the lowest and the highest value of a bool or a signed integer."""
    high = LARGEST >> (64 - 8 * dtype.itemsize)
    return (0, 1) if dtype.kind == "b" else (-high - 1, high)


def atoms_of(x: Int) -> Iterable[Atom]:
    return itertools.chain.from_iterable(x.terms) if isinstance(x, Expr) else ()


def is_atom(x: Expr) -> bool:
    """Return whether `x` is one variable or operation, rather than a sum or a product."""
    return [(len(atoms), factor) for atoms, factor in x.terms.items()] == [(1, 1)]


def is_fixed(*values: Int) -> bool:
    """Return whether all of `values` depend only on the call's inputs."""
    return all(atom.is_fixed for x in values for atom in atoms_of(x))


def bounds(x: Int) -> tuple[int, int]:
    """Return a lower and an upper bound on `x`, both inclusive."""
    if not isinstance(x, Expr):
        return x, x
    if x._bounds is None:
        lowest = highest = 0
        for atoms, factor in x.terms.items():
            low = high = factor
            for atom in atoms:
                corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                low, high = min(corners), max(corners)
            lowest, highest = lowest + low, highest + high
        x._bounds = lowest, highest
    return x._bounds


@_cached
def less(a: Int, b: Int) -> Int:
    """Return the flag `a < b`."""
    low, high = bounds(b - a)
    return 1 if low > 0 else 0 if high <= 0 else _atom("less", (a, b), 0, 1)


def at_most(a: Int, b: Int) -> Int:
    """Return the flag `a <= b`."""
    return 1 - less(b, a)


@_cached
def equal(a: Int, b: Int) -> Int:
    """Return the flag `a == b`."""
    if a == b:
        return 1
    low, high = bounds(a - b)
    return 0 if low > 0 or high < 0 else _atom("equal", (a, b), 0, 1)


@_cached
def select(flag: Int, then: Int, otherwise: Int) -> Int:
    """Return `then` if `flag` is set, and `otherwise` if it is not."""
    if not isinstance(flag, Expr):
        return then if flag else otherwise
    if then == otherwise:
        return then
    lows, highs = zip(bounds(then), bounds(otherwise), strict=True)
    return _atom("select", (flag, then, otherwise), min(lows), max(highs))


@_cached
def minimum(a: Int, b: Int) -> Int:
    low, high = bounds(b - a)
    if low >= 0 or high <= 0:
        return a if low >= 0 else b
    return _atom("min", (a, b), *map(min, bounds(a), bounds(b)))


@_cached
def maximum(a: Int, b: Int) -> Int:
    low, high = bounds(b - a)
    if low >= 0 or high <= 0:
        return b if low >= 0 else a
    return _atom("max", (a, b), *map(max, bounds(a), bounds(b)))


def sqrt(x: Int) -> Int:
    """Return the approximate square root of `x`, rounded down, or 0 if `x` is negative."""
    return _atom("sqrt", (x,), 0, LARGEST) if isinstance(x, Expr) else math.isqrt(max(x, 0))


@_cached
def ceiling(count: Int, step: Int) -> Int:
    """Return `count / step` rounded up, for a positive `step`. A `step` of 0 cannot trap."""
    return _divide(count + step - 1, step)


def product(factors: Iterable[Int]) -> Int:
    return math.prod(factors)


@_cached
def _divide(a: Int, b: Int) -> Int:
    """Return `a // b`. If `b` is 0, the result is meaningless but the division does not trap."""
    if a == 0 or b == 1:
        return a
    if a == b:
        return 1
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    whole: Terms = {}
    rest = _terms(a).copy()
    if len(_terms(b)) == 1:  # The terms that are multiples of the divisor are divided exactly.
        [(divisors, by)] = _terms(b).items()
        for atoms, factor in _terms(a).items():
            if factor % by == 0 and (left := _without(atoms, divisors)) is not None:
                whole[left] = rest.pop(atoms) // by
    part = _sum(rest, ())
    if isinstance(part, int) and (isinstance(b, int) or part == 0):
        return _sum(whole, ()) + (part and part // b)
    low, high = bounds(part)
    if low < 0 or bounds(b)[0] < 0:
        low, high = -LARGEST - 1, LARGEST
    else:
        low, high = (low // b, high // b) if isinstance(b, int) else (0, high)
    return _sum(whole, ()) + (low if low == high else _atom("divide", (part, b), low, high))


def _without(atoms: tuple[Atom, ...], divisors: tuple[Atom, ...]) -> tuple[Atom, ...] | None:
    """Return the product `atoms` divided by the product `divisors`, or None if that is inexact."""
    left = list(atoms)
    for atom in divisors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _terms(x: Int) -> Terms:
    return x.terms if isinstance(x, Expr) else {(): x} if x else {}


def _sum(terms: Terms, more: Iterable[tuple[tuple[Atom, ...], int]]) -> Int:
    """Return the sum of `terms` and `more`. The caller must not use `terms` afterwards."""
    for atoms, factor in more:
        if total := terms.get(atoms, 0) + factor:
            terms[atoms] = total
        else:
            del terms[atoms]
    if not (degree := max(map(len, terms), default=0)):
        return terms.get((), 0)
    result = Expr(terms)
    if len(terms) > _MOST_TERMS or degree > _HIGHEST_DEGREE:
        return _atom("same", (result,), *bounds(result))
    return result


def _atom(operator: Operator, operands: tuple[Int, ...], low: int, high: int) -> Expr:
    # The key holds the atoms' numbers. If it held the atoms, it would keep them alive, and a chain
    # of atoms could be freed only one link at a time.
    key = operator, *map(_key, operands)
    if (atom := _atoms.get(key)) is None:
        # Arithmetic that overflows ends the call, so no value lies outside these bounds.
        low, high = max(low, -LARGEST - 1), min(high, LARGEST)
        atom = _atoms[key] = Atom(operator, operands, low, high, is_fixed(*operands))
    return Expr({(atom,): 1})


def _key(x: Int) -> object:
    if not isinstance(x, Expr):
        return x
    return frozenset([(factor, *[a.number for a in atoms]) for atoms, factor in x.terms.items()])


def all_of(flags: Iterable[Int]) -> Int:
    """Return the flag that says whether every one of `flags` is set."""
    return functools.reduce(minimum, [1, *flags])
