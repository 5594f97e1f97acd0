"""Fit a grid of classifiers as durable jobs, and let a last job pick the best.

    python examples/pipeline.py TABLE.csv --db pipeline.db

The table is as for kmeans.py, with each row's class in its last column. Stop the program at any
time and run it again: each job has a key, so nothing is stored or computed twice. Meanwhile,
`dataflow jobs --db pipeline.db --follow` shows the jobs, and `dataflow worker` helps with them.
"""

import argparse
import asyncio
import csv
import hashlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from kmeans import read_points

import dataflow as df
from dataflow.worker import QueueError, ResultOf

HERE = Path(__file__).resolve()
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1)
POWERS = (0.5, 1.0, 2.0)
PARTS = ("train", "validation", "test")


def split(table: Any) -> dict[str, Any]:
    """Three fifths of the rows to learn from, one to choose by, and one for the final score."""
    table = np.random.default_rng(0).permutation(table)
    x, labels = table[:, :-1], np.unique(table[:, -1], return_inverse=True)[1]
    ends = [len(table) * 3 // 5, len(table) * 4 // 5]
    x = x / (np.abs(x[: ends[0]]).max() or 1)
    y = np.eye(labels.max() + 1)[labels]
    return dict(zip(PARTS, zip(np.split(x, ends), np.split(y, ends), strict=True), strict=True))


def features(x: Any, power: float) -> Any:
    return np.column_stack([np.sign(x) * np.abs(x) ** power, np.ones(len(x))])


def accuracy(weights: Any, power: float, part: Any) -> float:
    x, y = part
    return float(np.mean((features(x, power) @ weights).argmax(1) == y.argmax(1)))


@df.function
def fit(data: dict[str, Any], penalty: float, power: float) -> dict[str, Any]:
    """Softmax regression, by Nesterov's accelerated gradient."""
    x, y = features(data["train"][0], power), data["train"][1]
    curvature = np.linalg.norm(x, 2) ** 2 / (2 * len(x)) + penalty
    momentum = 2 / (1 + np.sqrt(penalty / curvature)) - 1
    weights = ahead = np.zeros((x.shape[1], y.shape[1]))
    slope = np.inf
    while slope > 1e-6:
        scores = x @ ahead
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        gradient = x.T @ (odds / odds.sum(axis=1, keepdims=True) - y) / len(x) + penalty * ahead
        stepped = ahead - gradient / curvature
        weights, ahead = stepped, stepped + momentum * (stepped - weights)
        slope = np.linalg.norm(gradient)
    score = accuracy(weights, power, data["validation"])
    return {"penalty": penalty, "power": power, "weights": weights, "validation": score}


@df.function
def pick_best(data: dict[str, Any], models: list[dict[str, Any]]) -> dict[str, Any]:
    best = max(models, key=lambda model: model["validation"])
    return best | {"test": accuracy(best["weights"], best["power"], data["test"])}


async def run_pipeline(table: Any, db: str) -> dict[str, Any]:
    version = hashlib.sha256(table.tobytes() + HERE.read_bytes()).hexdigest()[:16]
    async with df.JobQueue(db) as queue:

        async def submit(function: str, *args: Any, **kwargs: Any) -> ResultOf:
            key, target = f"{version} {function} {kwargs}", f"{HERE}:{function}"
            return ResultOf(
                await queue.submit(target, *args, kwargs=kwargs, name=function, key=key)
            )

        data = await submit("split", table)
        fits = [
            await submit("fit", data, penalty=penalty, power=power)
            for penalty, power in itertools.product(PENALTIES, POWERS)
        ]
        best = await submit("pick_best", data, fits)
        await queue.work(until_empty=True, allow=[HERE.parent])
        for model in [await queue.result(result.id) for result in fits]:
            print(f"{settings_of(model)}: {model['validation']:.1%} right in validation")
        return await queue.result(best.id)


def settings_of(model: dict[str, Any]) -> str:
    return f"penalty {model['penalty']:g}, power {model['power']:g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", metavar="TABLE.csv")
    parser.add_argument("--db", default="pipeline.db", help="the job database")
    parser.add_argument("--skip-rows", type=int, default=0, help="the lines above the numbers")
    parser.add_argument("--decimal", choices=[".", ","], default=".", help="the decimal mark")
    args = parser.parse_args()
    try:
        table = read_points(args.table, args.skip_rows, args.decimal)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(
            f"{args.table}: {error}.\nIt must be CSV in UTF-8. See --skip-rows and --decimal."
        )
    if len(table) < 5 or not 2 <= len(np.unique(table[:, -1])) <= min(1000, len(table) // 2):
        parser.error(f"{args.table} needs 5 rows or more, and a few classes in its last column")
    try:
        best = asyncio.run(run_pipeline(table, args.db))
    except QueueError as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command goes on from here.\n")
    print(f"The best has {settings_of(best)}, and gets {best['test']:.1%} of the test rows right.")


if __name__ == "__main__":
    main()
