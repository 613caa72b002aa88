"""This module says how important each op is in describing a layer, and which of its attrs
matter.
"""

from __future__ import annotations

import enum
import functools
import re

from flowexec.display import wording as w
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor


class Importance(enum.IntEnum):
    """How much an op says about its layer. A group is described by its most important ops."""

    MOVE = 0
    ARITHMETIC = 1
    COMBINING = 2
    ACTIVATION = 3
    OTHER = 4
    PRODUCT = 5
    CUSTOM = 6  # a user's op, control flow, or a node that cannot run


ONNX_CONTROL_FLOW = "If", "Loop", "Scan", "SequenceMap"
# The names are both TensorFlow's and ONNX's.
_OP_PATTERNS = {
    Importance.MOVE: r"Identity\w*|Cast\w*|Bitcast|Reshape|Flatten|Squeeze|Unsqueeze|Expand(Dims)?"
    r"|Transpose|(Strided)?Slice|Split\w?|Pack|Unpack|Tile|BroadcastTo|Reverse(V2)?|Gather\w*"
    r"|Shape\w?|Size|Rank|Range|Fill|Const\w*|(Zeros|Ones)Like|EnsureShape|StopGradient|NoOp"
    r"|Placeholder\w*|\w*TensorList\w*|SpaceToBatch\w*|BatchToSpace\w*|ToBytes|ToText"
    r"|\w*[Qq]uantizeLinear|Dropout|Where|Select(V2)?|(Not)?Equal|Less\w*|Greater\w*|Logical\w+"
    r"|And|Or|Not|All|Any|IsNa[nN]|Assert|Variable(Read|Assign)|\w*GetKeyCounter\w*|\w*GetAlg",
    Importance.ARITHMETIC: r"Add\w*|BiasAdd\w*|Sub|Mul\w{0,5}|\w*Div\w*|Neg|Pow|R?[sS]qrt"
    r"|Square\w*|Abs|Exp|Log|Maximum|Minimum|Reciprocal|Floor\w*|Mod|Ceil|Round|Sign|Sin|Cos",
    Importance.COMBINING: r"Concat\w*|\w*Pad(V2)?|Reduce[A-Z]\w+|Mean|Sum|Prod|Max|Min|Cum[sS]um",
    Importance.ACTIVATION: r"\w*Relu6?|\w*[eE]lu|\w*Sigmoid|Tanh|\w*Swish|Mish|Softplus|Softsign"
    r"|Erfc?|Clip\w*",
    Importance.PRODUCT: r"\w*Conv(\dD\w*|\dd\w*|Transpose|Integer)?|\w*MatMul\w*|\w*Gemm|Einsum"
    r"|\w*Attention|\w*LSTM\w*|GRU\w*|RNN|TreeEnsemble\w*|Linear(Classifier|Regressor)|SVM\w+",
}
_SETTINGS = "equation", "block_size", "alpha", "depth_radius", "num_buckets"


def op_name_of(node: Node) -> str:
    """Return a node's op, under the name that its model's file uses."""
    op = node._origin.op if node._origin else ""
    if op and (op not in ONNX_CONTROL_FLOW or node._def.function_attrs):
        return op
    # The op that stands for a model on ONNX Runtime has the model's digest in its name.
    return re.sub(r"_[0-9a-f]{32}$", "", w.short_op(node))


def importance_of(node: Node, has_table: bool = False) -> Importance:
    """Return a node's importance.

    A gather from a table of weights is an embedding layer, so it counts as a product.
    """
    if node._def.module is not None or node._def.obstacle is not None:
        return Importance.CUSTOM
    op_name = op_name_of(node)
    if has_table and op_name.startswith("Gather"):
        return Importance.PRODUCT
    importance = importance_of_op(op_name)
    return (
        Importance.CUSTOM
        if importance is Importance.OTHER and node._def.function_attrs
        else importance
    )


@functools.lru_cache(maxsize=1024)
def importance_of_op(op_name: str) -> Importance:
    return next(
        (importance for importance, names in _OP_PATTERNS.items() if re.fullmatch(names, op_name)),
        Importance.OTHER,
    )


def main_node(nodes: list[Node]) -> Node:
    """Return the node that does the work, among the nodes that one node of a model's file
    became.
    """
    return max(reversed(nodes), key=lambda node: importance_of_op(w.short_op(node)))


def is_weight(constant: Tensor) -> bool:
    """Return whether a constant holds parameters. Scalars, sizes, indexes and masks do not."""
    dtype = constant.dtype
    is_quantized = dtype.kind in "iu" and dtype.itemsize == 1
    return bool(constant.shape.rank and constant.shape.size) and (
        is_quantized or dtype.kind not in "biuOSU"
    )


def settings_of(node: Node) -> list[str]:
    """Return the attrs that a model's reader cares about, as text, omitting those with no
    effect.
    """
    if node._def.module is not None or node._def.obstacle is not None:
        return []
    attrs, found = node._attrs, []
    for key, label in ("ksize", "window"), ("strides", "strides"), ("dilations", "dilations"):
        if set(sizes := _spatial(node, attrs.get(key) or ())) - {1}:
            found.append(f"{label} {'×'.join(map(str, sizes))}")
    if "strides" in attrs and (rates := _dilation_by_batching(node)):
        found.append(f"dilations {'×'.join(map(str, rates))}")
    if attrs.get("padding") == "SAME":
        found.append("padding same")
    elif amounts := _spatial(node, attrs.get("explicit_paddings") or (), 2):
        found.append(f"padding {amounts[0] if len(set(amounts)) == 1 else amounts}")
    return found + [f"{key} {_setting(attrs[key])}" for key in _SETTINGS if key in attrs]


def _dilation_by_batching(node: Node) -> list[int]:
    """Return the dilations of a convolution whose input comes from a SpaceToBatchND.

    TensorFlow dilates a convolution by first moving the input's rows into its batch.
    """
    source = node.inputs[0].node
    while source.op in ("ExpandDims", "Identity") and source.inputs:
        source = source.inputs[0].node
    is_batched = source.op == "SpaceToBatchND" and len(source.inputs) > 1
    rates = source.inputs[1]._facts.known_value if is_batched else None
    return [] if rates is None else rates.ravel().tolist()


def _spatial(node: Node, values: list[int] | tuple[()], each: int = 1) -> list[int]:
    """Drop the batch and the channels from an attr that has `each` values for every axis."""
    is_channels_first = str(node._attrs.get("data_format")).startswith("NC")
    return list(values[2 * each :] if is_channels_first else values[each:-each])


def _setting(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
