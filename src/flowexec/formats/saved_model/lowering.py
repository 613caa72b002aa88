"""Build the ops that use variables, tables and assets, and the calls of functions.

A variable that the signature only reads becomes a constant, and a table becomes two constants. A
variable that the signature writes becomes an `fx.Variable`. Each is added once, to the outermost
graph.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.formats.folders import Folder
from flowexec.formats.graph_def import tensors
from flowexec.formats.importing.builder import BlockBuilder, Built, Handler, controls
from flowexec.formats.importing.functions import HANDLERS, builder_for_attr
from flowexec.formats.importing.obstacles import why_unknown
from flowexec.formats.importing.op_nodes import add_with_operands
from flowexec.formats.importing.outline import Entry
from flowexec.formats.saved_model import resources
from flowexec.formats.saved_model.initialising import Initialiser, declared_shape
from flowexec.formats.saved_model.resources import Resource, is_ours
from flowexec.graph.building import add_node
from flowexec.graph.node import Node
from flowexec.graph.scopes import current_scope, name_scope, scope_with
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.identity import identity
from flowexec.kernels.array.sources import constant, no_op
from flowexec.kernels.control.subgraph_ops import in_current_graph
from flowexec.kernels.state.variables import Variable

# TensorFlow's generators leave this much room for each number, since some draws are rejected.
_WORDS_PER_NUMBER = 256


class State:
    """The nodes that hold a signature's resources, and the handlers of the ops that use them."""

    def __init__(self, folder: Folder) -> None:
        self._assets = os.fsencode(folder.path_of("assets/"))
        self._read_file = functools.cache(folder.read)
        self._constants: dict[Resource, list[Tensor]] = {}
        self._variables: dict[Resource, Variable] = {}
        self._refusals: dict[Resource, str] = {}

    def add(self, resource: Resource, is_written: bool, source: Initialiser, producer: int) -> None:
        """Add the nodes of a resource to the graph in scope, or record why it is not supported."""
        try:
            if resource.is_table and is_written:
                raise UnimplementedError(f"the signature writes to the table {resource.name!r}")
            if resource.is_table:
                self._constants[resource] = [
                    constant(array, name=f"{resource.name}/{part}")
                    for part, array in source.table(resource)._asdict().items()
                ]
            elif not is_written:
                self._constants[resource] = [
                    constant(source.variable(resource), name=resource.name)
                ]
            elif (value := source.variable(resource)).dtype.hasobject:
                raise UnimplementedError(f"the signature writes strings to {resource.name!r}")
            else:
                shape = declared_shape(resource, producer)
                self._variables[resource] = Variable(value, shape=shape, name=resource.name)
        except UnimplementedError as error:
            self._refusals[resource] = str(error)

    def handlers(self) -> dict[str, Handler]:
        own: dict[str, Handler] = {
            **dict.fromkeys([*resources.VARIABLE_READS, resources.READ], self._read),
            **dict.fromkeys(resources.VARIABLE_WRITES, self._write),
            **dict.fromkeys(resources.TABLE_READS | resources.TABLE_WRITES, self._use_table),
            "ReadFile": self._read_asset,
        }
        handlers = {op: handler for op, handler in own.items() if is_ours(op)}
        return {**HANDLERS, **handlers, "PartitionedCall": _call}

    def _resource(self, entry: Entry, is_table: bool) -> Resource:
        if not entry.resources or entry.resources[0].is_table != is_table:
            raise UnimplementedError("which variable or table it uses is not known before the run")
        resource: Resource = entry.resources[0]
        if resource in self._refusals:
            raise UnimplementedError(self._refusals[resource])
        return resource

    def _read(self, _: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node | Built:
        resource, op = self._resource(entry, is_table=False), entry.op
        _require(inputs, int(op.startswith("ResourceGather")))
        if op == "DisableCopyOnRead":
            return no_op(name=name)
        if op in ("IsVariableInitialized", "VarIsInitializedOp"):
            return constant(True, name=name).node
        is_plain = op in ("ReadVariableOp", resources.READ)
        if resource in self._variables:
            value = self._variables[resource].read(name=name if is_plain else f"{name}/read")
            if is_plain:
                return value.node
        else:
            (value,) = self._constants[resource]
        if is_plain:
            return _passed_on(entry, [value], name)
        if op == "VariableShape":
            return add_node("Shape", value, out_type=_out_type(entry), name=name).node
        if op == "ResourceGatherNd":
            return add_node("GatherNd", value, *inputs, name=name).node
        axis = entry.attrs["batch_dims"].i if "batch_dims" in entry.attrs else 0
        if axis < 0:
            axis += len(inputs[0].shape.with_rank(inputs[0].shape.rank or 0))
        return add_with_operands("GatherV2", [value, *inputs, axis], {"batch_dims": axis}, name)

    def _write(self, _: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
        variable = self._variables[self._resource(entry, is_table=False)]
        if entry.op == "RngReadAndSkip":
            return _skip(variable, _require(inputs, 2)[1], name)
        (value,) = _require(inputs, 1)
        if entry.op.startswith("AssignSub"):  # Neg would refuse an unsigned dtype.
            (value,) = add_with_operands("Sub", [0, value], {}, f"{name}/negated").outputs
        is_sum = entry.op.startswith(("AssignAdd", "AssignSub"))
        return (variable.assign_add if is_sum else variable.assign)(value, name=name).node

    def _use_table(
        self, _: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str
    ) -> Node | Built:
        keys, values = self._constants[self._resource(entry, is_table=True)]
        if entry.op.startswith("LookupTableExport"):
            return _passed_on(entry, [keys, values], name)
        if entry.op.startswith("LookupTableSize"):
            return constant(keys.shape[0], "int64", name=name).node
        query, default = _require(inputs, 2)
        return add_node("fx.Lookup", query, keys, values, default, name=name).node

    def _read_asset(self, _: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Node:
        """Build a ReadFile of one of the model's own assets as a constant, so that no step reads a
        file.
        """
        value = inputs[0]._facts.known_value if len(inputs) == 1 else None
        path = value.item() if value is not None and value.size == 1 else None
        if not isinstance(path, bytes) or not os.path.normpath(path).startswith(self._assets):
            raise UnimplementedError(why_unknown(entry.op))
        return constant(np.array(self._read_file(os.fsdecode(path)), object), name=name).node


def _require(inputs: list[Tensor], count: int) -> list[Tensor]:
    """Check an op's number of inputs. The message counts the handle, which has been removed."""
    if len(inputs) != count:
        raise InvalidArgumentError(f"the op takes {count + 1} inputs, but has {len(inputs) + 1}")
    return inputs


def _skip(generator: Variable, count: Tensor, name: str) -> Node:
    """Advance a `tf.random.Generator` by `count` numbers, and return a node of its previous state.

    The state is a counter of two words, and a key. A single atomic addition gives concurrent steps
    different numbers. It does not carry into the second word, which would matter only after 2**56
    numbers.
    """
    with name_scope(name):
        step = add_node("Cast", count, DstT="int64") * [_WORDS_PER_NUMBER, 0, 0]
        after = generator.assign_add(step)
    return add_node("Sub", after, step, name=name).node


def _out_type(entry: Entry) -> Any:
    return (
        tensors.read_dtype(entry.attrs["out_type"].type) if "out_type" in entry.attrs else "int32"
    )


def _passed_on(entry: Entry, constants: Sequence[Tensor], name: str) -> Node | Built:
    """Return constants as an entry's outputs, through a node only if the entry has control
    inputs.
    """
    if entry.after:
        return add_node("IdentityN", constants, name=name).node
    return Built(list(map(in_current_graph, constants)), ())


def _call(caller: BlockBuilder, entry: Entry, inputs: list[Tensor], name: str) -> Built:
    """Inline a call, in such a way that one result can be computed without the others."""
    after = current_scope.get().control_inputs
    with scope_with(control_inputs=()):
        results, targets = builder_for_attr(caller, entry, "f", f"{name}/").build(inputs, after)
    if waits := controls([*after, *targets]):
        with scope_with(control_inputs=waits):
            results = [identity(x, name=f"{name}/result") for x in results]
    return Built(results, waits)
