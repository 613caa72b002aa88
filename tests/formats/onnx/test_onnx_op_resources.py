"""The threads, memory and files that an ONNX model uses, and when it lets go of them."""

import copy
import gc
import itertools
import os
import shutil
import tempfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import flowexec as fx
from flowexec.formats.graph_def import limits
from flowexec.formats.onnx.runtime import sessions
from support.processes import run_python

HEADER = '<ir_version: 9, opset_import: ["": 18, "own": 1]>'
SIZE = 4096
# Each test's model differs from all others, since the process remembers a model by its content.
_serial_numbers = itertools.count()


def model_of(text):
    model = parser.parse_model(f"{HEADER} main {text}")
    model.model_version = next(_serial_numbers)
    return model


def write_scaling(path, factor):
    model = model_of("(float[n] x) => (float[n] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([factor]), "w"))
    onnx.save(model, path)
    return path


def open_sessions():
    gc.collect()
    return len(sessions._SESSIONS)


@pytest.mark.parametrize(("cores", "told", "threads"), [(8, "3", 3), (2, "", 2), (1, "4", 1)])
def test_a_model_has_as_many_threads_as_compiled_code(tmp_path, monkeypatch, cores, told, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", told)
    others = set(sessions._SESSIONS)
    _builder = fx.onnx_op(write_scaling(tmp_path / "m.onnx", 2))
    (session,) = set(sessions._SESSIONS) - others
    assert session.get_session_options().intra_op_num_threads == threads


def test_a_model_lasts_as_long_as_a_builder_or_a_graph_uses_it(tmp_path):
    before, path = open_sessions(), write_scaling(tmp_path / "m.onnx", 2)
    scale = fx.onnx_op(path)
    path.unlink()
    assert open_sessions() == before + 1
    with fx.Graph() as graph:
        x = fx.placeholder("float32", [1], name="x")
        fx.identity(fx.cond(x[0] > 0, lambda: copy.deepcopy(scale)(x), lambda: x), name="y")  # noqa: F821
    del scale, x
    assert open_sessions() == before + 1
    with fx.Session(graph) as session:
        assert session.run("y", {"x": [3]}, timeout=60) == session.compile("y", ["x"])([3]) == 6
    del graph, session
    assert open_sessions() == before


def test_old_models_do_not_wait_for_the_collector_to_choose_to_run(tmp_path):
    before, thresholds = open_sessions(), gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        for factor in range(30):
            with fx.Graph():
                fx.onnx_op(write_scaling(tmp_path / "m.onnx", factor))([1])
            assert len(sessions._SESSIONS) <= before + 10
    finally:
        gc.set_threshold(*thresholds)


def save_and_drop(model_path, graph_path):
    """Save a graph that applies the model three times, and let the model be freed."""

    def save():
        with fx.Graph() as graph:
            scale = fx.onnx_op(model_path)
            fx.identity(
                fx.cond(True, lambda: scale(scale(scale([1]))), lambda: fx.zeros([1])), name="y"
            )
        graph.save(graph_path)

    before = open_sessions()
    save()
    assert open_sessions() == before
    return graph_path


def test_a_freed_model_is_opened_once_by_a_load_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = save_and_drop(write_scaling("m.onnx", 2), tmp_path / "g.pb")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_scaling("m.onnx", 5)
    real, opened = sessions.open_session, []
    monkeypatch.setattr(sessions, "open_session", lambda *x: opened.append(1) or real(*x))
    for load in fx.load, fx.import_graph_def:
        gc.collect()
        assert fx.Session(load(saved)).run("y").tolist() == [8]
    assert len(opened) == 2


@pytest.mark.parametrize("spoilt", ["first.onnx", "second.onnx"])
def test_any_path_that_still_has_the_content_will_do(tmp_path, spoilt):
    saved = save_and_drop(write_scaling(tmp_path / "first.onnx", 2), tmp_path / "g.pb")
    fx.onnx_op(shutil.copy(tmp_path / "first.onnx", tmp_path / "second.onnx"))
    gc.collect()
    write_scaling(tmp_path / spoilt, 3)
    assert fx.Session(fx.load(saved)).run("y").tolist() == [8]


def test_a_freed_model_whose_file_has_changed_or_gone_is_refused(tmp_path):
    saved = save_and_drop(path := write_scaling(tmp_path / "m.onnx", 2), tmp_path / "g.pb")
    content = path.read_bytes()
    _newer = fx.onnx_op(write_scaling(path, 3))
    with pytest.raises(fx.FailedPreconditionError, match=r"g\.pb.*m\.onnx: it has changed"):
        fx.load(saved)
    path.unlink()
    with pytest.raises(fx.NotFoundError, match=r"g\.pb.*m\.onnx: No such file"):
        fx.load(saved)
    path.write_bytes(content)
    assert fx.Session(fx.load(saved)).run("y").tolist() == [8]


ONE = "one = Constant<value = float[1, 1, 1, 1] {1}>()"
GROWING = [
    "big = ConstantOfShape(s)",
    f"{ONE} big = Expand(one, s)",
    f"{ONE} big = Tile(one, s)",
    f"{ONE} big = Resize(one, , , s)",
    f"{ONE} none = Sub(s, s) pads = Concat<axis = 0>(none, s) big = Pad(one, pads)",
    """count = ReduceProd<keepdims = 0>(s) step = Constant<value_int = 1>()
    steps = Range(step, count, step) big = Cast<to = 1>(steps)""",
    """last = Shape<start = 3>(x) row = ConstantOfShape(last)
    big = Einsum<equation = "i,j,k,l->ijkl">(row, row, row, row)""",
    """most = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(most) big = If(c) <
        then_branch = yes () => (float[] a) { a = ConstantOfShape(s) },
        else_branch = no () => (float[] b) { b = ConstantOfShape(s) }>""",
]


def test_loading_a_tiny_model_makes_no_large_tensor(tmp_path):
    """At the largest trial sizes, and at the fixed ones, each of these would be 100 MB or more."""
    for index, (body, dims) in enumerate(
        itertools.product(GROWING, ["a, b, c, d", "100, 100, 100, 100"])
    ):
        text = f"""(float[{dims}] x) => (float[{dims}] y) {{
            s = Shape(x) {body} most_of = ReduceMax<keepdims = 0>(big) sum = Add(x, most_of)
            y = Reshape(sum, s)
        }}"""
        onnx.save(model_of(text), tmp_path / f"{index}.onnx")
    write_scaling(tmp_path / "small.onnx", 2)
    program = f"""
        import re

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        fx.onnx_op("small.onnx")
        before = peak()
        with fx.Graph():
            x = fx.placeholder("float32", ["p", "q", "r", "s"])
            shapes = {{str(fx.onnx_op(f"{{i}}.onnx")(x).shape) for i in range({index + 1})}}
        print(peak() - before, *sorted(shapes), sep=";")
    """
    megabytes, *shapes = run_python(program, cwd=tmp_path).split(";")
    assert int(megabytes) < 60
    assert shapes == ["[100, 100, 100, 100]", "[p, q, r, s]"]


def external(name, array, folder, with_length=True):
    """A tensor whose data is in the middle of a file of its own."""
    tensor = numpy_helper.from_array(array, name)
    (folder / f"{name}.bin").write_bytes(bytes(SIZE) + tensor.raw_data + bytes(8))
    settings = {"location": f"{name}.bin", "offset": SIZE, "length": len(tensor.raw_data)}
    for key in list(settings)[: 2 + with_length]:
        tensor.external_data.add(key=key, value=str(settings[key]))
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    return tensor


def with_weights_in(place, folder):
    """A model that adds 0, 1, 2... to `x`, with those numbers in external data."""
    w = external("w", np.arange(SIZE, dtype="float32"), folder, place != "no length")
    indices = external("at", np.arange(SIZE), folder)
    sparse = helper.make_sparse_tensor(w, indices, [SIZE])
    signature = f"(float[{SIZE}] x) => (float[{SIZE}] y)"
    constant = helper.make_node("Constant", [], ["w"], value=w)
    if place in ("subgraph", "constant in a subgraph", "no length"):
        model = model_of(f"""{signature} {{
            most = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(most) y = If(c) <
                then_branch = yes () => (float[{SIZE}] a) {{ a = Add(x, w) }},
                else_branch = no () => (float[{SIZE}] b) {{ b = Neg(x) }}>
        }}""")
        branch = model.graph.node[-1].attribute[0].g
        if place == "constant in a subgraph":
            branch.node.insert(0, constant)
        else:
            branch.initializer.append(w)
    elif place == "function":
        model = model_of(f"""{signature} {{ y = own.Shift(x) }}
            <domain: "own", opset_import: ["": 18]> Shift (x) => (y) {{ y = Add(x, w) }}""")
        model.functions[0].node.insert(0, constant)
    elif place == "function's default":
        model = model_of(f"""{signature} {{ y = own.Shift(x) }}
            <domain: "own", opset_import: ["": 18]>
            Shift (x) => (y) {{ w = Constant<value: tensor = @by>() y = Add(x, w) }}""")
        model.functions[0].attribute_proto.append(helper.make_attribute("by", w))
    else:
        model = model_of(f"{signature} {{ y = Add(x, w) }}")
        match place:
            case "initializer":
                model.graph.initializer.append(w)
            case "sparse initializer":
                model.graph.sparse_initializer.append(sparse)
            case "constant":
                model.graph.node.insert(0, constant)
            case "sparse constant":
                model.graph.node.insert(
                    0, helper.make_node("Constant", [], ["w"], sparse_value=sparse)
                )
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def assert_outlives_its_files(path):
    with fx.Graph() as graph, fx.Session(graph) as session:
        y = fx.onnx_op(path)(np.ones(SIZE, "float32"))
        for spoil in (
            lambda file: file.write_bytes(b"\x7f" * file.stat().st_size),
            lambda file: os.truncate(file, 0),
            lambda file: file.unlink(),
        ):
            for file in path.parent.glob("*.*"):
                spoil(file)
            np.testing.assert_array_equal(session.run(y), np.arange(SIZE) + 1)


@pytest.mark.parametrize(
    "place",
    [
        *("initializer", "sparse initializer", "constant", "sparse constant", "subgraph"),
        *("constant in a subgraph", "function", "function's default", "no length"),
    ],
)
def test_a_loaded_model_does_not_depend_on_its_files(tmp_path, place):
    assert_outlives_its_files(with_weights_in(place, tmp_path))


def test_nor_does_one_whose_subgraphs_hold_more_than_a_protobuf_can(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(limits, "FILE_BYTES", SIZE)
    assert_outlives_its_files(with_weights_in("subgraph", tmp_path))
    assert not list(scratch.iterdir())


def test_sizes_in_external_data_give_a_static_shape(tmp_path, session):
    model = model_of("(float[6] x) => (float[a, b] y) { y = Reshape(x, sizes) }")
    model.graph.initializer.append(external("sizes", np.int64([2, 3]), tmp_path))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    y = fx.onnx_op(tmp_path / "m.onnx")(np.zeros(6, "float32"))
    assert y.shape == list(session.run(y).shape) == [2, 3]
