"""Compute the floor division, remainder, `min` and `max` of sizes, in canonical form.

The canonical form has these properties:

- A ramp's operand has no common factor, and its leading coefficient is positive.
- A floor's numerator has coefficients from 0 up to its divisor, and no factor in common with it.
- Floors of floors are merged, ramps of ramps are flattened, and ramps stay outside floors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from flowexec.core.types.dims.bounds import at_least, never_negative
from flowexec.core.types.dims.polynomials import (
    Compound,
    Dim,
    Floor,
    Known,
    Ramp,
    Symbolic,
    Terms,
    add,
    as_size,
    collect,
    combine,
    compounds_of,
    constant_of,
    is_size,
    is_too_large,
    multiply,
    named,
    on_dims,
    product,
    quotient,
    split_on,
    subtract,
    summary_of,
    terms_of,
    total,
)


@on_dims(max)
def maximum(a: Known, b: Known) -> Dim:
    result = _larger(a, b)
    return as_size(result) if is_size(a) or is_size(b) else result


@on_dims(min)
def minimum(a: Known, b: Known) -> Dim:
    result = a if a == b else _smaller(a, b)
    return as_size(result) if is_size(a) and is_size(b) else result


def positive_part(dim: Dim) -> Dim:
    """Return `max(dim, 0)`, without assuming that `dim` is non-negative.

    `maximum` does assume that of a tensor's size. Use this where that tensor may not be computed.
    """
    return None if dim is None else as_size(_ramp(dim))


def _larger(a: Known, b: Known) -> Known:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    for size, other in (a, b), (b, a):
        if is_size(size) and isinstance(other, int) and other <= 0:
            return size
    return combine((1, b), (1, _ramp(combine((1, a), (-1, b)))))


def _smaller(a: Known, b: Known) -> Known:
    return combine((1, a), (1, b), (-1, _larger(a, b)))


class Choice(NamedTuple):
    """A size that is written as the larger or the smaller of two other sizes."""

    choose: Callable[[Known, Known], Known]
    first: Known
    second: Known

    @property
    def is_maximum(self) -> bool:
        return self.choose is _larger


def _choices(dim: Known) -> Iterator[Choice]:
    """Yield `dim` as a choice, once for each ramp in it that has an int for a coefficient."""
    for atom in compounds_of(dim):
        times, rest = split_on(dim, atom)
        if isinstance(atom, Ramp) and isinstance(times, int):
            active = combine((times, atom.operands[0]), (1, rest))
            yield Choice(_larger if times > 0 else _smaller, active, rest)


def simple_choice(dim: Known) -> Choice | None:
    """Return `dim` as `min` or `max` of two sizes that hold at most one ramp between them."""
    if _count_ramps(dim) > 2:
        return None
    for choose, first, second in sorted(_choices(dim), key=lambda choice: choice.is_maximum):
        if _count_ramps(first) + _count_ramps(second) <= 1:
            return Choice(choose, first, second)
        # In `min(max(3, 5-n), max(n-2, 0))`, the `5-n` is never chosen.
        for kept, other in (first, second), (second, first):
            for _, *parts in _choices(other):
                for part in parts:
                    if choose(kept, part) == dim:
                        return Choice(choose, kept, part)
    return None


def _count_ramps(dim: Known) -> int:
    return len(summary_of(dim).ramps) if isinstance(dim, Symbolic) else 0


def _ramp(dim: Known) -> Known:
    return max(dim, 0) if isinstance(dim, int) else _canonical_ramp(dim._terms)


@functools.lru_cache(maxsize=4096)
def _canonical_ramp(terms: Terms) -> Known:
    dim = Symbolic(terms)
    if at_least(dim, 0):
        return dim
    if at_least(0, dim):
        return 0
    for choice in () if is_too_large(dim) else _choices(dim):
        for fixed, other in choice[1:], choice[:0:-1]:
            if choice.is_maximum and at_least(0, fixed):
                return _ramp(other)
            if not choice.is_maximum and at_least(fixed, 0):
                gap = combine((1, other), (-1, fixed))
                return combine((1, _ramp(other)), (-1, _ramp(gap)))
    if terms[0][1] < 0:  # max(p, 0) is p + max(-p, 0).
        return combine((1, dim), (1, _ramp(combine((-1, dim)))))
    common = math.gcd(*(factor for _, factor in terms))
    return combine((common, named(Ramp(collect((m, f // common) for m, f in terms)))))


@on_dims(lambda a, b: a // b if b else None)
def floor_divide(a: Known, b: Known) -> Dim:
    """Return `a // b`, which is valid for runs in which `b` is not 0.

    Return None if `b` is always 0, or if it is symbolic, may be negative and does not divide `a`.
    """
    if b in (0, 1):
        return a if b else None
    if isinstance(b, int):
        result = _floor(a, b) if b > 0 else _floor(combine((-1, a)), -b)
        return as_size(result) if is_size(a) and b > 0 else result
    are_sizes = never_negative(a) and never_negative(b)
    if (exact := quotient(a, b)) is not None:
        return as_size(exact) if are_sizes else exact
    if not never_negative(b):
        return None
    # From here on, `b` is at least 1.
    if are_sizes or at_least(a, combine((1, b), (-1, 1))):
        return _floor_by_size(a, b)
    below = _floor_by_size(combine((1, _ramp(combine((-1, a)))), (1, b), (-1, 1)), b)
    return combine((1, _floor_by_size(_ramp(a), b)), (-1, below))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """Return `a / b` rounded up, for runs in which `a` is not negative and `b` is positive."""
    return floor_divide(as_size(add(a, subtract(b, 1))), b)


def _floor_by_size(a: Known, b: Symbolic) -> Known:
    """Return `a // b` for runs in which `a` is not negative and `b` is positive."""
    if (exact := quotient(a, b)) is not None:
        return exact
    common = math.gcd(*(factor for _, factor in terms_of(a) + b._terms))
    return named(Floor(*(collect((m, f // common) for m, f in terms_of(x)) for x in (a, b))))


def remainder(a: Dim, b: Dim) -> Dim:
    """Return `a % b`, which has the sign of `b`."""
    result = subtract(a, multiply(b, floor_divide(a, b)))
    return as_size(result) if is_size(b) else result


def _floor(dim: Known, divisor: int) -> Known:
    return dim // divisor if isinstance(dim, int) else _canonical_floor(dim._terms, divisor)


@functools.lru_cache(maxsize=4096)
def _canonical_floor(terms: Terms, divisor: int) -> Known:
    common = math.gcd(divisor, *(factor for monomial, factor in terms if monomial))
    dim, divisor = collect((m, factor // common) for m, factor in terms), divisor // common
    if divisor == 1:
        return dim
    if choice := simple_choice(dim):
        return choice.choose(_floor(choice.first, divisor), _floor(choice.second, divisor))
    if (merged := _merged_floors(dim, divisor)) is not None:
        return merged
    # A floor has two forms, such as `(n+1)//2` and `n - n//2`. The one with the lower numerator is
    # canonical.
    whole, numerator = _divide_terms(dim, divisor)
    other_whole, other = _divide_terms(reflected(dim, divisor), divisor)
    sign = 1
    if _coefficients(other) < _coefficients(numerator):
        sign, whole, numerator = -1, other_whole, other
    if (rest := _merged_floors(numerator, divisor)) is None:
        rest = 0 if at_least(divisor - 1, numerator) else named(Floor(numerator, divisor))
    return combine((sign, whole), (sign, rest))


def _merged_floors(dim: Known, divisor: int) -> Known | None:
    """Return `(a//j + b) // k` as `(a + j*b) // (j*k)`, or None if `dim` is no such sum."""
    for atom in compounds_of(dim):
        times, rest = split_on(dim, atom)
        if isinstance(atom, Floor) and times in (1, -1):
            numerator, inner = atom.operands
            if isinstance(inner, int):
                numerator = numerator if times == 1 else reflected(numerator, inner)
                return _floor(combine((1, numerator), (inner, rest)), inner * divisor)
    return None


def reflected(numerator: Known, divisor: int) -> Known:
    """Return the numerator whose floor is minus that of `numerator`."""
    return combine((-1, numerator), (1, divisor - 1))


def _divide_terms(dim: Known, divisor: int) -> tuple[Known, Known]:
    """Return the quotient and the remainder of dividing each coefficient by `divisor`."""
    terms = terms_of(dim)
    return collect((m, f // divisor) for m, f in terms), collect((m, f % divisor) for m, f in terms)


def _coefficients(dim: Known) -> list[int]:
    return [*(factor for monomial, factor in terms_of(dim) if monomial), constant_of(dim)]


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """Return `dim` with the names in `sizes` replaced."""
    if not isinstance(dim, Symbolic) or not any(name in sizes for name in dim.names):
        return dim
    if (name := dim.name) is not None:
        return sizes[name]

    @functools.cache
    def value_of(atom: str) -> Dim:
        if not isinstance(atom, Compound):
            return sizes[atom] if atom in sizes else named(atom)
        operands = [substitute(operand, sizes) for operand in atom.operands]
        if isinstance(atom, Ramp):
            return maximum(operands[0], 0)
        return floor_divide(*map(as_size, operands))

    return total(product([factor, *map(value_of, atoms)]) for atoms, factor in dim._terms)
