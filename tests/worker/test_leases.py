"""The rules of leases, with no worker and a clock that stands still."""

import os

import pytest

from dataflow.storage.checkpoints.folder import Folder
from dataflow.worker import heartbeat, leases, payloads, store
from dataflow.worker.database import Database
from dataflow.worker.leases import Leases


class World:
    def __init__(self, path):
        self.now = 1000.0
        self.db = Database(path, clock=lambda: self.now)

    def submit(self):
        return store.submit(self.db, store.Submission("m:f"))

    def worker(self, name):
        """One that has just beaten, and never will again."""
        worker = Leases(self.db, name)
        worker.heartbeats.mkdir(parents=True, exist_ok=True)
        (worker.heartbeats / name).touch()
        os.utime(worker.heartbeats / name, (self.now, self.now))
        return worker

    def all_die(self):
        self.now += heartbeat.LEASE
        Leases(self.db, "survivor").recover()


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path / "jobs.db")
    yield world
    world.db.close()


def finish(worker, lease, value):
    return worker.settle(lease, {}, payloads.encode_result(value))[0]


def test_a_job_moves_only_when_its_lease_has_run_out(world):
    job_id, first, second = world.submit(), world.worker("a"), world.worker("b")
    stale = first.claim(1)[0]
    world.now += heartbeat.LEASE - 0.1
    assert second.recover() == [] and second.claim(1) == []
    world.now += 0.2
    assert len(second.recover()) == 1
    fresh = second.claim(1)[0]
    assert first.lost([stale]) == [stale]
    assert finish(first, stale, "stale") == "dropped"
    assert finish(second, fresh, "fresh") == "done"
    assert finish(second, fresh, "twice") == "dropped"
    assert store.result(world.db, job_id) == "fresh"


def test_a_lease_does_not_come_back_with_a_retry(world):
    job_id, worker = world.submit(), world.worker("a")
    old = worker.claim(1)[0]
    store.cancel(world.db, job_id)
    store.retry(world.db, job_id, restart=False)
    new = worker.claim(1)[0]
    assert (finish(worker, old, 1), finish(worker, new, 2)) == ("dropped", "done")


def test_checkpoints_move_out_of_the_former_holders_reach(world):
    job_id = world.submit()
    first = world.worker("a")
    old = world.db.checkpoints(job_id).take_over(first.claim(1)[0].lease)
    (stuck := Folder(old)).claim()
    (old / "saved").touch()
    world.all_die()
    second = world.worker("b")
    new = world.db.checkpoints(job_id).take_over(second.claim(1)[0].lease)
    assert (new / "saved").exists() and not old.exists()
    (successor := Folder(new)).claim()
    successor.release()
    stuck.release()


def test_a_job_outlasts_many_workers_but_not_all(world):
    job_id = world.submit()
    for number in range(leases.MAX_DEATHS):
        assert world.worker(f"w{number}").claim(1)[0].deaths == number
        world.all_die()
    assert "set aside" in store.job(world.db, job_id).error


def test_a_worker_that_left_in_good_order_costs_no_attempt(world):
    job_id, worker = world.submit(), world.worker("a")
    worker.claim(1)
    heartbeat.Heartbeat(worker.heartbeats / "a", lambda: world.now).stop(holds_jobs=True)
    world.worker("b").recover()
    job = store.job(world.db, job_id)
    assert (job.status, job.attempts, job.error) == ("queued", 0, None)


def test_backoff_doubles_up_to_a_limit():
    assert [leases.backoff(n) for n in (1, 2, 3, 10**6)] == [1, 2, 4, leases.MAX_BACKOFF]
