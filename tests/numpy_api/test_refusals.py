"""What cannot be traced says what to write instead, names the user's line, and adds nothing."""

import numpy as np
import pytest
import scipy.special

import flowexec as fx
from support.ops import refused, run


@pytest.fixture
def x(graph):
    return fx.placeholder("float32", ["n", 3], name="x")


def add_in_place(x):
    total = np.zeros(3)
    total += x


@pytest.mark.parametrize(
    ("call", "saying"),
    [
        (lambda x: np.exp(x, out=np.zeros(3)), "out= is not supported"),
        (lambda x: np.add(x, 1, x), "out= is not supported"),
        (lambda x: x.sum(0, None, np.zeros(3)), "out= is not supported"),
        (lambda x: np.einsum("ij", x, out=np.zeros(3)), "out= is not supported"),
        (add_in_place, "`a = a + t`, not `a += t`"),
        (lambda x: np.add(x, 1, where=[True, False, True]), "where= is not supported"),
        (lambda x: x.mean(where=False), "choose the elements with np.where"),
        (lambda x: x.reshape(-1, order="F"), "order= is not supported"),
        (lambda x: x.ravel("K"), "order= is not supported"),
        (lambda x: np.add(x, 1, casting="unsafe"), "casting= is not supported"),
        (lambda x: x.astype("int8", casting="safe"), "does not allow float32 to become int8"),
        (lambda x: np.average(x, returned=True), "returned= is not supported"),
        (lambda x: np.sum(x, 0, None, None, False, 0, False), "too many positional arguments"),
        (lambda x: np.nan_to_num(x, copy=False), "a write in place"),
        (np.unique, "use fx.unique"),
        (lambda x: np.argpartition(x, 1), "use fx.top_k"),
        (np.linalg.svd, "(op np.linalg.svd): svd cannot be traced"),
        (scipy.special.expit, "use fx.sigmoid"),
        (scipy.special.log1p, "log1p cannot be traced"),
        (np.hypot.reduce, "hypot.reduce cannot be traced"),
        (lambda x: np.pad(x, 1, "mean"), "mode='mean' is not supported"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "reflect_type='odd'"),
        (lambda x: np.linalg.norm(x, 2), "ord=2 is not supported for matrices"),
        (lambda x: np.linalg.norm(x, x.shape[0], 0), "ord must be a plain value, not n"),
        (lambda x: np.bitwise_and(x, 1), "not supported for the input types"),
    ],
)
def test_an_unsupported_call_is_an_op_error_and_a_type_error(x, call, saying):
    with refused(saying) as caught:
        call(x)
    assert isinstance(caught.value, TypeError)
    assert "created at test_refusals.py" in str(caught.value)
    assert x.graph.nodes == (x.node,)


@pytest.mark.parametrize(
    ("call", "saying"),
    [
        (lambda x: np.concatenate([x, np.ones((2, 4), "int64")]), "axis 1 is both"),
        (lambda x: np.std(x, axis=2), "axis 2 is out of range for rank 2"),
        (lambda x: np.take(x, [3], 1), "index 3 is out of range"),
        (lambda x: np.add(x, np.ma.array([1, 2, 3], mask=[0, 1, 0])), "a tensor has no mask"),
        (lambda x: np.ones(2).clip(x, 1), "do not broadcast"),  # NumPy's own code makes this call.
        (lambda x: x.astype("datetime64[s]"), "is not supported"),
    ],
)
def test_a_call_that_fails_halfway_names_the_users_line_and_adds_nothing(x, call, saying):
    with refused(saying) as caught:
        call(x)
    assert "created at test_refusals.py" in str(caught.value)
    assert x.graph.nodes == (x.node,)


@pytest.mark.parametrize(
    "call",
    [
        np.full_like,
        lambda x, n: np.where(n, x, 0),
        lambda x, n: np.nan_to_num(x, nan=n),
        lambda x, n: np.pad(x, 1, constant_values=(0, n)),
    ],
)
def test_an_unknown_size_does_not_become_nan_or_false(graph, call):
    x = fx.placeholder("float32", [None])
    with refused("take that from fx.shape(x)[axis]"):
        call(x, x.shape[0])


def test_keywords_that_ask_for_nothing_pass(x):
    assert np.add(x, 1, where=True, casting="same_kind", subok=False).shape == x.shape
    assert np.sum(x, 1, out=None, keepdims=np._NoValue).shape == ["n"]


@pytest.mark.parametrize(
    ("use", "saying"),
    [
        (bool, "Branch with fx.cond, choose elements with np.where"),
        (len, "write fx.shape(x)[0]"),
        (lambda x: len(x.sum()), "is a scalar"),
        (np.asarray, "Pass the tensor itself"),
        (lambda x: np.mean([x, x]), "np.stack or fx.stack"),
        (lambda x: np.ones(3)[x.argmax()], "fx.constant(array)[tensor]"),
        (float, "keep it a tensor"),
        (int, "keep it a tensor"),
        (lambda x: x.item(), "Fetch it with Session.run"),
        (lambda x: x.tolist(), "Fetch it with Session.run"),
        (lambda x: x.__setitem__(0, 1), "np.where(mask, value, x)"),
        (lambda x: x.sort(), "np.sort(x)"),
    ],
)
def test_asking_for_a_value_or_a_write_says_what_to_write_instead(x, use, saying):
    with refused(saying, TypeError):
        use(x)


@pytest.mark.parametrize("use", [np.ndim, np.flip, lambda x: np.matmul(x, x), np.triu])
def test_what_needs_a_rank_asks_for_one(graph, use):
    with refused("pin it with fx.ensure_shape"):
        use(fx.placeholder("float32"))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("extreme", [np.max, np.min, np.ptp, np.nanmax])
def test_the_extreme_of_an_axis_that_turns_out_empty_fails_the_step(graph, extreme, optimize):
    x = fx.placeholder("float32", ["rows", "n"])
    with fx.Session(graph, optimize=optimize) as session:
        f = session.compile(extreme(x * 2, -1) + 1, [x])
        assert f(np.ones((0, 20))).shape == (0,)
        with refused("axis 1 is empty"):
            f(np.ones((3, 0)))
    with refused("axis 0 is empty"):
        extreme(fx.zeros([0]))


def test_a_width_that_turns_out_negative_fails_the_step(graph):
    width = fx.placeholder("int32", [])
    padded = np.pad(fx.constant([1, 2, 3]), (width, 0), "edge")
    assert run(padded, {width: 2}).tolist() == [1, 1, 1, 2, 3]
    with refused("a width is negative"):
        run(padded, {width: -1})


def test_text_can_be_moved_and_compared_but_not_computed_with(graph):
    words = fx.constant(["ant", "bee"])
    joined = np.concatenate([np.flip(words), ["żuk"]])
    assert run(np.where(np.equal(joined, "ant"), "-", joined)).tolist() == ["bee", "-", "żuk"]
    with refused("numbers or bools"):
        np.add(words, words)


def test_a_tensor_is_not_a_list_attr(graph):
    x, axes = fx.zeros([1, 2]), fx.constant([0])
    before = graph.nodes
    with refused("attr 'squeeze_dims'"):
        graph.create_node("Squeeze", [x], {"squeeze_dims": axes})
    assert graph.nodes == before


@pytest.mark.parametrize(
    ("attrs", "saying"),
    [
        ({"ufunc": "load"}, "no elementwise ufunc called 'load'"),
        ({"ufunc": "matmul"}, "no elementwise ufunc called 'matmul'"),
        ({"ufunc": "isnan"}, "no result 0 of dtype float32"),
        ({"ufunc": "exp", "result": 1}, "no result 1"),
        ({"ufunc": "add"}, "node 'Ufunc'"),
    ],
)
def test_a_ufunc_node_runs_only_what_its_attrs_truly_describe(x, attrs, saying):
    with refused(saying):
        x.graph.create_node("fx.Ufunc", [x], {"Tout": "float32", **attrs})
