"""Iterative and direct solvers of linear systems."""

import math

import numpy as np
import scipy.linalg
from numpy.random import Generator

import dataflow as df

from .case import Arguments, Array, Case


@df.function
def jacobi(a: Array, b: Array, tol: float = 1e-6) -> tuple[Array, int]:
    diagonal = np.diag(a)
    rest = a - np.diag(diagonal)
    x = np.zeros_like(b)
    iterations = 0
    while np.linalg.norm(b - a @ x) > tol:
        x = (b - rest @ x) / diagonal
        iterations += 1
    return x, iterations


@df.function
def gauss_seidel(a: Array, b: Array, tol: float = 1e-5, max_sweeps: int = 10_000) -> Array:
    n = len(b)
    x = np.zeros(n)
    for _ in range(max_sweeps):
        previous = x.copy()
        for i in range(n):
            x[i] = (b[i] - a[i, :i] @ x[:i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
        if np.max(np.abs(x - previous)) < tol:
            return x
    raise RuntimeError("Gauss-Seidel did not converge")


@df.function
def sor(u: Array, tol: float = 1e-3) -> tuple[Array, int]:
    """Relax the inside of a square grid to a solution of Laplace's equation."""
    rows, columns = u.shape
    omega = 2 / (1 + math.sin(math.pi / (rows - 1)))
    sweeps = 0
    while True:
        largest = 0.0
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                change = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4 - u[i, j]
                u[i, j] += omega * change
                largest = max(largest, abs(change))
        sweeps += 1
        if largest < tol:
            return u, sweeps


@df.function
def cg(a: Array, b: Array, tol: float = 1e-8) -> tuple[Array, int, list[np.floating]]:
    x = np.zeros(len(b))
    r = b.copy()
    p = r.copy()
    history = []
    for k in range(10 * len(b)):  # noqa: B007
        ap = a @ p
        rr = float(r @ r)
        alpha = rr / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        history.append(np.linalg.norm(r))
        if history[-1] < tol:
            break
        p = r + (r @ r) / rr * p
    return x, k, history


@df.function
def gmres(a: Array, b: Array, tol: float = 1e-8) -> tuple[Array, int]:
    """Arnoldi's process, with Givens rotations that keep the Hessenberg matrix triangular."""
    n = len(b)
    h = np.zeros((n + 1, n))
    g = np.zeros(n + 1)
    g[0] = np.linalg.norm(b)
    basis = [b / g[0]]
    rotations: list[tuple[float, float]] = []
    for k in range(n):
        w = a @ basis[k]
        for i, v in enumerate(basis):
            h[i, k] = v @ w
            w -= h[i, k] * v
        norm = np.linalg.norm(w)
        for i, (c, s) in enumerate(rotations):
            h[i, k], h[i + 1, k] = c * h[i, k] + s * h[i + 1, k], c * h[i + 1, k] - s * h[i, k]
        radius = math.hypot(h[k, k], norm)
        c, s = h[k, k] / radius, norm / radius
        rotations.append((c, s))
        h[k, k] = radius
        g[k], g[k + 1] = c * g[k], -s * g[k]
        if abs(g[k + 1]) < tol or norm == 0:
            break
        basis.append(w / norm)
    y = scipy.linalg.solve_triangular(h[: k + 1, : k + 1], g[: k + 1])
    return np.column_stack(basis[: k + 1]) @ y, k + 1


@df.function
def lu(a: Array) -> tuple[list[int], Array, Array]:
    """Gaussian elimination with partial pivoting."""
    n = a.shape[0]
    order = list(range(n))
    for k in range(n - 1):
        pivot = k + int(np.argmax(np.abs(a[k:, k])))
        if a[pivot, k] == 0:
            raise np.linalg.LinAlgError("singular matrix")
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
            order[k], order[pivot] = order[pivot], order[k]
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return order, np.tril(a, -1) + np.eye(n), np.triu(a)


@df.function
def cholesky(a: Array) -> Array:
    n = len(a)
    lower = np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j] - sum(lower[i, k] * lower[j, k] for k in range(j))
            if i != j:
                lower[i, j] = rest / lower[j, j]
            elif rest > 0:
                lower[i, i] = math.sqrt(rest)
            else:
                raise ValueError("the matrix is not positive definite")
    return lower


@df.function
def thomas(below: Array, diagonal: Array, above: Array, rhs: Array) -> Array:
    n = len(rhs)
    for i in range(1, n):
        factor = below[i - 1] / diagonal[i - 1]
        diagonal[i] -= factor * above[i - 1]
        rhs[i] -= factor * rhs[i - 1]
    x = np.empty(n)
    x[-1] = rhs[-1] / diagonal[-1]
    for i in reversed(range(n - 1)):
        x[i] = (rhs[i] - above[i] * x[i + 1]) / diagonal[i]
    return x


def poisson(rng: Generator, n: int) -> Arguments:
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1), rng.normal(size=n)


def convection(rng: Generator, n: int) -> Arguments:
    return 2 * np.eye(n) - 0.8 * np.eye(n, k=1) - 1.2 * np.eye(n, k=-1), rng.normal(size=n)


def tridiagonal(rng: Generator, n: int) -> Arguments:
    return rng.random(n - 1), 2 + rng.random(n), rng.random(n - 1), rng.normal(size=n)


def square(rng: Generator, n: int) -> Arguments:
    return (rng.normal(size=(n, n)),)


def positive_definite(rng: Generator, n: int) -> Arguments:
    factor = rng.normal(size=(n, n))
    return (factor @ factor.T + np.eye(n),)


CASES = [
    Case(jacobi, poisson, small=5, large=50),
    Case(gauss_seidel, poisson, small=4, large=24),
    Case(sor, square, small=5, large=28),
    Case(cg, poisson, small=20, large=900),
    Case(gmres, convection, small=10, large=170),
    Case(lu, square, small=10, large=280),
    Case(cholesky, positive_definite, small=8, large=120),
    Case(thomas, tridiagonal, small=50, large=70000),
]
