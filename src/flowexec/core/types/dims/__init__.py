"""This package does arithmetic on the sizes in a shape.

A size, or `Dim`, is an int, a *symbolic size* such as `2*n` or `(h+1)//2`, or None if it is
unknown. A name such as `n` stands for one non-negative integer throughout a step.

A symbolic size is a polynomial with integer coefficients over *atoms*. An atom is a name, a floor
division, or a *ramp*, which is `max(p, 0)`. Remainders, `min` and `max` are written as sums of
atoms, so equal sizes usually reach the same canonical form: `min(n, 2) + max(n-2, 0)` is `n`. A few
do not, such as `min(min(n, m), 5)` and `min(n, min(m, 5))`. So `!=` proves nothing, and a shape
function must use `provably_differ`.

The arithmetic here returns None if its result depends on an operand that is None.

Read `polynomials` first, for the representation. `bounds` proves inequalities, `piecewise` uses
those proofs to bring divisions, `min` and `max` to canonical form, and `text` parses and prints.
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
