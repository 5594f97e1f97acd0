"""Real workers, and the signals that they get."""

import os
import re
import signal

from support import PATIENCE
from typer.testing import CliRunner

from dataflow.cli import app
from dataflow.worker import heartbeat, leases


async def test_a_killed_workers_job_resumes_from_its_checkpoint(queue, folder, start, until):
    job_id, log = await queue.submit("sample_jobs:count_until_told"), folder / "events.jsonl"
    log.touch()
    worker = start("worker", "--log", log)
    await until(lambda: re.search('checkpoint.saved.*"count_until_told": [1-9]', log.read_text()))
    worker.kill()
    (folder / "end").touch()
    await queue.work(until_empty=True)
    assert await queue.result(job_id) > 0


async def test_only_the_job_that_kills_is_set_aside(queue, monkeypatch):
    monkeypatch.setattr(leases, "SUSPECT_DEATHS", 0)
    monkeypatch.setattr(leases, "MAX_CRASHES", 1)
    killer, neighbour = (
        await queue.submit("sample_jobs:die"),
        await queue.submit("sample_jobs:echo", 2),
    )
    await queue.work(until_empty=True)
    job = await queue.job(killer)
    assert job.status == "failed" and re.search("set aside.*signal 9", job.error)
    assert await queue.result(neighbour) == 2


async def test_sigterm_does_not_wait_for_a_blocked_kernel(queue, start):
    ids = [await queue.submit(f"sample_jobs:{name}") for name in ("block", "count_until_told")]
    worker = start("worker", "--verbose")
    for _ in range(3):  # Its greeting, and the two starts.
        worker.stderr.readline()
    worker.terminate()
    assert worker.wait(15) == 0  # The kernel blocks for longer.
    assert [(job.id, job.attempts) for job in await queue.jobs("queued")] == [(i, 0) for i in ids]


async def test_the_heart_beats_while_a_job_holds_the_gil(queue, folder, start, until):
    job_id, worker = await queue.submit("sample_jobs:hold_the_gil"), start("worker")
    assert worker.stdout.readline() == "holding\n"
    [file] = folder.glob("jobs.db-work/workers/*")
    os.utime(file, (1, 1))
    await until(lambda: file.stat().st_mtime > 1)
    await queue.submit("sample_jobs:echo", 1)  # Nor does it keep the file locked.
    print(file=worker.stdin, flush=True)
    assert await queue.result(job_id) == 1


async def test_a_suspended_worker_loses_its_job_and_writes_no_result(
    queue, folder, start, sample, until
):
    job_id, worker = await queue.submit("sample_jobs:hold_the_gil"), start("worker")
    assert worker.stdout.readline() == "holding\n"
    worker.send_signal(signal.SIGSTOP)
    await until(lambda: heartbeat._is_suspended(worker.pid))
    [file] = folder.glob("jobs.db-work/workers/*")
    os.utime(file, (1, 1))
    sample.hold_the_gil = sample.redeployed
    await queue.work(until_empty=True)
    worker.send_signal(signal.SIGCONT)
    print(file=worker.stdin, flush=True)
    assert any("dropped" in line for line in worker.stderr)
    assert await queue.result(job_id) == -1


def test_a_foreground_run_resumes_after_ctrl_c(folder, start):
    args = "run", "sample_jobs:count_until_told", "--checkpoint", "saved"
    first = start(*args)
    assert "count_until_told, iteration" in first.stderr.readline()
    first.send_signal(signal.SIGINT)
    assert first.wait(PATIENCE) == 130 and "Saved in saved" in first.stderr.read()
    (folder / "end").touch()
    second = CliRunner().invoke(app, args)
    assert int(second.stdout) > 0 and "Resumed" in second.stderr
