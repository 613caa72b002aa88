"""Define what a rule is, and how a node's inputs and attributes reach it.

A rule is a function that adds the nodes for one ONNX node to the graph in scope:

    @rule("LeakyRelu")
    def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
        return add_node("LeakyRelu", x, alpha=alpha)

- Inputs come by position. Give an optional input a default of None: a node passes None for one that
  it skips, and nothing for those that it omits at the end.
- Attributes come by name, as Python values. A tensor comes as a `Weight`, and a graph as a `Body`.
  ONNX's schema supplies the defaults, so a parameter needs its own only if some opset lacks the
  attribute or gives it no default, or if the op has no schema, as in com.microsoft.
- One rule serves every opset. Where an older opset has an attribute in place of an input, one
  positional parameter with the attribute's name takes either. For other differences, take the
  keyword `site`, and test `site.version`.
- The result is a tensor, or a list with one for each output. Unused outputs at the end may be left
  out.
- Sizes, and even ranks, may be unknown before the run. Use `size`, `rank_of` and the other helpers
  in `operands`, which allow for that.
- Raise `UnimplementedError` for a valid node that the rule cannot build, and `InvalidArgumentError`
  for an invalid one. The converter adds the node's name.

A node is refused if it has an input that its rule does not take, or such an attribute with other
than its default value. So nothing is ignored by accident.

Test a new rule against ONNX Runtime with `agrees` and `one_node` from
`tests/support/onnx_models.py`, and run `make docs` to update the list of supported ops.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.types.dims import Symbolic
from flowexec.core.types.shapes import Shape
from flowexec.formats.onnx.bodies import Body
from flowexec.formats.onnx.weights import tensor_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Blocked(Exception):
    """A node depends on another node that cannot run, whose obstacle is already recorded."""


@dataclass(frozen=True)
class Site:
    """The context of the node that is being built, which a rule gets if it takes the keyword
    `site`.
    """

    # The node's name. The nodes that a rule adds are named under it, and the last one then takes
    # it.
    name: str
    # The opset in which the op last changed, as of the model's own opset.
    version: int
    # For each of the node's outputs, whether anything reads it.
    used: Sequence[bool]
    # This builds one of the node's subgraphs in the graph in scope, and returns the subgraph's
    # outputs.
    build: Callable[[Body, Sequence[Any]], list[Any]]
    # The shape invariants found so far for the variables of each loop, by the loop's body.
    invariants: dict[Body, list[Shape]]
    # The symbolic output sizes of the convolutions so far. In a valid model, none of them is 0.
    window_counts: set[Symbolic]

    def uses(self, output: int) -> bool:
        """Return whether anything reads the node's output with this index."""
        return output < len(self.used) and self.used[output]


@dataclass(frozen=True)
class Rule:
    """A rule's function, and the inputs and attributes that it accepts. `rule` explains the
    fields.
    """

    fn: Callable[..., Any]
    signature: inspect.Signature
    stored: Collection[int]
    ignored: Collection[str]
    taken: Collection[str]

    def apply(
        self,
        site: Site,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> Sequence[Any]:
        """Check a node's inputs and attributes, call the function, and return the node's
        outputs.
        """
        for key in sorted(attrs.keys() - {*self.taken, *self.ignored}):
            if key not in defaults or attrs[key] != defaults[key]:
                raise UnimplementedError(f"its attribute {key!r} is not supported")
        keywords = {
            key: x for key, x in {**defaults, **attrs, "site": site}.items() if key in self.taken
        }
        arguments = [x if i in self.stored else tensor_of(x) for i, x in enumerate(inputs)]
        while arguments and arguments[-1] is None:
            arguments.pop()
        try:
            self.signature.bind_partial(*arguments)
        except TypeError:
            raise UnimplementedError(f"its input {len(arguments) - 1} is not supported") from None
        try:
            self.signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InvalidArgumentError(str(error)) from None
        result = self.fn(*arguments, **keywords)
        return result if isinstance(result, list | tuple) else [result]


# The rules by op name. A name starts with its domain, unless that is the standard one.
RULES: dict[str, Rule] = {}


def rule(
    ops: str, *, stored: Collection[int] = (), ignore: str = "", passed_on: str = ""
) -> Callable[[_Function], _Function]:
    """Register a rule for the ops that `ops` lists, such as "Relu com.microsoft.Gelu".

    `stored` lists the positions of the inputs that come as a `Weight` if they are constants, so
    that the rule can load them in another layout. `ignore` lists the attributes that do not affect
    the result in inference. `passed_on` lists the attributes that the rule takes as `**attrs`.
    Names are separated by spaces.
    """

    def register(fn: _Function) -> _Function:
        signature = inspect.signature(fn)
        taken = {*signature.parameters, *passed_on.split()}
        RULES.update(dict.fromkeys(ops.split(), Rule(fn, signature, stored, ignore.split(), taken)))
        return fn

    return register
