"""The same loops for Numba, which takes no closures over a namespace and no SciPy matrices."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from workloads import WORKLOADS

from peers import works
from peers.works import CG_STEPS


@numba.njit
def scalar(i: Any, x: Any) -> Any:
    while i < 200_000:
        i, x = i + 1, 3.2 * x * (1.0 - x)
    return i, x


@numba.njit
def small(matrix: Any, i: Any, v: Any) -> Any:
    while i < 20_000:
        w = matrix @ v
        i, v = i + 1, w / np.sqrt(np.sum(w * w))
    return i, v


@numba.njit
def stencil(i: Any, u: Any) -> Any:
    while i < 200:
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        i, u = i + 1, u + 0.1 * (around - 4.0 * u) + 0.01 * u * (1.0 - u)
    return i, u


@numba.njit
def frames(weights: Any, i: Any, y: Any) -> Any:
    while i < 80:
        i, y = i + 1, np.tanh(weights @ y)
    return i, y


@numba.njit
def _times(matrix: Any, x: Any) -> Any:
    values, columns, starts = matrix
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += values[k] * x[columns[k]]
    return y


@numba.njit
def cg(matrix: Any, i: Any, x: Any, r: Any, p: Any, rr: Any) -> Any:
    while i < CG_STEPS:
        ap = _times(matrix, p)
        alpha = rr / np.dot(p, ap)
        r = r - alpha * ap
        rr_next = np.dot(r, r)
        i, x, p, rr = i + 1, x + alpha * p, r + rr_next / rr * p, rr_next
    return i, x


@numba.njit
def pagerank(matrix: Any, change: Any, rank: Any) -> Any:
    while change > 1e-12:
        followed = 0.85 * _times(matrix, rank)
        new = followed + (1 - np.sum(followed)) / len(rank)
        change, rank = np.sum(np.abs(new - rank)), new
    return change, rank


@numba.njit
def kmeans(points: Any, shift: Any, centres: Any) -> Any:
    labels = np.arange(len(centres)).reshape(-1, 1)
    while shift > 1e-9:
        distances = np.sum(centres * centres, axis=1) - 2 * (points @ centres.T)
        members = np.where(np.argmin(distances, axis=1) == labels, 1.0, 0.0)
        sizes = np.sum(members, axis=1).reshape(-1, 1)
        moved = np.where(sizes > 0, members @ points / np.maximum(sizes, 1), centres)
        shift, centres = np.max(np.abs(moved - centres)), moved
    return shift, centres


def prepare(name: str, data: Path) -> Callable[[], Any]:
    loops = works.loops_of(name, np, lambda matrix: matrix.dot, data)
    if name in WORKLOADS:
        closures = (body.__closure__ or () for _, body, _ in loops)
        captured = ([cell.cell_contents for cell in closure] for closure in closures)
        fixed = [[x for x in values if isinstance(x, np.ndarray)] for values in captured]
    elif name == "kmeans":
        fixed = [[works.digits(data)[0]]] * len(loops)
    else:
        matrices = (
            [a for a, _ in works.systems(data)] if name == "cg" else [works.transitions(data)]
        )
        fixed = [[(a.data, a.indices, a.indptr)] for a in matrices]
    function = globals()[name]
    return lambda: [function(*given, *loop[2]) for given, loop in zip(fixed, loops, strict=True)]
