"""State in objects, generators and globals: suspicions count it, and reading it is harmless."""

import collections
import dataclasses
import functools
import io
import itertools
import random
import threading
import types

import numpy as np
import pytest
from support import PATIENCE

import dataflow as df
from dataflow.scheduler.telemetry.iterators import is_endless
from dataflow.scheduler.telemetry.object_state import StateHasher

EAGER = df.Watch(stop_on="suspected", grace=0)


def hashed(*held, surroundings=()):
    return StateHasher(1e6).digest(held, surroundings)


@dataclasses.dataclass(slots=True)
class Slotted:
    left: int = 300

    def step(self):
        self.left -= 1
        return self.left > 0


class Tank:
    def __init__(self):
        self.parts = {"levels": [np.full(3, 300)], "lock": threading.Lock(), "tank": self}

    def step(self):
        self.parts["levels"][0][1] -= 1
        return self.parts["levels"][0].all()


def by_closure():
    left = 300

    def step():
        nonlocal left
        left -= 1
        return left > 0

    return step


def countdown():
    for _ in range(300):
        yield True
    yield False


def drawing(draw):
    return lambda: draw() > 1e-3


STEPS = {
    "slots": lambda: Slotted().step,
    "nested": lambda: Tank().step,
    "closure": by_closure,
    "generator": lambda: functools.partial(next, countdown()),
    "iterator": lambda: functools.partial(next, iter([True] * 300), False),
    "deque": lambda: collections.deque([False] + [True] * 300).pop,
    "Random": lambda: drawing(random.Random(1).random),
    "Generator": lambda: drawing(np.random.default_rng(1).random),
    "RandomState": lambda: drawing(np.random.RandomState(1).rand),
}


@pytest.mark.parametrize("kind", STEPS)
def test_the_hash_changes_with_the_state_and_only_then(kind):
    step, hashes = STEPS[kind](), []
    for _ in range(20):
        step()
        hashes.append(hashed(step))
        assert hashed(step) == hashes[-1]
    assert None not in hashes and len(set(hashes)) == 20


@pytest.mark.parametrize("kind", STEPS)
def test_a_loop_on_such_state_is_no_fixed_point(kind, fuse):
    @df.function
    def solve(holder):
        trips = 0
        while holder.step():
            trips += 1
        return trips

    def holder():
        return types.SimpleNamespace(step=STEPS[kind]())

    assert df.run(solve, holder(), watch=EAGER, fuse=fuse) == solve(holder())


@pytest.mark.parametrize("module", [random, np.random])
def test_nor_is_one_that_draws_from_a_global_generator(module):
    lucky = df.op(lambda: module.random() < 1e-3)

    @df.function
    def solve():
        trips = 0
        while not lucky():
            trips += 1
        return trips

    module.seed(7)
    expected = solve()
    module.seed(7)
    assert df.run(solve, watch=EAGER) == expected > 50


@pytest.mark.parametrize(
    "value", [io.StringIO("text"), itertools.cycle([1]), random.SystemRandom()], ids=type
)
def test_state_that_cannot_be_read_gives_no_hash(value):
    assert hashed(types.SimpleNamespace(value=value)) is None
    assert hashed(surroundings=[lambda: value]) is not None


def test_the_cost_is_bounded():
    chain = functools.reduce(lambda rest, _: [rest], range(5000), [])
    for value in (np.ones(10**6), [0] * 10**6, chain, "x" * 10**7):
        assert hashed(value) is None


def test_none_of_the_users_code_runs():
    class Touchy(dict):
        def refuse(self, *args):
            raise AssertionError

        __getattribute__ = __iter__ = __len__ = __repr__ = __eq__ = __hash__ = keys = refuse

    class Dice(random.Random):
        getstate = Touchy.refuse

    assert hashed(Touchy(a=1), Dice(1)) != hashed(Touchy(a=2), Dice(1)) is not None


@pytest.mark.parametrize("faces", [2, 6])
def test_no_repeat_is_claimed_while_a_compared_value_moves(faces):
    rolls = random.Random(3).choices(range(1, faces + 1), k=2500)
    roll = df.op(functools.partial(next, itertools.chain(rolls, [0])))
    assert df.run(lambda: df.while_loop(lambda x: roll() != 0, lambda x: x, 1), watch=EAGER) == 1


def test_nor_because_a_random_walk_returns():
    moves = random.Random(4).choices([1, 2, 3], k=2500)
    move = df.op(functools.partial(next, itertools.chain(moves, [np.nan])))
    function = lambda: df.while_loop(lambda x: x == x, lambda x: (x + move()) % 5, 0.0)  # noqa: E731
    assert np.isnan(df.run(function, watch=EAGER))


class Flipper:
    def __init__(self):
        self.x = 1.0

    def settle(self):
        while abs(self.x) > 1e-9:
            self.x = -self.x


def test_a_cycle_in_an_attribute_is_suspected_and_shown(fuse):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(df.function(lambda it: it.settle()), Flipper(), watch=EAGER, fuse=fuse)
    report = caught.value.report
    assert (report.certainty, report.cause, report.evidence["period"]) == ("suspected", "cycle", 2)
    assert report.patterns["it.x"] == "oscillating"


def newton(x):
    while abs(x**3 - 2 * x + 2) > 1e-12:
        x -= (x**3 - 2 * x + 2) / (3 * x * x - 2)
        yield x


def test_a_for_loop_over_a_generator_that_cycles(fuse):
    @df.function
    def solve(start):
        roots = 0
        for _ in newton(start):
            roots += 1
        return roots

    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(solve, 0.0, watch=EAGER, fuse=fuse, timeout=PATIENCE)
    report = caught.value.report
    assert (report.frame, report.certainty, report.cause) == ("solve", "suspected", "cycle")
    assert df.run(solve, -3.0, watch=EAGER, fuse=fuse) == solve(-3.0)


def test_a_for_loop_over_equal_items_is_no_repeat():
    @df.function
    def solve():
        for _ in countdown():
            pass
        for _ in itertools.repeat(1, 300):
            pass

    assert df.run(solve, watch=EAGER) is None


def naturals(start):
    if start < 0:
        raise ValueError
    while True:
        yield (start := start + 1)


def gives_up(n):
    while True:
        yield (n := n - 1)
        if n < 0:
            raise ValueError


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: naturals(1), True),
        (lambda: enumerate(map(abs, naturals(1))), True),
        (lambda: (k * k for k in itertools.count()), True),
        (lambda: zip(itertools.repeat(1), itertools.cycle("ab"), strict=False), True),
        (lambda: zip(naturals(1), range(5), strict=False), False),
        (lambda: itertools.islice(naturals(1), 5), False),
        (lambda: itertools.repeat(1, 5), False),
        (lambda: (k for k in range(5)), False),
        (lambda: gives_up(5), False),
        (countdown, False),
    ],
)
def test_which_iterators_are_known_to_be_endless(make, expected):
    items, untouched = make(), make()
    assert next(items) == next(untouched)
    assert is_endless(items) == expected
    assert next(items) == next(untouched)


def test_a_helper_that_counts_in_its_default_is_no_fixed_point(fuse):
    def is_due(calls=[0]):  # noqa: B006
        calls[0] += 1
        return calls[0] % 300 == 0

    @df.function
    def poll():
        while not is_due():
            threading.get_ident()

    df.run(poll, watch=EAGER, fuse=fuse)
    assert is_due.__defaults__ == ([300],)
