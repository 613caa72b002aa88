"""Symbolic integers as a Python function, which a call runs for its sizes and its addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from flowexec.core.ops.lowering.integers import LARGEST, Atom, Expr, Int, atoms_of

_OPERATORS = {
    "same": "{0}",
    "divide": "{0} // {1} if {1} else 0",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "less": "1 if {0} < {1} else 0",
    "equal": "1 if {0} == {1} else 0",
    "select": "{1} if {0} else {2}",
    "sqrt": "isqrt(max({0}, 0))",
}

Evaluate = Callable[[Sequence[int]], list[int]]


def evaluator(
    given: Sequence[Int], wanted: Sequence[Int], defined: Mapping[Int, Int] | None = None
) -> Evaluate:
    """Return a function from the values of the variables `given` to those of `wanted`.

    Each other variable is `defined` in terms of the given ones. The function may raise an
    `OverflowError`.
    """
    names = {x: f"x{number}" for number, x in enumerate(given)}
    lines = ["def evaluate(given):", f"[{', '.join(names.values())}] = given"]

    def name_of(x: Int) -> str:
        if not isinstance(x, Expr):
            return str(int(x))
        if x not in names:
            terms = [
                " * ".join([str(factor), *[names[_whole(atom)] for atom in atoms]])
                for atoms, factor in x.terms.items()
            ]
            declare(x, " + ".join(terms))
        return names[x]

    def declare(x: Int, text: str) -> None:
        names[x] = f"x{len(names)}"
        lines.append(f"{names[x]} = {text}")

    def declare_operations(values: Sequence[Int]) -> None:
        for atom in _operations_in(values):
            if (x := _whole(atom)) not in names:
                declare(x, _OPERATORS[atom.operator].format(*map(name_of, atom.operands)))
                # Bounds at these limits hold only because a value beyond them ends the call.
                if atom.low < -LARGEST or atom.high == LARGEST:
                    lines.append(
                        f"if not {atom.low} <= {names[x]} <= {atom.high}: raise OverflowError"
                    )

    definitions = defined or {}
    declare_operations(list(definitions.values()))
    for x, value in definitions.items():
        declare(x, name_of(value))
    declare_operations(wanted)
    lines.append(f"return [{', '.join(map(name_of, wanted))}]")
    namespace: dict[str, Evaluate] = {}
    exec("\n    ".join(lines), {"isqrt": math.isqrt}, namespace)
    return namespace["evaluate"]


def _whole(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def _operations_in(values: Sequence[Int]) -> list[Atom]:
    """Return the atoms that are not variables, each after those of its operands."""
    found: set[Atom] = set()
    pending = [atom for x in values for atom in atoms_of(x)]
    while pending:
        if (atom := pending.pop()) not in found and atom.operator != "variable":
            found.add(atom)
            pending += [inner for x in atom.operands for inner in atoms_of(x)]
    return sorted(found)
