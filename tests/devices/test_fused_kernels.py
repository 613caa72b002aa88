"""An elementwise group is one CUDA kernel."""

import numpy as np
import pytest

import flowexec as fx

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
    assert (
        "'}; y' is one fused kernel on GPU: AddV2 Tanh\n"
        "        const float v0 = in0 + in1;\n"
        "        const float v1 = tanhf(v0);\n"
        "        out = v1;\n"
    ) in text
