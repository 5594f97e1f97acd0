"""Minimization, with and without derivatives."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

import dataflow as df

from .case import Arguments, Array, Case

GOLDEN = (math.sqrt(5) - 1) / 2


def valley(x: Array) -> float:
    """Rosenbrock's function with gentler walls."""
    return 2 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def valley_gradient(x: Array) -> Array:
    height = x[1] - x[0] ** 2
    return np.array([-8 * x[0] * height - 2 * (1 - x[0]), 4 * height])


def backtrack(f: Callable[[Array], float], x: Array, direction: Array, slope: float) -> float:
    """A step length that meets Armijo's condition."""
    t, value = 1.0, f(x)
    while f(x + t * direction) > value + 1e-4 * t * slope:
        t /= 2
    return t


@df.function
def golden_section(weights: Array, tol: float = 1e-5) -> Array:
    """For each weight w, the minimum of exp(x) - w x."""
    minima = np.empty(len(weights))
    for i, w in enumerate(weights):
        a, b = -3.0, 3.0
        c, d = b - GOLDEN * (b - a), a + GOLDEN * (b - a)
        fc, fd = math.exp(c) - w * c, math.exp(d) - w * d
        while b - a > tol:
            if fc < fd:
                b, d, fd = d, c, fc
                c = b - GOLDEN * (b - a)
                fc = math.exp(c) - w * c
            else:
                a, c, fc = c, d, fd
                d = a + GOLDEN * (b - a)
                fd = math.exp(d) - w * d
        minima[i] = (a + b) / 2
    return minima


@df.function
def gradient_descent(features: Array, labels: Array, steps: int) -> tuple[Array, list[float]]:
    """Logistic regression with a backtracking line search."""

    def loss(w: Array) -> float:
        return np.logaddexp(0, -labels * (features @ w)).sum()

    w = np.zeros(features.shape[1])
    losses = []
    for _ in range(steps):
        gradient = -features.T @ (labels / (1 + np.exp(labels * (features @ w))))
        if np.linalg.norm(gradient) < 1e-6:
            break
        w -= backtrack(loss, w, -gradient, -gradient @ gradient) * gradient
        losses.append(loss(w))
    return w, losses


@df.function
def bfgs(starts: Array, tol: float = 1e-6) -> list[Array]:
    identity = np.eye(starts.shape[1])
    minima = []
    for x in starts:
        inverse_hessian, gradient = identity, valley_gradient(x)
        while np.linalg.norm(gradient) > tol:
            direction = -inverse_hessian @ gradient
            s = backtrack(valley, x, direction, gradient @ direction) * direction
            x = x + s
            previous, gradient = gradient, valley_gradient(x)
            y = gradient - previous
            if y @ s <= 0:
                inverse_hessian = identity
                continue
            rho = 1 / (y @ s)
            left = identity - rho * np.outer(s, y)
            inverse_hessian = left @ inverse_hessian @ left.T + rho * np.outer(s, s)
        minima.append(x)
    return minima


@df.function
def nelder_mead(starts: Array, tol: float = 1e-3) -> Array:
    minima = np.empty_like(starts)
    for run, start in enumerate(starts):
        simplex = [start] + [start + 0.5 * axis for axis in np.eye(len(start))]
        for _ in range(500):
            simplex.sort(key=valley)
            best, worst = simplex[0], simplex[-1]
            if valley(worst) - valley(best) < tol:
                break
            centroid = np.mean(simplex[:-1], axis=0)
            reflected = 2 * centroid - worst
            value = valley(reflected)
            if valley(best) <= value < valley(simplex[-2]):
                simplex[-1] = reflected
            elif value < valley(best):
                expanded = 3 * centroid - 2 * worst
                simplex[-1] = expanded if valley(expanded) < value else reflected
            elif valley(contracted := (centroid + worst) / 2) < valley(worst):
                simplex[-1] = contracted
            else:
                simplex = [(best + vertex) / 2 for vertex in simplex]
        minima[run] = best
    return minima


@df.function
def sinkhorn(cost: Array, supply: Array, demand: Array, epsilon: float) -> tuple[Array, float]:
    """Entropy-regularized optimal transport."""
    kernel = np.exp(-cost / epsilon)
    v = np.ones_like(demand)
    for iteration in range(100_000):
        u = supply / (kernel @ v)
        v = demand / (kernel.T @ u)
        if iteration % 5 == 0 and np.abs(u * (kernel @ v) - supply).sum() < 1e-9:
            break
    plan = u[:, None] * kernel * v
    return plan, float(np.sum(plan * cost))


def classification(rng: Generator, steps: int) -> Arguments:
    features = rng.normal(size=(40, 4)) * [1, 0.5, 0.1, 0.01]
    return features, np.sign(features[:, 0] + rng.normal(size=40)), steps


def starting_points(rng: Generator, count: int) -> Arguments:
    return (rng.uniform(-1, 2, (count, 2)),)


def transport(rng: Generator, n: int) -> Arguments:
    cost = np.subtract.outer(rng.random(n), rng.random(n)) ** 2
    return cost, np.full(n, 1 / n), rng.dirichlet(np.ones(n)), 0.2 / n


CASES = [
    Case(golden_section, lambda rng, n: (rng.uniform(0.5, 5, n),), small=3, large=8000),
    Case(gradient_descent, classification, small=15, large=2500),
    Case(bfgs, starting_points, small=1, large=280),
    Case(nelder_mead, starting_points, small=1, large=250),
    Case(sinkhorn, transport, small=6, large=240),
]
