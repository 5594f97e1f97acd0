"""Rank the pages of a link graph.

    python examples/pagerank.py EDGES.txt

Each line has a source page and a target page, apart by spaces, tabs, commas or semicolons. `#`
starts a comment. Pass over a heading with --skip-rows.
"""

import argparse
import csv
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import dataflow as df

DAMPING = 0.85

COMMENT = re.compile(r"(^|[ \t])#(?!#|[A-Z][A-Z/0]+[!?]?\b).*", re.MULTILINE)
"""Not a spreadsheet's error, such as #N/A."""
HEADINGS = [["source", "target"], ["from", "to"]]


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


def read_edges(path: str, skip_rows: int) -> list[list[str]]:
    lines = COMMENT.sub("", Path(path).read_text(encoding="utf-8-sig")).rstrip().split("\n")
    delimiter = (
        " " if re.search(r"[^\s,;]\s+[^\s,;]", lines[-1]) else ";" if ";" in lines[-1] else ","
    )
    texts = (text.expandtabs(1) for text in lines[skip_rows:])
    rows = enumerate(csv.reader(texts, delimiter=delimiter, skipinitialspace=True), skip_rows + 1)
    edges = {line: pages for line, row in rows if (pages := [*filter(None, map(str.strip, row))])}
    named = [line for line, pages in edges.items() if not "".join(pages).isdigit()]
    for line, pages in edges.items():
        if len(pages) != 2 or any(page.startswith("#") for page in pages):
            raise ValueError(f"line {line} must have two pages, and has {pages}")
        is_odd_one = named == [line] == [next(iter(edges))] and len(edges) > 2
        if is_odd_one or [*map(str.lower, pages)] in HEADINGS:
            raise ValueError(f"line {line} looks like a heading")
    if not edges:
        raise ValueError("it has no links")
    return [*edges.values()]


def read_links(path: str, skip_rows: int = 0) -> tuple[Any, Any]:
    """The names of the pages, and the probability of each step from a column to a row."""
    pages, numbers = np.unique(read_edges(path, skip_rows), return_inverse=True)
    sources, targets = numbers.reshape(-1, 2).T
    weights = 1 / np.bincount(sources)[sources]
    return pages, scipy.sparse.csr_array((weights, (targets, sources)), shape=(len(pages),) * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", metavar="EDGES.txt")
    parser.add_argument("--skip-rows", type=int, default=0, help="the lines above the links")
    args = parser.parse_args()
    try:
        pages, transitions = read_links(args.edges, args.skip_rows)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{args.edges}: {error}.\nIt must be text in UTF-8. See --skip-rows.")
    rank = df.run(pagerank, transitions)
    print(f"{len(pages)} pages have links. The highest ranks:")
    for index in np.argsort(-rank, kind="stable")[:10]:
        print(f"{rank[index]:.6f}  {pages[index]}")


if __name__ == "__main__":
    main()
