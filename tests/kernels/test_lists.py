"""TensorList ops, against Python lists."""

import numpy as np
import pytest

import flowexec as fx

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
