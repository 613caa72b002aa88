"""Arithmetic on the number of rows hides no mixing from `fx.batched`."""

import random

import numpy as np
import pytest

import flowexec as fx
from support.ops import refused, sample

ROWS = sample("float32", (6, 4))


def n(x):
    return fx.shape(x)[0]


def rows_stay_apart(body, k):
    """Return whether requests get the same alone as joined, when a shared input is `k`."""
    with fx.Graph() as graph, fx.Session(graph, optimize=False) as session:
        x, shared = fx.placeholder("float32", [None, 4]), fx.placeholder("int32", [])
        y = body(x, shared)
        joined = session.run(y, {x: ROWS, shared: k})
        alone = [session.run(y, {x: part, shared: k}) for part in np.split(ROWS, [1, 3])]
    return len(joined) == len(ROWS) and all(map(np.array_equal, alone, np.split(joined, [1, 3])))


def add_batched(body):
    with fx.Graph():
        x, k = fx.placeholder("float32", ["n", 4]), fx.placeholder("int32", [])
        fx.batched(lambda x: body(x, k), [x])


def plus(number):
    return lambda x, k: x + fx.cast(number(n(x), k), "float32")


@pytest.mark.parametrize(
    "body",
    [
        plus(lambda n, k: n * fx.minimum(k, 0)),
        plus(lambda n, k: n * (abs(k) - k)),
        plus(lambda n, k: fx.where(k < 0, n, 0)),
        plus(lambda n, k: fx.minimum(n ^ -1, 0)),
        plus(lambda n, k: fx.minimum(fx.cast(2 - fx.cast(n, "float32"), "int32"), 0)),
        plus(lambda n, k: n // 2),
        plus(lambda n, k: n > 2),
        lambda x, k: x[: n(x) + fx.minimum(k, 0)],
        lambda x, k: fx.concat([x[1:], x[:1]]),
        lambda x, k: fx.concat([x[n(x) // 2 :], x[: n(x) // 2]]),
        lambda x, k: fx.concat([x[::2], x[1::2]]),
        lambda x, k: x[:, : n(x) % 4],
    ],
)
def test_a_body_that_mixes_through_a_size_is_refused(body):
    assert not rows_stay_apart(body, -1)
    with refused("cannot be in fx.batched"):
        add_batched(body)


def random_number(rng, leaves, depth):
    if not depth:
        return rng.choice(leaves)
    a, b = (random_number(rng, leaves, rng.randrange(depth)) for _ in range(2))
    moves = [
        *(lambda: a + b, lambda: a - b, lambda: a * b, lambda: a // 2, lambda: a % 2),
        *(lambda: fx.minimum(a, b), lambda: fx.maximum(a, b), lambda: abs(a), lambda: a ^ b),
        lambda: fx.where(a < b, a, rng.choice(leaves)),
    ]
    return rng.choice(moves)()


def test_no_random_use_of_sizes_that_is_accepted_mixes_rows():
    accepted = 0
    for seed in range(200):

        def body(x, k, seed=seed):
            rng = random.Random(seed)
            number = random_number(rng, [n(x), n(x), k, *map(fx.constant, (0, 1, -1))], 3)
            uses = [
                lambda: x + fx.cast(number, "float32"),
                lambda: x[:number],
                lambda: x[:, number:],
                lambda: fx.concat([x, -x])[number:][: n(x)],
            ]
            return rng.choice(uses)()

        try:
            add_batched(body)
        except fx.InvalidArgumentError:
            continue
        accepted += 1
        assert all(rows_stay_apart(body, k) for k in (-2, 0, 3)), seed
    assert accepted > 20
