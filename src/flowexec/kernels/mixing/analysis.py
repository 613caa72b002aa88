"""Decide whether a batched body mixes rows, trying every rank that its tensors could have."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from flowexec.core.types import dims as d
from flowexec.core.types.shapes import Shape
from flowexec.graph.feedable import node_relying_on
from flowexec.graph.subgraph import Subgraph, all_nodes
from flowexec.graph.tensor import Tensor
from flowexec.kernels.mixing import control
from flowexec.kernels.mixing.interpreter import AlwaysFails, Interpreter, NeverRuns, Refused
from flowexec.kernels.mixing.site import NeedsRank
from flowexec.kernels.mixing.values import (
    COUNT,
    PADDED_NAME,
    Mixed,
    Rows,
    Shared,
    Value,
    untraceable,
)

# Loops within loops, and tensors of unknown rank, each multiply the work. This bounds it.
_VISITS_PER_NODE = 1000
# No rule tells apart ranks beyond this, or beyond the highest that the body mentions.
_LEAST_TOP_RANK = 5


def find_mixing(body: Subgraph, joined: int, padded: Collection[str]) -> Mixed | None:
    """Return the node that keeps `body` from being batched, with the reason, or None.

    The first `joined` inputs have rows. `padded` names the sizes that calls are padded along.
    """
    nodes = list(all_nodes(body))
    ranks = (tensor.shape.rank or 0 for node in nodes for tensor in node.outputs)
    top_rank = max(_LEAST_TOP_RANK, max(ranks) + 1)
    visits = iter(range(_VISITS_PER_NODE * len(nodes)))
    sizes = {name: d.named(f"{PADDED_NAME}:{name}") for name in padded}
    trials: list[dict[Tensor, int]] = [{}]
    failures: list[Mixed] = []
    has_passed = False
    while trials:
        trial = trials.pop()
        try:
            _check(Interpreter(trial, sizes, visits, control.RULES), body, joined)
            has_passed = True
        except NeedsRank as need:
            trials += [{**trial, need.tensor: rank} for rank in range(top_rank, 0, -1)]
        except AlwaysFails as failure:
            failures.append(failure.verdict)
        except Refused as refusal:
            names = ", ".join(f"{x.node.name!r} has rank {rank}" for x, rank in trial.items())
            hint = f" (if {names}; give it a shape to rule that out)" if trial else ""
            return dataclasses.replace(refusal.verdict, reason=refusal.verdict.reason + hint)
        except NeverRuns:
            return None
    return None if has_passed else failures[0]


def _check(interpreter: Interpreter, body: Subgraph, joined: int) -> None:
    """Interpret `body` once, and raise `Refused` unless each result has its rows on axis 0."""
    inputs: list[Value] = [
        Rows(
            x.shape
            and Shape([COUNT, *(d.substitute(size, interpreter.padded) for size in x.shape[1:])]),
            0,
        )
        if index < joined and x.shape.rank != 0
        # A step may feed a constant another value, unless a shape was inferred from it.
        else Shared(x.shape, x._facts.value if node_relying_on(x) else None)
        for index, x in enumerate(body.inputs)
    ]
    for tensor, value in zip(body.outputs, interpreter.run(body, inputs), strict=True):
        if isinstance(value, Mixed):
            raise Refused(value)
        if not isinstance(value, Rows) or value.axis:
            reason = "it is a result, but its first axis is not the batch axis"
            raise Refused(Mixed(tensor.node, reason))
        # Each run checks that a result has as many rows as the batch, which makes this factor 1.
        interpreter.assumed.pop(d.multiply(value.outer, value.inner), None)
    for node in interpreter.assumed.values():
        why = "the size of a row is not known to be a multiple of the other sizes"
        raise Refused(Mixed(node, untraceable(why)))
