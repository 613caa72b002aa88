"""Shorthands for testing the ops on strings and on ragged and sparse tensors."""

import numpy as np

import flowexec as fx
from support.ops import run


def array(value):
    """Text becomes objects, and Python's numbers take 64 bits."""
    is_text = np.asarray(value).dtype.kind in "SU"
    return np.array(value, object if is_text else None)


def node(op, *inputs, **attrs):
    """The outputs of a new node of `fx.op`, or else of `op`. Plain inputs become constants."""
    tensors = [x if isinstance(x, fx.Tensor) else fx.constant(array(x)) for x in inputs]
    name = op if op in ("Add", "DenseBincount", "SparseToDense", "ZerosLike") else f"fx.{op}"
    return list(tensors[0].graph.create_node(name, tensors, attrs).outputs)


def results(op, *inputs, **attrs):
    """What a node gives, as lists, when nothing is known of its inputs before the run."""
    with fx.Graph():
        feeds = {fx.placeholder(x.dtype, None): x for x in map(array, inputs)}
        outputs = [x.tolist() for x in run(node(op, *feeds, **attrs), feeds)]
    return outputs[0] if len(outputs) == 1 else outputs
