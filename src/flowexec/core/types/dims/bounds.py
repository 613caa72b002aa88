"""Prove inequalities between sizes, for all values of their names.

The search is incomplete, so False means that no proof was found, and not that the claim is wrong.
"""

from __future__ import annotations

import functools
import math

from flowexec.core.types.dims.polynomials import (
    Compound,
    Dim,
    Floor,
    Known,
    Ramp,
    Symbolic,
    Terms,
    collect,
    combine,
    compounds_of,
    constant_of,
    is_size,
    multiply,
    split_on,
    terms_of,
)

# Each ramp doubles the cases to prove, so a search gives up after this many attempts.
_MAX_STEPS = 200
_SAMPLES = 2**20, 0, 1


def never_negative(dim: Dim) -> bool:
    """Return whether `dim` is proven to be at least 0 in every run."""
    if isinstance(dim, Symbolic):
        return dim._is_size or _is_proven(dim._terms)
    return is_size(dim)


def at_least(a: Known, b: Known) -> bool:
    """Return whether `a >= b` is proven."""
    return never_negative(a if b == 0 else combine((1, a), (-1, b)))


def provably_differ(a: Dim, b: Dim) -> bool:
    """Return whether two sizes are proven to differ in every run."""
    if a is None or b is None or a == b:
        return False
    if isinstance(a, int) and isinstance(b, int):
        return True
    return _is_never_zero(terms_of(a), terms_of(b))


@functools.lru_cache(maxsize=4096)
def _is_never_zero(a: Terms, b: Terms) -> bool:
    gap = combine((1, collect(a)), (-1, collect(b)))
    if isinstance(gap, int):
        return gap != 0
    common = math.gcd(*(factor for monomial, factor in gap._terms if monomial))
    return constant_of(gap) % common != 0 or at_least(gap, 1) or at_least(-1, gap)


@functools.lru_cache(maxsize=4096)
def _is_proven(terms: Terms) -> bool:
    dim = collect(terms)
    # Most claims are false, and these samples refute one far sooner than a search would give up.
    if any(sample(dim, size) < 0 for size in _SAMPLES):
        return False
    return _Search().proves(dim)


def sample(dim: Known, size: int) -> int:
    """Return the value of `dim` if every name is `size`."""
    return sum(f * math.prod([_atom_sample(x, size) for x in atoms]) for atoms, f in terms_of(dim))


@functools.lru_cache(maxsize=4096)
def _atom_sample(atom: str, size: int) -> int:
    if not isinstance(atom, Compound):
        return size
    first, *divisor = (sample(x, size) for x in atom.operands)
    return max(first, 0) // max([1, *divisor])


class _Search:
    """A search for a proof of `dim >= 0`, which replaces compound atoms with their bounds."""

    def __init__(self) -> None:
        self._steps_left = _MAX_STEPS

    def proves(self, dim: Dim) -> bool:
        if dim is None:
            return False
        if all(factor >= 0 for _, factor in terms_of(dim)):
            return True
        self._steps_left -= 1
        if self._steps_left < 0:
            return False
        # A subtracted ramp splits the claim into two without weakening it, so those ramps go first.
        atoms = [(atom, *split_on(dim, atom)) for atom in compounds_of(dim)]
        for atom, times, rest in atoms:
            if isinstance(atom, Ramp) and self.proves(combine((-1, times))):
                return self.proves(rest) and self.proves(_with(times, atom.operands[0], rest))
        for atom, times, rest in atoms:
            if self.proves(times):
                if isinstance(atom, Ramp):
                    return self.proves(rest) or self.proves(_with(times, atom.operands[0], rest))
                return self._proves_by_floor(atom, times, rest, True) or self.proves(rest)
            if isinstance(atom, Floor) and self.proves(combine((-1, times))):
                return self._proves_by_floor(atom, times, rest, False)
        return False

    def _proves_by_floor(self, atom: str, times: Known, rest: Known, is_added: bool) -> bool:
        """Return whether `times*atom + rest >= 0` follows from the bounds on the floor `atom`.

        The bounds are `a-k+1 <= k*(a//k) <= a`, and the lower one is used if `is_added`. The claim
        is multiplied by `k`, since an integer `x` with `k*x > -k` is not negative.
        """
        assert isinstance(atom, Floor)
        numerator, divisor = atom.operands
        if not isinstance(divisor, int):
            return not is_added and self.proves(_with(times, numerator, rest))
        bound = combine((1, numerator), (1 - divisor, int(is_added)))
        return self.proves(_with(times, bound, combine((divisor, rest), (1, divisor - 1))))


def _with(times: Known, value: Known, rest: Known) -> Dim:
    """Return `times*value + rest`."""
    scaled = multiply(times, value)
    return None if scaled is None else combine((1, scaled), (1, rest))
