"""A worker in this process, through the async API."""

import asyncio
import contextlib
import http.client
import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, assert_identical, named, read_log

from dataflow.errors import CheckpointError
from dataflow.storage.checkpoints.checkpointer import Checkpointer
from dataflow.targets import TargetError
from dataflow.worker import JobError, QueueError
from dataflow.worker.jobs import StorageError
from dataflow.worker.leases import Leases


async def until(queue, job_id, condition):
    async with asyncio.timeout(PATIENCE):
        while not condition(job := await queue.job(job_id)):
            await asyncio.sleep(0.005)
    return job


@contextlib.asynccontextmanager
async def working(queue, **options):
    task = asyncio.create_task(queue.work(**options))
    try:
        async with asyncio.timeout(PATIENCE):
            yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def is_looping(job):
    return job.status == "running" and job.progress and job.progress["iteration"] > 0


async def test_results_come_back_as_they_were(queue, sample):
    value = {"x": np.arange(10**5, dtype=np.float32), "rest": (1, "two", None)}
    echoed, root = (
        await queue.submit(sample.echo, value),
        await queue.submit(sample.plain_root, 9.0),
    )
    await queue.work(until_empty=True)
    assert_identical(await queue.result(echoed), value)
    assert await queue.result(root) == 3.0
    assert (await queue.job(root)).progress["frame"] == "plain_root"
    with pytest.raises(TargetError, match="top of a module"):
        await queue.submit(lambda: 1)


async def test_jobs_run_at_once(queue, sample):
    ids = [await queue.submit(sample.meet, retries=0) for _ in range(3)]
    await queue.work(until_empty=True, concurrency=3)
    assert {await queue.result(job_id) for job_id in ids} == {0, 1, 2}


async def test_two_workers_run_each_job_once(queue, sample):
    ids = [await queue.submit(sample.flaky, 0) for _ in range(30)]
    await asyncio.gather(*(queue.work(until_empty=True, concurrency=1) for _ in range(2)))
    assert len(sample.CALLS) == len(ids) == len(await queue.jobs("done"))


async def test_retries_back_off_and_run_out(queue, sample, clock):
    job_id = await queue.submit(sample.flaky, 3, retries=2)
    async with working(queue):
        for attempt, delay in [(1, 1), (2, 2)]:
            job = await until(queue, job_id, lambda j, n=attempt: j.attempts == n and j.not_before)
            assert job.not_before - job.started_at >= delay
            clock.ahead += delay
        with pytest.raises(JobError, match=r"OSError.*DROP TABLE"):
            await queue.result(job_id)
        await queue.retry(job_id)
        assert await queue.result(job_id) == 4
    with pytest.raises(QueueError, match="is done"):
        await queue.retry(job_id)


async def test_a_runaway_keeps_its_report_and_is_not_retried(queue):
    job_id = await queue.submit("sample_jobs:cycle", float("inf"))
    await queue.work(until_empty=True)
    job = await queue.job(job_id)
    assert (job.status, job.attempts, job.report["certainty"]) == ("runaway", 1, "proven")
    assert "never end" in job.error and json.dumps(job.report, allow_nan=False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", {}, "has no absent"),
        ("CALLS", {}, "not allowed"),
        ("echo", {}, "missing a required argument"),
        ("unstorable", {}, "Cannot store the result"),
        ("leave", {"retries": 0}, "SystemExit: 3"),
        ("count_until_told", {"timeout": 0.05}, "0.05|50 ms"),
    ],
)
async def test_a_bad_job_fails_once_and_alone(queue, name, options, message):
    bad = await queue.submit(f"sample_jobs:{name}", **options)
    good = await queue.submit("sample_jobs:echo", 1)
    await queue.work(until_empty=True)
    job = await queue.job(bad)
    assert (job.status, job.attempts) == ("failed", 1) and re.search(message, job.error)
    assert await queue.result(good) == 1


async def test_cancelling_stops_the_computation(queue):
    endless = await queue.submit("sample_jobs:count_until_told")
    behind = await queue.submit("sample_jobs:echo", 1)
    async with working(queue, concurrency=1):
        await until(queue, endless, is_looping)
        await queue.cancel(endless)
        assert await queue.result(behind) == 1
    assert (await queue.job(endless)).status == "cancelled"
    with pytest.raises(QueueError, match="already ended"):
        await queue.cancel(behind)


async def stop_midway(queue, job_id):
    async with working(queue):
        await until(queue, job_id, is_looping)
    job = await queue.job(job_id)
    assert (job.status, job.attempts) == ("queued", 0)
    Path("end").touch()


async def test_a_stopped_worker_hands_its_job_back_with_a_checkpoint(queue, folder):
    job_id = await queue.submit("sample_jobs:count_until_told")
    await stop_midway(queue, job_id)
    await queue.work(until_empty=True, log="events.jsonl")
    assert await queue.result(job_id) > 0
    assert named(read_log(folder / "events.jsonl"), "job.resumed")[0]["job_id"] == job_id
    assert list(folder.glob("jobs.db-work/*/*")) == []


def kept_files(job):
    return sorted(Path(re.search(r"is kept in (\S+)\.", job.note)[1]).iterdir())


async def test_a_job_whose_code_has_changed_starts_over_and_its_checkpoint_is_kept(queue, sample):
    job_id = await queue.submit(sample.count_until_told)
    await stop_midway(queue, job_id)
    sample.count_until_told = sample.redeployed
    await queue.work(until_empty=True)
    assert await queue.result(job_id) == -1
    job = await queue.job(job_id)
    assert "started over" in job.note and kept_files(job)
    await queue.prune()
    assert list(Path().glob("jobs.db-work/set-aside/*")) == []


async def test_a_damaged_checkpoint_is_kept_too(queue):
    job_id = await queue.submit("sample_jobs:count_until_told")
    await stop_midway(queue, job_id)
    for path in Path().glob("jobs.db-work/checkpoints/*/*/*"):
        path.write_bytes(b"cut short")
    await queue.work(until_empty=True)
    job = await queue.job(job_id)
    assert job.status == "done" and {x.read_bytes() for x in kept_files(job)} == {b"cut short"}


async def test_a_retry_may_allow_changes(queue, sample):
    job_id = await queue.submit(sample.count_until_told)
    await stop_midway(queue, job_id)
    await queue.cancel(job_id)
    sample.count_until_told = sample.with_a_new_variable
    await queue.retry(job_id, allow_changes=True)
    await queue.work(until_empty=True)
    job = await queue.job(job_id)
    assert (job.status, job.attempts) == ("failed", 1) and "variable total" in job.error
    sample.count_until_told = sample.negated
    await queue.retry(job_id, allow_changes=True)
    await queue.work(until_empty=True)
    assert await queue.result(job_id) < 0 and "with changes" in (await queue.job(job_id)).note
    with pytest.raises(QueueError, match="not both"):
        await queue.retry(job_id, restart=True, allow_changes=True)


async def test_a_job_that_was_handed_back_may_be_allowed_changes(queue, sample):
    job_id = await queue.submit(sample.count_until_told)
    await stop_midway(queue, job_id)
    sample.count_until_told = sample.negated
    await queue.retry(job_id, allow_changes=True)
    await queue.work(until_empty=True)
    assert await queue.result(job_id) < 0 and "with changes" in (await queue.job(job_id)).note


async def test_a_job_takes_and_gives_a_registered_type(queue, sample):
    job_id = await queue.submit(sample.echo, [sample.Interval(np.zeros(2), 1.5)])
    await queue.work(until_empty=True)
    (result,) = await queue.result(job_id)
    assert_identical((type(result), result.low, result.high), (sample.Interval, np.zeros(2), 1.5))


async def test_a_job_that_cannot_be_saved_runs_without_checkpoints(queue):
    job_id = await queue.submit("sample_jobs:unsavable")
    async with working(queue):
        job = await until(queue, job_id, lambda job: job.note)
        assert "without checkpoints" in job.note and "lock" in job.note
        Path("end").touch()
        assert (await queue.result(job_id)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("cause", "status"), [("blas", "queued"), ("disk", "queued"), ("newer", "failed")]
)
async def test_a_refused_checkpoint_costs_a_retry_only_if_waiting_cannot_help(
    queue, sample, monkeypatch, cause, status
):
    def refuse(*args, **options):
        raise CheckpointError(f"Refused for {cause}.", cause)

    monkeypatch.setattr(Checkpointer, "prepare", refuse)
    job_id = await queue.submit(sample.plain_root, 9.0, retries=0)
    async with working(queue):
        job = await until(queue, job_id, lambda job: job.error)
    assert job.status == status and f"Refused for {cause}." in job.error


@pytest.fixture
def disk_is_full(monkeypatch):
    is_full, settle = [True], Leases.settle

    def settle_if_there_is_room(*args):
        if is_full:
            raise StorageError("The disk may be full.")
        return settle(*args)

    monkeypatch.setattr(Leases, "settle", settle_if_there_is_room)
    return is_full


async def get(caplog, path):
    while not (found := re.search(r"http://127\.0\.0\.1:(\d+)", caplog.text)):
        await asyncio.sleep(0.005)

    def request():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(found[1]))) as server:
            server.request("GET", path)
            response = server.getresponse()
            return response.status, response.read().decode()

    return await asyncio.to_thread(request)


async def test_a_result_waits_for_room_and_health_says_so(queue, sample, disk_is_full, caplog):
    caplog.set_level(logging.INFO, "dataflow.worker")
    job_id = await queue.submit(sample.flaky, 0)
    async with working(queue, metrics_port=0):
        while (reply := await get(caplog, "/health"))[0] == 200:
            pass
        assert reply[0] == 503 and "full" in reply[1]
        disk_is_full.clear()
        assert await queue.result(job_id) == 1
        while 'event="done"} 1.0' not in (text := (await get(caplog, "/metrics"))[1]):
            pass
        assert 'dataflow_jobs{status="done"} 1.0' in text
        assert [(await get(caplog, path))[0] for path in ("/health", "/other")] == [200, 404]


async def test_a_batch_worker_gives_up_on_a_full_disk_and_loses_nothing(queue, disk_is_full):
    job_id = await queue.submit("sample_jobs:echo", 1)
    with pytest.raises(QueueError, match="full"):
        await queue.work(until_empty=True)
    disk_is_full.clear()
    await queue.work(until_empty=True)
    assert (await queue.result(job_id), (await queue.job(job_id)).attempts) == (1, 1)
