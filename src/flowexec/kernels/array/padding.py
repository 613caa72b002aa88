"""Define the ops that add a border to a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site, Tape
from flowexec.core.ops.lowering.integers import at_most, maximum
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, unknown_shape
from flowexec.graph.building import IntsLike, add_node, all_or_nothing, int_vector
from flowexec.graph.positions import int_tensor
from flowexec.graph.tensor import Tensor, TensorLike
from flowexec.kernels.array.filling import scalar_of
from flowexec.kernels.builders import as_tensor, in_common_dtype
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import elements, require_rank, require_sizes
from flowexec.kernels.value_functions import rearranged


def _widths(c: InferenceContext) -> list[tuple[Dim, list[Dim]]] | None:
    """Return each axis's size and its pair of paddings, or None if the rank is unknown."""
    x, paddings = c.input(0), c.input(1)
    require_rank(paddings, "paddings", 2)
    rows, columns = paddings.with_rank(2)
    if d.provably_differ(rows, x.rank) or d.provably_differ(columns, 2):
        raise InvalidArgumentError(
            f"paddings must have shape {Shape([x.rank, 2])}, a pair for each axis, not {paddings}"
        )
    dims = (x or unknown_shape(rows if isinstance(rows, int) else None)).dims
    if dims is None:
        return None
    if (widths := elements(c, 1)) is None:
        widths = np.full((len(dims), 2), None)
    require_sizes(widths.flat, "a padding")
    return list(zip(dims, widths.tolist(), strict=True))


def _pad_shape(c: InferenceContext) -> None:
    if c.num_inputs > 2:
        require_rank(c.input(2), "constant_values", 0)
    if (widths := _widths(c)) is not None:
        c.set_output(0, [d.total([size, *pair]) for size, pair in widths])


def _pairs(x: Array, paddings: Array) -> list[list[int]]:
    """Return `paddings` as a list, having checked that it has a valid pair for each axis of `x`."""
    pairs: list[list[int]] = paddings.tolist()
    if paddings.shape != (x.ndim, 2) or any(min(pair) < 0 for pair in pairs):
        raise InvalidArgumentError(f"cannot pad {list(x.shape)} by {pairs}")
    return pairs


def padded(xp: ModuleType, x: Array, pairs: list[list[int]], border: Array | None = None) -> Any:
    """Return a copy of `x` that is padded by `pairs` with `border`, or by default with zeros."""
    widths = list(zip(x.shape, pairs, strict=True))
    fill = scalar_of(0, x.dtype) if border is None else border
    result = xp.full([size + sum(pair) for size, pair in widths], fill, x.dtype)
    result[(*[slice(before, before + size) for size, (before, _) in widths], ...)] = x
    return result


def lower_padded(
    tape: Tape,
    x: AbstractArray,
    pairs: Sequence[Sequence[Int]],
    border: AbstractArray | None = None,
    *,
    is_dense: bool = False,
) -> AbstractArray:
    """Lower `padded`, writing each element once.

    The result keeps the memory layout of `x`, unless `is_dense` asks for C order.
    """
    fill = border or tape.constant(np.zeros((), x.dtype))
    shape = _padded_shape(x, pairs)
    inside = result = tape.empty(shape, x.dtype) if is_dense else tape.empty_like(shape, x)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, pairs, strict=True)):
        tape.copy(inside.narrow(axis, 0, before), fill)
        tape.copy(inside.narrow(axis, before + size, after), fill)
        inside = inside.narrow(axis, before, size)
    tape.copy(inside, x)
    return result


def _padded_shape(x: AbstractArray, pairs: Sequence[Sequence[Int]]) -> list[Int]:
    return [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]


def _required_pairs(tape: Tape, x: AbstractArray, paddings: Array) -> list[list[Int]]:
    """Return `paddings` as a list, and state the checks of `_pairs` as requirements."""
    tape.merge(paddings.shape, (x.ndim, 2))
    tape.require_sizes(paddings.ravel().tolist())
    return list(paddings.tolist())


def _lower_pad(
    site: Site, x: AbstractArray, paddings: Array, border: AbstractArray | None = None
) -> AbstractArray:
    site.tape.merge(border.shape if border else (), ())
    return lower_padded(site.tape, x, _required_pairs(site.tape, x, paddings), border)


def _pad(x: Array, paddings: Array, border: Array | None = None, *, xp: ModuleType) -> Any:
    if border is not None:
        require_rank(border.shape, "constant_values", 0)
    return padded(xp, x, _pairs(x, paddings), border)


def _pad_value(c: InferenceContext) -> Any:
    x, paddings = elements(c, 0), c.input_value(1)
    value = elements(c, 2) if c.num_inputs > 2 else np.array(0)
    if x is None or paddings is None or value is None:
        return None
    return _pad(x, paddings, value, xp=np)


def _padding(
    name: str, inputs: Sequence[str] = (), attrs: Sequence[str] = (), **options: Any
) -> Callable[[Any], Any]:
    return builtin(
        name,
        inputs=["input: T", "paddings: Tpaddings", *inputs],
        outputs=["output: T"],
        attrs=["T: type", f"Tpaddings: {INDEX_TYPE}", *attrs],
        host_memory=["paddings"],
        **options,
    )


_RULES = {"shape_fn": _pad_shape, "value_fn": _pad_value, "lowering": Lowering(_lower_pad)}
_padding("Pad", [], [], **_RULES)(_pad)
_padding("PadV2", ["constant_values: T"], [], **_RULES)(_pad)


def _check_mirror(size: Dim, pair: Sequence[Dim], mode: str) -> None:
    if isinstance(size, int):
        most = max(size - (mode == "REFLECT"), 0)
        if any(isinstance(width, int) and width > most for width in pair):
            raise InvalidArgumentError(
                f"{mode} pads a dimension of {size} by at most {most}, not by {Shape(pair)}"
            )


def _mirror_pad_shape(c: InferenceContext) -> None:
    _pad_shape(c)
    for size, pair in _widths(c) or ():
        _check_mirror(size, pair, c.get_attr("mode"))


def _lower_mirror_pad(site: Site, x: AbstractArray, paddings: Array) -> AbstractArray:
    tape, edge = site.tape, int(site.attrs["mode"] == "REFLECT")
    pairs = _required_pairs(tape, x, paddings)
    views = [tape.empty_like(_padded_shape(x, pairs), x)]
    for axis, (size, pair) in enumerate(zip(x.shape, pairs, strict=True)):
        tape.require(*[at_most(width, maximum(size - edge, 0)) for width in pair])
        views.append(views[-1].narrow(axis, pair[0], size))
    tape.copy(views.pop(), x)
    for axis, view in reversed(list(enumerate(views))):
        before, after = pairs[axis]
        end = before + x.shape[axis]
        for start, width, first in (0, before, 2 * before + edge - 1), (end, after, end - edge - 1):
            tape.copy(view.narrow(axis, start, width), view.narrow(axis, first, width, -1))
    return views[0] if views else x


def _mirror_pad_value(c: InferenceContext) -> Any:
    return rearranged(c, functools.partial(_mirror_pad, xp=np, mode=c.get_attr("mode")), [0])


@_padding(
    "MirrorPad",
    attrs=["mode: {'REFLECT', 'SYMMETRIC'}"],
    shape_fn=_mirror_pad_shape,
    value_fn=_mirror_pad_value,
    lowering=Lowering(_lower_mirror_pad),
)
def _mirror_pad(x: Array, paddings: Array, *, xp: ModuleType, mode: str) -> Any:
    pairs = _pairs(x, paddings)
    for size, pair in zip(x.shape, pairs, strict=True):
        _check_mirror(size, pair, mode)
    return xp.pad(x, pairs, mode.lower()) if pairs else x.copy()


def pad(
    x: TensorLike,
    pad_width: IntsLike | Iterable[IntsLike],
    mode: Literal["constant", "reflect", "symmetric"] = "constant",
    *,
    constant_values: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Add a border around `x`.

    `pad_width` is a `(before, after)` pair for each axis, one pair for all axes, or one int. In the
    mode "constant", the border holds the scalar `constant_values`, which is zero by default. In the
    other modes it mirrors `x`: "symmetric" repeats the edge, and "reflect" does not. A mirrored
    border can be no wider than one mirror image of `x`.
    """
    with all_or_nothing("Pad", name, x, pad_width, constant_values):
        if isinstance(constant_values, Tensor):
            x, _ = in_common_dtype(x, constant_values)
        x = as_tensor(x)
        paddings = _paddings(x, pad_width)
        if mode not in ("constant", "reflect", "symmetric"):
            raise InvalidArgumentError(
                f"mode is 'constant', 'reflect' or 'symmetric', not {mode!r}"
            )
        if mode != "constant":
            if constant_values is not None:
                raise InvalidArgumentError(f"mode {mode!r} takes no constant_values")
            return add_node("MirrorPad", x, paddings, mode=mode.upper(), name=name)
        if constant_values is None:
            return add_node("Pad", x, paddings, name=name)
        return add_node("PadV2", x, paddings, constant_values, name=name)


def _paddings(x: Tensor, pad_width: Any) -> Tensor:
    """Broadcast `pad_width` to a pair for each axis of `x`."""
    widths = int_tensor(pad_width)
    if widths.shape.rank == 2 and widths.shape[0] != 1 and widths.shape[1] != 1:
        return widths
    rank = add_node("Rank", x) if x.shape.rank is None else x.shape.rank
    return add_node("BroadcastTo", widths, int_vector([rank, 2]))
