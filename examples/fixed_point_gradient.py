"""Fit a parameter by the gradient through a `while` loop that finds a fixed point.

    python examples/fixed_point_gradient.py

Kepler's equation, E = M + e sin E, tells where a planet is at the time M. It has no closed form,
so a loop solves it. From noisy sightings, PyTorch's gradient of that loop finds the eccentricity e.
"""

import math
from typing import Any

import torch

import dataflow as df

ECCENTRICITY, NOISE = 0.6, 0.01
STEP = 1e-6


@df.function
def anomalies(times: Any, eccentricity: Any) -> Any:
    angles = times
    while True:
        angles, last = times + eccentricity * torch.sin(angles), angles
        if (angles - last).abs().max() < 1e-13:
            return angles


def misfit(eccentricity: Any, times: Any, sightings: Any) -> Any:
    return (df.run(anomalies, times, eccentricity) - sightings).square().mean()


def gradients(eccentricity: Any, *data: Any) -> tuple[float, float]:
    """By autograd, and by central differences."""
    (exact,) = torch.autograd.grad(misfit(eccentricity, *data), eccentricity)
    with torch.no_grad():
        rise = misfit(eccentricity + STEP, *data) - misfit(eccentricity - STEP, *data)
    return exact.item(), rise.item() / (2 * STEP)


def main() -> None:
    torch.manual_seed(0)
    times = torch.linspace(0, 2 * math.pi, 200, dtype=torch.float64)
    sightings = anomalies(times, ECCENTRICITY) + NOISE * torch.randn_like(times)
    eccentricity = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)

    exact, estimate = gradients(eccentricity, times, sightings)
    print(f"Gradient at the start: {exact:.9f} by autograd, {estimate:.9f} by differences.")
    if not math.isclose(exact, estimate, rel_tol=1e-6):
        raise SystemExit("They differ.")

    optimizer = torch.optim.SGD([eccentricity], lr=0.5)
    for _ in range(25):
        optimizer.zero_grad()
        misfit(eccentricity, times, sightings).backward()
        optimizer.step()
    print(f"Fitted eccentricity: {eccentricity.item():.4f}. The true one is {ECCENTRICITY}.")


if __name__ == "__main__":
    main()
