"""Map the op names in a file to registered ops, or to the ops that the importer rewrites."""

from __future__ import annotations

from typing import Any

from flowexec.core.ops.op_def import OpDef
from flowexec.core.ops.registry import BUILTIN_PREFIX, REGISTRY
from flowexec.formats.importing.tensor_arrays import LOWERINGS
from flowexec.formats.recording import note_unrepeatable

_SAME_AS = {
    **{f"Ref{op}": op for op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")},
    **{f"Stateless{op}": op for op in ("Case", "If", "While")},
    "BatchFunction": "PartitionedCall",  # Its batches only save time, and fx.batched can do that.
    "HostConst": "Const",
    "PlaceholderV2": "Placeholder",
    "StatefulPartitionedCall": "PartitionedCall",
}

# The output arguments of the ops that the importer replaces.
_OUTPUTS = {
    "Switch": ["output_false", "output_true"],
    "Merge": ["output", "value_index"],
    "TensorArrayV3": ["handle", "flow"],
    "TensorArrayConcatV3": ["value", "lengths"],
    **{op: ["output"] for op in ("Case", "PartitionedCall")},
    "BatchFunction": ["out_tensors"],
    "_SwitchN": ["outputs"],
}

# The ops that an import rewrites, so that they run though none of them is registered.
REWRITTEN_OPS = frozenset(
    {*_SAME_AS, *_SAME_AS.values(), *_OUTPUTS, *LOWERINGS, "LoopCond"}
    - {"Const", "Identity", "If", "Placeholder", "While"}
)


def plain_op(op: str) -> str:
    """Return the basic op that `op` is a variant of, such as If for StatelessIf, or else `op`."""
    return _SAME_AS[op] if op in _SAME_AS and not REGISTRY.has_op(op) else op


def find_op(op: str, is_saved: bool = False) -> OpDef | None:
    """Return the op that a file names, or None. A user's op takes precedence over a built-in `fx.`
    op.

    A saved graph names each op in full, so there a built-in op never replaces a user's missing op.
    An `@fx.op` is named `module.function`. A script's module is `__main__` only while that script
    is being run, so `__main__` matches any module if the match is unique.
    """
    found = _registered(op, is_saved)
    if found is not None and found.module is not None:
        note_unrepeatable()  # The cache's key cannot cover a user's code.
    return found


def _registered(op: str, is_saved: bool) -> OpDef | None:
    if REGISTRY.has_op(op):
        return REGISTRY.op(op)
    if not is_saved and REGISTRY.has_op(BUILTIN_PREFIX + op):
        return REGISTRY.op(BUILTIN_PREFIX + op)
    module, _, function = op.rpartition(".")
    namesakes = [
        other
        for name, other in (REGISTRY.ops.items() if module else ())
        if name == f"{other.module}.{function}" and "__main__" in (module, other.module)
    ]
    return namesakes[0] if len(namesakes) == 1 else None


def output_arguments(node: Any, signature: Any) -> dict[str, int]:
    """Return the index of the first output of each of a node's output arguments, by name.

    The result is empty for an unknown op. `signature` is that of the function that the node calls,
    if it calls one.
    """
    op = plain_op(node.op)
    if signature or (op in _OUTPUTS and not REGISTRY.has_op(node.op)):
        names = (
            [x.name for x in signature.output_arg]
            if signature
            else _OUTPUTS.get(node.op, _OUTPUTS[op])
        )
        return {name: slot for slot, name in enumerate(names)}
    starts, slot = {}, 0
    for argument in definition.outputs if (definition := find_op(op)) else ():
        starts[argument.name], length = slot, 1
        if argument.length_attr is not None and argument.length_attr in node.attr:
            attr = node.attr[argument.length_attr]
            length = max(attr.i, len(attr.list.type))
        slot += length
    return starts
