"""Conversion loses nothing or is refused, wherever a user's value comes in."""

from collections import deque
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import flowexec as fx
from support.ops import refused, run, unique_op_name

ID = 123_456_789  # float32 cannot hold it
LONG_ID = 2**53 + 1  # nor can float64
MASKED = np.ma.array([1.0, 2.0], mask=[0, 1])


class Wraps:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Listing:
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Raises:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("detach it first")


def as_feed(value, dtype):
    x = fx.placeholder(dtype, name="x")
    return run(x, {x: value})


def as_result(value, dtype):
    return run(fx.op(outputs=[f"y: {dtype}"], name=unique_op_name())(lambda: value)())


WAYS = {
    "feed": as_feed,
    "constant": lambda value, dtype: run(fx.constant(value, dtype)),
    "operand": lambda value, dtype: run(fx.add(fx.constant(0, dtype), value)),
    "variable": lambda value, dtype: run(fx.Variable(value, dtype).read()),
    "result": as_result,
}

LOSSY = {
    "masked rows": ([MASKED, MASKED], "float64", "mask"),
    "a masked row deep inside": (([[0.0, 1.0], MASKED],), "float32", "mask"),
    "masked rows in a deque": (deque([MASKED]), "float32", "mask"),
    "masked integers": ([np.ma.array([1], mask=[1])], "int64", "mask"),
    "a mask behind __array__": (Wraps(MASKED), "float64", "mask"),
    "that in a list": ([Wraps(MASKED)], "float64", "mask"),
    "an id and a float": ([[ID, 0.5]], "float32", "exactly"),
    "a float and an id": ([0.5, ID], "float32", "exactly"),
    "a long id and a float": ([0.5, LONG_ID], "float64", "exactly"),
    "an id and a complex number": ([1j, ID], "complex64", "exactly"),
    "a NumPy id": ([np.float32(1), np.int64(ID)], "float32", "exactly"),
    "rows of two dtypes": ([np.array([0.5]), np.array([ID])], "float32", "exactly"),
    "an array of objects": (np.array([0.5, ID], object), "float32", "exactly"),
    "a DataFrame": (pd.DataFrame({"id": [LONG_ID], "score": [0.5]}), "float64", "exactly"),
    "an Arrow table": (pa.table({"id": [ID], "score": [0.5]}), "float32", "exactly"),
    "a Series with nulls": (pd.Series([ID, None], dtype="Int64"), "float32", "nulls"),
    "a pandas array with nulls": (pd.array([1, None], dtype="Int32"), "float64", "nulls"),
    "categories with nulls": (
        pd.Series([1, None], dtype="Int64").astype("category"),
        "float64",
        "nulls|expected",
    ),
    "a DataFrame with nulls": (pd.DataFrame({"id": pd.array([1, None])}), "float64", "nulls"),
    "an Arrow array with nulls": (pa.array([ID, None]), "float32", "nulls"),
    "an Arrow column with nulls": (pa.chunked_array([[1], [None]], pa.int8()), "float32", "nulls"),
    "an Arrow table with nulls": (pa.table({"id": [1, None]}), "float64", "nulls"),
    "Arrow lists with nulls": (pa.array([[ID, None]]), "float32", "nulls"),
    "Polars lists with nulls": (pl.Series([[1, 2], [ID, None]]), "float32", "nulls"),
    "Polars arrays with nulls": (
        pl.Series([[1, None]], dtype=pl.Array(int, 2)),
        "float32",
        "nulls",
    ),
    "a Polars table": (pl.DataFrame({"id": [ID], "score": [0.5]}), "float32", "exactly"),
    "Polars records": (pl.Series([{"id": ID, "score": 0.5}]), "float32", "exactly"),
    "a date beside a number": (pl.DataFrame({"a": [date.max], "b": [1]}), "int64", "cannot become"),
    "NumPy ids of two signs": ([np.int64(LONG_ID), np.uint64(1)], "float64", "exactly"),
    "a sequence of no known class": (Listing(ID, 0.5), "float32", "exactly"),
    "columns in a list": ([pa.array([1, None])], "float64", "nulls"),
    "an array-like that raises": (Raises(), "float32", "detach it first"),
    "that in a list, too": ([Raises()], "float32", "detach it first"),
}

EXACT = {
    "a mask that hides nothing": ([np.ma.array([1, 2], mask=False)], [[1, 2]]),
    "small integers and floats": ([[2**24, 0.5], [True, -3]], [[2**24, 0.5], [1, -3]]),
    "a float that rounds": ([float(ID), 1], [123_456_792, 1]),
    "a DataFrame": (pd.DataFrame({"a": [1], "b": [0.5], "c": pd.array([2])}), [[1, 0.5, 2]]),
    "an Arrow table": (pa.table({"a": [1], "b": [0.5]}), [[1, 0.5]]),
    "Polars arrays": (pl.Series([[1.0, None]], dtype=pl.Array(float, 2)), [[1, np.nan]]),
    "Arrow lists of floats": (pa.array([[1.0, None]]), [[1, np.nan]]),
    "Arrow lists": (pa.array([[1, 2]]), [[1, 2]]),
    "a Series of floats with a gap": (pd.Series([1.0, None]), [1, np.nan]),
    "Arrow floats with a null": (pa.array([1.0, None]), [1, np.nan]),
    "an array-like with a NaN": (Wraps(np.array([np.nan])), [np.nan]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LOSSY)
def test_a_value_that_would_lose_something_is_refused(graph, name, way):
    value, dtype, saying = LOSSY[name]
    with pytest.raises(fx.OpError, match=saying) as caught:
        WAYS[way](value, dtype)
    assert caught.value.node_name is not None


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", EXACT)
def test_a_value_that_loses_nothing_is_accepted(graph, name, way):
    value, want = EXACT[name]
    np.testing.assert_array_equal(WAYS[way](value, "float32"), np.float32(want), strict=True)


@pytest.mark.parametrize(
    "build",
    [fx.constant, fx.Variable, fx.exp, lambda x: fx.cast(x, "int8"), lambda x: fx.ones([2])[x]],
)
@pytest.mark.parametrize("value", [Raises(), [MASKED], pa.array([1, None])], ids=range(3))
def test_a_value_is_checked_where_it_keeps_its_own_dtype(graph, build, value):
    with pytest.raises(fx.InvalidArgumentError, match=r"detach|mask|nulls"):
        build(value)


def test_a_constant_widens_to_hold_an_integer_beside_a_float(graph):
    assert run(fx.constant([ID, 0.5])).tolist() == [ID, 0.5]
    with refused(f"{LONG_ID} does not fit float64"):
        fx.constant([LONG_ID, 0.5])


def test_a_feed_that_raises_is_the_cause_of_an_error_that_names_it(graph):
    with refused("cannot feed 'x:0'") as caught:
        as_feed(Raises(), "float32")
    assert type(caught.value.__cause__) is RuntimeError


def test_a_tensor_of_objects_loses_nothing_either(graph):
    table = pd.DataFrame({"id": [LONG_ID], "score": [0.5]})
    assert as_feed(table, "object").tolist() == [[LONG_ID, 0.5]]
    assert as_feed([table], "object").tolist() == [[[LONG_ID, 0.5]]]
    times = np.array(["2020-01-01T00:00:00.000000001"], "datetime64[ns]")
    assert type(as_feed(times, "object")[0]) is np.datetime64
    for shape in None, [None, 2]:
        with refused("mask"):
            run(x := fx.placeholder("object", shape), {x: [MASKED]})


DOCUMENTS = [
    pd.DataFrame({"a": [1, 2]}),
    pd.Series([1.5]),
    pa.array([1, None]),
    np.ones(2),
    np.ones(1),
    np.array([{}, {}]),
    MASKED,
    np.float32(1),
    Raises(),
    [],
    (1, 2),
]


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda x: type(x).__name__)
def test_the_value_of_a_scalar_object_is_the_very_object(session, document):
    specs = {"inputs": ["x: object[]"], "outputs": ["y: object[]"]}
    passes_on = fx.op(**specs, name=unique_op_name(), retries=1)(lambda x: x)
    sets = fx.register_op(name := unique_op_name(), **specs)

    @fx.register_kernel(name)
    class Sets(fx.OpKernel):
        def compute(self, ctx):
            ctx.set_output(0, ctx.input(0).item())

    x, flag = fx.placeholder("object", []), fx.placeholder("bool", [])
    pair = fx.stack([x, x])
    ys = [x, passes_on(x), sets(x), pair[1], fx.gather(pair, 0), fx.where(flag, x, x)]
    ys += [*fx.unstack(fx.map_fn(passes_on, pair)), fx.cond(flag, lambda: x, lambda: pair[0])]
    f = session.compile(ys, [x, flag])
    for results in (
        session.run(ys, {x: document, flag: True}),
        f(document, False),
        *f.map([(document, True)]),
    ):
        assert [result.item() is document for result in results] == [True] * len(ys)


def test_an_array_with_no_axes_stands_for_its_item(session):
    x, document = fx.placeholder("object", []), {"a": 1}
    assert session.run(x, {x: np.array(document)}).item() is document
    assert session.run(x, {x: np.array("text")}).item() == "text"
