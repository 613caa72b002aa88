"""Random nests of loops and branches, over matrices, vectors, counters and TensorLists.

All the matrices of a graph have one shape, and a vector has any length. Floats stay small whole
numbers, so results can be compared exactly. An index may be out of range, so a step may fail.
"""

import contextlib

import numpy as np

import flowexec as fx
from support import tensor_lists as lists
from support.ops import raw

MATRIX, VECTOR, COUNTER, LIST = KINDS = "matrix", "vector", "counter", "list"
_DEEPEST = 3


class RandomControl:
    def __init__(self, rng):
        self.rng, self.graph = rng, fx.Graph()
        self._sizes = rng.integers(1, 5, 2).tolist()
        self._shape = [
            self.pick([size, name]) for size, name in zip(self._sizes, "rc", strict=True)
        ]
        with self.graph:
            shapes = self._shape, self._shape, [None], [None, *self._shape], self._shape[1:] * 2
            x, y, v, self._rows, self._weights = floats = [
                fx.placeholder("float32", shape) for shape in shapes
            ]
            self._turns, k = fx.placeholder("int32", []), fx.placeholder("int32", [])
            self._indices = fx.placeholder("int32", [None])
            self.inputs = [*floats, self._turns, k, self._indices]
            self._like = x
            pool = {MATRIX: [x, y], VECTOR: [v, fx.constant([1.0, 2, 3])], COUNTER: [k], LIST: []}
            self._fill(pool, depth=0, count=2)
            self.pick([self._loop, self._loop, self._branch])(pool, 1)
            self._fill(pool, depth=0, count=rng.integers(4))
            self.fetches = [x for kind in KINDS[:3] for x in pool[kind][-3:]]
            told = self.pick([-1, fx.shape(x), [-1, self._sizes[1]]])
            self.fetches += [lists.stack(x, told) for x in pool[LIST] if self.chance(0.8)]

    def feeds(self):
        rows, columns = (
            size if isinstance(size, int) else self.pick([0, 1, 1, 2, 2, 3, 5, 37])
            for size in self._shape
        )
        length, steps = self.pick([0, 1, 3, 4, 4, 6, 40]), self.pick([0, 1, 4, 4, 4, 5, 5, 6])
        shapes = [[rows, columns]] * 2 + [[length], [steps, rows, columns], [columns, columns]]
        return [
            *[self.rng.integers(-2, 3, shape).astype("float32") for shape in shapes],
            np.array(self.pick([0, 1, 2, 3, 3, 4]), "int32"),
            np.array(self.pick([0, 0, 1, 1, 1, 2, 2, 3, -1, 2**31 - 1, -(2**31)]), "int32"),
            self.rng.permutation(steps).astype("int32") - self.chance(0.1),
        ]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p):
        return bool(self.rng.random() < p)

    def _some(self, pool, kind):
        return self.pick(pool[kind][-2:] if self.chance(0.6) else pool[kind])

    def _index(self, pool):
        return self._some(pool, COUNTER) % 3 if self.chance(0.7) else self._some(pool, COUNTER)

    def _flag(self, pool):
        if self.chance(0.3):
            return fx.sum(self._some(pool, self.pick([MATRIX, VECTOR]))) > 0
        return self.pick([lambda k: fx.equal(k % 2, 0), lambda k: k < 2])(self._some(pool, COUNTER))

    def _fill(self, pool, depth, count):
        for _ in range(count):
            if 0 < depth < _DEEPEST and self.chance(0.15):
                self.pick([self._loop, self._branch])(pool, depth + 1)
            else:
                makers = self._matrix, self._matrix, self._vector, self._counter, self._list
                with contextlib.suppress(fx.InvalidArgumentError):  # Inference saw a bad index.
                    self.pick(makers)(pool)

    def _matrix(self, pool):
        x, y, k = self._some(pool, MATRIX), self._some(pool, MATRIX), self._index(pool)

        def checked():
            with self.graph.control_dependencies([fx.assert_that(k < 3, "too far", x)]):
                return x + fx.constant(1.0)

        makers = [
            lambda: fx.clip(x - y, -3, 3),
            lambda: fx.clip(x @ self._weights + y, -3, 3),
            lambda: fx.flip(x, self.pick([0, 1])),
            lambda: fx.reshape(fx.transpose(x), fx.shape(x)),
            lambda: self._rows[k],
            lambda: fx.take(self._rows, k, 0),
            lambda: fx.full(fx.shape(x), fx.cast(k % 3, "float32")),
            lambda: fx.concat([x[k:], y[:k]])[: fx.shape(x)[0]],
            lambda: raw("Select")(fx.sum(x, 1) > 0, x, y),
            lambda: fx.ensure_shape(x, [None, self.pick([None, self._sizes[1]])]),
            checked,
        ]
        if pool[LIST]:
            makers += [lambda: lists.get_item(self._some(pool, LIST), k, fx.shape(x))] * 2
        made = self.pick(makers)()
        pool[MATRIX].append(
            made if made.shape == x.shape else fx.reshape(made, fx.shape(self._like))
        )

    def _vector(self, pool):
        v, u, k = self._some(pool, VECTOR), self._some(pool, VECTOR), self._index(pool)
        makers = [
            lambda: fx.concat([v, u])[:90],
            lambda: v[k:],
            lambda: v[:k:-1],
            lambda: -v[::2],
            lambda: fx.reshape(self._some(pool, MATRIX), [-1])[:90],
            lambda: fx.cast(fx.arange(k % 5), "float32"),
            lambda: fx.pad(v, [[k % 3, 1]]),
            lambda: fx.tile(v, [k % 3])[:90],
            lambda: fx.maximum(v, u[:1]),
            lambda: fx.stack([v[k], fx.minimum(fx.sum(u), 3)]),
        ]
        pool[VECTOR].append(self.pick(makers)())

    def _counter(self, pool):
        k, j = self._some(pool, COUNTER), self._some(pool, COUNTER)
        makers = [
            lambda: k + 1,
            lambda: k * j - 1,
            lambda: k // (j + 1),
            lambda: fx.cast(fx.cast(k, "int64") * 2**33 // 2**33, "int32"),
            lambda: fx.size(self._some(pool, VECTOR)),
            lambda: fx.shape(self._rows)[k % 3],
            lambda: self._indices[: j + 1][self.pick([0, 0, 1, k])],
            lambda: fx.cast(fx.sum(self._some(pool, MATRIX)), "int32") % 3,
            lambda: fx.where(k < j, j, k % 2),
        ]
        makers += [lambda: lists.length(self._some(pool, LIST))] * bool(pool[LIST])
        pool[COUNTER].append(self.pick(makers)())

    def _new_list(self):
        shape = self.pick([-1, fx.shape(self._like), [-1, -1]])
        makers = [
            lambda: lists.reserve(self.pick([4, self._turns + 3]), shape),
            lambda: lists.reserve(4, shape),
            lambda: lists.empty(shape),
            lambda: lists.from_tensor(self._rows),
            lambda: lists.scatter(lists.reserve(6, shape), self._rows, self._indices),
            lambda: lists.scatter_anew(self._rows, self._indices, self.pick([-1, 5]), shape),
        ]
        return self.pick(makers)()

    def _written(self, pool, items):
        x = self._some(pool, MATRIX)
        if self.chance(0.1):
            with self.graph.control_dependencies([x.node]):
                return fx.identity(items)
        is_open = items.node.op in ("EmptyTensorList", "TensorListPushBack")
        if is_open or self.chance(0.2):
            return lists.push_back(items, x)
        return lists.set_item(items, self._index(pool), x)

    def _list(self, pool):
        if not pool[LIST] or self.chance(0.3):
            pool[LIST].append(self._new_list())
        else:  # Now and then the list from before the write is used again.
            old = pool[LIST][-1] if self.chance(0.1) else pool[LIST].pop()
            pool[LIST].append(self._written(pool, old))

    def _branch(self, pool, depth):
        kinds = [self.pick(KINDS[:3]) for _ in range(self.rng.integers(1, 4))]

        def branch():
            inner = {
                kind: [] if kind == LIST and self.chance(0.5) else [*pool[kind]] for kind in KINDS
            }
            self._fill(inner, depth, self.rng.integers(4))
            return [self._some(inner, kind) for kind in kinds]

        results = fx.cond(self._flag(pool), branch, branch, same_shapes=False)
        for kind, x in zip(kinds, results, strict=True):
            pool[kind].append(x)

    def _loop(self, pool, depth):
        kinds = [self.pick(KINDS[:3]) for _ in range(self.rng.integers(1, 5))]
        initial = [self._some(pool, kind) for kind in kinds]
        grows = self.chance(0.3)
        if has_list := self.chance(0.4):
            shape = self.pick([-1, fx.shape(self._like)])
            fresh = lists.empty(shape) if grows else lists.reserve(4, shape)
            initial.append(pool[LIST].pop() if pool[LIST] and self.chance(0.4) else fresh)
        limit = self.pick([self._turns, self._turns, 2, self._some(pool, COUNTER) % 3])

        def inside(i, values):
            inner = {
                kind: [] if kind == LIST and self.chance(0.6) else [*pool[kind]] for kind in KINDS
            }
            for kind, x in zip([*kinds, COUNTER], [*values[: len(kinds)], i], strict=True):
                inner[kind].append(x)
            return inner

        def test(i, *values):
            if self.chance(0.8):
                return i < limit
            return (i < limit) & ((i < 1) | self._flag(inside(i, values)))

        def body(i, *values):
            inner = inside(i, values)
            self._fill(inner, depth, self.rng.integers(6))
            results = [i + 1, *[self._some(inner, kind) for kind in kinds]]
            if has_list and grows:
                results.append(lists.push_back(values[-1], self._some(inner, MATRIX)))
            elif has_list:
                results.append(self._written(inner, values[-1]))
            return results

        shapes = {MATRIX: self.pick([self._shape, [None, None]]), VECTOR: [None], COUNTER: []}
        invariants = [[], *[shapes[kind] for kind in kinds], *[[]] * has_list]
        _, *results = fx.while_loop(test, body, [0, *initial], invariants)
        for kind, x in zip([*kinds, LIST], results, strict=False):
            pool[kind].append(x)
