"""Kernels for ensembles of decision trees. All three ops become one flat form at load."""

from typing import Any, NamedTuple

import numpy as np
from onnx.defs import OpSchema

from dataflow.frontend.importers.onnx.classifiers import TRANSFORMS, labels_at
from dataflow.frontend.importers.onnx.features import Floats, Integers, Strings
from dataflow.frontend.importers.onnx.registry import Attributes, op
from dataflow.ops.stopping import check_stop

COMPARISONS: dict[str, np.ufunc] = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
AGGREGATES: dict[str, np.ufunc] = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}
"""Like `COMPARISONS`, in the order of their numbers, which TreeEnsemble uses."""

_MEMBERSHIP = len(COMPARISONS)
_WALKS_AT_ONCE = 1 << 18


class Forest(NamedTuple):
    """Trees as arrays. A *link* is a node's index, or `~index` for a leaf."""

    roots: Any
    features: Any
    modes: Any
    splits: Any
    links: Any
    """Two for each node: where its test is false, and where it is true."""
    nan_is_true: Any
    members: Any
    """The sets of the nodes that test membership, each element as `node + value * 1j`."""
    vote_bounds: Any
    """A leaf's votes lie between its entry and the next."""
    vote_targets: Any
    vote_weights: Any


def _listed(given: Attributes, name: str) -> Any:
    return np.array(given.get(f"{name}_as_tensor", given.get(name, ())), np.float64)


def _forest_by_ids(given: Attributes) -> Forest:
    """From the older ops, whose nodes and leaves go by the ids of their tree and their own."""
    trees, votes = given["nodes_treeids"], "class" if "class_ids" in given else "target"
    is_leaf = np.array(given["nodes_modes"]) == "LEAF"
    numbers = np.arange(len(trees))
    keys = zip(trees, given["nodes_nodeids"], strict=True)
    link = dict(zip(keys, np.where(is_leaf, ~numbers, numbers).tolist(), strict=True))
    sides = (given[f"nodes_{side}nodeids"] for side in ("false", "true"))
    links = [
        (0, 0) if leaf else (link[tree, false], link[tree, true])
        for leaf, tree, false, true in zip(is_leaf, trees, *sides, strict=True)
    ]
    voters = zip(given[f"{votes}_treeids"], given[f"{votes}_nodeids"], strict=True)
    leaves = ~np.array([link[key] for key in voters], np.intp)
    order = np.argsort(leaves, kind="stable")
    codes = {name: code for code, name in enumerate(COMPARISONS)}
    return Forest(
        np.where(is_leaf, ~numbers, numbers)[np.unique(trees, return_index=True)[1]],
        np.array(given["nodes_featureids"], np.intp),
        np.array([codes.get(name, 0) for name in given["nodes_modes"]], np.uint8),
        _listed(given, "nodes_values"),
        np.array(links, np.intp),
        np.array(given.get("nodes_missing_value_tracks_true") or [0] * len(trees), bool),
        np.zeros(0, complex),
        np.searchsorted(leaves[order], np.arange(len(trees) + 1)),
        np.array(given[f"{votes}_ids"], np.intp)[order],
        _listed(given, f"{votes}_weights")[order],
    )


def _forest_by_positions(given: Attributes) -> Forest:
    """From TreeEnsemble, whose leaves are listed apart and have one vote each."""
    modes, values = np.array(given["nodes_modes"], np.uint8), _listed(given, "membership_values")
    is_end = np.isnan(values)
    owners = np.flatnonzero(modes == _MEMBERSHIP)[np.cumsum(is_end)[~is_end]]
    ids = np.transpose([given["nodes_falsenodeids"], given["nodes_truenodeids"]])
    is_leaf = np.transpose([given["nodes_falseleafs"], given["nodes_trueleafs"]])
    return Forest(
        np.array(given["tree_roots"], np.intp),
        np.array(given["nodes_featureids"], np.intp),
        modes,
        _listed(given, "nodes_splits"),
        np.where(is_leaf, ~ids, ids),
        np.array(given.get("nodes_missing_value_tracks_true") or [0] * len(modes), bool),
        _paired(owners, values[~is_end]),
        np.arange(len(given["leaf_targetids"]) + 1),
        np.array(given["leaf_targetids"], np.intp),
        _listed(given, "leaf_weights"),
    )


def _paired(nodes: Any, values: Any) -> Any:
    pairs = nodes.astype(complex)
    pairs.imag = values
    return pairs


def _leaves(forest: Forest, rows: Any) -> Any:
    """The leaf that each row reaches in each tree, row by row."""
    at, walking = np.tile(forest.roots, len(rows)), np.arange(len(rows) * len(forest.roots))
    for _ in range(len(forest.modes) + 1):
        check_stop()
        if not (walking := walking[at[walking] >= 0]).size:
            return ~at
        nodes = at[walking]
        values, modes = (
            rows[walking // len(forest.roots), forest.features[nodes]],
            forest.modes[nodes],
        )
        holds = forest.nan_is_true[nodes] & np.isnan(values)
        for code, compare in enumerate(COMPARISONS.values()):
            if (is_its := modes == code).any():
                holds |= is_its & compare(values, forest.splits[nodes])
        if forest.members.size:
            holds |= np.isin(_paired(nodes, values), forest.members)
        at[walking] = forest.links[nodes, holds.astype(np.intp)]
    raise ValueError("A tree of the ensemble leads round in a circle.")


def _tally(forest: Forest, x: Any, targets: int, aggregate: str = "SUM") -> tuple[Any, Any]:
    """Each row's score for each target, and whether any leaf has voted for that."""
    rows, combine = np.atleast_2d(x), AGGREGATES[aggregate]
    scores = np.full((len(rows), targets), 0.0 if combine is np.add else np.nan)
    has_votes = np.zeros(scores.shape, bool)
    step = max(_WALKS_AT_ONCE // len(forest.roots), 1)
    for start in range(0, len(rows), step):
        leaves = _leaves(forest, rows[start : start + step])
        counts = forest.vote_bounds[leaves + 1] - forest.vote_bounds[leaves]
        walks = np.repeat(np.arange(len(leaves)), counts)
        votes = np.arange(len(walks)) + (forest.vote_bounds[leaves + 1] - np.cumsum(counts))[walks]
        places = start + walks // len(forest.roots), forest.vote_targets[votes]
        combine.at(scores, places, forest.vote_weights[votes])
        has_votes[places] = True
    trees = len(forest.roots) if aggregate == "AVERAGE" else 1
    return np.where(has_votes, scores, 0) / trees, has_votes


@op("TreeEnsemble", tables=_forest_by_positions)
def score(
    x: Any, *forest: Any, aggregate_function: int, n_targets: int, post_transform: int
) -> Any:
    scores, _ = _tally(Forest(*forest), x, n_targets, list(AGGREGATES)[aggregate_function])
    return list(TRANSFORMS.values())[post_transform](scores).astype(x.dtype)


@op("TreeEnsembleRegressor", tables=_forest_by_ids)
def regress(
    x: Any,
    *forest: Any,
    aggregate_function: str,
    base_values: Floats = (),
    base_values_as_tensor: Floats = (),
    n_targets: int = 1,
    post_transform: str,
) -> Any:
    scores, _ = _tally(Forest(*forest), x, n_targets, aggregate_function)
    scores += base_values or base_values_as_tensor or 0
    return TRANSFORMS[post_transform](scores).astype(np.float32)


def are_base_values_defined(values: Floats, _: OpSchema, given: Attributes) -> bool:
    """There must be one for each score. Two classes may share one score."""
    labels = given.get("classlabels_int64s") or given.get("classlabels_strings", ())
    shares_a_score = len(labels) == 2 and not any(given.get("class_ids", ()))
    return len(values) in (0, 1 if shares_a_score else len(labels))


@op("TreeEnsembleClassifier", tables=_forest_by_ids)
def classify(
    x: Any,
    *tables: Any,
    base_values: Floats = (),
    base_values_as_tensor: Floats = (),
    classlabels_int64s: Integers = (),
    classlabels_strings: Strings = (),
    post_transform: str,
    outputs: int,
) -> tuple[Any, Any]:
    forest, count = Forest(*tables), len(classlabels_int64s or classlabels_strings)
    scores, has_votes = _tally(forest, x, count)
    bases = base_values or base_values_as_tensor
    if count == 2 and not forest.vote_targets.any():
        # The one score is the second class's: a probability, or else a margin.
        second = scores.sum(1) + (bases or 0)
        is_probability = post_transform == "NONE" and (forest.vote_weights >= 0).all()
        scores = np.transpose([1 - second if is_probability else -second, second])
        places = scores.argmax(1)
    else:
        scores += bases or 0
        places = np.where(has_votes | bool(bases), scores, -np.inf).argmax(1)
    labels = labels_at(places, classlabels_int64s, classlabels_strings)
    return labels, TRANSFORMS[post_transform](scores).astype(np.float32)
