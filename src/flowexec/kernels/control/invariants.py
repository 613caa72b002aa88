"""Finding the sizes that a loop does not change.

A body is built once, with what its variables are sure to keep. Inference then runs over it again,
assuming that every other size stays as it starts, and drops the assumptions that the body breaks.
"""

from __future__ import annotations

from collections.abc import Sequence

from flowexec.core import dims as d
from flowexec.core.dims import Dim, Symbolic
from flowexec.core.errors import OpError
from flowexec.core.facts import Facts, ListFacts, Tracker, common_facts
from flowexec.core.shapes import Shape
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

# Each round drops an assumption. A body that needs more rounds keeps the shapes it was built with.
_MAX_ROUNDS = 8


def tighten(inputs: Sequence[Tensor], test: Subgraph, body: Subgraph) -> None:
    """Give the tensors of a loop's finished subgraphs the sizes that hold in every iteration."""
    built = [x._facts for x in body.inputs]
    starts = [x._facts for x in inputs]
    assumed = list(map(_assumption, starts, built))
    lasting = _names(starts)
    for _ in range(_MAX_ROUNDS):
        parameters = list(map(_parameter, assumed, built))
        if all(a is b for a, b in zip(parameters, built, strict=True)):
            return
        try:
            inferred = body.infer_again(parameters)
            results = inferred.facts_of(body.outputs)
            kept = list(map(_surviving, assumed, results, [lasting] * len(results)))
            if kept == assumed:
                test.infer_again(parameters).apply()
                inferred.apply()
                return
        except OpError:  # The first iteration would fail, which the run will say.
            return
        assumed = kept


def _assumption(start: Facts, built: Facts) -> Facts | None:
    """Return what a variable starts as, or None if the body was built with all that is known."""
    if built is start or built.value is not None:
        return None
    return Facts(start.dtype, (start.tracked or start).shape, None, start.items)


def _parameter(assumed: Facts | None, built: Facts) -> Facts:
    """Return a parameter's facts, with the assumed sizes in the place of its unknown ones."""
    if assumed is None:
        return built
    before = shape = (built.tracked or built).shape
    if not shape:
        shape = assumed.shape
    elif assumed.shape.rank == shape.rank:
        shape = Shape(map(_filled, shape, assumed.shape))
    if shape == before and assumed.items == built.items:
        return built
    return Tracker().with_shape(built.dtype, shape, assumed.items)


def _filled(built: Dim, assumed: Dim) -> Dim:
    return assumed if assumed is not None and d.is_unknown(built) else built


def _surviving(assumed: Facts | None, result: Facts, lasting: set[str]) -> Facts | None:
    if assumed is None:
        return None
    kept = common_facts(assumed, result)
    if kept.items is None or not kept.items.held:
        return kept
    # A name that comes from within the body may have another size for each item.
    passing = dict.fromkeys(kept.items.held.names - lasting)
    held = Shape([d.substitute(size, passing) for size in kept.items.held])
    return kept._replace(items=kept.items._replace(held=held))


def _names(inputs: Sequence[Facts]) -> set[str]:
    """Return the names that a loop's inputs bring, each of which is one size throughout."""
    sizes: list[object] = []
    for facts in inputs:
        dtype, shape, value, items, _ = facts.tracked or facts
        length, held, declared = items or ListFacts()
        sizes += [*(shape.dims or ()), length, *(held or ())]
        sizes += declared if isinstance(declared, tuple) else ()
        sizes += value.ravel().tolist() if value is not None and value.dtype != dtype else ()
    return {name for size in sizes if isinstance(size, Symbolic) for name in size.names}
