"""Define Guarded, which makes a subgraph one node that has policies, and its fallback.

`batching` defines the variant that also joins the rows of several calls.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.control import ControlKernel
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.policies import Batch, Cache, Policies, parse_policies
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph, all_captures
from flowexec.graph.tensor import Tensor
from flowexec.kernels.control import holding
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
    holding.check_signature(c, "body", dtypes, c.get_attr("Tout"))
    holding.note_values_relied_on(c, "body", Guarded.passed_on(c._attrs))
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
    return holding.add_subgraph_node("fx.Guarded", [own, [*others, *captured]], attrs, name)
