"""Polynomials over atoms, which are never negative, and their ring arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np

# A product of atoms, sorted. Every atom is a string, so that monomials sort and hash quickly.
Monomial: TypeAlias = tuple[str, ...]
# Monomials and their coefficients, the highest degree first and so the constant last.
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]

# A node's outputs are held to these bounds, so that chains of nodes cannot grow an expression.
_MAX_WEIGHT = 128
_MAX_RAMPS = 6
# Within one node, a product of more pairs of terms than this is unknown.
_MAX_PAIRS = 4096

_UNKNOWN_PREFIX = "\0"
_unknown_numbers = itertools.count()


class Compound(str):
    """An atom that is a function of other sizes. Its text only identifies it."""

    operands: tuple[Known, ...]

    def __new__(cls, *operands: Known) -> Self:
        # The prefix sorts it after every name.
        atom = super().__new__(cls, f"\U0010ffff{cls.__name__}({','.join(map(_key, operands))})")
        atom.operands = operands
        return atom

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.operands


class Floor(Compound):
    """The atom `a // b`, of two operands that are never negative."""


class Ramp(Compound):
    """The atom `max(a, 0)`."""


def _key(dim: Known) -> str:
    return "+".join(
        "*".join([str(factor), *(x if isinstance(x, Compound) else repr(x) for x in monomial)])
        for monomial, factor in terms_of(dim)
    )


class Symbolic:
    """A size given by names. `+`, `-`, `*`, `//` and `%` combine it with ints and its own kind.

    It prints as a Python expression in the names.
    """

    __slots__ = (
        "_is_size",
        "_is_too_large",
        "_is_unknown",
        "_names",
        "_ramps",
        "_terms",
        "_weight",
    )

    def __init__(self, terms: Terms, is_size: bool = False) -> None:
        self._terms = terms
        # Whether it is known not to be negative, as `h-2` is once a tensor has had that length.
        # That holds only downstream of the tensor, so it is no part of equality or of a cache key.
        self._is_size = is_size
        names: set[str] = set()
        ramps: set[str] = set()
        weight = 0
        for monomial, factor in terms:
            weight += len(monomial) + (abs(factor) >> 63 and _MAX_WEIGHT + 1)
            for atom in monomial:
                if not isinstance(atom, Compound):
                    names.add(atom)
                    continue
                if type(atom) is Ramp:
                    ramps.add(atom)
                for operand in atom.operands:
                    if isinstance(operand, Symbolic):
                        names |= operand._names
                        ramps |= operand._ramps
                        weight += operand._weight
                    elif operand >> 63:
                        weight += _MAX_WEIGHT
        self._names: frozenset[str] = frozenset(names)
        self._ramps: frozenset[str] = frozenset(ramps)
        self._weight: int = weight  # How often names and compound atoms occur in it.
        self._is_too_large: bool = weight > _MAX_WEIGHT or len(ramps) > _MAX_RAMPS
        self._is_unknown: bool = min(names).startswith(_UNKNOWN_PREFIX)

    @property
    def names(self) -> frozenset[str]:
        """The names that it is written in."""
        return self._names

    @property
    def name(self) -> str | None:
        """The name, if that is all there is."""
        (monomial, factor), *rest = self._terms
        return monomial[0] if self._weight == 1 and factor == 1 and not rest else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(self._terms)

    def __repr__(self) -> str:
        from flowexec.core.dims.text import show

        return show(self)

    def __add__(self, other: Dim) -> Dim:
        return _operate(add, self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _operate(multiply, self, other)

    def __sub__(self, other: Dim) -> Dim:
        return _operate(subtract, self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return _operate(subtract, other, self)

    def __neg__(self) -> Dim:
        return multiply(-1, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return _operate(_floor_divide, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _operate(_floor_divide, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _operate(_remainder, self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _operate(_remainder, other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Known: TypeAlias = int | Symbolic
Dim: TypeAlias = int | Symbolic | None
DimLike: TypeAlias = Dim | str


def _operate(operation: Callable[[Dim, Dim], Dim], *operands: object) -> Dim:
    a, b = (int(x) if isinstance(x, np.integer) else x for x in operands)
    if isinstance(a, Dim) and isinstance(b, Dim):
        return operation(a, b)
    return NotImplemented  # type: ignore[no-any-return]


def _floor_divide(a: Dim, b: Dim) -> Dim:
    from flowexec.core.dims.piecewise import floor_divide

    return floor_divide(a, b)


def _remainder(a: Dim, b: Dim) -> Dim:
    from flowexec.core.dims.piecewise import remainder

    return remainder(a, b)


def named(name: str) -> Symbolic:
    """Return the size that is one name, or any other one atom."""
    return Symbolic((((name,), 1),), is_size=True)


def new_unknown() -> Symbolic:
    """Return a size of which nothing is known but that it equals itself. It prints as `?`."""
    return named(f"{_UNKNOWN_PREFIX}{next(_unknown_numbers):012}")


def is_unknown(dim: Dim) -> bool:
    """Return whether users see it as None."""
    return dim is None or (isinstance(dim, Symbolic) and dim._is_unknown)


def is_polynomial(dim: Dim) -> bool:
    """Return whether it is an int, or only sums and products of names and ints."""
    return dim is not None and not any(compounds_of(dim))


def is_size(dim: Dim) -> bool:
    """Return whether it is known not to be negative, without a proof."""
    return dim._is_size if isinstance(dim, Symbolic) else dim is not None and dim >= 0


def as_size(dim: Dim) -> Dim:
    """Return `dim` for use where a run has already shown that it is not negative."""
    if isinstance(dim, Symbolic) and not dim._is_size:
        return Symbolic(dim._terms, is_size=True)
    return dim


def most_precise(a: Dim, b: Dim) -> Dim:
    """Return whichever of two descriptions of one size says more, or the first on a tie."""
    if a is None or (isinstance(b, int) and not isinstance(a, int)):
        return b
    return b if is_unknown(a) and not is_unknown(b) else a


def terms_of(dim: Known) -> Terms:
    return dim._terms if isinstance(dim, Symbolic) else (((), dim),)


def constant_of(dim: Known) -> int:
    monomial, factor = terms_of(dim)[-1]
    return 0 if monomial else factor


def compounds_of(dim: Known) -> Iterator[Compound]:
    """Yield each compound atom of its terms once: ramps first, and the outermost of those first."""
    atoms = {x for monomial, _ in terms_of(dim) for x in monomial if isinstance(x, Compound)}
    return iter(sorted(atoms, key=_place))


def _place(atom: Compound) -> tuple[int, str]:
    return -len(atom) if isinstance(atom, Ramp) else abs(constant_of(atom.operands[1])), atom


def collect(terms: Iterable[tuple[Monomial, int]], is_size: bool = False) -> Known:
    """Return the sum of terms whose monomials are sorted."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = sorted([t for t in factors.items() if t[1]], key=lambda t: (-len(t[0]), t[0]))
    if not kept or not kept[0][0]:
        return factors.get((), 0)
    return Symbolic(tuple(kept), is_size)


def combine(*parts: tuple[int, Known]) -> Known:
    """Return the sum of sizes, each times its coefficient."""
    return collect((m, scale * factor) for scale, dim in parts for m, factor in terms_of(dim))


def add(a: Dim, b: Dim) -> Dim:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return collect(terms_of(a) + terms_of(b), is_size(a) and is_size(b))


def subtract(a: Dim, b: Dim) -> Dim:
    return a if b == 0 else add(a, multiply(-1, b))


def multiply(a: Dim, b: Dim) -> Dim:
    if a is None or b is None:
        return 0 if 0 in (a, b) else None
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if a == 1 or b == 1:
        return b if a == 1 else a
    left, right = terms_of(a), terms_of(b)
    if len(left) * len(right) > _MAX_PAIRS:
        return None
    terms = [(tuple(sorted(m + n)), f * g) for m, f in left for n, g in right]
    return collect(terms, is_size(a) and is_size(b))


def total(dims: Iterable[Dim]) -> Dim:
    terms: list[tuple[Monomial, int]] = []
    are_sizes = True
    for dim in dims:
        if dim is None:
            return None
        terms += terms_of(dim)
        are_sizes = are_sizes and is_size(dim)
    return collect(terms, are_sizes)


def product(dims: Iterable[Dim]) -> Dim:
    start: Dim = 1
    return functools.reduce(multiply, dims, start)


def long_division(dim: Known, divisor: Known) -> tuple[Known, Known]:
    """Return `q` and `r` with `dim == q*divisor + r`, where `r` has what does not divide."""
    (atoms, factor), *_ = terms_of(divisor)
    whole: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    while dim != 0:  # Each turn removes the leading term.
        (own_atoms, own_factor), *others = terms_of(dim)
        if own_factor % factor or Counter(atoms) - Counter(own_atoms):
            rest.append((own_atoms, own_factor))
            dim = collect(others)
        else:
            left, times = tuple((Counter(own_atoms) - Counter(atoms)).elements()), own_factor
            whole.append((left, times // factor))
            taken = [(tuple(sorted(left + m)), -times // factor * f) for m, f in terms_of(divisor)]
            dim = collect([*terms_of(dim), *taken])
    return collect(whole), collect(rest)


def quotient(dim: Dim, divisor: Dim) -> Dim:
    """Return the polynomial whose product with `divisor` is `dim`, or None if there is none."""
    if dim is None or divisor is None or divisor == 0:
        return None
    if isinstance(divisor, int):
        if any(factor % divisor for _, factor in terms_of(dim)):
            return None
        terms = [(monomial, factor // divisor) for monomial, factor in terms_of(dim)]
        return collect(terms, is_size(dim) and divisor > 0)
    whole, rest = long_division(dim, divisor)
    return whole if rest == 0 else None


def split_on(dim: Known, atom: str) -> tuple[Known, Known]:
    """Return `c` and `r` with `dim == c*atom + r`, where `r` has no term with the atom."""
    having = [
        (monomial[: (at := monomial.index(atom))] + monomial[at + 1 :], factor)
        for monomial, factor in terms_of(dim)
        if atom in monomial
    ]
    return collect(having), collect(term for term in terms_of(dim) if atom not in term[0])


def as_linear(dim: Dim) -> tuple[str, int, int] | None:
    """Return the name `n` and the ints `a` and `b` of a size that is `a*n + b`, or else None."""
    if not isinstance(dim, Symbolic) or dim._weight != 1:
        return None
    (name,), factor = dim._terms[0]
    return name, factor, constant_of(dim)
