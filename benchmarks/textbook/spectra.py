"""Eigenvalues and eigenvectors."""

import numpy as np
import scipy.linalg
from numpy.random import Generator

import dataflow as df

from .case import Arguments, Array, Case


@df.function
def power_iteration(a: Array, v: Array, tol: float = 1e-9) -> tuple[float, Array]:
    eigenvalue = None
    while True:
        w = a @ v
        estimate = float(v @ w)
        v = w / np.linalg.norm(w)
        if eigenvalue is not None and abs(estimate - eigenvalue) < tol:
            return estimate, v
        eigenvalue = estimate


@df.function
def qr_iteration(a: Array, tol: float = 1e-10) -> list[float]:
    """The eigenvalues of a symmetric matrix, with Rayleigh shifts and deflation."""
    eigenvalues = []
    while len(a) > 1:
        if np.linalg.norm(a[-1, :-1]) < tol:
            eigenvalues.append(a[-1, -1])
            a = a[:-1, :-1]
            continue
        shift = a[-1, -1] * np.eye(len(a))
        q, r = np.linalg.qr(a - shift)
        a = r @ q + shift
    eigenvalues.append(a[0, 0])
    return sorted(eigenvalues)


@df.function
def lanczos(a: Array, start: Array) -> Array:
    """Ritz values from a Krylov space of half the matrix's size."""
    q, q_previous, beta = start / np.linalg.norm(start), np.zeros_like(start), 0.0
    alphas, betas = [], []
    for _ in range(len(start) // 2):
        w = a @ q - beta * q_previous
        alpha = q @ w
        w -= alpha * q
        beta = np.linalg.norm(w)
        alphas.append(alpha)
        betas.append(beta)
        if beta < 1e-12:
            break
        q_previous, q = q, w / beta
    return scipy.linalg.eigvalsh_tridiagonal(alphas, betas[:-1])


@df.function
def pagerank(sources: Array, targets: Array, n: int, damping: float = 0.85) -> Array:
    out_degree = np.bincount(sources, minlength=n)
    rank = np.full(n, 1 / n)
    change = np.inf
    while change > 1e-12:
        received = np.zeros(n)
        np.add.at(received, targets, rank[sources] / out_degree[sources])
        dangling = rank[out_degree == 0].sum()
        updated = (1 - damping) / n + damping * (received + dangling / n)
        change = np.abs(updated - rank).sum()
        rank = updated
    return rank


def vibrating_string(rng: Generator, n: int) -> Arguments:
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1), rng.normal(size=n)


def symmetric(rng: Generator, n: int) -> Arguments:
    a = rng.normal(size=(n, n))
    return (a + a.T,)


def links(rng: Generator, pages: int) -> Arguments:
    return rng.integers(pages, size=3 * pages), rng.integers(pages, size=3 * pages), pages


CASES = [
    Case(power_iteration, vibrating_string, small=6, large=210),
    Case(qr_iteration, symmetric, small=6, large=130),
    Case(lanczos, vibrating_string, small=40, large=1100),
    Case(pagerank, links, small=30, large=80000),
]
