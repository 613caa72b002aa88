"""Find the results that share memory with an array that the caller must not overwrite."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flowexec.compiler.ir import Program, Value
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import read_only


def buffer_owners(program: Program, values: Sequence[Value]) -> list[Value]:
    """Return, for each of `values`, the value whose buffer it may be a view of."""
    owners: dict[Value, Value] = {}
    for instruction in program.instructions:
        if (kernel := instruction.builtin) and kernel.is_view:
            for index, output in enumerate(instruction.outputs):
                source = instruction.inputs[kernel.viewed_input(index)]
                owners[output] = owners.get(source, source)
    return [owners.get(value, value) for value in values]


def _with_aliases(program: Program, owners: set[Value]) -> set[Value]:
    """Add to `owners` the buffers that control flow may alias with them, and return the set.

    Any output of a node with subgraphs may be any of its inputs.
    """
    ends = [x.inputs + x.outputs for x in program.instructions if x.nested and x.builtin]
    if not ends:
        return owners
    flat = iter(buffer_owners(program, [value for values in ends for value in values]))
    groups = [{next(flat) for _ in values} for values in ends]
    for group in groups + groups[::-1] + groups:
        if not owners.isdisjoint(group):
            owners |= group
    return owners


def result_guards(program: Program) -> list[tuple[int, Callable[[Array], Array]]]:
    """Return the index of each result that needs protection, with the function that protects it.

    A result is made read-only if it aliases a constant, or an array that a user's kernel has seen.
    It is copied if it aliases another result only because equal nodes were merged.
    """
    seen = [v for x in program.instructions if x.builtin is None for v in x.inputs]
    kept_by_kernels = _with_aliases(program, set(buffer_owners(program, seen)))
    owners_as_built = program.fetched_buffers
    first_built_as: dict[Value, Value] = {}
    guards: list[tuple[int, Callable[[Array], Array]]] = []
    for index, owner in enumerate(buffer_owners(program, program.fetches)):
        if owner.producer is not None and owner.producer.builtin is None:
            continue  # A kernel's output is read-only from the start.
        if (
            owner.tensor.node.op == "Const"
            or owner.constant is not None
            or owner in kept_by_kernels
        ):
            guards.append((index, read_only))
        elif first_built_as.setdefault(owner, owners_as_built[index]) is not owners_as_built[index]:
            guards.append((index, np.copy))
    return guards
