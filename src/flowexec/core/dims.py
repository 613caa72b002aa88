"""Dimensions: an int, a polynomial over names (`2*n`, `batch*seq`), or None for unknown.

A name stands for one size, zero or more, throughout a step.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from flowexec.core.errors import InvalidArgumentError

_Monomial: TypeAlias = tuple[str, ...]
_Terms: TypeAlias = tuple[tuple[_Monomial, int], ...]

# Chains of products could grow a polynomial without bound; past this it is simply unknown.
_MAX_FACTORS = 64


class Symbolic:
    """A size given by names. `+`, `-` and `*` combine it with ints and others of its kind.

    `//` gives None, an unknown size, unless it divides exactly.
    """

    __slots__ = ("_terms",)

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms

    @property
    def names(self) -> set[str]:
        return {name for monomial, _ in self._terms for name in monomial}

    @property
    def name(self) -> str | None:
        """The name, if that is all there is."""
        (monomial, factor), *rest = self._terms
        return monomial[0] if not rest and factor == 1 and len(monomial) == 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(self._terms)

    def __repr__(self) -> str:
        def show(monomial: _Monomial, factor: int) -> str:
            if monomial and abs(factor) == 1:
                return "-" * (factor < 0) + "*".join(monomial)
            return "*".join([str(factor), *monomial])

        return "+".join(show(*term) for term in self._terms).replace("+-", "-")

    def __add__(self, other: Dim) -> Dim:
        return add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return multiply(self, other)

    def __sub__(self, other: Dim) -> Dim:
        return subtract(self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return subtract(other, self)

    def __floordiv__(self, divisor: int) -> Dim:
        return divide(self, divisor) if isinstance(divisor, int) else None

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Symbolic | None
DimLike: TypeAlias = Dim | str


def named(name: str) -> Symbolic:
    return Symbolic((((name,), 1),))


def as_int(value: Any) -> int | None:
    """The int that a Python or NumPy integer or a 0-d array of one holds; of all else, None."""
    try:
        return None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        return None


def as_dim(value: Any) -> Dim:
    """The dimension that a user wrote as an int, None, "?", "batch" or "2*n+1"."""
    if value is None or isinstance(value, Symbolic):
        return value
    if isinstance(value, str):
        return _parse(value)
    if (size := value if type(value) is int else as_int(value)) is None:
        raise InvalidArgumentError(f"a dimension is an int, a name or None, not {value!r}")
    if size < 0:
        raise InvalidArgumentError(f"a dimension cannot be {size}; write None for an unknown one")
    return size


def _parse(text: str) -> Dim:
    def factor(word: str) -> Dim:
        if word.isdecimal():
            return int(word)
        if word.isidentifier():
            return named(word)
        raise InvalidArgumentError(
            f"{text!r} is not a dimension; write a name such as batch_size, or sums and"
            " products of names and ints, such as 2*n+1"
        )

    if text.strip() in ("?", "None"):
        return None
    return total(product(factor(f.strip()) for f in term.split("*")) for term in text.split("+"))


def _terms_of(dim: int | Symbolic) -> _Terms:
    return dim._terms if isinstance(dim, Symbolic) else (((), dim),)


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    factors: Counter[_Monomial] = Counter()
    for monomial, factor in terms:
        factors[tuple(sorted(monomial))] += factor
    kept = sorted((t for t in factors.items() if t[1]), key=lambda t: (-len(t[0]), t[0]))
    if not kept or not kept[0][0]:
        return factors[()]
    too_large = sum(len(monomial) for monomial, _ in kept) > _MAX_FACTORS
    return None if too_large or any(abs(f) >> 63 for _, f in kept) else Symbolic(tuple(kept))


def add(a: Dim, b: Dim) -> Dim:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return _collect(_terms_of(a) + _terms_of(b))


def subtract(a: Dim, b: Dim) -> Dim:
    return add(a, multiply(-1, b))


def multiply(a: Dim, b: Dim) -> Dim:
    if a is None or b is None:
        return 0 if 0 in (a, b) else None
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return _collect((m + n, f * g) for m, f in _terms_of(a) for n, g in _terms_of(b))


def total(dims: Iterable[Dim]) -> Dim:
    return _fold(add, dims, 0)


def product(dims: Iterable[Dim]) -> Dim:
    return _fold(multiply, dims, 1)


def _fold(combine: Callable[[Dim, Dim], Dim], dims: Iterable[Dim], start: Dim) -> Dim:
    return functools.reduce(combine, dims, start)


def divide(dim: Dim, divisor: int) -> Dim:
    """`dim / divisor` if that is whole whatever the names stand for, and otherwise unknown."""
    if dim is None or any(factor % divisor for _, factor in _terms_of(dim)):
        return None
    return _collect((monomial, factor // divisor) for monomial, factor in _terms_of(dim))


def quotient(dim: Dim, divisor: Dim) -> Dim:
    """Return the dimension whose product with `divisor` is `dim`, or None if there is none."""
    if divisor is None or divisor == 0:
        return None
    (names, factor), *_ = _terms_of(divisor)
    result: Dim = 0
    while dim:  # Long division: each turn cancels the leading term.
        (own_names, own_factor), *_ = _terms_of(dim)
        if own_factor % factor or Counter(names) - Counter(own_names):
            return None
        rest = tuple((Counter(own_names) - Counter(names)).elements())
        term = _collect([(rest, own_factor // factor)])
        result, dim = add(result, term), subtract(dim, multiply(term, divisor))
    return None if dim is None else result


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the names in `sizes` replaced."""
    if not isinstance(dim, Symbolic):
        return dim
    return total(
        product([factor, *(sizes[name] if name in sizes else named(name) for name in monomial)])
        for monomial, factor in dim._terms
    )


def never_negative(dim: Dim) -> bool:
    return dim is not None and all(factor >= 0 for _, factor in _terms_of(dim))


def provably_differ(a: Dim, b: Dim) -> bool:
    """Whether no run could make two dimensions equal."""
    if a == b:
        return False
    gap = subtract(a, b)
    if not isinstance(gap, Symbolic):
        return bool(gap)
    constant = dict(gap._terms).get((), 0)
    factors = [factor for monomial, factor in gap._terms if monomial]
    return all(factor * constant > 0 for factor in factors) or constant % math.gcd(*factors) != 0


def most_precise(a: Dim, b: Dim) -> Dim:
    """Of two descriptions of one size, the one that says more; the first on a tie."""
    return b if a is None or (isinstance(b, int) and not isinstance(a, int)) else a


def show(dim: Dim) -> str:
    return "?" if dim is None else str(dim)
