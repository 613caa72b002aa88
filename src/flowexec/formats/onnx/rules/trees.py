"""These rules build tree ensembles. Both of ONNX's forms become the tables of fx.TreeEnsemble."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowexec.core.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from flowexec.core.types.dtypes import Array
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
# The ufunc for each aggregate function, also in the order of TreeEnsemble's numbers.
_COMBINATIONS = {"AVERAGE": "add", "SUM": "add", "MIN": "fmin", "MAX": "fmax"}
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
    """Return each split's child for a feature that is below, at or above its threshold, or is
    NaN.
    """
    holds = np.array(list(_TESTS.values()), bool)[tests]
    holds[:, -1] |= np.asarray(takes_missing, bool)
    return np.where(holds, np.reshape(if_true, (-1, 1)), np.reshape(if_false, (-1, 1)))


def _leaves(count: int, width: int, places: tuple[Any, Any], weights: Any, aggregate: str) -> Array:
    """Return a row of scores for each leaf. A missing score is 0 for a sum, and otherwise NaN,
    which is skipped.
    """
    _check_table(count, width)
    if min(np.min(axis, initial=0) for axis in places) < 0:
        raise InvalidArgumentError("a weight has a negative target")
    combine = _COMBINATIONS[aggregate]
    leaves = np.full((count, width), 0 if combine == "add" else math.nan, np.float64)
    getattr(np, combine).at(leaves, places, weights)
    return leaves


def _check_table(rows: int, columns: int) -> None:
    if 8 * rows * columns > limits.REPEATED_BYTES:
        raise ResourceExhaustedError(f"a table of {rows:,} by {columns:,} would take over 1 GB")


class _Forest(NamedTuple):
    """The inputs of fx.TreeEnsemble after the first."""

    roots: Any
    features: Any
    thresholds: Any
    children: Any
    leaves: Array


def _scores(x: Tensor, forest: _Forest, trees: int, aggregate: str) -> Tensor:
    dtype = "float64" if x.dtype == np.float64 else "float32"
    with np.errstate(over="ignore"):
        tables = list(map(np.array, forest, ["int64", "int64", dtype, "int64", dtype]))
    combine = _COMBINATIONS[aggregate]
    y = add_node("fx.TreeEnsemble", cast(as_rows(x), dtype), *tables, combine=combine)
    if combine != "add":
        return where(add_node("IsNan", y), 0, y)
    return y / trees if aggregate == "AVERAGE" else y


def _numbers(attrs: Mapping[str, Any], key: str) -> Array:
    """Return the attribute `key` as an array, whether it is given as a list or as
    `key_as_tensor`.
    """
    return first_given(key, stored=attrs.get(f"{key}_as_tensor"), float64=attrs.get(key, []))


def _listed_scores(
    x: Tensor, attrs: Mapping[str, Any], kind: str, width: int, aggregate: str
) -> Tensor:
    """Return the scores of the older form, which lists every node under its tree and its id."""
    trees, modes = attrs["nodes_treeids"], attrs["nodes_modes"]
    is_leaf = np.array([mode == "LEAF" for mode in modes], bool)
    splits, leaf_count = np.flatnonzero(~is_leaf), int(is_leaf.sum())
    # As in fx.TreeEnsemble, split number i has the code i, and leaf number i has the code ~i.
    codes = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    keys = _node_keys(trees, attrs["nodes_nodeids"])
    order = keys.argsort()

    def codes_of(wanted: Array) -> Array:
        found = order.take(keys.searchsorted(wanted, sorter=order), mode="clip")
        if (keys[found] != wanted).any():
            raise InvalidArgumentError("it refers to a node that its tree does not have")
        return codes[found]

    if_true = codes_of(_node_keys(trees, attrs["nodes_truenodeids"])[splits])
    if_false = codes_of(_node_keys(trees, attrs["nodes_falsenodeids"])[splits])
    numbers = {mode: number for number, mode in enumerate(_TESTS)}
    tests = [numbers[mode] for mode in modes if mode != "LEAF"]
    takes_missing = np.array(attrs.get("nodes_missing_value_tracks_true") or [0] * len(trees))
    children = _children(tests, takes_missing[splits], if_true, if_false)

    # Some exporters give weights to splits too, which no row ever ends at.
    owners = codes_of(_node_keys(attrs[f"{kind}_treeids"], attrs[f"{kind}_nodeids"]))
    at_leaf = owners < 0
    owners, weights = ~owners[at_leaf], _numbers(attrs, f"{kind}_weights")[at_leaf]
    columns = np.array(attrs[f"{kind}_ids"], np.int64)[at_leaf]
    if width == 1:  # The single score of a binary classifier may carry either class's number.
        columns[:] = 0

    # The first node of each tree is its root.
    tree_ids, firsts = np.unique(trees, return_index=True)
    owning_trees = tree_ids.searchsorted(attrs[f"{kind}_treeids"])[at_leaf]
    tree_columns = np.zeros(len(tree_ids), np.int64)
    tree_columns[owning_trees] = columns
    if (tree_columns[owning_trees] == columns).all():
        # In boosting, each tree scores one class, so a leaf needs one score instead of a whole row.
        roots = _grouped(codes[firsts], tree_columns, width, filler=~leaf_count)
        leaves = _leaves(leaf_count + 1, 1, (owners, 0), weights, aggregate)
    else:
        roots = codes[firsts][None]
        leaves = _leaves(leaf_count, width, (owners, columns), weights, aggregate)
    features = np.array(attrs["nodes_featureids"])[splits]
    thresholds = _numbers(attrs, "nodes_values")[splits]
    forest = _Forest(roots, features, thresholds, children, leaves)
    return _scores(x, forest, len(tree_ids), aggregate)


def _node_keys(trees: Sequence[int], nodes: Sequence[int]) -> Array:
    """Return each pair of a tree id and a node id as one key that can be sorted and searched."""
    keys = np.empty(len(trees), [("tree", np.int64), ("node", np.int64)])
    keys["tree"], keys["node"] = trees, nodes
    return keys.view("S16")


def _grouped(roots: Array, columns: Array, width: int, filler: int) -> Array:
    """Return a row for each score, with the roots of its trees and then copies of `filler`."""
    if columns.min() < 0 or columns.max() >= width:
        raise InvalidArgumentError(f"the target of a weight must be from 0 to {width - 1}")
    longest = int(np.unique(columns, return_counts=True)[1].max())
    _check_table(width, longest)
    order = columns.argsort(kind="stable")
    rows = columns[order]
    groups = np.full((width, longest), filler)
    groups[rows, np.arange(len(rows)) - rows.searchsorted(rows)] = roots[order]
    return groups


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
        if len(set(base.tolist())) > 1:
            raise UnimplementedError("runtimes disagree on two base values for one score")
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
    aggregate, count = list(_COMBINATIONS)[aggregate_function], len(leaf_targetids)
    places = np.arange(count), np.array(leaf_targetids, np.int64)
    leaves = _leaves(count, n_targets, places, leaf_weights.array(), aggregate)
    forest = _Forest([tree_roots], features, thresholds, _children(*tests), leaves)
    scores = _scores(x, forest, len(tree_roots), aggregate)
    return cast(transformed(scores, _TRANSFORMS[post_transform]), x.dtype)


def _chain_memberships(splits: list[tuple[Any, ...]], members: list[float]) -> None:
    """Replace each set-membership test with a chain of equality tests. A NaN in `members` ends a
    set.
    """
    values = iter(members)
    for index, (feature, _, test, takes_missing, if_true, if_false) in enumerate(splits.copy()):
        if test == _MEMBER:
            splits[index] = feature, math.inf, _EQUAL, 0, if_false, if_false
            while not math.isnan(value := next(values, math.nan)):
                splits.append(splits[index])
                splits[index] = feature, value, _EQUAL, takes_missing, if_true, len(splits) - 1
