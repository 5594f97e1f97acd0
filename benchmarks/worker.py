"""Durable jobs: whether a graph of them survives `kill -9`, and how fast they are started."""

import asyncio
import contextlib
import itertools
import random
import runpy
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import row

from dataflow.worker import JobQueue, ResultOf, store
from dataflow.worker.database import Database
from dataflow.worker.leases import Leases

JOBS, WORKERS, KILLS, SMALL_JOBS = 200, 2, 30, 2000
LAYERS = (1, 60, 20, 4, 80, 34, 1)
WAITING, CLAIMS = (500, 50_000), 500

MODULE = """
import time
import numpy as np
import dataflow as df

@df.op
def pause():
    time.sleep(0.02)

@df.op
def note_start(seed):
    with open("starts", "a") as file:
        print(seed, time.time(), file=file)

@df.function
def walk(seed, steps, inputs):
    note_start(seed)
    rng, x = np.random.default_rng(seed), sum(inputs, np.zeros(8))
    for _ in range(steps):
        pause()
        x = 0.9 * x + rng.normal(size=8)
    return x

@df.function
def root(a):
    x = a
    while abs(x * x - a) > 1e-9 * a:
        x = (x + a / x) / 2
    return x
"""


def start_worker(folder: Path, *options: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", "from dataflow.cli import app; app()", "worker", *options]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)


async def kill_at_random(folder: Path, queue: JobQueue, rng: random.Random) -> int:
    """Kill workers that hold jobs, all along the graph. Returns how many were killed."""
    workers, kills = [start_worker(folder) for _ in range(WORKERS)], 0
    try:
        while await queue.jobs("queued", "running"):
            await asyncio.sleep(rng.uniform(0.1, 1.2))
            pids = {int(job.worker.split("-")[0]) for job in await queue.jobs("running")}
            is_due = kills < KILLS and len(await queue.jobs("done")) >= 0.8 * JOBS * kills / KILLS
            if is_due and (busy := [w for w in workers if w.pid in pids]):
                victim = rng.choice(busy)
                victim.kill()
                victim.wait()
                workers[workers.index(victim)] = start_worker(folder)
                kills += 1
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()
    return kills


def random_graph(rng: random.Random) -> list[list[int]]:
    """For each job, those whose results it takes. Every result but the last is taken."""
    layers = [range(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(LAYERS)])]
    needs: list[set[int]] = [set() for _ in range(JOBS)]
    for above, below in itertools.pairwise(layers):
        for job in below:
            needs[job].add(rng.choice(above))
        for job in above:
            needs[rng.choice(below)].add(job)
    return [sorted(x) for x in needs]


async def survival(folder: Path, seed: int) -> bool:
    rng, walk = random.Random(seed), runpy.run_path(str(folder / "work.py"))["walk"]
    walk.__wrapped__.__globals__.update(pause=lambda: None, note_start=lambda seed: None)
    needs, ids, expected = random_graph(rng), [], []
    async with JobQueue(folder / "jobs.db") as queue:
        for index, needed in enumerate(needs):
            steps = rng.choice([10, 30, 60, 130])  # The longer ones pass a checkpoint or two.
            inputs = [ResultOf(ids[job]) for job in needed]
            # Later jobs have higher priorities, so only their inputs hold them back.
            ids.append(await queue.submit("work:walk", index, steps, inputs, priority=index))
            expected.append(walk(index, steps, [expected[job] for job in needed]))
        kills = await kill_at_random(folder, queue, rng)
        jobs = await queue.jobs()
        right = [
            job.status == "done" and np.array_equal(await queue.result(job.id), value)
            for job, value in zip(jobs, expected, strict=True)
        ]
    with contextlib.closing(sqlite3.connect(folder / "jobs.db")) as db:
        stored = db.execute("SELECT count(data) FROM jobs LEFT JOIN results ON job = number "
                            "GROUP BY number").fetchall()  # fmt: skip
    starts = np.loadtxt(folder / "starts")
    early = sum(at < jobs[job].finished_at for index, at in starts for job in needs[int(index)])
    again, resumed = sum(job.attempts > 1 for job in jobs), sum(bool(job.note) for job in jobs)
    detail = f"{kills} kills, seed {seed}: {again} jobs ran again, {resumed} from a checkpoint"
    row(f"of {JOBS} jobs, wrong or unfinished", right.count(False), "", 0, detail)
    row("without exactly one stored result", JOBS - stored.count((1,)), "", 0)
    edges = f"{len(starts)} starts, {sum(map(len, needs))} dependencies"
    row("starts before an input was stored", early, "", 0, edges)
    row(f"kills short of {KILLS}", KILLS - kills, "", 0)
    return all(right) and stored == [(1,)] * JOBS and not early and kills == KILLS


def claims(folder: Path) -> None:
    """The waiting jobs are older than the ready ones, and of a higher priority."""
    sides = []
    for waiting in WAITING:
        db = Database(folder / f"{waiting}.db")
        leases = Leases(db, "benchmark")
        gate = store.submit(db, store.Submission("work:root"))
        leases.claim(1)
        for _ in range(waiting):
            store.submit(db, store.Submission("work:root", priority=1, after=[gate]))
        for _ in range(CLAIMS):
            store.submit(db, store.Submission("work:root"))
        sides.append((db, leases, []))
    for _ in range(CLAIMS):
        for _, leases, seconds in sides:
            started = time.perf_counter()
            (_,) = leases.claim(1)
            seconds.append(time.perf_counter() - started)
    few, many = (statistics.median(seconds) for _, _, seconds in sides)
    detail = f"{1e6 * many:.0f} us against {1e6 * few:.0f} us"
    row(
        "a claim with {1:,} waiting, to one with {0}".format(*WAITING), many / few, "x", 1.1, detail
    )
    for db, _, _ in sides:
        db.close()


async def throughput(folder: Path) -> None:
    async with JobQueue(folder / "small.db") as queue:
        started = time.perf_counter()
        for index in range(SMALL_JOBS):
            await queue.submit("work:root", index + 2.0)
        submitted = time.perf_counter()
        start_worker(folder, "--db", "small.db", "--until-empty").wait()
        ended = time.perf_counter()
        assert len(await queue.jobs("done")) == SMALL_JOBS
    for name, seconds in (
        ("submitting a small job", submitted - started),
        ("running it, one worker, start-up included", ended - submitted),
    ):
        row(name, 1000 * seconds / SMALL_JOBS, "ms", 5, f"{SMALL_JOBS / seconds:,.0f} a second")


async def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "work.py").write_text(MODULE)
        await throughput(folder)
        claims(folder)
        return await survival(folder, random.randrange(10**6))


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
