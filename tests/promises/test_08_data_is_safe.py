"""No silent change of data."""

import numpy as np
import pytest

import flowexec as fx

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)
UNALIGNED = np.frombuffer(b"\0" + DATA.tobytes(), np.float32, offset=1).reshape(2, 3)


def scribble(array):
    if array.flags.writeable:
        array[...] = -1


@pytest.mark.parametrize(
    "feed",
    [
        DATA.tolist(),
        np.asfortranarray(DATA),
        DATA.astype(">f4"),
        DATA.astype(np.float64),
        DATA.astype(np.int8),
        np.repeat(DATA, 2, axis=1)[:, ::2],
        np.flip(np.flip(DATA).copy()),
        UNALIGNED,
        memoryview(DATA),
    ],
)
def test_any_form_of_a_feed_gives_the_same_bits(session, feed):
    x = fx.placeholder("float32", ["n", 3])
    fetches = [fx.tanh(x * 0.3) + 1, fx.sum(fx.exp(x), 0), fx.bitcast(x, "uint8")]
    function = session.compile(fetches, [x])
    for run in (function, lambda value: session.run(fetches, {x: value})):
        assert [a.tobytes() for a in run(feed)] == [a.tobytes() for a in run(DATA)]


def test_bytes_feed_uint8(session):
    x = fx.placeholder("uint8", [None])
    assert session.run(x + 1, {x: b"ab"}).tolist() == [98, 99]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int32", 1.0), ("int8", [1, 200]), ("uint8", -1), ("int64", 2**70), ("float32", 1e300)],
)
def test_a_lossy_feed_is_refused(session, dtype, value):
    x = fx.placeholder(dtype, name="x")
    with pytest.raises(fx.InvalidArgumentError, match="cannot feed 'x:0'") as caught:
        session.run(x, {x: value})
    assert (caught.value.phase, caught.value.node_name) == ("feed", "x")


@pytest.mark.parametrize("source", ["feed", "constant", "computed", "kernel"])
async def test_kernels_cannot_write_their_inputs(session, start, source):
    @fx.op(inputs=["x: float32"])
    def vandal(x):
        x += 1

    x, feed = fx.placeholder("float32"), DATA.copy()
    fresh = fx.op(outputs=["y: float32"])(lambda: DATA.copy())
    target = {"feed": x, "constant": fx.constant(DATA), "computed": x * 2, "kernel": fresh()}[
        source
    ]
    with pytest.raises(fx.UnknownError, match="read-only"):
        await start(session, vandal(target), {x: feed})
    assert feed.flags.writeable
    np.testing.assert_array_equal(feed, DATA)


def test_constants_are_copied_in(session):
    weights = DATA.copy()
    y = fx.constant(weights) + weights
    weights[...] = 0
    np.testing.assert_array_equal(session.run(y), 2 * DATA)


@pytest.mark.parametrize("optimize", [True, False])
def test_writing_to_results_never_changes_a_later_step(graph, optimize):
    table, first_seen = DATA.copy(), []

    @fx.op(outputs=["y: float32[2, 3]"])
    def cached():
        return table

    @fx.op(inputs=["x: float32"], outputs=["y: float32"])
    def remembers(x):
        first_seen.append(x)
        return first_seen[0].copy()

    x, constant = fx.placeholder("float32"), fx.constant(DATA)
    with graph.control_dependencies([cached()]):
        delayed = fx.constant(DATA)
    shown = x + 0
    tensors = [constant, constant * 1, delayed, cached(), shown, remembers(shown)]
    fetches = tensors + [fx.reshape(fx.identity(tensor), [2, 3]) for tensor in tensors]
    session = fx.Session(graph, optimize=optimize)
    for _ in range(2):
        results = session.run(fetches, {x: DATA})
        for result in results:
            np.testing.assert_array_equal(result, DATA)
        for result in results:
            scribble(result)


def test_a_constant_result_cannot_be_made_writable(session):
    with pytest.raises(ValueError, match="WRITEABLE"):
        session.run(fx.constant(DATA)).setflags(write=True)


def test_merged_results_do_not_alias_and_ordinary_ones_are_writable(session):
    x = fx.placeholder("float32")
    first, second = session.run([x + 1, fx.reshape(x + 1, [-1])], {x: DATA})
    first[...] = 0
    assert second.flags.writeable
    np.testing.assert_array_equal(second, DATA.ravel() + 1)


def test_views_copy_nothing(session):
    x = fx.placeholder("float32", [2, 3])
    y = fx.bitcast(fx.reshape(fx.squeeze(fx.expand_dims(fx.identity(x), 0), 0), [-1]), "int16")
    assert np.shares_memory(session.run(y, {x: DATA}), DATA)
    assert np.shares_memory(session.compile(y, [x])(DATA), DATA)
