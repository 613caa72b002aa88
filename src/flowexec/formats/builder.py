"""Building the entries of a block as nodes of the graph in scope."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
)
from flowexec.core.op_def import OpDef, arg_length
from flowexec.core.registry import REGISTRY
from flowexec.core.shapes import UNKNOWN
from flowexec.core.source import user_line
from flowexec.devices import canonical_device
from flowexec.formats import limits, obstacles, tensor_arrays
from flowexec.formats.attr_values import from_json, read_attr, restore_attr
from flowexec.formats.op_lookup import find_op
from flowexec.formats.outline import ALIAS, Block, Entry, Ref
from flowexec.formats.outlining import Outline, notes_of
from flowexec.graph.building import build, graph_for
from flowexec.graph.node import Node
from flowexec.graph.operands import as_tensors
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.tensor import Tensor

_LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS = 21


class Built(NamedTuple):
    outputs: Sequence[Tensor]
    waits: Sequence[Node]  # what a control input on it comes to


@dataclass
class Job:
    """What all the blocks of one import share."""

    outline: Outline
    # By op: builds a node that holds or calls blocks, given its builder, entry, inputs and name.
    handlers: Mapping[str, Any]
    room: int = limits.EXPANSION
    uses: dict[Block, obstacles.Uses] = field(default_factory=dict)
    missing_ops: dict[str, None] = field(default_factory=dict)

    def spend(self, count: int) -> None:
        self.room -= count
        if self.room < 0:
            raise ResourceExhaustedError(f"it would grow by over {limits.EXPANSION:,} tensors")


class BlockBuilder:
    """With `is_nested`, the block was rebuilt from older nodes, and sees its caller's names."""

    def __init__(
        self,
        job: Job,
        block: Block,
        arguments: Sequence[Tensor],
        caller: BlockBuilder | None = None,
        is_nested: bool = False,
        bindings: Mapping[str, Any] | None = None,
    ) -> None:
        if len(arguments) != len(block.parameters):
            count = len(block.parameters)
            raise InvalidArgumentError(f"its function takes {count} inputs, not {len(arguments)}")
        self.job, self.block = job, block
        self.depth: int = caller.depth + 1 if caller else 0
        if self.depth > limits.NESTING:
            raise ResourceExhaustedError(f"its control flow is nested over {limits.NESTING} deep")
        outer = caller if is_nested else None
        given = {name: Built([x], ()) for name, x in zip(block.parameters, arguments, strict=True)}
        self.built: ChainMap[str, Built] = ChainMap(given, *(outer.built.maps if outer else ()))
        # Tensors to use in the place of some of the block's own.
        self.replaced: Mapping[Ref, Tensor] = outer.replaced if outer else {}
        # The values of a function's own attrs, which its nodes may refer to.
        self._bindings: Mapping[str, Any] = outer._bindings if outer else bindings or {}
        self._names = {entry.name for entry in block.entries}

    def build(self, prefix: str, after: Sequence[Node] = ()) -> tuple[list[Tensor], list[Node]]:
        """Add a node for each entry, after `after`; give the block's results and targets."""
        self.prefix = prefix
        for entry in self.block.entries:
            if entry.name not in self.built.maps[0]:
                self.built[entry.name] = self._build(entry, prefix, after)
        results = [self._tensor(ref, "its function") for ref in self.block.results]
        return results, self._waits(self.block.targets)

    def attrs_of(self, entry: Entry) -> Mapping[str, Any]:
        if not self._bindings:
            return entry.attrs
        return {key: self._bindings.get(x.placeholder, x) for key, x in entry.attrs.items()}

    def notes(self, entry: Entry) -> dict[str, Any]:
        return notes_of(entry.attrs) if self.job.outline.is_saved else {}

    def _tensor(self, ref: Ref, user: str) -> Tensor:
        if ref in self.replaced:
            return self.replaced[ref]
        outputs = self.built[ref.node].outputs if ref.node in self.built else ()
        if ref.slot >= len(outputs):
            raise DataLossError(f"{user} has a dangling input: there is no {ref.node}:{ref.slot}")
        return outputs[ref.slot]

    def _waits(self, names: Sequence[str]) -> list[Node]:
        return [node for name in names if name in self.built for node in self.built[name].waits]

    def _build(self, entry: Entry, prefix: str, after: Sequence[Node]) -> Built:
        inputs = [self._tensor(ref, f"node {entry.name!r}") for ref in entry.inputs]
        waits = [*self._waits(entry.after), *(() if entry.op == "Const" else after)]
        graph, scope, notes = graph_for([]), current_scope.get(), self.notes(entry)
        # What comes from outside a subgraph, or is given to it, exists before anything in it runs.
        source = inputs[0].node if inputs else None
        is_given = (
            source and self.depth and (source.graph is not graph or source.op == "Placeholder")
        )
        if entry.op == ALIAS:
            return Built(inputs * 2, waits if is_given or not source else [*waits, source])
        name = self._name(prefix, notes.get("name", entry.name))
        device = scope.device
        if self.job.outline.is_saved and entry.device:
            device = canonical_device(entry.device)
        outer_waits = [] if entry.op in ("Const", "Placeholder") else scope.control_inputs
        controls = dict.fromkeys([*outer_waits, *filter(None, map(graph._wait_for, waits))])
        with scope_with(prefix="", device=device, control_inputs=tuple(controls)):
            node = self._node_or_stand_in(entry, inputs, name, notes)
        self.job.spend(max(len(node.outputs) - 1, 0))
        is_pivot = entry.op == "Identity" and is_given and not self.job.outline.is_saved
        outputs = node.outputs * 2 if entry.op == "TensorArrayV3" else node.outputs
        return Built(outputs, waits if is_pivot else [node])

    def _name(self, prefix: str, own: str) -> str:
        """A name that is taken gets a suffix, but not one that a later entry is going to want."""
        graph, name, suffix = graph_for([]), own, 0
        while prefix + name in graph._by_name or (suffix and name in self._names):
            suffix += 1
            name = f"{own}_{suffix}"
        if suffix:
            graph._names.note_repeat(prefix + own, prefix + name)
        return prefix + name

    def _node_or_stand_in(
        self, entry: Entry, inputs: list[Tensor], name: str, notes: dict[str, Any]
    ) -> Node:
        graph = graph_for([])
        mark, why = len(graph._nodes), entry.obstacle or notes.get("obstacle")
        try:
            if why is None:
                return self._node(entry, inputs, name, notes)
        except (DataLossError, ResourceExhaustedError) as error:
            raise type(error)(f"node {name!r}: {error}") from None
        except OpError as error:
            graph._roll_back(mark)
            why = Exception.__str__(error)
            if self.job.outline.is_saved and not self.job.missing_ops:
                raise InvalidArgumentError(f"node {name!r} (op {entry.op}): {why}") from None
        if "outputs" in notes:
            dtypes, shapes = from_json(notes["outputs"])
        else:
            uses = self.job.uses.get(self.block) or obstacles.Uses(self.block)
            self.job.uses[self.block] = uses
            self.job.spend(uses.count(entry) - 1)
            dtypes, shapes = uses.outputs(entry)
        attrs = {"Tout": dtypes, "shapes": shapes, "original": entry.attrs}
        return build(obstacles.stand_in_op(entry.op, why), [inputs], attrs, name)

    def _node(self, entry: Entry, inputs: list[Tensor], name: str, notes: dict[str, Any]) -> Node:
        is_function = entry.op in self.job.outline.functions
        if handler := self.job.handlers.get("PartitionedCall" if is_function else entry.op):
            node: Node = handler(self, entry, inputs, name)
            return node
        if entry.op in tensor_arrays.LOWERINGS:
            op_name, operands, attrs = tensor_arrays.lower(entry, inputs)
            return add_with_operands(op_name, operands, attrs, name)
        if (op := find_op(entry.op)) is None:
            self.job.missing_ops[entry.op] = None
            raise UnimplementedError(obstacles.why_unknown(entry.op))
        attrs = self._attrs(entry, op, notes.get("attrs", {}))
        outputs = sum(max(arg_length(x, attrs) or 0, 0) for x in op.outputs if x.length_attr)
        if outputs > self.job.room:
            self.job.spend(outputs)
        return graph_for([])._add(op, op.group_inputs(inputs, attrs), attrs, name)

    def _attrs(self, entry: Entry, op: OpDef, notes: Mapping[str, Any]) -> dict[str, Any]:
        # The inputs give their own dtypes, which differ from the file's where a list is carried.
        implied = {
            x.type_attr for x in op.inputs if entry.inputs and x.length_attr in (None, x.type_attr)
        }
        attrs = {}
        for key, proto in self.attrs_of(entry).items():
            if key in notes:
                attrs[key] = restore_attr(op.attrs[key], proto, notes[key])
            elif key in op.attrs and (self.job.outline.is_saved or key not in implied):
                attrs[key] = read_attr(op.attrs[key], proto)
            elif key not in op.attrs and not key.startswith("_"):
                raise UnimplementedError(f"its attr {key!r} is not supported")
        if op.name == "Const" and "value" in attrs:
            attrs.setdefault("dtype", attrs["value"].dtype)
        is_old = self.job.outline.producer <= _LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS
        if op.name == "Placeholder" and is_old and attrs.get("shape") == ():
            attrs["shape"] = UNKNOWN
        return attrs


def add_with_operands(op: str, operands: Sequence[Any], attrs: dict[str, Any], name: str) -> Node:
    """Add a node. Its plain operands are named under it, clear of the file's own names."""
    graph, definition = graph_for([]), REGISTRY.op(op)
    with scope_with(prefix=f"{name}/"):
        groups = as_tensors(graph, definition, [[x] for x in operands], attrs, user_line())
    return graph._add(definition, groups, attrs, name)
