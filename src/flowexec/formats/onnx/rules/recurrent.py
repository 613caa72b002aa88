"""These rules build RNN, GRU and LSTM. The input is multiplied by its weights once, before the
loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.rules import elementwise
from flowexec.formats.onnx.rules.control import reversed_rows, scan
from flowexec.formats.onnx.rules.loops import free_name
from flowexec.formats.onnx.rules.operands import (
    Size,
    cast,
    count_to,
    plus,
    size,
    transposed,
    vector,
)
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs
from flowexec.kernels.math.magnitudes import clip as clipped

_Activation = Callable[[Tensor], Tensor]

# Each activation's function and the defaults of its parameters, by its name in lower case.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    **{
        op.lower(): (functools.partial(add_node, op), {})
        for op in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
    },
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "elu": (elementwise.elu, {"alpha": 1}),
    "hardsigmoid": (elementwise.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (functools.partial(add_node, "LeakyRelu"), {"alpha": 0.01}),
    "scaledtanh": (
        lambda x, alpha, beta: alpha * add_node("Tanh", beta * x),
        {"alpha": 1, "beta": 1},
    ),
    "thresholdedrelu": (elementwise.thresholded_relu, {"alpha": 1}),
}


# A function that multiplies a tensor by the weights of one direction.
Matrix = Callable[..., Tensor]
RECURRENT_ATTRS = "direction activation_alpha activation_beta activations clip layout"


def _by_direction(weights: Tensor) -> Callable[[int], Matrix]:
    """Return a function that gives the `Matrix` for a direction's index."""

    def matrix(index: int) -> Matrix:
        whole = weights[index]

        def times(x: Tensor, rows: slice | None = None) -> Tensor:
            return matmul(x, whole if rows is None else whole[rows], transpose_b=True)

        return times

    return matrix


@dataclass
class _Direction:
    """The recurrent weights and the activations of one direction."""

    index: int
    recurrence: Matrix
    bias: Tensor | None
    activations: list[_Activation]
    limit: float | None

    def recur(self, h: Tensor) -> Tensor:
        """Return the hidden state's contribution to all the gates."""
        return plus(self.recurrence(h), self.bias)

    def recur_for(self, rows: slice, h: Tensor) -> Tensor:
        """Return the hidden state's contribution to the gates in `rows` of the weights."""
        return plus(self.recurrence(h, rows), None if self.bias is None else self.bias[rows])

    def gate(self, which: int, x: Tensor) -> Tensor:
        """Clip `x`, and apply the activation with the index `which`."""
        if self.limit is not None:
            x = clipped(x, -self.limit, self.limit)
        return self.activations[which](x)


# A cell returns the next states, given a direction, the input's contribution to the gates, and the
# current states.
_Cell = Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]]


class _Layer(NamedTuple):
    """The inputs that RNN, GRU and LSTM share. `width` is the hidden size."""

    x: Tensor
    weights: Callable[[int], Matrix]
    recurrence: Callable[[int], Matrix]
    width: Size
    biases: Tensor | None
    lengths: Tensor | None


def activations_named(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    """Yield the activations `names`. Each that has an alpha or a beta takes the next of those
    given.
    """
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise InvalidArgumentError(f"there is no activation {name!r}")
        fn, defaults = _ACTIVATIONS[name.lower()]
        yield functools.partial(fn, **{key: next(given[key], x) for key, x in defaults.items()})


def _recurrent(
    cell: _Cell,
    usual: list[str],
    layer: _Layer,
    initial: Sequence[Tensor | None],
    *,
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """Run `cell` in each direction, and return the op's outputs. `usual` names the default
    activations.
    """
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = list(activations_named(activations or usual * 2, activation_alpha, activation_beta))
    x = layer.x
    if layout:
        x = transposed(x, [1, 0, 2])
        initial = [None if y is None else transposed(y, [1, 0, 2]) for y in initial]
    zeros = add_node("Fill", vector([size(x, 1), layer.width]), np.zeros((), x.dtype))
    runs = []
    for index, is_backward in enumerate(backwards):
        input_bias = state_bias = None
        if layer.biases is not None:
            input_bias, state_bias = add_outputs("Split", 0, layer.biases[index], num_split=2)
        own_functions = functions[index * len(usual) :][: len(usual)]
        part = _Direction(index, layer.recurrence(index), state_bias, own_functions, clip)
        gates = plus(layer.weights(index)(x), input_bias)
        states = [zeros if y is None else y[index] for y in initial]
        runs.append(_run(functools.partial(cell, part), gates, states, layer.lengths, is_backward))
    outputs, *finals = zip(*runs, strict=True)
    y = stack(outputs, 1)
    return [transposed(y, [2, 0, 1, 3]) if layout else y, *(stack(last, layout) for last in finals)]


def _run(
    cell: Callable[[Tensor, list[Tensor]], list[Tensor]],
    gates: Tensor,
    initial: list[Tensor],
    lengths: Tensor | None,
    is_backward: bool,
) -> list[Tensor]:
    """Return the outputs of all time steps, then the final states. A row past its length keeps its
    state.
    """
    sequences = [gates]
    if lengths is not None:
        sequences.append((count_to(size(gates, 0))[:, None] < cast(lengths, "int64"))[..., None])

    def step(states: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
        after = cell(rows[0], states)
        if lengths is None:
            return [*after, after[0]]
        is_running = rows[1]
        kept = [where(is_running, new, old) for new, old in zip(after, states, strict=True)]
        return [*kept, where(is_running, after[0], 0)]

    # The states take the input's batch size, so that inference sees that the loop preserves it.
    shape = vector([size(gates, 1), size(initial[0], 1)])
    starts = [x if x.shape[0] == gates.shape[1] else add_node("Reshape", x, shape) for x in initial]
    ordered = [reversed_rows(x, is_backward) for x in sequences]
    *last, outputs = scan(free_name("While"), step, starts, ordered)
    if lengths is not None:
        last = [where((lengths > 0)[:, None], x, 0) for x in last]
    return [reversed_rows(outputs, is_backward), *last]


_rule = functools.partial(rule, ignore="hidden_size", passed_on=RECURRENT_ATTRS)


@_rule("RNN")
def _rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **attrs: Any
) -> list[Tensor]:
    def cell(part: _Direction, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [part.gate(0, gates + part.recur(states[0]))]

    layer = _Layer(x, _by_direction(w), _by_direction(r), size(r, 2), b, lengths)
    return _recurrent(cell, ["Tanh"], layer, [h], **attrs)


@_rule("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int,
    **attrs: Any,
) -> list[Tensor]:
    def cell(part: _Direction, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        (before,), edge = states, 2 * size(r, 2)
        if linear_before_reset:
            recurred = part.recur(before)
        else:
            recurred = part.recur_for(slice(edge), before)
        both = part.gate(0, gates[:, :edge] + recurred[:, :edge])
        update, reset = add_outputs("Split", 1, both, num_split=2)
        if linear_before_reset:
            remembered = reset * recurred[:, edge:]
        else:
            remembered = part.recur_for(slice(edge, None), reset * before)
        return [(1 - update) * part.gate(1, gates[:, edge:] + remembered) + update * before]

    layer = _Layer(x, _by_direction(w), _by_direction(r), size(r, 2), b, lengths)
    return _recurrent(cell, ["Sigmoid", "Tanh"], layer, [h], **attrs)


@_rule("LSTM")
def _lstm(
    x: Tensor, w: Tensor, r: Tensor, *inputs: Any, input_forget: int, **attrs: Any
) -> list[Tensor]:
    matrices = _by_direction(w), _by_direction(r)
    return lstm(x, *matrices, size(r, 2), *inputs, input_forget=input_forget, **attrs)


def lstm(
    x: Tensor,
    w: Callable[[int], Matrix],
    r: Callable[[int], Matrix],
    width: Size,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **attrs: Any,
) -> list[Tensor]:
    def cell(part: _Direction, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        parts = add_outputs("Split", 1, gates + part.recur(states[0]), num_split=4)

        def gate(which: int, memory: Tensor) -> Tensor:
            if peepholes is None:
                return part.gate(0, parts[which])
            weight = add_outputs("Split", 0, peepholes[part.index], num_split=3)[which]
            return part.gate(0, parts[which] + weight * memory)

        entering = gate(0, states[1])
        kept = 1 - entering if input_forget else gate(2, states[1])
        memory = kept * states[1] + entering * part.gate(1, parts[3])
        return [gate(1, memory) * part.activations[2](memory), memory]

    layer = _Layer(x, w, r, width, b, lengths)
    return _recurrent(cell, ["Sigmoid", "Tanh", "Tanh"], layer, [h, c], **attrs)
