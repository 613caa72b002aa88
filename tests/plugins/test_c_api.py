import gc

import numpy as np
import pytest

import flowexec as fx
from support.plugins import plugin_output


def lines(report):
    return dict(line.split(": ", 1) for line in report.tobytes().decode().splitlines())


def ints(shape=("n",)):
    return fx.placeholder("int32", shape)


def test_attrs_of_every_kind_reach_a_constructor(reports, session):
    assert lines(session.run(reports.c_attrs(name="né"))) == {
        "name": "né",
        "int64": "0 7",
        "int32": "0 7",
        "float": "0 0.5",
        "bool": "0 1",
        "type": "0 19",
        "string": "0 ab.....",
        "int32s": "0 1 -2 0",
        "int64s": "0 3",
        "floats": "0 1.5 -2",
        "bools": "0 0 1",
        "types": "0 10 23",
        "strings": "0 abc de",
        "strings without room": "3",
        "size of i": "0 -1 -1",
        "size of s": "0 -1 2",
        "size of ints": "0 3 -1",
        "size of ss": "0 2 5",
        "size of none": "0 0 -1",
        "size of missing": "5",
        "missing": "5",
        "float as int": "3",
        "list as int": "3",
        "int as list": "3",
        "empty as floats": "0",
        "has": "1 0",
    }


def test_an_attr_is_never_silently_narrowed(reports, session):
    said = lines(session.run(reports.c_attrs(i=2**40, ints=[1, 2**35], s="héllo")))
    assert (said["int64"], said["int32"][0], said["int32s"][0]) == (f"0 {2**40}", "3", "3")
    assert (said["string"], said["size of s"]) == ("0 hél...", "0 -1 6")
    with pytest.raises(fx.InvalidArgumentError, match=r"'i': \d+ does not fit int64"):
        session.run(reports.c_attrs(i=2**70))


def test_a_context_describes_its_call_and_refuses_bad_slots(reports, session):
    x = fx.constant(np.zeros((2, 3), np.float32))
    report = reports.c_call([x, x], [fx.constant(1), fx.constant(True)], name="call")
    assert report.shape.rank is None
    assert lines(session.run(report)) == {
        "name": "call",
        "counts": "4 1",
        "dtypes": "1 10 4",
        "range of xs": "0 0 2",
        "range of rest": "0 2 4",
        "range of missing": "3 -1 -1",
        "input -1": "11",
        "input past the end": "11",
        "status after a success": "0 ''",
        "x": "1 2 3 6 24",
        "output past the end": "11",
        "temp": "0 48 1",
        "reshaped": "1 6",
        "shrunk": "48",
        "roomy": "3",
        "bad bitcast": "3",
        "bitcast": "0 3 1",
        "sizes": "2 16 0",
    }


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([2, 3], "[3, 2] [6]"),
        (["batch", 4, "2*n"], "[2*n, batch, 4] [?]"),
        ([None, 5], "[5, ?] [10]"),
        (None, "[...] [?]"),
    ],
)
def test_named_dimensions_survive_a_shape_function(reports, graph, shape, expected):
    y, z = reports.c_rotate(fx.placeholder("float32", shape))
    assert f"{y.shape} {z.shape}" == expected


@pytest.mark.parametrize(("shape", "why"), [([1], "at least rank 2"), ([1, 2, 3, 4], "at most")])
def test_a_shape_function_refuses_at_build(reports, graph, shape, why):
    with pytest.raises(fx.InvalidArgumentError, match=f"node 'r' .*{why}") as caught:
        reports.c_rotate(fx.placeholder("float32", shape), name="r")
    assert caught.value.phase == "build"


def test_the_highest_priority_on_the_cpu_wins(reports, session):
    chosen = [reports.c_chosen(np.zeros(1, dtype)) for dtype in ("float32", "float64", "int8")]
    assert session.run(chosen) == [2, 1, 1]


def test_a_kernel_for_another_device_is_never_chosen(reports, session):
    with fx.device("GPU"):
        on_gpu = reports.c_chosen(1.0)
    with pytest.raises(fx.NotFoundError, match="no kernel for GPU"):
        session.run(on_gpu)


def test_strings_are_refused_rather_than_passed_as_pointers(acts, session):
    with pytest.raises(fx.NotFoundError, match="no kernel for CPU, T=object"):
        session.run(acts.c_where(fx.constant("text")))
    with pytest.raises(fx.UnimplementedError, match="strings or objects"):
        session.run(acts.c_text("text"))


@pytest.mark.parametrize("op", ["CAct", "CActLater"])
@pytest.mark.parametrize(
    ("act", "error", "why"),
    [
        ("nothing", fx.InternalError, r"output 0 \('y'\) .*unset"),
        ("wrong dtype", fx.InternalError, "must be int32, but is int8"),
        ("wrong shape", fx.InternalError, r"output 0 \('y'\) .*\[4\] does not fit \[3\]"),
        ("no such output", fx.OutOfRangeError, "no output 1: the node has 1"),
        ("too large", fx.ResourceExhaustedError, "no memory"),
        ("negative size", fx.InvalidArgumentError, "cannot have -1 elements"),
        ("string tensor", fx.UnimplementedError, "cannot hold string"),
        ("no such axis", fx.OutOfRangeError, r"TF_Dim: shape \[3\] has no axis 5"),
        ("no such dtype", fx.OutOfRangeError, "TF_ExpectedOutputDataType: there is no output 3"),
        ("null tensor", fx.InternalError, "TF_NumDims was given a NULL tensor"),
        ("outgrow", fx.InvalidArgumentError, r"\[4\] does not fit in 12 bytes"),
        ("increment short", fx.InvalidArgumentError, "NULL tensor"),
        ("fail twice", fx.DataLossError, "first %s \ufffd"),
        ("register late", fx.FailedPreconditionError, "register in a static initialiser"),
    ],
)
def test_a_broken_kernel_fails_its_step_alone(acts, session, op, act, error, why):
    x = ints()
    with pytest.raises(error, match=why) as caught:
        session.run(getattr(acts, op)(x, act=act, name="broken"), {x: [1, 2, 3]})
    assert (caught.value.node_name, caught.value.phase) == ("broken", "compute")
    assert session.run(acts.c_act(x, act="increment"), {x: [1]}) == [2]


@pytest.mark.parametrize("op", ["CAct", "CActLater"])
def test_a_kernel_speaks_first_and_then_its_shape_function(acts, session, op):
    x, matrix = ints(None), [[1, 2]]
    with pytest.raises(fx.DataLossError):
        session.run(getattr(acts, op)(x, act="fail twice"), {x: matrix})
    with pytest.raises(fx.InvalidArgumentError, match=r"must be rank 1, but \[1, 2\] is rank 2"):
        session.run(getattr(acts, op)(x), {x: matrix})


def test_what_plugin_kernels_have_made_is_not_copied(acts, session):
    x, feed = ints(), plugin_output(acts, np.arange(5, dtype=np.int32))
    made = acts.c_act(x, act="increment")
    fetches = [acts.c_act(x), made, acts.c_where(x)[0], acts.c_where(made)[0]]
    session.run(fetches, {x: feed})  # This shows that the kernels keep no input.
    passed, result, feed_address, result_address = session.run(fetches, {x: feed})
    assert np.shares_memory(passed, feed)
    assert (feed_address, result_address) == (feed.ctypes.data, result.ctypes.data)
    assert not passed.flags.writeable
    with pytest.raises(ValueError, match="WRITEABLE"):
        result.setflags(write=True)


@pytest.mark.parametrize(
    "feed",
    [
        np.int32([1, 0, 2, 0, 3, 0])[::2],
        np.int32([3, 2, 1])[::-1],
        np.array([1, 2, 3], ">i4"),
        np.frombuffer(b"\0" + np.int32([1, 2, 3]).tobytes(), np.int32, offset=1),
        [1, 2, 3],
    ],
    ids=["strided", "reversed", "big-endian", "unaligned", "list"],
)
def test_a_kernel_sees_any_layout_as_dense(acts, session, feed):
    x = ints()
    assert session.run(acts.c_act(x, act="increment"), {x: feed}).tolist() == [2, 3, 4]


def test_an_input_that_others_can_see_is_not_forwarded(acts, session):
    x, feed = ints(), np.int32([5, 6])
    assert session.run(acts.c_act(x, act="zero in place"), {x: feed}).tolist() == [0, 0]
    assert feed.tolist() == [5, 6]


@pytest.mark.parametrize("act", ["increment", "increment unaligned"])
def test_a_deallocator_runs_once_and_the_result_outlives_it(acts, session, act):
    x, buffers = ints(), acts.c_observe()[1]
    gc.collect()
    before = session.run(buffers)
    tail = session.run(acts.c_act(acts.c_act(x, act=act)), {x: [1, 2]})[1:]
    assert (session.run(buffers), tail.tolist(), tail.flags.aligned) == (before, [3], True)


def test_a_kept_input_lives_until_the_kernel_lets_go(acts, graph):
    x, feed = ints(), np.int32([1, 2])
    with fx.Session(graph) as session:
        lagging = session.compile(acts.c_act(x, act="lag"), [x])
        lagging([7, 8])
        assert lagging(feed).tolist() == [7, 8]
        del feed
        gc.collect()
        last = lagging([0, 0])
    assert last.tolist() == [1, 2]


def test_a_kernel_is_made_once_per_session_and_deleted_on_close(acts, graph):
    y, (kernels, _, inits, _) = acts.c_act([1]), acts.c_observe()
    with fx.Session(graph) as observer:
        gc.collect()
        before = observer.run(kernels)
        with fx.Session(graph) as session:
            session.run(y), session.run([y])
            assert observer.run(kernels) == before + 1
        assert observer.run([kernels, inits]) == [before, 1]


def test_a_failed_construction_is_deleted_at_once(acts, session):
    kernels = acts.c_observe()[0]
    gc.collect()
    before = session.run(kernels)
    with pytest.raises(fx.UnavailableError, match="no licence") as caught:
        session.run(acts.c_act([1], act="refuse to be made"))
    assert caught.value.phase == "construction"
    assert session.run(kernels) == before


def test_plugin_and_python_kernels_share_the_step_id(acts, session):
    @fx.op(outputs=["id: int64[]"])
    def python_id():
        return fx.current_context().step_id

    fetches = [acts.c_observe()[3], python_id()]
    first, second = session.run(fetches), session.run(fetches)
    assert first[0] == first[1] != second[0] == second[1]
