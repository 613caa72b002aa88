"""Random elementwise graphs, compiled, against `optimize=False`."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import flowexec as fx
from support.twins import LAYOUTS

DTYPES = ["float32", "float64", "int32", "int64", "bool"]


def untied(extreme):
    """The sign of a tie between zeros is left open; adding zero settles it."""
    return lambda x, y: extreme(x, y) + 0


COMPARISONS = [fx.less, fx.less_equal, fx.greater, fx.greater_equal, fx.equal, fx.not_equal]
ON_INTEGERS = [
    *(fx.add, fx.subtract, fx.multiply, untied(fx.maximum), untied(fx.minimum)),
    *(lambda x, y: -x, lambda x, y: fx.relu(x) + 0),
]
EXACT_OPS = {
    "b": [fx.equal, fx.not_equal],
    "i": ON_INTEGERS * 2 + COMPARISONS,
    "f": [*ON_INTEGERS, fx.divide] * 2 + COMPARISONS,
}


def awkward_values(rng, dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "i":
        special = [0, 1, -1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        plain = rng.integers(-50, 50, shape)
    else:
        info = np.finfo(dtype)
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal, 1.0]
        plain = rng.normal(0, 4, shape)
    return np.where(
        rng.random(shape) < 0.25, rng.choice(np.array(special, dtype), shape), plain
    ).astype(dtype)


def converted(x, dtype):
    """Casts of floats that are out of an integer's range are left open, so none is made."""
    if x.dtype.kind == "f" and np.dtype(dtype).kind == "i":
        x = fx.cast(x, "bool")
    return x if x.dtype == dtype else fx.cast(x, dtype)


def random_graph(rng):
    """Placeholders with the axes that each has of a common shape; exact results; rounded ones."""
    rank = rng.integers(0, 6)
    inputs = {}
    for _ in range(rng.integers(1, 5)):
        axes = [
            axis if rng.random() < 0.75 else None for axis in range(rng.integers(0, rank + 1), rank)
        ]
        named = [1 if axis is None else f"d{axis}" for axis in axes]
        declared = [named, [None] * len(axes), None][rng.integers(3)]
        inputs[fx.placeholder(rng.choice(DTYPES), declared)] = axes
    tensors = list(inputs)
    for _ in range(rng.integers(1, 25)):
        x, y = (
            tensors[-rng.integers(1, min(3, len(tensors)) + 1)],
            tensors[rng.integers(len(tensors))],
        )
        if rng.random() < 0.25:
            x = converted(x, str(rng.choice(DTYPES)))
        y = awkward_values(rng, x.dtype, ()) if rng.random() < 0.4 else converted(y, x.dtype)
        ops = EXACT_OPS[x.dtype.kind]
        tensors.append(ops[rng.integers(len(ops))](x, y))
    exact = [tensors[-1], *(x for x in tensors if rng.random() < 0.1)]
    last = converted(tensors[-1], str(rng.choice(DTYPES[:2])))
    return rank, inputs, exact, [fx.exp, fx.tanh, fx.sigmoid][rng.integers(3)](last)


def assert_same(got, want, ulps):
    assert (type(got), got.dtype, got.shape) == (np.ndarray, want.dtype, want.shape)
    if want.dtype.kind != "f":
        assert got.tobytes() == want.tobytes()
        return
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    got, want = got[~np.isnan(want)], want[~np.isnan(want)]
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))
    np.testing.assert_array_equal(np.isinf(got), np.isinf(want))
    bits = f"i{want.itemsize}"
    assert np.abs(got.view(bits) - want.view(bits)).max(initial=0) <= ulps


@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_random_graphs_shapes_layouts_and_special_values(seed):
    rng = np.random.default_rng(seed)
    with fx.Graph() as graph:
        rank, inputs, exact, rounded = random_graph(rng)
    fetches = [*exact, rounded]
    function = fx.Session(graph).compile(fetches, list(inputs))
    assert "fused loop" in function.explain()
    reference = fx.Session(graph, optimize=False)
    for _ in range(4):
        sizes = rng.choice([0, 1, 2, 3, 5], rank, p=[0.04, 0.21, 0.25, 0.25, 0.25])
        if rank:
            sizes[rng.integers(rank)] = rng.choice([1, 7, 32, 33, 257, 600])
        feeds = {
            x: awkward_values(rng, x.dtype, [1 if axis is None else sizes[axis] for axis in axes])
            for x, axes in inputs.items()
        }
        want = reference.run(fetches, feeds)
        for _ in range(2):  # The second call finds the loops set up for its shapes.
            got = function(*(LAYOUTS[rng.integers(len(LAYOUTS))](a) for a in feeds.values()))
            for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
                assert_same(ours, theirs, ulps=0 if index < len(exact) else 6)
