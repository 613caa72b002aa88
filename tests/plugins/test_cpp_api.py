import gc

import ml_dtypes
import numpy as np
import pytest

import flowexec as fx
from flowexec.core.types.dtypes import NUMBERS, as_dtype
from support.plugins import plugin_output


@pytest.mark.parametrize("dtype", sorted(NUMBERS))
def test_a_type_list_registers_a_kernel_for_each_type(cpp, session, dtype):
    x = np.arange(6).reshape(2, 3).astype(as_dtype(dtype))
    y = session.run(cpp.cc_affine(x, factor=3))
    assert (y.dtype, y.tolist()) == (x.dtype, [[0, 4, 8], [12, 16, 20]])


def test_a_builder_carries_the_doc_of_its_op(cpp):
    assert cpp.cc_affine.__doc__ == "x * factor + x"


def test_16_bit_floats_round_as_numpy_does(cpp, session):
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32)
    ties = np.concatenate([bits & 0xFFFF8000, bits & 0xFFFFF000])
    edges = np.float32([0, -0.0, np.inf, -np.inf, 65504, 65519.9, 65520, 2**-25, 3.4e38, 1e-45])
    x = np.concatenate([bits.view(np.float32), ties.view(np.float32), edges])
    *narrow, back = session.run(cpp.cc_narrow(x))
    for got, widened, dtype in zip(narrow, back, [np.float16, ml_dtypes.bfloat16], strict=True):
        with np.errstate(all="ignore"):
            expected = x.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(got.astype(np.float32), expected)
        np.testing.assert_array_equal(widened, expected)
        np.testing.assert_array_equal(np.signbit(widened), np.signbit(x))


def test_views_index_in_row_order_and_copy_from_shares_the_buffer(cpp, acts, session):
    x, feed = fx.placeholder("int64"), plugin_output(acts, np.arange(24).reshape(2, 3, 4))
    f = session.compile(cpp.cc_views(x), [x])
    f(feed)  # This shows that the kernel keeps no input.
    transposed, sums, row = f(feed)
    np.testing.assert_array_equal(transposed, feed.T, strict=True)
    np.testing.assert_array_equal(sums, feed.sum(-1), strict=True)
    assert row.shape == (1, 24)
    assert np.shares_memory(row, feed)
    empty = session.run(cpp.cc_views(x), {x: np.zeros((2, 0, 4), int)})
    assert [y.shape for y in empty] == [(4, 0, 2), (2, 0), (1, 0)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_have_limits(cpp, session, dtype):
    x = ml_dtypes.finfo(as_dtype(dtype))
    expected = [x.min, x.max, x.smallest_normal, x.eps, x.smallest_subnormal, np.inf, np.nan, 1.5]
    got = session.run(cpp.cc_limits(T=dtype))
    np.testing.assert_array_equal(got.astype(float), list(map(float, expected)))


@pytest.mark.parametrize(("start", "stop"), [(1, 3), (0, 4), (2, 2), (4, 4)])
def test_slices_share_the_buffer(cpp, acts, session, start, stop):
    x = fx.placeholder("int32")
    feed = plugin_output(acts, np.arange(24, dtype=np.int32).reshape(4, 2, 3))
    f = session.compile(cpp.cc_rows(x, [start, stop]), [x])
    f(feed)  # This shows that the kernel keeps no input.
    rows, last, sizes = f(feed)
    np.testing.assert_array_equal(rows, feed[start:stop], strict=True)
    np.testing.assert_array_equal(last, feed[-1], strict=True)
    assert np.shares_memory(last, feed)
    assert sizes.tolist() == [[4], [2], [3]]


def test_a_slice_out_of_range_fails_the_step(cpp, session):
    with pytest.raises(fx.OutOfRangeError, match=r"\[2\] has no rows from 1 to 3"):
        session.run(cpp.cc_rows([5, 6], [1, 3]))


def test_messages_are_formatted_and_given_context(cpp, session):
    with pytest.raises(fx.AbortedError) as caught:
        session.run(cpp.cc_message())
    assert f"007% {-(2**63)} {2**64 - 1} ffffffff c|s  |0.50 4 4\n\tin 2" in str(caught.value)


def test_lists_of_inputs_and_outputs(cpp, session):
    ys, step = session.run(cpp.cc_reverse_list([[1.0], [2.0, 3.0], 4.0]))
    assert [y.tolist() for y in ys] == [4, [2, 3], [1]]
    assert step > 0


def test_get_attr_reads_vectors_and_shapes(cpp, session):
    said = r"1\+2 a\+bc 1 double \[2,\?\] 0 0 NOT_FOUND: op CcAttrs has no attr 'nope'"
    with pytest.raises(fx.AbortedError, match=said):
        session.run(cpp.cc_attrs())
    with pytest.raises(fx.AbortedError, match=r" \[4\] 1 0 "):
        session.run(cpp.cc_attrs(shape=[4]))
    with pytest.raises(fx.InvalidArgumentError, match="'ints' does not fit"):
        session.run(cpp.cc_attrs(ints=[2**31]))


def floats(*shapes):
    return [fx.placeholder("float32", shape) for shape in shapes]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([2, 3], [3, 5], "[2, 3, 5, 1] [6, 3] [6] [3, ?]"),
        (["n", 4], [None, "m"], "[n, 4, m, 1] [m+n-1, 4] [4*n] [2*n, ?]"),
        (["n", "k"], [7, 1], "[n, 7, 1, 1] [n, k] [k*n] [(k*n)//2, ?]"),
        (None, ["k", 2], "[?, k, 2, 1] [?, ?] [?] [?, ?]"),
    ],
)
def test_shape_arithmetic_keeps_names(cpp, graph, a, b, expected):
    assert " ".join(str(y.shape) for y in cpp.cc_shapes(*floats(a, b))) == expected


@pytest.mark.parametrize(
    ("op", "shapes", "why"),
    [
        ("CcShapes", ([2, 3], [4, 5]), "must be equal, but are 3 and 4"),
        ("CcShapes", ([3], [3, 5]), "must be rank 2"),
        ("CcShapes", ([0, 2], [2, 0]), "of 0 cannot lose 1"),
        ("CcShapes", ([3, 3], [3, 1]), "of 9 cannot be divided by 2"),
        ("CcPrefix", ([2], [2, 3]), "must be equal"),
        ("CcBroadcast", ([2, 3], [2]), "must be equal"),
        ("CcBadShape", ([],), "thrown by a shape function"),
        ("CcBadShape", ([2, None],), r"\[2,\?\] has no axis 4"),
    ],
)
def test_a_shape_function_fails_the_build(cpp, graph, op, shapes, why):
    with pytest.raises(fx.InvalidArgumentError, match=why) as caught:
        graph.create_node(op, floats(*shapes))
    assert caught.value.phase == "build"


def test_a_prefix_merges_both_ways(cpp, graph):
    outputs = cpp.cc_prefix(*floats([None, 2, "k"], ["n", None]))
    assert [str(y.shape) for y in outputs] == ["[n, 2, k]", "[n, 2]", "[n, 2, k]"]


def test_broadcasting_is_sound(cpp, graph):
    z = cpp.cc_broadcast(*floats(["b", "n", "n", 1, "k"], ["n", "m", "k", 3]))
    assert str(z.shape) == "[b, n, ?, k, 3]"


def test_a_shape_function_sees_known_values(cpp, graph):
    (x,) = floats(["batch", None, 3])
    assert [str(y.shape) for y in cpp.cc_from_values(fx.shape(x), 4)] == ["[batch, ?, 3]", "[4, 5]"]
    unknown = cpp.cc_from_values(fx.placeholder("int32", [2]), fx.shape(x)[0])
    assert [str(y.shape) for y in unknown] == ["[?, ?]", "[batch, ?]"]
    with pytest.raises(fx.InvalidArgumentError, match="from 0 up"):
        cpp.cc_from_values([1], -2)


FAILURES = [
    ("throw", fx.UnknownError, r"a C\+\+ exception: thrown by a kernel"),
    (
        "check",
        fx.InternalError,
        r"cc:\d+: Check failed: x.dims\(\) == 7 \(1 vs. 7\) dims, as \[2\]",
    ),
    ("wrong type", fx.InternalError, "a tensor of int32 was read as float"),
    ("wrong rank", fx.InternalError, r"shape \[2\] was read as one of rank 2"),
    ("not a scalar", fx.InternalError, r"shape \[2\] was read as one of rank 0"),
    ("no such element", fx.OutOfRangeError, "no element 2 among a tensor's 2"),
    ("no such input", fx.OutOfRangeError, "no input 1: the node has 1"),
    ("no such axis", fx.OutOfRangeError, r"shape \[2\] has no axis 1"),
    ("negative size", fx.InvalidArgumentError, "an axis of size -1"),
    ("require", fx.UnimplementedError, "size 27"),
    ("wrong dtype", fx.InternalError, "must be int64, but is float"),
    ("unset", fx.InternalError, "unset"),
    ("check on a helper", fx.InternalError, "on a helper"),
]


@pytest.mark.parametrize(
    ("op", "act", "error", "why"),
    [
        *[(op, *failure) for op in ("CcAct", "CcLater") for failure in FAILURES],
        ("CcAct", "throw a number", fx.UnknownError, "not a std::exception"),
        ("CcAct", "run out of memory", fx.ResourceExhaustedError, "bad_alloc"),
        ("CcAct", "check and swallow", fx.InternalError, "swallowed"),
        ("CcLater", "require at once", fx.AbortedError, "at once"),
        ("CcLater", "drop", fx.InternalError, "dropped `done`"),
        ("CcLater", "drop later", fx.InternalError, "dropped `done`"),
    ],
)
def test_what_would_abort_tensorflow_fails_the_step(cpp, session, op, act, error, why):
    with pytest.raises(fx.OpError, match=why) as caught:
        session.run(getattr(cpp, op)([1, 2], act=act, name="broken"))
    assert type(caught.value) is error
    assert (caught.value.node_name, caught.value.phase) == ("broken", "compute")
    assert session.run(cpp.cc_affine(1.0)) == 3


@pytest.mark.parametrize("op", ["CcThrowInC", "CcThrowInAsyncC"])
def test_an_exception_is_caught_in_the_c_api_too(cpp, session, op):
    with pytest.raises(fx.UnknownError, match="thrown through C"):
        session.run(getattr(cpp, op)())


def test_a_constructor_fails_the_construction(cpp, session):
    for broken, why in [
        (cpp.cc_act([1], act="throw when made"), "thrown by a constructor"),
        (cpp.cc_affine(1.0, factor=0, name="flat"), "factor is 0 in flat"),
    ]:
        with pytest.raises(fx.OpError, match=why) as caught:
            session.run(broken)
        assert caught.value.phase == "construction"


def test_a_failed_check_in_a_destructor_is_only_reported(cpp, graph, capfd):
    with fx.Session(graph) as observer:
        gc.collect()
        before = observer.run(live := cpp.cc_live())
        with fx.Session(graph) as session:
            session.run(cpp.cc_act([1], act="check when closed"))
        assert observer.run(live) == before
    assert "Check failed: act_ !=" in capfd.readouterr().err
