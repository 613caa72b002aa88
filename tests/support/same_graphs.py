"""Comparing two loads of one model, down to what only the engine sees."""

import re

import numpy as np

from flowexec.core.types.dims import Symbolic
from flowexec.core.types.ownership import frozen_owner
from flowexec.core.types.shapes import Shape
from flowexec.graph.node import Node
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

_HIDDEN = re.compile(r"x00(\d{12})")


def description(model):
    """A line for each node. Hidden sizes are numbered in order, so that two loads can be equal."""
    definition = model._definition
    lines = [
        repr(_plain(x)) for x in (definition.inputs, definition.outputs(), definition.defaults)
    ]
    lines += [repr(_node(node)) for node in model.graph.nodes]
    ranks = {name: rank for rank, name in enumerate(sorted(_hidden_in(lines)))}
    return [_HIDDEN.sub(lambda match: f"?{ranks[match[1]]}", line) for line in lines]


def hidden_sizes(model):
    return _hidden_in(repr(_node(node)) for node in model.graph.nodes)


def _hidden_in(lines):
    return {name for line in lines for name in _HIDDEN.findall(line)}


def _node(node):
    skipped = "_def", "_generation", "graph", "source"
    fields = [getattr(node, name) for name in Node.__slots__ if name not in skipped]
    return id(node._def), _plain(fields), _plain([x._facts for x in node.outputs])


def _plain(value):
    match value:
        case Tensor() | Node():
            return value.name
        case Subgraph():
            ends = value.inputs, value.outputs, value.targets, value.captures, value.waits_for
            return value.prefix, list(map(_node, value.nodes)), _plain(ends)
        case Shape():
            return "shape", _plain(value.dims)
        case Symbolic():
            return value._terms, value._is_size
        case np.ndarray():
            items = _plain(value.tolist()) if value.dtype.hasobject else hash(value.tobytes())
            flags = value.flags.writeable, value.flags.aligned, frozen_owner(value) is not None
            return _plain(value.dtype), value.shape, items, flags
        case np.dtype():
            return value.name, value is np.dtype(value.type)
        case dict():
            return _plain(list(value.items()))
        case list() | tuple():
            return type(value).__name__, list(map(_plain, value))
    return type(value).__name__, value
