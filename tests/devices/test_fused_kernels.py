"""An elementwise group is one CUDA kernel."""

import numpy as np
import pytest

import flowexec as fx
from flowexec.backends.cuda import call
from support.ops import raw
from support.twins import assert_same_bits, compiled_and_plain, every_value

DATA = np.random.default_rng(0).standard_normal((5, 3), np.float32)


def test_a_chain_is_one_launch_and_its_scalars_are_not_uploaded(machine, on_gpu):
    y = x = fx.placeholder("float32", [None, 3])
    expected = DATA
    for number in range(2, 12):
        y, expected = y * (1 / number) + number, expected * np.float32(1 / number) + number
    np.testing.assert_array_equal(on_gpu.run(y, {x: DATA}), expected)
    [ptx] = machine.launches
    assert machine.uploads == [DATA.shape]
    assert "mul.rn" in ptx
    assert "fma" not in ptx
    assert ".ftz" not in ptx


def test_a_value_that_is_also_fetched_keeps_its_own_shape(on_gpu):
    a, b = fx.placeholder("float32", None), fx.placeholder("float32", None)
    small = a * 2
    got = on_gpu.run([small, small + b], {a: DATA[0], b: DATA})
    np.testing.assert_array_equal(got[0], DATA[0] * 2, strict=True)
    np.testing.assert_array_equal(got[1], DATA[0] * 2 + DATA, strict=True)


@pytest.mark.parametrize(("build", "shape"), [(fx.add, (2,)), (fx.bias_add, (1,))])
def test_bad_shapes_are_blamed_on_the_node_that_refuses_them(on_gpu, build, shape):
    a, b = fx.placeholder("float32", None), fx.placeholder("float32", None)
    f = on_gpu.compile(fx.tanh(build(-a, b, name="culprit")), [a, b])
    with pytest.raises(fx.InvalidArgumentError, match=r"node 'culprit'(?s:.*)float32\[5, 3\]"):
        f(DATA, np.ones(shape))
    assert f(DATA, DATA[0])[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(on_gpu, shape):
    x = fx.placeholder("int32", None)
    got = on_gpu.run(x * 2 + 1, {x: np.full(shape, 2**30)})
    np.testing.assert_array_equal(got, np.full(shape, -(2**31) + 1, np.int32), strict=True)


def test_subnormals_are_kept(on_gpu):
    x, tiny = fx.placeholder("float32", [None]), np.float32([1e-45, -1e-40, 3e-39])
    exact = [x * 2, x / x, x > 0, fx.maximum(x, 0), fx.floor(x), fx.cast(x, "float64")]
    expected = [tiny * 2, tiny / tiny, tiny > 0, tiny.clip(0), np.floor(tiny), tiny.astype(float)]
    for got, want in zip(on_gpu.run(exact, {x: tiny}), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_allclose(on_gpu.run(fx.log(fx.abs(x)), {x: tiny}), np.log(abs(tiny)), 1e-6)
    np.testing.assert_allclose(on_gpu.run(fx.exp(x), {x: [-90]}), np.exp([-90.0]), 1e-5)


def test_a_subnormal_share_of_a_softmax_has_a_finite_logarithm(on_gpu):
    x = fx.placeholder("float32", None)
    f = on_gpu.compile(fx.log(fx.softmax(x)), [x])
    np.testing.assert_allclose(f([[0, -90], [-91, 0]]), [[0, -90], [-91, 0]], 1e-6)
    assert f(np.zeros((2, 0))).shape == (2, 0)
    with pytest.raises(fx.InvalidArgumentError, match="at least one dimension"):
        f(1)


def test_cupys_own_kernels_flush_subnormals(cupy):
    """If this fails on a GPU, the plain kernels no longer need to compute in float64."""
    assert cupy.asnumpy(cupy.asarray(np.float32([1e-39])) * 2).tolist() == [0]


VIEWS = {
    "whole": lambda x: x,
    "reversed": lambda x: x[::-1, :, ::-1],
    "transposed": lambda x: x.transpose(2, 1, 0),
    "every other": lambda x: x.reshape(-1)[1:122:2][:11],
    "a column": lambda x: x[:, 3:4, 5:6],
    "a plane": lambda x: x[:, 2:3],
    "one element": lambda x: x[4, 4, 4, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("wide", [False, True], ids=["32-bit indices", "64-bit indices"])
def test_inputs_may_have_any_layout(cupy, on_gpu, monkeypatch, view, wide):
    if wide:
        monkeypatch.setattr(call, "_LARGEST_INT32_INDEX", 0)
    a, b = fx.placeholder("int32", None), fx.placeholder("int32", None)
    f = on_gpu.compile(a * 10_000 + b, [a, b])
    cube = np.arange(11**3, dtype=np.int32).reshape(11, 11, 11)  # It ends partway through a block.
    there = cupy.asarray(cube)
    for other in VIEWS.values():
        expected = np.asarray(view(cube) * 10_000 + other(cube))
        np.testing.assert_array_equal(f(view(there), other(there)), expected, strict=True)


def test_a_new_size_needs_no_new_kernel(machine, on_gpu):
    x = fx.placeholder("float32", [None, 3])
    f = on_gpu.compile(x + DATA[0], [x])
    for rows in (2, 3, 5):
        np.testing.assert_array_equal(f(DATA[:rows]), DATA[:rows] + DATA[0])
    assert len(set(machine.launches)) == 1


def test_control_dependencies_hold_around_a_group(graph, on_gpu):
    x = fx.placeholder("float32", [])
    with graph.control_dependencies([fx.check_numerics(x, "first").node]):
        y = -x
    with graph.control_dependencies([fx.tanh(y).node]):
        z = fx.constant(1.0)
    assert on_gpu.run(z, {x: 0}) == 1
    with pytest.raises(fx.InvalidArgumentError, match="first"):
        on_gpu.run(z, {x: np.nan})


def test_explain_shows_the_source_and_names_stay_out_of_it(on_gpu):
    x = fx.placeholder("float32", [3], name="*/ x")
    text = on_gpu.compile(fx.tanh(x + 1, name="}; y"), [x]).explain()
    source = text.split("a fused loop on GPU: AddV2 Tanh\n")[1].split("\n            }\n")[0]
    assert "__global__" in source
    assert "tanhf(" in source
    assert "*/ x" not in source
    assert "}; y" not in source


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8", "int16", "uint16"])
def test_narrow_numbers_are_rounded_after_each_op_as_on_the_cpu(cupy, fallbacks, dtype):
    def build(x, y):
        results = [(x * y + x) * 3 - y, fx.maximum(x, y) * x, fx.cast(x < y, dtype) + x]
        if "float" in dtype:
            return [*results, fx.sqrt(fx.abs(x / y)) + 1]
        return [*results, raw("LeftShift")(x, y) + raw("RightShift")(x, y)]

    values = every_value(dtype)
    others = np.random.default_rng(0).permutation(values)
    with np.errstate(all="ignore"):
        for got, want in zip(*compiled_and_plain(build, values, others, device="GPU"), strict=True):
            assert_same_bits(got.astype("float32"), want.astype("float32"))
    assert not fallbacks


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_a_double_is_rounded_to_16_bits_only_once(cupy, graph, dtype, bits, optimize):
    x, half_step = fx.placeholder("float64", [None]), 2.0**-bits
    near_ties = 1 + np.array([1, 1, 1, 3, 3, 3]) * half_step + np.array([-1, 0, 1] * 2) * 2.0**-40
    with fx.Session(graph, device="GPU", optimize=optimize) as session:
        got = session.run(fx.cast(x, dtype), {x: [*near_ties, *-near_ties, 1e300, np.nan]})
    nearest = 1 + np.array([0, 0, 2, 2, 4, 4]) * half_step
    np.testing.assert_array_equal(got.astype(float), [*nearest, *-nearest, np.inf, np.nan])


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("source", ["bfloat16", "float32", "float64"])
def test_a_float_that_an_integer_cannot_hold_is_cast_as_on_x86(cupy, graph, source, optimize):
    x, low, lowest = fx.placeholder(source, [None]), -(2**31), -(2**63)
    expected = {
        "uint8": [254, 0, 0, 0],
        "int32": [-2, low, low, low],
        "uint32": [2**32 - 2, 2**31, 0, 0],
        "int64": [-2, 2**31, lowest, lowest],
        "uint64": [2**64 - 2, 2**31, 0, 2**63],
    }
    with fx.Session(graph, device="GPU", optimize=optimize) as session:
        got = session.run({k: fx.cast(x, k) for k in expected}, {x: [-2.5, 2**31, 1e30, np.nan]})
    assert {dtype: result.tolist() for dtype, result in got.items()} == expected


def test_sizes_that_overflow_wrap_around_as_on_the_cpu(session, on_gpu):
    x, count = fx.placeholder("float32", [None, 3]), fx.placeholder("int64", [])
    y = x[: fx.minimum(fx.abs(count), 2)] * 2 + 1
    for feeds in {x: DATA, count: -(2**63)}, {x: DATA, count: -5}:
        np.testing.assert_array_equal(on_gpu.run(y, feeds), session.run(y, feeds), strict=True)


def test_sizes_and_counters_are_arguments_and_are_not_uploaded(machine, on_gpu):
    x, step = fx.placeholder("float32", [None, 3]), fx.placeholder("int32", [])
    rows = fx.shape(x)[0]
    y = x / fx.cast(fx.arange(0, rows) * step + rows, "float32")[:, None]
    got, count = on_gpu.run([y, rows * 2], {x: DATA, step: 2})
    np.testing.assert_array_equal(got, DATA / np.float32([[5], [7], [9], [11], [13]]))
    assert count == 10
    assert machine.uploads == machine.downloads == [DATA.shape]


def test_warming_up_loads_the_kernels_and_the_constants(machine, on_gpu):
    x = fx.placeholder("float32", [None, 3])
    f = on_gpu.compile(fx.softmax(x + DATA[0]), [x])
    f.warm_up()
    assert machine.history == ["upload"]
    machine.can_load_kernels = False
    assert f(DATA).shape == DATA.shape
