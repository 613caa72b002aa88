"""This module represents symbolic sizes as polynomials over atoms, and adds and multiplies them.

No atom is ever negative, which the proofs in `bounds` rely on.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

# A monomial is a sorted product of atoms. Every atom is a string, so it sorts and hashes quickly.
Monomial: TypeAlias = tuple[str, ...]
# Terms pair monomials with coefficients. The highest degree comes first, and the constant last.
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]

# The sizes of a node's outputs are kept within these limits, so that an expression cannot keep
# growing along a chain of nodes.
_MAX_ATOMS = 128
_MAX_RAMPS = 6
_MAX_NUMBER = 2**63 - 1
# A product that would multiply more pairs of terms than this is unknown, even within one node.
_MAX_PAIRS = 4096

_UNKNOWN_PREFIX = "\0"
_unknown_numbers = itertools.count()


class Compound(str):
    """An atom that is a function of other sizes. Its text is only a key, and is never shown."""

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


class _Summary(NamedTuple):
    """A summary of an expression, including the operands of its compound atoms."""

    names: frozenset[str]
    ramps: frozenset[str]
    atom_count: int
    is_unknown: bool
    is_too_large: bool


def summary_of(dim: Symbolic) -> _Summary:
    if dim._summary is not None:
        return dim._summary
    names: set[str] = set()
    ramps: set[str] = set()
    count, is_too_large = 0, False
    for monomial, factor in dim._terms:
        count += len(monomial)
        is_too_large |= abs(factor) > _MAX_NUMBER
        for atom in monomial:
            if not isinstance(atom, Compound):
                names.add(atom)
                continue
            ramps.update([atom] if isinstance(atom, Ramp) else ())
            for operand in atom.operands:
                if isinstance(operand, int):
                    is_too_large |= operand > _MAX_NUMBER
                    continue
                inner = summary_of(operand)
                names |= inner.names
                ramps |= inner.ramps
                count += inner.atom_count
                is_too_large |= inner.is_too_large
    is_too_large |= count > _MAX_ATOMS or len(ramps) > _MAX_RAMPS
    is_unknown = min(names).startswith(_UNKNOWN_PREFIX)
    dim._summary = _Summary(frozenset(names), frozenset(ramps), count, is_unknown, is_too_large)
    return dim._summary


class Symbolic:
    """A size that is an expression in names, such as `batch` or `2*n+1`.

    `+`, `-`, `*`, `//` and `%` combine it with ints and with other symbolic sizes. It prints as a
    Python expression.
    """

    __slots__ = ("_is_size", "_summary", "_terms")

    def __init__(self, terms: Terms, is_size: bool = False) -> None:
        self._terms = terms
        # Whether the value is known to be non-negative, as `h-2` is once a tensor has had that
        # size. This is true only downstream of that tensor, so equality ignores it.
        self._is_size = is_size
        # The summary is computed on demand, since most instances are only intermediate results.
        self._summary: _Summary | None = None

    @property
    def names(self) -> frozenset[str]:
        """The names that occur in the expression."""
        return summary_of(self).names

    @property
    def name(self) -> str | None:
        """The name if the expression is one bare name, and otherwise None."""
        match self._terms:
            case [[[atom], 1]] if not isinstance(atom, Compound):
                return atom
        return None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Symbolic):
            return self._terms == other._terms
        # NotImplemented lets a tensor's own `==` add a node that compares the two in the run.
        return False if isinstance(other, Dim) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._terms)

    def __repr__(self) -> str:
        from flowexec.core.types.dims.text import show

        return show(self)

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"the size {self} is not known before a run, so it is no Python number; pass it to a"
            " tensor's method or to a builder such as fx.zeros or fx.arange, or compute with"
            ' fx.cast(size, "float32")'
        )

    def _needs_a_number(self, other: object) -> Any:
        """Raise an error if `other` is a number or a size, or else defer to `other`'s operator."""
        return self.__index__() if isinstance(other, int | float | Symbolic) else NotImplemented

    __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = __pow__ = _needs_a_number
    sqrt = __index__  # `np.sqrt` calls this method on an object.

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
_OnKnown: TypeAlias = Callable[[Known, Known], Dim]
_OnDims: TypeAlias = Callable[[Dim, Dim], Dim]


def _operate(operation: _OnDims, a: object, b: object) -> Dim:
    if isinstance(a, Dim) and isinstance(b, Dim):
        return operation(a, b)
    if isinstance(a, np.integer) or isinstance(b, np.integer):
        return _operate(operation, *(int(x) if isinstance(x, np.integer) else x for x in (a, b)))
    size, other = (a, b) if isinstance(a, Symbolic) else (b, a)
    return Symbolic._needs_a_number(size, other)  # type: ignore[arg-type, no-any-return]


def _floor_divide(a: Dim, b: Dim) -> Dim:
    from flowexec.core.types.dims.piecewise import floor_divide

    return floor_divide(a, b)


def _remainder(a: Dim, b: Dim) -> Dim:
    from flowexec.core.types.dims.piecewise import remainder

    return remainder(a, b)


def named(name: str) -> Symbolic:
    """Return the size that consists of one name, or of any other single atom."""
    return Symbolic((((name,), 1),), is_size=True)


def new_unknown() -> Symbolic:
    """Return a size with a new hidden name. It equals only itself, and prints as `?`."""
    return named(f"{_UNKNOWN_PREFIX}{next(_unknown_numbers):012}")


def is_unknown(dim: Dim) -> bool:
    """Return whether users see `dim` as None, because it is None or has a hidden name in it."""
    return dim is None or (isinstance(dim, Symbolic) and summary_of(dim).is_unknown)


def is_too_large(dim: Dim) -> bool:
    """Return whether the expression exceeds the limits on the sizes of a node's outputs."""
    return isinstance(dim, Symbolic) and summary_of(dim).is_too_large


def is_polynomial(dim: Dim) -> bool:
    """Return whether `dim` is an int, or has only sums and products of names and ints."""
    return dim is not None and not any(compounds_of(dim))


def is_size(dim: Dim) -> bool:
    """Return whether `dim` is already marked as non-negative. This searches for no proof."""
    return dim._is_size if isinstance(dim, Symbolic) else dim is not None and dim >= 0


def as_size(dim: Dim) -> Dim:
    """Return `dim` marked as non-negative, for use where a run must already have shown that."""
    if isinstance(dim, Symbolic) and not dim._is_size:
        return Symbolic(dim._terms, is_size=True)
    return dim


def most_precise(a: Dim, b: Dim) -> Dim:
    """Return the more precise of two descriptions of the same size, or `a` on a tie.

    An int is the most precise, then a polynomial such as `n`, and then a size such as
    `min(n, 512)`. A hidden name and then None come last.
    """
    return b if a != b and _precision(b) > _precision(a) else a


def _precision(dim: Dim) -> int:
    if not isinstance(dim, Symbolic):
        return 0 if dim is None else 4
    return 1 if is_unknown(dim) else 3 if is_polynomial(dim) else 2


def terms_of(dim: Known) -> Terms:
    return dim._terms if isinstance(dim, Symbolic) else (((), dim),)


def constant_of(dim: Known) -> int:
    monomial, factor = terms_of(dim)[-1]
    return 0 if monomial else factor


def compounds_of(dim: Known) -> Iterator[Compound]:
    """Yield each compound atom in the terms of `dim` once, starting with the outermost ramps."""
    atoms = {x for monomial, _ in terms_of(dim) for x in monomial if isinstance(x, Compound)}
    return iter(sorted(atoms, key=_place))


def _place(atom: Compound) -> tuple[int, str]:
    return -len(atom) if isinstance(atom, Ramp) else abs(constant_of(atom.operands[1])), atom


def collect(terms: Iterable[tuple[Monomial, int]], is_size: bool = False) -> Known:
    """Return the sum of `terms` in canonical form. The atoms of each monomial must be sorted."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = sorted([t for t in factors.items() if t[1]], key=lambda t: (-len(t[0]), t[0]))
    if not kept or not kept[0][0]:
        return factors.get((), 0)
    return Symbolic(tuple(kept), is_size)


def combine(*parts: tuple[int, Known]) -> Known:
    """Return the sum of `coefficient * size` over the `(coefficient, size)` pairs in `parts`."""
    return collect((m, scale * factor) for scale, dim in parts for m, factor in terms_of(dim))


def on_dims(on_ints: Callable[[int, int], Dim]) -> Callable[[_OnKnown], _OnDims]:
    """Return a decorator that extends an operation on known sizes to any `Dim`.

    The decorated function returns None if an operand is None, and calls `on_ints` for two ints. It
    caches its other results, since graphs repeat the same expressions.
    """

    def extend(operation: _OnKnown) -> _OnDims:
        @functools.lru_cache(maxsize=4096)
        def cached(a: Known, b: Known, a_is_size: bool, b_is_size: bool) -> Dim:
            return operation(a, b)

        @functools.wraps(operation)
        def extended(a: Dim, b: Dim) -> Dim:
            if a is None or b is None:
                return None
            if isinstance(a, int):
                return on_ints(a, b) if isinstance(b, int) else cached(a, b, False, b._is_size)
            return cached(a, b, a._is_size, not isinstance(b, int) and b._is_size)

        return extended

    return extend


@on_dims(operator.add)
def add(a: Known, b: Known) -> Dim:
    return a if b == 0 else collect(terms_of(a) + terms_of(b), is_size(a) and is_size(b))


@on_dims(operator.sub)
def subtract(a: Known, b: Known) -> Dim:
    return a if b == 0 else combine((1, a), (-1, b))


def multiply(a: Dim, b: Dim) -> Dim:
    if a is None or b is None:
        return 0 if 0 in (a, b) else None
    return _multiply(a, b)


@on_dims(operator.mul)
def _multiply(a: Known, b: Known) -> Dim:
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
    """Return `q` and `r` with `dim == q*divisor + r`, where `r` has the indivisible terms."""
    (atoms, factor), *_ = terms_of(divisor)
    whole: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    while dim != 0:  # Each iteration removes the leading term.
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
    """Return `(n, a, b)` if `dim` is `a*n + b` for a name `n` and two ints, or else None."""
    if not isinstance(dim, Symbolic) or summary_of(dim).atom_count != 1:
        return None
    (name,), factor = dim._terms[0]
    return name, factor, constant_of(dim)
