import asyncio
import collections
import dataclasses
import enum
import errno
import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl
from crashing import Crash, Crashes, all_settings
from support import assert_identical, first_event, load_module, named
from textbook import CASES

import dataflow as df
from dataflow.frontend.conversion import rules
from dataflow.primitives import enter, exit, loop_cond, merge, next_iteration, switch
from dataflow.storage.checkpoints import checkpointer
from dataflow.values import user_types


@pytest.fixture
def crashes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Crashes()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_textbook_algorithm_survives_many_crashes_under_any_settings(case, crashes, tmp_path):
    crashes.growth = 20
    arguments = functools.partial(case.arguments, large=False)
    result = crashes.through(case.function, arguments, tmp_path, all_settings())
    assert_identical(result, case.function(*arguments()))
    assert crashes.saved and not os.listdir(tmp_path)


@df.op
async def fetch(key):
    await asyncio.sleep(0)
    return 2 * key


def traced(x, rng):
    def walk(state):
        inner = df.while_loop(lambda y: y.sum() < 9, lambda y: y + rng.random(3), state[0] * 0)
        return df.cond(state[1] % 2, lambda: inner, lambda: state[0] - inner), state[1] + 1

    view = x[1:]

    def bump(k):
        x[2] += view[0]
        view[0] += 1
        return k + 1

    df.while_loop(lambda k: k < 20, bump, 0)
    sums = df.scan(lambda total, k: (total + fetch(k), total), 0, range(12))
    rows = df.map(lambda k: df.while_loop(lambda i: i < k, lambda i: i + 2, 0), range(12))
    return df.while_loop(lambda s: s[1] < 6, walk, (np.ones(3), 0)), x, sums, rows


def wired(limit):
    i = merge(enter(0, "count"))
    if_false, if_true = switch(i, loop_cond(i < enter(limit, "count", invariant=True)))
    next_iteration(if_true + 1, i)
    return exit(if_false)


def test_parallel_nested_and_async_frames_resume(crashes, tmp_path, fuse):
    def arguments():
        return np.arange(3.0), np.random.default_rng(0)

    assert_identical(crashes.through(traced, arguments, tmp_path, fuse=fuse), traced(*arguments()))
    assert max(len(event["iterations"]) for event in crashes.saved) > 1
    assert crashes.through(wired, lambda: [30], tmp_path, fuse=fuse) == 30


def test_a_while_loop_whose_condition_branches_resumes(crashes, tmp_path):
    @df.function
    def halve(x):
        def goes_on(state):
            return state[0] < 40 and np.greater(state[1], 1e-9).any()

        return df.while_loop(goes_on, lambda s: (s[0] + 1, s[1] / 2), (0, x), max_iterations=99)

    result = crashes.through(halve, lambda: [np.ones(2)], tmp_path, all_settings())
    assert_identical(result, halve(np.ones(2)))
    assert crashes.saved


RNG = np.random.default_rng(5)
HIDDEN = np.random.default_rng(6)
STEPS = 0
Pair = collections.namedtuple("Pair", "low high")


@df.op
def noise():
    return HIDDEN.normal()


class Chain:
    def __init__(self):
        self.x, self.seen = np.zeros(2), []

    @df.function
    def run(self, order):
        global STEPS
        best = Pair(0, 0)
        for name, weight in order.items():
            for _ in range(8):
                self.x += weight * RNG.normal(size=2) + np.random.rand() + noise()
                self.seen.append(sorted(self.x, key=lambda v: -v * weight))
                STEPS += 1
                best = Pair(best.high, name)
        return self.x.copy(), self.seen, STEPS, best, RNG.random()


def test_what_the_run_changes_around_it_is_put_back(crashes, tmp_path, fuse):
    def fresh_process():
        globals().update(RNG=np.random.default_rng(5), HIDDEN=np.random.default_rng(6), STEPS=0)
        np.random.seed(7)
        checkpointer._left_changed.clear()
        return Chain(), {"a": 1.0, "b": -2.0}

    result = crashes.through(Chain.run, fresh_process, tmp_path, fuse=fuse)
    assert_identical(result, Chain.run(*fresh_process()))
    assert len(crashes.saved) > 2


@df.function
def wander(x, rng, steps):
    for _ in range(steps):
        x = x @ x / np.linalg.norm(x) + rng.normal(size=x.shape)
    return x


def test_a_generator_that_this_process_advanced_may_be_given_again(crashes, tmp_path):
    rng, expected = np.random.default_rng(0), np.random.default_rng(0)
    result = crashes.through(wander, lambda: (np.eye(2), rng, 60), tmp_path)
    assert_identical(result, wander(np.eye(2), expected, 60))
    assert crashes.saved and rng.random() == expected.random()


def start(seed=0, size=2, steps=400):
    return np.eye(size), np.random.default_rng(seed), steps


@pytest.fixture
def folder(crashes, tmp_path):
    """It holds two checkpoints of `wander`."""
    crashes.growth = 2
    for _ in range(3):
        with pytest.raises(Crash):
            crashes.once(wander, *start(), checkpoint=tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        ((wander, *start(seed=1)), {}, "other inputs: the argument rng of wander differs"),
        ((wander, *start(size=3)), {}, "the argument x of wander differs"),
        ((wander, *start(steps=9)), {}, "the argument steps of wander differs"),
        ((wired, 5), {}, "another graph: wander, and not of wired"),
    ],
)
def test_the_checkpoint_of_another_call_is_refused_and_kept(folder, call, options, words):
    before = sorted(os.listdir(folder))
    with pytest.raises(df.CheckpointError, match=words) as caught:
        df.run(*call, checkpoint=folder, **options)
    assert caught.value.cause == "mismatch" and sorted(os.listdir(folder)) == before


def test_another_constant_is_refused(crashes, tmp_path):
    def count(step):
        return lambda: df.while_loop(lambda i: i < 999, lambda i: i + step, 0)

    with pytest.raises(Crash):
        crashes.once(count(1), checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match=r"a value used at .*test_resuming.py:\d+"):
        df.run(count(2), checkpoint=tmp_path)


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(folder, damaged, crashes):
    files = sorted(folder.iterdir(), reverse=True)
    assert len(files) == 2
    for path in files[:damaged]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    log = crashes.events = []
    result = crashes.through(wander, start, folder)
    assert_identical(result, wander(*start()))
    first_run = [event for event in log if event["run_id"] == log[0]["run_id"]]
    assert len(named(first_run, "checkpoint.warning")) == damaged
    resumed = [event["path"] for event in named(first_run, "checkpoint.resumed")]
    assert resumed == [str(path) for path in files[damaged:]]


def test_a_later_release_is_named(folder):
    with zipfile.ZipFile(folder / "checkpoint-000009.zip", "w") as archive:
        archive.writestr(
            "content.json", json.dumps({"format": "dataflow checkpoint", "version": 9})
        )
    with pytest.raises(df.CheckpointError, match="Upgrade"):
        df.run(wander, *start(), checkpoint=folder)


def test_a_full_disk_spares_the_earlier_checkpoints(folder, crashes, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, crashes.saved = sorted(os.listdir(folder)), []
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(df.CheckpointError, match=r"Cannot write a checkpoint in .*No space left"):
        crashes.once(wander, *start(), checkpoint=folder)
    assert sorted(os.listdir(folder)) == before


@df.function
def holds_a_lock(n):
    guard = threading.Lock()
    for _ in range(n):
        n += guard.locked()


def test_a_value_that_cannot_be_saved_is_named(crashes, tmp_path, fuse):
    with pytest.raises(df.CheckpointError, match=r"guard.* \(.*py:\d+\).* holds a lock"):
        crashes.through(holds_a_lock, lambda: [99], tmp_path, fuse=fuse)


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


@dataclasses.dataclass(frozen=True)
class Tally:
    side: Side
    counts: dict


@dataclasses.dataclass(slots=True)
class Slotted:
    total: int
    matrix: object


GENERATORS = []


@df.op
def draw():
    return GENERATORS[0].random() + np.random.rand() + random.random()


@df.function
def keeps_books(groups, items, rng, slotted, buffer):
    tally, drawn = Tally(Side.LEFT, collections.Counter()), 0.0
    for k in range(40):
        tally = Tally(Side(1 + k % 2), tally.counts)
        tally.counts[tally.side.name] += 1
        groups[k % 3].append(next(items))
        drawn += rng.spawn(1)[0].random() + draw()
        slotted.total += k
        slotted.matrix[0, 0] += 1
        buffer[0] += 1
    return tally, groups, drawn, slotted.total, slotted.matrix[0, 0], buffer


def test_records_iterators_and_spawned_generators_resume(crashes, tmp_path, fuse):
    def fresh_process():
        GENERATORS[:] = [np.random.default_rng(1)]
        np.random.seed(2)
        random.seed(3)
        slotted = Slotted(0, scipy.sparse.csr_array(np.eye(2)))
        groups, rng = collections.defaultdict(list), np.random.default_rng(0)
        return groups, iter(range(99)), rng, slotted, bytearray(1)

    result = crashes.through(keeps_books, fresh_process, tmp_path, fuse=fuse)
    assert result == keeps_books(*fresh_process()) and len(crashes.saved) > 2


@df.function
def adds_up(items, unused=None):
    total = 0
    for item in items:
        total += item
    return total


def test_a_python_generator_that_the_run_was_given_is_named(crashes, tmp_path):
    with pytest.raises(df.CheckpointError, match=r"items.* holds a generator"):
        crashes.through(adds_up, lambda: [(k for k in range(99))], tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda k: collections.Counter(a=k),
        lambda k: frozenset([k]),
        lambda k: scipy.sparse.lil_array(k * np.eye(2)),
        lambda k: np.array([k], object),
        lambda k: [Side(k)],
        lambda k: Slotted(k, None),
        lambda k: iter([k]),
        lambda k: Path(f"{k}.csv"),
    ],
)
def test_arguments_of_rarer_types_are_told_apart(crashes, tmp_path, make):
    with pytest.raises(Crash):
        crashes.once(adds_up, range(99), make(1), checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match="the argument unused of adds_up differs"):
        df.run(adds_up, range(99), make(2), checkpoint=tmp_path)
    assert crashes.through(adds_up, lambda: (range(99), make(1)), tmp_path) == sum(range(99))


def halve(x):
    return df.while_loop(lambda s: s[0] < 40, lambda s: (s[0] + 1, s[1] / 2 + 1), (0, x))


@pytest.mark.parametrize("name", ["format-1.zip", "format-2.zip", "format-3.zip"])
@pytest.mark.parametrize("optimize", [True, False])
def test_a_checkpoint_of_each_format_goes_on_resuming(name, fuse, optimize, crashes, tmp_path):
    """Users hold such files. If this fails, mend the code, and do not write the file again."""
    shutil.copy(Path(__file__).with_name(name), tmp_path / "checkpoint-000001.zip")
    options = {"fuse": fuse, "optimize": optimize}
    assert_identical(
        crashes.through(halve, lambda: [np.arange(3.0)], tmp_path, **options), halve(np.arange(3.0))
    )
    first, *later = named(crashes.events, "checkpoint.resumed")
    assert 0 < first["iterations"]["halve"] < 40 and later


@pytest.mark.parametrize("name", ["objects-2.zip", "objects-3.zip"])
@pytest.mark.parametrize("steps", [40, 50], ids=["same", "edited"])
def test_the_objects_in_each_format_go_on_resuming(name, steps, crashes, tmp_path):
    stored = load_module(Path(__file__).with_name("stored.py"))
    shutil.copy(Path(__file__).with_name(name), tmp_path / "checkpoint-000001.zip")
    arguments = functools.partial(stored.arguments, steps)
    result = crashes.through(stored.walk, arguments, tmp_path, allow_changes=steps != 40)
    assert_identical(result, stored.walk(*arguments()))
    first, *later = named(crashes.events, "checkpoint.resumed")
    assert 0 < first["iterations"]["walk"] < 40 and later


def hoisted(a, x):
    def step(state):
        return state[0] + 1, np.tanh(state[1] + gram(a + shift) @ state[1])

    shift = noise()
    return df.while_loop(lambda state: state[0] < 60, step, (0, x))[1]


GRAMS = []
gram = df.op(pure=True)(lambda a: GRAMS.append(1) or a.T @ a)


def test_what_was_hoisted_is_computed_again_but_only_once(crashes, tmp_path):
    def arguments():
        globals()["HIDDEN"] = np.random.default_rng(6)
        return np.eye(2), np.ones(2)

    expected = hoisted(*arguments())
    GRAMS.clear()
    assert_identical(crashes.through(hoisted, arguments, tmp_path), expected)
    assert 1 < len(GRAMS) <= 1 + len(crashes.saved) < 20
    crashes.saved.clear()
    assert_identical(crashes.through(hoisted, arguments, tmp_path, all_settings()), expected)


class Factor:
    """Its lock cannot be saved, and need not be."""

    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def grow(self):
        self.value = self.value * 1.01


df.register_type(Factor, save=lambda x: {"value": x.value}, restore=lambda data: Factor(**data))


@df.function
def grows(given):
    own = Factor(np.ones(2))
    for _ in range(60):
        given.grow()
        own.grow()
    return own.value, given.value


def test_a_registered_type_is_saved_and_put_back(crashes, tmp_path, fuse):
    result = crashes.through(grows, lambda: [Factor(2.0)], tmp_path, fuse=fuse)
    assert_identical(result, grows(Factor(2.0)))
    assert crashes.saved


class Model:
    def __init__(self, weights, rate=0.9):
        self.weights, self.rate, self.trail, self.locks = weights, rate, [], {}


df.register_type(Model, save=lambda model: model.weights, restore=Model)


@df.function
def rebinds(model):
    for i in range(100):
        model.weights = model.weights * model.rate + i
    return model.weights


@df.function
def writes_through_aliases(model):
    weights, trail = model.weights, model.trail
    for i in range(100):
        if i >= 70:
            weights += 1
            trail.append(i)
    return model.weights, model.trail


@df.function
def fills_a_cache(model):
    for i in range(100):
        add_lock(model)
        model.weights += i
    return model.weights


@df.op
def add_lock(model):
    model.locks["new"] = threading.Lock()


@pytest.mark.parametrize("function", [rebinds, writes_through_aliases, fills_a_cache])
def test_a_registered_argument_keeps_its_settings_and_aliases(function, crashes, tmp_path, fuse):
    def arguments():
        return [Model(np.zeros(1), rate=0.5)]

    assert_identical(
        crashes.through(function, arguments, tmp_path, fuse=fuse), function(*arguments())
    )
    assert crashes.saved


def test_a_restore_that_fails_does_not_cost_the_checkpoint(crashes, tmp_path, monkeypatch):
    with pytest.raises(Crash):
        crashes.once(rebinds, Model(np.zeros(1)), checkpoint=tmp_path)
    monkeypatch.setitem(user_types._restorers, (__name__, "Model"), lambda data: {}["typo"])
    with pytest.raises(df.CheckpointError, match="restore function of Model raised KeyError"):
        df.run(rebinds, Model(np.zeros(1)), checkpoint=tmp_path)
    assert os.listdir(tmp_path)


def test_what_changed_only_after_the_checkpoint_is_undone(tmp_path):
    @df.function
    def notes_the_end(notes):
        total = 0
        for i in range(100):
            total += i
        notes.append(total)
        raise LookupError

    notes, log = [], Crashes(30)
    with pytest.raises(Crash):
        log.once(notes_the_end, notes, checkpoint=tmp_path)
    for _ in range(2):
        with pytest.raises(LookupError):
            df.run(notes_the_end, notes, checkpoint=tmp_path)
    assert notes == [sum(range(100))]


def test_a_type_that_is_no_longer_registered_is_named(crashes, tmp_path, monkeypatch):
    with pytest.raises(Crash):
        crashes.once(grows, Factor(2.0), checkpoint=tmp_path)
    with pytest.raises(df.CheckpointError, match="the argument given of grows differs"):
        df.run(grows, Factor(3.0), checkpoint=tmp_path)
    monkeypatch.setattr(user_types, "_restorers", {})
    with pytest.raises(df.CheckpointError, match="Factor, which is not registered"):
        df.run(grows, Factor(2.0), checkpoint=tmp_path)
    assert os.listdir(tmp_path)


@pytest.mark.parametrize("kind", [list, np.ndarray, Factor(1)])
def test_only_a_class_of_ones_own_can_be_registered(kind):
    with pytest.raises(TypeError, match=r"[Rr]egister"):
        df.register_type(kind, save=vars, restore=dict)


def sweep(start, options):
    total = {name: halve(*start, **options) for name in "ab"}
    return halve(total["a"][1] + total["b"][1])


def test_a_checkpoint_resumes_under_the_rules_that_it_was_written_with(
    crashes, tmp_path, monkeypatch
):
    function, arguments = df.function(sweep), ([np.arange(3.0)], {})
    with monkeypatch.context() as earlier, pytest.raises(Crash):
        earlier.setattr(checkpointer, "ALL", rules.Rules.only([]))
        crashes.once(function, *arguments, checkpoint=tmp_path / "saved")
    log = crashes.events = []
    result = crashes.through(function, lambda: arguments, tmp_path / "saved")
    assert_identical(result, sweep(*arguments))
    assert named(log, "checkpoint.resumed")
    assert {event["frame"] for event in named(log, "frame.entered")} == {"halve"}


class Halver:
    def __init__(self):
        self.lock, self.steps = threading.Lock(), 0

    def fit(self, x):
        while x > 1e-30:
            x, self.steps = x / 2, self.steps + 1
        return self.steps


def test_a_method_whose_object_cannot_be_saved_goes_on_with_a_warning(crashes, tmp_path):
    fit, log = df.function(lambda x: Halver().fit(x)), crashes.events
    assert crashes.through(fit, lambda: [1.0], tmp_path / "saved") == fit(1.0)
    warning = named(log, "checkpoint.warning")[0]
    assert "Halver" in warning["message"] and "goes on" in warning["message"]


def blas_threads():
    libraries = threadpoolctl.threadpool_info()
    return int(min(i["num_threads"] for i in libraries if i["user_api"] == "blas"))


def test_the_blas_thread_count_is_that_of_the_first_run(crashes, tmp_path):
    look = df.op(blas_threads)

    def counts():
        return df.scan(lambda carry, _: (carry, look()), 0, range(30))[1]

    before = blas_threads()
    with threadpoolctl.threadpool_limits(1), pytest.raises(Crash):
        crashes.once(counts, checkpoint=tmp_path)
    assert set(crashes.through(counts, tuple, tmp_path)) == {1}
    assert blas_threads() == before


async def test_a_run_is_saved_on_request_even_while_it_awaits(tmp_path):
    waiting, opened = asyncio.Event(), asyncio.Event()

    @df.op
    async def gate(k):
        if k == 3:
            waiting.set()
            await opened.wait()
        return k + 1

    def count():
        return df.while_loop(lambda k: k < 5, gate, 0)

    async with df.Session() as session:
        run = session.start(count, checkpoint=tmp_path)
        await waiting.wait()
        assert await run.save()
        run.cancel()
        assert not await run.save()
        opened.set()
        run = session.start(count, checkpoint=tmp_path)
        assert (await first_event(run, "checkpoint.resumed"))["iterations"]["count"] >= 3
        assert await run == 5


PROGRAM = """
import sys, numpy as np, dataflow as df
from dataflow.scheduler.tuning import Tuning

options = {"checkpoint": sys.argv[1], "_tuning": Tuning(checkpoint_interval=0.02)}
names = {"a", "b", "c"}

def relax(x, rng):
    for _ in range(300):
        for i in range(len(x)):
            x[i] = np.tanh(x[i - 1] + rng.normal())
    return x

@df.function
def both(xs, first, second):
    return relax(xs[0].copy(), first), relax(xs[1].copy(), second), len(names)

class Announce:
    def bind(self): ...
    def debug(self, event, **fields):
        if event.startswith("checkpoint."):
            print(event, flush=True)
    info = warning = debug

args = [np.ones(400), np.ones(400)], np.random.default_rng(0), np.random.default_rng(1)
run = (lambda *a: df.run(both, *a, log=Announce(), **options)) if sys.argv[1] else both
print(np.concatenate(run(*args)[:2]).tobytes().hex())
"""


def test_the_same_call_resumes_after_kill_9(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def launch(folder, seed):
        command, env = [sys.executable, "program.py", folder], os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    for seed in "12":
        with launch("saved", seed) as process:
            assert "checkpoint.saved\n" in process.stdout
            process.send_signal(signal.SIGKILL)
    resumed, direct = (launch(folder, "3").communicate()[0].split() for folder in ("saved", ""))
    assert resumed[0] == "checkpoint.resumed" and resumed[-1] == direct[-1]
