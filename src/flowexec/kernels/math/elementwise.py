"""Declare elementwise ops, with `unary` and `binary`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

from flowexec.core.ops.emitter import Element, Emitter, FusionRule
from flowexec.core.ops.inference import InferenceContext, unchanged_shape
from flowexec.core.ops.lowering import Extent, Int
from flowexec.core.ops.lowering.integers import all_of, equal
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import COMPLEX, FLOATS, Array, accumulator, name_of
from flowexec.core.types.shapes import broadcast
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.value_functions import each_element

# An op has one fusion rule for all dtypes, or a mapping from the dtypes that fuse to their rules.
Rules: TypeAlias = FusionRule | Mapping[str, FusionRule]


def broadcast_shape(c: InferenceContext) -> None:
    c.set_output(0, broadcast(c.input(0), c.input(1)))


def same_shape(a: Extent, b: Extent) -> Int:
    """Return a symbolic flag for whether two operands have one shape, for a rule to require."""
    return all_of([equal(a.rank, b.rank), *map(equal, a.shape[::-1], b.shape[::-1])])


def widened(x: Array) -> Array:
    """Return `x` in the dtype to compute in, so that a 16-bit result is rounded only once."""
    return x.astype(accumulator(x.dtype), copy=False)


def _by_dtype(fuse: Rules | None) -> Callable[[Mapping[str, Any]], FusionRule | None]:
    return lambda attrs: fuse if callable(fuse) else (fuse or {}).get(name_of(attrs["T"]))


def unary(
    name: str,
    types: frozenset[str],
    fuse: Rules | None = None,
    args: tuple[str, str] = ("x", "y"),
    *,
    result: str = "T",
    on_dims: Callable[[Dim], Dim] | None = None,
    **options: Any,
) -> Callable[[Any], Any]:
    """Register an elementwise op of one input, and return a decorator for its kernel.

    The input has one of `types`, and the output has the dtype `result`. `args` names the input and
    the output. `on_dims` computes the op on a dimension, so that inference can follow arithmetic on
    shapes. `options` go to `builtin`.
    """
    return builtin(
        name,
        inputs=[f"{args[0]}: T"],
        outputs=[f"{args[1]}: {result}"],
        attrs=[type_attr("T", types)],
        shape_fn=unchanged_shape,
        value_fn=each_element(on_dims) if on_dims else None,
        fusion=_by_dtype(fuse),
        **options,
    )


def binary(
    name: str,
    types: frozenset[str],
    fuse: Rules | None = None,
    args: tuple[str, str] = ("x", "y"),
    *,
    result: str = "T",
    on_dims: Callable[[Dim, Dim], Dim] | None = None,
    **options: Any,
) -> Callable[[Any], Any]:
    """Register an elementwise op of two inputs, and return a decorator for its kernel.

    The inputs broadcast, and `args` names them. The other parameters are those of `unary`.
    """
    return builtin(
        name,
        inputs=[f"{arg}: T" for arg in args],
        outputs=[f"z: {result}"],
        attrs=[type_attr("T", types)],
        shape_fn=broadcast_shape,
        value_fn=each_element(on_dims) if on_dims else None,
        fusion=_by_dtype(fuse),
        **options,
    )


def zero_guarded(name: str, guard: int, fuse: FusionRule, compute: Callable[..., Any]) -> None:
    """Register an op that gives 0 wherever operand `guard` is 0, and else `compute(xp, x, y)`."""

    def rule(e: Emitter, *operands: Element) -> Element:
        zero = e.constant(0, operands[0])
        return e.select(e.compare("==", operands[guard], zero), zero, fuse(e, *operands))

    @binary(name, FLOATS | COMPLEX, rule)
    def kernel(x: Array, y: Array, *, xp: ModuleType) -> Any:
        result = xp.where((x, y)[guard] == 0, 0, compute(xp, widened(x), widened(y)))
        return result.astype(x.dtype, copy=False)
