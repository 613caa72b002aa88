"""Build the launch that evaluates an ensemble of decision trees."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowexec.backends.cpu.records import Forest, Operand
from flowexec.backends.cpu.specs import ForestSpec
from flowexec.backends.cpu.threads import share_of, tasks_for
from flowexec.core.ops.lowering import AbstractArray
from flowexec.core.ops.lowering.integers import ceiling, minimum
from flowexec.core.types.dtypes import Array

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

_NANOSECONDS_PER_WALK = 20
# A task reads its rows again for each few trees, so they should stay in the cache.
_MOST_ROWS_PER_TASK = 256


def launch_forest(tape: CpuTape, x: AbstractArray, *tables: Array) -> AbstractArray:
    """Return the float64 scores of each row of `x`, given the tables of `fx.TreeEnsemble`."""
    (groups, trees), width, rows = tables[0].shape, tables[-1].shape[1], x.shape[0]
    x, arrays = tape.dense(x), [tape.dense(tape.constant(table)) for table in tables]
    scores = tape.empty([rows, groups * width], np.dtype(np.float64))
    tape.copy(scores, tape.constant(np.zeros(())))
    time = rows * groups * trees * (_NANOSECONDS_PER_WALK + width)
    per_task = minimum(share_of(rows, tasks_for(time)), _MOST_ROWS_PER_TASK)
    features, sizes = Operand(x.address, x.shape[1] * x.itemsize), (groups, trees, width)
    record = Forest(features, rows, per_task, scores.address, *sizes, *[y.address for y in arrays])
    tape.launch(ForestSpec(x.dtype), record, ceiling(rows, per_task), time, [x, scores])
    return scores
