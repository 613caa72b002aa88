import asyncio
import shutil
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

import flowexec as fx
from support.gates import Signal, in_thread
from support.processes import run_python

HEADER = '<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>'
ENDLESS = """(float[n] x, int64 turns) => (float[n] y) {
    y = Loop(turns, , x) <body = turn (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
        on = Identity(go)
        b = Neg(a)
    }>
}"""


@pytest.fixture
def write(tmp_path):
    """Writes a model from ONNX's text form, with arrays as initializers."""

    def write(text, file="model.onnx", external=False, **arrays):
        model = parser.parse_model(f"{HEADER} main {text}")
        model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in arrays.items())
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        onnx.save(model, path, save_as_external_data=external, location="weights.bin")
        return path

    return write


def dense(write, scale=1, **how):
    text = "(float[rows, 64] x) => (float[rows, 8] y) { y = MatMul(x, w) }"
    return write(text, w=np.full((64, 8), scale, "float32"), **how)


def dense_value(builder):
    with fx.Graph() as graph:
        return fx.Session(graph).run(builder(np.ones((1, 64), "float32")))[0, 0]


def test_a_model_is_one_node_with_the_callers_dimensions(write, session):
    x = fx.placeholder("float32", ["batch", 64])
    y = fx.onnx_op(dense(write))(x)
    assert (y.name, y.dtype, str(y.shape)) == ("model:0", "float32", "[batch, 8]")
    assert session.run(y + 1, {x: np.ones((3, 64))}).tolist() == [[65] * 8] * 3


def test_a_model_can_be_in_a_function_that_is_inlined(write):
    model = fx.onnx_op(dense(write))
    inner = fx.function(inputs=["x: float32[n, 64]"])(lambda x: model(x) + 1)
    outer = fx.function(inputs=["x: float32[m, 64]"])(lambda x: inner(x) + inner(x * 0))
    outer.warm_up(m=3)
    assert str(outer.outputs["0"].shape) == "[m, 8]"
    assert outer(np.ones((3, 64))).tolist() == [[66] * 8] * 3


@pytest.fixture
def subtract(write):
    text = """(float[n] "a:0", float[n] name, float[n] in) => (float[n] "d:0", float[n] "d/0") {
        "d:0" = Sub("a:0", name)
        "d/0" = Neg(in)
    }"""
    return fx.onnx_op(write(text))


def test_inputs_go_by_position_or_by_any_name(subtract, session):
    by_position = subtract([5], [2], [1], name="first")
    by_name = subtract(in_=[1], name_=[2], **{"a:0": [5]})
    assert by_position[1].name == "first:1"
    for results in session.run([by_position, by_name]):
        assert type(results) is tuple
        assert [x.tolist() for x in results] == [[3], [-1]]


@pytest.mark.parametrize(
    ("inputs", "by_name", "said"),
    [
        ([[1]] * 4, {}, "but it got 4"),
        ([[1]], {"in_": [1]}, r"lacks \['name'\]"),
        ([], {"a0": [1]}, "no input 'a0'; did you mean 'a:0'"),
        ([[1]], {"a:0": [1]}, "given twice"),
        ([[[1]], [1], [1]], {}, r"'a:0' has shape \[1, 1\] but must be \[n\]"),
    ],
)
def test_a_bad_call_says_why_and_adds_nothing(subtract, graph, inputs, by_name, said):
    with pytest.raises(fx.InvalidArgumentError, match=said) as caught:
        subtract(*inputs, **by_name)
    assert (caught.value.node_name, graph.nodes) == ("model", ())


def test_a_wrong_dtype_or_size_is_refused_as_soon_as_it_is_known(write, session):
    model = fx.onnx_op(dense(write))
    with pytest.raises(fx.InvalidArgumentError, match="must be float32, not float64"):
        model(fx.placeholder("float64"))
    with pytest.raises(fx.InvalidArgumentError, match=r"must be \[rows, 64\]"):
        model(fx.placeholder("float32", [2, 3]))
    y = model(x := fx.placeholder("float32"))
    assert str(y.shape) == "[?, 8]"
    with pytest.raises(fx.InvalidArgumentError, match=r"must be \[rows, 64\]"):
        session.run(y, {x: np.ones((2, 3))})


# Splits the last axis in two and joins it again, as attention does.
HEADS = """s = Shape<end = 1>(x)
    tail = Constant<value_ints = [2, 2]>()
    wide = Concat<axis = 0>(s, tail)
    split = Reshape(x, wide)
    rest = Constant<value_ints = [-1]>()
    flat = Concat<axis = 0>(s, rest)
    y = Reshape(split, flat)"""
TWICE = "y = Concat<axis = 0>(x, x)"


@pytest.mark.parametrize(
    ("x", "y", "body", "expected"),
    [
        ('["batch size", 4]', '["batch size", 4]', "y = Relu(x)", "[batch, 4]"),
        ("[?, 4]", "[?, ?]", "y = Relu(x)", "[batch, 4]"),
        ("[n, 4]", "[other, 4]", "y = Relu(x)", "[batch, 4]"),
        ("[n, 4]", "[n, 4]", HEADS, "[batch, 4]"),
        ("[n, 4]", '["2*n + 0", 4]', TWICE, "[model.2_n_0, 4]"),
        ("[n, 4]", "[2, found]", "y = NonZero(x)", "[2, model.found]"),
        ("[n, 4]", "", "y = ReduceSum<keepdims = 0>(x)", "[]"),
        ("[n, 4]", "[]", "y = Relu(x)", "[batch, 4]"),
        ("[]", "[]", "y = Relu(x)", "[...]"),
        # What follows is declared wrongly. In this syntax, no brackets is a scalar.
        ("[]", "", "y = Relu(x)", "[...]"),
        ("", "", "y = Relu(x)", "[...]"),
        ("[n, 4]", "", "y = Relu(x)", "[batch, 4]"),
        ("[n, 4]", "[1, 4]", "y = Relu(x)", "[batch, 4]"),
        ("[n, 4]", "[n, 7]", "y = Relu(x)", "[batch, 4]"),
        ("[n, 4]", "[1, 4]", HEADS, "[?, 4]"),
        ("[n, 4]", "[n, 4]", TWICE, "[?, 4]"),
        ("[n, 4]", "[2, n]", "y = NonZero(x)", "[2, ?]"),
        ("[n, 4]", "[2, 5]", "y = NonZero(x)", "[2, ?]"),
        ("[n, 4]", "[n, 4]", "y = Squeeze(x)", "[...]"),
        ("[n, n]", "[n, n]", "y = Transpose(x)", "[?, ?]"),
        ("[-1, 4]", "[-1, 4]", "y = Relu(x)", "[batch, 4]"),
    ],
)
def test_static_shapes_hold_whatever_is_declared(write, session, x, y, body, expected):
    dtype = "int64" if "NonZero" in body else "float"
    path = write(f"(float{x} x) => ({dtype}{y} y) {{ {body} }}")
    given = fx.placeholder("float32", ["batch", 4])
    result = fx.onnx_op(path)(given)
    assert str(result.shape) == expected
    undeclared = write(f"(float[] x) => ({dtype}[] y) {{ {body} }}", "oracle.onnx")
    oracle = onnxruntime.InferenceSession(undeclared)
    for rows in 1, 2, 6:
        array = np.arange(rows * 4, dtype="float32").reshape(rows, 4)
        (wanted,) = oracle.run(None, {"x": array})
        np.testing.assert_array_equal(session.run(result, {given: array}), wanted, strict=True)


def test_stale_shapes_of_inner_tensors_are_not_believed(write, graph):
    text = "(float[n] x) => (float[1] y) <float[1] inner> { inner = Relu(x) y = Neg(inner) }"
    assert str(fx.onnx_op(write(text))(fx.placeholder("float32", ["k"])).shape) == "[k]"


def test_a_stale_shape_changes_no_value(write, session):
    text = "(float[n] x) => (float[1] y, int64[1] size) { y = Relu(x) size = Shape(y) }"
    assert session.run(fx.onnx_op(write(text))([1, 2, 3])[1]).tolist() == [3]


def test_buffers_are_not_shared_between_sizes_of_one_name(write, session):
    text = """(float[n] a, float[n] b) => (float y) {
        a1 = Neg(a)
        a2 = ReduceSum<keepdims = 0>(a1)
        b1 = Mul(b, a2)
        b2 = Softmax(b1)
        b3 = Softmax(b2)
        y = ReduceSum<keepdims = 0>(b3)
    }"""
    assert session.run(fx.onnx_op(write(text))([1], [1] * 1000)) == pytest.approx(1, 1e-4)


def test_inputs_may_differ_in_a_size_of_one_name(write, session):
    text = """(float[n] a, float[n] b) => (float[n] sum, float[m] aa, float[m] bb) {
        sum = Add(a, b)
        aa = Concat<axis = 0>(a, a)
        bb = Concat<axis = 0>(b, b)
    }"""
    model = fx.onnx_op(write(text))
    a, b = fx.placeholder("float32", ["p"]), fx.placeholder("float32", ["q"])
    assert [str(y.shape) for y in model(a, a, name="f")] == ["[p]", "[f.m]", "[f.m]"]
    results = session.run(model(a, b), {a: [1], b: [1, 2, 3]})
    assert [x.shape for x in results] == [(3,), (2,), (6,)]


def test_outputs_share_a_new_dimension_only_if_they_must(write, session):
    text = """(float[n] a, float[m] b) => (int64[1, k] at, int64[k, 1] same, int64[1, k] other) {
        at = NonZero(a)
        same = Transpose(at)
        other = NonZero(b)
    }"""
    outputs = fx.onnx_op(write(text))([1, 0, 1], [1], name="f")
    assert [str(y.shape) for y in outputs] == ["[1, f.k]", "[f.k, 1]", "[1, f.k_2]"]
    assert [x.shape for x in session.run(outputs)] == [(1, 2), (2, 1), (1, 1)]


def test_a_trial_size_may_make_the_model_divide_by_zero(write, session):
    text = """(float[n] x) => (float[n] y) {
        size = Shape(x)
        eight = Constant<value_ints = [8]>()
        groups = Div(size, eight)
        copies = Div(size, groups)
        y = Tile(x, copies)
    }"""
    y = fx.onnx_op(write(text))(x := fx.placeholder("float32", ["k"]))
    assert (str(y.shape), session.run(y, {x: [1] * 16}).shape) == ("[?]", (128,))


def test_scalars(write, session):
    y = fx.onnx_op(write("(float x) => (float y) { y = Neg(x) }"))(2)
    assert y.shape == []
    np.testing.assert_array_equal(session.run(y), np.float32(-2), strict=True)


def test_strings_bools_and_halves(write, session):
    text = """(string[n] s, bool[n] b, float16[n] h) => (string[n] t, bool[n] c, float16[n] g) {
        t = Identity(s)
        c = Not(b)
        g = Neg(h)
    }"""
    words = fx.placeholder("string", ["n"])
    outputs = fx.onnx_op(write(text))(words, [True, False], [1.5, 2])
    texts, flags, halves = session.run(outputs, {words: ["a\0ü", "é".encode()]})
    assert [x.dtype for x in (texts, flags, halves)] == [object, bool, np.float16]
    assert [x.tolist() for x in (texts, flags, halves)] == [["a\0ü", "é"], [0, 1], [-1.5, -2]]
    for item in 3, b"\xff":
        with pytest.raises(fx.InvalidArgumentError, match="'s' takes text, or bytes in UTF-8"):
            session.run(outputs, {words: ["a", item]})


def test_any_layout(write, session):
    x = fx.placeholder("float32", [None, None])
    y = fx.onnx_op(write("(float[a, b] x) => (float[a, b] y) { y = Neg(x) }"))(x)
    plain = np.arange(12, dtype="float32").reshape(3, 4)
    unaligned = np.frombuffer(b"." + plain.tobytes(), "float32", offset=1).reshape(3, 4)
    repeated = np.broadcast_to(plain[0], (2, 4))
    for array in plain.T, plain[::-1, ::2], plain.astype(">f4"), unaligned, repeated, plain[:0]:
        np.testing.assert_array_equal(session.run(y, {x: array}), -array)


def test_an_initializer_that_is_listed_as_an_input_is_a_weight(write, session):
    text = "(float[2] w, float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }"
    y = fx.onnx_op(write(text, w=np.float32([2, 3])))([[1, 1]])
    assert (y.shape, session.run(y).tolist()) == ([1, 2], [[2, 3]])


def test_external_data_is_part_of_the_model(write, tmp_path):
    path, weights = dense(write, 2, external=True), tmp_path / "weights.bin"
    first = fx.onnx_op(path)
    weights.write_bytes(np.full((64, 8), 3, "float32").tobytes())
    assert [dense_value(x) for x in (first, fx.onnx_op(path))] == [128, 192]
    weights.write_bytes(b"short")
    with pytest.raises(fx.DataLossError, match=r"cannot load .*model\.onnx: .* are cut short"):
        fx.onnx_op(path)
    weights.unlink()
    with pytest.raises(fx.NotFoundError, match=r"'weights\.bin'.*put it beside the model"):
        fx.onnx_op(path)


def test_external_data_in_a_subgraph(tmp_path, session):
    model = parser.parse_model(f"""{HEADER} g (bool c) => (float[2] y) {{
        y = If(c) <
            then_branch = yes () => (float[2] a) {{ a = Neg(w) }},
            else_branch = no () => (float[2] b) {{ b = Abs(w) }}>
    }}""")
    for branch in model.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(np.float32([1, 2]), "w"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert session.run(fx.onnx_op(path)(True)).tolist() == [-1, -2]


def test_files_that_are_links_as_in_a_hubs_cache(write, tmp_path):
    dense(write, 9, file="blobs/model.onnx", external=True)
    (tmp_path / "snapshot").mkdir()
    for index, name in enumerate(["model.onnx", "weights.bin"]):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(index))
        (tmp_path / "snapshot" / name).symlink_to(blob)
    assert dense_value(fx.onnx_op(tmp_path / "snapshot/model.onnx")) == 576
    assert run_python('print(fx.onnx_op("model.onnx"))', cwd=tmp_path / "snapshot")


def test_external_data_must_lie_in_the_models_folder(write, tmp_path):
    model = onnx.load(path := dense(write, external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "inner").mkdir()
    (path := tmp_path / "inner" / path.name).write_bytes(model.SerializeToString())
    with pytest.raises(fx.InvalidArgumentError, match="outside its folder"):
        fx.onnx_op(path)


def test_no_second_copy_of_the_weights_is_kept(write):
    fx.onnx_op(dense(write))  # So that nothing is left to import.
    weights = np.ones((2000, 1000), "float32")
    path = write("(float[n, 2000] x) => (float[n, 1000] y) { y = MatMul(x, w) }", w=weights)
    tracemalloc.start()
    try:
        fx.onnx_op(path)
        assert tracemalloc.get_traced_memory()[0] < weights.nbytes / 2
    finally:
        tracemalloc.stop()


def test_two_models_of_one_file_name(write):
    builders = [fx.onnx_op(dense(write, n, file=f"{n}/model.onnx")) for n in (4, 5)]
    assert list(map(dense_value, builders)) == [256, 320]


@pytest.fixture
def runs(monkeypatch):
    """The session of each run, with signals for the start and the end of the first."""
    real, sessions, started, ended = onnxruntime.InferenceSession.run, [], Signal(), Signal()

    def run(self, *arguments):
        sessions.append(self)
        started.set()
        try:
            return real(self, *arguments)
        finally:
            ended.set()

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    return sessions, started, ended


def test_nodes_and_concurrent_steps_share_one_session(write, session, runs):
    x, path = fx.placeholder("float32", [1, 64]), dense(write)
    total = fx.onnx_op(path)(x) + fx.onnx_op(path)(-3 * x)
    steps = [in_thread(session.run, total, {x: np.full((1, 64), n)}) for n in range(8)]
    assert [step.result(60)[0, 0] for step in steps] == [-128 * n for n in range(8)]
    assert (len(runs[0]), len(set(runs[0]))) == (16, 1)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_step_that_stops_ends_its_run(write, runs, how):
    with fx.Graph() as graph:
        y = fx.onnx_op(write(ENDLESS))([1], turns := fx.placeholder("int64", []))
    _, started, ended = runs
    async with fx.Session(graph) as session:
        timeout = 0.5 if how == "timeout" else None
        step = asyncio.ensure_future(session.run_async(y, {turns: 2**62}, timeout=timeout))
        await started
        if how == "cancel":
            step.cancel()
        with pytest.raises(fx.DeadlineExceededError if timeout else asyncio.CancelledError):
            await step
        await ended
        assert (await session.run_async(y, {turns: 3})).tolist() == [-1]


def test_a_process_can_exit_during_a_run(write):
    program = f"""
        with fx.Graph() as graph:
            y = fx.onnx_op({str(write(ENDLESS))!r})(np.ones(10**7, "float32"), 2**62)
        try:
            fx.Session(graph).run(y, timeout=0.1)
        except TimeoutError:
            print("timed out")
    """
    assert run_python(program) == "timed out"


def test_a_forked_child_runs_and_exits(write):
    program = f"""
        import os, signal
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        os.environ["OMP_NUM_THREADS"] = "4"
        os.sched_getaffinity, os.cpu_count = lambda _: range(4), lambda: 4
        with fx.Graph() as graph:
            y = fx.onnx_op({str(dense(write))!r})(np.ones((500, 64), "float32"))
        if not (child := os.fork()):
            signal.alarm(20)
            print(fx.Session(graph).run(y)[0, 0])
        else:
            print(os.waitpid(child, 0)[1])
    """
    assert run_python(program).split() == ["64.0", "0"]


def test_a_saved_graph_loads_with_that_model_and_no_other(write, tmp_path, subtract):
    path = dense(write, 6, file="old/model.onnx", external=True)
    with fx.Graph() as graph:
        x = fx.placeholder("float32", ["batch", 64], name="x")
        fx.onnx_op(path)(x, name="y")
        fx.identity(fx.cond(x[0, 0] > 0, lambda: subtract(*[x[0]] * 3)[1], lambda: x[0]), name="z")
    graph.save(tmp_path / "graph.pb")
    shutil.move(path.parent, tmp_path / "new")
    (tmp_path / "new/model.onnx").rename(tmp_path / "new/renamed.onnx")
    dense(write, 7, file="old/model.onnx", external=True)
    program = """
        fx.onnx_op("model.onnx"), fx.onnx_op("old/model.onnx")
        try:
            fx.load("graph.pb")
        except fx.NotFoundError:
            print("refused")
        fx.onnx_op("new/renamed.onnx")
        graph = fx.load("graph.pb")
        y, z = fx.Session(graph).run(["y", "z"], {"x": np.ones((1, 64))})
        print(graph.tensor("y").shape, y[0, 0], z[0])
    """
    assert run_python(program, cwd=tmp_path) == "refused\n[batch, 8] 384.0 -1.0"


def test_a_failure_names_the_node_and_prints_nothing(write, session, capfd):
    text = "(float[n] x, int64[m] i) => (float[m] y) { y = Gather(x, i) }"
    y = fx.onnx_op(write(text))([1], [5], name="pick")
    with pytest.raises(fx.InvalidArgumentError, match=r"'pick'.*ONNX Runtime.*out of data bounds"):
        session.run(y)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("(seq(float[n]) x) => (int64 y) { y = SequenceLength(x) }", "input 'x' is a seq"),
        ("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }", "only tensors"),
        (
            "(float[n, 1] x) => (seq(map(int64, float)) y)"
            " { y = ai.onnx.ml.ZipMap<classlabels_int64s = [1]>(x) }",
            "zipmap=False",
        ),
        ("(float[n] x) => (bfloat16[n] y) { y = Cast<to = 16>(x) }", "bfloat16.*with a Cast"),
        ("(float[n] x) => (float[n] y) { y = Mystery(x) }", "ONNX Runtime.*Mystery"),
    ],
)
def test_a_model_that_cannot_be_an_op(write, text, said):
    with pytest.raises(fx.OpError, match=said):
        fx.onnx_op(write(text))


def test_a_model_with_none_of_the_standard_ops(tmp_path, graph):
    model = parser.parse_model(
        f"{HEADER} g (float[n, 2] x) => (float[n, 2] y) {{ y = ai.onnx.ml.Binarizer(x) }}"
    )
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path := tmp_path / "ml.onnx")
    assert str(fx.onnx_op(path)(fx.placeholder("float32", ["k", 2])).shape) == "[k, 2]"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "damaged.*export it again"),
        (b"\x08\x09\x3a\x7fcut short", "damaged.*export it again"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'node { name: "x" op: "NoOp" }', "GraphDef.*fx.import_graph_def"),
        (b"\n\t\n\x01x\x12\x04NoOp", "GraphDef.*fx.import_graph_def"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, said):
    (path := tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(fx.OpError, match=rf"cannot load .*m\.onnx: .*{said}"):
        fx.onnx_op(path)


def test_a_path_that_is_no_file(tmp_path):
    for path, said in [(tmp_path / "no", "No such file"), (tmp_path, "folder"), (b"", "the path")]:
        with pytest.raises(fx.OpError, match=said):
            fx.onnx_op(path)


def test_a_missing_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(fx.FailedPreconditionError, match=r"pip install 'flowexec\[onnx\]'"):
        fx.onnx_op(dense(write))
