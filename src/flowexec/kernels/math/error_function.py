"""Define erf and erfc, which NumPy lacks. Each kernel and its fusion rule follow one formula.

- In float32, `erf(x) = tanh(x P(x**2))`. That takes few passes, and saturates by itself.
- In float64, `erf(x) = x P(x**2)` up to 1, and `1 - erfc(x)` from there.
- For `x >= 0`, `erfc(x) = exp(-x**2) (1 + u P(u - 1/2)) / (1 + 2 x)`, where `u = x / (x + 3)`.

The first polynomial minimises the largest relative error of erf on [0, 4.2]. The others interpolate
at Chebyshev's nodes. All are listed from the constant term up.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from flowexec.core.ops.emitter import Element, Emitter, FusionRule
from flowexec.core.types.dtypes import FLOATS, Array, name_of
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.math.elementwise import unary, widened


class _Tail(NamedTuple):
    limit: float  # Past this, erfc rounds to 0.
    grain: int  # A multiple of 1/grain up to the limit has an exact square.
    series: Sequence[float]


# fmt: off
_UNDER_TANH = (
    1.1283792, 0.10276947, -0.00019271579, -0.0006190737, 8.7387925e-05, -5.6303647e-06,
    1.398034e-07,
)
_UP_TO_ONE = (
    1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
    0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
    1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)
_TAILS = {
    "float32": _Tail(10.5, 2**8, (
        0.50601614, -1.5545167, 2.728537, -3.3827329, 2.9486413, -1.5265472, 0.00969274,
        0.64434606, -0.27542144, -0.29484245,
    )),
    "float64": _Tail(27.5, 2**21, (
        0.5060161165394593, -1.5545166575772438, 2.7285349603268663, -3.3827473814093603,
        2.948737533533051, -1.5257613170711937, 0.008896724116616834, 0.6297308573436772,
        -0.2924522279959963, -0.21364379019367652, 0.21191964069826072, 0.08856705632426747,
        -0.13657600602098302, -0.056157494645865474, 0.08821276722464644, 0.050872721391071955,
        -0.05408045218401578, -0.051156903177944496, 0.02472351859187303, 0.04544600813886906,
        0.0012382510851199758, -0.02489029750992516, -0.011641136916430327,
    )),
}
# fmt: on

# The passes over this many elements stay in the cache.
_BLOCK = 2**15


def _in_blocks(xp: ModuleType, formula: Callable[[ModuleType, Array], Any], x: Array) -> Any:
    flat, result = x.ravel(), xp.empty(x.size, x.dtype)
    for start in range(0, x.size, _BLOCK):
        result[start : start + _BLOCK] = formula(xp, widened(flat[start : start + _BLOCK]))
    return result.reshape(x.shape)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


def _tail(xp: ModuleType, x: Array) -> Any:
    """Return `erfc(abs(x))`.

    The exponential would magnify the rounding of `x * x`, so the square is split into an exact part
    and a small rest.
    """
    limit, grain, series = _TAILS[name_of(x.dtype)]
    x = xp.minimum(xp.abs(x), limit)
    u, coarse = x / (x + 3), xp.floor(x * grain) * (1 / grain)
    scaled = (_polynomial(u - 0.5, series) * u + 1) / (x + x + 1)
    return scaled * xp.exp((coarse - x) * (coarse + x)) * xp.exp(-coarse * coarse)


def _fuse_tail(e: Emitter, x: Element, tail: _Tail) -> Element:
    number = functools.partial(e.constant, like=x)
    x = e.minimum(e.absolute(x), number(tail.limit))
    u = e.divide(x, e.add(x, number(3)))
    coarse = e.multiply(e.floor(e.multiply(x, number(tail.grain))), number(1 / tail.grain))
    series = e.polynomial(e.subtract(u, number(0.5)), tail.series)
    scaled = e.divide(e.add(e.multiply(series, u), number(1)), e.polynomial(x, (1, 2)))
    rest = e.exp(e.multiply(e.subtract(coarse, x), e.add(coarse, x)))
    return e.multiply(e.multiply(scaled, rest), e.exp(e.multiply(e.negative(coarse), coarse)))


def _erf_block(xp: ModuleType, x: Array) -> Any:
    if x.itemsize == 4:
        return xp.tanh(_polynomial(x * x, _UNDER_TANH) * x)
    near, far = _polynomial(x * x, _UP_TO_ONE) * x, xp.copysign(1 - _tail(xp, x), x)
    return xp.where(xp.abs(x) < 1, near, far)


def _fuse_erf32(e: Emitter, x: Element) -> Element:
    return e.tanh(e.multiply(e.polynomial(e.multiply(x, x), _UNDER_TANH), x))


def _fuse_erf64(e: Emitter, x: Element) -> Element:
    one = e.constant(1, x)
    near = e.multiply(e.polynomial(e.multiply(x, x), _UP_TO_ONE), x)
    far = e.subtract(one, _fuse_tail(e, x, _TAILS["float64"]))
    far = e.select(e.compare("<", x, one), e.negative(far), far)
    return e.select(e.compare("<", e.absolute(x), one), near, far)


def _for_all_floats(single: FusionRule, double: FusionRule) -> dict[str, FusionRule]:
    """Return the rule of each dtype. The 16-bit floats are computed in float32."""
    return dict.fromkeys(FLOATS, single) | {"float64": double}


def _cost(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> int:
    return 10 * math.prod(output)


@unary("Erf", FLOATS, _for_all_floats(_fuse_erf32, _fuse_erf64), cost=_cost)
def _erf(x: Array, *, xp: ModuleType) -> Any:
    return _in_blocks(xp, _erf_block, x)


def erf(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return the error function of each element."""
    return add_node("Erf", x, name=name)


def _erfc_block(xp: ModuleType, x: Array) -> Any:
    # This gives `2 - tail` where x is negative. `where` is slow when the signs are unpredictable.
    return xp.abs(_tail(xp, x) - (x < 0) * x.dtype.type(2))


def _fuse_erfc(e: Emitter, x: Element, tail: _Tail) -> Element:
    result = _fuse_tail(e, x, tail)
    is_negative = e.compare("<", x, e.constant(0, x))
    return e.select(is_negative, e.subtract(e.constant(2, x), result), result)


@unary(
    "Erfc",
    FLOATS,
    _for_all_floats(*[functools.partial(_fuse_erfc, tail=tail) for tail in _TAILS.values()]),
    cost=_cost,
)
def _erfc(x: Array, *, xp: ModuleType) -> Any:
    return _in_blocks(xp, _erfc_block, x)


def erfc(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Return `1 - erf(x)`, which stays precise even where it is tiny."""
    return add_node("Erfc", x, name=name)
