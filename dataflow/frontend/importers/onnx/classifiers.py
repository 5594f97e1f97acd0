"""Kernels for linear models and support vector machines, and the transforms of their scores."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from dataflow.frontend.importers.onnx.arithmetic import sigmoid
from dataflow.frontend.importers.onnx.features import Floats, Integers, Strings
from dataflow.frontend.importers.onnx.registry import Attributes, op

_LEAST_PROBABILITY = 1e-7
_MAX_COUPLING_ROUNDS = 100


def _softmax(scores: Any, counts: Any = True) -> Any:
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * counts
    return weights / weights.sum(-1, keepdims=True)


@np.vectorize
def _quantile(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -np.inf, 1.0: np.inf}.get(p, np.nan)


TRANSFORMS: dict[str, Callable[[Any], Any]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": lambda scores: _softmax(scores, np.abs(scores) > _LEAST_PROBABILITY),
    "PROBIT": lambda scores: _quantile(scores) if scores.size else scores,
}
"""In the order of their numbers, which TreeEnsemble uses."""


def is_transform_defined(name: Any, schema: OpSchema, given: Attributes) -> bool:
    """Where a model has a single score, runtimes disagree on most transforms, or drop them."""
    if type(name) is int:
        name = dict(enumerate(TRANSFORMS)).get(name)
    labels = next((x for key, x in given.items() if key.startswith("classlabels")), ())
    if schema.name == "TreeEnsembleClassifier":
        if len(labels) == 2 and not any(given.get("class_ids", ())):
            return name in ("NONE", "LOGISTIC")
    elif schema.name == "LinearClassifier":
        if len(given.get("intercepts", labels)) == 1:
            return bool(name == "NONE")
    elif schema.name == "SVMClassifier":
        if len(labels) == 2 and "vectors_per_class" in given and "prob_a" not in given:
            return bool(name == "NONE")
    elif given.get("targets", given.get("n_targets", 1)) == 1:
        return name == "NONE" or (name == "PROBIT" and schema.name != "SVMRegressor")
    return name in TRANSFORMS


def labels_at(places: Any, numbers: Integers, names: Strings) -> Any:
    return (np.array(names, object) if names else np.array(numbers, np.int64))[places]


def _rows(x: Any) -> Any:
    return np.atleast_2d(x).astype(np.float32, copy=False)


def _affine(x: Any, coefficients: Floats, intercepts: Floats) -> Any:
    rows = _rows(x)
    scores = rows @ np.array(coefficients, np.float32).reshape(-1, rows.shape[1]).T
    return scores + np.array(intercepts or 0, np.float32)


@op("LinearRegressor")
def regress(
    x: Any, *, coefficients: Floats, intercepts: Floats = (), post_transform: str, targets: int
) -> Any:
    scores = _affine(x, coefficients, intercepts)
    if scores.shape[1] != targets:
        raise ValueError(f"The coefficients do not give {targets} targets for the shape {x.shape}.")
    return TRANSFORMS[post_transform](scores).astype(np.float32)


@op("LinearClassifier")
def classify(
    x: Any,
    *,
    classlabels_ints: Integers = (),
    classlabels_strings: Strings = (),
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int,
    post_transform: str,
    outputs: int,
) -> tuple[Any, Any]:
    """`multi_class` only tells how the model was trained."""
    scores = _affine(x, coefficients, intercepts)
    places = scores.argmax(1)
    if scores.shape[1] == 1:
        places, scores = (scores[:, 0] > 0).astype(np.intp), np.hstack([1 - scores, scores])
    labels = labels_at(places, classlabels_ints, classlabels_strings)
    return labels, TRANSFORMS[post_transform](scores).astype(np.float32)


def _similarities(x: Any, vectors: Floats, kernel: str, parameters: Floats) -> Any:
    """Of each row with each support vector."""
    rows, (gamma, offset, degree) = _rows(x).astype(np.float64), parameters or (0, 0, 0)
    others = np.reshape(vectors, (-1, rows.shape[1]))
    products = rows @ others.T
    match kernel:
        case "POLY":
            return (gamma * products + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * products + offset)
        case "RBF":
            return np.exp(-gamma * ((rows**2).sum(1)[:, None] - 2 * products + (others**2).sum(1)))
    return products


@op("SVMRegressor")
def regress_by_support(
    x: Any,
    *,
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: str,
    n_supports: int,
    one_class: int,
    rho: Floats,
    support_vectors: Floats = (),
) -> Any:
    features = _similarities(x, support_vectors, kernel_type, kernel_params) if n_supports else x
    scores = _affine(features, coefficients, rho[:1])
    return np.where(scores > 0, 1, -1).astype(np.float32) if one_class else scores


def _coupled(wins: Any) -> Any:
    """Each class's probability, from those with which it beats each other class.

    This is the second method of Wu, Lin and Weng, with the stopping rule of LIBSVM.
    """
    count = len(wins)
    quadratic = np.diag((wins**2).sum(0)) - wins * wins.T
    p = np.full(count, 1 / count)
    for _ in range(_MAX_COUPLING_ROUNDS):
        if np.abs(quadratic @ p - p @ quadratic @ p).max() < 0.005 / count:
            break
        for i in range(count):
            p[i] += (p @ quadratic @ p - quadratic[i] @ p) / quadratic[i, i]
            p /= p.sum()
    return p


@op("SVMClassifier", accepts=lambda given: sum(given.get("vectors_per_class", ())) > 0)
def classify_by_support(
    x: Any,
    *,
    classlabels_ints: Integers = (),
    classlabels_strings: Strings = (),
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: str,
    post_transform: str,
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats,
    support_vectors: Floats,
    vectors_per_class: Integers,
    outputs: int,
) -> tuple[Any, Any]:
    """One machine for each pair of classes, which votes for one of the two."""
    similar = _similarities(x, support_vectors, kernel_type, kernel_params)
    count, bounds = len(vectors_per_class), itertools.accumulate(vectors_per_class, initial=0)
    own = list(itertools.starmap(slice, itertools.pairwise(bounds)))
    weights, (firsts, seconds) = (
        np.reshape(coefficients, (count - 1, -1)),
        np.triu_indices(count, 1),
    )
    decisions = [
        similar[:, own[i]] @ weights[j - 1, own[i]] + similar[:, own[j]] @ weights[i, own[j]]
        for i, j in zip(firsts, seconds, strict=True)
    ]
    scores = np.transpose(decisions) + rho
    votes = (np.where(scores > 0, firsts, seconds)[..., None] == np.arange(count)).sum(1)
    if prob_a:
        chances = sigmoid(-(scores * prob_a + prob_b)).clip(
            _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY
        )
        wins = np.zeros((len(scores), count, count))
        wins[:, firsts, seconds], wins[:, seconds, firsts] = chances, 1 - chances
        scores = np.reshape([*map(_coupled, wins)], (-1, count))
    elif count == 2:
        scores = np.hstack([-scores, scores])
    labels = labels_at(votes.argmax(1), classlabels_ints, classlabels_strings)
    return labels, TRANSFORMS[post_transform](scores).astype(np.float32)
