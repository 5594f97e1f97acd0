"""Differential equations and quadrature."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

import dataflow as df

from .case import Arguments, Array, Case


def lorenz(state: Array) -> Array:
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@df.function
def rk4(y: Array, steps: int, h: float = 0.01) -> Array:
    path = np.empty((steps + 1, len(y)))
    path[0] = y
    for n in range(steps):
        k1 = lorenz(y)
        k2 = lorenz(y + h / 2 * k1)
        k3 = lorenz(y + h / 2 * k2)
        k4 = lorenz(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[n + 1] = y
    return path


@df.function
def adaptive_runge_kutta(y: Array, end: float, mu: float = 2.0, tol: float = 1e-3) -> Arguments:
    """The Bogacki-Shampine pair on Van der Pol's oscillator."""

    def slope(y: Array) -> Array:
        return np.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    t, h, rejected = 0.0, 1.0, 0
    times, states = [t], [y]
    k1 = slope(y)
    while t < end:
        h = min(h, end - t)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + 3 * h / 4 * k2)
        proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = slope(proposal)
        error = np.linalg.norm(h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - k4 / 8))
        if error <= tol:
            t += h
            y, k1 = proposal, k4
            times.append(t)
            states.append(y)
        else:
            rejected += 1
        h *= min(4.0, max(0.2, 0.9 * (tol / error) ** (1 / 3))) if error else 4.0
    return np.array(times), np.array(states), rejected


@df.function
def leapfrog(position: Array, velocity: Array, steps: int, dt: float = 0.01) -> Arguments:
    """An orbit around a unit mass, and its energy at every tenth step."""
    energies = []
    for step in range(steps):
        position += dt / 2 * velocity
        velocity -= dt * position / np.linalg.norm(position) ** 3
        position += dt / 2 * velocity
        if step % 10 == 0:
            energies.append(velocity @ velocity / 2 - 1 / np.linalg.norm(position))
    return position, velocity, energies


@df.function
def heat(u: Array, steps: int, courant: float = 0.4) -> Array:
    """A rod with one end held cold and the other insulated."""
    if not 0 < courant <= 0.5:
        raise ValueError("the explicit scheme would be unstable")
    for _ in range(steps):
        u[1:-1] = u[1:-1] + courant * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[0], u[-1] = 0.0, u[-2]
    return u


def romberg_integral(f: Callable[[float], float], a: float, b: float, tol: float) -> float:
    table = [[(b - a) * (f(a) + f(b)) / 2]]
    for level in range(1, 20):
        h = (b - a) / 2**level
        new_points = sum(f(a + k * h) for k in range(1, 2**level, 2))
        row = [table[-1][0] / 2 + h * new_points]
        for order, coarse in enumerate(table[-1], start=1):
            row.append(row[-1] + (row[-1] - coarse) / (4**order - 1))
        if abs(row[-1] - table[-1][-1]) < tol:
            break
        table.append(row)
    return row[-1]


@df.function
def romberg(limits: Array) -> Array:
    """The error function."""
    values = np.zeros(len(limits))
    for i in range(len(limits)):
        values[i] = romberg_integral(lambda t: math.exp(-t * t), 0.0, limits[i], 1e-8)
    return 2 / math.sqrt(math.pi) * values


@df.function
def simpson(a: float, b: float, intervals: int) -> float:
    """The sine integral from a to b."""

    def sinc(x: float) -> float:
        return math.sin(x) / x if x != 0 else 1.0

    assert intervals % 2 == 0
    h = (b - a) / intervals
    total = sinc(a) + sinc(b)
    for i in range(1, intervals):
        total += (4 if i % 2 else 2) * sinc(a + i * h)
    return total * h / 3


def orbit(rng: Generator, steps: int) -> Arguments:
    return np.array([1.0, 0.0]), np.array([0.0, rng.uniform(0.8, 1.2)]), steps


CASES = [
    Case(rk4, lambda rng, steps: (rng.normal(size=3), steps), small=20, large=5000),
    Case(adaptive_runge_kutta, lambda rng, end: (rng.normal(size=2), end), small=3, large=400),
    Case(leapfrog, orbit, small=60, large=14000),
    Case(heat, lambda rng, steps: (rng.random(200), steps), small=60, large=22000),
    Case(romberg, lambda rng, n: (rng.uniform(0.5, 2, n),), small=3, large=3000),
    Case(simpson, lambda rng, n: (0.0, rng.uniform(5, 10), n), small=100, large=300000),
]
