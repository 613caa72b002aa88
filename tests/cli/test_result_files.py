"""`flowexec run -o` writes what the suffix says, and loses nothing."""

import base64
import csv
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.dtypes import ALL, as_dtype

calls = []


@fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
def counted(x):
    calls.append(x)
    return x


@pytest.fixture
def store(flowexec, graph):
    """Runs a graph whose results are these values."""

    def store(path, **values):
        for name, value in values.items():
            fx.identity(fx.constant(value), name=name)
        graph.save("m.pb")
        return flowexec("run", "m.pb", *(f"--fetch={name}" for name in values), "-o", path)

    return store


def table(path="out.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def document(path="out.json"):
    return json.loads(Path(path).read_bytes(), parse_constant=pytest.fail)


def awkward_numbers(dtype):
    """Random bits, and the values at the edges of the dtype, in shape [n, 2, 3]."""
    bits = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, 960, np.uint8)
    values = bits.view(dtype)
    if dtype.kind in "iu":
        values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind != "b":
        limits = ml_dtypes.finfo(dtype)
        edges = [np.nan, np.inf, -np.inf, -0.0, 0.1, limits.max, limits.smallest_subnormal, -0.0]
        values.view(limits.dtype)[:8] = edges
    return values.reshape(-1, 2, 3)


@pytest.mark.parametrize("suffix", ["npz", "npy", "csv", "json"])
@pytest.mark.parametrize("dtype", sorted(ALL - {"object"}))
def test_numbers_come_back_exactly(store, dtype, suffix):
    values = awkward_numbers(as_dtype(dtype))
    path = f"out.{suffix}"
    assert store(path, y=values).status == 0
    kind = values.dtype.kind
    if suffix == "csv":
        parse = {"b": "True".__eq__, "i": int, "u": int, "c": complex}.get(kind, float)
        items = [parse(cell) for row in table()[1:] for cell in row]
    elif suffix == "json":
        stored = np.array(document()["y"], object)
        assert stored.shape[:3] == values.shape
        items = stored.ravel().tolist() if kind in "biu" else list(map(float, stored.flat))
        items = list(map(complex, items[::2], items[1::2])) if kind == "c" else items
    elif suffix == "npy":
        items = np.load(path).ravel().tolist()
    else:
        with np.load(path) as archive:
            items = archive["y"].ravel().tolist()
    assert repr(items) == repr(values.ravel().tolist())  # It tells -0.0 and NaN apart too.


TEXTS = ["", "a,b", 'say "hi"', "one\ntwo", "cr\rlf\r\n", " é😀 ", "nul\0", "NaN"]


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "JSON"])
def test_text_stays_text(store, suffix, as_bytes):
    values = np.array([x.encode() if as_bytes else x for x in TEXTS], object)
    store(path := f"out.{suffix}", **{'a,"b"': values})
    if suffix == "csv":
        assert table(path) == [['a,"b"'], *([text] for text in TEXTS)]
    else:
        assert document(path) == {'a,"b"': TEXTS}


def test_json_holds_any_bytes_and_results_of_any_shapes(store):
    store("out.json", raw=np.array([b"\xff\0"], object), one=np.int8(1), none=np.zeros((2, 0)))
    raw = [{"base64": base64.b64encode(b"\xff\0").decode()}]
    assert document() == {"raw": raw, "one": 1, "none": [[], []]}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            {"id": np.int64([2**62 + 1, 7]), "y": np.arange(8).reshape(2, 2, 2).T},
            f"id,y[0][0],y[0][1],y[1][0],y[1][1] {2**62 + 1},0,4,2,6 7,1,5,3,7",
        ),
        ({"loss": 0.5, "count": [[3]]}, "loss,count[0] 0.5,3"),
        ({"boxes": np.zeros((0, 2))}, "boxes[0],boxes[1]"),
    ],
)
def test_a_table_has_a_column_for_each_element_of_a_row(store, values, expected):
    store("out.csv", **values)
    assert Path("out.csv").read_text().split() == expected.split()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--fetch y -o out.txt", "no format .txt; end the name in one of .npz, .npy, .csv, .json"),
        ("--fetch y -o out.csv.gz", "no format .gz"),
        ("--fetch y --fetch rest -o out.npy", "holds one array, and the run gives 2"),
        ("--fetch done -o out.npy", "the run gives 0"),
        ("--fetch done -o out.csv", "no results"),
        ("--fetch y --fetch rest -o out.csv", "'y' has shape [3] and 'rest' has [2]"),
        ("--fetch y --fetch total -o out.csv", "'y' has shape [3] and 'total' has []"),
        ("--fetch nothing -o out.csv", "would have no columns"),
        ("--fetch y --fetch y.npy -o out.npz", "by the name 'y.npy'"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_the_run(flowexec, graph, words, said):
    y = counted(fx.placeholder("float32", [None], name="x"), name="y")
    for name, value in [("rest", y[1:]), ("nothing", y[None, :0]), ("y.npy", -y)]:
        fx.identity(value, name=name)
    with graph.control_dependencies([fx.sum(y, name="total")]):
        fx.no_op(name="done")
    graph.save("m.pb")
    np.save("x.npy", np.ones(3))
    calls.clear()
    status, _, err = flowexec("run", "m.pb", "--feed", "x=x.npy", *words.split())
    assert (status, calls, sorted(os.listdir())) == (1, [], ["m.pb", "x.npy"])
    assert said in err


@pytest.mark.parametrize(
    ("path", "items", "said"),
    [
        ("out.csv", [b"\xff"], "not UTF-8"),
        ("out.csv", ["\ud800"], "not UTF-8"),
        ("out.npy", ["a\0"], "zero byte"),
        ("out.npz", ["a", b"a"], "mixes text and bytes"),
    ],
)
def test_what_only_the_values_show_keeps_the_old_file(store, path, items, said):
    Path(path).write_text("old")
    status, _, err = store(path, y=np.array(items, object))
    assert (status, Path(path).read_text()) == (1, "old")
    assert said in err


def test_rows_that_only_the_run_shows_to_differ(flowexec, graph):
    x = fx.placeholder("float32", [None], name="x")
    fx.identity(x[x > 0], name="positive")
    graph.save("m.pb")
    words = "run m.pb --feed x=x.npy --fetch x --fetch positive -o out.csv"
    np.save("x.npy", [1.0, -1.0])
    assert "equal numbers of rows" in flowexec(*words.split()).err
    np.save("x.npy", [1.0, 2.0])
    assert flowexec(*words.split()).status == 0
    assert table() == [["x", "positive"], ["1.0", "1.0"], ["2.0", "2.0"]]


def test_a_feed_does_not_change_with_its_file(flowexec, graph):
    @fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"])
    def overwriting(x):
        np.memmap("x.npy").fill(0)
        return x + 1

    overwriting(fx.placeholder("float32", [None], name="x"), name="y")
    graph.save("m.pb")
    np.save("x.npy", np.float32([1, 2]))
    flowexec("run", "m.pb", "--feed", "x=x.npy", "-o", "out.npy")
    assert np.load("out.npy").tolist() == [2, 3]
