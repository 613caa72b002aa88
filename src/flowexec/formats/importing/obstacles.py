"""Make stand-ins for the nodes that cannot be built.

A stand-in has output tensors, so it can be fed and built upon. It fails only the steps that need
it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from flowexec.core.errors import OpError
from flowexec.core.ops.attrs import AttrDef
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.specs import ArgDef
from flowexec.core.types.dtypes import DType, as_dtype
from flowexec.core.types.shapes import UNKNOWN, Shape
from flowexec.formats.graph_def import limits, tensors
from flowexec.formats.graph_def.notes import NOTES_ATTR
from flowexec.formats.graph_def.weights import Weights
from flowexec.formats.importing.op_lookup import find_op
from flowexec.formats.importing.outline import ALIAS, Block, Entry
from flowexec.graph.building import build
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

# Why some ops cannot run, by a pattern of their names.
_REASONS = {
    r"Variable(V2)?|VarHandleOp|ReadVariableOp|ResourceGather": "the model's variables are not"
    " frozen; load its SavedModel, or freeze it with TensorFlow's"
    " convert_variables_to_constants_v2",
    r"HashTable(V2)?|LookupTable(Find|Size)(V2)?": "a GraphDef does not say how its tables are"
    " filled; load its SavedModel, or feed the op's outputs",
    r"Resource((Sparse)?Apply\w+|Scatter\w+|StridedSliceAssign)": "of the writes to a variable,"
    " only assign, assign_add and assign_sub are supported",
    r"ReadFile|WriteFile|MatchingFiles|Save(V2|Slices)?|Restore(V2|Slice)?": "a model may not read"
    " or write files in a step; feed the contents instead",
    r"(Eager)?PyFunc(Stateless)?": "it calls Python code that the file does not hold; feed its"
    " outputs",
    r"XlaCallModule": "it holds a program that JAX compiled, not TensorFlow's ops; export the model"
    " to ONNX, or from Keras's TensorFlow back end",
    r"TRTEngineOp|TPUPartitionedCall|CudnnRNN(V[23])?": "it was made for one kind of device; export"
    " the model again on a CPU",
}
_OWN_TYPE_ATTRS = "Tout", "output_types", "out_type", "dtype", "T"

UNFED = "no step can feed a placeholder inside a subgraph; replace it through input_map"


def why_unknown(op: str) -> str:
    """Return why an op that is not registered cannot run, and what the user can do about it."""
    for pattern, reason in _REASONS.items():
        if re.fullmatch(pattern, op):
            return reason
    return (
        "the op is not supported; feed its outputs, or register it before the import"
        " (on the command line, with --library)"
    )


class StandIns:
    """The factory of one import's stand-ins."""

    def __init__(self, budget: limits.Budget, weights: Weights) -> None:
        self._budget = budget
        self._uses = functools.cache(_Uses)
        # Every call of a function shares the serialised attrs of the function's entries.
        self._original = functools.cache(functools.partial(_serialised_attrs, weights))

    def add(
        self,
        block: Block,
        entry: Entry,
        inputs: list[Tensor],
        name: str,
        why: str,
        types: tuple[list[DType], list[Shape]] | None,
    ) -> Node:
        """Add a stand-in. Without `types`, its outputs are guessed from the entries that read
        them.
        """
        if types is None:
            self._budget.spend(self._uses(block).count(entry))
            types = self._uses(block).outputs(entry)
        attrs = {"Tout": types[0], "shapes": types[1], "original": self._original(entry)}
        # In a subgraph, a Placeholder is a parameter. TensorFlow has this other name for it.
        op = "PlaceholderV2" if why == UNFED else entry.op
        return build(stand_in_op(op, why), [inputs], attrs, name)


def _serialised_attrs(weights: Weights, entry: Entry) -> dict[str, bytes]:
    """Return an entry's attrs as bytes.

    A protobuf message would keep its whole file in memory, and could not be sent to a cluster.
    """
    keys = sorted(entry.attrs.keys() - {NOTES_ATTR})
    return {
        key: weights.put_back(entry.attrs[key]).SerializeToString(deterministic=True)
        for key in keys
    }


@functools.lru_cache(maxsize=1024)
def stand_in_op(op: str, why: str) -> OpDef:
    """Return the op of a stand-in. Its attr `original` keeps the node's real attrs for saving."""
    attrs: list[str | AttrDef] = [
        "Tin: list(type)",
        "Tout: list(type)",
        "shapes: list(shape)",
        AttrDef("original", "any"),
    ]
    return OpDef.parse(
        op, ["inputs: Tin"], ["outputs: Tout"], attrs, shape_fn=_shapes, obstacle=why
    )


def _shapes(c: InferenceContext) -> None:
    for index, shape in enumerate(c.get_attr("shapes")):
        c.set_output(index, shape)


class _Uses:
    """The number and dtypes of each entry's outputs, as far as the entries that read them show."""

    def __init__(self, block: Block) -> None:
        self._dtypes: defaultdict[str, dict[int, DType | None]] = defaultdict(dict)
        self._note_block(block)

    def _note_block(self, block: Block) -> None:
        for ref, code in itertools.zip_longest(block.results, block.result_types):
            self._dtypes[ref.node].setdefault(ref.slot, _dtype_of(code) if code else None)
        for entry in block.entries:
            for ref, dtype in zip(entry.inputs, _input_dtypes(entry), strict=True):
                if self._dtypes[ref.node].get(ref.slot) is None:
                    self._dtypes[ref.node][ref.slot] = dtype
            for inner in entry.blocks.values():
                self._note_block(inner)

    def count(self, entry: Entry) -> int:
        return max(1 + max(self._dtypes[entry.name], default=0), len(_own_dtypes(entry)))

    def outputs(self, entry: Entry) -> tuple[list[DType], list[Shape]]:
        own, count = _own_dtypes(entry), self.count(entry)
        from_readers = [self._dtypes[entry.name].get(slot) for slot in range(count)]
        guesses = [*own, *[own[0] if own else as_dtype("float32")] * count]
        dtypes = [
            guess if x is None else x for x, guess in zip(from_readers, guesses, strict=False)
        ]
        return dtypes, [*_own_shapes(entry), *[UNKNOWN] * count][:count]


def _dtypes_in(entry: Entry, attr: str) -> list[DType]:
    if attr not in entry.attrs:
        return []
    value = entry.attrs[attr]
    return list(map(_dtype_of, [value.type] if value.HasField("type") else value.list.type))


def _dtype_of(code: int) -> DType:
    """Return the dtype with this code, or `object` for one that flowexec lacks, such as a
    resource.
    """
    try:
        return tensors.read_dtype(code)
    except OpError:
        return as_dtype("object")


def _own_dtypes(entry: Entry) -> list[DType]:
    """Return the output dtypes that an entry's own attrs suggest."""
    return next(filter(None, (_dtypes_in(entry, attr) for attr in _OWN_TYPE_ATTRS)), [])


def _own_shapes(entry: Entry) -> Iterable[Shape]:
    """Return the output shapes that a dataset's iterator declares. Other declared shapes may be
    stale.
    """
    with contextlib.suppress(OpError):
        if entry.op.startswith("IteratorGetNext") and "output_shapes" in entry.attrs:
            return list(map(tensors.read_shape, entry.attrs["output_shapes"].list.shape))
    return ()


def _input_dtypes(entry: Entry) -> Sequence[DType | None]:
    """Return the dtype that an entry expects of each input, or None where that is unknown."""
    count, definition = len(entry.inputs), find_op(entry.op)
    if entry.op in ("If", "Case", "PartitionedCall"):
        dtypes: list[DType | None] = [*_dtypes_in(entry, "Tin")]
        return [*[None] * count, *dtypes][len(dtypes) :]
    if definition is None:
        return [next(iter(_dtypes_in(entry, "T")), None) if entry.op == ALIAS else None] * count
    dtypes = []
    for argument in definition.inputs:
        own: list[DType | None] = [*_declared(entry, definition, argument)]
        if argument.length_attr not in (None, argument.type_attr):
            own = (own or [None]) * max(count - len(definition.inputs) + 1, 0)
        dtypes += own or [None]
    return [*dtypes, *[None] * count][:count]


def _declared(entry: Entry, op: OpDef, argument: ArgDef) -> list[DType]:
    if argument.type_attr is None:
        return [as_dtype(argument.dtype_name)]
    default = op.attrs[argument.type_attr].default
    return _dtypes_in(entry, argument.type_attr) or [default] * isinstance(default, np.dtype)
