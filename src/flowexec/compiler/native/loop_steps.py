"""The step of a fused loop: how it walks inputs that broadcast against each other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from flowexec.compiler.native.backend import compiled
from flowexec.compiler.native.ghosts import merged_axes
from flowexec.compiler.native.recording import (
    Axes,
    Recording,
    ceiling,
    fitted,
    helpers_for,
    tasks_for,
)
from flowexec.compiler.native.records import LANES, Address, Loop, Operand
from flowexec.compiler.spec import LoopSpec
from flowexec.core.dtypes import Array
from flowexec.core.lowering import Unsuited

# Enough for biases, masks and per-channel scales.
_AXES = 3
# Each lane adds its share of a row in order, so a longer one would lose precision.
_LONGEST_ROW = 2**16
# More than a few rows that are shorter than this are reduced faster by NumPy.
_SHORTEST_ROW, _FEW_ROWS = 8, 256


def record_loop(
    tape: Recording,
    spec: LoopSpec,
    shape: tuple[int, ...],
    inputs: Sequence[Array],
    scalars: Sequence[Array],
    outputs: Sequence[Array],
) -> None:
    """Each output is dense, and has `shape`, or one element for each of its rows."""
    total, whole_rows = math.prod(shape), bool(spec.per_row)
    if whole_rows and (
        shape[-1] > _LONGEST_ROW or _has_many_under(_SHORTEST_ROW, shape[-1], total)
    ):
        raise Unsuited
    inputs, axes = _walkable(tape, shape, inputs, whole_rows)
    length, _ = axes[-1]
    if not whole_rows and _has_many_under(LANES, length, total):
        if parts := _with_longer_rows(tape, axes, inputs, outputs):
            for part_inputs, part_outputs in parts:
                record_loop(tape, spec, part_outputs[0].shape, part_inputs, scalars, part_outputs)
            return
        if length * spec.length < LANES / 2:
            raise Unsuited
    _add_step(tape, spec, axes, inputs, scalars, outputs)


def _has_many_under(limit: int, row_length: int, total: int) -> bool:
    """Whether the rows are many, and shorter than `limit`."""
    return row_length < limit and total > _FEW_ROWS * row_length


def _walkable(
    tape: Recording, shape: tuple[int, ...], inputs: Sequence[Array], whole_rows: bool
) -> tuple[Sequence[Array], Axes]:
    """The inputs, with dense copies of those that a loop cannot walk, and the axes to walk."""
    axes = _axes(shape, inputs, whole_rows)
    fits = [
        len(axes) <= _AXES and stride in (0, x.itemsize)
        for x, stride in zip(inputs, axes[-1][1], strict=True)
    ]
    if all(fits):
        return inputs, axes
    inputs = [x if fit else tape.dense(x) for x, fit in zip(inputs, fits, strict=True)]
    return inputs, _axes(shape, inputs, whole_rows)


def _add_step(
    tape: Recording,
    spec: LoopSpec,
    axes: Axes,
    inputs: Sequence[Array],
    scalars: Sequence[Array],
    outputs: Sequence[Array],
) -> None:
    (outer, middle, inner), strides = zip(*fitted(axes, _AXES, len(inputs)), strict=True)
    total, padded = outer * middle * inner, ceiling(inner, LANES) * LANES
    time = total / inner * (10 + padded * (0.1 * (len(inputs) + 1) + 0.05 * spec.length))
    grain = inner if spec.per_row else LANES
    per_task = ceiling(ceiling(total, grain), tasks_for(time)) * grain
    scratch, per_seat = Address(None, 0), padded * compiled(spec).scratch_per_element
    if per_seat:
        scratch = tape.address(tape.empty([helpers_for(time) + 1, per_seat], np.dtype(np.uint8)))
    words = np.frombuffer(b"".join([x.tobytes().ljust(8, b"\0") for x in scalars]), np.int64)
    record = [
        Loop(total, middle, inner, per_task, tape.table(words), scratch, per_seat),
        *map(Operand, map(tape.address, inputs), zip(*strides, strict=True)),
        *map(tape.address, outputs),
    ]
    tape.add(spec, record, ceiling(total, per_task), time)


def _with_longer_rows(
    tape: Recording, axes: Axes, inputs: Sequence[Array], outputs: Sequence[Array]
) -> list[tuple[list[Array], list[Array]]]:
    """Many short rows as fewer long ones and a rest, if every input is whole or the same for all.

    Such an input, like a mean for each of three colours, is repeated to the new length.
    """
    if len(axes) > 2:
        return []
    (rows, _), (length, _) = axes
    count, rest = divmod(rows, LANES)
    main: list[Array] = []
    last: list[Array] = []
    for x in [*inputs, *outputs]:
        if x.size == rows * length and x.flags.c_contiguous:
            flat, cut = x.reshape(-1), count * LANES * length
            main.append(flat[:cut].reshape(count, -1))
            last.append(flat[cut:])
        elif x.size == 1 or (
            x.size == length and x.flags.c_contiguous and not axes[0][1][len(main)]
        ):
            tape.copy(repeated := tape.empty([LANES, length], x.dtype), x.reshape(-1))
            main.append(repeated.reshape(-1))
            last.append(main[-1][: rest * length])
        else:
            return []
    return [(part[: len(inputs)], part[len(inputs) :]) for part in [main, last][: 1 + bool(rest)]]


def _axes(shape: tuple[int, ...], inputs: Sequence[Array], whole_rows: bool) -> Axes:
    strides = [
        [0] * (len(shape) - x.ndim)
        + [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
        for x in inputs
    ]
    if not inputs:
        return [(math.prod(shape), ())]
    if not whole_rows:
        return list(merged_axes(shape, *strides)) or [(1, (0,) * len(inputs))]
    last = shape[-1], tuple(each.pop() for each in strides)
    return [*merged_axes(shape[:-1], *strides), last]
