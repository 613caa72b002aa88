import os

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.ops.attrs import fingerprint
from flowexec.core.types.dtypes import ALL, as_dtype
from flowexec.formats.graph_def import envelope
from support.graph_defs import BOOL, DOUBLING, RUNNING_SUMS, const, node, placeholder, text_graph
from support.processes import run_python
from support.saved_graphs import everything, scale


def described(graph):
    def attr(value):
        if isinstance(value, fx.Graph):
            ends = [[x.name for x in end] for end in (value.inputs, value.outputs, value.targets)]
            return described(value), ends
        is_plain = isinstance(value, dict) or getattr(value, "dtype", None) == np.dtype(object)
        return repr(value) if is_plain else fingerprint(value)

    return {
        x.name: (
            x.op,
            x.device,
            [tensor.name for tensor in x.inputs],
            [other.name for other in x.control_inputs],
            [(tensor.dtype, tensor.shape) for tensor in x.outputs],
            {key: attr(value) for key, value in x.attrs.items()},
        )
        for x in graph.nodes
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.pb"


@pytest.mark.parametrize(
    "make",
    [
        everything,
        fx.Graph,
        lambda: fx.import_graph_def(DOUBLING),
        lambda: fx.import_graph_def(RUNNING_SUMS),
    ],
    ids=["everything", "nothing", "functions", "frames"],
)
def test_a_graph_comes_back_whole(make, path):
    (graph := make()).save(path)
    saved = path.read_bytes()
    for loaded in (fx.load(path), fx.load(saved), fx.import_graph_def(path)):
        assert described(loaded) == described(graph)
        assert [x.name for x in loaded.nodes] == [x.name for x in graph.nodes]
    loaded.save(path)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("dtype", sorted(ALL - {"object"}))
def test_constants_keep_their_bits(dtype, graph, path):
    dtype = as_dtype(dtype)
    bits = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, 96, np.uint8)
    for value in (bits.view(dtype).reshape(2, -1).T, bits.view(dtype)[0], np.zeros((0, 3), dtype)):
        fx.constant(value)
    graph.save(path)
    assert described(fx.load(path)) == described(graph)


@pytest.mark.parametrize("length", [0, 1, 127, 128, 1023, 1024, 2**14, 2**18 + 1, 2**21 + 2])
def test_values_of_every_length_come_back(length, graph, path):
    content = np.random.default_rng(length).bytes(length)
    fx.constant(np.frombuffer(content, np.uint8))
    fx.constant(np.array([b"a", content, "é", content], object), name="strings")
    options = [content, np.frombuffer(content, np.uint8)[::-1], content[1:]]
    scale([1.0], options=options, name="noted")
    graph.save(path)
    assert described(fx.load(path)) == described(graph)


WEIGHTS = {
    "one constant": "fx.constant(weights(N))",
    "many constants": "[fx.constant(weights(N // 4096)) for _ in range(4096)]",
    "subgraphs": "fx.cond(True, lambda: fx.map_fn(lambda _: fx.constant(weights(N)), [0])[0, 0],"
    " lambda: 0.0)",
    "a variable": "fx.Variable(weights(N))",
    "text": "fx.constant(np.array([str(i).zfill(500) for i in range(N // 500)], object))",
    "an attr": "with_table(table=weights(N))",
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_save_takes_less_than_twice_the_weights_again(kind, path):
    """It is the process that is measured, since Python does not see what protobuf allocates."""
    program = f"""
        import re

        def memory(key):
            return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        def weights(size):
            return np.ones(size // 4, "float32")

        @fx.op(outputs=["y: float32[]"])
        def with_table(*, table):
            return table[0]

        N = 2**25
        fx.Graph().save({str(path)!r})
        with fx.Graph() as g:
            {WEIGHTS[kind]}
        before = memory("VmRSS")
        g.save({str(path)!r})
        print((memory("VmHWM") - before) / N)
    """
    assert float(run_python(program)) < 2
    assert path.stat().st_size > 2**25


@pytest.mark.parametrize("form", ["path", "bytearray", "memoryview", "mapped"])
@pytest.mark.parametrize("read", [fx.load, fx.import_graph_def])
def test_a_loaded_graph_does_not_change_with_its_source(read, form, graph, path):
    fx.constant(weights := np.arange(5000, dtype="float32"), name="w")
    graph.save(path)
    buffer = np.memmap(path) if form in ("path", "mapped") else bytearray(path.read_bytes())
    sources = {"path": path, "bytearray": buffer}
    with fx.Graph():
        loaded = read(sources.get(form) or memoryview(buffer).toreadonly())
    np.frombuffer(buffer, np.uint8).fill(255)
    np.testing.assert_array_equal(fx.Session(loaded).run("w"), weights)


def test_nor_do_loaded_variables(session, path):
    counts = fx.Variable(weights := np.arange(5000))
    session.save_variables(path)
    session.load_variables(path)
    np.memmap(path).fill(255)
    np.testing.assert_array_equal(session.run(counts.read()), weights)


def test_a_node_that_could_not_be_imported_is_kept(path):
    source = text_graph(
        const("x", 1), node("odd", "Strange", "x", k="i: 3"), node("y", "Neg", "odd:1")
    )
    fx.import_graph_def(source).save(path)
    with fx.Session(fx.load(path)) as session:
        assert session.run("y", {"odd:1": 2.0}) == -2
        with pytest.raises(fx.UnimplementedError, match=r"Strange \('odd'\)"):
            session.run("y")


def test_loading_is_apart_from_the_graph_being_built(graph, path):
    (saved := everything()).save(path)
    with fx.name_scope("scope"), fx.device("GPU"):
        assert described(fx.load(path)) == described(saved)
    assert not graph.nodes


def test_a_missing_op_is_named_and_a_script_finds_its_own(graph, path):
    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    def saved_double(x):
        return 2 * x

    fx.cond(True, lambda: scale([1.0])[0], lambda: 0.0)
    fx.identity(saved_double(4), name="y")
    graph.save(path)
    program = f"""
        try:
            fx.load({str(path)!r})
        except fx.NotFoundError as error:
            print(error)
        fx.op(inputs=["x: float32[n]"], outputs=["y: float32[n]"], name="SavedScale")(
            lambda x, *, factor=1.0, options=None: x
        )
        @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
        def saved_double(x):
            return 2 * x
        print(fx.Session(fx.load({str(path)!r})).run("y"))
    """
    refusal, y = run_python(program).splitlines()
    assert f"not registered: SavedScale, {__name__}.saved_double" in refusal
    assert y == "8"


def test_every_cut_and_every_changed_byte_is_noticed(graph, path):
    fx.negative(fx.constant(1.5))
    graph.save(path)
    content = path.read_bytes()
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            with pytest.raises(fx.OpError):
                fx.load(damaged)
    with pytest.raises(fx.DataLossError, match="damaged or cut short"):
        fx.import_graph_def(content[:-4])


def test_a_later_version_or_a_foreign_file_is_refused_with_the_cure(graph, path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(envelope, "VERSION", 3)
        graph.save(path)
    with pytest.raises(fx.UnimplementedError, match=r"format version 3, .* upgrade flowexec"):
        fx.load(path)
    with pytest.raises(fx.InvalidArgumentError, match=r"use fx\.import_graph_def"):
        fx.load(DOUBLING)


def closure(number):
    return fx.op(outputs=["y: int32[]"], name="SavedClosure")(lambda: number)


@pytest.mark.parametrize(
    ("add", "why"),
    [
        (lambda: fx.constant({"a": 1}, "object"), "node 'Const': .* only text and bytes"),
        (lambda: scale([1.0], options=print), "node 'SavedScale': .*print.* cannot be stored"),
        (lambda: (closure(1)(), closure(2)()), "two different ops named SavedClosure"),
        (
            lambda: [fx.constant(big) for big in [np.frombuffer(bytes(2**28), "u1")] * 8],
            "over 2 GB",
        ),
    ],
)
def test_what_cannot_be_stored_is_refused_before_anything_is_written(graph, path, add, why):
    path.write_bytes(b"old")
    add()
    with pytest.raises(fx.OpError, match=f"cannot save .*{why}"):
        graph.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])


def test_a_save_goes_through_a_link_and_keeps_permissions(graph, path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    (link := path.with_name("link.pb")).symlink_to(path)
    graph.save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, fx.load(path).nodes) == (
        True,
        0o640,
        (),
    )


def test_a_private_file_is_private_while_it_is_written(graph, path, monkeypatch):
    path.write_bytes(b"old")
    path.chmod(0o600)
    modes = []
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode & 0o777))
    graph.save(path)
    assert modes == [0o600]


def test_a_save_that_fails_halfway_leaves_the_old_file(path):
    path.write_bytes(b"old")
    program = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with fx.Graph() as g:
            fx.constant(np.zeros(1000))
        for target in [{str(path)!r}, {str(path.parent / "absent" / "g.pb")!r}]:
            try:
                g.save(target)
            except fx.OpError as error:
                print(str(error).rpartition(": ")[2])
    """
    assert run_python(program).splitlines() == ["File too large", "No such file or directory"]
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["graph.pb"])


def test_a_node_may_have_the_name_that_a_functions_parameter_would_get(path):
    source = text_graph(
        placeholder("p", BOOL),
        const("x", 3),
        node("switch", "Switch", "x", "p"),
        node("input_0", "Neg", "switch:1"),
        node("y", "Merge", "switch", "input_0"),
    )
    fx.import_graph_def(source).save(path)
    assert fx.Session(fx.load(path)).run("y", {"p": True}) == -3


def test_an_op_that_has_lost_an_attr_is_named_and_the_file_is_not_blamed(graph, path):
    fx.register_op("SavedShrinking", outputs=["y: int32"], attrs=["rate: float"])(rate=0.1)
    graph.save(path)
    fx.register_op("SavedShrinking", outputs=["y: int32"])
    with pytest.raises(fx.InvalidArgumentError, match=r"op SavedShrinking\): its attr 'rate'"):
        fx.load(path)
