"""Running a graph compiled and with `optimize=False`."""

import numpy as np

import flowexec as fx

# Each gives the same values in another layout in memory.
LAYOUTS = [
    lambda a: a,
    lambda a: a.copy(order="F"),
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.stack([a, a], -1)[..., 0],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
]


def whole_numbers(rng, shape, dtype="float32"):
    """Their sums and products are exact in any order, so results can be compared bit for bit."""
    return rng.integers(-3, 4, shape).astype(dtype)


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def compiled_and_plain(build, *arrays, known=True, device="CPU"):
    """Both results of `build(*placeholders)`. Unless `known`, only the ranks are declared.

    The plain one is always the CPU's.
    """
    with fx.Graph() as graph:
        inputs = [fx.placeholder(x.dtype, x.shape if known else [None] * x.ndim) for x in arrays]
        output = build(*inputs)
    function = fx.Session(graph, device=device).compile(output, inputs)
    assert "compiled call" in function.explain()
    plain = fx.Session(graph, optimize=False).run(output, dict(zip(inputs, arrays, strict=True)))
    function(*(np.full_like(x, 7) for x in arrays))  # Whatever it leaves behind must not matter.
    return function(*arrays), plain


def assert_agree(build, *arrays, known=True, tolerance=0, device="CPU"):
    got, want = compiled_and_plain(build, *arrays, known=known, device=device)
    for ours, theirs in zip(got, want, strict=True) if isinstance(got, list) else [(got, want)]:
        assert_close(ours, theirs, tolerance)


def assert_close(got, want, tolerance):
    assert got.dtype == want.dtype
    if want.dtype.name == "bfloat16":  # NumPy's comparison takes it for no number.
        got, want = got.astype("float32"), want.astype("float32")
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def assert_same_bits(got, want):
    """Zeros must have the same sign, but any NaN stands for any other."""
    np.testing.assert_array_equal(got, want, strict=True)
    numbers = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]))


def pieces(function):
    """The ops of each piece of its compiled calls."""
    lines = function.explain().splitlines()
    return [
        line.split(": ")[1]
        for line in lines
        if line.strip().startswith(("a ", "attention: ", "worked out"))
    ]
