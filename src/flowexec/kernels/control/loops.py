"""Define While, which repeats one subgraph for as long as another gives true.

As in TensorFlow, the tensors that the subgraphs capture become loop variables that never change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.control import Body, ControlKernel, Schedule, SubgraphRuns
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types import dims as d
from flowexec.core.types.dtypes import Array
from flowexec.core.types.facts import Facts
from flowexec.core.types.shapes import Shape, ShapeLike, as_shape, common_shape
from flowexec.core.types.sizes import Sizes
from flowexec.graph.building import all_or_nothing
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor, TensorLike, type_of
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.control.invariants import tighten
from flowexec.kernels.control.subgraph_ops import Value, in_current_graph, truth
from flowexec.kernels.define import builtin_class

_Tensors = TypeVar("_Tensors", bound=tuple[Tensor, ...])


class _While(ControlKernel):
    """The kernel of While. A variable's invariant is the shape of its parameter in the body.

    Each iteration checks the invariants, unless inference has proved all of them.
    """

    repeats = True

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        body: Subgraph = attrs["body"]
        invariants = [x.shape for x in body.inputs]
        is_proven = all(
            common_shape(common_shape(first, later.shape), invariant) == invariant
            for first, later, invariant in zip(inputs, body.outputs, invariants, strict=True)
        )
        self._invariants = [] if is_proven else invariants
        self.needs_sizes = bodies_need_sizes or not is_proven

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        pairs = zip(attrs["body"].inputs, attrs["body"].outputs, strict=True)
        return {index: index for index, (before, after) in enumerate(pairs) if before is after}

    def run(self, bodies: Mapping[str, Body], inputs: list[Array], sizes: Sizes) -> list[Array]:
        test, body, own_sizes = bodies["cond"], bodies["body"], sizes
        while True:
            if self.needs_sizes:
                own_sizes = self._checked(inputs, sizes.copy())
            if not truth(test(inputs.copy(), own_sizes)[0]):
                self._checked(inputs, sizes)
                return inputs
            inputs = body(inputs, own_sizes)

    def schedule(self, inputs: list[Array], sizes: Sizes) -> Schedule:
        while True:
            own_sizes = self._checked(inputs, sizes.copy())
            [[condition]] = yield SubgraphRuns("cond", [(inputs, own_sizes)])
            if not truth(condition):
                self._checked(inputs, sizes)
                return inputs
            [inputs] = yield SubgraphRuns("body", [(inputs, own_sizes)])

    def _checked(self, values: list[Array], sizes: Sizes) -> Sizes:
        for index, invariant in enumerate(self._invariants):
            try:
                sizes.check(values[index].shape, invariant)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"loop variable {index} broke its invariant: {error}"
                ) from None
        return sizes


def _while_shape(c: InferenceContext) -> None:
    dtypes, passed_on = c.get_attr("T"), _While.passed_on(c._attrs)
    subgraph_ops.check_signature(c, "cond", dtypes, None)
    subgraph_ops.check_signature(c, "body", dtypes, dtypes)
    if len(c.get_attr("cond").outputs) != 1:
        raise InvalidArgumentError("cond must give one tensor")
    for attr in ("cond", "body"):
        subgraph_ops.note_values_relied_on(c, attr, passed_on)
    for index, parameter in enumerate(c.get_attr("body").inputs):
        subgraph_ops.set_output(c, index, parameter._facts)


builtin_class(
    "While",
    inputs=["input: T"],
    outputs=["output: T"],
    attrs=["T: list(type)", "cond: func", "body: func"],
    shape_fn=_while_shape,
)(_While)


def add_while(initial: Sequence[Tensor], test: Subgraph, body: Subgraph, name: str | None) -> Node:
    """Finish two subgraphs that have a parameter for each variable, and add their node."""
    captured = all_captures(test, body)
    test.finish(captured)
    body.finish(captured)
    body.outputs += body.inputs[len(initial) :]
    tighten(inputs := [*initial, *captured], test, body)
    return subgraph_ops.add_subgraph_node("While", [inputs], {"cond": test, "body": body}, name)


@overload
def while_loop(
    cond_fn: Callable[[Tensor], TensorLike],
    body_fn: Callable[[Tensor], TensorLike],
    loop_vars: Value,
    shape_invariants: ShapeLike = None,
    *,
    name: str | None = None,
) -> Tensor: ...


@overload
def while_loop(
    cond_fn: Callable[..., TensorLike],
    body_fn: Callable[..., object],
    loop_vars: _Tensors,
    shape_invariants: Sequence[ShapeLike] | None = None,
    *,
    name: str | None = None,
) -> _Tensors: ...


@overload
def while_loop(
    cond_fn: Callable[..., TensorLike],
    body_fn: Callable[..., object],
    loop_vars: tuple[TensorLike, ...],
    shape_invariants: Sequence[ShapeLike] | None = None,
    *,
    name: str | None = None,
) -> tuple[Tensor, ...]: ...


@overload
def while_loop(
    cond_fn: Callable[..., TensorLike],
    body_fn: Callable[..., object],
    loop_vars: list[Any],
    shape_invariants: Sequence[ShapeLike] | None = None,
    *,
    name: str | None = None,
) -> list[Tensor]: ...


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Sequence[ShapeLike] | ShapeLike = None,
    *,
    name: str | None = None,
) -> Any:
    """Apply `body_fn` to the loop variables while `cond_fn` is true, and return their last values.

    Both functions are called once, now, with the variables as separate arguments. The body returns
    the next values in the same order. A variable keeps its first shape, unless `shape_invariants`
    gives each variable a looser one, written like a placeholder's. A new name in an invariant
    stands for a size that may change.
    """
    is_one = not isinstance(loop_vars, list | tuple)
    with all_or_nothing("While", name, loop_vars):
        subgraph_ops.require_callable(cond_fn=cond_fn, body_fn=body_fn)
        initial = subgraph_ops.arguments(loop_vars, not is_one, "loop_vars")
        is_wrapped = is_one and shape_invariants is not None
        variables = _variables(initial, [shape_invariants] if is_wrapped else shape_invariants)
        test, body = subgraph_ops.new_subgraphs("While", name, "cond", "body")
        with test.building():
            condition = subgraph_ops.call("cond_fn", cond_fn, *map(test.parameter, variables))
            test.outputs = [subgraph_ops.as_condition(condition, "the result of cond_fn")]
        with body.building():
            returned = subgraph_ops.call("body_fn", body_fn, *map(body.parameter, variables))
            body.outputs = _next_values(returned, variables)
        stable_names = {
            x for tensor in (*initial, *all_captures(test, body)) for x in tensor.shape.names
        }
        for index, invariant in enumerate(body.inputs):
            _check_fit(index, "starts as", initial[index], invariant, stable_names)
            _check_fit(
                index, "comes back from body_fn as", body.outputs[index], invariant, stable_names
            )
        results = add_while(initial, test, body, name).outputs[: len(initial)]
    if is_one:
        return results[0]
    return getattr(loop_vars, "_make", type(loop_vars))(results)


def _variables(initial: list[Tensor], invariants: Any) -> list[Facts]:
    """Return the facts of the parameter for each loop variable."""
    if invariants is None:
        return [Facts(x.dtype, x.shape and Shape(map(_invariant_size, x.shape))) for x in initial]
    if not isinstance(invariants, list | tuple) or len(invariants) != len(initial):
        raise InvalidArgumentError(
            f"shape_invariants must list a shape for each of the {len(initial)} loop variables,"
            f" but is {invariants!r}"
        )
    return [Facts(x.dtype, as_shape(shape)) for x, shape in zip(initial, invariants, strict=True)]


def _invariant_size(size: d.Dim) -> d.Dim:
    """Return the size that a variable must keep, or None if it may change, as a slice's may."""
    return size if d.is_polynomial(size) else None


def _next_values(returned: Any, variables: list[Facts]) -> list[Tensor]:
    values = returned if isinstance(returned, list | tuple) else [returned]
    if returned is None or len(values) != len(variables):
        raise InvalidArgumentError(
            f"body_fn must return the {len(variables)} loop variables, but gives {returned!r}"
        )
    return [
        in_current_graph(value, facts.dtype) for value, facts in zip(values, variables, strict=True)
    ]


def _check_fit(
    index: int, when: str, value: Tensor, invariant: Tensor, stable_names: set[str]
) -> None:
    """Refuse a value that cannot fit its invariant, or could fit only while some size is 0.

    Each step checks what is left open here.
    """
    both = f"loop variable {index} must be {type_of(invariant)}, but {when} {type_of(value)}"
    if value.dtype != invariant.dtype:
        raise InvalidArgumentError(f"{both}; nothing is promoted, so use fx.cast")
    if value.shape.dims is None or invariant.shape.dims is None:
        return
    changing = dict.fromkeys(invariant.shape.names - stable_names)
    gaps = [
        d.subtract(size, d.substitute(wanted, changing))
        for size, wanted in zip(value.shape, invariant.shape, strict=False)
    ]
    if value.shape.rank != invariant.shape.rank or any(map(_is_nonzero, gaps)):
        raise InvalidArgumentError(f"{both}; if it may change, say how in shape_invariants")


def _is_nonzero(gap: d.Dim) -> bool:
    """Return whether `gap` is sure not to be 0 as long as every named size is positive."""
    names = gap.names if isinstance(gap, d.Symbolic) else ()
    without_zeros = d.substitute(gap, {name: d.add(d.named(name), 1) for name in names})
    return d.provably_differ(without_zeros, 0)
