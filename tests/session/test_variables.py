import asyncio
import itertools
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types import dtypes
from support.gates import in_thread

VERSION_1 = Path(__file__).with_name("variables_version_1.zip")


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def session(graph, request):
    with fx.Session(graph, optimize=request.param) as session:
        yield session


async def test_each_session_keeps_its_own_value(graph, session, start):
    v = fx.Variable([1.0, 2.0], name="v")
    assert repr(v) == "<Variable 'v' float32[2]>"
    read, add = v.read(), v.assign_add(10)
    assert (await start(session, add)).tolist() == [11, 12]
    assert (await start(session, read)).tolist() == [11, 12]
    assert (await start(session, v.assign([5, 6]))).tolist() == [5, 6]
    assert session.compile(read * 2)().tolist() == [10, 12]
    with fx.Session(graph) as other:
        assert other.run(read).tolist() == [1, 2]


def test_reads_and_additions_are_neither_folded_nor_merged(graph, session):
    v, twin = fx.Variable(0), fx.Variable(0)
    before = v.read()
    with graph.control_dependencies([before]):
        additions = [v.assign_add(1), v.assign_add(1)]
    with graph.control_dependencies(additions):
        function = session.compile([before + 0, v.read() + 0, twin.read()])
    assert [function(), function()] == [[0, 2, 0], [2, 4, 0]]


async def test_additions_from_many_threads_are_atomic(session):
    v = fx.Variable(np.zeros(5000, np.int64))  # NumPy lets other threads run during the addition.
    add = session.compile(v.assign_add(1))

    def work():
        totals = [add() for _ in range(200)]
        assert all(total.min() == total.max() for total in totals)
        return [int(total[0]) for total in totals]

    seen = await asyncio.gather(*(in_thread(work) for _ in range(4)))
    assert sorted(itertools.chain(*seen)) == list(range(1, 801))


def test_neither_feeds_nor_results_can_change_it_nor_it_them(session):
    initial, fed = np.zeros(2, np.float32), np.ones(2, np.float32)
    v, x = fx.Variable(initial), fx.placeholder("float32", [2])
    initial[:] = 9
    results = [session.run(v.read()), session.run(v.assign(x), {x: fed})]
    fed[:] = 9
    results += [session.run(fx.reshape(v.read(), [-1])), session.run(v.assign_add(1))]
    session.run(v.assign_add(1))
    assert [result.tolist() for result in results] == [[0, 0], [1, 1], [1, 1], [2, 2]]
    for result in results:
        with pytest.raises(ValueError, match="WRITEABLE"):
            result.setflags(write=True)


def counting_graph():
    total, n = fx.Variable(0, name="total"), fx.placeholder("int32", [], name="n")

    def body(i, last):
        calls = fx.Variable(0, name="calls")
        added = fx.cond(i % 2 == 0, lambda: total.assign_add(i), total.read)
        return i + 1, added + 1000 * calls.assign_add(1)

    fx.identity(fx.while_loop(lambda i, _: i < n, body, (0, 0))[1], name="last")


def test_it_works_inside_control_flow_and_through_a_saved_graph(graph, session, tmp_path):
    counting_graph()
    assert session.run("last", {"n": 5}) == 5006
    graph.save(tmp_path / "graph.pb")
    session.save_variables(tmp_path / "state")
    with fx.Session(fx.load(tmp_path / "graph.pb")) as loaded:
        assert loaded.run("last", {"n": 3}) == 3002
        loaded.load_variables(tmp_path / "state")
        assert loaded.run("last", {"n": 3}) == session.run("last", {"n": 3}) == 8008


def test_a_loose_shape_lets_it_grow(session):
    v = fx.Variable(np.zeros((0, 2), np.int32), shape=[None, 2])
    append = session.compile(v.assign(fx.concat([v.read(), [[1, 2]]], axis=0)))
    assert [append().shape, append().shape] == [(1, 2), (2, 2)]


@pytest.mark.parametrize("method", ["assign", "assign_add"])
@pytest.mark.parametrize("shape", [[3], [1, 2]])
def test_a_value_that_does_not_fit_changes_nothing(session, method, shape):
    v, x = fx.Variable([1.0, 2.0]), fx.placeholder("float32")
    with pytest.raises(fx.InvalidArgumentError, match=r"the variable's \[2\]"):
        getattr(v, method)(np.ones(shape))
    with pytest.raises(fx.InvalidArgumentError, match=r"the variable's \[2\]"):
        session.run(getattr(v, method)(x), {x: np.ones(shape)})
    assert session.run(v.read()).tolist() == [1, 2]


def test_an_amount_must_fit_the_present_size_of_a_loose_variable(session):
    v = fx.Variable([1], shape=[None])
    with pytest.raises(fx.InvalidArgumentError, match=r"\[2\] does not broadcast to .* \[1\]"):
        session.run(v.assign_add([1, 2]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fx.Variable("text"), "object is not one of"),
        (lambda: fx.Variable(fx.constant(1)), "plain value"),
        (lambda: fx.Variable([1], shape=["n"]), "has a name"),
        (lambda: fx.Variable([1], shape=[2]), "does not fit"),
        (lambda: fx.Variable(1).assign(0.5), "without loss"),
        (lambda: fx.Variable(1).assign(fx.constant(1.0)), "use fx.cast"),
        (lambda: fx.Variable(True).assign_add(True), "bool is not one of"),
        (lambda: fx.constant(1) + fx.Variable(1), r"call \.read\(\)"),
    ],
)
def test_misuse_is_refused_as_the_graph_is_built(graph, build, message):
    with pytest.raises(fx.InvalidArgumentError, match=message):
        build()


def test_every_dtype_and_any_name_survive_a_file(graph, session, tmp_path):
    values = {name: np.array([[0, 1]]).astype(dtypes.as_dtype(name)) for name in dtypes.NUMBERS}
    values |= {"../a b\0é": np.array(True), "file": np.array([np.nan, -0.0]), "none": np.ones(0)}
    variables = [fx.Variable(np.zeros_like(value), name=name) for name, value in values.items()]
    session.run([v.assign(values[v.name]) for v in variables])
    session.close()
    session.save_variables(tmp_path / "state")
    with fx.Session(graph) as other:
        other.load_variables(str(tmp_path / "state"))
        for v in variables:
            loaded, saved = other.run(v.read()), values[v.name]
            assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)
            assert loaded.tobytes() == saved.tobytes()
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def like_version_1(count=None, weights=None):
    return [
        fx.Variable(np.int64(0) if count is None else count, name="count"),
        fx.Variable(np.zeros((2, 2)) if weights is None else weights, "bfloat16", name="layer/w"),
    ]


def test_a_file_of_version_1_loads(session):
    count, weights = like_version_1()
    session.load_variables(VERSION_1)
    assert session.run(count.read()) == 2**40
    assert session.run(weights.read()).tolist() == [[0.5, 1], [-2, 3]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: like_version_1(weights=np.zeros(4)), r"'layer/w': shape \[2, 2\] does not fit"),
        (lambda: like_version_1(count=0), "'count': the file has int64, but it is int32"),
        (lambda: [*like_version_1(), fx.Variable(0, name="new")], "no value for 'new'"),
        (lambda: [fx.Variable(0, "int64", name="count")], "'layer/w', which is no variable"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(session, build, message):
    count = build()[0]
    with pytest.raises(fx.InvalidArgumentError, match=f"cannot load .*version_1.zip: .*{message}"):
        session.load_variables(VERSION_1)
    assert session.run(count.read()) == 0


def test_a_damaged_file_never_gives_other_values(graph, tmp_path):
    count, weights = like_version_1()
    read, content, path = [count.read(), weights.read()], VERSION_1.read_bytes(), tmp_path / "state"
    damaged = [content[:end] for end in range(0, len(content), 7)]
    damaged += [
        content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content))
    ]
    refusals = 0
    for variant in damaged:
        path.write_bytes(variant)
        with fx.Session(graph) as session:
            try:
                session.load_variables(path)
                expected = [2**40, [[0.5, 1], [-2, 3]]]
            except fx.DataLossError:
                refusals, expected = refusals + 1, [0, [[0, 0], [0, 0]]]
            assert [x.tolist() for x in session.run(read)] == expected
    assert refusals > len(damaged) / 2


def test_a_later_version_and_a_pickle_are_refused(session, tmp_path):
    def write(version):
        variables = [{"name": "v", "dtype": "object"}]
        manifest = {"format": "flowexec variables", "version": version, "variables": variables}
        with zipfile.ZipFile(tmp_path / "state", "w") as archive:
            archive.writestr("variables.json", json.dumps(manifest))
            with archive.open("0.npy", "w") as member:
                np.save(member, np.array({}), allow_pickle=True)
        return tmp_path / "state"

    with pytest.raises(fx.UnimplementedError, match=r"version 2.*upgrade"):
        session.load_variables(write(2))
    with pytest.raises(fx.DataLossError, match="allow_pickle"):
        session.load_variables(write(1))


def test_bad_paths_are_named(session, tmp_path):
    with pytest.raises(fx.NotFoundError, match=r"cannot load .*absent"):
        session.load_variables(tmp_path / "absent")
    with pytest.raises(fx.NotFoundError, match=r"cannot write .*absent"):
        session.save_variables(tmp_path / "absent" / "state")
    with pytest.raises(fx.InvalidArgumentError, match="at a path"):
        session.save_variables(None)
