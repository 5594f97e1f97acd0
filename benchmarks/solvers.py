"""Calls of library solvers that each take a second or two, on generated problems."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import networkx as nx
import numpy as np
import scipy.sparse
from scipy import integrate, optimize
from scipy.sparse import linalg
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.neural_network import MLPRegressor

Call = Callable[[], Any]
SOLVERS: dict[str, Callable[[], Call]] = {}
"""Each makes its problem, and gives the call that solves it."""

warnings.simplefilter("ignore", ConvergenceWarning)


def solver(name: str) -> Callable[[Callable[[], Call]], Callable[[], Call]]:
    return functools.partial(SOLVERS.setdefault, name)


def van_der_pol(t: float, y: Any, mu: float) -> list[float]:
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def laplacian(side: int, shift: float = 0.0) -> Any:
    line = scipy.sparse.diags([-1.0, 2.0 + shift, -1.0], [-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line).tocsr()


def blobs(rows: int, columns: int) -> Any:
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, columns)) + rng.normal(size=(6, columns))[np.arange(rows) % 6] / 2


@solver("solve_ivp, RK45")
def _() -> Call:
    return lambda: integrate.solve_ivp(van_der_pol, (0, 25), [2.0, 0.0], args=(1000.0,)).y[:, -1]


@solver("solve_ivp, Radau")
def _() -> Call:
    return lambda: integrate.solve_ivp(van_der_pol, (0, 900), [2.0, 0.0], "Radau", args=(5.0,)).y


@solver("odeint")
def _() -> Call:
    times = np.linspace(0, 20_000, 1000)
    return lambda: integrate.odeint(van_der_pol, [2, 0], times, (5.0,), tfirst=True, mxstep=10**6)


@solver("cg")
def _() -> Call:
    a, b = laplacian(400), np.random.default_rng(0).normal(size=400**2)
    return lambda: linalg.cg(a, b, rtol=1e-10)[0]


@solver("gmres")
def _() -> Call:
    a, b = laplacian(110), np.ones(110**2)
    return lambda: linalg.gmres(a, b, rtol=1e-10)[0]


@solver("lsqr")
def _() -> Call:
    a, b = laplacian(200, shift=0.005), np.ones(200**2)
    return lambda: linalg.lsqr(a, b, atol=1e-9, btol=1e-9)[0]


@solver("minimize, Nelder-Mead")
def _() -> Call:
    start, options = np.zeros(30), {"maxiter": 25_000, "maxfev": 10**6}
    return lambda: optimize.minimize(optimize.rosen, start, method="Nelder-Mead", options=options).x


@solver("minimize, BFGS")
def _() -> Call:
    start = np.zeros(250)
    return lambda: optimize.minimize(optimize.rosen, start, jac=optimize.rosen_der, method="BFGS").x


@solver("minimize, L-BFGS-B")
def _() -> Call:
    start, rosen, slope = np.zeros(1500), optimize.rosen, optimize.rosen_der
    return lambda: optimize.minimize(rosen, start, jac=slope, method="L-BFGS-B").x


@solver("differential_evolution")
def _() -> Call:
    bounds = [(-2, 2)] * 8
    return lambda: optimize.differential_evolution(optimize.rosen, bounds, maxiter=200, rng=0).x


@solver("GaussianMixture.fit")
def _() -> Call:
    rows, options = blobs(10_000, 8), {"init_params": "random", "random_state": 0}
    return lambda: GaussianMixture(8, tol=1e-7, max_iter=120, **options).fit(rows).means_


@solver("NMF.fit")
def _() -> Call:
    rows = np.abs(blobs(1500, 200))
    return lambda: NMF(20, tol=1e-4, max_iter=800, random_state=0).fit(rows).components_


@solver("MLPRegressor.fit")
def _() -> Call:
    rows = blobs(4000, 10)
    targets = np.sin(rows).sum(axis=1)
    return lambda: MLPRegressor(max_iter=150, random_state=0).fit(rows, targets).coefs_[0]


@solver("networkx.pagerank")
def _() -> Call:
    ring = nx.cycle_graph(5000, nx.DiGraph)
    options = {"alpha": 0.9992, "tol": 1e-12, "max_iter": 10**6, "personalization": {0: 1}}
    return lambda: [*nx.pagerank(ring, **options).values()]


@solver("networkx.eigenvector_centrality")
def _() -> Call:
    grid = nx.grid_2d_graph(30, 30)
    return lambda: [*nx.eigenvector_centrality(grid, max_iter=10**5, tol=1e-13).values()]


@solver("networkx.betweenness_centrality")
def _() -> Call:
    graph = nx.barabasi_albert_graph(750, 3, seed=0)
    return lambda: [*nx.betweenness_centrality(graph).values()]
