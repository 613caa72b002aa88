import os
import pickle
import shutil
import sys
import threading
import types

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import flowexec as fx
from support.clusters import compiled, tell
from support.graph_defs import node, text_graph
from support.plugins import constant_op
from support.processes import run_python
from support.saved_models import embedder, write


def test_results_equal_those_of_one_process_in_the_structure_asked_for(graph, session):
    rng = np.random.default_rng(0)
    x = fx.placeholder("float32", ["batch", 8], name="x")
    y = fx.softmax(fx.relu(x @ rng.normal(size=(8, 4)) + 1), name="y")
    fetches = {"y": "y:0", "more": [fx.cast(y, "bfloat16"), fx.shape(x), y.node]}
    feeds = {"x": rng.normal(size=(8, 3)).astype(">f4").T}
    with fx.Session(graph) as local:
        expected = local.run(fetches, feeds)
    results = session.run(fetches, feeds)
    assert results["more"][2] is None
    for got, want in [(results["y"], expected["y"]), *zip(results["more"], expected["more"][:2])]:  # noqa: B905
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_long_chain_does_not_overflow_the_stack_even_when_traced(graph, client):
    y = x = fx.placeholder("int64", [])
    for _ in range(2000):
        y = y + 1
    with fx.Session(graph, cluster=client, optimize=False) as session:
        assert session.run(y, {x: 1}, trace=(trace := fx.Trace())) == 2001
    assert len(trace.spans) == 2000


def test_subgraphs_take_their_captures_and_closures_along(session):
    step = 3

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    async def advance(x):
        return x + step

    limit = fx.placeholder("int32", [])
    (end,) = fx.while_loop(
        lambda i: i < limit, lambda i: [fx.cond(i < 5, lambda: advance(i), lambda: i + limit)], [0]
    )
    assert session.run(end, {limit: 10}) == 16


def test_objects_cross_as_constants_attrs_feeds_and_results(session):
    class Tag:
        def __init__(self, text):
            self.text = text

    @fx.op(inputs=["a: object[]", "b: object[n]"], outputs=["c: object[]"])
    def join(a, b, *, how):
        assert not b.flags.writeable
        return Tag(how([a.text, *b]))

    a = fx.placeholder("object", [])
    joined = join(a, fx.constant(["y", "z"], "object"), how=lambda parts: "-".join(parts))
    result = session.run(joined, {a: np.array(Tag("x"), object)}).item()
    assert (type(result), result.text) == (Tag, "x-y-z")


def test_nodes_added_later_join_the_same_kernels_and_each_weight_is_sent_once(session, desk):
    port = desk.port
    counted = fx.register_op("ClusterCounted", inputs=["x: float"], outputs=["y: float"])

    @fx.register_kernel("ClusterCounted")
    class Counted(fx.OpKernel):
        def __init__(self, ctx):
            tell(port, f"made {os.getpid()}")

        def compute(self, ctx):
            ctx.set_output(0, ctx.input(0))

        def close(self):
            tell(port, f"closed {os.getpid()}")

    weights = np.ones(100_000, "float32")
    y = counted(fx.constant(weights))
    for extra in range(6):
        assert session.run(fx.sum(y) + extra) == len(weights) + extra
    made = desk.rest()
    assert 1 <= len(made) == len(set(made)) <= 2
    assert sum(map(len, session._link.packer.chunks)) < 1.2 * weights.nbytes
    session.close()
    assert sorted(desk.rest()) == sorted(text.replace("made", "closed") for text in made)


def test_sessions_keep_their_own_kernels_for_an_op_of_one_name(client):
    scaled = fx.register_op("ClusterScaled", inputs=["x: int64"], outputs=["y: int64"])

    def function(factor):
        @fx.register_kernel("ClusterScaled")
        class Scaled(fx.OpKernel):
            def compute(self, ctx):
                ctx.set_output(0, ctx.input(0) * factor)

        return compiled(client, scaled)

    (double, first), (triple, second) = function(2), function(3)
    with first, second:
        assert [(double(1), triple(1)) for _ in range(4)] == [(2, 3)] * 4


def test_the_sessions_keywords_reach_the_workers(graph, client):
    @fx.op(outputs=["y: float32[]"])
    def setting():
        raise AssertionError

    def fake():
        return fx.current_context().resources["value"]

    y = setting()
    options = {"resources": {"value": -1}, "overrides": {setting: fake}, "check_numerics": True}
    with fx.Session(graph, cluster=client, **options) as session:
        assert session.run(y) == -1
        with pytest.raises(fx.OpError, match=r"node 'root'.*NaN"):
            session.run(fx.sqrt(y, name="root"))


def test_a_plugin_travels_without_its_file(tmp_path, session):
    (folder := tmp_path / "gone").mkdir()
    (source := folder / "answer.c").write_text(constant_op("ClusterAnswer", 42))
    answer = fx.load_op_library(source).cluster_answer()
    shutil.rmtree(folder)
    assert session.run(answer + 1) == 43


def test_a_plugin_travels_with_or_without_its_shape_functions(tmp_path, session):
    untrue = (
        "TF_ShapeInferenceContextSetOutput(c, 0, TF_ShapeInferenceContextVectorFromSize(c, 3), s);"
    )
    text = constant_op("ClusterUntrue", 42).replace(
        '"ClusterUntrue", NULL', '"ClusterUntrue", infer'
    )
    function = f"static void infer(TF_ShapeInferenceContext* c, TF_Status* s) {{ {untrue} }}\n"
    (source := tmp_path / "untrue.c").write_text(
        text.replace("static void", function + "static void", 1)
    )
    with pytest.raises(fx.InternalError, match="infer_shapes=False"):
        session.run(fx.load_op_library(source).cluster_untrue())
    assert session.run(fx.load_op_library(source, infer_shapes=False).cluster_untrue()) == 42


def test_an_onnx_model_travels_and_one_that_has_changed_is_refused(tmp_path, graph, client):
    def write(scale):
        header = '<ir_version: 9, opset_import: ["": 18]>'
        model = parser.parse_model(header + "m (float[n] x) => (float[n] y) { y = Mul(x, w) }")
        model.graph.initializer.append(numpy_helper.from_array(np.float32([scale]), "w"))
        onnx.save(model, tmp_path / "model.onnx")

    write(7)
    y = fx.onnx_op(tmp_path / "model.onnx")(np.float32([1, 2]))
    with fx.Session(graph, cluster=client) as session:
        f = session.compile(y)
        assert f().tolist() == [7, 14]
        assert not f._executable._remote_plan.at_most_once, (
            "a model has no effects, so may run again"
        )
    write(8)
    with (
        fx.Session(graph, cluster=client) as session,
        pytest.raises(fx.InvalidArgumentError, match=r"model\.onnx.*has changed"),
    ):
        session.run(y)


def test_an_onnx_model_travels_with_the_external_data_of_its_subgraphs(tmp_path, graph, client):
    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        m (bool c) => (float[2] y) { y = If(c) <
            then_branch = yes () => (float[2] a) { a = Neg(w) },
            else_branch = no () => (float[2] b) { b = Abs(w) }>
    }""")
    for branch in model.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(np.float32([3, 4]), "w"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    y = fx.onnx_op(path)(True)
    with fx.Session(graph, cluster=client) as session:
        assert session.run(y).tolist() == [-3, -4]
        (tmp_path / "w.bin").write_bytes(bytes(16))
        assert session.run(y).tolist() == [-3, -4]


def test_an_imported_node_that_cannot_run_can_be_fed_past(session):
    fx.import_graph_def(text_graph(node("odd", "Strange", k="i: 3"), node("y", "Neg", "odd")))
    assert session.run("y", {"odd": 2.0}) == -2
    with pytest.raises(fx.UnimplementedError, match=r"Strange \('odd'\)"):
        session.run("y")


def test_what_cannot_be_pickled_is_named_and_fails_only_its_own_runs(session):
    lock = threading.Lock()

    @fx.op(inputs=["x: int32[]"], outputs=["y: int32[]"])
    def locked(x):
        with lock:
            return x

    x = fx.constant(1) + 1
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'bad'.*cannot be sent.*lock"):
        session.run(locked(x, name="bad") + 1)
    assert session.run(x) == 2


def test_a_module_that_workers_lack_is_named_and_fails_only_its_own_runs(session, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))

    @fx.op(outputs=["y: object[]"])
    def needs_it():
        return module.__name__

    with pytest.raises(fx.FailedPreconditionError, match="No module named 'only_here'"):
        session.run(needs_it())
    assert [session.run(fx.constant(n) + 1) for n in range(3)] == [1, 2, 3]


def test_feeds_and_results_that_cannot_be_pickled_are_refused(session):
    @fx.op(outputs=["y: object[]"])
    def make_lock():
        return threading.Lock()

    x = fx.placeholder("object", [])
    with pytest.raises(fx.InvalidArgumentError, match=r"feeds cannot be sent.*lock") as caught:
        session.run(x, {x: np.array(threading.Lock(), object)})
    assert caught.value.phase == "feed"
    with pytest.raises(fx.InvalidArgumentError, match=r"could not send the results.*lock"):
        session.run(make_lock())


def test_variables_can_be_read_but_not_changed(session, tmp_path):
    count = fx.Variable(5)
    assert session.run(count.read()) == 5
    (nested,) = fx.while_loop(lambda i: i < 9, lambda i: [count.assign_add(1)], [0])
    for change in [count.assign(1), nested]:
        with pytest.raises(fx.UnimplementedError, match="variable cannot change on a cluster"):
            session.run(change)
    session.save_variables(tmp_path / "saved")
    with pytest.raises(fx.UnimplementedError, match="variable cannot change on a cluster"):
        session.load_variables(tmp_path / "saved")


def test_bad_keywords_are_refused_where_they_are_written(graph, client):
    for options, why in [
        ({"cluster": "tcp://127.0.0.1:1"}, "is a distributed.Client"),
        ({"rerun": True}, "nothing without a cluster"),
        ({"cluster": client, "rerun": "no"}, "True or False"),
        ({"cluster": client, "resources": {"lock": threading.Lock()}}, "resources cannot be sent"),
    ]:
        with pytest.raises(fx.InvalidArgumentError, match=why):
            fx.Session(graph, **options)


def test_a_script_sends_its_own_ops_and_errors_and_leaves_nothing_when_it_crashes(client, desk):
    program = f"""
        import os, socket
        from distributed import Client

        class Oops(Exception):
            pass

        failing = fx.register_op("Failing", outputs=["y: int32"])

        @fx.register_kernel("Failing")
        class Failing(fx.OpKernel):
            def compute(self, ctx):
                raise Oops("mine")

            def close(self):
                with socket.create_connection(("127.0.0.1", {desk.port})) as desk:
                    desk.sendall(b"0 closed")

        with fx.Graph() as graph:
            session = fx.Session(graph, cluster=Client({client.scheduler.address!r}))
            try:
                session.run(failing())
            except fx.UnknownError as error:
                print(type(error.__cause__) is Oops, flush=True)
        os._exit(0)
    """
    assert run_python(program) == "True"
    assert desk.next().says == "closed"


def test_a_session_without_a_cluster_does_not_import_dask():
    program = """
        import sys
        with fx.Graph() as graph:
            fx.Session(graph).run(fx.constant(1) + 1)
        print([name for name in ("dask", "distributed", "cloudpickle") if name in sys.modules])
        sys.modules["dask"] = None
        try:
            fx.Session(graph, cluster=object())
        except fx.FailedPreconditionError as error:
            print("flowexec[cluster]" in str(error))
    """
    assert run_python(program).split() == ["[]", "True"]


def test_a_kernel_can_be_registered_after_a_run_has_missed_it(session):
    y = fx.register_op("ClusterLate", outputs=["y: int32"])()
    with pytest.raises(fx.NotFoundError, match="no kernel"):
        session.run(y)

    @fx.register_kernel("ClusterLate")
    class Late(fx.OpKernel):
        def compute(self, ctx):
            ctx.set_output(0, np.int32(5))

    assert session.run(y) == 5


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "uint64", "complex64"])
def test_constants_keep_their_dtype_and_their_order(session, dtype):
    expected = np.arange(6).reshape(2, 3).T.astype(fx.placeholder(dtype, []).dtype)
    np.testing.assert_array_equal(session.run(fx.constant(expected)), expected, strict=True)


def test_what_must_stay_on_a_gpu_is_refused(graph, client):
    twin = fx.register_op("OnEitherDevice", inputs=["x: float32[]"], outputs=["y: float32[]"])
    for device in ("CPU", "GPU"):

        @fx.register_kernel("OnEitherDevice", device=device)
        class Twin(fx.OpKernel):
            def compute(self, ctx):
                ctx.set_output(0, ctx.input(0))

    x = fx.placeholder("float32", [])
    with fx.Session(graph, cluster=client, device="GPU", soft_placement=True) as session:
        assert session.run(x + 1, {x: 1}) == 2
        with pytest.raises(fx.UnimplementedError, match="GPU kernel of your own"):
            session.run(twin(x), {x: 1})
        with pytest.raises(fx.InvalidArgumentError, match="leave to_host True"):
            session.run(x + 1, {x: 1}, to_host=False)


def test_errors_still_pickle_though_dask_has_changed_how_all_exceptions_do(session):
    error = fx.UnknownError("why")
    error.__cause__ = ValueError(threading.Lock())
    assert str(pickle.loads(pickle.dumps(error))) == "why"


def test_a_worker_with_another_release_is_refused(client, graph, monkeypatch):
    monkeypatch.setattr("flowexec.cluster.packing._release", lambda: "flowexec 0.0 on Python 3.0")
    refusal = pytest.raises(fx.FailedPreconditionError, match=r"the caller has flowexec 0\.0 on")
    with fx.Session(graph, cluster=client) as session, refusal:
        session.run(fx.constant(1))


def test_a_worker_indexes_the_table_of_a_loaded_model_once(client, tmp_path):
    def count_indexes():
        from flowexec.kernels.text import tables

        return len(tables._INDEXES)

    model = fx.load_model(write(tmp_path, embedder()))
    with model.with_options(cluster=client) as remote:
        assert [remote([x])["ids"].item() for x in ("tea", "café", "?")] == [1, 2, 0]
        assert max(client.run(count_indexes).values()) == 1
