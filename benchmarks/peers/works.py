"""The four workloads and the loops of the three real-data examples, for any array namespace."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from workloads import WORKLOADS, Loop

Product = Callable[[Any], Callable[[Any], Any]]
"""Takes a SciPy matrix, and gives an engine's way to multiply it by a vector."""

CG_STEPS = 2000
"""Engines round differently, so a test of convergence would give each its own count."""
RESTARTS, CLUSTERS = 8, 10


def systems(data: Path) -> list[tuple[Any, Any]]:
    matrices = [scipy.sparse.csr_array(scipy.io.mmread(data / f"{n}_bus.mtx")) for n in (494, 1138)]
    return [(a, a @ np.ones(a.shape[0])) for a in matrices]


def transitions(data: Path) -> Any:
    _, pages = np.unique(np.loadtxt(data / "wb-cs-stanford.edges.txt", int), return_inverse=True)
    sources, targets = pages.reshape(-1, 2).T
    weights, count = 1 / np.bincount(sources)[sources], pages.max() + 1
    return scipy.sparse.csr_array((weights, (targets, sources)), shape=(count, count))


def digits(data: Path) -> tuple[Any, list[Any]]:
    points = np.ascontiguousarray(np.loadtxt(data / "digits.csv", delimiter=",")[:, :-1])
    rng = np.random.default_rng(0)
    return points, [rng.choice(points, CLUSTERS, replace=False) for _ in range(RESTARTS)]


def cg(xp: ModuleType, product: Product, data: Path) -> list[Loop]:
    def solving(times: Callable[[Any], Any], b: Any) -> Loop:
        def body(state: Any) -> Any:
            i, x, r, p, rr = state
            ap = times(p)
            alpha = rr / xp.dot(p, ap)
            r = r - alpha * ap
            rr_next = xp.dot(r, r)
            return i + 1, x + alpha * p, r, r + rr_next / rr * p, rr_next

        return lambda s: s[0] < CG_STEPS, body, (np.int64(0), np.zeros_like(b), b, b, b @ b)

    return [solving(product(a), b) for a, b in systems(data)]


def pagerank(xp: ModuleType, product: Product, data: Path) -> list[Loop]:
    matrix = transitions(data)
    times, n = product(matrix), matrix.shape[0]

    def body(state: Any) -> Any:
        followed = 0.85 * times(state[1])
        rank = followed + (1 - xp.sum(followed)) / n
        return xp.sum(xp.abs(rank - state[1])), rank

    return [(lambda s: s[0] > 1e-12, body, (np.float64(1), np.full(n, 1 / n)))]


def kmeans(xp: ModuleType, product: Product, data: Path) -> list[Loop]:
    table, starts = digits(data)
    points, labels = xp.asarray(table), xp.asarray(np.arange(CLUSTERS)[:, None])

    def body(state: Any) -> Any:
        centres = state[1]
        distances = xp.sum(centres * centres, axis=1) - 2 * (points @ xp.transpose(centres))
        members = xp.where(xp.argmin(distances, axis=1) == labels, np.float64(1), np.float64(0))
        sizes = xp.sum(members, axis=1, keepdims=True)
        moved = xp.where(sizes > 0, members @ points / xp.maximum(sizes, 1), centres)
        return xp.max(xp.abs(moved - centres)), moved

    return [(lambda s: s[0] > 1e-9, body, (np.float64(1), start)) for start in starts]


REAL = {work.__name__: work for work in (cg, pagerank, kmeans)}


def loops_of(name: str, xp: ModuleType, product: Product, data: Path) -> list[Loop]:
    return REAL[name](xp, product, data) if name in REAL else WORKLOADS[name](xp)
