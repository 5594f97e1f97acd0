"""A timeout or a cancel frees the slot, whatever the job is doing."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from support import PATIENCE

from dataflow.worker import JobError, attempt, leases, process, settings

HANGING_IMPORT = "import sample_jobs\nsample_jobs.CALLS.append(1)\nsample_jobs.GO.wait(20)\nf = abs"


async def until_status(queue, job_id, status):
    async with asyncio.timeout(PATIENCE):
        while (await queue.job(job_id)).status != status:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("target", ["block", "block_while_traced"])
async def test_a_blocked_call_is_left_behind_at_the_timeout(queue, sample, monkeypatch, target):
    monkeypatch.setattr(settings, "ABANDON_AFTER", 0)
    stuck = await queue.submit(f"sample_jobs:{target}", timeout=0.2)
    following = await queue.submit("sample_jobs:echo", 2)
    await queue.work(until_empty=True, concurrency=1)
    with pytest.raises(JobError, match="timeout"):
        await queue.result(stuck)
    assert await queue.result(following) == 2
    assert not sample.CALLS


@pytest.mark.parametrize("timeout", [None, 0])
async def test_an_import_that_hangs_is_left_behind(queue, sample, monkeypatch, timeout):
    monkeypatch.setattr(attempt, "LOADING_TIME", 0.2)
    Path("hanging.py").write_text(HANGING_IMPORT)
    stuck = await queue.submit("hanging:f", 1, timeout=timeout)
    following = await queue.submit("sample_jobs:echo", 2)
    working = asyncio.create_task(queue.work(until_empty=True, concurrency=1))
    if timeout is None:
        await until_status(queue, stuck, "running")
        await queue.cancel(stuck)
    await working
    with pytest.raises(JobError, match="cancelled" if timeout is None else "still being imported"):
        await queue.result(stuck)
    assert await queue.result(following) == 2


async def test_a_call_that_holds_the_gil_ends_with_its_process(queue, folder, start, until):
    neighbour, log = await queue.submit("sample_jobs:count_until_told"), folder / "events.jsonl"
    log.touch()
    worker = start("worker", "--until-empty", "--log", log)
    await until(lambda: log.read_text().count("checkpoint.saved") > 1)
    stuck = await queue.submit("sample_jobs:hold_the_gil", timeout=1)
    with pytest.raises(JobError, match=r"timed out after 1 s.*held the GIL"):
        await queue.result(stuck)
    (folder / "end").touch()
    assert worker.wait(PATIENCE) == 0
    assert await queue.result(neighbour) > 0
    assert "resumed" in (await queue.job(neighbour)).note


async def test_all_whose_time_is_up_end_with_a_frozen_process(queue, start):
    ids = [await queue.submit("sample_jobs:hold_the_gil", timeout=x) for x in (2, 3.5)]
    assert start("worker", "--until-empty").wait(PATIENCE) == 0
    jobs = [await queue.job(job_id) for job_id in ids]
    assert [(job.status, job.attempts) for job in jobs] == [("failed", 1)] * 2


async def test_cancelling_frees_a_frozen_worker(queue, start):
    stuck, following = [await queue.submit(f"sample_jobs:{x}") for x in ("hold_the_gil", "total")]
    worker = start("worker", "--until-empty", "--concurrency", "1")
    assert worker.stdout.readline() == "holding\n"
    await queue.cancel(stuck)
    assert worker.wait(PATIENCE) == 0
    assert await queue.result(following) == 0


async def test_sigterm_ends_a_frozen_worker_and_hands_its_job_back(queue, start):
    job_id, worker = await queue.submit("sample_jobs:hold_the_gil"), start("worker")
    assert worker.stdout.readline() == "holding\n"
    worker.terminate()
    assert worker.wait(PATIENCE) == 0
    job = await queue.job(job_id)
    assert (job.status, job.attempts) == ("queued", 0)


async def test_a_frozen_process_does_not_outlive_its_worker(queue, start):
    await queue.submit("sample_jobs:hold_the_gil")
    worker = start("worker")
    assert worker.stdout.readline() == "holding\n"
    worker.kill()
    assert worker.stdout.read() == ""  # The pipe ends when its last writer does.


async def test_a_job_that_runs_alone_is_ended_too(queue, monkeypatch):
    monkeypatch.setattr(leases, "SUSPECT_DEATHS", 0)
    monkeypatch.setattr(leases, "FREEZE_GRACE", 0)
    monkeypatch.setattr(process, "FROZEN_TICKS", 4)
    stuck = await queue.submit("sample_jobs:hold_the_gil_for_good", timeout=1)
    await queue.work(until_empty=True)
    with pytest.raises(JobError, match="held the GIL"):
        await queue.result(stuck)


async def test_an_abandoned_call_ends_once_the_worker_is_idle(queue, start):
    stuck = await queue.submit("sample_jobs:block_for_good", timeout=0.5)
    worker = start("worker")
    pid = int(worker.stdout.readline())
    await until_status(queue, stuck, "failed")
    assert any("makes way" in line for line in worker.stderr)
    assert await queue.result(await queue.submit("sample_jobs:echo", 2)) == 2
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_a_worker_dies_as_its_job_did(queue, start):
    await queue.submit("sample_jobs:die")
    assert start("worker").wait(PATIENCE) == -signal.SIGKILL
