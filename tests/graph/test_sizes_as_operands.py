"""A named size, such as `x.shape[0]`, where NumPy code has an int."""

import numpy as np
import pytest

import flowexec as fx
from support.ops import refused, run

CODE = {
    "x.reshape(x.shape[0], -1)": "[b, 4*n]",
    "x.reshape(-1, x.shape[1] * x.shape[2])": "[b, 4*n]",
    "x.reshape(-1, 4).reshape(x.shape[0], -1, 4)": "[b, n, 4]",
    "x.reshape(x.shape[:-1] + (2, -1))": "[b, n, 2, 2]",
    "x.ravel().reshape(x.shape)": "[b, n, 4]",
    "x[:, [0, x.shape[1] - 1]]": "[b, 2, 4]",
    "x.sum() / x.size": "[]",
    "(x > 0).sum() / x.shape[0]": "[]",
    "x.shape[0] - x": "[b, n, 4]",
    "x.shape[1] - 1 == x.argmax(axis=1)": "[b, 4]",
    "x.shape[1] // 2 > x.argmax(axis=1)": "[b, 4]",
    "x[:, x.shape[1] // 2 :]": "[b, (n+1)//2, 4]",
    "x[:, x.shape[1] - 1]": "[b, 4]",
    "x[1:].sum() * x[1:].shape[0]": "[]",
    "np.broadcast_to(x[0], x.shape)": "[b, n, 4]",
    "np.tile(x[0, 0], (x.shape[0], 1))": "[b, 4]",
    "np.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0)))": "[b, 4*((n+3)//4), 4]",
    "np.where(x > 0, x, x.shape[0])": "[b, n, 4]",
}


def traced(code):
    return fx.function(inputs=["x: float32[b, n, 4]"])(lambda x: eval(code, globals(), {"x": x}))


@pytest.mark.parametrize("code", CODE)
def test_code_gives_what_it_gives_for_an_array(code):
    function = traced(code)
    assert str(function.outputs["0"].shape) == CODE[code]
    for shape in (3, 5, 4), (1, 1, 4):
        x = np.random.default_rng(0).normal(size=shape).astype("float32")
        np.testing.assert_allclose(function(x), eval(code), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("fx.zeros(x.shape)", (3, 5, 4)),
        ("fx.arange(x.shape[1])", (5,)),
        ("fx.pad(x, [[0, 0], [0, x.shape[0]], [0, 0]])", (3, 8, 4)),
        ("fx.one_hot([0], x.shape[0] * x.shape[1])", (1, 15)),
    ],
)
def test_a_builder_takes_a_size(code, shape):
    assert traced(code)(np.ones((3, 5, 4))).shape == shape


@pytest.mark.parametrize(
    "code",
    [
        "range(x.shape[0])",
        "np.zeros(x.shape)",
        "1 / x.size",
        "0.5 * x.size",
        "x.size > 1",
        "np.sqrt(x.size)",
    ],
)
def test_a_size_is_no_python_number(code):
    with pytest.raises(TypeError, match=r"not known before a run.* fx\.cast\(size"):
        traced(code)


def test_a_size_is_read_from_what_the_step_needs_anyway(graph):
    fx.placeholder("float32", ["n"], name="unfed")
    x = fx.placeholder("float32", ["n"])
    assert run(x.sum() / x.shape[0], {x: [1, 2]}) == 1.5


def test_a_size_in_a_batched_body_counts_the_rows_of_the_batch(graph):
    x = fx.placeholder("float32", ["rows", 2, 2])
    y = fx.batched(lambda batch: batch.reshape(batch.shape[0], -1), x)
    assert run(y, {x: np.ones((3, 2, 2))}).shape == (3, 4)
    with refused("mix"):
        fx.batched(lambda batch: batch * batch.shape[0], x)


def test_a_size_is_refused_where_it_may_not_fit_or_cannot_be_read(graph):
    x = fx.placeholder("uint8", ["n"])
    count = len(graph.nodes)
    with refused("uint8 may not hold the size n"):
        x + x.shape[0]
    with refused("no tensor of this graph has the size m"):
        fx.zeros([x.shape[0], fx.Shape(["m"])[0]])
    assert len(graph.nodes) == count


@pytest.mark.parametrize("container", [list, tuple, np.array, fx.Shape])
def test_several_sizes_take_the_dtype_that_ints_would(graph, container):
    image = fx.placeholder("float32", ["h", "w"])
    sizes = container([image.shape[1], image.shape[0], 2])
    scaled, alone = run([image[0, :3] * sizes, fx.constant(sizes)], {image: np.ones((4, 5))})
    assert (scaled.dtype, alone.dtype) == ("float32", "int32")
    assert scaled.tolist() == alone.tolist() == [5, 4, 2]


def test_a_size_can_start_a_loop_and_end_a_branch(graph):
    x = fx.placeholder("float32", ["2*n"])
    half = x.shape[0] // 2
    results = [
        fx.while_loop(lambda i: i < 10, lambda i: i * 2, half),
        fx.cond(x[0] > 0, lambda: x.shape, lambda: fx.shape(x) * 0),
        x[:half],
    ]
    assert [y.tolist() for y in run(results, {x: np.ones(6)})] == [12, [6], [1, 1, 1]]


def test_a_size_that_may_be_negative_is_refused_as_unsigned(graph):
    x = fx.placeholder("uint32", ["n"])
    assert run(x < x.shape[0], {x: [1, 2]}).tolist() == [True, False]
    with refused("uint32 may not hold the size n-5"):
        fx.less(x, x.shape[0] - 5)
