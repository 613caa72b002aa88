"""This module has what MapRows and Batched share.

The body of either op gets rows of some inputs, and the other inputs whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.control import ControlKernel
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.facts import names_in
from flowexec.core.types.shapes import Shape, restricted_to_names
from flowexec.core.types.structure import flatten
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.define import builtin_class

_Result_co = TypeVar("_Result_co", covariant=True)


class OfSeveral(Protocol[_Result_co]):
    """A function of two or more tensors. To a type checker, a lambda of one never matches it."""

    def __call__(self, a: Tensor, b: Tensor, /, *others: Any, **keywords: Any) -> _Result_co: ...


class RowsKernel(ControlKernel):
    """A kernel whose body gets rows of the inputs `Trows`, and the other inputs unchanged."""

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        return {index: index for index in range(len(attrs["Trows"]), len(attrs["body"].inputs))}


def row_count(shapes: Iterable[Shape]) -> d.Dim:
    """Return the size of the first axis, on which all of `shapes` must agree."""
    count: d.Dim = None
    for shape in shapes:
        if shape.rank == 0:
            raise InvalidArgumentError("a scalar has no rows to map over")
        if d.provably_differ(count, shape[0]):
            raise InvalidArgumentError(f"one tensor has {count} rows, but another has {shape[0]}")
        count = d.most_precise(count, shape[0])
    return count


def row_shapes(body: Subgraph) -> list[Shape]:
    """Return the shape of one row of each of a map's results, valid even if it has no rows.

    A size such as `(h-1)//2` is negative where the body would fail. With no rows the body does not
    run, so such a size is clamped to 0.
    """
    axes = input_sizes(body)

    def stated(size: d.Dim) -> d.Dim:
        return size if size in axes or d.is_polynomial(size) else d.positive_part(size)

    return [shape and Shape(map(stated, shape)) for shape in _stable_shapes(body)]


def input_sizes(body: Subgraph) -> set[d.Dim]:
    """Return the sizes of the axes of a body's inputs."""
    return {size for x in body.inputs for size in x.shape.dims or ()}


def _stable_shapes(body: Subgraph) -> list[Shape]:
    """Return the shapes that a body's results have in every run of it within a step."""
    # A name that comes from within the body holds for one run of it only.
    stable_names = names_in(x._facts for x in body.inputs)
    return [restricted_to_names(result.shape, stable_names) for result in body.outputs]


def define_op(
    name: str, kernel: type[ControlKernel], *attrs: str | AttrDef, one_at_a_time: bool
) -> None:
    """Register an op whose body gets rows of some inputs.

    If the body takes its rows `one_at_a_time`, the op's outputs gain an axis for the rows.
    Otherwise the body's results have that axis already.
    """

    def shape_fn(c: InferenceContext) -> None:
        dtypes, body = c.get_attr("Trows"), c.get_attr("body")
        subgraph_ops.check_signature(
            c, "body", dtypes + c.get_attr("Tcaptured"), c.get_attr("Tout")
        )
        subgraph_ops.note_values_relied_on(c, "body", kernel.passed_on(c._attrs))
        shapes = map(c.input, range(len(dtypes)))
        count = row_count(shape for shape in shapes if one_at_a_time or shape.rank != 0)
        for index, shape in enumerate(row_shapes(body) if one_at_a_time else _stable_shapes(body)):
            if shape.dims is not None:
                c.set_output(index, [count, *(shape if one_at_a_time else shape[1:])])

    builtin_class(
        name,
        inputs=["rows: Trows", "captured: Tcaptured"],
        outputs=["output: Tout"],
        attrs=[
            "Trows: list(type) >= 1",
            "Tcaptured: list(type)",
            "Tout: list(type)",
            "body: func",
            *attrs,
        ],
        shape_fn=shape_fn,
    )(kernel)


def build_body(
    body: Subgraph, fn: Callable[..., Any], parameters: Sequence[Tensor]
) -> Callable[[Node], Any]:
    """Call `fn(*parameters)`, and make what it returns the results of `body`, which is being built.

    Return a function that takes the node which holds `body`, and puts its outputs in the structure
    that `fn` returned.
    """
    leaves: list[Any] = []
    rebuild = flatten(subgraph_ops.call("fn", fn, *parameters), leaves)
    body.outputs = [
        subgraph_ops.in_current_graph(leaf) for leaf in leaves if not isinstance(leaf, Node)
    ]
    body.targets = [
        leaf for leaf in leaves if isinstance(leaf, Node) and body._control_input_for(leaf)
    ]

    def results(node: Node) -> Any:
        outputs = iter(node.outputs)
        return rebuild(node if isinstance(leaf, Node) else next(outputs) for leaf in leaves)

    return results
