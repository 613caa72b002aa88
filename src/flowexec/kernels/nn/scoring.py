"""Define the ops that score and decode a classifier's logits, which some signatures include."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError
from flowexec.core.ops.inference import InferenceContext
from flowexec.core.types.dims import Dim
from flowexec.core.types.dtypes import FLOATS, Array
from flowexec.core.types.shapes import Shape, broadcast
from flowexec.kernels.array.gathering import check_range
from flowexec.kernels.define import builtin, type_attr
from flowexec.kernels.inputs import new_dim, require_rank
from flowexec.kernels.math.elementwise import widened
from flowexec.kernels.sparse.layouts import sparse_rows


def _loss_and_gradient(logits: Array, labels: Array) -> tuple[Array, Array]:
    shifted = widened(logits) - logits.max(1, keepdims=True, initial=-np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    # A class that a sparse label does not pick adds nothing, even if its logit is -inf.
    terms = np.where(labels, logs, 0) if labels.dtype == bool else labels * logs
    return (-terms.sum(1)).astype(logits.dtype), (np.exp(logs) - labels).astype(logits.dtype)


def _dense_shape(c: InferenceContext) -> None:
    shape = broadcast(c.input(0), c.input(1)).with_rank(2)
    c.set_output(0, shape[:1])
    c.set_output(1, shape)


def _labelled(logits: Shape, labels: Shape) -> Shape:
    require_rank(logits, "logits", 2)
    require_rank(labels, "labels", 1)
    return logits.with_rank(2).merge(Shape([labels[0], None]))


def _sparse_shape(c: InferenceContext) -> None:
    c.set_output(1, shape := _labelled(c.input(0), c.input(1)))
    c.set_output(0, shape[:1])


_LOSS = "loss: T", "backprop: T"


@builtin(
    "fx.SoftmaxCrossEntropyWithLogits",
    inputs=["features: T", "labels: T"],
    outputs=_LOSS,
    attrs=[type_attr("T", FLOATS)],
    shape_fn=_dense_shape,
)
def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    logits, labels = np.broadcast_arrays(logits, labels)
    require_rank(logits.shape, "logits", 2)
    return _loss_and_gradient(logits, labels)


@builtin(
    "fx.SparseSoftmaxCrossEntropyWithLogits",
    inputs=["features: T", "labels: Tlabels"],
    outputs=_LOSS,
    attrs=[type_attr("T", FLOATS), "Tlabels: {int32, int64} = DT_INT64"],
    shape_fn=_sparse_shape,
)
def _sparse_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    _labelled(Shape(logits.shape), Shape(labels.shape))
    check_range(labels, logits.shape[1])
    return _loss_and_gradient(logits, labels[:, None] == np.arange(logits.shape[1]))


def _sequence_count(logits: Shape, lengths: Shape) -> Dim:
    require_rank(lengths, "sequence_length", 1)
    return logits.with_rank(3)[1:2].merge(lengths)[0]


def _greedy_shape(c: InferenceContext) -> None:
    batch, count = _sequence_count(c.input(0), c.input(1)), new_dim(c, "n")
    shapes: list[list[Dim]] = [[count, 2], [count], [2], [batch, 1]]
    for index, shape in enumerate(shapes):
        c.set_output(index, shape)


@builtin(
    "fx.CTCGreedyDecoder",
    inputs=["inputs: T", "sequence_length: int32"],
    outputs=[
        "decoded_indices: int64",
        "decoded_values: int64",
        "decoded_shape: int64",
        "log_probability: T",
    ],
    attrs=[
        "merge_repeated: bool = false",
        "blank_index: int = -1",
        "T: {float, double} = DT_FLOAT",
    ],
    shape_fn=_greedy_shape,
)
def _ctc_greedy(logits: Array, lengths: Array, *, merge_repeated: bool, blank_index: int) -> Any:
    """Return each sequence's best class at each time, without blanks, as a sparse matrix.

    The last output is each sequence's negated sum of its largest logits.
    """
    _sequence_count(Shape(logits.shape), Shape(lengths.shape))
    times, _, classes = logits.shape
    if not -classes <= blank_index < classes:
        raise InvalidArgumentError(f"blank_index {blank_index} is not one of {classes} classes")
    if (lengths > times).any():
        raise InvalidArgumentError(f"a sequence has length {lengths.max()}, in {times} time steps")
    best, is_inside = logits.argmax(2).T, np.arange(times) < lengths[:, None]
    is_kept = is_inside & (best != blank_index % classes)
    if merge_repeated:
        is_kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    return (
        *sparse_rows(best[is_kept].astype(np.int64), is_kept.sum(1)),
        -np.where(is_inside, logits.max(2).T, 0).sum(1, keepdims=True),
    )
