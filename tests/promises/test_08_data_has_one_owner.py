"""What a constant, a variable, a cache or a result holds changes only through its own owner."""

import asyncio
import dataclasses
import pickle
import sqlite3
import threading
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import flowexec as fx
from support.ops import unique_op_name
from support.policies import LONG, STYLES, op_from


def unpickled():
    return pickle.loads(pickle.dumps(np.ones(300, "float32"), protocol=4))


def read_only_view():
    view = (array := unpickled()).view()
    view.flags.writeable = False
    return view, array


def locked_after_a_view():
    view = (array := unpickled()).view()
    array.flags.writeable = False
    return array, view


def over_a_bytearray():
    content = bytearray(np.ones(300, "float32"))
    return np.frombuffer(memoryview(content).toreadonly(), "float32"), np.frombuffer(content, "f4")


@pytest.mark.parametrize(
    "make", [lambda: [unpickled()] * 2, read_only_view, locked_after_a_view, over_a_bytearray]
)
def test_an_array_that_only_looks_immutable_is_copied_in(session, make):
    given, writer = make()
    x, variable = fx.placeholder("float32", [300]), fx.Variable(0 * given)
    cached = op_from("inline", lambda x: given, cache=fx.Cache(1))(0 * given)
    kept = [fx.constant(given), x * 0 + given, fx.Variable(given).read(), variable.read(), cached]
    session.run([variable.assign(x), cached], {x: given})
    writer[...] = 9
    assert np.all(np.equal(session.run(kept, {x: 0 * given}), 1))


VIEWS = {
    "buffer": lambda x: x,
    "view": lambda x: x[::-1],
    "window": lambda x: np.lib.stride_tricks.sliding_window_view(x, 1)[0],
    "memoryview": lambda x: np.frombuffer(memoryview(x).toreadonly(), x.dtype),
}


@pytest.mark.parametrize("policies", [{}, {"limit": 1}, {"batch": fx.Batch(1)}])
@pytest.mark.parametrize("gives", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("style", STYLES)
def test_a_result_is_a_snapshot_of_a_buffer_that_its_kernel_reuses(session, style, gives, policies):
    total = np.zeros(1, "float32")
    y = op_from(style, lambda x: gives(np.add(total, x, out=total)), **policies)([1.0])
    assert [session.run(y) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_output_that_its_kernel_cannot_change_is_not_copied(session, is_async):
    table, addresses = np.ones(4), []
    table.flags.writeable = False

    def outputs(x):
        fresh = np.ones(8)
        addresses.append(fresh[4:].ctypes.data)
        return fresh[4:], table, x

    async def later(x):
        await asyncio.sleep(0)
        return outputs(x)

    specs = {"inputs": ["x: float64"], "outputs": [f"{name}: float64" for name in "abc"]}
    op = fx.op(**specs, name=unique_op_name())(later if is_async else outputs)
    x, feed = fx.placeholder("float64"), np.ones(4)
    results = session.run(op(x), {x: feed})
    assert [y.ctypes.data for y in results] == [*addresses, table.ctypes.data, feed.ctypes.data]


def profile():
    return {"roles": ["user"], "scores": np.zeros(1)}


def edit(document):
    document["roles"].append("admin")
    document["scores"][0] = 1


def is_unedited(document):
    return document["roles"] == ["user"] and document["scores"][0] == 0


@fx.op(inputs=["document: object[]"], outputs=["was_unedited: bool[]"])
def edits_its_input(document):
    was_unedited = is_unedited(document)
    edit(document)
    return was_unedited


@pytest.mark.parametrize("optimize", [True, False])
def test_editing_what_came_from_an_object_constant_changes_no_later_step(graph, optimize):
    original, fed = profile(), profile()
    one, table = fx.constant(original), fx.constant([profile(), profile()])
    i, x = fx.placeholder("int32", []), fx.placeholder("object", [])
    folded = fx.op(outputs=["y: object[]"], pure=True, name=unique_op_name())(profile)
    with graph.control_dependencies([i + 1]):
        delayed = fx.constant(profile())
    sources = [
        one,
        delayed,
        folded(),
        table[0],
        table[i],
        fx.stack([x, one])[i],
        fx.cond(i > 0, lambda: one, lambda: x),
        fx.cond(i > 0, lambda: fx.constant(profile()), lambda: x),
        fx.while_loop(lambda k, y: k < i, lambda k, y: (k + 1, table[k]), (0, x))[1],
        fx.while_loop(lambda k, y: k < 0, lambda k, y: (k, y), (i, one))[1],
        fx.map_fn(fx.identity, table)[i],
        fx.batched(lambda k: fx.gather(table, k), [i[None]], 1)[0],
    ]
    edit(original)
    with fx.Session(graph, optimize=optimize) as session:
        for source in sources:
            f, check = session.compile(source, [i, x]), edits_its_input(source)
            for _ in range(2):
                document = f(1, fed).item()
                assert is_unedited(document)
                edit(document)
                assert session.run(check, {i: 1, x: fed})
        assert session.run(fx.stack([x, one])[i], {i: 0, x: fed}).item() is fed


def test_a_step_copies_only_the_objects_that_it_takes_from_a_table(session):
    class Row:
        copies = 0

        def __deepcopy__(self, memo):
            Row.copies += 1
            return Row()

    i = fx.placeholder("int32", [])
    f = session.compile(fx.constant([Row() for _ in range(50)])[i], [i])
    before = Row.copies
    f(7)
    assert Row.copies == before + 1


async def test_editing_a_cached_object_changes_no_other_callers(session):
    original = profile()
    specs = {"inputs": ["key: object[]"], "outputs": ["y: object[]"], "name": unique_op_name()}
    key = fx.placeholder("object", [])
    f = session.compile(fx.op(**specs, pure=True, cache=8)(lambda key: original)(key), [key])
    for _ in range(2):
        for result in await asyncio.gather(f.run_async("a"), f.run_async("a")):
            assert is_unedited(result.item())
            edit(result.item())
        edit(original)
    assert f(object()).item() is original  # Nothing is cached for such a key.


async def test_requests_in_one_batch_get_their_own_objects_from_a_constant(session):
    table, i = fx.constant([profile()]), fx.placeholder("int32", [1])
    y = fx.batched(lambda i: fx.gather(table, i), [i], 2, LONG)
    for result in await asyncio.gather(*(session.run_async(y, {i: [0]}) for _ in "ab")):
        assert is_unedited(result[0])
        edit(result[0])


def test_copies_share_what_their_originals_share(session):
    class Item:
        weights = np.zeros(3)

        def __init__(self):
            self.weights = Item.weights

    first, second = session.run(fx.constant([Item(), Item()]))
    assert first.weights is second.weights is not Item.weights


def test_the_cells_of_a_data_frame_are_copied(session):
    y = fx.constant([{"frame": pd.DataFrame({"tags": [["a"]]})}])
    session.run(y)[0]["frame"].tags[0].append("edited")
    assert session.run(y)[0]["frame"].tags[0] == ["a"]


@dataclasses.dataclass(slots=True)
class Record:
    tags: list
    lock: object


@pytest.mark.parametrize("is_cached", [False, True])
def test_what_cannot_be_copied_is_shared_and_what_holds_it_is_copied(session, is_cached):
    with closing(sqlite3.connect(":memory:")) as connection:
        value = {"db": connection, "record": Record([], threading.Lock()), "marker": object()}
        op = fx.op(outputs=["y: object[]"], name=unique_op_name(), cache=fx.Cache(1))(lambda: value)
        y = op() if is_cached else fx.constant(value)
        for _ in range(2):
            got = session.run(y).item()
            assert (got["db"], got["marker"]) == (connection, value["marker"])
            assert got["record"] == Record([], value["record"].lock)
            got["record"].tags.append("edited")
