"""These rules build If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.formats.onnx.bodies import Body
from flowexec.formats.onnx.rules.lists import as_tensor, like
from flowexec.formats.onnx.rules.loops import free_name, loop
from flowexec.formats.onnx.rules.operands import (
    constant_list,
    constant_value,
    larger,
    moved,
    scalar,
    size,
)
from flowexec.formats.onnx.rules.table import Blocked, Site, rule
from flowexec.graph.building import add_node, current_graph
from flowexec.graph.scopes import scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control.branches import add_if
from flowexec.kernels.control.checks import assert_that
from flowexec.kernels.control.subgraph_ops import in_current_graph


def branch(name: str, condition: Tensor, *makers: Callable[[], Sequence[Any]]) -> list[Any]:
    """Add an If whose then and else branches the two `makers` build, and return its results.

    If the condition is constant, only the branch that it takes is built. A branch may be meant for
    other shapes than the model has, so one that cannot be built fails only the steps that take it.
    """
    if (condition_value := constant_value(condition)) is not None:
        return list(makers[not condition_value.item()]())
    graphs = [Subgraph(current_graph(), f"{name}/{role}/") for role in ("then", "else")]
    outcomes = list(map(_built, graphs, makers))
    if any(isinstance(x, Blocked) for x in outcomes):
        raise Blocked
    sound = [x for x in outcomes if isinstance(x, list)]
    if not sound:
        raise outcomes[0]  # type: ignore[misc]
    if [x.dtype for x in sound[0]] != [x.dtype for x in sound[-1]]:
        raise InvalidArgumentError(
            "its branches differ in the number or the dtypes of their results"
        )
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            graphs[index] = _failing(graphs[index].prefix, outcome, graphs[1 - index].outputs)
    with scope_with(prefix=""):
        node = add_if(scalar(condition), [], graphs[0], graphs[1], name)
    return list(map(like, sound[0], node.outputs))


def _built(graph: Subgraph, make: Callable[[], Sequence[Any]]) -> list[Any] | Exception:
    """Build a branch in `graph`, and return its results or the error that stopped it."""
    try:
        with graph.building():
            results = list(make())
            graph.outputs = list(map(as_tensor, results))
    except (InvalidArgumentError, Blocked) as error:
        return error
    return results


def _failing(prefix: str, error: Exception, results: Sequence[Tensor]) -> Subgraph:
    """Return a branch that fails with `error`, and whose outputs have the types of `results`."""
    graph = Subgraph(current_graph(), prefix)
    message = f"this branch cannot run: {error}"
    with graph.building(), graph.control_dependencies([assert_that(False, message)]):
        for x in results:
            unset = add_node("PlaceholderWithDefault", np.empty(0, x.dtype), shape=None)
            graph.outputs.append(add_node("EnsureShape", unset, shape=x.shape))
    return graph


def choose(index: Tensor, count: int, make: Callable[[int], Tensor], first: int = 0) -> Tensor:
    """Return `make(index)` for an `index` below `count` that is known only in the run, by nested
    Ifs.
    """
    if first == count - 1:
        with index.graph.control_dependencies([assert_that(index == first, "no choice is", index)]):
            return add_node("Identity", make(first))
    makers = lambda: [make(first)], lambda: [choose(index, count, make, first + 1)]
    return branch(free_name("If"), index == first, *makers)[0]  # type: ignore[no-any-return]


@rule("If")
def _if(condition: Tensor, *, then_branch: Body, else_branch: Body, site: Site) -> list[Any]:
    makers = (functools.partial(site.build, body, []) for body in (then_branch, else_branch))
    return branch(site.name, condition, *makers)


@rule("Loop")
def _loop(
    most: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Any,
    body: Body,
    site: Site,
) -> list[Any]:
    """Build a Loop. As in ONNX Runtime, the body's condition ends it even if the node is given
    none.
    """
    count = None if most is None else larger(scalar(most), 0)

    def step(index: Tensor, variables: list[Any]) -> tuple[Tensor | None, list[Any], list[Tensor]]:
        # Older exporters declare the counter and the condition as vectors of one element.
        given = zip(body.inputs, [index, in_current_graph(True)], strict=False)
        counters = [x[None] if name in body.vector_inputs else x for name, x in given]
        keep_going, *results = site.build(body, [*counters, *variables])
        if most is None and condition is None and constant_list(keep_going) == [True]:
            raise InvalidArgumentError("it has neither a count nor a condition, so would never end")
        return scalar(keep_going), results[: len(initial)], results[len(initial) :]

    first = None if condition is None else scalar(condition)
    seen = site.invariants.setdefault(body, [])
    values, collected = loop(site.name, step, initial, count, first, seen)
    return [*values, *(x.stacked() for x in collected)]


def scan(
    name: str,
    step: Callable[[list[Any], list[Tensor]], Sequence[Any]],
    initial: Sequence[Any],
    sequences: Sequence[Tensor],
    seen: Any = None,
) -> list[Any]:
    """Add a loop over the rows of `sequences`, and return the final states and the stacked outputs.

    `step` takes the states and a row of each sequence. It returns the next states, followed by a
    row of each output.
    """

    def advance(index: Tensor, states: list[Any]) -> tuple[None, list[Any], list[Tensor]]:
        results = list(step(states, [add_node("GatherV2", x, index, 0) for x in sequences]))
        return None, results[: len(initial)], results[len(initial) :]

    lengths = [size(x, 0) for x in sequences]
    # The loop runs to the longest length, so that the gather refuses any shorter sequence.
    states, collected = loop(name, advance, initial, functools.reduce(larger, lengths), seen=seen)
    return [*states, *(x.stacked() for x in collected)]


def reversed_rows(x: Tensor, is_wanted: int) -> Tensor:
    return add_node("ReverseV2", x, [0]) if is_wanted else x


@rule("Scan")
def _scan(
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    site: Site,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    def one(name: str, given: Sequence[Tensor]) -> list[Any]:
        initial, sequences = given[:-num_scan_inputs], list(given[-num_scan_inputs:])
        for index, axis in enumerate(scan_input_axes):
            sequences[index] = moved(sequences[index], axis, 0)
        for index, direction in enumerate(directions or scan_input_directions):
            sequences[index] = reversed_rows(sequences[index], direction)
        seen = site.invariants.setdefault(body, [])
        results = scan(
            name, lambda states, rows: site.build(body, [*states, *rows]), initial, sequences, seen
        )
        for index, direction in enumerate(scan_output_directions, len(initial)):
            results[index] = reversed_rows(results[index], direction)
        for index, axis in enumerate(scan_output_axes, len(initial)):
            results[index] = moved(results[index], 0, axis)
        return results

    if site.version > 8:
        return one(site.name, inputs)
    # In opset 8, every input has a batch axis first.
    if inputs[0] is not None:
        raise UnimplementedError("its sequence_lens is not supported")
    return scan(site.name, lambda _, rows: one(free_name("While"), rows), [], inputs[1:])
