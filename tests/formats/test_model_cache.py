"""A model from the cache is the model that a conversion would give, and never a stale one."""

import contextlib
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import flowexec as fx
from flowexec.formats import models
from flowexec.formats.graph_def import limits
from flowexec.formats.onnx.reading import ModelFiles
from flowexec.graph.subgraph import all_nodes
from support.graph_defs import FLOAT, binary, node, placeholder, text_graph
from support.onnx_models import floats, on_onnx_runtime, parsed
from support.processes import run_python, run_unprivileged
from support.same_graphs import description, hidden_sizes
from support.saved_models import EMBEDDINGS, embedder, write

pytestmark = pytest.mark.usefixtures("cache_folder")

# The filters are transposed as they are loaded, and the matrix is used as it is.
NET = """g (float[batch, 16, 4, 4] x) => (y) {
    ["conv"] features = Conv(x, filters)
    ["flat"] flat = Flatten(features)
    ["dense"] scores = MatMul(flat, matrix)
    ["out"] y = Add(scores, bias)
}"""
WEIGHTS = {"filters": floats(32, 16, 3, 3), "matrix": floats(128, 500), "bias": floats(500)}
X = floats(2, 16, 4, 4)

# Its sizes depend on the values that it is fed, inside a loop and a branch too.
SEARCH = """g (float[n] x, int64 turns, bool flag) => (places, halves, total, chosen) {
    places = NonZero(x)
    twice = Concat<axis=1>(places, places)
    halves = Slice(twice, start, stop, axis, two)
    total = Loop(turns, , places) <body = b (int64 i, bool go, int64[1, k] s) => (more, next) {
        more = Identity(go)
        next = Add(s, places)
    }>
    chosen = If(flag) <
        then_branch = t () => (a) { a = NonZero(x) }, else_branch = e () => (b) { b = Neg(places) }
    >
}"""
BOUNDS = {"start": [1], "stop": [2**62], "axis": [1], "two": [2]}


@pytest.fixture
def conversions(monkeypatch):
    """Grows by one each time that a reader is used."""
    calls, reader_of = [], models.reader_of
    monkeypatch.setattr(models, "reader_of", lambda x: calls.append(None) or reader_of(x))
    return calls


@pytest.fixture(params=["one file", "external data"])
def path(request, tmp_path):
    (tmp_path / "model").mkdir()
    is_external = request.param == "external data"
    path = tmp_path / "model" / "net.onnx"
    onnx.save(parsed(NET, **WEIGHTS), path, save_as_external_data=is_external, location="net.data")
    return path


def check(model, **changed):
    (expected,) = on_onnx_runtime(parsed(NET, **WEIGHTS | changed), {"x": X})
    with model:
        np.testing.assert_allclose(model(X)["y"], expected, 1e-3, 1e-2)


def replace_in_place(folder, old, new):
    """Change some bytes of a model, and keep the size and the times of their file."""
    (file,) = [x for x in folder.rglob("*") if x.is_file() and old in x.read_bytes()]
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(file.read_bytes().index(old))
        opened.write(new)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def entries(cache_folder):
    """Those of models, and not the object files of machine code."""
    found = cache_folder.glob("entries/" + "?" * 64)
    return [x for x in found if b"\x7fELF" not in x.read_bytes()[:100]]


def test_a_new_process_needs_no_reader_and_no_inference(path):
    program = f"""
        import sys
        from flowexec.core.ops.op_def import OpDef
        inferred = []
        sys.setprofile(lambda f, *_: f.f_code is OpDef.infer.__code__ and inferred.append(1))
        model = fx.load_model({str(path)!r})
        sys.setprofile(None)
        readers = "onnx", "google.protobuf", "flowexec.formats.onnx", "flowexec.formats.importing"
        print(bool(inferred), sum(x in sys.modules for x in readers))
        print(model(np.ones((1, 16, 4, 4), "float32"))["y"].tobytes().hex())
    """
    cold, warm = (run_python(program).splitlines() for _ in range(2))
    assert (cold[0], warm[0]) == ("True 4", "False 0")
    assert warm[1] == cold[1]


def test_it_is_the_same_graph_and_its_weights_stay_in_their_files(path, conversions, cache_folder):
    fresh, cached = fx.load_model(path), fx.load_model(path)
    assert len(conversions) == 1
    assert description(cached) == description(fresh)
    assert entries(cache_folder)[0].stat().st_size < WEIGHTS["filters"].nbytes
    for file in path.parent.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    check(cached)
    for name in WEIGHTS:
        with pytest.raises(ValueError, match="WRITEABLE"):
            cached.graph.node(name).attrs["value"].setflags(write=True)


def test_it_saves_the_same_file_and_takes_new_nodes_alike(path, tmp_path):
    for name in "fresh", "cached":
        with fx.load_model(path).graph as graph:
            assert fx.identity(graph.tensor("out"), name="dense").node.name == "dense_1"
        graph.save(tmp_path / name)
    assert (tmp_path / "cached").read_bytes() == (tmp_path / "fresh").read_bytes()


def test_an_error_names_the_line_of_this_load(conversions):
    content = parsed("g (float[n] x, int64[k] i) => (y) { y = Gather(x, i) }").SerializeToString()
    fx.load_model(content)
    second = fx.load_model(content)
    assert len(conversions) == 1
    with pytest.raises(fx.OpError, match=r"created at test_model_cache.py:\d+: second = fx.load"):
        second([1.0], [5])


def test_unknown_sizes_are_followed_as_before_but_belong_to_each_load(conversions):
    content = parsed(SEARCH, **BOUNDS).SerializeToString()
    loads = fresh, cached, again = [fx.load_model(content) for _ in range(3)]
    assert len(conversions) == 1
    assert {"While", "If"} <= {x.op for x in all_nodes(cached.graph)}
    assert description(fresh) == description(cached) == description(again)
    names = [name for model in loads for name in hidden_sizes(model)]
    assert len(set(names)) == len(names) > 0
    results = cached([0, 3, 4], 2, False)
    assert [x.tolist() for x in results.values()] == [[[1, 2]], [[2, 2]], [[3, 6]], [[-1, -2]]]


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_changed_weight_of_the_same_size_and_time_is_noticed(path, name, conversions):
    check(fx.load_model(path))
    changed = WEIGHTS[name].copy()
    changed.flat[changed.size // 2] += 100
    replace_in_place(path.parent, WEIGHTS[name].tobytes(), changed.tobytes())
    for _ in range(2):
        check(fx.load_model(path), **{name: changed})
        assert len(conversions) == 2


def test_a_change_to_any_byte_of_a_model_is_noticed(tmp_path, conversions):
    text = "g (float[n, 2] x) => (y) { y = Add(x, w) }"
    content = parsed(text, w=floats(2)).SerializeToString()
    for index, byte in enumerate(content):
        (path := tmp_path / "model.onnx").write_bytes(content)
        fx.load_model(path)
        path.write_bytes(content[:index] + bytes([byte ^ 1]) + content[index + 1 :])
        conversions.clear()
        with contextlib.suppress(fx.OpError):
            fx.load_model(path)
        assert conversions


def test_a_change_during_the_load_leaves_no_stale_entry(path, monkeypatch):
    old, new = WEIGHTS["matrix"], -WEIGHTS["matrix"]
    read = ModelFiles.read

    def read_then_change(files, *place):
        if (content := read(files, *place)) == old.tobytes():
            replace_in_place(path.parent, old.tobytes(), new.tobytes())
        return content

    with monkeypatch.context() as patch:
        patch.setattr(ModelFiles, "read", read_then_change)
        check(fx.load_model(path))
    check(fx.load_model(path), matrix=new)


@pytest.mark.parametrize("path", ["external data"], indirect=True)
def test_external_data_is_refused_as_it_is_without_the_cache(path, tmp_path):
    fx.load_model(path)
    moved = (data := path.with_name("net.data")).rename(tmp_path / "outside")
    with pytest.raises(fx.NotFoundError, match=r"net\.data"):
        fx.load_model(path)
    data.symlink_to(moved)
    with pytest.raises(fx.PermissionDeniedError, match="leads outside its folder"):
        fx.load_model(path)
    data.unlink()
    data.write_bytes(moved.read_bytes()[:-1])
    with pytest.raises(fx.DataLossError, match="cut short"):
        fx.load_model(path)


def test_each_set_of_arguments_has_its_own_entry(path, conversions):
    for _ in range(2):
        assert str(fx.load_model(path).outputs["y"].shape) == "[batch, 500]"
        assert list(fx.load_model(path, outputs=["flat"]).outputs) == ["flat"]
        for size in 3, "rows", "2*rows":
            model = fx.load_model(path, shapes={"x": [size, 16, 4, 4]})
            assert str(model.outputs["y"].shape) == f"[{size}, 500]"
        assert len(conversions) == 5
    assert fx.load_model(path, shapes={"x": iter([7, 16, 4, 4])}).outputs["y"].shape == (7, 500)
    with pytest.raises(fx.NotFoundError, match="no signatures"):
        fx.load_model(path, signature="other")


def test_another_version_of_a_library_or_another_limit_has_its_own_entry(
    path, tmp_path, conversions, monkeypatch
):
    fx.load_model(path)
    (tmp_path / "site" / "onnx-99.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    fx.load_model(path)
    monkeypatch.setattr(limits, "NESTING", 5)
    fx.load_model(path)
    assert len(conversions) == 3


def test_a_users_op_takes_the_place_of_a_cached_built_in_one(tmp_path):
    graph = text_graph(placeholder("x", "type: DT_STRING", -1), node("y", "StringLower", "x"))
    (path := tmp_path / "lower.pb").write_bytes(binary(graph))
    program = f"""
        def run():
            print(fx.load_model({str(path)!r})(["Ab"])["y"].tolist())

        run(), run()
        for answer in "first", "second":
            fx.register_op("StringLower", inputs=["x: string"], outputs=["y: string"])

            @fx.register_kernel("StringLower")
            class Own(fx.OpKernel):
                def compute(self, ctx, answer=answer):
                    ctx.set_output(0, np.array([answer], object))

            run()
    """
    assert run_python(program).split() == ["[b'ab']", "[b'ab']", "['first']", "['second']"]


def test_a_users_kernel_for_a_built_in_op_serves_a_cached_graph(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(
        parsed("g (float[n] x) => (y) { y = Tanh(x) }").SerializeToString()
    )
    program = f"""
        import sys
        for answer in 1, 2:
            @fx.register_kernel("Tanh")
            class Own(fx.OpKernel):
                def compute(self, ctx, answer=answer):
                    ctx.set_output(0, np.float32([answer]))

            print(fx.load_model({str(path)!r})([0])["y"])
        print("onnx" in sys.modules)
    """
    assert run_python(program).split() == ["[1.]", "[2.]", "True"]
    assert run_python(program).split() == ["[1.]", "[2.]", "False"]


def test_a_saved_model_is_cached_with_its_variables_and_vocabulary(tmp_path, conversions):
    folder = write(tmp_path / "model", embedder())
    fresh, cached = fx.load_model(folder), fx.load_model(folder)
    assert description(cached) == description(fresh)
    assert cached(["tea"])["rows"].tolist() == [[1, 2]]
    assert len(conversions) == 1
    replace_in_place(folder, b"tea\n", b"pea\n")
    assert fx.load_model(folder)(["tea", "pea"])["ids"].tolist() == [0, 1]
    replace_in_place(folder, EMBEDDINGS.tobytes(), (-EMBEDDINGS).tobytes())
    with pytest.raises(fx.DataLossError, match="checksum"):
        fx.load_model(folder)


def test_a_saved_graph_is_cached_and_each_load_has_its_own_variables(tmp_path, conversions):
    with fx.Graph() as graph:
        x = fx.placeholder("bfloat16", ["n"], name="x")
        amount = fx.placeholder_with_default(np.float32(1), [], name="amount")
        total = fx.Variable(np.zeros(1000, "float32")).assign_add(fx.ones([1000]) * amount)
        fx.add(total[0], fx.cast(x, "float32"), name="y")
    graph.save(tmp_path / "model.pb")
    fresh, cached = (fx.load_model(tmp_path / "model.pb", outputs=["y"]) for _ in range(2))
    assert len(conversions) == 1
    assert description(cached) == description(fresh)
    assert [model([10])["y"].item() for model in (fresh, fresh, cached)] == [11, 12, 11]


def test_a_model_that_cannot_run_is_refused_each_time(cache_folder):
    graph = text_graph(placeholder("x", FLOAT, 1), node("y", "NoSuchOp", "x"))
    for _ in range(2):
        with pytest.raises(fx.UnimplementedError, match="NoSuchOp"):
            fx.load_model(binary(graph), outputs=["y"])
    assert not entries(cache_folder)


def test_large_constants_that_no_file_holds_are_not_copied_into_the_cache(cache_folder):
    model = parsed("g (bool[n] x) => (y) { y = And(x, w) }", w=np.ones(5 << 20, bool))
    model.graph.initializer[0].raw_data = b"\2" * (5 << 20)  # They are stored as 1.
    assert fx.load_model(model.SerializeToString())([True])["y"].all()
    assert not entries(cache_folder)


def test_a_cached_load_holds_each_weight_once(tmp_path, conversions):
    text = "g (float[n, 1000] x) => (y) { h = MatMul(x, a) y = MatMul(h, b) }"
    weights = {"a": floats(1000, 1000), "b": floats(1000, 1000, seed=1)}
    onnx.save(parsed(text, **weights), path := tmp_path / "net.onnx")
    for _ in range(2):
        tracemalloc.start()
        try:
            fx.load_model(path)
            assert tracemalloc.get_traced_memory()[1] < 1.25 * 8e6
        finally:
            tracemalloc.stop()
    assert len(conversions) == 1


def test_a_damaged_or_shared_entry_is_replaced(path, cache_folder, conversions):
    fx.load_model(path)
    (entry,) = entries(cache_folder)
    for count, spoil in enumerate([lambda: os.truncate(entry, 500), lambda: entry.chmod(0o666)], 2):
        spoil()
        check(fx.load_model(path))
        check(fx.load_model(path))
        assert len(conversions) == count


def test_a_read_only_cache_only_costs_time(path, cache_folder):
    cache_folder.mkdir(0o500)
    program = f"import warnings; warnings.simplefilter('error'); fx.load_model({str(path)!r})"
    assert run_unprivileged(program) == ""
    assert not list(cache_folder.iterdir())


@pytest.mark.parametrize("path", ["one file"], indirect=True)
def test_processes_may_race_to_load_one_model(path, cache_folder):
    program = f"""
import sys, numpy as np, onnx, flowexec as fx
print(flush=True)
sys.stdin.read()
for _ in range(5):
    print(fx.load_model({str(path)!r})(np.ones((1, 16, 4, 4), "float32"))["y"].sum())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", program]
        racers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()
        sums = [float(line) for racer in racers for line in racer.stdout]
    (expected,) = on_onnx_runtime(parsed(NET, **WEIGHTS), {"x": np.ones_like(X[:1])})
    assert sums == pytest.approx([expected.sum()] * 15, rel=1e-3)
    assert len(entries(cache_folder)) == 1
