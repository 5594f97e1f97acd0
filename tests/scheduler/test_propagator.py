"""The token machine alone, with no threads: the test decides which ready kernel runs next."""

import random

import pytest
from support import count_to

import dataflow as df
from dataflow.scheduler.plan import prepare
from dataflow.scheduler.tokens.propagator import Propagator


class Machine:
    """The propagator's driver and its hooks."""

    def __init__(self, function, *args):
        plan = prepare(df.trace(function, *args), [*args], fuse=False, optimize=False)
        self.waiting, self.ran, self.open = [], [], []
        self.most_live = 0
        self.propagator = Propagator(plan, self, self)
        self.propagator.start(args)

    def run(self, pick=lambda waiting: 0):
        """Fire until `pick` gives None or nothing is ready. Returns the graph's results."""
        while self.waiting and (index := pick(self.waiting)) is not None:
            firing = self.waiting.pop(index)
            self.ran.append(firing.step.node.op.kind)
            self.propagator.complete(firing, firing.step.function(*firing.inputs))
            self.most_live = max([self.most_live, *(len(frame.live) for frame in self.open)])
        return self.propagator.results

    def ready(self, firing):
        self.waiting.append(firing)

    def drained(self, frame, state):
        self.paused = frame, state

    def created(self, frame):
        self.open.append(frame)

    def finished(self, frame):
        self.open = [other for other in self.open if other is not frame]

    def started(self, frame): ...

    def probed(self, frame, iteration, report, going, is_ahead): ...


def avoiding(kind):
    return lambda waiting: next(
        (index for index, firing in enumerate(waiting) if firing.step.node.op.kind != kind), None
    )


def nested(n):
    def step(state):
        i, total = state
        inner = df.cond(i % 2 == 0, lambda: count_to(i, "inner"), lambda: -i)
        return i + 1, total + inner

    return df.while_loop(lambda state: state[0] < n, step, (0, 0))[1]


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_firing_gives_the_direct_calls_result(seed):
    machine, order = Machine(nested, 7), random.Random(seed)
    assert machine.run(lambda waiting: order.randrange(len(waiting))) == [nested(7)]
    assert machine.propagator.is_done and not machine.open


def test_the_untaken_side_runs_no_kernel():
    machine = Machine(lambda x: df.cond(x > 0, lambda: x + 1, lambda: count_to(x) * 2), 1)
    assert machine.run() == [2] and machine.propagator.is_done
    assert "operator.add" in machine.ran and "operator.mul" not in machine.ran
    assert "operator.lt" not in machine.ran


def test_a_loop_of_no_iterations_passes_its_start_on():
    machine = Machine(lambda n: count_to(n, start=5), 0)
    assert machine.run() == [5] and "operator.add" not in machine.ran


@pytest.mark.parametrize("window", [1, 3])
def test_a_counter_runs_ahead_of_slow_work_only_as_far_as_the_window(window):
    def loop(x):
        def step(state):
            return state[0] + 1, state[1] * 2

        return df.while_loop(lambda s: s[0] < 20, step, (0, x), parallel_iterations=window)[1]

    machine = Machine(loop, 1)
    machine.run(avoiding("operator.mul"))
    assert machine.most_live == window and not machine.propagator.is_done
    assert machine.run() == [2**20] and machine.most_live == window


def test_an_invariant_that_comes_late_reaches_the_iterations_that_are_waiting():
    def loop(x):
        late = -x
        return df.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] - late), (0, 0))[1]

    machine = Machine(loop, 3)
    machine.run(avoiding("operator.neg"))
    assert machine.most_live > 1 and "operator.sub" not in machine.ran
    assert machine.run() == [15]


def test_a_frame_drains_at_its_limit_and_goes_on_from_there():
    machine = Machine(count_to, 10)
    (frame,) = machine.open
    frame.limit = 4
    machine.run()
    assert machine.paused == (frame, [4, 10]) and not frame.live
    frame.limit = 100
    machine.propagator.resume(frame, 4, [8, 10])
    assert machine.run() == [10] and machine.ran.count("operator.add") == 4 + 2
