"""Define Guarded, which makes a subgraph one node that has policies, and its fallback.

`batching` defines the variant that also joins the rows of several calls.
"""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.control import ControlKernel
from flowexec.core.ops.functions import keyword_parameters
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.policies import Batch, Cache, Policies, parse_policies
from flowexec.core.types.shapes import Shape
from flowexec.core.types.structure import flatten
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control import subgraph_ops
from flowexec.kernels.define import builtin_class

# This attr holds the policies that were given, other than `batch`. An `fx.Cache` is stored as a
# dict, so that a file can hold it.
POLICIES = AttrDef("policies", "any", default=None)


class Guarded(ControlKernel):
    """The description of a Guarded node. The scheduler applies the policies and runs the body.

    The node's first `own_inputs` inputs are those that the user gave. The body captured the rest.
    """

    repeats = False
    has_policies = True

    def __init__(
        self, attrs: Mapping[str, Any], inputs: Sequence[Shape], bodies_need_sizes: bool
    ) -> None:
        self.policies = policies_in(attrs)
        self.own_inputs = len(attrs["Tin"])

    @staticmethod
    def passed_on(attrs: Mapping[str, Any]) -> dict[int, int]:
        return {index: index for index in range(len(attrs["body"].inputs))}


def policies_in(attrs: Mapping[str, Any], batch: Batch | None = None) -> Policies:
    """Return the policies that the attrs of a Guarded or a Batched node hold."""
    keywords = dict(attrs["policies"] or {})
    if isinstance(keywords.get("cache"), dict):
        keywords["cache"] = Cache(**keywords["cache"])
    return parse_policies(**keywords, batch=batch)


def _guarded_shape(c: InferenceContext) -> None:
    dtypes = c.get_attr("Tin") + c.get_attr("Tcaptured")
    subgraph_ops.check_signature(c, "body", dtypes, c.get_attr("Tout"))
    subgraph_ops.note_values_relied_on(c, "body", Guarded.passed_on(c._attrs))
    # Only the shapes are passed on, since a fallback may give other values.
    for index, result in enumerate(c.get_attr("body").outputs):
        c.set_output(index, result.shape)


builtin_class(
    "fx.Guarded",
    inputs=["input: Tin", "captured: Tcaptured"],
    outputs=["output: Tout"],
    attrs=["Tin: list(type)", "Tcaptured: list(type)", "Tout: list(type)", "body: func", POLICIES],
    shape_fn=_guarded_shape,
)(Guarded)


def add_guarded(
    own: Sequence[Tensor],
    others: Sequence[Tensor],
    body: Subgraph,
    policies: Mapping[str, Any] | None,
    name: str | None,
) -> Node:
    """Finish a body that takes `own` and then `others`, and add its node."""
    body.finish(captured := all_captures(body))
    attrs = {"body": body, "Tout": [x.dtype for x in body.outputs], "policies": policies}
    return subgraph_ops.add_subgraph_node("fx.Guarded", [own, [*others, *captured]], attrs, name)


class StructuredFallback:
    """The fallback of an `fx.guarded` node, which returns values in the structure of its results.

    `fn` is the user's fallback, and `results` is what the guarded function returned.
    """

    def __init__(self, fn: Callable[..., Any], inputs: int, results: Any) -> None:
        keywords = {x.name: None for x in keyword_parameters(fn) if x.name == "error"}
        try:
            inspect.signature(fn).bind(*range(inputs), **keywords)
        except TypeError as error:
            raise InvalidArgumentError(
                f"the fallback is called with one argument for each of the {inputs} inputs, and"
                f" with `error` if that is a keyword-only parameter, but {error}"
            ) from None
        self.fn, self.inputs = fn, inputs
        leaves: list[Any] = []
        rebuild = flatten(results, leaves)
        # Each leaf says whether it is one of the node's outputs.
        self._structure = rebuild(not isinstance(leaf, Node) for leaf in leaves)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Call the user's function, so that this can stand wherever a node's fallback does."""
        return self.fn(*inputs, **keywords)

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)

    def outputs_in(self, result: Any) -> list[Any]:
        """Return the value for each of the node's outputs, taken from the fallback's `result`."""
        return list(_leaves(self._structure, result))


def _leaves(structure: Any, value: Any) -> Iterator[Any]:
    """Yield the leaves of `value` that are outputs, and refuse a value of another structure."""
    if isinstance(structure, Mapping):
        if not isinstance(value, Mapping) or value.keys() != structure.keys():
            raise _structure_error(f"a dict with the keys {list(structure)}", value)
        for key, inner in structure.items():
            yield from _leaves(inner, value[key])
    elif isinstance(structure, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(structure):
            raise _structure_error(f"a list or a tuple of {len(structure)}", value)
        for inner, item in zip(structure, value, strict=True):
            yield from _leaves(inner, item)
    elif structure:
        yield value


def _structure_error(wanted: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the fallback must return {wanted}, as the function does, but gave {reprlib.repr(value)}"
    )
