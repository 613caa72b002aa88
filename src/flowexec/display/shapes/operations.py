"""This module counts a node's arithmetic operations from its shapes.

A multiply-add counts as two.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping

from flowexec.core.types.shapes import Shape
from flowexec.display.structure.ops import Importance, importance_of_op, op_name_of
from flowexec.display.wording import short_op
from flowexec.graph.node import Node
from flowexec.graph.tensor import Tensor

# Ops of `Importance.MOVE` normally compute nothing, and the others do. These are the exceptions.
_COMPUTING = re.compile(
    r"Cast\w*|\w*[Qq]uantizeLinear|Where|Select(V2)?|(Not)?Equal|Less\w*|Greater\w*|Logical\w+"
    r"|And|Or|Not|All|Any|IsNa[nN]"
)
_MOVING = re.compile(r"Concat\w*|\w*Pad(V2)?|DepthToSpace|SpaceToDepth|Roll|Emit|VariableCell")
_Sizes = list[int]
# These are the indexes of the inputs that hold each recurrent cell's weights.
_CELL_WEIGHTS = {"BlockLSTM": [4], "LSTMBlockCell": [3], "GRUBlockCell": [2, 3]}


def count_operations(node: Node, shapes: Mapping[Tensor, Shape]) -> int | None:
    """Return the operations in one run of a node, or None if they cannot be counted.

    They cannot for a user's op, a node that cannot run, or an unknown size. Moving data counts for
    nothing. A pooling counts one operation for each element of each window, and any other op that
    is not a product counts one for each element of its largest tensor.
    """
    if node._def.module is not None or node._def.obstacle is not None:
        return None
    op = short_op(node)
    if (
        node._def.function_attrs
        or not node.outputs
        or _only_moves(op)
        or _only_moves(op_name_of(node))
    ):
        return 0
    known = [shapes[x] for x in (*node.inputs, node.outputs[0])]
    if not all(shape.is_static for shape in known):
        return None
    *inputs, output = [[size or 0 for size in shape.as_list()] for shape in known]
    if (products := _count_products(node, op, inputs, output)) is not None:
        return 2 * products
    if "ksize" in node._attrs:
        return math.prod(output) * math.prod(node._attrs["ksize"])
    return max(map(math.prod, [*inputs, output]))


@functools.lru_cache(maxsize=1024)
def _only_moves(op: str) -> bool:
    if importance_of_op(op) is Importance.MOVE:
        return not _COMPUTING.fullmatch(op)
    return bool(_MOVING.fullmatch(op))


def _count_products(node: Node, op: str, inputs: list[_Sizes], output: _Sizes) -> int | None:
    """Return the multiply-adds of a convolution, matrix product or recurrent cell, or else None."""
    if op in ("Conv2D", "Conv3D"):
        return math.prod(output) * math.prod(inputs[1][:-1])
    if op == "DepthwiseConv2dNative":
        return math.prod(output) * math.prod(inputs[1][:2])
    if op in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
        return math.prod(inputs[2]) * math.prod(inputs[1][:-1])
    if op == "MatMulInteger" or op.startswith(("MatMul", "BatchMatMul")):
        is_transposed = node._attrs.get("transpose_a") or node._attrs.get("adj_x")
        return math.prod(output) * inputs[0][-2 if is_transposed else -1]
    if op in _CELL_WEIGHTS:
        return math.prod(output[:-1]) * sum(math.prod(inputs[x]) for x in _CELL_WEIGHTS[op])
    if op == "Einsum" and len(inputs) > 1:
        return math.prod(output) * _summed_over(node._attrs["equation"], inputs)
    return None


def _summed_over(equation: str, inputs: list[_Sizes]) -> int:
    """Return how many terms each element of an Einsum's result is the sum of."""
    operands, arrow, result = re.sub(r"\s", "", equation).partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(operands.split(","), inputs, strict=False):
        head, _, tail = letters.partition("...")
        for letter, size in [
            *zip(head, shape, strict=False),
            *zip(tail[::-1], shape[::-1], strict=False),
        ]:
            sizes[letter] = max(size, sizes.get(letter, 0))
    is_kept = result.__contains__ if arrow else lambda letter: operands.count(letter) == 1
    return math.prod(size for letter, size in sizes.items() if not is_kept(letter))
