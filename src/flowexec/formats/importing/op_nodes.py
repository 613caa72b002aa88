"""Add the node of an ordinary op, which has no subgraph, from its protobuf attrs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.op_def import OpDef, arg_length
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.system.source import user_line
from flowexec.core.types.dtypes import Array
from flowexec.core.types.shapes import UNKNOWN
from flowexec.formats.graph_def.attr_values import read_attr, restore_attr
from flowexec.formats.graph_def.tensors import has_vague_scalars
from flowexec.formats.importing import obstacles
from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.importing.outlining import Outline
from flowexec.graph.building import add_node, current_graph
from flowexec.graph.node import Node
from flowexec.graph.operands import as_tensors
from flowexec.graph.scopes import scope_with
from flowexec.graph.subgraph import Subgraph
from flowexec.graph.tensor import Tensor

# TensorFlow's strings are bytes, and these ops would not match bytes with a fed `str`.
_ON_STRING_PAIRS = frozenset({"Add", "Equal", "NotEqual"})
# Which input of these ops is the number of bins.
_BIN_COUNTS = {"Bincount": 1, "DenseBincount": 1, "fx.RaggedBincount": 2, "fx.SparseBincount": 3}


class OpNodes:
    """The factory of one import's ordinary nodes. `missing` lists the ops that it could not
    find.
    """

    def __init__(self, outline: Outline) -> None:
        self.missing: dict[str, None] = {}
        self._outline = outline
        # The arrays read so far, so that all calls of a function share its weights. The key is the
        # id of the protobuf, which the value keeps alive.
        self._arrays: dict[int, tuple[Any, Array]] = {}

    def add(
        self,
        op_name: str,
        protos: Mapping[str, Any],
        notes: Mapping[str, Any],
        inputs: list[Tensor],
        name: str,
    ) -> Node:
        if (op := find_op(op_name, self._outline.is_saved)) is None:
            self.missing[op_name] = None
            raise UnimplementedError(obstacles.why_unknown(op_name))
        attrs, graph = self.attrs(op, protos, notes.get("attrs", {})), current_graph()
        self._outline.budget.spend(sum(arg_length(x, attrs) or 0 for x in op.outputs))
        if (at := _BIN_COUNTS.get(op.name, len(inputs))) < len(inputs):
            inputs = [*inputs[:at], _without_clamp(inputs[at]), *inputs[at + 1 :]]
        if op.name in _ON_STRING_PAIRS and not self._outline.is_saved:
            inputs = [as_bytes(x, name) for x in inputs]
        lengths = {**_list_lengths(op, protos), **attrs}
        try:
            return graph._add(op, op.group_inputs(inputs, lengths), attrs, name)
        except InvalidArgumentError:
            # A branch may be meant for other shapes, and must fail only if it is taken. A file of
            # version 1 was built with weaker inference, so any of its nodes may have such a clash.
            if isinstance(graph, Subgraph) or self._outline.version == 1:
                with contextlib.suppress(InvalidArgumentError):
                    shapeless = [_with_unknown_shape(x, f"{name}/input") for x in inputs]
                    return graph._add(op, op.group_inputs(shapeless, lengths), attrs, name)
            raise

    def attrs(
        self, op: OpDef, protos: Mapping[str, Any], notes: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return a node's attrs as Python values, and refuse any that `op` does not have."""
        # Type attrs are inferred from the inputs. The file's are wrong where a flow now carries a
        # list.
        implied = {x.type_attr for x in op.inputs if x.length_attr in (None, x.type_attr)}
        attrs, weights = {}, self._outline.weights
        # The order of a protobuf map varies between runs, and drawings list attrs in this order.
        for key, proto in sorted(protos.items()):
            if key not in op.attrs:
                if not key.startswith("_"):
                    raise UnimplementedError(f"its attr {key!r} is not supported")
            elif key in notes:
                attrs[key] = restore_attr(op.attrs[key], weights.put_back(proto), notes[key])
            elif self._outline.is_saved or key not in implied:
                attrs[key] = self._read(op.attrs[key], proto)
        if op.name == "Const" and "value" in attrs:
            attrs.setdefault("dtype", attrs["value"].dtype)
        is_old = has_vague_scalars(self._outline.producer)
        if op.name == "Placeholder" and is_old and attrs.get("shape") == ():
            attrs["shape"] = UNKNOWN
        return attrs

    def _read(self, attr: AttrDef, proto: Any) -> Any:
        weights = self._outline.weights
        if attr.kind != "tensor" or attr.is_list or not proto.HasField("tensor"):
            return read_attr(attr, weights.put_back(proto))
        if id(proto) not in self._arrays:
            self._arrays[id(proto)] = proto, weights.array(proto.tensor)
        elif (array := self._arrays[id(proto)][1]).dtype.hasobject:
            self._outline.budget.spend(array.size // 100)  # Each node copies its strings.
        return self._arrays[id(proto)][1]


def as_bytes(x: Tensor, owner: str) -> Tensor:
    """Return `x` with any strings converted to bytes, by a node that is named under `owner`."""
    return add_node("fx.ToBytes", x, name=f"{owner}/bytes") if x.dtype.hasobject else x


def _list_lengths(op: OpDef, protos: Mapping[str, Any]) -> dict[str, int]:
    """Return the length of each list input of mixed dtypes, if the op has more than one such
    input.
    """
    keys = {x.length_attr for x in op.inputs if x.length_attr and x.length_attr == x.type_attr}
    return {key: len(protos[key].list.type) for key in keys if key in protos and len(keys) > 1}


def _without_clamp(size: Tensor) -> Tensor:
    """Return `n` if `size` is `minimum(n, maximum(n, x))`, and otherwise `size`.

    That is how TensorFlow asks for exactly `n` bins. Since `x` depends on all the data, the
    expression would hide the width of a one-hot encoding, and would seem to mix the rows of a
    batch.
    """
    if size.node.op != "Minimum" or size.node.inputs[1].node.op != "Maximum":
        return size
    high, raised = size.node.inputs
    low = raised.node.inputs[0]
    values = [x._facts.known_value for x in (low, high) if x.node.op == "Const"]
    is_fixed = low is high or (len(values) == 2 and np.array_equal(*values))  # type: ignore[arg-type]
    return high if is_fixed else size


def _with_unknown_shape(x: Tensor, name: str) -> Tensor:
    """Return `x` with its shape and value hidden from inference."""
    return add_node("PlaceholderWithDefault", x, shape=None, name=name)


def add_with_operands(op: str, operands: Sequence[Any], attrs: dict[str, Any], name: str) -> Node:
    """Add a node. Operands that are not tensors become constants named under it, so no name
    clashes.
    """
    graph, definition = current_graph(), REGISTRY.op(op)
    with scope_with(prefix=f"{name}/"):
        groups = as_tensors(graph, definition, [[x] for x in operands], attrs, user_line())
    return graph._add(definition, groups, attrs, name)
