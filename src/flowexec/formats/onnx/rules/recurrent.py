"""Rules for RNN, GRU and LSTM. The input's share of the gates is one product, before the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.formats.onnx.rules import elementwise
from flowexec.formats.onnx.rules.control import reversed_rows, scan
from flowexec.formats.onnx.rules.lists import free_name
from flowexec.formats.onnx.rules.operands import cast, count_to, size, transposed, vector
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import stack
from flowexec.kernels.array.selecting import where
from flowexec.kernels.builders import add_outputs
from flowexec.kernels.math.magnitudes import clip as clipped

_Activation = Callable[[Tensor], Tensor]

# By name: the function, and the defaults of the parameters that it takes.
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


@dataclass
class _Direction:
    """The weights and the activations of one direction. The biases are None if there are none."""

    index: int
    recurrence: Tensor
    recurrence_bias: Tensor | None
    activations: list[_Activation]
    limit: float | None

    def recur(self, h: Tensor, rows: slice = slice(None)) -> Tensor:
        whole = rows == slice(None)
        y = matmul(h, self.recurrence if whole else self.recurrence[rows], transpose_b=True)
        return y if self.recurrence_bias is None else y + self.recurrence_bias[rows]

    def gate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](
            x if self.limit is None else clipped(x, -self.limit, self.limit)
        )


# Given a direction, the input's share of the gates and the states, it returns the next states.
_Cell = Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]]


def activations_named(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    """Each activation that takes a parameter takes the next of those given."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise InvalidArgumentError(f"there is no activation {name!r}")
        fn, defaults = _ACTIVATIONS[name.lower()]
        yield functools.partial(fn, **{key: next(given[key], x) for key, x in defaults.items()})


def _recurrent(
    cell: _Cell,
    usual: list[str],
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    *,
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    layout: int = 0,
) -> list[Tensor]:
    x, weights, recurrence, biases, lengths = inputs
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = list(activations_named(activations or usual * 2, activation_alpha, activation_beta))
    x = transposed(x, [1, 0, 2]) if layout else x
    zeros = add_node("Fill", vector([size(x, 1), size(recurrence, 2)]), np.zeros((), x.dtype))
    runs = []
    for index, is_backward in enumerate(backwards):
        own, other = (
            (None, None) if biases is None else add_outputs("Split", 0, biases[index], num_split=2)
        )
        ours = functions[index * len(usual) :][: len(usual)]
        part = _Direction(index, recurrence[index], other, ours, clip)
        gates = matmul(x, weights[index], transpose_b=True)
        states = [zeros if y is None else y[:, index] if layout else y[index] for y in initial]
        runs.append(
            _run(
                functools.partial(cell, part),
                gates if own is None else gates + own,
                states,
                lengths,
                is_backward,
            )
        )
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
    """Return each step's output, then the last states. A row past its length keeps its state."""
    sequences = [gates]
    if lengths is not None:
        sequences.append((count_to(size(gates, 0))[:, None] < cast(lengths, "int64"))[..., None])

    def step(states: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
        after = cell(rows[0], states)
        if lengths is None:
            return [*after, after[0]]
        return [
            *(where(rows[1], *pair) for pair in zip(after, states, strict=True)),
            where(rows[1], after[0], 0),
        ]

    # The states take the batch size of the input, so that the loop can be seen to keep it.
    shape = vector([size(gates, 1), size(initial[0], 1)])
    starts = [x if x.shape[0] == gates.shape[1] else add_node("Reshape", x, shape) for x in initial]
    ordered = [reversed_rows(x, is_backward) for x in sequences]
    *last, outputs = scan(free_name("While"), step, starts, ordered)
    if lengths is not None:
        last = [where((lengths > 0)[:, None], x, 0) for x in last]
    return [reversed_rows(outputs, is_backward), *last]


_rule = functools.partial(
    rule,
    ignore="hidden_size",
    passed_on="direction activation_alpha activation_beta activations clip layout",
)


@_rule("RNN")
def _rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **attrs: Any
) -> list[Tensor]:
    def cell(part: _Direction, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [part.gate(0, gates + part.recur(states[0]))]

    return _recurrent(cell, ["Tanh"], [x, w, r, b, lengths], [h], **attrs)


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
        recurred = part.recur(before) if linear_before_reset else part.recur(before, slice(edge))
        update, reset = add_outputs(
            "Split", 1, part.gate(0, gates[:, :edge] + recurred[:, :edge]), num_split=2
        )
        if linear_before_reset:
            remembered = reset * recurred[:, edge:]
        else:
            remembered = part.recur(reset * before, slice(edge, None))
        return [(1 - update) * part.gate(1, gates[:, edge:] + remembered) + update * before]

    return _recurrent(cell, ["Sigmoid", "Tanh"], [x, w, r, b, lengths], [h], **attrs)


@_rule("LSTM")
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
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

    return _recurrent(cell, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, b, lengths], [h, c], **attrs)
