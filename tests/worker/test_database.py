import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE

from dataflow.errors import FormatError
from dataflow.targets import Arguments
from dataflow.worker import JobQueue, QueueError, database, payloads, store
from dataflow.worker.database import Database


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


async def test_a_file_of_format_1_is_read_and_worked_on(folder):
    execute("old.db", Path(__file__).with_name("format_1.sql").read_text())
    async with JobQueue("old.db") as queue:
        done, runaway, queued = await queue.jobs()
        assert (await queue.result(done.id)).tolist() == [0, 1, 2]
        assert runaway.report["cause"] == "cycle"
        await queue.work(until_empty=True)
        assert await queue.result(queued.id) == 3.0


def test_many_may_upgrade_a_file_at_once_and_it_stays_whole(tmp_path):
    def contents(path):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            tables = ("jobs", "arguments", "results", "pragma_user_version")
            return [connection.execute(f"SELECT * FROM {name}").fetchall() for name in tables]

    def open_it(_):
        barrier.wait(PATIENCE)
        Database(path).close()

    execute(path := tmp_path / "old.db", Path(__file__).with_name("format_1.sql").read_text())
    (jobs, *values, version), barrier = contents(path), threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(open_it, range(6)))
    new_jobs, *new_values, new_version = contents(path)
    assert (version, new_version, new_values) == ([(1,)], [(2,)], values)
    assert [row[: len(jobs[0])] for row in new_jobs] == jobs


def test_an_upgrade_that_fails_leaves_the_old_format(tmp_path):
    script = Path(__file__).with_name("format_1.sql").read_text()
    execute(path := tmp_path / "old.db", f"{script}; CREATE TABLE dependencies (mine)")
    before = path.read_bytes()
    with pytest.raises(QueueError, match="dependencies"):
        Database(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("version", "has_bug"),
    {
        "3.40.1": 1,
        "3.44.5": 1,
        "3.44.6": 0,
        "3.45.9": 1,
        "3.50.7": 0,
        "3.51.2": 1,
        "3.51.3": 0,
    }.items(),
)
def test_no_checkpoint_can_race_a_commit_where_sqlite_would_lose_it(
    tmp_path, monkeypatch, version, has_bug
):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", tuple(map(int, version.split("."))))
    monkeypatch.setattr(database, "MAX_WAL_BYTES", 200_000)
    with contextlib.closing(Database(tmp_path / "jobs.db")) as db:
        for _ in range(100):
            store.submit(db, store.Submission("m:f"))
        assert (db.read("PRAGMA wal_autocheckpoint")[0][0] == 0) == has_bug
        assert ((tmp_path / "jobs.db-wal").stat().st_size < 200_000) == has_bug


def make_foreign(path):
    execute(path, "CREATE TABLE jobs (title)")


def make_newer(path):
    Database(path).close()
    execute(path, "PRAGMA user_version = 3")


def make_cut(path):
    Database(path).close()
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (make_foreign, "another program's"),
        (make_newer, "format 3.*Upgrade"),
        (make_cut, "damaged.*backup"),
        (lambda path: path.write_text("name,size\n" * 50), "not a job database"),
    ],
)
async def test_an_unusable_file_is_refused_and_left_alone(tmp_path, make, message):
    make(path := tmp_path / "given.db")
    before = path.read_bytes()
    with pytest.raises(QueueError, match=f"given.db.*{message}"):
        async with JobQueue(path) as queue:
            await queue.submit("m:f")
    assert path.read_bytes() == before


def test_many_may_create_the_file_at_once(tmp_path):
    barrier = threading.Barrier(6)

    def submit(_):
        barrier.wait(PATIENCE)
        with contextlib.closing(Database(tmp_path / "jobs.db")) as db:
            return store.submit(db, store.Submission("m:f"))

    with ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(submit, range(6)))
    with contextlib.closing(Database(tmp_path / "jobs.db")) as db:
        assert {job.id for job in store.jobs(db, ["queued"])} == ids


def test_a_full_disk_refuses_a_job_whole(tmp_path):
    with contextlib.closing(Database(tmp_path / "jobs.db")) as db:
        accepted = store.submit(db, store.Submission("m:f"))
        db.read("PRAGMA max_page_count = 20")
        with pytest.raises(QueueError, match=r"jobs\.db.*full.*free some space"):
            store.submit(
                db, store.Submission("m:f", Arguments([np.random.default_rng(0).random(10**5)], {}))
            )
        assert [job.id for job in store.jobs(db, ["queued"])] == [accepted]


async def test_values_have_a_limit(queue, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_VALUE_BYTES", 5000)
    with pytest.raises(FormatError, match="limit of 5,000"):
        await queue.submit("m:f", np.random.default_rng(0).random(1000))


async def test_pruning_spares_what_is_recent_or_unfinished_and_frees_the_rest(queue, clock):
    old = await queue.submit("m:f", np.random.default_rng(0).random(10**6))
    recent, waiting = await queue.submit("m:f"), await queue.submit("m:f")
    await queue.cancel(old)
    clock.ahead += 100
    await queue.cancel(recent)
    for job_id in (old, recent):
        Path("jobs.db-work/checkpoints", job_id).mkdir(parents=True)
    assert await queue.prune("done") == 0
    assert await queue.prune(older_than=50) == 1
    assert [job.id for job in await queue.jobs()] == [recent, waiting]
    assert [path.name for path in Path("jobs.db-work/checkpoints").iterdir()] == [recent]
    assert sum(path.stat().st_size for path in Path().glob("jobs.db*")) < 200_000
    with pytest.raises(QueueError, match="Cancel it first"):
        await queue.prune("queued")


def test_commits_flush_the_drives_cache_on_macos(folder):
    with contextlib.closing(Database("jobs.db")) as db:
        assert db.read("PRAGMA fullfsync")[0]["fullfsync"] == 1
