"""Roots of equations."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

import dataflow as df

from .case import Arguments, Array, Case


@df.function
def newton(mean_anomalies: Array, eccentricity: float = 0.7, tol: float = 1e-12) -> Array:
    """Solve Kepler's equation at each point of an orbit."""
    anomalies = np.empty_like(mean_anomalies)
    for i, mean in enumerate(mean_anomalies):
        e = math.pi
        for _ in range(50):
            step = (e - eccentricity * math.sin(e) - mean) / (1 - eccentricity * math.cos(e))
            e -= step
            if abs(step) < tol:
                break
        else:
            raise RuntimeError(f"no convergence for the mean anomaly {mean}")
        anomalies[i] = e
    return anomalies


def secant_root(f: Callable[[float], float], x0: float, x1: float, tol: float = 1e-10) -> float:
    f0, f1 = f(x0), f(x1)
    while abs(f1) > tol and f1 != f0:
        x0, x1 = x1, x1 - f1 * (x1 - x0) / (f1 - f0)
        f0, f1 = f1, f(x1)
    return x1


@df.function
def secant(values: Array) -> list[float]:
    """Lambert's W function."""

    def residual(w: float) -> float:
        return w * math.exp(w) - value

    roots = []
    for value in values:  # noqa: B007
        roots.append(secant_root(residual, 0.5, 1.0))
    return roots


@df.function
def bisection(probabilities: Array, tol: float = 1e-9) -> Array:
    """Quantiles of the normal distribution."""
    quantiles = []
    for p in probabilities:
        assert 0 < p < 1, "not a probability"
        low, high = -8.0, 8.0
        while high - low > tol:
            middle = (low + high) / 2
            if 0.5 * math.erfc(-middle / math.sqrt(2)) < p:
                low = middle
            else:
                high = middle
        quantiles.append(middle)
    return np.array(quantiles)


@df.function
def newton_system(loads: Array, n: int = 12) -> tuple[Array, dict[str, int]]:
    """Follow the lower branch of Bratu's problem, u'' + load exp(u) = 0."""
    laplacian = (np.eye(n, k=1) - 2 * np.eye(n) + np.eye(n, k=-1)) * (n + 1) ** 2
    u = np.zeros(n)
    peaks = np.zeros(len(loads))
    counts = {"solves": 0}
    for i, load in enumerate(loads):
        while True:
            residual = laplacian @ u + load * np.exp(u)
            if np.abs(residual).max() < 1e-9:
                break
            u -= np.linalg.solve(laplacian + np.diag(load * np.exp(u)), residual)
            counts["solves"] += 1
        peaks[i] = u.max()
    return peaks, counts


def uniform(low: float, high: float) -> Callable[[Generator, int], Arguments]:
    return lambda rng, size: (rng.uniform(low, high, size),)


CASES = [
    Case(newton, uniform(0, 2 * math.pi), small=10, large=20000),
    Case(secant, uniform(0.5, 5), small=8, large=20000),
    Case(bisection, uniform(0.01, 0.99), small=4, large=8000),
    Case(newton_system, uniform(0.5, 3), small=8, large=800),
]
