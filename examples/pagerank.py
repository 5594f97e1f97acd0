"""Rank the pages of a link graph.

    python examples/pagerank.py EDGES.txt

Each line has a source page and a target page, apart by spaces or tabs. `#` starts a comment.
"""

import argparse
from typing import Any

import numpy as np
import scipy.sparse

import dataflow as df

DAMPING = 0.85


@df.function
def pagerank(transitions: Any) -> Any:
    n = transitions.shape[0]
    rank = np.full(n, 1 / n)
    while True:
        followed = DAMPING * (transitions @ rank)
        # What no link carried, from pages without links too, is spread evenly.
        rank, previous = followed + (1 - followed.sum()) / n, rank
        if np.abs(rank - previous).sum() < 1e-12:
            return rank


def read_links(path: str) -> tuple[Any, Any]:
    """The names of the pages, and the probability of each step from a column to a row."""
    edges = np.loadtxt(path, dtype=str, ndmin=2, encoding="utf-8-sig")
    if edges.shape[1] != 2:
        raise ValueError("each line must have two pages, apart by spaces or tabs")
    pages, numbers = np.unique(edges, return_inverse=True)
    sources, targets = numbers.reshape(-1, 2).T
    weights = 1 / np.bincount(sources)[sources]
    return pages, scipy.sparse.csr_array((weights, (targets, sources)), shape=(len(pages),) * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", metavar="EDGES.txt")
    path = parser.parse_args().edges
    try:
        pages, transitions = read_links(path)
    except (OSError, ValueError) as error:
        parser.error(f"{path}: {error}")
    rank = df.run(pagerank, transitions)
    print(f"{len(pages)} pages have links. The highest ranks:")
    for index in np.argsort(-rank, kind="stable")[:10]:
        print(f"{rank[index]:.6f}  {pages[index]}")


if __name__ == "__main__":
    main()
