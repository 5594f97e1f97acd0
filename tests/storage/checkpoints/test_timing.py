"""When a run is saved, on a clock that only its own calls move."""

import asyncio
import threading

import numpy as np
import pytest
from crashing import Recorder
from support import PATIENCE

import dataflow as df
from dataflow.scheduler.executor import Executor
from dataflow.scheduler.state.safepoints import Safepoint
from dataflow.scheduler.tuning import Tuning


class Timeline(Recorder):
    """The clock and the log of a run. It knows the time of each checkpoint."""

    def __init__(self, monkeypatch, folder):
        self.now, self.saved, self._folder = 1.0, [], folder
        self._settled, self._running, self._holds_a_loop = threading.Condition(), 1, False
        tick = Executor._tick

        def noticed(executor):
            with self._settled:
                is_steady = tick(executor)
                with executor._lock:
                    busy = len(executor.safepoint.busy)
                    if busy == self._running and not executor._ready:
                        self._holds_a_loop = bool(executor._propagator.held_back)
                        self._settled.notify_all()
            return is_steady

        monkeypatch.setattr(Executor, "_tick", noticed)

    def spend(self, seconds, beside=0):
        """Let time pass in steps. Before each, all that can run has run, but for `beside` calls."""
        with self._settled:
            self._running = 1 + beside
            for _ in range(round(seconds * 4)):
                assert all(self._settled.wait(PATIENCE) for _ in range(3))
                self.now += 0.25

    def wait_until_a_loop_is_held(self):
        with self._settled:
            assert self._settled.wait_for(lambda: self._holds_a_loop, PATIENCE)

    def run(self, function, **options):
        tuning = Tuning(clock=lambda: self.now, tick=1e-3)
        options.update(checkpoint=self._folder, log=self, threads=2, _tuning=tuning)
        return df.run(function, timeout=PATIENCE, **options)

    def debug(self, event, **fields):
        if event == "checkpoint.saved":
            self.saved.append(self.now)

    info = warning = debug


@pytest.fixture
def timeline(monkeypatch, tmp_path):
    return Timeline(monkeypatch, tmp_path)


@pytest.mark.parametrize("seconds", [0.5, 2])
@pytest.mark.parametrize("has_counter", [False, True])
def test_long_calls_do_not_make_checkpoints_rare(timeline, seconds, has_counter, fuse):
    step, count = df.op(lambda x: timeline.spend(seconds) or x + 1), int(12 / seconds)

    def loop():
        if has_counter:
            return df.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1])), (0, 0))
        return df.while_loop(lambda x: x < count, step, 0)

    timeline.run(loop, fuse=fuse)
    # A second to be due, one to drain, and the call that is then in flight.
    assert np.diff([1, *timeline.saved, timeline.now]).max() <= 2 + seconds


def test_loops_that_wait_for_each_other_are_not_held_up_for_ever(tmp_path):
    tuning = Tuning(checkpoint_interval=0, patience=1e-3, tick=1e-3)
    barrier = threading.Barrier(2, timeout=PATIENCE)
    meet = df.op(lambda k: k + 1 + 0 * barrier.wait())

    def both():
        return [df.while_loop(lambda k: k < 200, meet, 0) for _ in range(2)]

    assert df.run(both, checkpoint=tmp_path, _tuning=tuning) == [200, 200]


def test_a_call_that_waits_for_the_next_iteration_is_not_held_up_for_ever(timeline):
    has_met = threading.Event()
    count = df.op(lambda k: timeline.spend(1.5 if k == 0 else 0) or k + 1)

    @df.op(pure=True)
    def meet(k):
        if k == 2:
            has_met.set()
        while not has_met.is_set():
            timeline.spend(0.25)
        return k

    def loop():
        return df.while_loop(lambda s: s[0] < 3, lambda s: (k := count(s[0]), meet(k)), (0, 0))

    assert timeline.run(loop, fuse=False) == (3, 3)


def test_a_loop_that_a_long_call_keeps_waiting_soon_goes_on(timeline):
    may_end, has_gone_on = threading.Event(), threading.Event()

    @df.op
    async def poll(k):
        await asyncio.to_thread(may_end.wait if k == 0 else has_gone_on.set)
        return k + 1

    @df.op
    def long_call():
        timeline.spend(1.5)
        may_end.set()
        timeline.wait_until_a_loop_is_held()
        timeline.spend(2 * Tuning.patience)
        return has_gone_on.wait(PATIENCE)

    def both():
        return df.while_loop(lambda k: k < 2, poll, 0), long_call()

    assert timeline.run(both, fuse=False) == (2, True)


def test_time_that_overlapping_iterations_lose_makes_the_next_checkpoint_later(timeline):
    may_end = threading.Event()
    step = df.op(lambda x: timeline.spend(0.5) or x + 1)

    @df.op(pure=True)
    def overlap(k):
        if k == 0:
            assert may_end.wait(PATIENCE)
        elif k == 1:
            timeline.spend(1.5, beside=1)
            may_end.set()
            timeline.spend(0.25)
        return 0

    def loops():
        _, x = df.while_loop(
            lambda s: s[0] < 3,
            lambda s: (s[0] + 1, s[1] + overlap(s[0])),
            (0, 0),
            parallel_iterations=2,
        )
        return df.while_loop(lambda x: x < 14, step, x)

    timeline.run(loops, fuse=False)
    first, second, *_ = timeline.saved
    assert first == 2.75 and second - first >= 0.25 / Tuning.checkpoint_share


def test_saving_takes_at_most_its_share_of_the_time():
    now = [0.0]
    still, starts = Safepoint(Tuning(clock=lambda: now[0])), []
    for cost in (0.01, 0.5, 0.01):
        while not still.tick():
            now[0] += 0.01
        starts.append(now[0])
        still.hold(lambda cost=cost: now.__setitem__(0, now[0] + cost))
    assert np.diff([0, *starts]) == pytest.approx([1, 1.01, 10.5], abs=0.02)
