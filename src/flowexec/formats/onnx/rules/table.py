"""What a rule is, and how a node's inputs and attributes reach it.

A rule is a function that takes the node's inputs by position, with None for one that is left out,
and its attributes by name. It returns a tensor or several. Where an older opset has an attribute in
place of an input, one parameter of that name takes either. A node that has an input or an attribute
that its rule does not take is refused, so that none is ever ignored by accident.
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
    """A node needs another that cannot run, which has been noted."""


@dataclass(frozen=True)
class Site:
    """A rule that has a keyword `site` is given this."""

    # That of the node. The nodes that a rule adds are named under it, and the last is renamed.
    name: str
    # The opset in which the op last changed.
    version: int
    # For each of the node's outputs, whether anything reads it.
    used: Sequence[bool]
    # Builds one of its subgraphs in the graph in scope, given the inputs, and gives the outputs.
    build: Callable[[Body, Sequence[Any]], list[Any]]
    # By the body of a loop: the shapes that its variables have been seen to keep.
    invariants: dict[Body, list[Shape]]
    # The open sizes of what the convolutions so far have given. In a valid model, none is 0.
    window_counts: set[Symbolic]

    def uses(self, output: int) -> bool:
        return output < len(self.used) and self.used[output]


@dataclass(frozen=True)
class Rule:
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


# By the op's name, which has its domain before it unless that is the standard one.
RULES: dict[str, Rule] = {}


def rule(
    ops: str, *, stored: Collection[int] = (), ignore: str = "", passed_on: str = ""
) -> Callable[[_Function], _Function]:
    """Register a rule for the ops that `ops` lists.

    An input in `stored` comes as a `Weight` if it is one, so that the rule may store it in another
    layout. `ignore` lists attributes that make no difference to inference, and `passed_on` those
    that the rule takes as `**attrs`.
    """

    def register(fn: _Function) -> _Function:
        signature = inspect.signature(fn)
        taken = {*signature.parameters, *passed_on.split()}
        RULES.update(dict.fromkeys(ops.split(), Rule(fn, signature, stored, ignore.split(), taken)))
        return fn

    return register
