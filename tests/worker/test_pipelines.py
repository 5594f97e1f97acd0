"""Graphs of jobs: dependencies, priorities, keys, and what jobs hand to each other."""

import contextlib
import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from dataflow.cli import app
from dataflow.errors import FormatError
from dataflow.targets import Arguments
from dataflow.worker import JobError, QueueError, ResultOf, payloads, store
from dataflow.worker.database import Database
from dataflow.worker.jobs import FINISHED, STATUSES
from dataflow.worker.leases import Leases, Setback


async def test_a_result_reaches_any_place_in_the_arguments(queue):
    one, two = [await queue.submit("sample_jobs:echo", np.arange(n)) for n in (1, 2)]
    nested = {"a": [ResultOf(one), (ResultOf(two), ResultOf(one))]}
    last = await queue.submit("sample_jobs:echo", kwargs={"value": nested}, priority=9)
    assert (await queue.job(last)).waits_for == (one, two)
    await queue.work(until_empty=True)
    first, (second, third) = (await queue.result(last))["a"]
    assert [x.tolist() for x in (first, second, third)] == [[0], [0, 1], [0]]
    assert ((await queue.job(last)).after, (await queue.job(last)).waits_for) == ((one, two), ())


async def test_priority_orders_the_jobs_that_are_ready(queue, sample):
    low = await queue.submit("sample_jobs:note", "low", priority=-1)
    await queue.submit("sample_jobs:note", "urgent, but waiting", priority=9, after=[low])
    for label, priority in [("first", 0), ("second", 0), ("high", np.int64(3))]:
        await queue.submit("sample_jobs:note", label, priority=priority)
    await queue.work(until_empty=True, concurrency=1)
    assert sample.CALLS == ["high", "first", "second", "low", "urgent, but waiting"]


async def test_a_key_makes_submitting_safe_to_repeat(queue, caplog):
    first = await queue.submit("sample_jobs:echo", 1, key="monday")
    await queue.work(until_empty=True)
    assert await queue.submit("sample_jobs:echo", 1, key="monday") == first
    assert not caplog.messages
    assert await queue.submit("sample_jobs:echo", 2, key="monday") == first
    assert f"already belongs to job {first}, sample_jobs:echo(1)" in caplog.text
    assert len(await queue.jobs()) == 1


async def test_a_failure_reaches_all_that_wait_and_a_retry_frees_them(queue):
    root = await queue.submit("sample_jobs:fail_until_told", retries=0, name="load")
    child = await queue.submit("sample_jobs:total", ResultOf(root), 1)
    grandchild = await queue.submit("sample_jobs:total", ResultOf(child), 1)
    await queue.work(until_empty=True)
    late = await queue.submit("sample_jobs:echo", 0, after=[grandchild])
    for job_id in (child, grandchild, late):
        with pytest.raises(JobError, match=rf"waits for job {root} \(load\), which failed"):
            await queue.result(job_id)
    with pytest.raises(QueueError, match=f"waits for job {root}.*Retry that one"):
        await queue.retry(grandchild)
    Path("end").touch()
    await queue.retry(root)
    await queue.work(until_empty=True)
    assert [await queue.result(x) for x in (grandchild, late)] == [12, 0]


async def test_pruning_keeps_what_is_still_needed(queue):
    needed, unneeded = [await queue.submit("sample_jobs:echo", n) for n in (1, 2)]
    broken = await queue.submit("sample_jobs:fail_until_told", retries=0)
    last = await queue.submit("sample_jobs:total", ResultOf(needed), ResultOf(broken))
    await queue.work(until_empty=True)
    assert await queue.prune("done") == 1
    assert unneeded not in [job.id for job in await queue.jobs()]
    Path("end").touch()
    await queue.retry(broken)
    await queue.work(until_empty=True)
    assert await queue.result(last) == 11
    assert await queue.prune() == 3


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((), {"after": ["abc"]}, QueueError, "no job 'abc'"),
        (([ResultOf("abc")],), {}, QueueError, "no job 'abc'"),
        ((), {"after": [3]}, TypeError, "ids that submit returned"),
        ((), {"priority": 1.5}, ValueError, "whole number"),
        ((), {"priority": 2**70}, ValueError, "whole number"),
        ((), {"key": 7}, TypeError, "key must be text"),
        ((), {"name": ""}, ValueError, "name must"),
    ],
)
async def test_a_bad_submission_stores_nothing(queue, args, options, error, message):
    with pytest.raises(error, match=message):
        await queue.submit("m:f", *args, **options)
    assert await queue.jobs() == []


def test_a_result_cannot_stand_for_another():
    with pytest.raises(FormatError, match="ResultOf"):
        payloads.encode_result([ResultOf("abc")])


async def test_data_frames_go_in_and_come_out(queue, sample):
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["a", "b", "a"]),
            "size": pd.array([1, None, 4], "Int64"),
            "text": ["x", None, "z"],
            "day": [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        },
        index=pd.date_range("2020-03-28", periods=3, tz="Europe/Paris"),
    )
    same = await queue.submit("sample_jobs:echo", frame)
    grouped = await queue.submit("sample_jobs:means", ResultOf(same))
    await queue.work(until_empty=True)
    pd.testing.assert_frame_equal(await queue.result(same), frame)
    pd.testing.assert_frame_equal(await queue.result(grouped), sample.means(frame))


async def test_a_files_targets_share_its_registered_types(queue, sample):
    last = await queue.submit("sample_jobs.py:widened", sample.Interval(0, 0))
    for name in ("echo", "widened"):
        last = await queue.submit(f"sample_jobs.py:{name}", ResultOf(last))
    await queue.work(until_empty=True)
    assert vars(await queue.result(last)) == {"low": -2, "high": 2}


async def test_a_runs_events_name_its_job(queue):
    job_id = await queue.submit("sample_jobs:plain_root", 9.0, name="root of nine")
    await queue.work(until_empty=True, log="log")
    events = [json.loads(line) for line in Path("log").read_text().splitlines()]
    assert {"job.done", "loop.iteration"} <= {event["event"] for event in events}
    assert {(event["job_id"], event["name"]) for event in events} == {(job_id, "root of nine")}


def test_arguments_in_short():
    args = np.zeros((9, 2)), np.float64(0.5), [ResultOf("ab")] * 9, pd.DataFrame([[1, 2]]), 10**9999
    assert payloads.summary(Arguments(args, {"tol": np.array([1, 2]), "how": "fast"})) == (
        "float64[9x2], 0.5, [@ab, @ab, @ab, @ab, ...], DataFrame[1x2], a huge int, tol=[1, 2], "
        "how='fast'"
    )


def test_a_worker_of_format_1_cannot_start_a_job_early(tmp_path):
    with contextlib.closing(Database(tmp_path / "jobs.db")) as db:
        first = store.submit(db, store.Submission("m:f"))
        second = store.submit(db, store.Submission("m:f", after=[first]))
        with pytest.raises(QueueError, match="upgraded under this worker"):
            db.write("UPDATE jobs SET status = 'running' WHERE id = :id", id=second)


def steps_of_a_claim(path, waiting):
    with contextlib.closing(Database(path)) as db:
        worker = Leases(db, "w")
        gate = store.submit(db, store.Submission("m:f"))
        worker.claim(1)
        for _ in range(waiting):
            store.submit(db, store.Submission("m:f", after=[gate], priority=1))
        steps = []
        db._connection.set_progress_handler(lambda: steps.append(None), 1)
        store.submit(db, store.Submission("m:f", key="last"))
        store.submit(db, store.Submission("m:f", after=[gate]))
        [lease] = worker.claim(4)
        worker.settle(lease, {}, Setback("failed", {}))
        store.retry(db, lease.id, restart=False)
        worker.settle(worker.claim(4)[0], {}, b"result")
        return len(steps)


def test_waiting_jobs_cost_the_others_nothing(tmp_path):
    assert steps_of_a_claim(tmp_path / "many", 500) == steps_of_a_claim(tmp_path / "few", 5)


ACTIONS = ("submit", "submit", "submit", "succeed", "fail", "cancel", "retry", "retry", "prune")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 63)), min_size=20, max_size=50))
def test_the_graph_stays_consistent_whatever_is_done_to_it(tmp_path_factory, steps):
    with contextlib.closing(Database(tmp_path_factory.mktemp("graph") / "jobs.db")) as db:
        worker, needs = Leases(db, "w"), {}
        for action, choice in steps:
            jobs = store.jobs(db, STATUSES)
            ids = [job.id for job in jobs]
            if action == "submit":
                after = [x for bit, x in enumerate(ids[-6:]) if choice >> bit & 1]
                needs[store.submit(db, store.Submission("m:f", after=after))] = after
            elif action in ("succeed", "fail"):
                for lease in worker.claim(1):
                    worker.settle(lease, {}, b"1" if action == "succeed" else Setback("failed", {}))
            elif action == "prune":
                store.prune(db, [FINISHED[choice % 4]], 0)
            elif ids:
                with contextlib.suppress(QueueError):
                    job_id = ids[choice % len(ids)]
                    store.cancel(db, job_id) if action == "cancel" else store.retry(db, job_id, 0)
            check_graph(db, needs)


def check_graph(db, needs):
    jobs = {job.id: job for job in store.jobs(db, STATUSES)}
    unmet = dict(map(tuple, db.read("SELECT id, unmet FROM jobs")))
    for job in jobs.values():
        if job.status == "done":
            continue
        needed = [jobs[job_id] for job_id in needs[job.id]]
        is_doomed = any(other.is_finished and other.status != "done" for other in needed)
        assert unmet[job.id] == sum(other.status != "done" for other in needed)
        assert not (job.status == "queued" and (is_doomed or job.error))
        if job.blocked_by:
            cause = jobs[job.blocked_by]
            assert is_doomed and job.status == "failed" and cause.id in job.error
            assert cause.status in ("failed", "cancelled") and not cause.blocked_by
        else:
            assert job.status != "failed" or job.attempts
    assert not db.read("PRAGMA foreign_key_check")


def test_a_long_chain_fails_and_is_freed_as_one(tmp_path):
    with contextlib.closing(Database(tmp_path / "jobs.db")) as db:
        db.read("PRAGMA synchronous = OFF")
        ids = []
        for _ in range(3000):
            ids.append(store.submit(db, store.Submission("m:f", after=ids[-2:])))
        store.cancel(db, ids[0])
        assert store.counts(db) == {"cancelled": 1, "failed": 2999}
        store.retry(db, ids[0], restart=False)
        assert store.counts(db) == {"queued": 3000}


async def test_the_monitor_and_the_report_show_a_jobs_id_and_name(queue, folder):
    job_id = await queue.submit("sample_jobs:plain_root", 2.0, name="night <7>")
    await queue.work(until_empty=True, log="events.jsonl")

    def printed(*args):
        return CliRunner().invoke(app, [*args, "events.jsonl"]).stdout

    assert f"job {job_id} night <7>" in printed("monitor")
    assert f'"job_id": "{job_id}", "name": "night <7>"' in printed("monitor", "--json")
    printed("report")
    assert f"<td>job {job_id} night &lt;7&gt;</td>" in (folder / "report.html").read_text()
