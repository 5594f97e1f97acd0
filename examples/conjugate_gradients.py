"""Solve symmetric positive definite systems, all at once, by conjugate gradients.

    python examples/conjugate_gradients.py A.mtx B.mtx ...

Each file is a Matrix Market matrix A. The right-hand side is A times a vector of ones, so the
error of the solution is known.
"""

import argparse
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

import dataflow as df

TOLERANCE = 1e-10


@df.function
def cg(a: Any, b: Any) -> Any:
    """Returns the solution, the number of steps, and whether it converged."""
    goal = (TOLERANCE * np.linalg.norm(b)) ** 2
    x, r, p, rr = np.zeros_like(b), b.copy(), b.copy(), b @ b
    for k in range(50 * len(b)):
        if rr <= goal:
            return x, k, True
        ap = a @ p
        alpha = rr / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        rr, previous = r @ r, rr
        p = r + rr / previous * p
    return x, k + 1, rr <= goal


def solve_all(systems: list[tuple[Any, Any]]) -> list[Any]:
    """Undecorated, this list is unrolled. Its loops share no value, so they run in parallel."""
    return [cg(a, b) for a, b in systems]


def read_system(path: str) -> tuple[Any, Any]:
    a = scipy.sparse.csr_array(scipy.io.mmread(path), dtype=float)
    if a.shape[0] != a.shape[1] or abs(a - a.T).max() > 1e-12 * abs(a).max():
        raise ValueError("conjugate gradients needs a symmetric matrix")
    return a, a @ np.ones(a.shape[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matrices", nargs="+", metavar="FILE.mtx")
    paths = parser.parse_args().matrices
    systems = []
    for path in paths:
        try:
            systems.append(read_system(path))
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
    for path, (x, steps, converged) in zip(paths, df.run(solve_all, systems), strict=True):
        outcome = "converged" if converged else "did not converge"
        print(
            f"{path}: {len(x)} unknowns, {outcome} in {steps} steps, error {abs(x - 1).max():.1e}"
        )


if __name__ == "__main__":
    main()
