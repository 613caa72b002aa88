"""These rules build the linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowexec.core.errors import InvalidArgumentError, UnimplementedError
from flowexec.formats.onnx.rules.features import as_rows, first_given
from flowexec.formats.onnx.rules.loops import free_name, loop
from flowexec.formats.onnx.rules.operands import cast
from flowexec.formats.onnx.rules.table import rule
from flowexec.graph.building import add_node
from flowexec.graph.operators import matmul
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat
from flowexec.kernels.array.selecting import where
from flowexec.kernels.math.magnitudes import clip

_MOST_COUPLED = 256
_MIN_PROBABILITY = 1e-7


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    if post_transform == "NONE":
        return scores
    if post_transform in ("LOGISTIC", "SOFTMAX"):
        return add_node("Sigmoid" if post_transform == "LOGISTIC" else "Softmax", scores)
    if post_transform == "SOFTMAX_ZERO":
        return where(scores == 0, 0, add_node("Softmax", where(scores == 0, -math.inf, scores)))
    raise UnimplementedError(f"the post_transform {post_transform} is not supported")


def labelled(winners: Tensor, ints: Any, strings: Any) -> Tensor:
    """Return the class labels with the indexes `winners`."""
    return add_node("GatherV2", first_given("class labels", object=strings, int64=ints), winners, 0)


def _affine(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Tensor:
    weights = np.array(coefficients, np.float32).reshape(count, -1).T
    y = matmul(cast(as_rows(x), "float32"), weights)
    return y + np.array(intercepts, np.float32) if intercepts else y


@rule("ai.onnx.ml.LinearRegressor")
def _linear_regressor(
    x: Tensor,
    *,
    coefficients: list[float],
    post_transform: str,
    targets: int,
    intercepts: Sequence[float] = (),
) -> Tensor:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@rule("ai.onnx.ml.LinearClassifier", ignore="multi_class")
def _linear_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    post_transform: str,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    intercepts: Sequence[float] = (),
) -> list[Tensor]:
    classes = len(classlabels_strings or classlabels_ints)
    scores = _affine(x, coefficients, intercepts, len(intercepts) or classes)
    if len(intercepts) == 1:
        raise UnimplementedError("runtimes disagree on the scores of two classes that share a row")
    labels = labelled(add_node("ArgMax", scores, 1), classlabels_ints, classlabels_strings)
    return [labels, transformed(scores, post_transform)]


def _similarities(
    x: Tensor, vectors: Sequence[float], count: int, kind: str, settings: Sequence[float]
) -> Tensor:
    """Return the kernel function of each row of `x` and each support vector."""
    gamma, offset, degree = settings or (0, 0, 0)
    # The distance is a difference of large terms, which float32 would lose.
    rows, columns = cast(as_rows(x), "float64"), np.array(vectors).reshape(count, -1).T
    products = matmul(rows, columns)
    if kind == "RBF":
        lengths = add_node("Sum", rows * rows, 1, keep_dims=True) + (columns**2).sum(0)
        return add_node("Exp", -gamma * (lengths - 2 * products))
    if kind == "POLY":
        return (gamma * products + offset) ** degree
    if kind == "SIGMOID":
        return add_node("Tanh", gamma * products + offset)
    if kind != "LINEAR":
        raise InvalidArgumentError(f"there is no kernel_type {kind!r}")
    return products


@rule("ai.onnx.ml.SVMRegressor")
def _vector_regressor(
    x: Tensor,
    *,
    coefficients: list[float],
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    rho: list[float],
    kernel_params: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    if n_supports:
        x = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = cast(
        matmul(cast(as_rows(x), "float64"), np.array(coefficients)[:, None]) + rho[0], "float32"
    )
    return transformed(where(y > 0, np.float32(1), -1) if one_class else y, post_transform)


@rule("ai.onnx.ml.SVMClassifier")
def _vector_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    kernel_type: str,
    post_transform: str,
    rho: list[float],
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Tensor]:
    """Build a one-against-one classifier, in which each pair of classes votes for one of the
    two.
    """
    if not 2 <= (classes := len(vectors_per_class)) <= _MOST_COUPLED:
        raise UnimplementedError(f"it must have support vectors for 2 to {_MOST_COUPLED} classes")
    pairs = np.array(list(itertools.combinations(range(classes), 2)))
    count, edges = sum(vectors_per_class), np.cumsum([0, *vectors_per_class])
    duals, weights = np.reshape(coefficients, (classes - 1, count)), np.zeros((count, len(pairs)))
    for column, (first, second) in enumerate(pairs):
        for own, row in (first, second - 1), (second, first):
            weights[edges[own] : edges[own + 1], column] = duals[row, edges[own] : edges[own + 1]]
    scores = matmul(_similarities(x, support_vectors, count, kernel_type, kernel_params), weights)
    scores = scores + np.array(rho)
    votes = add_node("DenseBincount", where(scores > 0, *pairs.T), classes, np.zeros(0, np.int64))
    labels = labelled(add_node("ArgMax", votes, 1), classlabels_ints, classlabels_strings)
    if prob_a:
        probabilities = add_node("Sigmoid", -(scores * np.array(prob_a) + np.array(prob_b)))
        scores = _coupled(
            clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY), pairs, classes
        )
    elif classes == 2:
        scores = concat([-scores, scores], 1)
    return [labels, transformed(cast(scores, "float32"), post_transform)]


def _coupled(probabilities: Tensor, pairs: Any, classes: int) -> Tensor:
    """Return each class's probability, given the probability that the first class of each pair
    wins.

    This is the second method of Wu, Lin and Weng (2004). It stops iterating where LIBSVM does,
    which is early enough to affect the result.
    """
    places = np.full((classes, classes), 2 * len(pairs))
    places[tuple(pairs.T)], places[tuple(pairs.T[::-1])] = np.arange(2 * len(pairs)).reshape(2, -1)
    wins = add_node(
        "GatherV2",
        concat([probabilities, 1 - probabilities, 0 * probabilities[:, :1]], 1),
        places,
        1,
    )
    identity, losses = np.eye(classes), wins.swapaxes(1, 2)
    q = add_node("Sum", losses * losses, 2, keep_dims=True) * identity - wins * losses

    def gaps(p: Tensor) -> Tensor:
        qp = add_node("Sum", q * p[:, None], 2)
        return add_node("Sum", p * qp, 1, keep_dims=True) - qp

    def sweep(_: Tensor, variables: list[Any]) -> tuple[None, list[Any], list[Tensor]]:
        (before,) = (p,) = variables
        for index in range(classes):
            step = gaps(p)[:, index, None] / q[:, index, index, None]
            p = (p + step * identity[index]) / (1 + step)
        is_close = add_node("Max", abs(gaps(before)), 1, keep_dims=True) < 0.005 / classes
        return None, [where(is_close, before, p)], []

    start = add_node("ZerosLike", q[:, 0]) + 1 / classes
    return loop(free_name("While"), sweep, [start], max(100, classes))[0][0]  # type: ignore[no-any-return]
