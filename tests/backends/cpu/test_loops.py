"""Fused loops: their accuracy, their checks, their threads, and when they are used."""

import asyncio
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cpu import threads
from support.gates import in_thread
from support.processes import run_python

LARGE = 2**21 + 13


@pytest.mark.parametrize(("dtype", "wider"), [("float32", "float64"), ("float64", "longdouble")])
@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [
        (fx.exp, np.exp, 1.5),
        (fx.tanh, np.tanh, 3),
        (fx.sigmoid, lambda x: np.exp(-np.logaddexp(0, -x)), 3),
    ],
)
def test_functions_are_within_a_few_ulps(session, fallbacks, dtype, wider, op, exact, ulps):
    if np.finfo(wider).nmant <= np.finfo(dtype).nmant:
        pytest.skip(f"this platform has no float wider than {dtype}")
    rng, x = np.random.default_rng(0), fx.placeholder(dtype)
    spans = [rng.uniform(-limit, limit, 50_000) for limit in (1, 20, 110, 760)]
    tiny = 10 ** rng.uniform(np.log10(np.finfo(dtype).smallest_subnormal), 0, 50_000)
    values = np.concatenate([*spans, tiny, -tiny]).astype(dtype)
    with np.errstate(all="ignore"):
        want = exact(values.astype(wider))
        rounded = want.astype(dtype)
    got, finite = session.compile(op(x), [x])(values), np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], np.inf)
    assert np.max(abs(got[finite] - want[finite]) / np.spacing(abs(rounded[finite]))) <= ulps
    assert not fallbacks


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_at_their_limits(session, dtype):
    x = fx.placeholder(dtype)
    exp, tanh, sigmoid = session.compile([fx.exp(x), fx.tanh(x), fx.sigmoid(x)], [x])(
        [-np.inf, -1e30, -0.0, 1e30, np.inf, np.nan]
    )
    np.testing.assert_array_equal(exp, [0, 0, 1, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(tanh, [-1, -1, 0, 1, 1, np.nan])
    np.testing.assert_array_equal(sigmoid, [0, 0, 0.5, 1, 1, np.nan])
    assert np.signbit(tanh[2])


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", ["int32", "int64"])
def test_floats_cast_toward_zero_and_survive_being_out_of_range(session, source, target):
    x, lowest = fx.placeholder(source), np.iinfo(target).min
    got = session.compile(fx.cast(x, target), [x])(
        [-2.9, -0.5, 2.9, 2.0**30, float(lowest), np.nan, 1e30]
    )
    assert got[:5].tolist() == [-2, 0, 2, 2**30, lowest]


def test_a_product_is_rounded_before_it_is_added(session):
    x = fx.placeholder("float32", [])
    assert session.compile(x * x - (1 + 2**-11), [x])(1 + 2**-12) == 0


@pytest.mark.parametrize("cores", [1, 2, 5])
@pytest.mark.parametrize(
    "shapes", [((LARGE,), ()), ((1031, 1), (1033,)), ((61, 1, 131), (1, 137, 131))]
)
def test_large_loops_are_exact_however_they_are_split(
    session, fallbacks, monkeypatch, cores, shapes
):
    monkeypatch.setattr(threads, "THREADS", cores)
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    x, y = fx.placeholder("float32"), fx.placeholder("float32")
    total = x + y
    got = session.compile([(total * x - y) * 3, total], [x, y])(a, b)
    np.testing.assert_array_equal(got[0], ((a + b) * a - b) * 3)
    np.testing.assert_array_equal(got[1], a + b)
    assert not fallbacks


def test_a_large_loop_takes_no_memory_but_its_output(session):
    x, data = fx.placeholder("float32", [None]), np.ones(LARGE, np.float32)
    function = session.compile(fx.tanh((x + 1) * 2) - x, [x])
    tracemalloc.start()
    function(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert data.nbytes <= peak < 1.1 * data.nbytes


async def test_threads_share_a_loop_with_different_shapes(session):
    x = fx.placeholder("int64")
    function = session.compile(x * 2 + 1, [x])

    def work(size):
        return all(
            (function(np.full(size, i)) == np.full(size, 2 * i + 1)).all() for i in range(300)
        )

    assert all(await asyncio.gather(*(in_thread(work, size) for size in (3, 40, 500, 300_000))))


def test_the_entry_keeps_reference_counts(session):
    x, data = fx.placeholder("float32"), np.ones(4, np.float32)
    function = session.compile(x + 1, [x])
    function(data)
    before = sys.getrefcount(data), sys.getrefcount(data.dtype)
    for size in [4, 4, 3] * 1000:
        function(data[:size])
    assert sys.getrefcount(data) == before[0]
    assert abs(sys.getrefcount(data.dtype) - before[1]) < 20


def test_shapes_that_clash_are_blamed_on_their_node(session, fallbacks):
    x, y = fx.placeholder("float32", name="x"), fx.placeholder("float32", name="y")
    function = session.compile(fx.tanh(fx.add(x * 2, y, name="culprit")), [x, y])
    with pytest.raises(fx.InvalidArgumentError, match="do not broadcast") as caught:
        function(np.ones((2, 3)), np.ones(4))
    assert caught.value.node_name == "culprit"
    for words in ("float32[2, 3]", "float32[4]", 'fx.add(x * 2, y, name="culprit")'):
        assert words in str(caught.value)
    assert len(fallbacks) == 1
    assert function(0, 0) == 0


def test_an_output_too_large_to_allocate_is_resource_exhausted(session):
    x, y = fx.placeholder("float64"), fx.placeholder("float64")
    z = fx.placeholder("float64")
    with pytest.raises(fx.ResourceExhaustedError):
        session.compile(x + y + z, [x, y, z])(*np.ix_(*[np.ones(2**18)] * 3))


def test_new_sizes_and_equal_structures_compile_nothing(session, compilations):
    x = fx.placeholder("float32", ["batch", 3])
    for scale in (2, 5):
        function = session.compile(fx.relu(x * scale + [1, 2, 3]), [x])
        assert len(compilations) == 2  # The loop, and the copy that repeats its bias.
        for batch in (1, 2, 1000):
            assert function(np.ones((batch, 3)))[-1].tolist() == [scale + 1, scale + 2, scale + 3]
    assert len(compilations) == 2


async def test_run_fuses_only_large_tensors_and_compiles_off_the_loop(session, compilations):
    x = fx.placeholder("float32", [None])
    y, data = fx.tanh(x * 0.5) + 1, np.random.default_rng(0).standard_normal(LARGE, np.float32)
    small = await session.run_async(y, {x: data[:1000]})
    assert not compilations
    large = await session.run_async(y, {x: data})
    assert len(compilations) == 1
    assert compilations != [threading.get_ident()]
    # Having been compiled changes no result.
    assert session.run(y, {x: data[:1000]}).tobytes() == small.tobytes()
    assert session.run(y, {x: data}).tobytes() == large.tobytes()


def test_other_dtypes_and_optimize_false_are_not_fused(graph, session):
    other, single = fx.placeholder("complex64"), fx.placeholder("float32")
    assert "compiled call" in session.compile(single * 2 + 1, [single]).explain()
    assert "compiled call" not in session.compile(other * 2 + 1, [other]).explain()
    assert (
        "compiled call"
        not in fx.Session(graph, optimize=False).compile(single * 2 + 1, [single]).explain()
    )


@pytest.mark.parametrize(
    "trouble",
    [
        "import sys; sys.modules['llvmlite'] = None",
        "from llvmlite import binding; binding.llvm_version_info = 15, 0, 7",
        "from llvmlite import ir; del ir.PointerType",
        "from flowexec.core.system import cpython; cpython._NUMPY_ABI += 1",
    ],
    ids=["no llvmlite", "an old one", "a changed one", "another NumPy"],
)
def test_without_a_usable_llvm_it_warns_once_and_runs_on_numpy(trouble):
    output = run_python(f"""
        import warnings
        {trouble}
        with warnings.catch_warnings(record=True) as caught, fx.Graph() as g, fx.Session(g) as s:
            warnings.simplefilter("always")
            x = fx.placeholder("float32")
            f = s.compile(x * 2 + 1, [x])
            print(f(1), s.compile(-x, [x])(1), s.run(x * x + x, {{x: np.ones(2**22)}})[-1])
        print("fused" in f.explain(), len(caught), "runs on NumPy" in str(caught[0].message))
    """)
    assert output.split() == ["3.0", "-1.0", "2.0", "False", "1", "True"]
