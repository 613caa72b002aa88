"""The fallback of an `fx.guarded` node, which answers in the structure of the node's function."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.functions import keyword_parameters
from flowexec.core.types.structure import flatten
from flowexec.graph.node import Node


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
