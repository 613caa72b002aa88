"""`fx.batched` accepts indices made from `arange(rows)` only if each row keeps to itself."""

import asyncio
import random

import numpy as np
import pytest

import flowexec as fx
from support.ops import refused, sample
from support.policies import LONG

ROWS = sample("float32", (6, 4))
REQUESTS = np.split(ROWS, [1, 3])
SHAPES = ["n", 4], ["n", "seq"]


def node(op, *inputs, **attrs):
    return inputs[0].graph.create_node(op, inputs, attrs).outputs[0]


def n(x):
    return fx.shape(x)[0]


def width(x):
    return fx.shape(x)[1]


def own(x):
    return fx.arange(n(x))


def best(x):
    return fx.cast(fx.argmax(x, axis=1), "int32")


def flat(x, offsets, stride=None):
    """A gather from the flattened `x`, as PyTorch's older exporter writes an index by tensors."""
    return fx.take(fx.reshape(x, [-1]), own(x)[:, None] * (stride or width)(x) + offsets)


def points(*columns):
    return fx.stack(columns, axis=-1)


def scattered(x, rows, updates=None):
    updates = -x[:, 0] if updates is None else updates
    return node("TensorScatterUpdate", x, points(rows, best(x)), updates)


SOUND = {
    "an element of each row": lambda x: x[own(x), best(x)],
    "each row": lambda x: x[own(x)],
    "a grid": lambda x: x[own(x)[:, None], fx.arange(width(x))],
    "the last of each row": lambda x: x[own(x), width(x) - 1 + 0 * best(x)],
    "rows on the second axis": lambda x: node("GatherNd", x.T, points(best(x), own(x))),
    "a flat grid": lambda x: flat(x, fx.arange(width(x))),
    "a flat element": lambda x: flat(x, best(x)[:, None]),
    "only the shape of the numbers": lambda x: fx.ones(fx.shape(own(x)[:, None] + [1, 2])),
    "a scatter": lambda x: scattered(x, own(x)),
}

MIXING = {
    "the numbers as a result": lambda x: own(x)[:, None] + [1, 2],
    "the numbers in a sum": lambda x: x[own(x), 0] + fx.cast(own(x), "float32"),
    "the row before": lambda x: x[own(x) - 1, best(x)],
    "the rows in reverse": lambda x: x[n(x) - 1 - own(x), best(x)],
    "reversed numbers": lambda x: x[own(x)[::-1], best(x)],
    "half of each number": lambda x: x[own(x) // 2, best(x)],
    "the first row": lambda x: x[own(x) * 0, best(x)],
    "a row that the data picks": lambda x: x[fx.where(x[:, 0] > 0, own(x), 0), best(x)],
    "a row that its number picks": lambda x: x[fx.where(own(x) < 2, own(x), 0), best(x)],
    "a diagonal": lambda x: x[own(x), own(x) % 4],
    "a column by the number of rows": lambda x: x[own(x), 0 * own(x) + n(x) % 4],
    "the numbers on the wrong axis": lambda x: node(
        "GatherNd", x.T, points(own(x) % 4, 0 * best(x))
    ),
    "a table by number": lambda x: fx.constant(ROWS)[own(x), best(x)],
    "a flat index before the row": lambda x: flat(x, fx.arange(width(x)) + -1),
    "a flat index that the data makes negative": lambda x: flat(x, best(x)[:, None] - 4),
    "a flat index with a short stride": lambda x: flat(x, best(x)[:, None], lambda x: 3),
    "a flat index into the transpose": lambda x: fx.take(
        fx.reshape(x.T, [-1]), own(x) * width(x) + best(x)
    ),
    "a flat index past the row": lambda x: fx.take(
        fx.reshape(fx.concat([x, x]), [-1]), own(x) * width(x) + best(x) + width(x)
    ),
    "numbers that leave a loop": lambda x: x[
        fx.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, y // 2), (0, own(x)))[1], best(x)
    ],
    "a scatter into the first row": lambda x: scattered(x, own(x) * 0),
    "a scatter of the numbers": lambda x: scattered(x, own(x), fx.cast(own(x), "float32")),
}


def alone_and_joined(body, shape):
    with fx.Graph() as graph, fx.Session(graph, optimize=False) as session:
        x = fx.placeholder("float32", shape)
        y = body(x)
        alone = [session.run(y, {x: request}) for request in REQUESTS]
        return np.concatenate(alone), session.run(y, {x: ROWS})


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", SOUND)
async def test_a_row_may_index_itself(session, name, shape):
    x = fx.placeholder("float32", shape)
    y = fx.batched(SOUND[name], [x], len(ROWS), LONG)
    joined = await asyncio.gather(*(session.run_async(y, {x: request}) for request in REQUESTS))
    assert session.stats()["batch_sizes"] == {len(ROWS): 1}
    np.testing.assert_array_equal(np.concatenate(joined), alone_and_joined(SOUND[name], shape)[0])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", MIXING)
def test_an_index_that_depends_on_the_batch_is_refused(graph, name, shape):
    assert not np.array_equal(*alone_and_joined(MIXING[name], shape))
    with refused("cannot be in fx.batched"):
        fx.batched(MIXING[name], [fx.placeholder("float32", shape)])


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[own(x), -1],
        lambda x: x[own(x), width(x) - 1],
    ],
)
def test_an_index_from_the_end_of_a_padded_row_is_refused(graph, body):
    x = fx.placeholder("float32", ["n", "seq"])
    fx.batched(body, [x])
    with refused("whose length other requests set"):
        fx.batched(body, [x], pad={"seq": 0})


async def test_a_flat_index_follows_the_padded_width(session):
    x, requests = fx.placeholder("float32", ["n", "seq"]), [ROWS[:2, :2], ROWS[2:]]
    y = fx.batched(SOUND["a flat grid"], [x], len(ROWS), LONG, pad={"seq": 0})
    joined = await asyncio.gather(*(session.run_async(y, {x: request}) for request in requests))
    assert all(map(np.array_equal, joined, requests))


def random_index(rng, leaves, depth):
    if not depth:
        return rng.choice(leaves)
    a, b = (random_index(rng, leaves, rng.randrange(depth)) for _ in range(2))
    moves = [
        *(lambda: a + b, lambda: a * b, lambda: a - b, lambda: a % 4, lambda: fx.minimum(a, b)),
        lambda: fx.where(a < 0, b, a),
        lambda: fx.where((a < 0) & (b < 2), b, a),
        lambda: fx.cast(fx.cast(a, "int64"), "int32"),
    ]
    return rng.choice(moves)()


def test_no_random_index_that_is_accepted_mixes_rows():
    accepted = 0
    for seed in range(400):

        def body(x, seed=seed):
            rng, numbers = random.Random(seed), own(x)
            leaves = [numbers, best(x), n(x), width(x), *map(fx.constant, (0, 1, -1))]
            extra = random_index(rng, leaves, rng.randrange(3))
            uses = [
                lambda: x[numbers, extra],
                lambda: x[numbers + extra, best(x)],
                lambda: fx.take(fx.reshape(x, [-1]), numbers * width(x) + extra),
            ]
            return rng.choice(uses)()

        shape = SHAPES[seed % 2]
        try:
            with fx.Graph():
                fx.batched(body, [fx.placeholder("float32", shape)])
            results = alone_and_joined(body, shape)
        except fx.InvalidArgumentError:
            continue
        accepted += 1
        assert np.array_equal(*results), seed
    assert accepted > 60
