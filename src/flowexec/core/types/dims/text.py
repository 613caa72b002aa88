"""Parse the sizes that users write, and print sizes as short Python expressions."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.types.dims.bounds import at_least, sample
from flowexec.core.types.dims.piecewise import (
    floor_divide,
    maximum,
    minimum,
    reflected,
    remainder,
    simple_choice,
)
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
    is_unknown,
    long_division,
    multiply,
    named,
    product,
    quotient,
    split_on,
    subtract,
    terms_of,
    total,
)

_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: add,
    ast.Sub: subtract,
    ast.Mult: multiply,
    ast.FloorDiv: floor_divide,
    ast.Mod: remainder,
}
_FUNCTIONS = {"min": minimum, "max": maximum}
_WORD = r"[^\s+\-*/%(),]+"


def as_int(value: Any) -> int | None:
    """Return the int that a Python or NumPy integer or a 0-d array of one holds, or else None."""
    try:
        return None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        return None


def as_dim(value: Any) -> Dim:
    """Return the dimension that a user wrote as an int, None, "?", "batch" or "2*n+1"."""
    if type(value) is Symbolic:
        return value if value._is_size else as_size(value)
    if value is None or (type(value) is int and value >= 0):
        return value
    if isinstance(value, str):
        return as_size(_parse(value.strip()))
    if (size := as_int(value)) is None:
        raise InvalidArgumentError(f"a dimension is an int, a name or None, not {value!r}")
    if size < 0:
        raise InvalidArgumentError(f"a dimension cannot be {size}; write None for an unknown one")
    return size


def split_list(text: str) -> list[str]:
    """Split a list of dimensions at its commas, but not at those of `min` and `max`."""
    items: list[str] = []
    for part in text.split(",") if text.strip() else ():
        if items and items[-1].count("(") > items[-1].count(")"):
            items[-1] += f",{part}"
        else:
            items.append(part)
    return [item.strip() for item in items]


def _parse(text: str) -> Dim:
    if text in ("?", "None"):
        return None
    if text.isidentifier():
        return named(text)
    words: list[str] = []

    def numbered(match: re.Match[str]) -> str:
        """Hide the word from Python's parser, which would refuse a size called `in`."""
        words.append(match[0])
        return f"_{len(words) - 1}"

    def evaluate(node: ast.expr) -> Dim:
        match node:
            case ast.Name(id) if (word := words[int(id[1:])]).isdecimal() or word.isidentifier():
                return int(word) if word.isdecimal() else named(word)
            case ast.UnaryOp(ast.USub(), operand):
                return multiply(-1, evaluate(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](evaluate(left), evaluate(right))
            case ast.Call(ast.Name(id), [_, _, *_] as items, []):
                if choose := _FUNCTIONS.get(words[int(id[1:])]):
                    return functools.reduce(choose, map(evaluate, items))
        return None

    try:
        dim = evaluate(ast.parse(re.sub(_WORD, numbered, text), mode="eval").body)
    except (SyntaxError, RecursionError):
        dim = None
    if dim is None or (isinstance(dim, int) and dim < 0):
        raise InvalidArgumentError(
            f"{text!r} is not a dimension; write ? or a name such as batch_size, or names and ints"
            " joined by +, -, *, //, %, min and max, such as 2*n+1"
        )
    return dim


def show(dim: Dim) -> str:
    """Return a size as a Python expression in its names, or `?`."""
    if dim is None or is_unknown(dim):
        return "?"
    return str(dim) if isinstance(dim, int) else _shortest(dim._terms)


class _Written(str):
    """An atom that stands for text that is already formatted. Its prefix sorts it after names."""

    text = property(lambda self: self[1:])


def _written(text: str) -> Symbolic:
    return named(_Written(f"\U0010fffe{text}"))


@functools.lru_cache(maxsize=4096)
def _shortest(terms: Terms) -> str:
    """Format an expression by replacing each compound atom in turn with its shortest spelling."""
    dim = collect(terms)
    while atom := next(compounds_of(dim), None):
        options = [_replaced(dim, atom, value) for value in _spellings(dim, atom)]
        options.append(_with_remainder(dim, atom))
        dim = min((x for x in options if x is not None), key=_length)
    return _as_sum(dim)


def _length(dim: Known) -> tuple[int, int]:
    """Return the sort key of a form: its number of terms, and then its formatted length so far."""
    atoms = [x for monomial, _ in terms_of(dim) for x in monomial if not isinstance(x, Compound)]
    return len(terms_of(dim)), sum(map(len, atoms)) + sum(f < 0 for _, f in terms_of(dim))


def _replaced(dim: Known, atom: str, value: Known) -> Dim:
    return total(
        product([factor, *(value if x == atom else named(x) for x in monomial)])
        for monomial, factor in terms_of(dim)
    )


def _spellings(dim: Known, atom: Compound) -> Iterator[Known]:
    """Yield expressions in `_Written` atoms that equal `atom`. Some may cancel terms of `dim`."""
    if isinstance(atom, Floor):
        numerator, divisor = atom.operands
        yield _written(_division(numerator, "//", divisor))
    else:
        yield _written(f"max({show(atom.operands[0])}, 0)")
    whole = _offset(dim, atom)
    for offset in dict.fromkeys([whole, collect(t for t in terms_of(whole) if _is_plain(t[0]))]):
        shifted = combine((1, named(atom)), (1, offset))
        sign = -1 if _is_mostly_negative(shifted) else 1
        if text := _shifted_text(atom, offset, sign):
            yield combine((sign, _written(text)), (-1, offset))


def _with_remainder(dim: Known, atom: Compound) -> Dim:
    """Write each `k * (a//k)` in `dim` as `a - a%k`, if the atom occurs in no other way."""
    if not isinstance(atom, Floor):
        return None
    (numerator, divisor), (times, rest) = atom.operands, split_on(dim, atom)
    if split_on(times, atom)[0] != 0:
        return None
    rounded = subtract(numerator, _written(_division(numerator, "%", divisor)))
    return add(rest, multiply(quotient(times, divisor), rounded))


def _is_plain(monomial: tuple[str, ...]) -> bool:
    return not any(isinstance(atom, Compound) for atom in monomial)


def _offset(dim: Known, atom: Compound) -> Known:
    """Return the `q` for which `dim` is closest to a power of `atom + q`, in the atom's names."""
    times, rest = split_on(dim, atom)
    degree = 1
    while (higher := split_on(times, atom))[0] != 0:
        (times, rest), degree = higher, degree + 1
    names = named(atom).names
    offset, _ = long_division(rest, combine((degree, times)))
    return collect(t for t in terms_of(offset) if all(named(x).names <= names for x in t[0]))


def _is_mostly_negative(dim: Known) -> bool:
    far = sample(dim, 2**40)
    return far < 0 or (far == 0 and at_least(0, dim))


def _shifted_text(atom: Compound, offset: Known, sign: int) -> str | None:
    """Format `sign * (atom + offset)` as one call or one division, or else return None."""
    if isinstance(atom, Ramp):
        if not (choice := simple_choice(combine((sign, named(atom)), (sign, offset)))):
            return None
        first, second = sorted(choice[1:], key=lambda x: (isinstance(x, int), show(x)))
        return f"{'max' if choice.is_maximum else 'min'}({show(first)}, {show(second)})"
    numerator, divisor = atom.operands
    if not isinstance(divisor, int) or any(compounds_of(offset)):
        return None
    numerator = combine((1, numerator), (divisor, offset))
    return _division(numerator if sign > 0 else reflected(numerator, divisor), "//", divisor)


def _division(numerator: Known, symbol: str, divisor: Known) -> str:
    return symbol.join(_enclosed(show(x), "+-*/%") for x in (numerator, divisor))


def _enclosed(text: str, operators: str) -> str:
    """Put `text` in parentheses if one of `operators` occurs at its top level."""
    depth = 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth == 0 and character in operators:
            return f"({text})"
    return text


def _as_sum(dim: Known) -> str:
    terms = list(terms_of(dim))
    if first := next((term for term in terms if term[1] > 0), None):
        terms.remove(first)
        terms.insert(0, first)
    text = ""
    for monomial, factor in terms:
        parts = [str(abs(factor))] * (abs(factor) != 1 or not monomial)
        is_alone = len(parts) + len(monomial) == 1 and (factor > 0 or text)
        for atom in monomial:
            if isinstance(atom, _Written):
                atom = atom.text if is_alone else _enclosed(atom.text, "/%")
            parts.append(atom)
        text += ("-" if factor < 0 else "+" if text else "") + "*".join(parts)
    return text
