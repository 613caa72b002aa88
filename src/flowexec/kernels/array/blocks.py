"""Define the ops that move each block of pixels into the batch or the channels, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.lowering import AbstractArray, Int, Lowering, Site
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape, unknown_shape
from flowexec.kernels.array.padding import padded
from flowexec.kernels.define import INDEX_TYPE, builtin
from flowexec.kernels.inputs import elements, ints, require_rank, require_sizes
from flowexec.kernels.nn.channels import DATA_FORMAT, with_layout

_BLOCK_SIZE = "block_size: int >= 2"

# A rule returns the output's dimensions, given those of the input and of the block, and a pair of
# margins for each axis of the block.
_BatchRule: TypeAlias = Callable[[Sequence[Dim], Sequence[Dim], list[list[Dim]]], list[Any]]


def _exact_quotient(size: Dim, parts: Dim, what: str) -> Dim:
    """Return `size // parts`, and refuse a division that is known to leave a remainder."""
    if isinstance(size, int) and isinstance(parts, int) and size % parts:
        raise InvalidArgumentError(f"{what} is {size}, which is no multiple of {parts}")
    return d.floor_divide(d.as_size(size), d.as_size(parts))


def _check_block(dims: Sequence[Dim], block: Sequence[Dim], margins: list[list[Dim]]) -> None:
    if len(dims) <= len(block):
        raise InvalidArgumentError(
            f"the input must have a batch axis and {len(block)} more, but has shape {Shape(dims)}"
        )
    if any(isinstance(size, int) and size < 1 for size in block):
        raise InvalidArgumentError(f"the block's sizes must be positive, not {list(block)}")
    require_sizes([amount for pair in margins for amount in pair], "a padding or a crop")


def _space_to_batch_dims(
    dims: Sequence[Dim], block: Sequence[Dim], paddings: list[list[Dim]]
) -> list[Any]:
    """Return the dimensions of the output of SpaceToBatch."""
    _check_block(dims, block, paddings)
    places = [
        _exact_quotient(d.total([size, *pair]), step, "a padded dimension")
        for size, step, pair in zip(dims[1:], block, paddings, strict=False)
    ]
    return [d.product([dims[0], *block]), *places, *dims[len(block) + 1 :]]


def _batch_to_space_dims(
    dims: Sequence[Dim], block: Sequence[Dim], crops: list[list[Dim]]
) -> list[Any]:
    """Return the dimensions of the output of BatchToSpace."""
    _check_block(dims, block, crops)
    sizes = [
        d.subtract(d.multiply(size, step), d.total(pair))
        for size, step, pair in zip(dims[1:], block, crops, strict=False)
    ]
    require_sizes(sizes, "a cropped dimension")
    return [
        _exact_quotient(dims[0], d.product(block), "the batch"),
        *sizes,
        *dims[len(block) + 1 :],
    ]


def _space_to_batch(xp: ModuleType, x: Array, block: list[int], paddings: list[list[Any]]) -> Any:
    shape, count = _space_to_batch_dims(x.shape, block, paddings), len(block)
    rest = x.shape[count + 1 :]
    whole = padded(xp, x, [[0, 0], *paddings, *[[0, 0]] * len(rest)])
    pairs = [size for pair in zip(shape[1:], block, strict=False) for size in pair]
    cells = whole.reshape(len(x), *pairs, math.prod(rest))
    order = *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)
    return cells.transpose(order).reshape(shape)


def _batch_to_space(xp: ModuleType, x: Array, block: list[int], crops: list[list[Any]]) -> Any:
    shape, count = _batch_to_space_dims(x.shape, block, crops), len(block)
    places, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    cells = x.reshape(*block, shape[0], *places, math.prod(rest))
    pairs = [axis for i in range(count) for axis in (count + 1 + i, i)]
    whole = cells.transpose(count, *pairs, -1).copy()
    whole = whole.reshape(shape[0], *map(d.multiply, places, block), *rest)
    kept = [slice(pair[0], pair[0] + size) for pair, size in zip(crops, shape[1:], strict=False)]
    return xp.ascontiguousarray(whole[:, *kept])


def _require_pairs(margins: Shape | tuple[int, ...], count: Dim, what: str) -> None:
    require_rank(margins, what, 2)
    if d.provably_differ(margins[0], count) or d.provably_differ(margins[1], 2):
        raise InvalidArgumentError(
            f"{what} must have shape {Shape([count, 2])}, a pair for each axis of the block, not"
            f" {Shape(margins)}"
        )


def _define_batching(
    name: str, what: str, older_type: str, rule: _BatchRule, move: Callable[..., Any]
) -> None:
    """Register the op for any block, and its older version for square blocks of images."""

    def infer(c: InferenceContext, x: Shape, block: list[Dim] | None) -> None:
        last = c.num_inputs - 1
        _require_pairs(c.input(last), None if block is None else len(block), what)
        if x.dims is None or block is None:
            c.set_output(0, unknown_shape(x.rank))
            return
        known = elements(c, last)
        margins: Any = [[None, None]] * len(block) if known is None else known.tolist()
        c.set_output(0, rule(x.dims, block, margins))

    def any_block_shape(c: InferenceContext) -> None:
        require_rank(c.input(1), "block_shape", 1)
        infer(c, c.input(0), c.input_dims(1))

    def square_block_shape(c: InferenceContext) -> None:
        infer(c, with_layout(c.input(0), "the input", "NHWC"), [c.get_attr("block_size")] * 2)

    @builtin(
        f"{name}ND",
        inputs=["input: T", "block_shape: Tblock_shape", f"{what}: T{what}"],
        outputs=["output: T"],
        attrs=["T: type", f"Tblock_shape: {INDEX_TYPE}", f"T{what}: {INDEX_TYPE}"],
        shape_fn=any_block_shape,
        host_memory=["block_shape", what],
    )
    def any_block(x: Array, block: Array, margins: Array, *, xp: ModuleType) -> Any:
        _require_pairs(margins.shape, block.size, what)
        return move(xp, x, ints(block, "block_shape", 1), margins.tolist())

    @builtin(
        name,
        inputs=["input: T", f"{what}: {older_type}"],
        outputs=["output: T"],
        attrs=["T: type", f"{older_type}: {INDEX_TYPE}", _BLOCK_SIZE],
        shape_fn=square_block_shape,
        host_memory=[what],
    )
    def square_block(x: Array, margins: Array, *, xp: ModuleType, block_size: int) -> Any:
        with_layout(Shape(x.shape), "the input", "NHWC")
        _require_pairs(margins.shape, 2, what)
        return move(xp, x, [block_size] * 2, margins.tolist())


_define_batching("SpaceToBatch", "paddings", "Tpaddings", _space_to_batch_dims, _space_to_batch)
_define_batching("BatchToSpace", "crops", "Tidx", _batch_to_space_dims, _batch_to_space)


def _space_to_depth_size(size: Dim, letter: str, step: int) -> Dim:
    """Return the size that SpaceToDepth gives to the axis called `letter`."""
    return d.multiply(size, step**2) if letter == "C" else _exact_quotient(size, step, letter)


def _depth_to_space_size(size: Dim, letter: str, step: int) -> Dim:
    """Return the size that DepthToSpace gives to the axis called `letter`."""
    return _exact_quotient(size, step**2, letter) if letter == "C" else d.multiply(size, step)


def _define_depth(name: str, rule: Callable[[Dim, str, int], Dim]) -> None:
    def resized(x: Shape, step: int, data_format: str) -> list[Any]:
        sizes = zip(with_layout(x, "the input", data_format), data_format, strict=True)
        return [size if letter == "N" else rule(size, letter, step) for size, letter in sizes]

    def letters(data_format: str) -> tuple[str, str]:
        """Return the input's and the output's axes. y and x are the position within a block."""
        deep, wide = data_format.replace("C", "yxC"), data_format.replace("HW", "HyWx")
        return (wide, deep) if rule is _space_to_depth_size else (deep, wide)

    def lower(site: Site, x: AbstractArray) -> AbstractArray:
        step, data_format = site.attrs["block_size"], site.attrs["data_format"]
        source, target = letters(data_format)
        wide, deep = {"H": step, "W": step}, {"C": step**2}
        before, after = (wide, deep) if rule is _space_to_depth_size else (deep, wide)
        axes = zip(data_format, x.shape, strict=True)
        sizes: dict[str, Int] = {letter: size // before.get(letter, 1) for letter, size in axes}
        site.tape.merge(x.shape, [sizes[letter] * before.get(letter, 1) for letter in data_format])
        cells = site.tape.reshape(x, [sizes.get(letter, step) for letter in source])
        shape = [sizes[letter] * after.get(letter, 1) for letter in data_format]
        return site.tape.reshape(cells.transpose(list(map(source.index, target))), shape)

    @builtin(
        name,
        inputs=["input: T"],
        outputs=["output: T"],
        attrs=["T: type", _BLOCK_SIZE, DATA_FORMAT],
        shape_fn=lambda c: c.set_output(
            0, resized(c.input(0), c.get_attr("block_size"), c.get_attr("data_format"))
        ),
        lowering=Lowering(lower),
    )
    def move(x: Array, *, block_size: int, data_format: str) -> Array:
        shape = resized(Shape(x.shape), block_size, data_format)
        source, target = letters(data_format)
        sizes = dict(zip(data_format, map(min, x.shape, shape), strict=True))
        cells = x.reshape([sizes.get(letter, block_size) for letter in source])
        return cells.transpose(list(map(source.index, target))).copy().reshape(shape)


_define_depth("SpaceToDepth", _space_to_depth_size)
_define_depth("DepthToSpace", _depth_to_space_size)
