"""Dynamic programming, shortest paths and iterated maps."""

import heapq
import math

import numpy as np
from numpy.random import Generator

import dataflow as df

from .case import Arguments, Array, Case


@df.function
def value_iteration(transitions: Array, rewards: Array, discount: float) -> tuple[Array, Array]:
    values = np.zeros(rewards.shape[1])
    converged = False
    while not converged:
        action_values = rewards + discount * (transitions @ values)
        updated = action_values.max(axis=0)
        converged = np.max(np.abs(updated - values)) < 1e-8
        values = updated
    return values, action_values.argmax(axis=0)


@df.function
def bellman_ford(tails: Array, heads: Array, lengths: Array, n: int) -> Array:
    distance = np.full(n, np.inf)
    distance[0] = 0
    for _ in range(n):
        changed = False
        for u, v, length in zip(tails, heads, lengths, strict=True):
            if distance[u] + length < distance[v]:
                distance[v] = distance[u] + length
                changed = True
        if not changed:
            break
    else:
        raise ValueError("the graph has a negative cycle")
    return distance


@df.function
def dijkstra(tails: Array, heads: Array, lengths: Array, n: int) -> dict[int, float]:
    neighbors: list[list[tuple[int, float]]] = [[] for _ in range(n)]
    for u, v, length in zip(tails.tolist(), heads.tolist(), lengths.tolist(), strict=True):
        neighbors[u].append((v, length))
    settled = {}
    queue = [(0.0, 0)]
    while queue:
        distance, u = heapq.heappop(queue)
        if u in settled:
            continue
        settled[u] = distance
        for v, length in neighbors[u]:
            if v not in settled:
                heapq.heappush(queue, (distance + length, v))
    return settled


@df.function
def floyd_warshall(distance: Array) -> Array:
    n = len(distance)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if distance[i, k] + distance[k, j] < distance[i, j]:
                    distance[i, j] = distance[i, k] + distance[k, j]
    return distance


@df.function
def edit_distance(first: str, second: str) -> int:
    previous = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        current = [i]
        for j, b in enumerate(second, 1):
            current.append(min(previous[j] + 1, current[-1] + 1, previous[j - 1] + (a != b)))
        previous = current
    return previous[-1]


@df.function
def knapsack(weights: Array, values: Array, capacity: int) -> tuple[float, list[int]]:
    best = np.zeros((len(weights) + 1, capacity + 1))
    for i, (weight, value) in enumerate(zip(weights, values, strict=True)):
        for room in range(capacity + 1):
            if weight > room:
                best[i + 1, room] = best[i, room]
            else:
                best[i + 1, room] = max(best[i, room], best[i, room - weight] + value)
    chosen, room = [], capacity
    for i in reversed(range(len(weights))):
        if best[i + 1, room] != best[i, room]:
            chosen.append(i)
            room -= weights[i]
    return best[-1, -1], chosen


@df.function
def sieve(limit: int) -> list[int]:
    is_prime = [True] * (limit + 1)
    for p in range(2, math.isqrt(limit) + 1):
        if not is_prime[p]:
            continue
        for multiple in range(p * p, limit + 1, p):
            is_prime[multiple] = False
    return [n for n in range(2, limit + 1) if is_prime[n]]


@df.function
def collatz(limit: int) -> tuple[int, int]:
    """The start below the limit that takes longest to reach 1, and its number of steps."""
    champion, record = 1, 0
    for start in range(1, limit):
        n, steps = start, 0
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            steps += 1
        if steps > record:
            champion, record = start, steps
    return champion, record


def escape_time(c: complex, limit: int) -> int:
    z = 0j
    for n in range(limit):
        if abs(z) > 2:
            return n
        z = z * z + c
    return limit


@df.function
def mandelbrot(size: int, limit: int = 30) -> Array:
    image = np.zeros((size, size), dtype=int)
    for row, y in enumerate(np.linspace(-1.2, 1.2, size)):
        for column, x in enumerate(np.linspace(-2, 0.6, size)):
            image[row, column] = escape_time(complex(x, y), limit)
    return image


def decision_process(rng: Generator, horizon: int) -> Arguments:
    return rng.dirichlet(np.ones(20), (3, 20)), rng.random((3, 20)), 1 - 1 / horizon


def road_network(rng: Generator, n: int) -> Arguments:
    return np.repeat(np.arange(n), 4), rng.integers(n, size=4 * n), rng.random(4 * n), n


def two_strands(rng: Generator, length: int) -> Arguments:
    return tuple("".join(rng.choice(list("ACGT"), length)) for _ in range(2))


def items(rng: Generator, count: int) -> Arguments:
    return rng.integers(1, 10, count), rng.random(count), 2 * count


CASES = [
    Case(value_iteration, decision_process, small=4, large=500),
    Case(bellman_ford, road_network, small=10, large=6000),
    Case(dijkstra, road_network, small=25, large=13000),
    Case(floyd_warshall, lambda rng, n: (rng.random((n, n)) * (1 - np.eye(n)),), small=5, large=60),
    Case(edit_distance, two_strands, small=10, large=550),
    Case(knapsack, items, small=7, large=250),
    Case(sieve, lambda rng, limit: (limit,), small=150, large=900000),
    Case(collatz, lambda rng, limit: (limit,), small=20, large=13000),
    Case(mandelbrot, lambda rng, size: (size,), small=5, large=190),
]
