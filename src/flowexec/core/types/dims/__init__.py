"""Dimensions: an int, an expression over names (`2*n`, `(h+1)//2`), or None for unknown.

A name stands for one size, zero or more, throughout a step.

An expression is a polynomial with integer coefficients over *atoms*. An atom is a name, a floor
division, or a ramp, which is `max(p, 0)`. Remainders, `min` and `max` are sums of those, so equal
sizes that were reached in different ways end in one form: `min(n, 2) + max(n-2, 0)` is `n`.
A few do not, such as `min(min(n, m), 5)` and `min(n, min(m, 5))`, so `!=` proves nothing: use
`provably_differ`. `text` finds the form that a person would write.

Every function here gives None if an operand that matters is None.
"""

from flowexec.core.types.dims.bounds import never_negative, provably_differ
from flowexec.core.types.dims.piecewise import (
    ceil_divide,
    floor_divide,
    maximum,
    minimum,
    positive_part,
    remainder,
    substitute,
)
from flowexec.core.types.dims.polynomials import (
    Dim,
    DimLike,
    Symbolic,
    add,
    as_linear,
    as_size,
    is_polynomial,
    is_too_large,
    is_unknown,
    most_precise,
    multiply,
    named,
    new_unknown,
    product,
    quotient,
    subtract,
    total,
)
from flowexec.core.types.dims.text import as_dim, as_int, show, split_list

__all__ = [
    "Dim",
    "DimLike",
    "Symbolic",
    "add",
    "as_dim",
    "as_int",
    "as_linear",
    "as_size",
    "ceil_divide",
    "floor_divide",
    "is_polynomial",
    "is_too_large",
    "is_unknown",
    "maximum",
    "minimum",
    "most_precise",
    "multiply",
    "named",
    "never_negative",
    "new_unknown",
    "positive_part",
    "product",
    "provably_differ",
    "quotient",
    "remainder",
    "show",
    "split_list",
    "substitute",
    "subtract",
    "total",
]
