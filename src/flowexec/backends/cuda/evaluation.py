"""Compile symbolic integers into a Python function, which computes a call's sizes and addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from flowexec.core.ops.lowering.integers import LARGEST, Atom, Expr, Int, atoms_of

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
                declare(x, _expression(atom.operator, list(map(name_of, atom.operands))))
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


def _expression(operator: str, operands: Sequence[str]) -> str:
    """Return the Python expression that applies an atom's operator to the named operands."""
    match operator, operands:
        case "same", [x]:
            return x
        case "divide", [x, y]:
            return f"{x} // {y} if {y} else 0"
        case "min" | "max", [x, y]:
            return f"{operator}({x}, {y})"
        case "less", [x, y]:
            return f"1 if {x} < {y} else 0"
        case "equal", [x, y]:
            return f"1 if {x} == {y} else 0"
        case "select", [flag, then, otherwise]:
            return f"{then} if {flag} else {otherwise}"
        case "sqrt", [x]:
            return f"isqrt(max({x}, 0))"
    raise AssertionError(f"no expression for {operator} of {len(operands)} operands")


def _whole(atom: Atom) -> Expr:
    """Return the expression that consists of just this atom."""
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
