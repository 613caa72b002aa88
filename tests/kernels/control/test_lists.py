"""TensorList ops, against Python lists."""

import itertools
import random

import numpy as np
import pytest

import flowexec as fx
from support.sizes import assert_fits

ROWS = np.arange(300, dtype=np.float32).reshape(150, 2)  # More than two chunks.
ANY_SHAPE = -1


@pytest.fixture
def op(graph):
    def add(name, *inputs, **attrs):
        tensors = [x if isinstance(x, fx.Tensor) else fx.constant(x) for x in inputs]
        if name not in ("TensorListLength", "TensorListResize"):
            attrs["element_dtype"] = "float32"
        outputs = graph.create_node(name, tensors, attrs).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    return add


def test_a_write_leaves_the_older_list_as_it_was(op, session):
    before = op("TensorListFromTensor", ROWS, [2])
    after = op("TensorListSetItem", before, 70, [-1.0, -2.0])
    old, new = session.run([op("TensorListStack", x, [2]) for x in (before, after)])
    np.testing.assert_array_equal(old, ROWS)
    np.testing.assert_array_equal(new, [*ROWS[:70], [-1, -2], *ROWS[71:]])


def test_items_that_are_not_set_read_as_zeros(op, session):
    items = op("TensorListSetItem", op("TensorListReserve", ANY_SHAPE, 3), 1, [5.0, 6.0])
    assert session.run(op("TensorListStack", items, ANY_SHAPE)).tolist() == [[0, 0], [5, 6], [0, 0]]


def test_what_a_resize_drops_does_not_come_back(op, session):
    short = op("TensorListResize", op("TensorListFromTensor", ROWS, [2]), 65)
    again = op("TensorListStack", op("TensorListResize", short, 67), [2])
    np.testing.assert_array_equal(session.run(again), [*ROWS[:65], [0, 0], [0, 0]])


def test_pushing_and_popping(op, session):
    items = op("EmptyTensorList", [2], -1)
    for row in ROWS[:3]:
        items = op("TensorListPushBack", items, row)
    rest, last = op("TensorListPopBack", items, [2])
    length, last = session.run([op("TensorListLength", rest), last])
    assert (length, last.tolist()) == (2, ROWS[2].tolist())


def test_scattering_and_gathering(op, session):
    order = np.random.default_rng(0).permutation(len(ROWS)).astype(np.int32)
    items = op("TensorListScatterV2", ROWS, order, [2], -1)
    np.testing.assert_array_equal(session.run(op("TensorListGather", items, order, [2])), ROWS)


def test_splitting_and_joining(op, session):
    items = op("TensorListSplit", ROWS, [-1, 2], np.array([100, 0, 50]))
    joined, lengths = session.run(op("TensorListConcatV2", items, [-1, 2], np.zeros(0, np.int64)))
    np.testing.assert_array_equal(joined, ROWS)
    assert lengths.tolist() == [100, 0, 50]


@pytest.mark.parametrize("index", [-1, 150])
def test_an_index_out_of_range_is_refused(op, session, index):
    items = op("TensorListFromTensor", ROWS, [2])
    for bad in (
        op("TensorListGetItem", items, index, [2]),
        op("TensorListSetItem", items, index, ROWS[0]),
    ):
        with pytest.raises(fx.InvalidArgumentError, match=f"no item {index} in a list of 150"):
            session.run(bad)


def test_an_index_in_a_vector_of_one_is_taken_on_any_numpy(op, session):
    items = op("TensorListSetItem", op("TensorListReserve", [2], [3]), [1], ROWS[4])
    assert session.run(op("TensorListGetItem", items, [1], [2])).tolist() == ROWS[4].tolist()


def test_a_list_keeps_its_length_and_the_shape_of_its_items_through_a_loop(op):
    x = fx.placeholder("float32", ["seq", "batch", 2], name="x")
    rows, count = op("TensorListFromTensor", x, [-1, 2]), fx.shape(x)[0]

    def body(i, out):
        row = op("TensorListGetItem", rows, i, ANY_SHAPE)
        return i + 1, op("TensorListSetItem", fx.identity(out), i, row[:, :1])

    empty = op("TensorListReserve", [-1, 1], count)
    _, out = fx.while_loop(lambda i, out: i < count, body, (0, empty))
    stacked = op("TensorListStack", out, [-1, 1])
    assert stacked.shape == ["seq", "batch", 1]
    origins = [line.strip() for line in fx.explain_shape(stacked).splitlines() if "from" in line]
    assert origins[:2] == [f"from axis {axis} of the placeholder 'x'" for axis in (0, 1)]


def test_a_size_that_differs_between_turns_is_not_given_to_the_items(op):
    def body(i, out):
        found = fx.cast(fx.argwhere(fx.arange(3) < i), "float32")
        return i + 1, op("TensorListPushBack", out, found)

    _, out = fx.while_loop(lambda i, out: i < 3, body, (0, op("EmptyTensorList", ANY_SHAPE, -1)))
    assert op("TensorListGetItem", out, 1, ANY_SHAPE).shape == [None, 1]
    assert op("TensorListStack", out, ANY_SHAPE).shape == [None, None, 1]


@pytest.mark.parametrize("seed", range(4))
def test_what_is_read_from_a_list_has_its_inferred_shape(op, graph, seed):
    rng, runs = random.Random(seed), 0
    x = fx.placeholder("float32", ["n", "m"])
    n, m = fx.shape(x)[0], fx.shape(x)[1]
    ints = np.array([0, 1], np.int32)

    def shape():
        return rng.choice([ANY_SHAPE, ANY_SHAPE, [-1], [2], fx.stack([m]), fx.stack([m - 1])])

    def item():
        return fx.broadcast_to(1.0, [rng.choice([m, m, m, n, 2])])

    makers = [
        lambda: op("TensorListReserve", shape(), n),
        lambda: op("EmptyTensorList", shape(), -1),
        lambda: op("TensorListFromTensor", x, shape()),
        lambda: op("TensorListScatterV2", x, fx.arange(n), shape(), -1),
        lambda: op("TensorListSplit", item(), shape(), np.array([2, 0])),
    ]
    changes = [
        lambda y: op("TensorListSetItem", y, 0, item()),
        lambda y: op("TensorListSetItem", y, m, item(), resize_if_index_out_of_bounds=True),
        lambda y: op("TensorListPushBack", y, item()),
        lambda y: op("TensorListPopBack", y, shape())[0],
        lambda y: op("TensorListResize", y, m),
        lambda y: op("TensorListScatterIntoExistingList", y, x, fx.arange(n)),
        lambda y: fx.cond(n > 1, lambda: op("TensorListPushBack", y, item()), lambda: y),
    ]
    for _ in range(25):
        items = rng.choice(makers)()
        for change in rng.choices(changes, k=rng.randint(0, 2)):
            items = change(items)
        reads = [
            op("TensorListStack", items, shape()),
            op("TensorListGetItem", items, 0, shape()),
            op("TensorListGather", items, ints[: rng.randint(0, 2)], shape()),
            *op("TensorListConcatV2", items, shape(), np.zeros(0, np.int64)),
            fx.broadcast_to(0, [op("TensorListLength", items)]),
        ]
        session = fx.Session(graph)
        for read, i, j in itertools.product(reads, range(3), range(4)):
            try:
                real = session.run(read, {x: np.ones((i, j), "float32")})
            except fx.OpError:
                continue
            runs += 1
            assert_fits(read.shape, real.shape, {"n": i, "m": j})
    assert runs > 500
