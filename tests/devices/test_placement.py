"""Where nodes run, and what is copied."""

import re
import sys

import numpy as np
import pytest

import flowexec as fx
from flowexec.devices import find_gpu

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)
WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


@fx.op(inputs=["x: float32[...]"], outputs=["y: float32[...]"])
def on_the_host(x):
    assert type(x) is np.ndarray
    assert not x.flags.writeable
    return x + 1


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n", 3], name="x")


def copies(function):
    return re.findall(r"'(\S+):0' is copied from (\S+) to (\S+)", function.explain())


def test_a_value_is_copied_once_however_many_read_it(on_gpu, x):
    y = fx.matmul(x, WEIGHTS, name="y")
    z = fx.add(on_the_host(y, name="a") * on_the_host(y, name="b"), fx.sum(x), name="z")
    f = on_gpu.compile([y, z], [x])
    assert sorted(copies(f)) == [
        ("a", "CPU", "GPU"),
        ("b", "CPU", "GPU"),
        ("x", "CPU", "GPU"),
        ("y", "GPU", "CPU"),
        ("z", "GPU", "CPU"),
    ]
    np.testing.assert_array_equal(f(DATA)[1], (DATA @ WEIGHTS + 1) ** 2 + 15)


def test_only_the_nodes_that_were_placed_leave_the_cpu(cupy, session, x):
    with fx.device("GPU"):
        y = fx.matmul(fx.negative(x), WEIGHTS, name="y")
    f = session.compile(fx.relu(y + 50) * 2, [x])
    assert copies(f) == [("x", "CPU", "GPU"), ("y", "GPU", "CPU")]
    np.testing.assert_array_equal(f(DATA), np.maximum(50 - DATA @ WEIGHTS, 0) * 2)


def test_a_node_placed_on_the_cpu_stays_there_and_a_file_remembers(cupy, graph, x, tmp_path):
    with fx.device("CPU"):
        y = fx.square(x, name="y")
    fx.negative(y, name="z")
    graph.save(tmp_path / "graph.pb")
    for each in (graph, fx.load(tmp_path / "graph.pb")):
        with fx.Session(each, device="GPU") as session:
            assert copies(session.compile("z:0", ["x"])) == [
                ("y", "CPU", "GPU"),
                ("z", "GPU", "CPU"),
            ]


def test_a_value_goes_from_one_gpu_to_another_by_way_of_the_host(machine, session, x):
    with fx.device("GPU"):
        y = fx.square(x, name="y")
    with fx.device("GPU:1"):
        z = fx.add(y, x, name="z")
    f = session.compile([y, z], [x])
    assert copies(f) == [
        ("x", "CPU", "GPU"),
        ("x", "CPU", "GPU:1"),
        ("y", "GPU", "CPU"),
        ("y/to_CPU", "CPU", "GPU:1"),
        ("z", "GPU:1", "CPU"),
    ]
    np.testing.assert_array_equal(f(DATA)[1], DATA**2 + DATA)


def test_a_constant_is_uploaded_once_for_all_plans(machine, on_gpu, x):
    y = x @ fx.constant(WEIGHTS)
    for fetch in (y, y, y + 1, y * 2):
        on_gpu.run(fetch, {x: DATA})
    assert sorted(machine.uploads) == [DATA.shape] * 4 + [WEIGHTS.shape]


def test_constants_are_folded_on_the_host(machine, on_gpu, x):
    result = on_gpu.run(x @ (fx.constant(WEIGHTS) * 2), {x: DATA})
    np.testing.assert_array_equal(result, DATA @ WEIGHTS * 2)
    assert not machine.launches


@pytest.mark.parametrize("optimize", [True, False])
def test_arithmetic_on_shapes_never_waits_for_the_device(machine, graph, x, optimize):
    axis, y = fx.placeholder("int32", []), fx.exp(x)
    rows = fx.shape(y)[0]
    flat = fx.expand_dims(fx.reshape(y, [rows * 3, fx.rank(y) - 1]), axis + 1)
    with fx.Session(graph, device="GPU", optimize=optimize) as session:
        assert session.run([rows * 2, fx.shape(flat)[1]], {x: DATA, axis: -1}) == [4, 6]
    assert machine.uploads == [DATA.shape]
    assert not machine.waiting_threads


def test_a_shape_that_depends_on_data_is_brought_to_the_host(on_gpu, x):
    dims = fx.cast(fx.max(x @ WEIGHTS)[None], "int32", name="dims")
    f = on_gpu.compile(fx.full(dims, 1.0), [x])
    assert ("dims", "GPU", "CPU") in copies(f)
    np.testing.assert_array_equal(f(DATA), np.ones(int((DATA @ WEIGHTS).max())))


def test_a_trace_shows_each_copy(on_gpu, x):
    trace = fx.Trace()
    on_gpu.run(fx.tanh(x @ fx.constant(WEIGHTS, name="w"), name="y"), {x: DATA}, trace=trace)
    assert [(*span.nodes, *span.ops) for span in trace.steps[0].spans] == [
        ("x/to_GPU", "CopyToDevice"),
        ("MatMul", "y", "MatMul", "Tanh"),
        ("y/to_CPU", "CopyToHost"),
    ]


@pytest.mark.parametrize(
    ("build", "kernel"),
    [
        (lambda x: on_the_host(x), r"CPU \(from"),
        (lambda x: fx.unique(x[0])[0], r"CPU \(built in\)"),
        (lambda x: fx.cast(x, "complex64"), r"GPU, SrcT in"),
        (lambda x: x % 2, r"GPU, T in"),
    ],
)
def test_a_node_with_no_kernel_where_it_is_placed(cupy, graph, session, x, build, kernel):
    expected = session.run(build(x), {x: DATA})
    with fx.device("GPU"):
        y = build(x)
    with pytest.raises(fx.NotFoundError, match=rf"no kernel for GPU(?s:.*){kernel}") as caught:
        session.run(y, {x: DATA})
    assert caught.value.phase == "construction"
    with fx.Session(graph, soft_placement=True) as soft:
        np.testing.assert_array_equal(soft.run(y, {x: DATA}), expected)


@pytest.mark.parametrize(
    ("device", "count", "error", "words"),
    [
        ("GPU", None, fx.FailedPreconditionError, r"pip install 'flowexec\[gpu\]'"),
        ("GPU", 0, fx.NotFoundError, "no device GPU: CUDA says cudaErrorNoDevice"),
        ("GPU:2", 2, fx.NotFoundError, "no device GPU:2: CUDA finds 2"),
        ("GUP", 2, fx.NotFoundError, "no device GUP"),
    ],
)
def test_a_missing_device(machine, monkeypatch, graph, x, device, count, error, words):
    machine.count = count
    if count is None:
        monkeypatch.setitem(sys.modules, "cupy", None)
    y = fx.negative(x, name="y")
    with fx.device("CPU"):
        here = -x
    with fx.Session(graph, device=device) as session:
        with pytest.raises(error, match=f"node 'y'.*{words}"):
            session.run(y, {x: DATA})
        np.testing.assert_array_equal(session.run(here, {x: DATA}), -DATA)
    with fx.Session(graph, device=device, soft_placement=True) as session:
        np.testing.assert_array_equal(session.run(y, {x: DATA}), -DATA)


def test_a_graph_on_the_cpu_never_looks_for_a_gpu(machine, session, x):
    session.run(x + 1, {x: DATA})
    assert find_gpu.cache_info().misses == 0


def test_running_out_of_memory_fails_one_step(on_gpu):
    count = fx.placeholder("int64", [])
    total = fx.sum(fx.full([count, 2**20], 1.0, name="huge"))
    with pytest.raises(fx.ResourceExhaustedError, match="node 'huge'"):
        on_gpu.run(total, {count: 2**36})
    assert on_gpu.run(total, {count: 1}) == 2**20


def test_a_kernel_that_did_not_fit_is_loaded_again(machine, on_gpu, x):
    y = fx.negative(x, name="y")
    machine.can_load_kernels = False
    with pytest.raises(fx.ResourceExhaustedError, match=r"node 'y'.*CUDA_ERROR_OUT_OF_MEMORY"):
        on_gpu.run(y, {x: DATA})
    machine.can_load_kernels = True
    np.testing.assert_array_equal(on_gpu.run(y, {x: DATA}), -DATA)


def test_a_constant_that_did_not_fit_is_tried_again(machine, on_gpu, x):
    y = x[:1] @ fx.constant(WEIGHTS, name="w")
    machine.largest_allocation = DATA.nbytes
    with pytest.raises(fx.ResourceExhaustedError, match=r"node 'MatMul'.*Out of memory.*48"):
        on_gpu.run(y, {x: DATA})
    machine.largest_allocation = np.inf
    np.testing.assert_array_equal(on_gpu.run(y, {x: DATA}), DATA[:1] @ WEIGHTS)


@pytest.mark.parametrize("inside", [lambda v: v + 1, on_the_host])
def test_control_flow_runs_its_subgraphs_on_the_device(on_gpu, x, inside):
    square = fx.constant(np.eye(3, dtype=np.float32) * 2)
    _, looped = fx.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, inside(v @ square)), (0, x))
    chosen = fx.cond(fx.sum(x) > 0, lambda: looped, lambda: -x)
    f = on_gpu.compile(fx.map_fn(lambda row: fx.sum(inside(row)), chosen), [x])
    np.testing.assert_array_equal(f(DATA), (DATA * 8 + 8).sum(1))
    assert "a kernel: MatMul" in f.explain()


@pytest.mark.parametrize("turns", [0, 1, 5])
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_loop_copies_nothing_in_its_turns(machine, graph, on_gpu, x, turns, is_scheduled):
    square, count = fx.placeholder("float32", [3, 3]), fx.placeholder("int32", [])

    def body(i, v):
        with fx.device("CPU"):
            i = fx.cast(on_the_host(fx.cast(i, "float32")) - 1, "int32") if is_scheduled else i
        i = fx.ensure_shape(i, [])
        return i + 1, fx.cond(i < 2, lambda: v @ square, lambda: v)

    _, y = fx.while_loop(lambda i, v: i < count, body, (0, x))
    got = on_gpu.run(y, {x: DATA, square: np.eye(3) * 2, count: turns})
    np.testing.assert_array_equal(got, DATA * 2 ** min(turns, 2))
    assert (sorted(machine.uploads), machine.downloads) == ([(2, 3), (3, 3)], [(2, 3)])


def test_results_of_control_flow_left_on_the_device_share_nothing(cupy, on_gpu, x):
    def branch():
        return -x, -x, fx.constant(DATA)

    fetches = fx.cond(fx.size(x) > 0, branch, lambda: (x, x, x + 1))
    for _ in range(2):
        for result, want in zip(
            on_gpu.run(fetches, {x: DATA}, to_host=False), [-DATA, -DATA, DATA], strict=True
        ):
            np.testing.assert_array_equal(cupy.asnumpy(result), want)
            result[...] = 7


def test_check_numerics_finds_the_node(cupy, graph, x):
    y = fx.log(x - 1, name="log") + 1
    with (
        fx.Session(graph, device="GPU", check_numerics=True) as session,
        pytest.raises(fx.InvalidArgumentError, match=r"node 'log'.*made a NaN.*\[0, 0\]"),
    ):
        session.run(y, {x: DATA})
