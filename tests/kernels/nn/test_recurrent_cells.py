import numpy as np
import pytest
from scipy.special import expit

import flowexec as fx
from support.ops import assert_refused, compute, inferred, raw, sample


def arrays(*shapes):
    return [sample("float32", shape, seed) for seed, shape in enumerate(shapes)]


# A batch of 2, with 5 inputs and 3 cells.
LSTM = arrays((2, 5), (2, 3), (2, 3), (8, 12), 3, 3, 3, 12)
GRU = arrays((2, 5), (2, 3), (8, 6), (8, 3), 6, 3)
SEQUENCE = sample("float32", (4, 2, 5))


def assert_outputs(op, inputs, attrs, want):
    got = compute(lambda *xs: fx.stack(xs[0].graph.create_node(op, xs, attrs).outputs), *inputs)
    np.testing.assert_allclose(got, np.float32(want), atol=1e-5, strict=True)


def lstm(x, cs, h, w, wci, wcf, wco, b, forget_bias=1, cell_clip=3, use_peephole=False):
    i, ci, f, o = np.split(x @ w[:5] + h @ w[5:] + b, 4, 1)
    i, f = expit(i + use_peephole * wci * cs), expit(f + use_peephole * wcf * cs + forget_bias)
    cs = f * cs + i * np.tanh(ci)
    cs = np.clip(cs, -cell_clip, cell_clip) if cell_clip > 0 else cs
    o = expit(o + use_peephole * wco * cs)
    return [i, cs, f, o, np.tanh(ci), np.tanh(cs), o * np.tanh(cs)]


@pytest.mark.parametrize(
    "attrs", [{}, {"use_peephole": True, "cell_clip": 0.2}, {"forget_bias": 0, "cell_clip": -1}]
)
def test_an_lstm_for_one_step_and_for_some_of_a_sequence(attrs):
    assert_outputs("LSTMBlockCell", LSTM, attrs, lstm(*LSTM, **attrs))
    _, cs, h, *weights = LSTM
    want = np.zeros((7, 4, 2, 3))
    for step in range(3):
        want[:, step] = _, cs, *_, h = lstm(SEQUENCE[step], cs, h, *weights, **attrs)
    assert_outputs("BlockLSTM", [np.int64(3), SEQUENCE, *LSTM[1:]], attrs, want)


def test_an_lstm_keeps_its_bias_when_the_input_and_the_state_cancel():
    one, w = np.ones((1, 1), np.float32), np.float32([[1e9] * 4, [-1e9] * 4])
    rest = [one, one, w, *np.zeros((3, 1), np.float32), np.ones(4, np.float32)]
    gate = compute(raw("BlockLSTM"), np.int64(1), one[None], *rest)
    np.testing.assert_allclose(gate, expit(1), rtol=1e-6)


def test_a_gru_resets_its_state_before_weighing_it():
    x, h, w_ru, w_c, b_ru, b_c = GRU
    r, u = np.split(expit(x @ w_ru[:5] + h @ w_ru[5:] + b_ru), 2, 1)
    c = np.tanh(x @ w_c[:5] + (r * h) @ w_c[5:] + b_c)
    assert_outputs("GRUBlockCell", GRU, {}, [r, u, c, u * h + (1 - u) * c])


@pytest.mark.parametrize(
    ("op", "inputs"),
    [("LSTMBlockCell", LSTM), ("GRUBlockCell", GRU), ("BlockLSTM", [SEQUENCE, *LSTM[1:]])],
)
def test_an_input_that_would_only_broadcast_is_refused(op, inputs):
    limit = [np.int64(1)] * (op == "BlockLSTM")
    for index, x in enumerate(inputs):
        changed = [*inputs[:index], x[..., :1], *inputs[index + 1 :]]
        assert_refused(raw(op), *limit, *changed, saying="must have shape")


@pytest.mark.parametrize("limit", [-1, 5])
def test_the_limit_must_lie_in_the_sequence(limit):
    inputs = np.int64(limit), SEQUENCE, *LSTM[1:]
    assert_refused(raw("BlockLSTM"), *inputs, saying=f"must be from 0 to 4, not {limit}")


def test_names_are_kept_and_the_weights_give_the_number_of_cells():
    def build(x, state):
        weights = map(fx.constant, LSTM[3:])
        return raw("BlockLSTM")(fx.placeholder("int64", []), x, state, state, *weights)

    assert inferred(build, ["time", "batch", 5], None) == "[time, batch, 3]"
