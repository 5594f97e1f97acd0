"""Cluster the rows of a table by k-means, from several random starts at once.

    python examples/kmeans.py TABLE.csv --clusters 10 --drop-last-column

The file has numbers apart by commas. Pass over any header with --skip-rows.
"""

import argparse
from typing import Any

import numpy as np

import dataflow as df


def distances(points: Any, centres: Any) -> Any:
    """Squared distances, less each point's own squared length."""
    return (centres * centres).sum(axis=1) - 2 * points @ centres.T


def lloyd(points: Any, centres: Any) -> Any:
    shift = np.inf
    while shift > 1e-9:
        members = distances(points, centres).argmin(axis=1) == np.arange(len(centres))[:, None]
        sizes = members.sum(axis=1, keepdims=True)
        means = members.astype(float) @ points / np.maximum(sizes, 1)
        moved = np.where(sizes > 0, means, centres)
        centres, shift = moved, np.abs(moved - centres).max()
    return centres, distances(points, centres).min(axis=1).sum() + (points * points).sum()


@df.function
def best_of(points: Any, starts: Any) -> Any:
    """The restarts are the iterations of a map, so they overlap."""
    centres, inertias = df.map(lambda start: lloyd(points, start), starts)
    return centres[inertias.argmin()], inertias


def random_starts(points: Any, clusters: int, restarts: int) -> Any:
    rng = np.random.default_rng(0)
    return np.stack([rng.choice(points, clusters, replace=False) for _ in range(restarts)])


def read_points(path: str, skip_rows: int = 0) -> Any:
    points = np.loadtxt(
        path, delimiter=",", quotechar='"', ndmin=2, skiprows=skip_rows, encoding="utf-8-sig"
    )
    if not np.isfinite(points).all():
        raise ValueError(f"row {np.argwhere(~np.isfinite(points))[0, 0] + 1} is not all finite")
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", metavar="TABLE.csv")
    parser.add_argument("--clusters", type=int, default=10)
    parser.add_argument("--restarts", type=int, default=8)
    parser.add_argument("--skip-rows", type=int, default=0, help="the lines above the numbers")
    parser.add_argument("--drop-last-column", action="store_true", help="if it holds labels")
    args = parser.parse_args()
    try:
        points = read_points(args.table, args.skip_rows)
    except (OSError, ValueError) as error:
        parser.error(f"{args.table}: {error}\nIt must hold numbers and commas; see --skip-rows.")
    if not (1 <= args.clusters <= len(points) and args.restarts >= 1):
        parser.error(f"--clusters must be from 1 to {len(points)}, and --restarts at least 1")
    points = points[:, :-1] if args.drop_last_column else points
    centres, inertias = df.run(best_of, points, random_starts(points, args.clusters, args.restarts))
    print("Inertia of each restart:", *(f"{inertia:.6g}" for inertia in inertias))
    print("Sizes of the best one's clusters:", *np.bincount(distances(points, centres).argmin(1)))


if __name__ == "__main__":
    main()
