"""Trace a Python function: call it once on placeholders, and record the graph that it builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature
from typing import Any

from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.ops.op_def import spec_list
from flowexec.core.ops.specs import parse_arg
from flowexec.core.types.arrays import constant_array, is_one_object
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.dtypes import Array, DType, as_dtype
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.core.types.structure import flatten
from flowexec.functions.definition import Definition
from flowexec.functions.effects import keep_effects
from flowexec.graph.graph import Graph
from flowexec.graph.node import Node, node_error
from flowexec.graph.scopes import empty_scope
from flowexec.graph.size_tensors import size_tensor
from flowexec.graph.subgraph import nodes_needed_by
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.identity import placeholder_with_default
from flowexec.kernels.array.sources import constant, placeholder
from flowexec.kernels.control.subgraph_ops import in_current_graph

Specs = Mapping[str, tuple[DType, Shape]]

_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def parse_specs(specs: Iterable[str]) -> Specs:
    """Return the dtype and the shape of each input, by name."""
    parsed: dict[str, tuple[DType, Shape]] = {}
    for spec in spec_list(specs):
        arg = parse_arg(spec, {})
        if arg.name in parsed:
            raise InvalidArgumentError(f"the input {arg.name!r} has two specs")
        pattern = arg.pattern
        if pattern and pattern.has_ellipsis and (pattern.head or pattern.tail):
            raise InvalidArgumentError(
                f"bad spec {spec!r}: a function's input lists all its dimensions, or has [...]"
                " alone for any shape"
            )
        shape = UNKNOWN if pattern is None or pattern.has_ellipsis else Shape(pattern.head)
        parsed[arg.name] = as_dtype(arg.dtype_name), shape
    return parsed


def trace(fn: Callable[..., Any], specs: Specs) -> tuple[Definition, Signature]:
    """Return the definition of `fn`, and the signature that its calls have."""
    signature = _signature_of(fn)
    name = str(getattr(fn, "__name__", "function")).strip("<>") or "function"
    try:
        places = _places(signature, specs)
        defaults = {
            key: _default(key, place.default, *specs[key])
            for key, place in places.items()
            if place.default is not place.empty
        }
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"function {name!r}: {error}") from None
    with empty_scope(), Graph() as graph:
        inputs = _placeholders({key: specs[key] for key in places}, defaults)
        result = _as_tensors(graph, name, _call(fn, signature, places, inputs), inputs)
    leaves: list[Any] = []
    flatten(result, leaves)
    ends = [x.node if isinstance(x, Tensor) else x for x in leaves if x is not None]
    effects = keep_effects(graph, inputs.values(), ends)
    _refuse_other_placeholders(name, inputs, [*ends, *effects])
    positional = _count_positional(signature, places)
    definition = Definition(
        graph, inputs, result, name=name, defaults=defaults, positional=positional, effects=effects
    )
    return definition, _signature_of_calls(signature, definition)


def _signature_of(fn: Callable[..., Any]) -> Signature:
    if not callable(fn):
        raise InvalidArgumentError(
            f"fx.function decorates a function, not {fn!r}; write @fx.function(inputs=[...])"
        )
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise InvalidArgumentError(
            "fx.function calls its function once, to build nodes, so it cannot be async; put what"
            " waits in an @fx.op, and await the function's run_async"
        )
    if inspect.isgeneratorfunction(fn):
        raise InvalidArgumentError(
            "fx.function cannot decorate a generator; return the results in a list"
        )
    try:
        return inspect.signature(fn)
    except ValueError:
        raise InvalidArgumentError(f"{fn!r} hides its parameters; wrap it in a def") from None


def _places(signature: Signature, specs: Specs) -> dict[str, Parameter]:
    """Return the parameter that takes each input, in the order of the parameters."""
    named = {key: x for key, x in signature.parameters.items() if x.kind not in _VARIADIC}
    others = [key for key in specs if key not in named]
    places = {}
    for key, parameter in signature.parameters.items():
        if parameter.kind in _VARIADIC:
            places.update(dict.fromkeys(others, parameter))
            others = []
        elif key in specs:
            places[key] = parameter
    if others:
        hint = suggestion(others[0], named) or f"; the parameters are {list(named)}"
        raise InvalidArgumentError(f"the spec of {others[0]!r} names no parameter{hint}")
    for key, parameter in named.items():
        if key not in specs and parameter.default is parameter.empty:
            raise InvalidArgumentError(
                f"the parameter {key!r} has no spec; give it one, as in"
                f' @fx.function(inputs=["{key}: float32[n]"])'
            )
    return places


def _count_positional(signature: Signature, places: Mapping[str, Parameter]) -> int:
    """Count the inputs before the first parameter that is keyword-only or is not an input."""
    count = 0
    for parameter in signature.parameters.values():
        taken = sum(place is parameter for place in places.values())
        if not taken or parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
            break
        count += taken
    return count


def _signature_of_calls(signature: Signature, definition: Definition) -> Signature:
    """Return the signature of the traced function, without the parameters that are not inputs."""
    by_name = list(definition.inputs)[definition.positional :]
    parameters = [
        x.replace(
            name=definition.keyword_for(key), kind=x.KEYWORD_ONLY if key in by_name else x.kind
        )
        for key, x in signature.parameters.items()
        if key in definition.inputs or x.kind in _VARIADIC
    ]
    return signature.replace(parameters=sorted(parameters, key=lambda x: x.kind))


def _default(name: str, value: object, dtype: DType, shape: Shape) -> Array:
    try:
        if value is None and not is_one_object(dtype, shape.rank):
            raise InvalidArgumentError(
                "the function is called only once, with a tensor for each input, so it cannot test"
                " for None; give a value that stands for none"
            )
        array = constant_array(value, dtype, shape.dims)
        shape.merge(array.shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"the default of {name!r} does not fit {dtype}{shape}: {error}"
        ) from None
    return array


def _placeholders(specs: Specs, defaults: Mapping[str, Array]) -> dict[str, Tensor]:
    return {
        name: placeholder_with_default(
            constant(defaults[name], name=f"{name}/default"), shape, name=name
        )
        if name in defaults
        else placeholder(dtype, shape, name=name)
        for name, (dtype, shape) in specs.items()
    }


def _call(
    fn: Callable[..., Any],
    signature: Signature,
    places: Mapping[str, Parameter],
    inputs: Mapping[str, Tensor],
) -> Any:
    """Call `fn` with each input's placeholder, and its own defaults for its other parameters."""
    bound = signature.bind_partial()
    bound.apply_defaults()
    for name, place in places.items():
        if place.kind is place.VAR_POSITIONAL:
            bound.arguments[place.name] += (inputs[name],)
        elif place.kind is place.VAR_KEYWORD:
            bound.arguments[place.name][name] = inputs[name]
        else:
            bound.arguments[name] = inputs[name]
    # Other keywords are left out, since a ufunc rejects some defaults that its own signature gives.
    return fn(*bound.args, **{name: x for name, x in bound.kwargs.items() if name in inputs})


def _as_tensors(graph: Graph, name: str, result: Any, inputs: Mapping[str, Tensor]) -> Any:
    """Return `result` with a tensor in the place of each plain value, size and shape."""

    def checked(leaf: Any) -> Tensor | Node | None:
        if isinstance(leaf, Node):
            return graph._control_input_for(leaf)
        if isinstance(leaf, Symbolic | Shape):
            dtype = as_dtype("int32")  # A fixed size and `fx.shape` are int32 too.
            return size_tensor(graph, leaf, dtype, inputs.values())
        return None if leaf is None else in_current_graph(leaf)

    leaves: list[Any] = []
    rebuild = flatten(result, leaves)
    try:
        return rebuild(map(checked, leaves))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the result of function {name!r}: {error}") from None


def _refuse_other_placeholders(name: str, inputs: Mapping[str, Tensor], ends: list[Node]) -> None:
    fed = set(inputs.values())
    for node in nodes_needed_by([], ends, fed):
        if node.op == "Placeholder" and node.outputs[0] not in fed:
            reason = f"no call of function {name!r} could feed it; make it a parameter"
            raise node_error(node, InvalidArgumentError(reason), "build")
