"""Cluster the rows of a table by k-means, from several random starts at once.

    python examples/kmeans.py TABLE.csv --clusters 10 --drop-last-column

The file has numbers apart by commas, semicolons or tabs, as a spreadsheet saves them. Leading rows
without a number are taken for headings. Pass over any other heading with --skip-rows.
"""

import argparse
import csv
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

import dataflow as df

COMMENT = re.compile(r"(^| )#( .*)?$", re.MULTILINE)
"""Not a spreadsheet's error, such as #N/A."""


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


def number(cell: str, decimal: str) -> float:
    try:
        return float(cell.replace(".", "?").replace(",", ".") if decimal == "," else cell)
    except ValueError:
        return np.nan


def read_points(path: str, skip_rows: int = 0, decimal: str = ".") -> Any:
    lines = COMMENT.sub("", Path(path).read_text(encoding="utf-8-sig")).rstrip().split("\n")
    delimiter = next((mark for mark in "\t;" if mark in lines[-1]), ",")
    rows = csv.reader((text.rstrip(delimiter) for text in lines[skip_rows:]), delimiter=delimiter)
    points: list[list[float]] = []
    for line, row in enumerate(rows, skip_rows + 1):
        point = [number(cell, decimal) for cell in row]
        if not "".join(row).strip():
            continue
        if not points and not any(re.match(r"\s*([-+.]*\d|#[A-Z#]|nan$|inf$)", x) for x in row):
            print(f"{path}: line {line} is taken for a heading.", file=sys.stderr)
        elif not np.isfinite(point).all():
            cell = row[np.argmin(np.isfinite(point))]
            raise ValueError(f"line {line}: {cell!r} is not a finite number")
        elif points and len(point) != len(points[0]):
            raise ValueError(f"line {line} has {len(point)} cells, and the first {len(points[0])}")
        else:
            points.append(point)
    if not points:
        raise ValueError("it has no row of numbers")
    return np.array(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", metavar="TABLE.csv")
    parser.add_argument("--clusters", type=int, default=10)
    parser.add_argument("--restarts", type=int, default=8)
    parser.add_argument("--skip-rows", type=int, default=0, help="the lines above the numbers")
    parser.add_argument("--drop-last-column", action="store_true", help="if it holds labels")
    parser.add_argument("--decimal", choices=[".", ","], default=".", help="the decimal mark")
    args = parser.parse_args()
    try:
        points = read_points(args.table, args.skip_rows, args.decimal)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(
            f"{args.table}: {error}.\nIt must be CSV in UTF-8. See --skip-rows and --decimal."
        )
    if not (1 <= args.clusters <= len(points) and args.restarts >= 1):
        parser.error(f"--clusters must be from 1 to {len(points)}, and --restarts at least 1")
    points = points[:, :-1] if args.drop_last_column else points
    centres, inertias = df.run(best_of, points, random_starts(points, args.clusters, args.restarts))
    print("Inertia of each restart:", *(f"{inertia:.6g}" for inertia in inertias))
    print("Sizes of the best one's clusters:", *np.bincount(distances(points, centres).argmin(1)))


if __name__ == "__main__":
    main()
