"""Generate the kernel that walks down decision trees and adds up the leaves that it reaches.

Each level of a walk depends on the one before, so several trees are walked side by side. All the
rows of a task go through those trees while the trees are in the cache.
"""

from __future__ import annotations

import functools
from typing import Any

from flowexec.backends.cpu.llvm.builder import INT64, Builder, Word, stored_type
from flowexec.backends.cpu.llvm.floats import DOUBLE
from flowexec.backends.cpu.llvm.reader import begin_kernel
from flowexec.backends.cpu.records import Forest
from flowexec.backends.cpu.specs import ForestSpec
from flowexec.kernels.math.trees import OUTCOMES

_SIDE_BY_SIDE = 8


def define_forest(module: Any, spec: ForestSpec) -> None:
    b, reader, task, _ = begin_kernel(module)
    forest, number = reader.read(Forest), stored_type(spec.dtype)
    first, ends = task * forest.per_task, b.stack_alloc(INT64, _SIDE_BY_SIDE)
    with (
        b.for_range(0, forest.groups) as group,
        b.for_range(0, forest.trees, _SIDE_BY_SIDE) as tree,
    ):
        count = b.minimum(forest.trees - tree.value, _SIDE_BY_SIDE)
        start = group.value * forest.trees + tree.value
        places = [start + b.minimum(i, count - 1) for i in range(_SIDE_BY_SIDE)]
        roots = [b.word(b.read(forest.roots, place, INT64)) for place in places]
        with b.for_range(first, b.minimum(first + forest.per_task, forest.rows)) as row:
            features = forest.x.data + row.value * forest.x.stride
            for index, end in enumerate(_walk(b, forest, features, roots, number)):
                b.store(end, b.at(ends, index, INT64))
            scores = (row.value * forest.groups + group.value) * forest.width
            with b.for_range(0, forest.width) as column:
                score = b.at(forest.scores, scores + column.value, DOUBLE)
                with b.for_range(0, count, carried=[b.load(score, typ=DOUBLE)]) as walk:
                    leaf = b.word(b.not_(b.read(ends, walk.value, INT64)))
                    term = b.read(forest.leaves, leaf * forest.width + column.value, number)
                    walk.carried = [b.fadd(walk.carried[0], b.fpext(term, DOUBLE))]
                b.store(walk.carried[0], score)
    b.ret_void()


def _walk(b: Builder, forest: Any, x: Word, roots: list[Word], number: Any) -> list[Word]:
    """Return the leaf that each tree's walk reaches.

    A leaf has a negative number, so all the walks have ended once the AND of their nodes is
    negative.
    """

    def step(node: Word) -> Word:
        # A mask keeps a leaf where it is. A select might become a branch that no CPU can predict.
        stays = b.opaque(b.word(b.ashr(node, INT64(63))))
        split = b.word(b.and_(node, b.not_(stays)))
        value = b.read(x, b.read(forest.features, split, INT64), number)
        limit = b.read(forest.thresholds, split, number)
        tests = [b.fcmp_unordered(x, value, limit) for x in (">=", ">", "uno")]
        outcome = functools.reduce(b.add, [b.zext(test, INT64) for test in tests])
        child = b.read(forest.children, split * OUTCOMES + outcome, INT64)
        return b.word(b.or_(b.and_(node, stays), b.and_(child, b.not_(stays))))

    def is_done(nodes: list[Word]) -> Word:
        return b.word(b.lshr(functools.reduce(b.and_, nodes), INT64(63)))

    with b.for_range(is_done(roots), 1, carried=roots) as level:
        level.carried = list(map(step, level.carried))
        level.next = is_done(level.carried)
    return level.carried
