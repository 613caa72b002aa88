"""A long `while_loop` with a small body, as in a recurrent model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from peers import XLA
from rows import Row, race

import flowexec as fx

TURNS, WIDTH = 10_000, 32


def recurrence() -> Iterator[Row]:
    import tensorflow as tf

    random = np.random.default_rng(0)
    # With weights this small, rounding errors fade, so the results can be compared.
    weights = random.standard_normal((WIDTH, WIDTH), np.float32) / 16
    data = random.standard_normal((1, WIDTH), np.float32)

    def model(m: Any, x: Any) -> list[Any]:
        def turn(i: Any, h: Any) -> tuple[Any, Any]:
            return i + 1, m.tanh(h @ weights + x)

        return list(m.while_loop(lambda i, h: i < TURNS, turn, (0, m.zeros_like(x))))

    with fx.Graph() as graph:
        x = fx.placeholder(data.dtype, data.shape)
        ours = fx.Session(graph).compile(model(fx, x), [x])
    tensor = tf.constant(data)
    function = tf.function(lambda x: model(tf, x), jit_compile=True, autograph=False)
    theirs = function.get_concrete_function(tensor)
    work = f"`while_loop` of {TURNS:,} turns of `tanh(h @ w + x)` on 1×{WIDTH}"
    yield from race(work, lambda: ours(data), {XLA: lambda: theirs(tensor)}, {XLA: 1})
