"""`fx.batched` follows the rows through the forms that exporters write, and no further."""

import asyncio

import numpy as np
import pytest

import flowexec as fx
from support.onnx_models import floats, loaded, on_onnx_runtime, parsed
from support.ops import refused
from support.policies import LONG

ROWS = floats(6, 5, 4)
REQUESTS = np.split(ROWS, [1, 3])
CONSTANTS = {
    **{name: np.int64(n) for n, name in enumerate(["zero", "one", "two"])},
    **{"first": np.int64([0]), "second": np.int64([1]), "last": np.int64([-1])},
    **{"pair": np.int64([2]), "endless": np.int64([2**63 - 1])},
    **{"token": floats(1, 1, 4), "w": floats(1, 12, 4), "r": floats(1, 12, 3)},
}
SIZES = """
    shape = Shape(x)
    n = Gather(shape, zero)
    seq = Gather(shape, one)
    ns = Shape<end=1>(x)
    numbers = Range(zero, n, one)
    column = Unsqueeze(numbers, last)
    steps = Range(zero, seq, one)
"""

# Each has a body, and a change to it that makes a row depend on the others.
FORMS = {
    "a mask that is read at each row and step": (
        """both = Max(column, steps)
        grid = Shape(both)
        a = Expand(column, grid)
        b = Expand(steps, grid)
        a1 = Unsqueeze(a, last)
        b1 = Unsqueeze(b, last)
        points = Concat<axis=-1>(a1, b1)
        y = GatherND(x, points)""",
        ("(a1, b1)", "(b1, b1)"),
    ),
    "the same from a flattened mask": (
        """rows = Flatten<axis=2>(x)
        starts = Mul(column, seq)
        places = Add(steps, starts)
        y = Gather(rows, places)""",
        ("Mul(column, seq)", "Mul(column, two)"),
    ),
    "a gather with batch_dims": (
        """best = ArgMax<axis=2>(x)
        y = GatherND<batch_dims=1>(x, best)""",
        ("<batch_dims=1>", ""),
    ),
    "a scatter of each row's best": (
        """values, places = TopK(x, pair)
        zeros = ConstantOfShape(shape)
        y = ScatterElements<axis=2>(zeros, places, values)""",
        ("ScatterElements<axis=2>(zeros, places, values)", "Softmax<axis=0>(x)"),
    ),
    "a token that is expanded with -1": (
        """sizes = Concat<axis=0>(ns, last, last)
        is_kept = Equal(sizes, last)
        target = Where(is_kept, second, sizes)
        tokens = Expand(token, target)
        y = Concat<axis=1>(tokens, x)""",
        ("Expand(token, target)", "Expand(mean, target)"),
    ),
    "a reshape whose -1 is spelt out": (
        """half = Div(seq, two)
        rest = Sub(seq, half)
        rests = Unsqueeze(rest, first)
        part = Slice(x, first, endless, second, pair)
        sizes = Concat<axis=0>(ns, rests, last, pair)
        y = Reshape(part, sizes)""",
        ("y = Reshape(part, sizes)", "z = Transpose<perm=[1,0,2]>(part) y = Reshape(z, sizes)"),
    ),
    "a recurrent layer": (
        """timed = Transpose<perm=[1,0,2]>(x)
        all, h = LSTM<hidden_size=3>(timed, w, r)
        y = Transpose<perm=[2,0,1,3]>(all)""",
        ("(timed, w, r)\n        y = Transpose<perm=[2,0,1,3]>", "(x, w, r) y = Identity"),
    ),
    "attention": (
        "y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, x, x)",
        ("(x, x, x)", "(x, x, centred)"),
    ),
    "quantisation": (
        """scale = Constant<value_float=0.1>()
        y = QuantizeLinear(x, scale)""",
        ("y = QuantizeLinear(x, scale)", "y, s, z = DynamicQuantizeLinear(x)"),
    ),
}
OVER_ROWS = "axes = Concat<axis=0>(first, second) mean = ReduceMean(x, axes) centred = Sub(x, mean)"


def model_of(body):
    return parsed(
        f"g (float[n, seq, 4] x) => (y) {{ {SIZES} {OVER_ROWS} {body} }}", 23, **CONSTANTS
    )


def alone(model):
    return np.concatenate([on_onnx_runtime(model, {"x": request})[0] for request in REQUESTS])


@pytest.mark.parametrize("name", FORMS)
async def test_each_request_gets_what_it_would_get_alone(session, name):
    model, x = model_of(FORMS[name][0]), fx.placeholder("float32", ["n", "seq", 4])
    y = fx.batched(loaded(model), [x], len(ROWS), LONG)["y"]
    joined = await asyncio.gather(*(session.run_async(y, {x: request}) for request in REQUESTS))
    assert session.stats()["batch_sizes"] == {len(ROWS): 1}
    np.testing.assert_allclose(np.concatenate(joined), alone(model), atol=1e-5, strict=True)


@pytest.mark.parametrize("name", FORMS)
def test_a_model_that_differs_so_that_rows_mix_is_refused(graph, name):
    body, change = FORMS[name]
    function = loaded(model_of(body.replace(*change)))
    twice = np.concatenate([ROWS, ROWS[::-1] / 2])
    assert not np.allclose(function(twice)["y"][6:], function(twice[6:])["y"], atol=1e-3)
    with refused("cannot be in fx.batched"):
        fx.batched(function, [fx.placeholder("float32", ["n", "seq", 4])])
