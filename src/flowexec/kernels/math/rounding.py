"""Rounding to whole numbers, in the same dtype."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from flowexec.core.types.dtypes import COMPLEX, FLOATS, SIGNED, Array
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.math.elementwise import unary

unary("Floor", FLOATS, lambda e, x: e.floor(x))("floor")


def floor(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Round each float down to a whole number."""
    return add_node("Floor", x, name=name)


unary("Ceil", FLOATS, lambda e, x: e.negative(e.floor(e.negative(x))))("ceil")


def ceil(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Round each float up to a whole number."""
    return add_node("Ceil", x, name=name)


@unary(
    "Round",
    SIGNED | FLOATS | COMPLEX,
    dict.fromkeys(SIGNED, lambda e, x: x) | dict.fromkeys(FLOATS, lambda e, x: e.rint(x)),
    on_dims=lambda x: x,
)
def _round(x: Array, *, xp: ModuleType) -> Any:
    return x.copy() if x.dtype.kind == "i" else xp.rint(x)


def round(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Round each element to the nearest whole number, and a tie to the even one."""
    return add_node("Round", x, name=name)


unary("Rint", FLOATS, lambda e, x: e.rint(x))("rint")
