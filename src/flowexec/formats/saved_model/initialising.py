"""Work out what the restore op and the initialiser store in each variable and table.

Their ops are interpreted in order, but lazily: a value is computed only when a resource that the
signature uses needs it. So an optimiser's state is never read, and an op that cannot run affects
only what depends on it. The loader does the file reads itself, and otherwise runs only pure ops.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from flowexec.core.errors import (
    DataLossError,
    InvalidArgumentError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
    reason_of,
)
from flowexec.core.ops.registry import REGISTRY
from flowexec.core.types.dtypes import Array, DType
from flowexec.core.types.shapes import Shape
from flowexec.formats.folders import Folder
from flowexec.formats.graph_def import limits, tensors
from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.importing.op_nodes import OpNodes
from flowexec.formats.importing.outline import ALIAS, Block, Entry, Ref
from flowexec.formats.importing.outlining import Outline
from flowexec.formats.recording import note_unrepeatable
from flowexec.formats.saved_model import resources
from flowexec.formats.saved_model.bundle import Bundle
from flowexec.formats.saved_model.effects import resources_written_by
from flowexec.formats.saved_model.meta_graphs import Slice
from flowexec.formats.saved_model.resources import Resource, calls_of, is_ours
from flowexec.formats.saved_model.vocabularies import Vocabulary
from flowexec.graph.graph import Graph
from flowexec.graph.scopes import empty_scope
from flowexec.graph.subgraph import all_nodes
from flowexec.kernels.array.sources import constant
from flowexec.session.session import Session

# The ops that read files. The loader implements them itself.
FILE_READS = "ReadFile", "RestoreV2"

Lazy: TypeAlias = Callable[[], Array]
# A function that computes one output of an entry, given the output's index.
_Outputs: TypeAlias = Callable[[int], Array]


class Table(NamedTuple):
    keys: Array
    values: Array


class Initialiser:
    """A lazy interpreter of one outline's blocks, which then gives the contents of its resources.

    `slices` is given only for a model that has no saver, such as an older TensorFlow Hub module. In
    such a model, a variable that nothing assigns is in the checkpoint under its own name, unless
    `slices` says that it is part of a larger variable.
    """

    def __init__(
        self, outline: Outline, folder: Folder, slices: Mapping[str, Slice] | None
    ) -> None:
        self._outline, self._folder, self._slices = outline, folder, slices
        self._ops, self._bundle = OpNodes(outline), Bundle(folder)
        self._variables: dict[Resource, Lazy] = {}
        self._tables: dict[Resource, list[Callable[[], Table]]] = {}
        self._markers: dict[Resource, list[Lazy]] = {}
        self._bytes_left = limits.REPEATED_BYTES

    def variable(self, resource: Resource) -> Array:
        value = self._current(resource)()
        declared = declared_shape(resource, self._outline.producer)
        dtype = _dtype(resource, "dtype")
        try:
            declared.merge(Shape(value.shape))
            if value.dtype == dtype:
                return value
        except InvalidArgumentError:
            pass
        raise DataLossError(
            f"its variable {resource.name!r} is {dtype}{declared}, but its stored value is"
            f" {value.dtype}{list(value.shape)}; the checkpoint may be another model's"
        )

    def table(self, resource: Resource) -> Table:
        return self._table(resource, self._tables.get(resource, []))

    def run(self, block: Block, arguments: Mapping[str, Lazy]) -> list[Lazy]:
        """Interpret a block and return its lazy results. `arguments` replaces some entries, by
        name.
        """
        self._outline.budget.spend(len(block.entries))
        outputs = {name: _outputs_from([x]) for name, x in arguments.items()}

        def lazy(ref: Ref) -> Lazy:
            return functools.partial(outputs[ref.node], ref.slot)

        for entry in block.entries:
            if entry.name not in arguments:
                outputs[entry.name] = self._follow(entry, list(map(lazy, entry.inputs)))
        return list(map(lazy, block.results))

    def _follow(self, entry: Entry, inputs: list[Lazy]) -> _Outputs:
        """Interpret one entry: record its effect on resources now, and return its outputs
        lazily.
        """
        op, functions = entry.op, self._outline.functions
        if entry.obstacle is None and op == "PartitionedCall":
            block = functions.get(next(iter(calls_of(entry)), ""))
            if block and len(block.parameters) == len(inputs):
                return _outputs_from(
                    self.run(block, dict(zip(block.parameters, inputs, strict=True)))
                )
        if op in ("Identity", "IdentityN", "PlaceholderWithDefault", ALIAS):
            return _outputs_from(inputs * (1 + (op == ALIAS)))
        if entry.resources and op in resources.OPS and (outputs := self._use(entry, inputs)):
            return outputs
        if op == "RestoreV2" and len(inputs) == 3 and is_ours(op):
            return functools.partial(self._restored, inputs[1], inputs[2])
        if op == "ReadFile" and len(inputs) == 1 and is_ours(op):
            return _outputs_from([lambda: np.array(self._folder.read(_path(inputs[0]())), object)])
        for resource in resources_written_by(entry, functions):
            self._variables[resource] = refusal = functools.partial(_refuse, entry)
            self._tables[resource] = [refusal]
        computed = functools.cache(functools.partial(self._computed, entry, inputs))
        return lambda slot: _pick(computed(), slot)

    def _use(self, entry: Entry, inputs: list[Lazy]) -> _Outputs | None:
        """Interpret an op on a resource, or return None if the op is not supported."""
        resource, op = entry.resources[0], entry.op.removesuffix("V2")
        history = self._tables.get(resource, [])
        if entry.op in ("ReadVariableOp", resources.READ):
            return _outputs_from([self._current(resource)])
        if op in ("Assign", "AssignVariableOp") and len(inputs) == 1:
            self._variables[resource] = inputs[0]
        elif op == "InitializeTableFromTextFile" and len(inputs) == 1:
            self._tables[resource] = [functools.partial(self._from_file, entry, inputs[0])]
        elif entry.op in resources.TABLE_WRITES and len(inputs) == 2:
            earlier = history if op == "LookupTableInsert" else []
            self._outline.budget.spend(len(earlier))
            self._tables[resource] = [*earlier, lambda: Table(inputs[0](), inputs[1]())]
        elif entry.op in resources.TABLES:
            self._markers[resource] = inputs
        elif op == "LookupTableExport":
            table = functools.cache(functools.partial(self._table, resource, history))
            return lambda slot: _pick(table(), slot)
        elif op == "LookupTableSize":
            return _outputs_from(
                [lambda: np.array(len(self._table(resource, history).keys), np.int64)]
            )
        else:
            return None
        return _outputs_from(inputs)

    def _current(self, resource: Resource) -> Lazy:
        """Return the value that a variable has at this point of the interpretation."""

        def unassigned() -> Array:
            if self._slices is None:
                raise UnimplementedError(f"the model gives its variable {resource.name!r} no value")
            return self._bundle.read(
                *self._slices.get(resource.name, (resource.name.encode(), b""))
            )

        return self._variables.get(resource, unassigned)

    def _restored(self, names: Lazy, parts: Lazy, slot: int) -> Array:
        name, part = (_pick(x().ravel(), slot) for x in (names, parts))
        if not isinstance(name, bytes) or not isinstance(part, bytes):
            raise DataLossError("it is damaged: its restore op does not name its variables")
        return self._bundle.read(name, part)

    def _from_file(self, entry: Entry, path: Lazy) -> Table:
        def number(attr: str, default: int) -> int:
            return int(entry.attrs[attr].i) if attr in entry.attrs else default

        name, (resource,) = _path(path()), entry.resources
        vocabulary = Vocabulary.of(
            os.path.basename(name),
            self._folder.read(name),
            number("vocab_size", -1),
            entry.attrs["delimiter"].s if "delimiter" in entry.attrs else b"",
            number("offset", 0),
        )
        return Table(
            vocabulary.column(number("key_index", 0), _dtype(resource, "key_dtype")),
            vocabulary.column(number("value_index", 0), _dtype(resource, "value_dtype")),
        )

    def _table(self, resource: Resource, history: Sequence[Callable[[], Table]]) -> Table:
        """Return a table's contents after the writes in `history`. The last value of a key wins."""
        is_static = "Mutable" not in resource.op
        if is_static and not history:
            raise UnimplementedError(
                f"the model does not initialise its table {resource.name!r}; export it with"
                " main_op=tf.tables_initializer()"
            )
        parts = [self._checked(resource, part()) for part in history]
        if len(parts) != 1:
            empty = Table(
                np.empty(0, _dtype(resource, "key_dtype")),
                np.empty((0, *_value_sizes(resource)), _dtype(resource, "value_dtype")),
            )
            parts = [Table(*map(np.concatenate, zip(empty, *parts, strict=True)))]
        keys, values = parts[0]
        last = dict(zip(keys.tolist(), range(len(keys)), strict=True))
        if len(last) == len(keys):
            return parts[0]
        if is_static and np.any(clashes := values != values[[last[x] for x in keys.tolist()]]):
            raise InvalidArgumentError(
                f"its table {resource.name!r} has two values for the key"
                f" {keys.tolist()[np.argmax(clashes)]!r}"
            )
        return Table(keys[[*last.values()]], values[[*last.values()]])

    def _checked(self, resource: Resource, table: Table) -> Table:
        """Check a table's contents, and return them with one key per row and no unused buckets."""
        (keys, values), sizes = table, _value_sizes(resource)
        dtypes = _dtype(resource, "key_dtype"), _dtype(resource, "value_dtype")
        markers = [x() for x in self._markers.get(resource, ())]
        if any(x.size != 1 for x in markers) or keys.dtype.kind not in "iO":
            raise UnimplementedError(f"the keys of table {resource.name!r} are not ints or strings")
        if (keys.dtype, values.dtype) != dtypes or values.size != keys.size * math.prod(sizes):
            raise DataLossError(f"the contents of its table {resource.name!r} do not fit it")
        keys, values = keys.ravel(), values.reshape(keys.size, *sizes)
        if markers:
            unused = {x.item() for x in markers}
            is_used = np.array([x not in unused for x in keys.tolist()], bool)
            return Table(keys[is_used], values[is_used])
        return Table(keys, values)

    def _computed(self, entry: Entry, inputs: list[Lazy]) -> Sequence[Array]:
        """Run one pure op in a session of its own, within the limit on the initialiser's memory."""
        op = find_op(entry.op)
        if entry.obstacle or op is None or not op.pure:
            _refuse(entry)
        arrays = [x() for x in inputs]
        with empty_scope(), Graph() as graph:
            try:
                operands = list(map(constant, arrays))
                node = self._ops.add(entry.op, entry.attrs, {}, operands, entry.name)
            except InvalidArgumentError as error:
                why = reason_of(error)
                raise InvalidArgumentError(f"node {entry.name!r} (op {entry.op}): {why}") from None
        if node.op == "Const":
            return [node.attrs["value"]]
        self._bytes_left -= sum(x.nbytes for x in arrays if x.dtype.hasobject)
        for tensor in node.outputs:
            size = tensor.shape.size
            self._bytes_left -= size * tensor.dtype.itemsize if isinstance(size, int) else 0
        if self._bytes_left < 0:
            raise ResourceExhaustedError(f"its initialiser computes over 1 GiB, at {entry.name!r}")
        if not REGISTRY.ops_with_users_kernels().isdisjoint(x.op for x in all_nodes(graph)):
            note_unrepeatable()  # The cache's key cannot cover a user's code.
        try:
            with Session(graph, optimize=False) as session:
                results: list[Array] = session.run(list(node.outputs))
        except OpError as error:
            why = reason_of(error)
            raise InvalidArgumentError(f"its initialiser fails at {entry.name!r}: {why}") from None
        self._bytes_left -= sum(
            len(x) for y in results if y.dtype.hasobject for x in y.flat if _is_text(x)
        )
        return results


def _is_text(item: object) -> bool:
    return isinstance(item, str | bytes)


def declared_shape(variable: Resource, producer: int) -> Shape:
    shape = tensors.read_shape(variable.attrs["shape"].shape) if "shape" in variable.attrs else None
    # The oldest variable op wrote an unknown shape as that of a scalar.
    is_vague = shape is None or (
        shape == () and (variable.op == "Variable" or tensors.has_vague_scalars(producer))
    )
    return Shape(None if is_vague else shape)


def _dtype(resource: Resource, attr: str) -> DType:
    return tensors.read_dtype(resource.attrs[attr].type if attr in resource.attrs else 0)


def _value_sizes(table: Resource) -> list[int]:
    attrs = table.attrs
    return tensors.read_sizes(attrs["value_shape"].shape) if "value_shape" in attrs else []


def _path(array: Array) -> str:
    if array.size != 1 or not isinstance(path := array.item(), bytes):
        raise DataLossError("it is damaged: the name of a file is not one string")
    return os.fsdecode(path)


def _refuse(entry: Entry) -> NoReturn:
    raise UnimplementedError(
        f"its value comes from {entry.name!r} (op {entry.op}), but only pure ops run in a load"
    )


def _pick(items: Any, slot: int) -> Any:
    if slot >= len(items):
        raise DataLossError("it is damaged: its initialiser uses an output that a node lacks")
    return items[slot]


def _outputs_from(values: Sequence[Lazy]) -> _Outputs:
    """Return the outputs of an entry whose output `i` is `values[i]`."""
    return lambda slot: _pick(values, slot)()
