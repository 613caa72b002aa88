"""Fuse attention into one launch, which never stores all of its scores.

Attention is first lowered as three launches: a product, a loop over whole rows, and a product. Each
row of the last depends only on the same row of the first, so one task can take a few rows through
all three while they are in the cache. The usual kernels do the work, so the result has the same
bits as it would unfused.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowexec.backends.cpu.records import MAX_ATTENTION_WORDS, Attention, Loop, Product, words
from flowexec.backends.cpu.sums import rows_per_task
from flowexec.backends.cpu.threads import helpers_for, share_of, tasks_for
from flowexec.backends.statements import Block, Launch, Reserve, flat
from flowexec.core.ops.lowering import AbstractArray, Int
from flowexec.core.ops.lowering.integers import ceiling, maximum, minimum, product

if TYPE_CHECKING:
    from flowexec.backends.cpu.tape import CpuTape

# The scores of a task should stay in the second-level cache, beside its keys and values.
_BYTES_PER_TASK = 2**16
_FEWEST_ROWS, _MOST_ROWS = 24, 144


class Stage(NamedTuple):
    """One of the three launches, with its record not yet flattened into words."""

    record: Any
    arrays: list[AbstractArray]
    statement: Launch


def launch_attention(
    tape: CpuTape, block: Block, stages: list[Stage], scores: AbstractArray, weights: AbstractArray
) -> bool:
    """Add the statements of `block` with its three launches fused, and return True.

    If the launches cannot be fused, add nothing and return False.
    """
    inner = scores.buffer, weights.buffer
    stages = [x for x in stages if any(y.buffer in inner for y in x.arrays)]
    if not _are_aligned(stages, scores, weights):
        return False
    joined, statements = [x.statement for x in stages], list(flat(block))
    end = [id(x) for x in statements].index(id(joined[-1]))
    for statement in statements[:end]:  # The others pack the keys and the values, or check sizes.
        is_replaced = isinstance(statement, Reserve) and statement.buffer in inner
        if not is_replaced and not any(statement is x for x in joined):
            tape.add(statement)

    rows, length = scores.shape[-2:]
    batches, time = product(scores.shape[:-2]), sum(x.time for x in joined)
    fitting = _BYTES_PER_TASK // maximum(length * scores.itemsize, 1)
    tall = rows_per_task(
        rows, share_of(tasks_for(time), batches), fitting, _FEWEST_ROWS, _MOST_ROWS
    )
    tall = minimum(tall, maximum(rows, 1))
    blocks, workers = ceiling(rows, tall), helpers_for(time) + 1
    buffers = [tape.empty([workers, tall, length], x.dtype) for x in (scores, weights)]
    records = [_with_tasks(x.record, tall, blocks) for x in stages]
    # The loop's own scratch has room only for the threads that it would have used by itself.
    scratch = tape.empty([workers, records[1][0].scratch_per_worker], np.dtype(np.uint8))
    records[1][0] = records[1][0]._replace(scratch=scratch.address)
    flattened = [word for record in records for word in words(record)]
    places = [i for x in (scores, weights) for i, word in enumerate(flattened) if word == x.address]
    for index, place in enumerate(places):
        flattened[place] = buffers[index // 2].address
    starts = list(itertools.accumulate([len(list(words(x))) for x in records], initial=0))
    header = Attention(
        rows=rows,
        per_task=tall,
        blocks=blocks,
        row_length=length,
        kernels=(joined[0].kernel, joined[1].kernel, joined[2].kernel),
        starts=(starts[1], starts[2], starts[3]),
        scores=(places[0], places[1], length * scores.itemsize),
        weights=(places[2], places[3], length * weights.itemsize),
    )
    arrays = [y for x in stages for y in x.arrays if y.buffer not in inner]
    tape.launch(
        "attention", [header, *flattened], batches * blocks, time, [*arrays, *buffers, scratch]
    )
    # One example is a loop that could not be the last product's epilogue.
    tape.add(statements[end + 1 :])
    return True


def _are_aligned(stages: list[Stage], scores: AbstractArray, weights: AbstractArray) -> bool:
    """Return whether the stages cover the same rows, and alone use the scores and the weights."""
    if [type(x.record[0]) for x in stages] != [Product, Loop, Product]:
        return False
    if scores.shape != weights.shape or not (scores.is_dense and weights.is_dense):
        return False
    first, loop, second = (x.record[0] for x in stages)
    flattened = [word for x in stages for word in words(x.record)]
    return (
        first.a.total == second.a.total == scores.shape[-2]
        and second.a.data == weights.address
        and second.run_length == scores.shape[-1]
        and loop.total == scores.size
        and stages[2].arrays[0].shape == weights.shape
        and all(flattened.count(x.address) == 2 for x in (scores, weights))
        and len(flattened) <= MAX_ATTENTION_WORDS
    )


def _with_tasks(record: list[Any], tall: Int, blocks: Int) -> list[Any]:
    """Return the record of a stage whose tasks each take `tall` whole rows."""
    head, *rest = record
    if isinstance(head, Loop):
        return [head._replace(per_task=tall * head.row_length), *rest]
    strips = head.strips._replace(per_task=head.strips.total)
    return [
        head._replace(a=head.a._replace(per_task=tall), strips=strips, blocks=(blocks, 1)),
        *rest,
    ]
