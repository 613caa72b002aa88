"""Define the fused LSTM and GRU cells of TensorFlow 1.

Their weights have rows for the input, and then rows for the state.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import Shape
from flowexec.kernels.define import builtin
from flowexec.kernels.inputs import ints, known_ints, require_rank, require_shape
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.math.linalg import BLAS_ADVANTAGE
from flowexec.kernels.nn.activations import logistic
from flowexec.kernels.nn.channels import with_layout

_LSTM_INPUTS = [f"{name}: T" for name in ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")]
_LSTM_OUTPUTS = [f"{name}: T" for name in ("i", "cs", "f", "o", "ci", "co", "h")]
_LSTM_ATTRS = (
    "forget_bias: float = 1.0",
    "cell_clip: float = 3.0",
    "use_peephole: bool = false",
    "T: {float16, float32}",
)
# This is the cost of the calls to NumPy for one time step, in elementwise operations.
_COST_OF_A_STEP = 2**15


def _require(**expected: tuple[Shape, list[Dim]]) -> None:
    for what, (shape, dims) in expected.items():
        require_shape(shape, what, dims)


def _state_dims(x: Shape, h: Shape, bias: Shape, gates: int) -> tuple[Dim, Dim, Dim]:
    """Return the batch size, the number of cells, and the number of rows of the weights."""
    require_rank(x, "x", 2)
    require_rank(h, "h_prev", 2)
    batch, cells = d.most_precise(x[0], h[0]), h[1]
    if bias.rank == 1:
        cells = d.most_precise(cells, d.floor_divide(bias[0], gates))
    _require(h_prev=(h, [batch, cells]), x=(x, [batch, None]))
    return batch, cells, d.add(x[1], cells)


def _lstm_dims(shapes: Sequence[Shape]) -> list[Dim]:
    x, cs, h, w, wci, wcf, wco, b = shapes
    batch, cells, rows = _state_dims(x, h, b, 4)
    gates = d.multiply(cells, 4)
    _require(cs_prev=(cs, [batch, cells]), w=(w, [rows, gates]), b=(b, [gates]))
    _require(wci=(wci, [cells]), wcf=(wcf, [cells]), wco=(wco, [cells]))
    return [batch, cells]


def _input_shapes(c: InferenceContext) -> list[Shape]:
    return list(map(c.input, range(c.num_inputs)))


def _set_outputs(c: InferenceContext, dims: list[Dim]) -> None:
    for index in range(c.num_outputs):
        c.set_output(index, dims)


def _cost(weights: tuple[int, ...], output: tuple[int, ...]) -> int:
    depth, steps = math.prod(weights[:1]), math.prod(output[:-2])
    return math.prod(output) * (32 + 4 * depth // BLAS_ADVANTAGE) + steps * _COST_OF_A_STEP


def _lstm_step(
    xp: ModuleType, gates: Array, cs: Array, peepholes: Sequence[Array], forget: float, clip: float
) -> list[Any]:
    """Return all seven outputs of one time step, given the weighted sums that go into the gates."""
    i, ci, f, o = gates.reshape(len(cs), 4, cs.shape[1]).swapaxes(0, 1)
    if peepholes:
        i, f = i + cs * peepholes[0], f + cs * peepholes[1]
    i, f, ci = logistic(i, xp=xp), logistic(f + forget, xp=xp), xp.tanh(ci)
    cs = ci * i + cs * f
    if clip > 0:
        cs = cs.clip(-clip, clip)
    o, co = logistic(o + cs * peepholes[2] if peepholes else o, xp=xp), xp.tanh(cs)
    return [i, cs, f, o, ci, co, co * o]


@builtin(
    "LSTMBlockCell",
    inputs=_LSTM_INPUTS,
    outputs=_LSTM_OUTPUTS,
    attrs=_LSTM_ATTRS,
    shape_fn=lambda c: _set_outputs(c, _lstm_dims(_input_shapes(c))),
    cost=lambda inputs, output: _cost(inputs[3], output),
)
def _lstm_cell(
    *inputs: Array, xp: ModuleType, forget_bias: float, cell_clip: float, use_peephole: bool
) -> list[Any]:
    _lstm_dims([Shape(array.shape) for array in inputs])
    x, cs, h, w, *peepholes, b = map(widened, inputs)
    gates = xp.hstack([x, h]) @ w + b
    results = _lstm_step(xp, gates, cs, peepholes if use_peephole else [], forget_bias, cell_clip)
    return [result.astype(inputs[0].dtype, copy=False) for result in results]


def _sequence_dims(limit: list[int] | None, x: Shape, *others: Shape) -> list[Dim]:
    steps = with_layout(x, "x", "TNC")[0]
    if limit and (limit[0] < 0 or (isinstance(steps, int) and limit[0] > steps)):
        raise InvalidArgumentError(f"seq_len_max must be from 0 to {d.show(steps)}, not {limit[0]}")
    return [steps, *_lstm_dims([x[1:], *others])]


@builtin(
    "BlockLSTM",
    inputs=["seq_len_max: int64", *_LSTM_INPUTS],
    outputs=_LSTM_OUTPUTS,
    attrs=_LSTM_ATTRS,
    shape_fn=lambda c: _set_outputs(
        c, _sequence_dims(known_ints(c, 0, "seq_len_max", 0), *_input_shapes(c)[1:])
    ),
    host_memory=["seq_len_max"],
    cost=lambda inputs, output: _cost(inputs[4], output),
)
def _lstm_sequence(
    limit: Array,
    *inputs: Array,
    xp: ModuleType,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Any]:
    """Run the cell for `limit` time steps. The outputs for later time steps are zero."""
    (steps,) = ints(limit, "seq_len_max", 0)
    shape = _sequence_dims([steps], *[Shape(array.shape) for array in inputs])
    x, cs, h, w, *peepholes, b = map(widened, inputs)
    outputs = [xp.zeros(shape, inputs[0].dtype) for _ in _LSTM_OUTPUTS]
    from_input, from_state = w[: x.shape[2]], w[x.shape[2] :]
    for step, weighted in enumerate(xp.tensordot(x[:steps], from_input, 1)):
        # `b` is added last, or it would be lost in two large terms that cancel.
        gates = weighted + h @ from_state + b
        results = _lstm_step(
            xp, gates, cs, peepholes if use_peephole else [], forget_bias, cell_clip
        )
        cs, h = results[1], results[-1]
        for output, result in zip(outputs, results, strict=True):
            output[step] = result
    return outputs


def _gru_dims(shapes: Sequence[Shape]) -> list[Dim]:
    x, h, w_ru, w_c, b_ru, b_c = shapes
    batch, cells, rows = _state_dims(x, h, b_c, 1)
    gates = d.multiply(cells, 2)
    _require(w_ru=(w_ru, [rows, gates]), w_c=(w_c, [rows, cells]))
    _require(b_ru=(b_ru, [gates]), b_c=(b_c, [cells]))
    return [batch, cells]


@builtin(
    "GRUBlockCell",
    inputs=[f"{name}: T" for name in ("x", "h_prev", "w_ru", "w_c", "b_ru", "b_c")],
    outputs=["r: T", "u: T", "c: T", "h: T"],
    attrs=["T: {float32}"],
    shape_fn=lambda c: _set_outputs(c, _gru_dims(_input_shapes(c))),
    cost=lambda inputs, output: _cost(inputs[2], output),
)
def _gru_cell(*inputs: Array, xp: ModuleType) -> list[Any]:
    _gru_dims([Shape(array.shape) for array in inputs])
    x, h, w_ru, w_c, b_ru, b_c = inputs
    reset, update = (logistic(s, xp=xp) for s in xp.hsplit(xp.hstack([x, h]) @ w_ru + b_ru, 2))
    candidate = xp.tanh(xp.hstack([x, h * reset]) @ w_c + b_c)
    return [reset, update, candidate, update * (h - candidate) + candidate]
