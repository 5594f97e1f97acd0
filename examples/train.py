"""Train a small PyTorch network until its loss is low, with a forecast and checkpoints.

    python examples/train.py TABLE.csv --checkpoint train.checkpoints

The table is as for kmeans.py, with each row's class in its last column. Kill the program at any
time and run it again: it goes on from its last checkpoint, and ends with the same weights. With
`--rate 1e20` the loss diverges, and the run is stopped with the cause.
"""

import argparse
import asyncio
import csv
import hashlib
import sys
from typing import Any

import numpy as np
import torch
from kmeans import read_points
from torch import nn

import dataflow as df

BATCH, WIDTH = 128, 48
SECONDS_PER_LINE = 1.0


@df.function
def train(model: nn.Module, x: Any, labels: Any, rate: float, target: float) -> tuple[int, float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)
    epochs, loss = 0, evaluate(model, x, labels)[0]
    while not loss <= target:  # `loss > target` would take a NaN for success.
        model.train()
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
            optimizer.step()
        schedule.step()
        epochs, loss = epochs + 1, evaluate(model, x, labels)[0]
    return epochs, loss


def evaluate(model: nn.Module, x: Any, labels: Any) -> tuple[float, float]:
    """The loss, and the share of rows that it gets right."""
    with torch.no_grad():
        scores = model.eval()(x)
    is_right = scores.argmax(1) == labels
    return nn.functional.cross_entropy(scores, labels).item(), is_right.float().mean().item()


def split(table: Any) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Four fifths of the rows to learn from, and the rest for the score."""
    if len(table) < 5 or table.shape[1] < 2:
        raise ValueError("it needs five rows, each with a feature and a class")
    table, end = np.random.default_rng(0).permutation(table), len(table) * 4 // 5
    x = torch.tensor(table[:, :-1] / (np.abs(table[:end, :-1]).max() or 1), dtype=torch.float32)
    labels = torch.tensor(np.unique(table[:, -1], return_inverse=True)[1])
    return (x[:end], labels[:end]), (x[end:], labels[end:])


def network(features: int, classes: int) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Linear(features, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, classes)
    return nn.Sequential(*layers)


async def show_progress(run: df.Run) -> None:
    next_line, outlook = 0.0, ""
    async for event in run:
        if event["event"] == "checkpoint.resumed":
            print(f"Resumed at epoch {event['iterations'].get('train', 0)}.", flush=True)
        elif event.get("frame") != "train":
            continue
        elif event["event"] == "loop.forecast":
            next_line = next_line if outlook else 0.0  # The first forecast is news.
            outlook = f", about {event['iterations_left']} more in {event['seconds_left']:.0f} s"
        elif event.get("comparisons") and event["elapsed"] >= next_line:
            next_line, loss = event["elapsed"] + SECONDS_PER_LINE, event["comparisons"][0]["left"]
            print(f"epoch {event['iteration']:>4}: loss {float(loss):.4g}{outlook}", flush=True)


async def watched(*args: Any, checkpoint: str | None) -> tuple[int, float]:
    """A loop that calls a module is never proven endless, so a suspicion is to stop it."""
    async with (
        df.Session(watch=df.Watch(stop_on="suspected")) as session,
        session.start(train, *args, checkpoint=checkpoint) as run,
    ):
        await show_progress(run)
        return await run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", metavar="TABLE.csv")
    parser.add_argument("--skip-rows", type=int, default=0, help="lines of heading")
    parser.add_argument("--decimal", choices=".,", default=".", help="the decimal mark")
    parser.add_argument("--rate", type=float, default=0.03, help="the learning rate")
    parser.add_argument("--target", type=float, default=0.005, help="the loss to reach")
    parser.add_argument("--checkpoint", metavar="FOLDER", default="train.checkpoints")
    options = parser.parse_args()
    if not (options.rate > 0 and options.target > 0):
        parser.error("--rate and --target must be above 0")
    try:
        (x, labels), test = split(read_points(options.table, options.skip_rows, options.decimal))
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{options.table}: {error}")
    model = network(x.shape[1], int(max(labels.max(), test[1].max())) + 1)
    try:
        args = model, x, labels, options.rate, options.target
        epochs, loss = asyncio.run(watched(*args, checkpoint=options.checkpoint))
    except (df.RunawayLoopError, df.CheckpointError) as error:
        sys.exit(str(error))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(
        f"Loss {loss:.4g} after {epochs} epochs. {evaluate(model, *test)[1]:.1%} of the rest right."
    )
    print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
