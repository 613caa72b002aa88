"""How a loop walks contiguous inputs that broadcast against each other.

Neighbouring axes along which the same inputs repeat count as one. Three such axes are enough
for biases, masks and per-channel scales; a loop that needs more runs unfused.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from flowexec.compiler.native.spec import LoopSpec
from flowexec.core.dtypes import Array
from flowexec.core.errors import InvalidArgumentError
from flowexec.core.shapes import SCALAR, Shape, broadcast

# A geometry is int64s: these three sizes, then for each input its stride along the three axes.
TOTAL, MIDDLE, INNER, STRIDES = range(4)
AXES = 3

RealShape = tuple[int, ...]


def common_shape(spec: LoopSpec, shapes: Sequence[RealShape]) -> RealShape | None:
    """The shape of the loop and of all its outputs; None if they have no single one."""
    known = [*map(Shape, shapes), *[SCALAR] * len(spec.scalars)]
    try:
        for operation in spec.operations:
            operands = [known[index] for index in operation.operands]
            known.append(functools.reduce(broadcast, operands))
            if operation.shape(*operands) != known[-1]:
                return None
    except InvalidArgumentError:
        return None
    is_common = all(known[index] == known[-1] for index, _ in spec.outputs)
    return cast(RealShape, known[-1].dims) if is_common else None


def make_geometry(shape: RealShape, shapes: Sequence[RealShape]) -> Array | None:
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    axes = [(size, [each[i] != 1 for each in padded]) for i, size in enumerate(shape) if size != 1]
    merged = [
        (math.prod(size for size, _ in run), moves)
        for moves, run in itertools.groupby(axes, key=lambda axis: axis[1])
    ]
    if len(merged) > AXES:
        return None
    merged[:0] = [(1, [False] * len(shapes))] * (AXES - len(merged))
    words = [math.prod(shape), merged[1][0], merged[2][0]]
    for index in range(len(shapes)):
        extents = [size if moves[index] else 1 for size, moves in merged]
        words += [math.prod(extents[i + 1 :]) * moves[index] for i, (_, moves) in enumerate(merged)]
    return np.array(words, np.int64)
