import asyncio
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import flowexec as fx
from support.plugins import constant_op, flowexec_command

calls = []


@fx.op(inputs=["x: float32[...]"], outputs=["y: float32[...]"])
def noted(x):
    calls.append(x)
    return x


@fx.op(outputs=["y: float32[]"])
async def never():
    await asyncio.Event().wait()


@fx.op(outputs=["y: object[]"])
def document():
    return {"a": 1}


@pytest.fixture
def model(graph):
    fx.negative(noted(fx.placeholder("float32", ["n"], name="input")), name="scores")
    graph.save("m.pb")
    np.save("x.npy", np.float32([1, 2]))
    calls.clear()
    return "m.pb"


def stored(path="out.npz"):
    with np.load(path, allow_pickle=False) as file:
        return dict(file)


def test_several_feeds_and_fetches_with_any_names(flowexec, graph):
    a, b = (fx.placeholder("int32", [2], name=name) for name in ("in/a", "k=v"))
    fx.add(a, b, name="file")
    fx.subtract(a, b, name="../x=y")
    fx.no_op(name="done")
    graph.save("m.pb")
    np.save("a.npy", np.array([5, 7], ">i4"))
    np.save("seed=1.npy", np.array([1, 2], "int64"))
    feeds = "--feed", "in/a:0=a.npy", "--feed", "k=v=seed=1.npy"
    fetches = [f"--fetch={name}" for name in ("file", "../x=y:0", "file:0", "file", "done")]
    status, out, _ = flowexec("run", "m.pb", *feeds, *fetches, "-o", "result")
    assert status == 0
    results = {name: array.tolist() for name, array in stored("result").items()}
    assert results == {"file": [6, 9], "../x=y:0": [4, 5], "file:0": [6, 9]}
    assert out.splitlines()[0] == "file      int32[2]  6, 9"
    assert sorted(os.listdir()) == ["a.npy", "m.pb", "result", "seed=1.npy"]


@pytest.mark.parametrize(
    ("values", "summary"),
    [
        (np.float32([*range(7), np.nan]), "float32[8]  min 0, mean 3, max 6, 1 not finite"),
        (np.full(7, np.inf), "float64[7]  7 not finite"),
        (np.arange(8).reshape(2, 4).T, "int64[4, 2]  min 0, max 7"),
        (np.arange(8) < 3, "bool[8]  3 true"),
        (np.float16(0.5), "float16[]  0.5"),
        (np.zeros((0, 2), "uint8"), "uint8[0, 2]"),
        (np.array(["é\n", ""]), r"object[2]  'é\n', ''"),
        (np.array([b"\xff\0a"]), r"object[1]  b'\xff\x00a'"),
        (np.ones(7, ml_dtypes.bfloat16), "bfloat16[7]  min 1, mean 1, max 1"),
    ],
    ids=lambda x: x.split()[0] if isinstance(x, str) else "",
)
def test_each_dtype_is_fed_summarised_and_stored(flowexec, graph, values, summary):
    fx.identity(fx.placeholder(values.dtype, name="x"), name="y")
    graph.save("m.pb")
    np.save("x.npy", values)
    assert flowexec("run", "m.pb", "--feed", "x=x.npy", "-o", "out.npz").out == f"y:0  {summary}\n"
    expected = values.astype("float32") if values.dtype == ml_dtypes.bfloat16 else values
    np.testing.assert_array_equal(stored()["y:0"], expected, strict=True)


@pytest.mark.parametrize(("fetch", "said"), [("doc", "other than text"), ("raw", "zero byte")])
def test_what_cannot_be_stored_keeps_the_old_file(flowexec, graph, fetch, said):
    document(name="doc")
    fx.constant(np.array([b"a\0"], object), name="raw")
    graph.save("m.pb")
    Path("out.npz").write_text("old")
    status, _, err = flowexec("run", "m.pb", "--fetch", fetch, "-o", "out.npz")
    assert (status, Path("out.npz").read_text()) == (1, "old")
    assert said in err


def test_feeding_past_an_unsupported_op(flowexec, graph_def):
    model = graph_def("x Placeholder", "mid Mystery x", "y Neg mid")
    np.save("x.npy", [1.0])
    assert "Mystery ('mid')" in flowexec("run", model, "--feed", "x=x.npy").err
    assert flowexec("run", model, "--feed", "mid=x.npy").out == "y:0  float32[1]  -1.0\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--feed inptu=x.npy", "did you mean 'input'"),
        ("--feed input=x.npy --fetch score:0", "did you mean 'scores'"),
        ("--feed input=x.npy --fetch scores:1", "has 1 outputs"),
        ("", "needs a feed of float32[n]"),
        ("--feed input=x.npy --feed input:0=x.npy", "fed twice"),
        ("--feed input=no=ne.npy", "cannot read no=ne.npy: No such file"),
        ("--feed input=m.pb", "not a .npy file"),
        ("--feed input=.", "it is a folder"),
        ("--feed input=many.npz", "it is an archive"),
        ("--feed input=pickle.npy", "pickled objects"),
        ("--feed input=short.npy", "it is damaged"),
        ("--feed input=matrix.npy", "does not fit [n]"),
        ("--feed input=text.npy", "expected float32 values"),
        ("--feed input=x.npy -o no/out.npz", "there is no folder"),
        ("--feed input=x.npy -o .", "not of a folder"),
        ("--feed input=x.npy -o new/", "not of a folder"),
        ("--feed input=x.npy -o pipe", "not an ordinary file"),
        ("--feed input=x.npy -o m.pb", "a file that this run reads"),
        ("--feed input=x.npy -o ./x.npy", "a file that this run reads"),
        (f"--feed input=x.npy -o {'x' * 300}", "too long"),
        ("--library none.so", "cannot load none.so"),
    ],
    ids=lambda text: text[-25:],
)
def test_bad_input_gets_one_message_and_runs_nothing(flowexec, model, words, said):
    np.savez("many.npz", a=1)
    np.save("pickle.npy", np.array([{}]))
    np.save("matrix.npy", np.ones((2, 2)))
    np.save("text.npy", ["a"])
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    os.mkfifo("pipe")
    status, out, err = flowexec("run", model, *words.split())
    assert (status, out, err.count("error: "), calls) == (1, "", 1, [])
    assert said in err
    assert "created at" not in err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("inspcet m.pb", "did you mean 'inspect'"),
        ("run m.pb --fetsh y", "did you mean '--fetch'"),
        ("run m.pb --fetch a b", "unexpected 'b'"),
        ("run m.pb --feed x.npy", "expected NAME=FILE.npy"),
        ("run m.pb --timeout nan", "seconds above 0"),
        ("", "COMMAND"),
    ],
)
def test_bad_usage(flowexec, words, said):
    status, _, err = flowexec(*words.split())
    assert status == 2
    assert said in err


def test_a_timeout_names_the_node(flowexec, graph):
    never(name="stuck")
    graph.save("m.pb")
    status, _, err = flowexec("run", "m.pb", "--timeout", "0.2", "-o", "out.npz")
    assert (status, os.listdir()) == (1, ["m.pb"])
    assert "timed out; still running: 'stuck'" in err


def test_a_library_is_loaded_first(graph_def):
    Path("op.c").write_text(constant_op("FromTheCommandLine", 42))
    done = flowexec_command("run", graph_def("y FromTheCommandLine"), "--library", "op.c")
    assert (done.stdout, done.stderr) == ("y:0  int64[]  42\n", "")


def traced_events():
    events = json.loads(Path("t.json").read_bytes())["traceEvents"]
    return {x["name"]: x["args"] for x in events if x["ph"] == "X"}


def test_a_trace_is_written(flowexec, model):
    assert flowexec("run", model, "--feed", "input=x.npy", "--trace", "t.json").status == 0
    assert traced_events()["scores"]["output_shapes"] == [[2]]


def test_the_trace_of_a_failed_run_is_written_too(flowexec, graph):
    fx.check_numerics(fx.log(-1.0), name="bad")
    graph.save("m.pb")
    assert flowexec("run", "m.pb", "--trace", "t.json").status == 1
    assert "NaN" in traced_events()["bad"]["error"]


@pytest.mark.parametrize("more", [["--trace", "m.pb"], ["--trace", "same", "-o", "./same"]])
def test_a_trace_replaces_nothing_that_the_run_needs(flowexec, model, more):
    assert flowexec("run", model, "--feed", "input=x.npy", *more).status == 1
    assert calls == []
