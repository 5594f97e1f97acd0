"""Durable jobs: whether they survive `kill -9`, and how many small ones a worker runs a second."""

import asyncio
import contextlib
import random
import runpy
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import row

from dataflow.worker import JobQueue

JOBS, WORKERS, KILLS, SMALL_JOBS = 200, 2, 30, 2000

MODULE = """
import time
import numpy as np
import dataflow as df

@df.op
def pause():
    time.sleep(0.02)

@df.function
def walk(seed, steps):
    rng, x = np.random.default_rng(seed), np.zeros(8)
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
    """Kill only workers that hold jobs. Returns how many were killed before the jobs ran out."""
    workers, kills = [start_worker(folder) for _ in range(WORKERS)], 0
    try:
        while await queue.jobs("queued", "running"):
            await asyncio.sleep(rng.uniform(0.1, 1.2))
            pids = {int(job.worker.split("-")[0]) for job in await queue.jobs("running")}
            if kills < KILLS and (busy := [w for w in workers if w.pid in pids]):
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


async def survival(folder: Path, seed: int) -> bool:
    rng, module = random.Random(seed), runpy.run_path(str(folder / "work.py"))
    # The longer ones pass a checkpoint or two.
    calls = [(index, rng.choice([10, 30, 60, 130])) for index in range(JOBS)]
    walk = module["walk"]
    walk.__wrapped__.__globals__["pause"] = lambda: None
    async with JobQueue(folder / "jobs.db") as queue:
        ids = [await queue.submit("work:walk", *call) for call in calls]
        kills = await kill_at_random(folder, queue, rng)
        jobs = await queue.jobs()
        right = [
            job.status == "done" and np.array_equal(await queue.result(job_id), walk(*call))
            for job, job_id, call in zip(jobs, ids, calls, strict=True)
        ]
    with contextlib.closing(sqlite3.connect(folder / "jobs.db")) as db:
        stored = db.execute("SELECT count(data) FROM jobs LEFT JOIN results ON job = number "
                            "GROUP BY number").fetchall()  # fmt: skip
    again, resumed = sum(job.attempts > 1 for job in jobs), sum(bool(job.note) for job in jobs)
    detail = f"{kills} kills, seed {seed}: {again} jobs ran again, {resumed} from a checkpoint"
    row(f"of {JOBS} jobs, wrong or unfinished", right.count(False), "", 0, detail)
    row("without exactly one stored result", JOBS - stored.count((1,)), "", 0)
    row(f"kills short of {KILLS}", KILLS - kills, "", 0)
    return all(right) and stored == [(1,)] * JOBS and kills == KILLS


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
        return await survival(folder, random.randrange(10**6))


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
