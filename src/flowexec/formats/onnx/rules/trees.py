"""Rules for tree ensembles. Both of ONNX's forms become the tables of fx.TreeEnsemble."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowexec.core.dtypes import Array
from flowexec.core.errors import InvalidArgumentError, ResourceExhaustedError
from flowexec.formats.graph_def import limits
from flowexec.formats.onnx.rules.features import as_rows, first_given
from flowexec.formats.onnx.rules.operands import cast
from flowexec.formats.onnx.rules.predictors import labelled, transformed
from flowexec.formats.onnx.rules.table import rule
from flowexec.formats.onnx.weights import Weight
from flowexec.graph.building import add_node
from flowexec.graph.tensor import Tensor
from flowexec.kernels.array.joining import concat
from flowexec.kernels.array.selecting import where

# Whether each test holds for a feature that is below the threshold, equal to it, above it, and NaN.
# They are in the order in which TreeEnsemble numbers them.
_TESTS = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
}
_EQUAL, _MEMBER = 4, 6
_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
_TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
_NODE_ATTRS = """nodes_falsenodeids nodes_featureids nodes_missing_value_tracks_true nodes_modes
    nodes_nodeids nodes_treeids nodes_truenodeids nodes_values nodes_values_as_tensor
    base_values base_values_as_tensor"""
_HINTS = "nodes_hitrates nodes_hitrates_as_tensor"


def _listed_attrs(kind: str) -> str:
    """Return the attributes of the older form, whose leaves have weights for a `kind`."""
    parts = "ids", "nodeids", "treeids", "weights", "weights_as_tensor"
    return " ".join([_NODE_ATTRS, *(f"{kind}_{part}" for part in parts)])


def _children(tests: Any, takes_missing: Any, if_true: Any, if_false: Any) -> Array:
    holds = np.array(list(_TESTS.values()), bool)[tests]
    holds[:, -1] |= np.asarray(takes_missing, bool)
    return np.where(holds, np.reshape(if_true, (-1, 1)), np.reshape(if_false, (-1, 1)))


def _leaves(count: int, width: int, places: tuple[Any, Any], weights: Any, aggregate: str) -> Array:
    """Return each leaf's scores. One that it lacks must not count toward a minimum or a maximum."""
    if 8 * count * width > limits.REPEATED_BYTES:
        raise ResourceExhaustedError(f"{count:,} leaves of {width:,} scores would take over 1 GB")
    if min(np.min(axis, initial=0) for axis in places) < 0:
        raise InvalidArgumentError("a weight has a negative target")
    is_summed = aggregate in ("AVERAGE", "SUM")
    leaves = np.full((count, width), 0 if is_summed else math.nan, np.float64)
    (np.add if is_summed else np.fmin if aggregate == "MIN" else np.fmax).at(
        leaves, places, weights
    )
    return leaves


def _scores(
    x: Tensor,
    roots: Any,
    features: Any,
    thresholds: Any,
    children: Any,
    leaves: Array,
    aggregate: str,
) -> Tensor:
    dtype = "float64" if x.dtype == np.float64 else "float32"
    given = roots, features, thresholds, children, leaves
    with np.errstate(over="ignore"):
        tables = list(map(np.array, given, ["int64", "int64", dtype, "int64", dtype]))
    combine = {"AVERAGE": "add", "SUM": "add", "MIN": "fmin", "MAX": "fmax"}[aggregate]
    y = add_node("fx.TreeEnsemble", cast(as_rows(x), dtype), *tables, combine=combine)
    if combine != "add":
        return where(add_node("IsNan", y), 0, y)
    return y / len(roots) if aggregate == "AVERAGE" else y


def _numbers(attrs: Mapping[str, Any], key: str) -> Array:
    return first_given(key, stored=attrs.get(f"{key}_as_tensor"), float64=attrs.get(key, []))


def _listed_scores(
    x: Tensor, attrs: Mapping[str, Any], kind: str, width: int, aggregate: str
) -> Tensor:
    """Return the scores of the older form, which lists every node under its tree and its id."""
    trees, modes = attrs["nodes_treeids"], attrs["nodes_modes"]
    is_leaf = np.array([mode == "LEAF" for mode in modes], bool)
    codes = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1).tolist()
    code_of = dict(zip(zip(trees, attrs["nodes_nodeids"], strict=True), codes, strict=True))
    splits = np.flatnonzero(~is_leaf).tolist()

    def branch(key: str) -> list[int]:
        return [code_of[trees[index], attrs[key][index]] for index in splits]

    roots: dict[int, int] = {}
    for tree, code in zip(trees, codes, strict=True):
        roots.setdefault(tree, code)
    tests = [list(_TESTS).index(modes[index]) for index in splits]
    takes_missing = np.array(attrs.get("nodes_missing_value_tracks_true") or [0] * len(trees))
    children = _children(
        tests, takes_missing[splits], branch("nodes_truenodeids"), branch("nodes_falsenodeids")
    )
    owners = ~np.array(
        [
            code_of[node]
            for node in zip(attrs[f"{kind}_treeids"], attrs[f"{kind}_nodeids"], strict=True)
        ],
        np.int64,
    )
    # Some exporters give weights to splits too, which no row ever ends at.
    columns, weights, at_leaf = (
        np.array(attrs[f"{kind}_ids"], np.int64),
        _numbers(attrs, f"{kind}_weights"),
        owners >= 0,
    )
    places = owners[at_leaf], columns[at_leaf] * (width > 1)
    leaves = _leaves(int(is_leaf.sum()), width, places, weights[at_leaf], aggregate)
    features, thresholds = (
        np.array(attrs["nodes_featureids"])[splits],
        _numbers(attrs, "nodes_values")[splits],
    )
    return _scores(x, list(roots.values()), features, thresholds, children, leaves, aggregate)


def _with_base(scores: Tensor, base: Array) -> Tensor:
    return cast(scores + base.astype(scores.dtype) if base.size else scores, "float32")


@rule(
    "ai.onnx.ml.TreeEnsembleRegressor",
    ignore=_HINTS,
    passed_on=_listed_attrs("target"),
)
def _regressor(
    x: Tensor, *, aggregate_function: str, n_targets: int, post_transform: str, **attrs: Any
) -> Tensor:
    scores = _listed_scores(x, attrs, "target", n_targets, aggregate_function)
    return transformed(_with_base(scores, _numbers(attrs, "base_values")), post_transform)


@rule(
    "ai.onnx.ml.TreeEnsembleClassifier",
    ignore=_HINTS,
    passed_on=_listed_attrs("class"),
)
def _classifier(
    x: Tensor,
    *,
    post_transform: str,
    classlabels_int64s: Any = None,
    classlabels_strings: Any = None,
    **attrs: Any,
) -> list[Tensor]:
    classes, base = len(classlabels_strings or classlabels_int64s), _numbers(attrs, "base_values")
    if classes == 2 and len(set(attrs["class_ids"])) == 1:
        # The trees give one number for the second class: its probability, or else its margin.
        one = _with_base(_listed_scores(x, attrs, "class", 1, "SUM"), base[:1])
        is_probability = post_transform == "NONE" and (_numbers(attrs, "class_weights") >= 0).all()
        scores = concat([1 - one if is_probability else -one, one], 1)
    else:
        scores = _with_base(_listed_scores(x, attrs, "class", classes, "SUM"), base)
    labels = labelled(add_node("ArgMax", scores, 1), classlabels_int64s, classlabels_strings)
    return [labels, transformed(scores, post_transform)]


@rule("ai.onnx.ml.TreeEnsemble", ignore="nodes_hitrates")
def _ensemble(
    x: Tensor,
    *,
    aggregate_function: int,
    leaf_targetids: list[int],
    leaf_weights: Weight,
    n_targets: int,
    nodes_falseleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_modes: Weight,
    nodes_splits: Weight,
    nodes_trueleafs: list[int],
    nodes_truenodeids: list[int],
    post_transform: int,
    tree_roots: list[int],
    membership_values: Weight | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
) -> Tensor:
    def branch(ids: list[int], are_leaves: list[int]) -> list[int]:
        return [~node if is_leaf else node for node, is_leaf in zip(ids, are_leaves, strict=True)]

    columns = (
        nodes_featureids,
        nodes_splits.array().tolist(),
        nodes_modes.array().tolist(),
        nodes_missing_value_tracks_true or [0] * len(nodes_featureids),
        branch(nodes_truenodeids, nodes_trueleafs),
        branch(nodes_falsenodeids, nodes_falseleafs),
    )
    splits = list(zip(*columns, strict=True))
    _chain_memberships(
        splits, [] if membership_values is None else membership_values.array().tolist()
    )
    features, thresholds, *tests = map(list, zip(*splits, strict=True))
    aggregate, count = _AGGREGATES[aggregate_function], len(leaf_targetids)
    places = np.arange(count), np.array(leaf_targetids, np.int64)
    leaves = _leaves(count, n_targets, places, leaf_weights.array(), aggregate)
    scores = _scores(x, tree_roots, features, thresholds, _children(*tests), leaves, aggregate)
    return cast(transformed(scores, _TRANSFORMS[post_transform]), x.dtype)


def _chain_memberships(splits: list[tuple[Any, ...]], members: list[float]) -> None:
    """Replace each test for being in a set with a chain of tests for equality. NaN ends a set."""
    values = iter(members)
    for index, (feature, _, test, takes_missing, if_true, if_false) in enumerate(splits.copy()):
        if test == _MEMBER:
            splits[index] = feature, math.inf, _EQUAL, 0, if_false, if_false
            while not math.isnan(value := next(values, math.nan)):
                splits.append(splits[index])
                splits[index] = feature, value, _EQUAL, takes_missing, if_true, len(splits) - 1
