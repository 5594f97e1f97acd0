"""The demo's problems: three solvers that converge, and one that cannot."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.frontend.tracing.loops import while_loop


def heat(plate: Any) -> Any:
    """Jacobi sweeps to the steady temperature of a plate with one hot edge."""

    def sweep(state: dict[str, Any]) -> dict[str, Any]:
        old = state["plate"]
        new = old.copy()
        new[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        return {"plate": new, "change": np.abs(new - old).max()}

    return while_loop(lambda s: s["change"] > 1e-6, sweep, {"plate": plate, "change": np.inf})


def pagerank(links: Any) -> Any:
    def follow(state: dict[str, Any]) -> dict[str, Any]:
        rank = 0.998 * (links @ state["rank"]) + 0.002 / len(links)
        return {"rank": rank, "change": np.abs(rank - state["rank"]).sum()}

    return while_loop(lambda s: s["change"] > 1e-10, follow, {"rank": links[0], "change": np.inf})


def logistic_regression(features: Any, labels: Any) -> Any:
    def descend(state: dict[str, Any]) -> dict[str, Any]:
        errors = 1 / (1 + np.exp(-(features @ state["weights"]))) - labels
        gradient = errors @ features / len(labels)
        return {"weights": state["weights"] - 0.1 * gradient, "slope": np.linalg.norm(gradient)}

    start: dict[str, Any] = {"weights": np.zeros(features.shape[1]), "slope": np.inf}
    return while_loop(lambda s: s["slope"] > 1e-8, descend, start)


def newton(start: Any) -> Any:
    """Newton's method on x^3 - 2x + 2, which from near 0 is drawn into a cycle."""

    def f(x: Any) -> Any:
        return x**3 - 2 * x + 2

    return while_loop(lambda x: abs(f(x)) > 1e-12, lambda x: x - f(x) / (3 * x**2 - 2), start)


def problems() -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    rng = np.random.default_rng(0)
    plate = np.zeros((128, 128))
    plate[0] = 100
    ring = np.roll(np.eye(600), 1, axis=0)
    features = rng.normal(size=(4000, 30))
    labels = rng.random(4000) < 1 / (1 + np.exp(-features @ rng.normal(size=30) / 1.5))
    return [
        (heat, (plate,)),
        (pagerank, (ring,)),
        (logistic_regression, (features, labels)),
        (newton, (0.1,)),
    ]
