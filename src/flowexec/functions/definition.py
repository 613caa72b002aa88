"""This module defines a function apart from any session: a graph, its inputs, and a result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from flowexec.core.errors import InvalidArgumentError, suggestion
from flowexec.core.types.dtypes import Array
from flowexec.core.types.ownership import deep_copy
from flowexec.core.types.structure import Rebuild, flatten
from flowexec.graph.endpoints import Ends
from flowexec.graph.graph import Graph
from flowexec.graph.names import NameTable
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor, short_name, type_of

# A call uses these keywords itself, so an input with such a name is passed with an underscore.
_RESERVED = "timeout", "trace"


class Definition:
    """A function, defined as the part of `graph` that computes `result` from `inputs`.

    The inputs may have any names, and may be any tensors that can be fed. `result` holds tensors,
    nodes and None, alone or in lists, tuples and dicts. `name` is None for a function from
    `Session.compile`. `defaults` holds a frozen array for each optional input. Only the first
    `positional` inputs can be given by position. Each call also runs the nodes in `effects`.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Tensor],
        result: Any,
        *,
        name: str | None,
        defaults: Mapping[str, Array] | None = None,
        positional: int | None = None,
        effects: Sequence[Node] = (),
    ) -> None:
        self.graph = graph
        self.name = name
        self.inputs = dict(inputs)
        self.defaults = dict(defaults or {})
        self.positional = len(inputs) if positional is None else positional
        self.is_all_positional = self.positional == len(inputs)
        self.leaves: list[Tensor | Node | None] = []
        self.rebuild = flatten(result, self.leaves)
        self.gives_one_tensor = isinstance(result, Tensor)
        self.tensors = [x for x in self.leaves if isinstance(x, Tensor)]
        self.targets = [*(x for x in self.leaves if isinstance(x, Node)), *effects]
        self.fetches: list[Tensor | Node] = [*self.tensors, *self.targets]
        # This function puts the arrays that are computed for `tensors` into the result's structure.
        self.repack = repacker(result, self.leaves, self.rebuild)
        self._names = {self.keyword_for(key): key for key in inputs} | {key: key for key in inputs}

    @classmethod
    def of_fetches(cls, graph: Graph, feeds: Sequence[Tensor], result: Any) -> Definition:
        """Define a function whose inputs are named after their nodes."""
        inputs = {short_name(x): x for x in feeds}
        if len(inputs) < len(feeds):  # A node is named like another node's output, such as `x:1`.
            inputs = {x.name: x for x in feeds}
        definition = cls(graph, inputs, result, name=None)
        definition._names = {x.name: key for key, x in inputs.items()} | definition._names
        return definition

    def keyword_for(self, name: str) -> str:
        """Return the keyword by which a call passes the input `name`."""
        keyword = name
        while name in _RESERVED and keyword in self.inputs:
            keyword += "_"
        return keyword

    def outputs(self) -> dict[str, Tensor]:
        """Return the result's tensors by their paths in it, such as `scores/0`.

        A path that repeats gets a suffix.
        """
        outputs: dict[str, Tensor] = {}
        names = NameTable(outputs)
        for path, leaf in _with_paths(self.rebuild(iter(self.leaves)), ()):
            if isinstance(leaf, Tensor):
                outputs[names.free("/".join(path) if path else "0")] = leaf
        return outputs

    def ends(self) -> Ends:
        """Return the function's inputs, outputs and targets, under the names that displays show."""
        outputs = {"result": self.tensors[0]} if self.gives_one_tensor else self.outputs()
        return Ends(self.inputs, outputs, self.targets)

    def describe(self) -> str:
        """Return the signature as text, with the dtype and shape of each input and result."""
        parameters = [
            f"{name}: {type_of(tensor)}{' = ...' * (name in self.defaults)}"
            for name, tensor in self.inputs.items()
        ]
        if self.positional < len(parameters):
            parameters.insert(self.positional, "*")
        types = (_Unquoted(type_of(x)) if isinstance(x, Tensor) else None for x in self.leaves)
        return f"{self.name or 'function'}({', '.join(parameters)}) -> {self.rebuild(types)!r}"

    def bind(self, by_position: Sequence[Any], by_name: Mapping[Any, Any]) -> list[Any]:
        """Return a value for each input, in order, from the arguments of a call."""
        if self.name is None and not by_name and len(by_position) != len(self.inputs):
            raise InvalidArgumentError(
                f"expected a value for each of {[x.name for x in self.inputs.values()]}, but got"
                f" {len(by_position)}"
                + "".join(f"; {x!r} is missing" for x in list(self.inputs)[len(by_position) :])
            )
        if len(by_position) > self.positional:
            names = list(self.inputs)
            rest = f", and {names[self.positional :]} by name" * (self.positional < len(names))
            raise InvalidArgumentError(
                f"{self._label} takes the inputs {names[: self.positional]} by position{rest},"
                f" but got {len(by_position)}"
            )
        given = dict(zip(self.inputs, by_position, strict=False))
        for keyword, value in by_name.items():
            if (name := self._names.get(keyword)) is None:
                hint = suggestion(str(keyword), self.inputs) or f"; it has {list(self.inputs)}"
                raise InvalidArgumentError(f"{self._label} has no input {keyword!r}{hint}")
            if name in given:
                raise InvalidArgumentError(f"{self._label} got the input {name!r} twice")
            given[name] = value
        try:
            # A kernel may edit a default's objects, so each call gets its own.
            return [given[x] if x in given else deep_copy(self.defaults[x]) for x in self.inputs]
        except KeyError:
            raise self._missing(given) from None

    def as_arguments(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the arguments of a call that `bind` would turn into `values`."""
        rest = list(zip(self.inputs, values, strict=True))[self.positional :]
        return values[: self.positional], {self.keyword_for(name): x for name, x in rest}

    @property
    def _label(self) -> str:
        return "the function" if self.name is None else f"function {self.name!r}"

    def _missing(self, given: Mapping[str, Any]) -> InvalidArgumentError:
        missing = [x for x in self.inputs if x not in given and x not in self.defaults]
        hints = [f"; pass {x!r} as {self.keyword_for(x)}=" for x in missing if x in _RESERVED]
        return InvalidArgumentError(
            f"{self._label} got no value for the input{'s' * (len(missing) > 1)}"
            f" {', '.join(map(repr, missing))}{''.join(hints)}"
        )


class _Unquoted(str):
    def __repr__(self) -> str:
        return str(self)


def repacker(
    result: Any, leaves: Sequence[object], rebuild: Rebuild
) -> Callable[[list[Array]], Any]:
    """Return a function that puts arrays into the structure of `result`.

    The function takes one array for each tensor among `leaves`. The other leaves become None.
    """
    if isinstance(result, Tensor):
        return operator.itemgetter(0)
    if type(result) in (list, tuple) and all(isinstance(x, Tensor) for x in result):
        return type(result)
    if all(isinstance(x, Tensor) for x in leaves):
        return lambda arrays: rebuild(iter(arrays))

    def repack(arrays: list[Array]) -> Any:
        found = iter(arrays)
        return rebuild(next(found) if isinstance(x, Tensor) else None for x in leaves)

    return repack


def _with_paths(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each leaf with the keys, fields and indexes that lead to it."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        yield path, value
        return
    for key, item in items:
        yield from _with_paths(item, (*path, str(key)))
