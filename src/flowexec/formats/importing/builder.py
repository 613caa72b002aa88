"""Build the entries of a block as nodes of the graph in scope."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    OpError,
    ResourceExhaustedError,
    reason_of,
)
from flowexec.core.system import progress
from flowexec.core.types.shapes import Shape
from flowexec.devices import canonical_device
from flowexec.formats.graph_def import limits
from flowexec.formats.graph_def.notes import from_json, read_notes
from flowexec.formats.importing import obstacles, tensor_arrays
from flowexec.formats.importing.op_nodes import OpNodes, add_with_operands
from flowexec.formats.importing.outline import ALIAS, Block, Entry, Ref
from flowexec.formats.importing.outlining import Outline
from flowexec.graph.building import current_graph
from flowexec.graph.node import Node, Origin
from flowexec.graph.scopes import current_scope, scope_with
from flowexec.graph.subgraph import Subgraph, is_parameter
from flowexec.graph.tensor import Tensor


class Built(NamedTuple):
    """The result of building one entry."""

    outputs: Sequence[Tensor]
    waits: Sequence[Node]  # The nodes that a control input on the entry must wait for.


# A handler builds an entry that needs more than one node of its own op. It is given the block's
# builder, the entry, its input tensors and the name for its node.
Handler: TypeAlias = Callable[["BlockBuilder", Entry, list[Tensor], str], Node | Built]


@dataclass
class Job:
    """The state that all the blocks of one import share."""

    outline: Outline
    handlers: Mapping[str, Handler]  # by op
    # Whether a saved graph is being restored unchanged, so that its symbolic sizes still hold.
    is_verbatim: bool
    # The shape invariants found so far for the variables of each loop.
    invariants: dict[Entry, list[Shape]] = field(default_factory=dict)
    own_handlers: Mapping[Entry, Handler] = field(default_factory=dict)  # by entry

    def __post_init__(self) -> None:
        self.ops = OpNodes(self.outline)
        self.stand_ins = obstacles.StandIns(self.outline.budget, self.outline.weights)


@dataclass
class BlockBuilder:
    """A single-use builder of one block. The names of its nodes start with `prefix`."""

    job: Job
    block: Block
    prefix: str
    depth: int = 0
    # The values of a function's own attrs, which its nodes may refer to.
    bindings: Mapping[str, Any] = field(default_factory=dict)
    # The entries built so far, by name: first this block's, then those of the enclosing blocks.
    built: ChainMap[str, Built] = field(default_factory=ChainMap)
    # The tensors from `input_map`, which replace some outputs of those entries.
    replaced: Mapping[Ref, Tensor] = field(default_factory=dict)

    def for_part(self, block: Block) -> BlockBuilder:
        """Return a builder for a branch or a loop body that was made from this block's own
        nodes.
        """
        seen, depth = self.built.new_child(), self.depth + 1
        return BlockBuilder(self.job, block, self.prefix, depth, self.bindings, seen, self.replaced)

    def for_function(self, block: Block, prefix: str, attrs: Mapping[str, Any]) -> BlockBuilder:
        """Return a builder for the block of a function that is called with `attrs`."""
        return BlockBuilder(self.job, block, prefix, self.depth + 1, self._bound(attrs))

    def build(
        self, arguments: Sequence[Tensor] = (), after: Sequence[Node] = ()
    ) -> tuple[list[Tensor], list[Node]]:
        """Add a node for each entry, and return the block's results and the nodes of its targets.

        The new nodes get `after` as control inputs.
        """
        limits.check_nesting(self.depth, "loops, branches and calls")
        if len(arguments) != (count := len(self.block.parameters)):
            raise InvalidArgumentError(f"its function takes {count} inputs, not {len(arguments)}")
        for name, argument in zip(self.block.parameters, arguments, strict=True):
            self.built[name] = Built([argument], ())
        for entry in self.block.entries:
            progress.count("nodes")
            if entry.name not in self.built.maps[0]:
                self.built[entry.name] = self._build(entry, after)
        results = [self._tensor(ref, "its function") for ref in self.block.results]
        return results, self._waits(self.block.targets)

    def attrs_of(self, entry: Entry) -> Mapping[str, Any]:
        return self._bound(entry.attrs)

    def notes_of(self, entry: Entry) -> dict[str, Any]:
        return read_notes(entry.attrs) if self.job.outline.is_saved else {}

    def _bound(self, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `attrs` with each reference to one of the function's attrs replaced by its
        value.
        """
        if not self.bindings:
            return attrs
        return {key: self.bindings.get(x.placeholder, x) for key, x in attrs.items()}

    def _tensor(self, ref: Ref, user: str) -> Tensor:
        if ref in self.replaced:
            return self.replaced[ref]
        outputs = self.built[ref.node].outputs if ref.node in self.built else ()
        if ref.slot >= len(outputs):
            raise DataLossError(f"{user} has a dangling input: there is no {ref.node}:{ref.slot}")
        return outputs[ref.slot]

    def _waits(self, names: Sequence[str]) -> list[Node]:
        return [node for name in names if name in self.built for node in self.built[name].waits]

    def _build(self, entry: Entry, after: Sequence[Node]) -> Built:
        inputs = [self._tensor(ref, f"node {entry.name!r}") for ref in entry.inputs]
        waits = self._waits(entry.after)
        unused = tensor_arrays.unused_inputs(entry.op, inputs)
        waits += [x.node for x in unused if not is_parameter(x.node)]
        self.job.outline.budget.spend(1 + len(inputs) + len(waits) + len(after))
        if entry.op == ALIAS:
            return self._alias(entry, inputs[0], waits)
        node = self._node(entry, inputs, waits if entry.op == "Const" else [*waits, *after])
        if isinstance(node, Built):
            return node
        if entry.op == "TensorArrayV3":  # The list is both its handle and its flow.
            return Built(node.outputs * 2, [node])
        # A pivot is the Identity that TensorFlow makes a branch's constants wait for, only to put
        # them in that branch. In a subgraph the wait is needless and slow, so it is skipped.
        is_pivot = entry.op == "Identity" and any(is_parameter(x.node) for x in node.inputs)
        return Built(node.outputs, waits if is_pivot and not self.job.outline.is_saved else [node])

    def _alias(self, entry: Entry, source: Tensor, waits: list[Node]) -> Built:
        """Forward `source`, through an Identity only if there are control inputs to keep.

        The result has two outputs, since the entry may have been a Switch.
        """
        if waits:
            source = self._node(Entry(entry.name, "Identity"), [source], waits).outputs[0]
        source = current_graph()._capture(source)
        return Built([source, source], () if is_parameter(source.node) else [source.node])

    def _node(self, entry: Entry, inputs: list[Tensor], waits: list[Node]) -> Node | Built:
        """Build an entry with its name, device and control inputs, or add a stand-in for it."""
        scope, notes = current_scope.get(), self.notes_of(entry)
        name = self._free_name(notes.get("name", entry.name))
        has_device = self.job.outline.is_saved and entry.device
        device = canonical_device(entry.device) if has_device else scope.device
        from_user = () if entry.op in ("Const", "Placeholder") else scope.control_inputs
        with scope_with(prefix="", device=device, control_inputs=controls([*from_user, *waits])):
            outcome = entry.obstacle or notes.get("obstacle") or self._attempt(entry, inputs, name)
            if not isinstance(outcome, Node | Built):
                types = from_json(notes.get("outputs"))
                outcome = self.job.stand_ins.add(self.block, entry, inputs, name, outcome, types)
        if "origin" in notes and isinstance(outcome, Node):
            outcome._origin = self._origin(*notes["origin"])
        return outcome

    def _origin(self, path: Any, op: Any, classes: Any, shape: Any) -> Origin:
        path = f"{self.prefix}{path}" if path else ""
        return Origin(path, str(op), tuple(map(str, classes)), tuple(abs(int(x)) for x in shape))

    def _free_name(self, own: str) -> str:
        """Return an unused node name. A suffix, if one is needed, avoids the names of later
        entries.
        """
        names, wanted = current_graph()._names, self.prefix + own
        if (name := names.free(wanted)) != wanted:
            suffix = int(name.rpartition("_")[2])
            while name.removeprefix(self.prefix) in self.block.names or names.free(name) != name:
                name = f"{wanted}_{(suffix := suffix + 1)}"
            names.note_repeat(wanted, name)
        return name

    def _attempt(self, entry: Entry, inputs: list[Tensor], name: str) -> Node | Built | str:
        """Build an entry, or undo the attempt and return the reason why the entry cannot be
        built.
        """
        graph, job = current_graph(), self.job
        mark, is_call = len(graph._nodes), entry.op in job.outline.functions
        if entry.op == "Placeholder" and isinstance(graph, Subgraph):
            return obstacles.UNFED
        try:
            by_op = job.handlers.get("PartitionedCall" if is_call else entry.op)
            if handler := job.own_handlers.get(entry, by_op):
                return handler(self, entry, inputs, name)
            if entry.may_miss_writes:
                strict = add_with_operands("fx.TensorListStrict", inputs[-1:], {}, f"{name}/strict")
                inputs = [*inputs[:-1], *strict.outputs]
            if entry.op in tensor_arrays.LOWERINGS:
                lowered = tensor_arrays.lower(entry, self.attrs_of(entry), inputs)
                return add_with_operands(*lowered, name)
            return job.ops.add(entry.op, self.attrs_of(entry), self.notes_of(entry), inputs, name)
        except (DataLossError, ResourceExhaustedError) as error:
            raise type(error)(f"node {name!r}: {error}") from None
        except OpError as error:
            graph._roll_back(mark)
            why = reason_of(error)  # The stand-in will add the location.
            if job.outline.is_saved and not job.ops.missing:
                raise InvalidArgumentError(f"node {name!r} (op {entry.op}): {why}") from None
            return why


def controls(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Return the control inputs that make a node of the graph in scope run after all of `nodes`."""
    return tuple(dict.fromkeys(filter(None, map(current_graph()._control_input_for, nodes))))
