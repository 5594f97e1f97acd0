"""Clustering, hidden states and Monte Carlo."""

import math

import numpy as np
import scipy.linalg
from numpy.random import Generator
from scipy.special import gammaln, logsumexp

import dataflow as df

from .case import Arguments, Array, Case


@df.function
def expectation_maximization(counts: Array, rates: Array, tol: float = 1e-6) -> dict[str, object]:
    """Fit a mixture of Poisson distributions."""
    weights = np.full(len(rates), 1 / len(rates))
    column = counts[:, None]
    previous = -np.inf
    for _ in range(60):
        joint = np.log(weights) + column * np.log(rates) - rates - gammaln(column + 1)
        marginal = logsumexp(joint, axis=1, keepdims=True)
        responsibilities = np.exp(joint - marginal)
        weights = responsibilities.mean(axis=0)
        rates = counts @ responsibilities / responsibilities.sum(axis=0)
        likelihood = marginal.sum()
        if likelihood - previous < tol:
            break
        previous = likelihood
    return {"weights": weights, "rates": rates, "log_likelihood": likelihood}


@df.function
def kmeans(points: Array, k: int, rng: Generator) -> tuple[Array, Array]:
    centers = points[rng.choice(len(points), k, replace=False)]
    labels = None
    while True:
        nearest = ((points[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)
        if labels is not None and np.array_equal(nearest, labels):
            return centers, labels
        labels = nearest
        for j in range(k):
            members = points[labels == j]
            if len(members):
                centers[j] = members.mean(axis=0)


@df.function
def viterbi(initial: Array, transition: Array, emission: Array, observed: Array) -> list[int]:
    log_transition, log_emission = np.log(transition), np.log(emission)
    score = np.log(initial) + log_emission[:, observed[0]]
    pointers = []
    for symbol in observed[1:]:
        candidates = score[:, None] + log_transition
        pointers.append(candidates.argmax(axis=0))
        score = candidates.max(axis=0) + log_emission[:, symbol]
    path = [int(score.argmax())]
    while pointers:
        path.append(int(pointers.pop()[path[-1]]))
    return path[::-1]


@df.function
def forward_backward(
    initial: Array, transition: Array, emission: Array, observed: Array
) -> tuple[Array, float]:
    length, states = len(observed), len(initial)
    alpha, beta, scale = np.zeros((length, states)), np.ones((length, states)), np.zeros(length)
    for t, symbol in enumerate(observed):
        prior = alpha[t - 1] @ transition if t > 0 else initial
        alpha[t] = prior * emission[:, symbol]
        scale[t] = alpha[t].sum()
        alpha[t] /= scale[t]
    for t in range(length - 2, -1, -1):
        beta[t] = transition @ (emission[:, observed[t + 1]] * beta[t + 1]) / scale[t + 1]
    return alpha * beta, np.log(scale).sum()


@df.function
def kalman_filter(f: Array, h: Array, q: Array, r: Array, readings: Array) -> tuple[Array, Array]:
    """Filter a track in which missing readings are NaN."""
    x, p = np.zeros(len(f)), np.eye(len(f))
    track = np.empty((len(readings), len(f)))
    for estimate, z in zip(track, readings, strict=True):
        x, p = f @ x, f @ p @ f.T + q
        if not np.isnan(z).any():
            gain = scipy.linalg.solve(h @ p @ h.T + r, h @ p, assume_a="pos").T
            x += gain @ (z - h @ x)
            p -= gain @ h @ p
        estimate[:] = x
    return track, p


def double_well(x: float) -> float:
    return -((x * x - 1) ** 2)


@df.function
def metropolis(rng: Generator, steps: int, width: float = 1.0) -> tuple[Array, float]:
    x, accepted = 0.0, 0
    log_density = double_well(x)
    chain = np.empty(steps)
    for i in range(steps):
        proposal = x + width * rng.normal()
        proposed = double_well(proposal)
        if proposed >= log_density or rng.random() < math.exp(proposed - log_density):
            x, log_density = proposal, proposed
            accepted += 1
        chain[i] = x
    return chain, accepted / steps


@df.function
def gibbs(data: Array, rng: Generator, draws: int, burn_in: int = 10) -> Array:
    """The posterior of a normal sample's mean and precision."""
    n, precision = len(data), 1.0
    samples = []
    for i in range(burn_in + draws):
        mean = rng.normal(data.mean(), 1 / math.sqrt(n * precision))
        precision = rng.gamma(n / 2, 2 / np.sum((data - mean) ** 2))
        if i < burn_in:
            continue
        samples.append((mean, precision))
    return np.array(samples)


def mixed_counts(rng: Generator, n: int) -> Arguments:
    return rng.poisson(rng.choice([2, 6, 14], n)), np.array([1.0, 5.0, 10.0])


def hidden_markov_model(rng: Generator, length: int) -> Arguments:
    states, symbols = np.ones(5), np.ones(4)
    model = rng.dirichlet(states), rng.dirichlet(states, 5), rng.dirichlet(symbols, 5)
    return *model, rng.integers(4, size=length)


def tracking(rng: Generator, length: int) -> Arguments:
    readings = rng.normal(size=(length, 2)).cumsum(axis=0)
    readings[rng.random(length) < 0.1] = np.nan
    return np.eye(4) + np.eye(4, k=2), np.eye(2, 4), 0.1 * np.eye(4), np.eye(2), readings


CASES = [
    Case(expectation_maximization, mixed_counts, small=40, large=4000),
    Case(kmeans, lambda rng, n: (rng.normal(size=(n, 2)), 5, rng), small=60, large=9000),
    Case(viterbi, hidden_markov_model, small=40, large=11000),
    Case(forward_backward, hidden_markov_model, small=30, large=9000),
    Case(kalman_filter, tracking, small=30, large=1500),
    Case(metropolis, lambda rng, steps: (rng, steps), small=80, large=70000),
    Case(gibbs, lambda rng, draws: (rng.normal(3, 2, 50), rng, draws), small=50, large=8000),
]
